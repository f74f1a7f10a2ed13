"""Making, comparing and describing the grids of files."""

import itertools
import math
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from asyncslice.errors import ConversionError
from asyncslice.grid import Array

# DICOM and ITK count towards the left and the back, and NIfTI towards the right and the front.
LPS_TO_RAS = np.diag([-1.0, -1, 1, 1])
# How far, in voxels, two grids may lie apart at any corner and still count as one. Headers hold
# float32 or a few decimals, and many tools round the spacing.
TOLERANCE = 0.1
MAX_MILLIMETRES = 1e9  # No scanner measures more, and arithmetic on it could overflow.
_MILLIMETRES = {
    name: length
    for length, names in {
        1e3: ("m", "meter"),
        1e2: ("dm", "decimeter"),
        25.4: ("in", "inch"),
        10.0: ("cm", "centimeter"),
        1.0: ("mm", "millimeter", "pixel"),
        1e-3: ("um", "\N{MICRO SIGN}m", "\N{GREEK SMALL LETTER MU}m", "micron", "micrometer"),
        1e-6: ("nm", "nanometer"),
        1e-7: ("angstrom",),
        1e-9: ("pm", "picometer"),
    }.items()
    for name in names
}


def make_affine(steps: Array, origin: Array) -> Array:
    """An affine from each axis's step, as rows. A 2D image gets a third axis of length 1."""
    affine = np.eye(4)
    affine[:3, :3] = 0
    affine[: steps.shape[1], : len(steps)] = steps.T
    affine[: len(origin), 3] = origin
    normal = np.cross(affine[:3, 0], affine[:3, 1])
    if len(steps) == 2 and normal.any():
        affine[:3, 2] = normal / np.linalg.norm(normal)
    return affine


def spatial_shape(sizes: Sequence[int]) -> tuple[int, int, int]:
    """(x, y, z) from a file's first sizes. A 2D image is one slice."""
    x, y, z = (*sizes, 1, 1)[:3] if sizes else (0, 0, 0)
    return x, y, z


def count_channels(path: Path, sizes: Sequence[int]) -> int:
    """The number of channels that a file's axes beyond x, y and z make."""
    if len([size for size in sizes if size > 1]) > 1:
        raise ConversionError(
            f"{path} has the shape {tuple(sizes)} beyond x, y and z, but only one such axis can "
            "become channels. Save one file per time point."
        )
    return math.prod(sizes)


def guessed_axes(
    path: Path, axes: str, lack: str = "does not say how its axes lie in the body"
) -> dict[str, str]:
    """The warning for a file without an orientation, whose axes are taken as `axes`."""
    warning = f"{path} {lack}. Its axes are taken as {axes}, so left and right may be swapped."
    return {"no orientation": warning}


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


def rounding_step(coordinates: Array) -> float:
    """The last decimal place that some millimetres use, from 0.1 to 0.001; 0 if they use more."""
    for step in (0.1, 0.01, 0.001):
        multiples = coordinates / step
        # The slack is for numbers that were float32 on their way.
        if np.abs(multiples - np.rint(multiples)).max() < 2e-3:
            return step
    return 0.0


def describe_sizes(values: Iterable[float]) -> str:
    """A shape or a spacing, as in "512 x 512 x 90"."""
    return " x ".join(f"{value:.5g}" for value in values)


def millimetres(unit: str | None, path: Path) -> float:
    """The length of a unit as NRRD or OME-Zarr names it. No unit is taken as millimetres."""
    name = (unit or "mm").lower().replace("metre", "meter").removesuffix("s")
    if name not in _MILLIMETRES:
        raise ConversionError(
            f"{path} gives lengths in {unit!r}, which is not a known unit. Save it in millimetres."
        )
    return _MILLIMETRES[name]
