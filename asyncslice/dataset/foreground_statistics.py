"""The statistics of a dataset's labelled voxels."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from asyncslice.checks import require_known
from asyncslice.dataset.recipe import Recipe
from asyncslice.dataset.windows import SLICES, Windows, missing_slice
from asyncslice.errors import UsageError
from asyncslice.grid import Array
from asyncslice.order.epoch import group_by
from asyncslice.sources.base import Source
from asyncslice.sources.classes import label_field
from asyncslice.sources.slices import class_mask, patient_counts, stored_slices
from asyncslice.sources.stack import Stack
from asyncslice.statistics import counted_statistics, value_counts

Figures = dict[str, Any]

_MAX_DISTINCT = 2**20
# Of float64's 52. The 11 that stay keep a percentile within 0.05% of its value.
_MAX_DROPPED_BITS = 41


class Histogram:
    """Counts of values in bounded memory: past _MAX_DISTINCT of them, they lose their last bits.

    The mean and deviation are pooled from the values as they come, and so stay exact.
    """

    def __init__(self) -> None:
        self._values: list[Array] = []
        self._counts: list[Array] = []
        self._dropped_bits = self._merged = self._largest = 0
        self.total = self._mean = self._squares = 0.0

    def add(self, raw: Array, slope: float, intercept: float) -> None:
        """Count the finite ones among `raw * slope + intercept`."""
        values, counts = value_counts(raw) if raw.itemsize <= 2 else np.unique_counts(raw)
        with np.errstate(over="ignore", invalid="ignore"):
            values = values.astype(np.float64) * slope + intercept
        finite = np.isfinite(values)
        values, counts = values[finite], counts[finite]
        if len(values):
            mean = float(np.average(values, weights=counts))
            self._pool(
                values, counts, mean, float(np.average((values - mean) ** 2, weights=counts))
            )

    def add_as_one(self, other: "Histogram") -> None:
        """Count another histogram's values with a weight of 1 in all."""
        if other.total:
            other._merge()
            self._largest = max(self._largest, int(other.total))
            weights = other._counts[0] / other.total
            self._pool(other._values[0], weights, other._mean, other._squares / other.total)

    def _pool(self, values: Array, counts: Array, mean: float, variance: float) -> None:
        count = float(counts.sum())
        shift, self.total = mean - self._mean, self.total + count
        self._mean += shift * count / self.total
        self._squares += count * (variance + shift * shift * (self.total - count) / self.total)
        self._values.append(values)
        self._counts.append(counts)
        if sum(map(len, self._values)) > self._merged + _MAX_DISTINCT:
            self._merge()

    def figures(self) -> dict[str, float]:
        """Return the 0.5th and 99.5th percentile, the mean and the standard deviation."""
        self._merge()
        # As if each histogram that was added had as many values as the largest.
        ends = np.rint(np.cumsum(self._counts[0]) * max(self._largest, 1))
        counted = counted_statistics(self._values[0], np.diff(ends, prepend=0))
        std = math.sqrt(self._squares / self.total) if counted.min < counted.max else 0.0
        return {"low": counted.low, "high": counted.high, "mean": self._mean, "std": std}

    def _merge(self) -> None:
        values, counts = np.concatenate(self._values), np.concatenate(self._counts)
        order = np.argsort(values, kind="stable")  # Which is quick on sorted runs.
        values, counts = values[order], counts[order]
        while True:
            values = (values.view(np.int64) & (-1 << self._dropped_bits)).view(np.float64)
            starts = np.flatnonzero(np.concatenate([[True], values[1:] != values[:-1]]))
            if len(starts) <= _MAX_DISTINCT or self._dropped_bits == _MAX_DROPPED_BITS:
                break
            self._dropped_bits += 1
        self._values, self._counts = [values[starts]], [np.add.reduceat(counts, starts)]
        self._merged = len(starts)


def foreground_statistics(source: Source, windows: Windows, recipe: Recipe) -> dict[str, Figures]:
    """Return by image field each figure of its one channel, or a list with that of each."""
    labels = label_field(source)
    label = labels.name
    wanted = recipe.fields and [name for name in recipe.fields if name not in source.labels]
    if wanted == []:
        raise UsageError("foreground_statistics needs an image, but fields has only label maps.")
    histograms: dict[str, list[Histogram]] = {}
    for patient, slices in _slices_to_read(windows, recipe):
        if labels.annotated(patient) == ():
            continue
        stacks = source.open(patient, wanted and [*wanted, label])
        where = f"patient {source.patients[patient]!r}"
        require_known("label field", label, stacks, where)
        counts = patient_counts(labels, patient, stacks[label])
        if slices is not None and slices[-1] >= counts.depth:
            raise missing_slice(source.patients[patient], slices[-1], counts.depth)
        labelled = np.intersect1d(counts.slices, counts.slices if slices is None else slices)
        positions = counts.depth - 1 - labelled[::-1] if stacks[label].flipped else labelled
        images = {name: stack for name, stack in stacks.items() if name not in source.labels}
        for name, own in _histograms(images, stacks[label], counts.present, positions).items():
            channels = histograms.setdefault(name, [Histogram() for _ in own])
            if len(channels) != len(own):
                raise UsageError(
                    f"{name!r} has {len(own)} channels in {where}, but {len(channels)} in those "
                    "before it. Give every patient the same channels."
                )
            for channel, histogram in zip(channels, own, strict=True):
                channel.add_as_one(histogram)
    if not histograms or not all(channel.total for own in histograms.values() for channel in own):
        raise UsageError(
            f"There is no labelled voxel with a finite value in the {len(windows)} slices from "
            f"{source.name}. Check classes= and any filter, or use normalize='zscore'."
        )
    return {name: _figures(channels) for name, channels in histograms.items()}


def _histograms(
    images: dict[str, Stack], labels: Stack, classes: Sequence[int], positions: Array
) -> dict[str, list[Histogram]]:
    """Return by image the histogram of each channel's labelled voxels, in some slices."""
    histograms = {name: [Histogram() for _ in range(s.shape[0])] for name, s in images.items()}
    readers = {name: stored_slices(stack, positions) for name, stack in images.items()}
    for pixels in stored_slices(labels, positions):
        mask = class_mask(labels, pixels, classes)
        for name, stack in images.items():
            for histogram, channel in zip(histograms[name], next(readers[name]), strict=True):
                histogram.add(channel[mask], stack.slope, stack.intercept)
    return histograms


def _figures(channels: Sequence[Histogram]) -> Figures:
    each = [channel.figures() for channel in channels]
    return {name: [own[name] for own in each] for name in each[0]} if each[1:] else each[0]


def _slices_to_read(windows: Windows, recipe: Recipe) -> Iterator[tuple[int, Array | None]]:
    """Yield each patient with its distinct slices, or with None if its windows cover them all."""
    for rows in group_by(windows.patients):
        patient = windows.patients.item(rows[0])
        if recipe.axes == 3 and windows.noun != SLICES:
            yield patient, None
        elif windows.selection is None:
            yield patient, np.unique(windows.slices[rows])
        else:
            yield patient, windows.selected_slices(patient)
