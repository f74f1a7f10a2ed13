"""The grid on which a patient is stored, and turning voxels by flips and permutations."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from nibabel import orientations

from asyncslice.alignment.options import UNTURNED
from asyncslice.errors import ConversionError, Lines
from asyncslice.formats.grids import describe_sizes, is_regular
from asyncslice.formats.nifti.header import make_header
from asyncslice.formats.scan import Scan
from asyncslice.grid import Array, Geometry

Orientation = tuple[tuple[int, int], ...]
Shape = tuple[int, int, int]
_SLIVER_RATIO = 3.0
_WORLD_PLANES = ("sagittal", "coronal", "axial")
_FILE_PLANES = ("i", "j", "native")
UNCHANGED: Orientation = ((0, 1), (1, 1), (2, 1))
_nibabel: Any = orientations  # Its functions have no type hints.


class Grid(NamedTuple):
    """A shape, as (x, y, z), and its affine."""

    shape: Shape
    affine: Array


def orient_grid(image: Scan, orient: str) -> Geometry:
    """The grid on which a patient is stored, with the axis that each plane cuts."""
    if not is_regular(image.affine):
        problem = "has an affine that is singular or not finite, so its axes have no direction:"
        raise ConversionError(
            Lines.of(f"{image.path} {problem}", describe_grid(image), "Repair its header.")
        )
    to_world = _nibabel.io_orientation(image.affine)
    orientation = UNCHANGED
    if orient not in UNTURNED:
        orientation = _integers(_nibabel.ornt_transform(to_world, _nibabel.axcodes2ornt(orient)))
    shape, affine = reoriented_grid(image.shape, image.affine, orientation)
    planes = {_WORLD_PLANES[int(to_world[axis, 0])]: orientation[axis][0] for axis in range(3)}
    planes |= {name: axis for name, (axis, _) in zip(_FILE_PLANES, orientation, strict=True)}
    return Geometry(
        shape=shape,
        affine=tuple(map(tuple, affine.tolist())),
        orientation=orientation,
        planes=planes,
        header=image.header or make_header(image.shape, image.affine, image.placed),
    )


def nearest_orientation(affine: Array, target: Array) -> Orientation:
    """The flips and the permutation that bring a grid's axes nearest to those of `target`."""
    return _integers(_nibabel.io_orientation(np.linalg.solve(target, affine)))


def reoriented_grid(shape: Shape, affine: Array, orientation: Orientation) -> Grid:
    """The shape and the affine of voxels that `reorient` has turned."""
    x, y, z = (size for _, size in sorted(zip(orientation, shape, strict=True)))
    return Grid((x, y, z), affine @ _nibabel.inv_ornt_aff(np.array(orientation), shape))


def reorient(voxels: Array, orientation: Orientation) -> Array:
    """View a file's (c, z, y, x) voxels in stored order."""
    return np.asarray(_nibabel.apply_orientation(voxels.T, orientation).T)


def sliver_warning(geometry: Geometry, plane: str, planes: tuple[str, ...]) -> str | None:
    """A warning if `plane`, which is among the chosen `planes`, cuts across thick slices."""
    spacing, cut = geometry.spacing, geometry.planes[plane]
    fine, coarse = sorted((axis for axis in range(3) if axis != cut), key=spacing.__getitem__)
    _, height, width = geometry.stack_shape(plane)
    if min(height, width) == 1 < geometry.shape[cut]:
        coarse = geometry.shape.index(1)
    elif spacing[coarse] < _SLIVER_RATIO * max(spacing[fine], spacing[cut]):
        return None
    better = [name for name in (*_WORLD_PLANES, "native") if geometry.planes[name] == coarse]
    advice = ": consider " + ", or ".join(f"--plane {name}" for name in better)
    if set(better) & set(planes):
        advice = ", which is stored too"
    return (
        f"The {plane} plane cuts this thick-slice scan into slivers of {height} x {width} voxels "
        f"(spacing {describe_sizes(spacing)}). It was acquired in the {better[0]} plane{advice}."
    )


def describe_grid(scan: Scan) -> Lines:
    """A file's shape, spacing and affine, as indented lines."""
    name = Path(*scan.path.parts[-2:])
    summary = f"    {name}: shape {describe_sizes(scan.shape)}"
    if is_regular(scan.affine):
        spacing = describe_sizes(np.linalg.norm(scan.affine[:3, :3], axis=0))
        summary += f", spacing {spacing}, {''.join(_nibabel.aff2axcodes(scan.affine))}"
    if not scan.placed:
        summary += " (blank header: no orientation)"
    rows = ["    " + "".join(f"{value:12.4f}" for value in row) for row in scan.affine[:3]]
    return Lines.of(summary, *rows)


def _integers(orientation: Array) -> Orientation:
    return tuple((int(axis), int(sign)) for axis, sign in orientation)
