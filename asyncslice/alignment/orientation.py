"""Bringing files onto one oriented grid, by flips and permutations alone."""

import itertools
from pathlib import Path
from typing import Any

import numpy as np
from nibabel import orientations

from asyncslice.errors import ConversionError
from asyncslice.formats.nifti.scan import Scan
from asyncslice.grid import Array, Geometry

Orientation = tuple[tuple[int, int], ...]
# How far, in voxels, two grids may lie apart at any corner and still count as one. Headers hold
# float32, and many tools round the spacing to a few decimals.
_TOLERANCE = 0.1
_SLIVER_RATIO = 3.0
_WORLD_PLANES = ("sagittal", "coronal", "axial")
_UNCHANGED: Orientation = ((0, 1), (1, 1), (2, 1))
_nibabel: Any = orientations  # Its functions have no type hints.


def orient_grid(image: Scan, orient: str) -> Geometry:
    """The grid on which a patient is stored. It knows every plane."""
    if not _is_regular(image.affine):
        raise ConversionError(
            f"{image.path} has an affine that is singular or not finite, so its axes have no "
            f"direction:\n{_describe(image)}\nRepair the header's sform or qform."
        )
    to_world = _nibabel.io_orientation(image.affine)
    orientation = _UNCHANGED
    if orient != "keep":
        orientation = _integers(_nibabel.ornt_transform(to_world, _nibabel.axcodes2ornt(orient)))
    shape, affine = _reoriented_grid(image, orientation)
    planes = {_WORLD_PLANES[int(to_world[axis, 0])]: orientation[axis][0] for axis in range(3)}
    return Geometry(
        shape=shape,
        affine=tuple(map(tuple, affine.tolist())),
        orientation=orientation,
        planes={**planes, "native": orientation[2][0]},
        header=image.header,
    )


def align(scan: Scan, image: Scan, geometry: Geometry) -> Orientation | None:
    """How to turn a file onto the stored grid, or None if its header does not place it there."""
    if scan.shape == image.shape and np.array_equal(scan.affine, image.affine):
        return geometry.orientation
    if not _is_regular(scan.affine):
        return None
    target = np.array(geometry.affine)
    orientation = _integers(_nibabel.io_orientation(np.linalg.solve(target, scan.affine)))
    shape, affine = _reoriented_grid(scan, orientation)
    if shape != geometry.shape or not _coincide(target, affine, shape):
        return None
    # The affine of a blank header is only a guess, and no reason to mirror a mask.
    if not (scan.placed and image.placed) and orientation != geometry.orientation:
        return None
    return orientation


def reorient(voxels: Array, orientation: Orientation) -> Array:
    """View a file's (c, z, y, x) voxels in stored order."""
    x, y, z = (sign for _, sign in orientation)
    flipped = voxels[:, ::z, ::y, ::x]
    return np.moveaxis(flipped, [3, 2, 1], [3 - axis for axis, _ in orientation])


def grid_mismatch(scan: Scan, image: Scan) -> ConversionError:
    """The error for a file that `align` cannot place."""
    remedy = "Resample it onto the image's grid (nearest neighbour for a label map)."
    if scan.shape == image.shape:
        remedy += (
            " If it was saved with a blank or wrong header but in the image's voxel order, pass "
            "--trust-voxel-order."
        )
    return ConversionError(
        f"{scan.path} is not on the grid of {image.path}.\n"
        f"{_describe(image)}\n{_describe(scan)}\n{remedy}"
    )


def forms_disagree(scan: Scan) -> bool:
    """Whether a header's qform places the voxels elsewhere than its sform."""
    if scan.rival_affine is None or not _is_regular(scan.affine):
        return False
    # A quaternion in float32 is too coarse for the usual tolerance when it is near a half turn.
    return not _coincide(scan.affine, scan.rival_affine, scan.shape, tolerance=1.0)


def sliver_warning(geometry: Geometry, plane: str) -> str | None:
    """Say so if a plane cuts across the thick slices of a scan."""
    spacing, cut = geometry.spacing, geometry.planes[plane]
    fine, coarse = sorted((axis for axis in range(3) if axis != cut), key=spacing.__getitem__)
    _, height, width = geometry.stack_shape(plane)
    if min(height, width) == 1 < geometry.shape[cut]:
        coarse = geometry.shape.index(1)
    elif spacing[coarse] < _SLIVER_RATIO * max(spacing[fine], spacing[cut]):
        return None
    better = next(name for name in _WORLD_PLANES if geometry.planes[name] == coarse)
    return (
        f"The {plane} plane cuts this thick-slice scan into slivers of {height} x {width} voxels "
        f"(spacing {_by(spacing)}). It was acquired in the {better} plane: consider "
        f"--plane {better}, or --plane native."
    )


def _reoriented_grid(scan: Scan, orientation: Orientation) -> tuple[tuple[int, int, int], Array]:
    x, y, z = (size for _, size in sorted(zip(orientation, scan.shape, strict=True)))
    return (x, y, z), scan.affine @ _nibabel.inv_ornt_aff(np.array(orientation), scan.shape)


def _coincide(
    affine: Array, other: Array, shape: tuple[int, ...], tolerance: float = _TOLERANCE
) -> bool:
    corners = np.array(list(itertools.product(*((0, size - 1) for size in shape), [1]))).T
    with np.errstate(all="ignore"):
        return bool(np.abs(np.linalg.solve(affine, other @ corners) - corners).max() <= tolerance)


def _is_regular(affine: Array) -> bool:
    return bool(np.isfinite(affine).all() and np.linalg.matrix_rank(affine[:3, :3]) == 3)


def _integers(orientation: Array) -> Orientation:
    return tuple((int(axis), int(sign)) for axis, sign in orientation)


def _describe(scan: Scan) -> str:
    name = Path(*scan.path.parts[-2:])
    summary = f"    {name}: shape {_by(scan.shape)}"
    if _is_regular(scan.affine):
        spacing = tuple(np.linalg.norm(scan.affine[:3, :3], axis=0))
        summary += f", spacing {_by(spacing)}, {''.join(_nibabel.aff2axcodes(scan.affine))}"
    if not scan.placed:
        summary += " (blank header: no sform or qform)"
    rows = ["    " + "".join(f"{value:12.4f}" for value in row) for row in scan.affine[:3]]
    return "\n".join([summary, *rows])


def _by(values: tuple[float, ...]) -> str:
    return " x ".join(f"{value:.5g}" for value in values)
