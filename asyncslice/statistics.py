"""Whole-volume statistics."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from asyncslice.grid import Array

# Voxels per step: few enough that a float64 copy of them stays in the processor's cache.
_BLOCK = 1 << 18
# A prime, so that a sample of a block does not keep to the same columns.
_SAMPLE_STEP = 509
_QUANTILES = np.array([0.005, 0.995])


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
    """Describe `voxels * slope + intercept` for each entry of the first axis.

    Percentiles are exact, with NumPy's default interpolation. The volume is never copied or sorted.
    """
    describe = _from_histogram if _is_narrow(voxels) and voxels.size else _from_values
    return tuple(describe(channel, slope, intercept) for channel in voxels)


def value_counts(voxels: Array) -> tuple[Array, Array]:
    """The distinct values of an integer array, ascending, and how often each occurs."""
    if not _is_narrow(voxels):
        values, counts = np.empty(0, voxels.dtype), np.empty(0, np.int64)
        for block in _blocks(voxels):
            found, lengths = _runs(block) or np.unique(block, return_counts=True)
            values, places = np.unique(np.concatenate([values, found]), return_inverse=True)
            counts = np.bincount(places, np.concatenate([counts, lengths])).astype(np.int64)
        return values, counts

    # Counting bit patterns needs no search for the range, and no subtraction.
    bits = np.dtype(f"u{voxels.itemsize}")
    histogram = np.zeros(256**voxels.itemsize, np.int64)
    for block in _blocks(voxels.view(bits)):
        # Indices of any other type go through a slower, buffered cast.
        np.add.at(histogram, *(_runs(block) or (block.astype(np.intp), 1)))
    present = np.flatnonzero(histogram)
    values = present.astype(bits).view(voxels.dtype)
    order = np.argsort(values)
    return values[order], histogram[present][order]


def smallest_label_dtype(low: float, high: float) -> np.dtype[Any]:
    """The first of the integer types that torch can compute with that holds a range."""
    for name in ("uint8", "int16", "int32"):
        limits = np.iinfo(np.dtype(name))
        if limits.min <= low and high <= limits.max:
            return np.dtype(name)
    return np.dtype("int64")


def _is_narrow(voxels: Array) -> bool:
    return voxels.dtype.kind in "biu" and voxels.itemsize <= 2


def _blocks(voxels: Array) -> Iterator[Array]:
    """The voxels in memory order, in flat pieces that are valid until the next is taken."""
    pieces = np.nditer(voxels, ("external_loop", "buffered", "zerosize_ok"), buffersize=_BLOCK)
    return cast(Iterator[Array], pieces)


def _runs(block: Array) -> tuple[Array, Array] | None:
    """Value and length of each run, if the runs are long enough to save work, as in a mask."""
    sample = block[: len(block) - 1 : _SAMPLE_STEP]
    if np.count_nonzero(sample != block[1::_SAMPLE_STEP]) > len(sample) // 4:
        return None
    changes = block[1:] != block[:-1]
    if np.count_nonzero(changes) > len(block) // 16:
        return None
    ends = np.concatenate([[-1], np.flatnonzero(changes), [len(block) - 1]])
    return block[ends[1:]], ends[1:] - ends[:-1]


def _from_histogram(channel: Array, slope: float, intercept: float) -> ChannelStatistics:
    return counted_statistics(*value_counts(channel), slope, intercept)


def counted_statistics(
    raw: Array, counts: Array, slope: float = 1.0, intercept: float = 0.0
) -> ChannelStatistics:
    """Describe a channel from what `value_counts` gives for it."""
    values = raw.astype(np.float64) * slope + intercept
    if slope < 0:
        values, counts = values[::-1], counts[::-1]
    mean = float(np.average(values, weights=counts))
    cumulative = np.cumsum(counts)
    ranks = _QUANTILES * (cumulative[-1] - 1)
    below = values[np.searchsorted(cumulative, np.floor(ranks), "right")]
    above = values[np.searchsorted(cumulative, np.ceil(ranks), "right")]
    low, high = (below + (above - below) * (ranks % 1)).tolist()
    return ChannelStatistics(
        min=float(values[0]),
        max=float(values[-1]),
        mean=mean,
        std=math.sqrt(np.average((values - mean) ** 2, weights=counts)),
        low=low,
        high=high,
        nonfinite=0,
        integral=bool((values == np.rint(values)).all()),
    )


def _from_values(channel: Array, slope: float, intercept: float) -> ChannelStatistics:
    # Both percentiles lie in the outer half percent, so only those voxels are kept.
    tail_size = int(_QUANTILES[0] * channel.size) + 2
    least, negated_greatest = _Least(tail_size), _Least(tail_size)
    count, integral = 0, True
    for values in _finite_values(channel, slope, intercept):
        count += len(values)
        integral = integral and bool((values == np.rint(values)).all())
        least.add(values)
        negated_greatest.add(np.negative(values, out=values))
    if count == 0:
        return ChannelStatistics(0.0, 0.0, 0.0, 0.0, 0.0, 0.0, channel.size, False)

    rank = float(_QUANTILES[0] * (count - 1))
    minimum, maximum = least.at(0), 0.0 - negated_greatest.at(0)
    # In this unit, a power of two, no sum or square can overflow.
    unit = 2.0 ** (math.frexp(max(-minimum, maximum, 1e-300))[1] - 1)
    mean, std = _moments(_finite_values(channel, slope, intercept), unit)
    return ChannelStatistics(
        min=minimum,
        max=maximum,
        mean=min(max(mean, minimum), maximum),
        std=std if minimum < maximum else 0.0,
        low=least.at(rank),
        high=0.0 - negated_greatest.at(rank),
        nonfinite=channel.size - count,
        integral=integral and count == channel.size,
    )


def _finite_values(channel: Array, slope: float, intercept: float) -> Iterator[Array]:
    for block in _blocks(channel):
        with np.errstate(over="ignore", invalid="ignore"):
            values = block.astype(np.float64)
            if (slope, intercept) != (1, 0):
                values *= slope
                values += intercept
        finite = np.isfinite(values)
        if finite.all():
            yield values
        elif finite.any():
            yield values[finite]


def _moments(blocks: Iterator[Array], unit: float) -> tuple[float, float]:
    """Mean and standard deviation, pooled from each block's so that no digits cancel."""
    parts = []
    for values in blocks:
        values *= 1 / unit
        centre = values.mean()
        values -= centre
        parts.append((len(values), centre, np.square(values, out=values).mean()))
    sizes, means, variances = np.array(parts).T
    mean = float(np.average(means, weights=sizes))
    variance = np.average(variances + (means - mean) ** 2, weights=sizes)
    return mean * unit, math.sqrt(variance) * unit


class _Least:
    """The `size` least of all values added."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._parts: list[Array] = []
        self._bound = math.inf

    def add(self, values: Array) -> None:
        self._parts.append(values[values < self._bound])
        if sum(map(len, self._parts)) >= 2 * self._size:
            kept = np.partition(np.concatenate(self._parts), self._size - 1)[: self._size]
            self._parts, self._bound = [kept], kept[-1]

    def at(self, rank: float) -> float:
        """The value at a rank that may lie between two values."""
        ranks = [math.floor(rank), math.ceil(rank)]
        below, above = np.partition(np.concatenate(self._parts), ranks)[ranks].tolist()
        return float(below if below == above else below * (1 - rank % 1) + above * (rank % 1))
