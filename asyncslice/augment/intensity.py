"""The steps that change the values of images. Each channel draws its own, but for noise's sigma."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from asyncslice.augment.step import InPlane, Step, between, stays_in_plane
from asyncslice.grid import Array
from asyncslice.read.plan import MAX_SIGMA, StepKind


class IntensityStep(Step):
    """A step that draws from a range, for each channel with the probability `per_channel`."""

    kind: ClassVar[StepKind]
    limits: ClassVar[tuple[float, float]] = (0, 100)
    low: float
    high: float
    per_channel: float

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require("per_channel", 0, 1)
        self._require_range(*self.limits, (self.low, self.high))

    def values(self, own: Array, shared: Array, size: tuple[int, ...]) -> Array:
        """The plan's three values, from a channel's three draws and from its sample's.

        A range around 1 gives as many factors below 1 as above, as in nnU-Net.
        """
        if not self.low < 1 < self.high:
            return between(self.low, self.high, own)
        return np.interp(own, [0, 0.5, 1], [self.low, 1, self.high])


@dataclass(frozen=True)
class Noise(IntensityStep):
    """Adds Gaussian noise, with a standard deviation from `low` to `high`.

    Example:
        >>> dataset.augment(Noise(0, 0.05, p=0.2))
    """

    low: float = 0.0
    high: float = 0.1
    p: float = 1.0
    per_channel: float = 1.0
    kind = StepKind.NOISE
    limits = (0, 1e9)

    def values(self, own: Array, shared: Array, size: tuple[int, ...]) -> Array:
        return between(self.low, self.high, shared)


@dataclass(frozen=True)
class Blur(IntensityStep):
    """A Gaussian blur, with a sigma from `low` to `high` voxels for each axis.

    Example:
        >>> dataset.augment(Blur(0.5, 1.5, p=0.2))
    """

    low: float = 0.5
    high: float = 1.0
    p: float = 1.0
    per_channel: float = 1.0
    kind = StepKind.BLUR
    limits = (0, MAX_SIGMA)

    def values(self, own: Array, shared: Array, size: tuple[int, ...]) -> Array:
        return between(self.low, self.high, own) * (len(size) == 3, 1, 1)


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
    p: float = 1.0
    per_channel: float = 1.0
    in_plane: InPlane = False
    kind = StepKind.LOW_RESOLUTION
    limits = (0.01, 1)

    def values(self, own: Array, shared: Array, size: tuple[int, ...]) -> Array:
        changed = not stays_in_plane(self.in_plane, size), True, True
        return np.where(changed, between(self.low, self.high, own[:, :1]), 1)


@dataclass(frozen=True)
class Brightness(IntensityStep):
    """Multiplies by a factor from `low` to `high`.

    Example:
        >>> dataset.augment(Brightness(0.9, 1.1))
    """

    low: float = 0.75
    high: float = 1.25
    p: float = 1.0
    per_channel: float = 1.0
    kind = StepKind.BRIGHTNESS


@dataclass(frozen=True)
class Contrast(IntensityStep):
    """Stretches about the mean by a factor from `low` to `high`, keeping the image's range.

    Example:
        >>> dataset.augment(Contrast(0.75, 1.25, p=0.15))
    """

    low: float = 0.75
    high: float = 1.25
    p: float = 1.0
    per_channel: float = 1.0
    kind = StepKind.CONTRAST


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
    p: float = 1.0
    per_channel: float = 1.0
    invert: bool = False
    kind = StepKind.GAMMA
    limits = (0.01, 100)

    def values(self, own: Array, shared: Array, size: tuple[int, ...]) -> Array:
        return np.where((True, False, False), super().values(own, shared, size), bool(self.invert))
