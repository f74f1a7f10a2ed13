"""The steps that move voxels. Matrices are over (depth, height, width), from output to input."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from asyncslice.augment.step import InPlane, Step, between, stays_in_plane
from asyncslice.checks import as_tuple, whole_number
from asyncslice.errors import UsageError
from asyncslice.grid import Array
from asyncslice.read.plan import MAX_ELASTIC_POINTS

MAX_ZOOM = 100
_MAX_SHIFT = 1000
_AXES = ("depth", "height", "width")


@dataclass(frozen=True)
class Crop(Step):
    """A random window of the dataset's `size`, in place of the central one.

    A slice or patient that has no voxel to centre on gets any window. A value of `above` that
    no patient exceeds is refused.

    Args:
        foreground: The probability that the window is centred on a labelled voxel: of the sample's
            slice, or after `per_patient` of any. A class is drawn first, so small ones count as
            much as large. The window is then moved inward, to hold as little padding as it can.
        classes: The names or values to centre on; by default all.
        above: In place of `foreground`, always centre on a voxel of the first image whose
            unnormalised value is greater than this.
        annotated: Centre the other windows on a voxel that is not the ignore value, as nnU-Net
            does for sparse annotations.
        every: Fix which samples are foreground, in place of drawing it: the last of each run of so
            many in the dataset. With `per_patient(n)` and `every=n`, all patients get one share.

    Example:
        >>> dataset.with_options(size=(256, 256)).augment(Crop(foreground=0.5, classes=["liver"]))
    """

    foreground: float = 0.0
    classes: Sequence[int | str] | None = None
    p: float = 1.0
    above: float | None = None
    annotated: bool = False
    every: int | None = None
    chooses_window = True

    @property
    def centred_share(self) -> float:
        """The probability that a window is centred on a drawn voxel."""
        return self.foreground if self.above is None else 1

    def is_centred(self, uniform: Array, indices: Sequence[int]) -> Array:
        """Return which of the dataset's samples at `indices` are centred on a drawn voxel."""
        if self.every is None:
            return uniform < self.centred_share
        return np.remainder(indices, self.every) >= round(self.every * (1 - self.centred_share))

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require("foreground", 0, 1)
        if self.every is not None:
            whole_number("every", self.every, 1)
        if self.above is not None:
            self._require("above", -1e300, 1e300)
            if self.foreground or self.annotated or self.classes is not None:
                raise UsageError(
                    f"{self!r}: above goes by the image. Leave foreground and the labels out."
                )
        if self.classes is not None:
            object.__setattr__(self, "classes", as_tuple(self.classes))
            if not self.classes:
                raise UsageError(f"{self!r}: classes is empty. Name some, or leave it out for all.")


@dataclass(frozen=True)
class Elastic(Step):
    """A smooth random deformation: a cubic B-spline over a grid of control points.

    Args:
        magnitude: The most millimetres by which a control point moves along each axis.
        points: Control points along each axis of the sample. More give a finer deformation.

    Example:
        >>> dataset.augment(Elastic(8, p=0.2))
    """

    magnitude: float = 5.0
    points: int = 7
    p: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require("magnitude", 0, 1000)
        self._require("points", 4, MAX_ELASTIC_POINTS)
        whole_number("points", self.points, 4)


@dataclass(frozen=True)
class Translate(Step):
    """A shift, drawn for each axis, that brings in the voxels around the window.

    Args:
        millimetres: How far the window moves at most either way, or a (low, high) range.
        in_plane: Leave a patch's depth alone. "auto" does so for flat patches.

    Example:
        >>> dataset.augment(Translate(4))
    """

    millimetres: float | tuple[float, float]
    p: float = 1.0
    in_plane: InPlane = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_extent("millimetres", _MAX_SHIFT)

    def shifts(self, uniform: Array, basis: Array, size: tuple[int, ...]) -> Array:
        """Return a (3, 1) shift in voxels for each row of four draws."""
        most = self.millimetres
        low, high = most if isinstance(most, tuple) else (-most, most)
        shifts = np.where(uniform[:, :1] < self.p, between(low, high, uniform[:, 1:]), 0)
        if stays_in_plane(self.in_plane, size):
            shifts[:, 0] = 0
            basis = _within_slices(basis)
        return np.linalg.solve(basis, shifts[..., None])


class LinearStep(Step):
    """A step that is a matrix about the sample's centre."""

    def matrices(self, uniform: Array, basis: Array, size: tuple[int, ...]) -> Array:
        """Return one for each row of four draws. `basis` turns indices into millimetres."""
        chosen = uniform[:, :1, None] < self.p
        return np.where(chosen, self._matrices(uniform[:, 1:], basis, size), np.eye(3))

    def _matrices(self, uniform: Array, basis: Array, size: tuple[int, ...]) -> Array:
        raise NotImplementedError


