"""Counting what each slice of a label map holds."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from asyncslice.errors import ConversionError
from asyncslice.grid import Array, Geometry
from asyncslice.statistics import (
    ChannelStatistics,
    background_channel,
    counted_statistics,
    value_counts,
)
from asyncslice.store.counts import ClassCounts
from asyncslice.store.encoding import (
    MAX_CLASSES,
    MAX_COUNTS,
    MAX_NONZERO_COUNTS,
    decode_counts,
    encode_counts,
)
from asyncslice.store.records import LabelRecord
from asyncslice.store.writer import iter_slices


def describe_labels(
    voxels: Array, geometry: Geometry, planes: Sequence[str], file: str
) -> LabelRecord:
    """Count (c, z, y, x) voxels by value, and by channel where they may be one-hot."""
    stacks = {plane: geometry.stack(voxels, plane) for plane in planes}
    record = _record({plane: _count_values(stack, file) for plane, stack in stacks.items()})
    if not may_be_one_hot(record, len(voxels)):
        return record
    channels = _record({plane: _count_channels(stack) for plane, stack in stacks.items()})
    return replace(record, channels=channels, background=background_channel(voxels))


def describe_unlabelled(voxels: Array, geometry: Geometry, planes: Sequence[str]) -> LabelRecord:
    """The counts of a map that holds one value throughout."""
    counts = {}
    for plane in planes:
        depth = geometry.stack_shape(plane)[0]
        values, sizes = np.full(depth, voxels.flat[0]), np.full(depth, voxels.size // depth)
        counts[plane] = ClassCounts.from_entries(np.arange(depth), values, sizes, depth)
    return _record(counts)


def label_statistics(record: LabelRecord, geometry: Geometry) -> ChannelStatistics:
    """The statistics of a map of one channel, without another pass over its voxels."""
    counts = decode_counts(record, geometry, next(iter(record.counts)))
    totals = counts.totals()
    values, places = np.unique([*counts.present, 0], return_inverse=True)
    totals = np.bincount(places, np.append(totals, math.prod(geometry.shape) - totals.sum()))
    return counted_statistics(values[totals > 0], totals[totals > 0])


def may_be_one_hot(record: LabelRecord, channels: int) -> bool:
    """Whether a label map is several binary masks."""
    return channels > 1 and len(record.present) <= 1


def _record(planes: dict[str, ClassCounts]) -> LabelRecord:
    present = next(iter(planes.values())).present
    return LabelRecord(present, {plane: encode_counts(counts) for plane, counts in planes.items()})


def _count_values(stack: Array, file: str) -> ClassCounts:
    depth, entries, found = stack.shape[1], 0, []
    classes: set[int] = set()
    for pixels in iter_slices(stack):
        values, sizes = value_counts(pixels)
        found.append((values, sizes))
        classes.update(values[values != 0].tolist())
        entries += len(values)
        # An image that is mistaken for a label map would swell the catalog.
        if len(classes) > min(MAX_CLASSES, MAX_COUNTS // depth):
            raise _too_many(file, f"{min(MAX_CLASSES, MAX_COUNTS // depth):,} values")
        if entries > MAX_NONZERO_COUNTS:
            raise _too_many(file, f"{MAX_NONZERO_COUNTS:,} pairs of a slice and a value")
    slices = np.repeat(np.arange(depth), [len(values) for values, _ in found])
    values, sizes = map(np.concatenate, zip(*found, strict=True))
    return ClassCounts.from_entries(slices, values, sizes, depth)


def _too_many(file: str, what: str) -> ConversionError:
    return ConversionError(
        f"{file} has over {what}, too many for a label map. To keep it as an image field, pass "
        "--label none."
    )


def _count_channels(stack: Array) -> ClassCounts:
    table = np.array([[*map(np.count_nonzero, pixels)] for pixels in iter_slices(stack)])
    slices, channels = table.nonzero()
    return ClassCounts.from_entries(slices, channels + 1, table[slices, channels], len(table))
