"""Pinning batches and copying them to a device."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch

from asyncslice.errors import AsyncSliceWarning, UsageError


def _each_tensor(batch: Any, change: Callable[[Any], Any], method: str) -> Any:
    """Change the leaves that have `method`: tensors, and users' own batch types."""
    if hasattr(batch, method):
        return change(batch)
    if isinstance(batch, Mapping):
        return {key: _each_tensor(value, change, method) for key, value in batch.items()}
    if isinstance(batch, list | tuple):
        items = [_each_tensor(item, change, method) for item in batch]
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    return batch


def find_device(device: Any) -> torch.device:
    """`device` with its index, since other threads have another current device."""
    try:
        found = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise UsageError(f"device={device!r} is not a torch device: {error}") from error
    if found.type != "cuda":
        return found
    if (found.index or 0) >= torch.cuda.device_count():
        raise UsageError(
            f"device={device!r} was asked for, but torch sees {torch.cuda.device_count()} GPUs. "
            "Leave device out to keep batches on the CPU."
        )
    return torch.device("cuda", torch.cuda.current_device() if found.index is None else found.index)


def pinner(pin_memory: bool, device: torch.device | None) -> Callable[[Any], Any] | None:
    """What pins a batch, if it is to be pinned. Only pinned memory is copied in the background."""
    if device is None or device.type != "cuda":
        if not pin_memory:
            return None
        if not torch.cuda.is_available():
            message = "pin_memory=True has no effect, because there is no CUDA device."
            warnings.warn(message, AsyncSliceWarning, stacklevel=2)
            return None
        device = find_device("cuda")

    def pin(batch: Any) -> Any:
        with torch.cuda.device(device):  # Or each rank would open a context on the first GPU.
            return _each_tensor(batch, lambda tensor: tensor.pin_memory(), "pin_memory")

    return pin


class Mover:
    """Copies batches to a device; to a GPU on a side stream, beside the model's work."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None  # type: ignore[no-untyped-call]

    def start(self, batch: Any) -> tuple[Any, Any]:
        """Begin the copy. Give the result to `finish`."""
        if self._stream is None:
            return _each_tensor(batch, lambda tensor: tensor.to(self._device), "to"), None
        with torch.cuda.stream(self._stream):
            moved = _each_tensor(batch, lambda one: one.to(self._device, non_blocking=True), "to")
            return moved, self._stream.record_event()

    def finish(self, started: tuple[Any, Any]) -> Any:
        """The batch, safe to use on the caller's current stream."""
        moved, copied = started
        if copied is not None:
            stream = torch.cuda.current_stream(self._device)
            stream.wait_event(copied)
            # Or the allocator could give the memory to the next copy while the model reads it.
            _each_tensor(moved, lambda tensor: tensor.record_stream(stream), "record_stream")
        return moved
