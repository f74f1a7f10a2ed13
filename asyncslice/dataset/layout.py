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

Spacing = tuple[float | None, float | None, float | None]

MAX_SAMPLE_VOXELS = 2**27
MAX_VOLUME_VOXELS = 2**31 - 1
_MAX_RATIO = 1000
# Headers hold float32, so a spacing that is asked for in decimals is never quite the stored one.
_SAME_SPACING = 1e-6


class MedianSpacing(NamedTuple):
    """What "median" came to. Its depth counts only for patches."""

    depth: float
    height: float
    width: float


def median_spacing(source: Source, patients: Array) -> MedianSpacing | None:
    """That of some patients, axis by axis."""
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
    """Voxel j of the resampled grid lies at `(j + 0.5) * step - 0.5 + shift` in the stored one.

    Attributes:
        stored, resampled: The two grids' shapes.
        size: A sample's shape. Its depth is 1 for slices.
        start: Where the central window of that size begins in the resampled grid.
    """

    def __init__(
        self,
        source: Source,
        patient: int,
        stored: Sequence[int],
        spacing: Spacing | None,
        resize: tuple[int, int] | int | None,
        size: tuple[int, ...],
    ) -> None:
        self._source, self._patient = source, patient
        self.stored = self.resampled = np.array(stored)
        self.step, self.shift = np.ones(3), np.zeros(3)
        if spacing:
            self._respace(spacing)
        elif resize:
            self._resize(resize)
        own = [resize] * 2 if isinstance(resize, int) else self.resampled[1:].tolist()
        self.size = np.array([1, *(size or own)][-3:])
        self.start = central_start(self.resampled, self.size)
        if spacing and not size:
            require_voxels(f"A slice of {self.name}", own, MAX_SAMPLE_VOXELS)

    @property
    def name(self) -> str:
        """For messages."""
        return f"patient {self._source.patients[self._patient]!r}"

    def matrix(self, start: Array) -> Array:
        """3 x 4, from the indices of a window that begins at `start` to the stored ones."""
        return np.column_stack([np.diag(self.step), (start + 0.5) * self.step - 0.5 + self.shift])

    @cached_property
    def affine(self) -> Array:
        """From the stored (column, row, position, 1) to RAS millimetres."""
        return _stack_affine(self._source, self._patient)

    @cached_property
    def basis(self) -> Array:
        """From steps on the resampled grid to millimetres along perpendicular axes.

        The last two of those span the slices. A source without geometry has voxels of 1 mm.
        """
        has_geometry = self._source.plane is not None
        axes = (self.affine[:3, :3] if has_geometry else np.eye(3)) * self.step[::-1]
        return np.linalg.cholesky(axes.T @ axes).T[::-1, ::-1]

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

    def _resize(self, resize: tuple[int, int] | int) -> None:
        depth, *sides = self.stored.tolist()
        if isinstance(resize, int):
            sides = [max(round(side * resize / max(sides)), 1) for side in sides]
        self.resampled = np.array([depth, *(sides if isinstance(resize, int) else resize)])
        # In float32, as torch has it, so that ties between two voxels fall the same way.
        self.step = (self.stored / self.resampled).astype(np.float32).astype(np.float64)


def central_start(length: Array, size: Array) -> Array:
    """Where a window begins that is cropped or padded about the centre. An odd voxel goes last."""
    start: Array = np.where(length >= size, (length - size) // 2, -((size - length) // 2))
    return start


def _stack_affine(source: Source, patient: int) -> Array:
    return source.geometry(patient).stack_affine(str(source.plane))


def _voxel_size(affine: Array) -> Array:
    spacing: Array = np.linalg.norm(affine[:3, 2::-1], axis=0)
    return spacing
