"""Pinning batches and copying them to a device."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from asyncslice.engine.tree import map_leaves
from asyncslice.errors import UsageError, warn


def check_device(device: Any) -> torch.device:
    """Refuse what is no device or no GPU of this machine. CUDA is not started for it."""
    try:
        found = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise UsageError(f"device={device!r} is not a torch device: {error}") from error
    if found.type == "cuda" and (found.index or 0) >= torch.cuda.device_count():
        raise UsageError(
            f"device={device!r} was asked for, but torch sees {torch.cuda.device_count()} GPUs. "
            "Leave device out to keep batches on the CPU."
        )
    return found


class DeviceTransfer:
    """The pinning of batches, and their copying to a GPU on a side stream, beside the model.

    Make it on the caller's thread, since each thread has its own current GPU.

    Attributes:
        pin: What pins a batch, if that is needed. Only pinned memory is copied in the background.
    """

    def __init__(self, pin_memory: bool, device: torch.device | None) -> None:
        self.pin: Callable[[Any], Any] | None = None
        self._device = device
        self._stream: Any = None
        if device is not None and device.type == "cuda":
            self._device = gpu = _with_index(device)
            # Just one: the allocator reuses a block only on the stream that it was made for.
            self._stream = torch.cuda.Stream(gpu)  # type: ignore[no-untyped-call]
            self.pin = _pinner(gpu)
        elif pin_memory and torch.cuda.is_available():
            self.pin = _pinner(_with_index(torch.device("cuda")))
        elif pin_memory:
            warn("pin_memory=True has no effect, because there is no CUDA device.")

    def start(self, batch: Any) -> tuple[Any, Any]:
        """Begin the copy. Give the result to `finish`."""
        if self._stream is None:
            return batch, None
        with torch.cuda.stream(self._stream):
            return _each(batch, "to", self._copy_ahead), self._stream.record_event()

    def finish(self, started: tuple[Any, Any]) -> Any:
        """Return the batch, safe to use on the caller's current stream."""
        batch, copied = started
        if copied is None:
            return batch if self._device is None else _each(batch, "to", self._copy)
        stream = torch.cuda.current_stream(self._device)
        stream.wait_event(copied)

        def hand_over(leaf: Any) -> Any:
            if not hasattr(leaf, "record_stream"):
                return self._copy(leaf)
            # Or the allocator could give the memory to the next copy while the model reads it.
            leaf.record_stream(stream)
            return leaf

        return _each(batch, "to", hand_over)

    def _copy_ahead(self, leaf: Any) -> Any:
        """Copy a tensor. A user's batch class hides its tensors, and so waits for `finish`."""
        return self._copy(leaf) if hasattr(leaf, "record_stream") else leaf

    def _copy(self, leaf: Any) -> Any:
        is_double = torch.is_tensor(leaf) and leaf.dtype == torch.float64
        if is_double and self._device is not None and self._device.type == "mps":
            leaf = leaf.float()  # Apple's GPUs have no float64.
        in_background = self._stream is not None and _takes_non_blocking(leaf)
        moved = leaf.to(self._device, non_blocking=True) if in_background else leaf.to(self._device)
        return leaf if moved is None else moved


def _with_index(gpu: torch.device) -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if gpu.index is None else gpu


def _pinner(gpu: torch.device) -> Callable[[Any], Any]:
    torch.get_num_threads()  # A thread settles its count at first use, by the last one set.

    def pin(batch: Any) -> Any:
        if torch.get_num_threads() != 1:  # Or each copy would occupy all the workers' cores.
            torch.set_num_threads(1)
        with torch.cuda.device(gpu):  # Or each rank would open a context on the first GPU.
            return _each(batch, "pin_memory", lambda leaf: leaf.pin_memory())

    return pin


def _takes_non_blocking(leaf: Any) -> bool:
    with suppress(ValueError):  # A method written in C has no signature.
        return torch.is_tensor(leaf) or "non_blocking" in inspect.signature(leaf.to).parameters
    return False


def _each(batch: Any, method: str, change: Callable[[Any], Any]) -> Any:
    """Change the leaves that have `method`: tensors, and users' own batch types."""

    def is_leaf(leaf: Any) -> bool:
        # Walking a list of patient ids would take longer than the rest.
        return hasattr(leaf, method) or (type(leaf) is list and set(map(type, leaf)) == {str})

    return map_leaves(
        batch, lambda _, leaf: change(leaf) if hasattr(leaf, method) else leaf, is_leaf
    )
