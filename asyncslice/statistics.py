"""Whole-volume statistics."""

from dataclasses import dataclass

from asyncslice.geometry import Array


@dataclass(frozen=True)
class ChannelStatistics:
    """One channel's scaled values. Only finite voxels count, so every figure is finite.

    Attributes:
        low: The 0.5th percentile.
        high: The 99.5th percentile.
        nonfinite: How many voxels are NaN or infinite.
        integral: Whether every voxel is a finite whole number.
    """

    min: float
    max: float
    mean: float
    std: float
    low: float
    high: float
    nonfinite: int
    integral: bool


def channel_statistics(
    voxels: Array, slope: float = 1.0, intercept: float = 0.0
) -> tuple[ChannelStatistics, ...]:
    """Describe `voxels * slope + intercept` for each entry of the first axis."""
    raise NotImplementedError