@dataclass(frozen=True)
class Rotate(LinearStep):
    """A rotation that is rigid in millimetres. A 3D patch turns about each of its axes.

    Args:
        degrees: The greatest angle either way, or a (low, high) range. "auto" is nnU-Net's rule:
            180 in a plane, but 15 for a slice whose sides differ by over 1.5 times, and 30 in 3D.
        in_plane: Turn a patch only within its slices. "auto" does so for flat patches.

    Example:
        >>> dataset.augment(Rotate(15, p=0.5))
    """

    degrees: float | tuple[float, float] | Literal["auto"]
    p: float = 1.0
    in_plane: InPlane = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (isinstance(self.degrees, str) and self.degrees == "auto"):
            self._require_extent("degrees", 360)

    def _matrices(self, uniform: Array, basis: Array, size: tuple[int, ...]) -> Array:
        angles = np.radians(between(*self._range(size), uniform))
        rotations = _about(0, angles[:, 0])
        if stays_in_plane(self.in_plane, size):
            basis = _within_slices(basis)
        else:
            rotations = rotations @ _about(1, angles[:, 1]) @ _about(2, angles[:, 2])
        matrices: Array = np.linalg.inv(basis) @ rotations @ basis
        return matrices

    def _range(self, size: tuple[int, ...]) -> tuple[float, float]:
        if isinstance(self.degrees, tuple):
            return self.degrees
        if self.degrees != "auto":
            most = self.degrees
        elif len(size) == 3:
            most = 180 if stays_in_plane(self.in_plane, size) else 30
        else:
            most = 15 if size and max(size) > 1.5 * min(size) else 180
        return -most, most


@dataclass(frozen=True)
class Scale(LinearStep):
    """A zoom that is equal on all axes. Above 1, things look larger.

    Args:
        in_plane: Leave a patch's depth alone. "auto" does so for flat patches.

    Example:
        >>> dataset.augment(Scale(0.8, 1.25))
    """

    low: float
    high: float
    p: float = 1.0
    in_plane: InPlane = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_range(1 / MAX_ZOOM, MAX_ZOOM, (self.low, self.high))

    def _matrices(self, uniform: Array, basis: Array, size: tuple[int, ...]) -> Array:
        matrices: Array = np.eye(3) / between(self.low, self.high, uniform[:, :1, None])
        if stays_in_plane(self.in_plane, size):
            matrices[:, 0, 0] = 1
        return matrices


@dataclass(frozen=True)
class Flip(LinearStep):
    """Mirrors each axis on its own, with the probability `p`.

    Args:
        axes: Among "depth", "height" and "width", or numbers in the order of `size`; by default
            all that the sample has.
        keep_sides: Mirror nothing if the left and right of some structure are different classes.

    Example:
        >>> dataset.augment(Flip(axes="width"))
    """

    p: float = 0.5
    axes: Sequence[int | str] | None = None
    keep_sides: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.axes is not None:
            object.__setattr__(self, "axes", as_tuple(self.axes))
            self.mirrored(3)

    def mirrored(self, dimensions: int) -> list[bool]:
        """Which of depth, height and width may be mirrored in a sample with so many axes."""
        own = _AXES[-dimensions:]
        chosen = set()
        for axis in own if self.axes is None else self.axes:
            is_number = type(axis) is int and -dimensions <= axis < dimensions
            if not (is_number or axis in own):
                raise UsageError(f"{self!r}: the sample's axes are {own}, and not {axis!r}.")
            chosen.add(own[axis] if isinstance(axis, int) else axis)
        return [name in chosen for name in _AXES]

    def matrices(self, uniform: Array, basis: Array, size: tuple[int, ...]) -> Array:
        flipped = (uniform[:, :3] < self.p) & self.mirrored(max(len(size), 2))
        matrices: Array = np.where(flipped, -1.0, 1.0)[:, None] * np.eye(3)
        return matrices


def _within_slices(basis: Array) -> Array:
    """Return bases whose depth axis is at right angles to the slices, even in a tilted scan."""
    basis = basis.copy()
    basis[:, :, 0] = 1, 0, 0
    return basis


def _about(axis: int, angles: Array) -> Array:
    first, second = (axis + 1) % 3, (axis + 2) % 3
    matrices = np.zeros((len(angles), 3, 3))
    matrices[:, axis, axis] = 1
    matrices[:, first, first] = matrices[:, second, second] = np.cos(angles)
    matrices[:, first, second] = np.sin(angles)
    matrices[:, second, first] = -matrices[:, first, second]
    return matrices
