"""The steps that change the values of images.

Each channel draws its own values, except for the sigma of Noise and the boxes of Cutout. A step is
carried out by the functions of its name in read/kernel/ and read/reference/intensity.py.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import ClassVar

import numpy as np
from numpy.typing import ArrayLike

from asyncslice.augment.step import InPlane, Step, between, stays_in_plane
from asyncslice.checks import as_tuple
from asyncslice.errors import UsageError
from asyncslice.grid import Array
from asyncslice.read.plan import MAX_SIGMA, STEP_VALUES, step_kind


@dataclass(frozen=True)
class IntensityStep(Step):
    """A step that draws from a range, for each channel with the probability `per_channel`.

    Attributes:
        fields: The names of the image fields that it changes, as a tuple; or None for all.
    """

    kind: ClassVar[int]
    limits: ClassVar[tuple[float, float]] = (0, 100)
    low: float
    high: float
    p: float = 1.0
    per_channel: float = 1.0
    fields: str | Sequence[str] | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require("per_channel", 0, 1)
        self._require_range(*self.limits, (self.low, self.high))
        if self.fields is not None:
            names = as_tuple(self.fields)
            if not names or not all(isinstance(name, str) for name in names):
                raise UsageError(f"{self!r}: fields must name image fields, or be None for all.")
            object.__setattr__(self, "fields", tuple(map(str, names)))

    def values(self, own: Array, shared: Array, size: tuple[int, ...]) -> Array:
        """Return the plan's values, from three draws of each channel and three of its sample."""
        values = np.zeros((len(own), STEP_VALUES), np.float32)
        for column, argument in enumerate(self._arguments(own, shared, size)):
            values[:, column] = argument
        return values

    def _arguments(self, own: Array, shared: Array, size: tuple[int, ...]) -> Iterable[ArrayLike]:
        """Return the arguments of the step's function: by default, one factor.

        A range around 1 gives as many factors below 1 as above, as in nnU-Net.
        """
        if not self.low < 1 < self.high:
            return [between(self.low, self.high, own[:, 0])]
        return [np.interp(own[:, 0], [0, 0.5, 1], [self.low, 1, self.high])]


@dataclass(frozen=True)
class Noise(IntensityStep):
    """Adds Gaussian noise, with a standard deviation from `low` to `high`.

    Example:
        >>> dataset.augment(Noise(0, 0.05, p=0.2))
    """

    low: float = 0.0
    high: float = 0.1
    kind = step_kind("noise")
    limits = (0, 1e9)

    def _arguments(self, own: Array, shared: Array, size: tuple[int, ...]) -> Iterable[ArrayLike]:
        return [between(self.low, self.high, shared[:, 0])]


@dataclass(frozen=True)
class Blur(IntensityStep):
    """A Gaussian blur, with a sigma from `low` to `high` voxels for each axis.

    Example:
        >>> dataset.augment(Blur(0.5, 1.5, p=0.2))
    """

    low: float = 0.5
    high: float = 1.0
    kind = step_kind("blur")
    limits = (0, MAX_SIGMA)

    def _arguments(self, own: Array, shared: Array, size: tuple[int, ...]) -> Iterable[ArrayLike]:
        depth, height, width = between(self.low, self.high, own).T
        return depth if len(size) == 3 else 0, height, width


@dataclass(frozen=True)
class LowResolution(IntensityStep):
    """Shrinks by a factor from `low` to `high` by nearest neighbour, and enlarges again linearly.

    Args:
        in_plane: Leave a patch's depth alone. "auto" does so for flat patches.

    Example:
        >>> dataset.augment(LowResolution(0.5, 1, p=0.25))
    """

    low: float = 0.5
    high: float = 1.0
    in_plane: InPlane = False
    kind = step_kind("low_resolution")
    limits = (0.01, 1)

    def _arguments(self, own: Array, shared: Array, size: tuple[int, ...]) -> Iterable[ArrayLike]:
        scale = between(self.low, self.high, own[:, 0])
        return 1 if stays_in_plane(self.in_plane, size) else scale, scale, scale


@dataclass(frozen=True)
class Brightness(IntensityStep):
    """Multiplies by a factor from `low` to `high`.

    Example:
        >>> dataset.augment(Brightness(0.9, 1.1))
    """

    low: float = 0.75
    high: float = 1.25
    kind = step_kind("brightness")


@dataclass(frozen=True)
class Contrast(IntensityStep):
    """Stretches about the mean by a factor from `low` to `high`, keeping the image's range.

    Example:
        >>> dataset.augment(Contrast(0.75, 1.25, p=0.15))
    """

    low: float = 0.75
    high: float = 1.25
    kind = step_kind("contrast")


@dataclass(frozen=True)
class Gamma(IntensityStep):
    """Raises the image's range to a power from `low` to `high`, keeping mean and deviation.

    Args:
        invert: Do so to the negative image, which bends the bright end in place of the dark.

    Example:
        >>> dataset.augment(Gamma(0.7, 1.5, p=0.3))
    """

    low: float = 0.7
    high: float = 1.5
    invert: bool = False
    kind = step_kind("gamma")
    limits = (0.01, 100)

    def _arguments(self, own: Array, shared: Array, size: tuple[int, ...]) -> Iterable[ArrayLike]:
        return *super()._arguments(own, shared, size), bool(self.invert)


@dataclass(frozen=True)
class BiasField(IntensityStep):
    """Multiplies by a smooth field, as an MRI coil does: the exponential of a cubic polynomial.

    A bound is drawn from `low` to `high`, and each coefficient from within plus and minus that.
    `BiasField(0.5, 0.5)` is TorchIO's `RandomBiasField()`.

    Example:
        >>> dataset.augment(BiasField(0, 0.3, p=0.2))
    """

    low: float = 0.0
    high: float = 0.5
    kind = step_kind("bias_field")
    limits = (0, 2)

    def _arguments(self, own: Array, shared: Array, size: tuple[int, ...]) -> Iterable[ArrayLike]:
        return between(self.low, self.high, own[:, 0]), len(size) == 3


@dataclass(frozen=True)
class Cutout(IntensityStep):
    """Sets boxes to a value. Each side is a share from `low` to `high` of the image's side.

    The boxes lie within the image and may overlap. They are the same in all channels, image fields
    and context slices, so that none shows what another hides. Labels stay as they are.

    Args:
        boxes: How many there are.
        value: What they are set to, on the scale of the normalised image.

    Example:
        >>> dataset.augment(Cutout(0.1, 0.2, boxes=8))
    """

    low: float = 0.1
    high: float = 0.3
    boxes: int = 4
    value: float = 0.0
    kind = step_kind("cutout")
    limits = (0, 1)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require("value", -1e9, 1e9)
        if not isinstance(self.boxes, Integral) or not 1 <= int(self.boxes) <= 1024:
            raise UsageError(f"{self!r}: boxes must be a whole number from 1 to 1024.")

    def _arguments(self, own: Array, shared: Array, size: tuple[int, ...]) -> Iterable[ArrayLike]:
        seed = shared[:, 0]  # The step's own seed differs between channels.
        return self.low, self.high, self.boxes, self.value, seed, len(size) == 3
