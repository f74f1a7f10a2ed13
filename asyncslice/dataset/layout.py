"""A patient's grids: the stored one, the resampled one, and the window that a sample shows.

Triples are (depth, height, width). Depth counts positions, which follow space, and not the source
file's slice numbers, which may run the other way.
"""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from asyncslice.errors import UsageError
from asyncslice.grid import Array
from asyncslice.read.plan import MAX_SIDE
from asyncslice.sources.base import Source
from asyncslice.sources.nonzero import find_nonzero

Spacing = tuple[float | None, float | None, float | None]

MAX_SAMPLE_VOXELS = 2**27
MAX_VOLUME_VOXELS = 2**31 - 1
_MAX_RATIO = 1000
_THICK = 3  # As in nnU-Net.
# Headers hold float32, so a spacing that is asked for in decimals is never quite the stored one.
_SAME_SPACING = 1e-6

# A Layout as a record, so that those of a batch make one array. `shift` includes the origin.
LAYOUT = np.dtype(
    [
        *((name, "i8", 3) for name in ("resampled", "size", "start")),
        *((name, "f8", 3) for name in ("step", "shift")),
        ("last_slice", "i8"),
        ("flipped", "i8"),
        ("basis", "f8", (3, 3)),
        ("affine", "f8", (4, 4)),
    ]
)


class Grid(NamedTuple):
    """The options that decide a patient's `Layout`. Without a `size`, each slice keeps its own."""

    size: tuple[int, ...]
    spacing: Spacing | None
    resize: tuple[int, ...] | int | None
    trim: str | None
    extent: str | None

    def slice_shapes(self, source: Source, patients: Array) -> Array:
        """Return the height and width of some patients' samples. The source must know shapes."""
        if self.size:
            return np.broadcast_to(self.size[-2:], (len(patients), 2))
        if source.shapes is not None and not (self.spacing or self.resize or self.trim):
            return source.shapes[patients]
        sizes = [Layout(source, patient, self).size[1:] for patient in patients.tolist()]
        return np.array(sizes, np.int64).reshape(-1, 2)


class MedianSpacing(NamedTuple):
    """The spacing that "median" came to. Its depth counts only for patches."""

    depth: float
    height: float
    width: float


def median_spacing(source: Source, patients: Array) -> MedianSpacing | None:
    """Return the median voxel size of some patients, axis by axis."""
    spacings = [_voxel_size(_stack_affine(source, patient)) for patient in patients.tolist()]
    return MedianSpacing(*np.median(spacings, axis=0).tolist()) if spacings else None


def require_voxels(what: str, shape: Sequence[int], most: int) -> None:
    """Refuse a shape that is too large."""
    if math.prod(shape) > most or max(shape) > MAX_SIDE:
        raise UsageError(
            f"{what} has {math.prod(shape):,} voxels, but the limit is {most:,}, and {MAX_SIDE:,} "
            "along one axis. Choose a smaller size or a coarser spacing."
        )


