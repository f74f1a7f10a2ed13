"""Comparing and describing the grids of files."""

import itertools
from collections.abc import Iterable

import numpy as np

from asyncslice.grid import Array

# How far, in voxels, two grids may lie apart at any corner and still count as one. Headers hold
# float32 or a few decimals, and many tools round the spacing.
TOLERANCE = 0.1


def is_regular(affine: Array) -> bool:
    """Whether an affine gives each axis a direction of its own."""
    return bool(np.isfinite(affine).all() and np.linalg.matrix_rank(affine[:3, :3]) == 3)


def coincide(
    affine: Array, other: Array, shape: tuple[int, ...], tolerance: float = TOLERANCE
) -> bool:
    """Whether two affines put the voxels of `shape` in the same places."""
    corners = np.array(list(itertools.product(*((0, size - 1) for size in shape), [1]))).T
    with np.errstate(all="ignore"):
        return bool(np.abs(np.linalg.solve(affine, other @ corners) - corners).max() <= tolerance)


def describe_sizes(values: Iterable[float]) -> str:
    """A shape or a spacing, as in "512 x 512 x 90"."""
    return " x ".join(f"{value:.5g}" for value in values)
