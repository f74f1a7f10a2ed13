"""What the values of a whole image or label map come to."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, NamedTuple, cast

import numpy as np

from asyncslice.grid import Array

# Voxels per step: few enough that a float64 copy of them stays in the processor's cache.
_BLOCK = 1 << 18
# A prime, so that a sample of a block does not keep to the same columns.
_SAMPLE_STEP = 509
_QUANTILES = np.array([0.005, 0.995])
# The share of voxels that may fall between channels which were resampled one by one.
_SEAMS = 0.01

# For each of three axes, the first index and the one after the last.
Box = tuple[tuple[int, int], ...]


class Moments(NamedTuple):
    """How many values there are, their mean and their standard deviation."""

    size: int
    mean: float
    std: float


@dataclass(frozen=True)
class ChannelStatistics:
    """One channel's scaled values. Only finite voxels count, so every figure is finite.

    Attributes:
        low: The 0.5th percentile.
        high: The 99.5th percentile.
        nonfinite: How many voxels are NaN or infinite.
        integral: Whether every voxel is a finite whole number.
        nonzero: Of the voxels that are not 0. Stores before version 3 lack it.
        zeros: How many voxels are 0, where `nonzero` is known.
    """

    min: float
    max: float
    mean: float
    std: float
    low: float
    high: float
    nonfinite: int
    integral: bool
    nonzero: Moments | None = None
    zeros: int = 0

    def without_zeros(self, count: int) -> Moments:
        """The moments that remain when `count` zeros are trimmed away. It needs `nonzero`."""
        assert self.nonzero is not None
        size, mean, std = self.nonzero
        total = size + max(self.zeros - count, 0)
        share = size / max(total, 1)
        spread = math.hypot(std, mean * math.sqrt(1 - share))
        return Moments(total, mean * share, math.sqrt(share) * spread)


def channel_statistics(
    voxels: Array,
    slope: float = 1.0,
    intercept: float = 0.0,
    padding: Sequence[tuple[float, float] | None] = (),
) -> tuple[ChannelStatistics, ...]:
    """Describe `voxels * slope + intercept` for each entry of the first axis.

    Percentiles are exact, with NumPy's default interpolation. The volume is never copied or sorted.

    Args:
        padding: By channel, the least and greatest unscaled value of voxels that are no part of
            the scan. They are left out, unless the channel has no others.
    """
    describe = _from_histogram if _is_narrow(voxels) and voxels.size else _from_values
    channels = zip_longest(voxels, padding)
    return tuple(describe(channel, slope, intercept, bounds) for channel, bounds in channels)


def nonzero_box(voxels: Array, slope: float = 1.0, intercept: float = 0.0) -> Box | None:
    """The box round the scaled values other than 0 in any channel; None if there are none.

    `voxels` has channels and then three axes. Only the margins are looked at.
    """
    box = [slice(0, size) for size in voxels.shape]

    def is_blank(axis: int, index: int) -> bool:
        face = voxels[*box[:axis], slice(index, index + 1), *box[axis + 1 :]]
        if intercept:
            return not (face.astype(np.float64) * slope + intercept).any()
        return not face.any()

    # Faces across the fastest axis are slow to read, so the box is shrunk along the others first.
    for axis in sorted((1, 2, 3), key=lambda axis: -abs(voxels.strides[axis])):
        indices = range(voxels.shape[axis])
        first = next((index for index in indices if not is_blank(axis, index)), None)
        if first is None:
            return None
        last = next(index for index in reversed(indices) if not is_blank(axis, index))
        box[axis] = slice(first, last + 1)
    return tuple((side.start, side.stop) for side in box[1:])


def enclosing_box(boxes: Iterable[Box | None], shape: tuple[int, ...]) -> Box:
    """The box round the `nonzero_box` of several fields; all of `shape` if each is blank."""
    found = np.array([box for box in boxes if box] or [tuple((0, size) for size in shape)])
    starts, stops = found[..., 0].min(axis=0), found[..., 1].max(axis=0)
    return tuple(zip(starts.tolist(), stops.tolist(), strict=True))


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


def background_channel(voxels: Array) -> int | None:
    """Find the channel of a one-hot (c, z, y, x) map that is set just where no other is.

    Where the channels share the volume out, that is true of each. The background is then the first
    channel if that holds any of the volume's corners, or else the one that holds most.
    """
    if len(voxels) == 1:
        return None
    ends = np.array([0, -1])
    corners = voxels[np.ix_(np.arange(len(voxels)), ends, ends, ends)]
    held = np.count_nonzero(corners, axis=(1, 2, 3))
    channel = 0 if held[0] else int(held.argmax())
    exceptions = sum(
        np.count_nonzero((pixels[channel] != 0) == np.delete(pixels, channel, 0).any(axis=0))
        for pixels in voxels.swapaxes(0, 1)
    )
    return channel if held[channel] and exceptions <= _SEAMS * voxels[0].size else None


def ignore_value(in_use: Iterable[int]) -> int:
    """Choose a value that no class has: the highest free one of the smallest type."""
    taken = set(in_use)
    for highest, lowest in ((255, 1), (2**15 - 1, 256), (2**31 - 1, 2**15)):
        for value in range(highest, lowest - 1, -1):
            if value not in taken:
                return value
    raise AssertionError("A label map cannot hold that many values.")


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


def _from_histogram(
    channel: Array, slope: float, intercept: float, padding: tuple[float, float] | None
) -> ChannelStatistics:
    values, counts = value_counts(channel)
    if padding and (kept := ~within(values, padding)).any():
        values, counts = values[kept], counts[kept]
    return counted_statistics(values, counts, slope, intercept)


def within(values: Array, bounds: tuple[float, float]) -> Array:
    """Where values lie from the first bound to the second, as padding does. NaN does not."""
    return np.logical_and(values >= bounds[0], values <= bounds[1])


def counted_statistics(
    raw: Array, counts: Array, slope: float = 1.0, intercept: float = 0.0
) -> ChannelStatistics:
    """Describe a channel from what `value_counts` gives for it."""
    values = raw.astype(np.float64) * slope + intercept
    if slope < 0:
        values, counts = values[::-1], counts[::-1]
    moments = _pooled(counts, values)
    nonzero = _pooled(counts[values != 0], values[values != 0])
    cumulative = np.cumsum(counts)
    ranks = _QUANTILES * (cumulative[-1] - 1)
    below = values[np.searchsorted(cumulative, np.floor(ranks), "right")]
    above = values[np.searchsorted(cumulative, np.ceil(ranks), "right")]
    low, high = (below + (above - below) * (ranks % 1)).tolist()
    return ChannelStatistics(
        min=float(values[0]),
        max=float(values[-1]),
        mean=moments.mean,
        std=moments.std,
        low=low,
        high=high,
        nonfinite=0,
        integral=bool((values == np.rint(values)).all()),
        nonzero=nonzero,
        zeros=moments.size - nonzero.size,
    )


def _from_values(
    channel: Array, slope: float, intercept: float, padding: tuple[float, float] | None
) -> ChannelStatistics:
    size = channel.size
    if padding:
        kept = sum(np.count_nonzero(~within(block, padding)) for block in _blocks(channel))
        size, padding = (int(kept), padding) if kept else (size, None)
    # Both percentiles lie in the outer half percent, so only those voxels are kept.
    tail_size = int(_QUANTILES[0] * channel.size) + 2
    least, negated_greatest = _Least(tail_size), _Least(tail_size)
    count, integral = 0, True
    for values in _finite_values(channel, slope, intercept, padding):
        count += len(values)
        integral = integral and bool((values == np.rint(values)).all())
        least.add(values)
        negated_greatest.add(np.negative(values, out=values))
    if count == 0:
        return ChannelStatistics(0.0, 0.0, 0.0, 0.0, 0.0, 0.0, size, False, Moments(0, 0.0, 0.0))

    rank = float(_QUANTILES[0] * (count - 1))
    minimum, maximum = least.at(0), 0.0 - negated_greatest.at(0)
    # In this unit, a power of two, no sum or square can overflow.
    unit = 2.0 ** (math.frexp(max(-minimum, maximum, 1e-300))[1] - 1)
    parts, nonzero_parts = [], []
    for values in _finite_values(channel, slope, intercept, padding):
        is_nonzero = values != 0
        others = None if is_nonzero.all() else values[is_nonzero]
        parts.append(_block_moments(values, unit))
        nonzero_parts.append(parts[-1] if others is None else _block_moments(others, unit))
    _, mean, std = _pooled(*np.array(parts).T, unit=unit)
    nonzero = _pooled(*np.array(nonzero_parts).T, unit=unit)
    return ChannelStatistics(
        min=minimum,
        max=maximum,
        mean=min(max(mean, minimum), maximum),
        std=std if minimum < maximum else 0.0,
        low=least.at(rank),
        high=0.0 - negated_greatest.at(rank),
        nonfinite=size - count,
        integral=integral and count == size,
        nonzero=nonzero,
        zeros=count - nonzero.size,
    )


def _finite_values(
    channel: Array, slope: float, intercept: float, padding: tuple[float, float] | None
) -> Iterator[Array]:
    for block in _blocks(channel):
        with np.errstate(over="ignore", invalid="ignore"):
            values = block.astype(np.float64)
            if (slope, intercept) != (1, 0):
                values *= slope
                values += intercept
        finite = np.isfinite(values)
        if padding:
            finite &= ~within(block, padding)
        if finite.all():
            yield values
        elif finite.any():
            yield values[finite]


class _BlockMoments(NamedTuple):
    size: int
    mean: float
    variance: float


def _block_moments(values: Array, unit: float) -> _BlockMoments:
    """The moments of `values / unit`. It overwrites the values."""
    if not len(values):
        return _BlockMoments(0, 0.0, 0.0)
    values *= 1 / unit
    mean = values.mean()
    values -= mean
    return _BlockMoments(len(values), mean, np.square(values, out=values).mean())


def _pooled(
    sizes: Array, means: Array, variances: Array | float = 0, *, unit: float = 1
) -> Moments:
    """The moments of all values, pooled from those of groups so that no digits cancel."""
    if not sizes.any():
        return Moments(0, 0.0, 0.0)
    mean = float(np.average(means, weights=sizes))
    variance = np.average(variances + (means - mean) ** 2, weights=sizes)
    return Moments(int(sizes.sum()), mean * unit, math.sqrt(variance) * unit)


class _Least:
    """Keeps the `size` least of all values that are added."""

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