class Layout:
    """One patient's stored and resampled grid, and the size of a window on the second.

    Voxel j of the resampled grid lies at `origin + (j + 0.5) * step - 0.5 + shift` in the stack.

    Args:
        shape: That of the patient's stacks, which a source may tell only by loading.

    Attributes:
        origin, stored: The first voxel and the shape of the part of the stack that is the patient.
        resampled: The shape of that part at the dataset's spacing.
        positions: For each slice of the source file, its position in the stack.
        size: A sample's shape. Its depth is 1 for slices.
        start: Where the central window of that size begins in the resampled grid.
    """

    def __init__(self, source: Source, patient: int, grid: Grid, shape: Sequence[int] = ()) -> None:
        shape = shape or source.geometry(patient).stack_shape(str(source.plane))
        size, spacing, resize = grid.size, grid.spacing, grid.resize
        box = find_nonzero(source, patient).box if grid.trim else [(0, side) for side in shape]
        self._source, self._patient = source, patient
        self.positions = range(shape[0])[:: -1 if source.is_flipped(patient) else 1]
        self.origin, ends = np.transpose(box)
        self.stored = self.resampled = ends - self.origin
        self.is_trimmed = self.stored.tolist() != list(shape)
        self.step, self.shift = np.ones(3), np.zeros(3)
        if spacing:
            self._respace(spacing)
        elif resize:
            self._resize(resize)
        self._unrounded_step = self.step
        if spacing and grid.extent:
            self.step, self.shift = self.stored / self.resampled, np.zeros(3)
        own = [resize] * 2 if isinstance(resize, int) else self.resampled[1:].tolist()
        self.size = np.array([1, *(size or own)][-3:])
        self.start = central_start(self.resampled, self.size)
        if spacing and not size:
            require_voxels(f"A slice of {self.name}", own, MAX_SAMPLE_VOXELS)

    @property
    def name(self) -> str:
        """The patient, as messages name it."""
        return f"patient {self._source.patients[self._patient]!r}"

    def matrix(self, start: Array) -> Array:
        """Return the 3 x 4 matrix from a window that begins at `start` to the stack's indices."""
        matrix: Array = np.eye(3, 4) * self.step[:, None]
        matrix[:, 3] = (start + 0.5) * self.step - 0.5 + (self.shift + self.origin)
        return matrix

    def record(self, *slow_members: str) -> Array:
        """Return this as a LAYOUT, with "basis" and "affine" only if they are named."""
        record = np.zeros((), LAYOUT)
        for name in ("resampled", "size", "start", "step", *slow_members):
            record[name] = getattr(self, name)
        record["shift"] = self.shift + self.origin
        record["last_slice"], record["flipped"] = len(self.positions) - 1, self.positions.step < 0
        return record

    @cached_property
    def affine(self) -> Array:
        """The matrix from the stack's (column, row, position, 1) to RAS millimetres."""
        return _stack_affine(self._source, self._patient)

    @cached_property
    def basis(self) -> Array:
        """The matrix from steps on the resampled grid to millimetres along perpendicular axes.

        The last two of those span the slices. A source without geometry has voxels of 1 mm.
        """
        has_geometry = self._source.plane is not None
        axes = (self.affine[:3, :3] if has_geometry else np.eye(3)) * self.step[::-1]
        return np.linalg.cholesky(axes.T @ axes).T[::-1, ::-1]

    def thick_axis(self) -> int | None:
        """Return the resampled axis, if any, whose voxels are much the longest before or after."""
        if self._source.plane is None:
            return None
        for spacing in (_voxel_size(self.affine), _voxel_size(self.affine) * self._unrounded_step):
            if spacing.max() > _THICK * spacing.min():
                axis, *ties = np.flatnonzero(spacing > spacing.max() * (1 - _SAME_SPACING))
                return None if ties or self.step[axis] == 1 else int(axis)
        return None

    def _respace(self, spacing: Spacing) -> None:
        old = _voxel_size(self.affine)
        step = np.array([new or kept for new, kept in zip(spacing, old, strict=True)]) / old
        if not (1 / _MAX_RATIO <= step.min() <= step.max() <= _MAX_RATIO):
            raise UsageError(
                f"The spacing {tuple(spacing)} is over {_MAX_RATIO} times finer or coarser than "
                f"that of {self.name}, {tuple(old.round(6).tolist())}. Give it in millimetres."
            )
        self.step = np.where(abs(step - 1) < _SAME_SPACING, 1, step)
        sides = np.where(self.step == 1, self.stored, self.stored * old / (step * old))
        self.resampled = np.maximum(np.rint(sides), 1).astype(np.int64)
        self.shift = (self.stored - self.resampled * self.step) / 2

    def _resize(self, resize: tuple[int, ...] | int) -> None:
        depth, *sides = self.stored.tolist()
        if isinstance(resize, int):
            resize = tuple(max(round(side * resize / max(sides)), 1) for side in sides)
        self.resampled = np.array([depth, *resize][-3:])
        # In float32, as torch has it, so that ties between two voxels fall the same way.
        self.step = (self.stored / self.resampled).astype(np.float32).astype(np.float64)


def central_start(length: Array, size: Array) -> Array:
    """Return where a window begins that is cropped or padded evenly. An odd voxel goes last."""
    start: Array = np.where(length >= size, (length - size) // 2, -((size - length) // 2))
    return start


def resampled_voxels(layouts: Array, stored: Array) -> Array:
    """Return the voxels of the resampled grids that hold some points of the stacks."""
    voxels: Array = np.floor((stored + 0.5 - layouts["shift"]) / layouts["step"])
    return voxels.astype(np.int64)


def central_slices(layouts: Array, depths: Array) -> Array:
    """Return the source file's index of the central slice of windows that begin at `depths`."""
    resampled, size, step, shift = (
        layouts[name][..., 0] for name in ("resampled", "size", "step", "shift")
    )
    centres = np.clip(depths + size // 2, 0, resampled - 1)
    positions = np.clip(((centres + 0.5) * step + shift).astype(int), 0, layouts["last_slice"])
    slices: Array = np.where(layouts["flipped"], layouts["last_slice"] - positions, positions)
    return slices


def _stack_affine(source: Source, patient: int) -> Array:
    return source.geometry(patient).stack_affine(str(source.plane))


def _voxel_size(affine: Array) -> Array:
    spacing: Array = np.linalg.norm(affine[:3, 2::-1], axis=0)
    return spacing
