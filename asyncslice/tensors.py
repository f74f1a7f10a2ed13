"""Taking tensors from users, without importing torch."""

from typing import Any

import numpy as np

from asyncslice.grid import Array


def as_numpy(value: Any) -> Array:
    """A tensor on any device, or whatever else NumPy takes, as an array."""
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        if value.is_floating_point() and value.element_size() < 4:
            value = value.float()  # NumPy has no bfloat16.
    return np.asarray(value)
