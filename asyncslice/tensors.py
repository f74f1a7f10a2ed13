"""Tensors as arrays and back. Torch is imported only to make one."""

import sys
from typing import Any

import numpy as np

from asyncslice.grid import Array


def is_tensor(value: Any) -> bool:
    """Return whether a value is one of torch's tensors."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def as_numpy(value: Any) -> Array:
    """Return a tensor on any device, or whatever else NumPy takes, as an array."""
    if is_tensor(value):
        value = value.detach().cpu()
        if value.is_floating_point() and value.element_size() < 4:
            value = value.float()  # NumPy has no bfloat16.
    return np.asarray(value)


def is_plain_tensor(value: Any) -> bool:
    """Return whether a value is a tensor that an array describes in full."""
    torch = sys.modules.get("torch")
    return (
        torch is not None
        and type(value) is torch.Tensor
        and value.is_cpu
        and value.layout == torch.strided
        and not (value.requires_grad or value.is_quantized or value.__dict__)
    )


def to_array(tensor: Any) -> tuple[Array, str | None]:
    """Return a view of a tensor's bits, and torch's name of their type if NumPy has none."""
    import torch

    plain = tensor.as_subclass(torch.Tensor).detach()
    try:
        return plain.numpy(force=True), None
    except TypeError:
        bits = getattr(torch, f"int{8 * plain.element_size()}")
        return plain.view(bits).numpy(force=True), str(plain.dtype).removeprefix("torch.")


def from_array(array: Array, dtype: str | None = None) -> Any:
    """Return the tensor that `to_array` took apart."""
    return from_arrays([array], dtype)[0]


def from_arrays(arrays: list[Array], dtype: str | None = None) -> list[Any]:
    """Return a tensor on each array, with its own storage, so that saving one saves no other."""
    import torch

    tensors = list(map(torch.from_numpy, arrays))
    return [tensor.view(getattr(torch, dtype)) for tensor in tensors] if dtype else tensors
