"""One field of one patient as outputs of a read plan, which lack only their place."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from asyncslice.dataset.layout import Layout
from asyncslice.dataset.normalization import ZSCORE_NONZERO, Rule, coefficients
from asyncslice.dataset.recipe import Recipe
from asyncslice.errors import UsageError
from asyncslice.grid import Array
from asyncslice.read import plan
from asyncslice.read.plan import CLASS, plain_outputs
from asyncslice.sources.base import Source
from asyncslice.sources.classes import label_field
from asyncslice.sources.labels import label_dtype
from asyncslice.sources.nonzero import find_nonzero
from asyncslice.sources.slices import stored_slices
from asyncslice.sources.stack import Stack
from asyncslice.statistics import ChannelStatistics, smallest_label_dtype

_IMAGE_FLAGS = {None: 0, "linear": 0, "nearest": plan.NEAREST, "area": plan.AREA}
_LABEL_FLAGS = {None: plan.NEAREST, "nearest": plan.NEAREST, "linear": plan.BY_CLASS}


class Field:
    """How a stack's values are delivered.

    Attributes:
        channels: For each channel of the sample, the stored one and its rule, if it has one.
        classes: The table that its labels go through, if any; for regions, each one's in turn.
        refusal: Why it may not be read, if it may not.
    """

    def __init__(
        self, source: Source, recipe: Recipe, patient: int, name: str, stack: Stack, layout: Layout
    ) -> None:
        self.stack, self.layout, options = stack, layout, recipe.options
        labels = source.labels.get(name)
        self.is_label, self.refusal = bool(labels), labels.refusal(patient) if labels else None
        self._source, self._patient, self._name = source, patient, name
        self._what = f"field {name!r} of {layout.name}"
        self.channels = [
            (channel, rule)
            for channel in range(stack.shape[0])
            for rule in recipe.rules(source, name, channel) or [None]
        ]
        kind = options.interpolation.get(name, self.is_label)
        self._flags = (_LABEL_FLAGS if self.is_label else _IMAGE_FLAGS)[kind]
        if options.thick_slices and (axis := layout.thick_axis()) is not None:
            self._flags |= plan.NEAREST_ALONG[axis]
        tables = [] if stack.classes is None else [stack.classes]
        if recipe.regions and labels is label_field(source):
            tables = _region_tables(stack, recipe.regions.values(), labels.ignore)
            self._flags |= plan.MAP_WINNER
            self.channels *= len(tables)
        self.classes = plan.joined(tables) if tables else np.empty(0, CLASS)
        self._class_count = len(tables[0]) if tables else 0
        self.dtype = recipe.dtypes[name] if name in recipe.dtypes else self._default_dtype()
        self._pad = options.pad.get(name, self.is_label)
        if self._pad is None and labels:
            self._pad = float(labels.padding(patient))
        self._kind: Any = np.float64 if self.dtype == np.float64 else np.float32
        self._check_cast()

    def outputs(self, shape: tuple[int, ...], may_leave: bool) -> Array:
        """Return the outputs that fill a (channels, *shape) array.

        Args:
            may_leave: Whether even a window that fits the patient may show padding, for which the
                volume's statistics may have to be computed.
        """
        stack, layout = self.stack, self.layout
        may_pad = may_leave or (layout.size > layout.resampled).any()
        outputs = plain_outputs(len(self.channels), shape, self.dtype)
        outputs["slope"], outputs["intercept"] = stack.slope, stack.intercept
        outputs["flags"] = self._flags
        if layout.is_trimmed:
            outputs["box_start"], outputs["box_shape"] = layout.origin, layout.stored
        if self._class_count:
            outputs["flags"] |= plan.MAP_CLASSES
            outputs["class_count"] = self._class_count
            outputs["first_class"] = np.arange(len(outputs)) * self._class_count % len(self.classes)
        for place, (channel, rule) in enumerate(self.channels):
            output = outputs[place]
            output["channel"] = channel
            if rule:
                output["flags"] |= plan.NORMALIZE | (
                    plan.KEEP_ZEROS if rule == ZSCORE_NONZERO else 0
                )
                numbers = self.coefficients(place, self._kind)
                output["offset"], output["range"], output["low"], output["high"] = numbers
            if may_pad:
                output["pad"] = self._pad_value(place)
        return outputs

    def coefficients(self, place: int, kind: Any) -> tuple[float, float, float, float]:
        """Return the offset, range, low and high by which a channel of the sample is normalised."""
        channel, rule = self.channels[place]
        assert rule
        statistics = partial(self._statistics, channel, rule)
        return coefficients(rule, statistics, channel, kind)

    def _statistics(self, channel: int, rule: Rule) -> ChannelStatistics:
        """Return a channel's statistics. Those that a z-score or "minmax" uses are of the box."""
        statistics = self.stack.statistics[channel]
        if statistics.nonzero is None and (rule == ZSCORE_NONZERO or self.layout.is_trimmed):
            statistics = find_nonzero(self._source, self._patient).statistics[self._name][channel]
        if not self.layout.is_trimmed:
            return statistics
        trimmed = int(np.prod(self.stack.shape[1:]) - self.layout.stored.prod())
        _, mean, std = statistics.without_zeros(trimmed)
        if rule == "minmax" and statistics.zeros == trimmed:  # No 0 is left to be an end.
            low, high = self._box_ranges[channel]
            statistics = replace(statistics, min=low, max=high)
        return replace(statistics, mean=mean, std=std)

    @cached_property
    def _box_ranges(self) -> list[list[float]]:
        """By channel, the least and the greatest finite value in the trimmed box."""
        stack, layout = self.stack, self.layout
        (first, *corner), (depth, *shape) = layout.origin, layout.stored
        rows, columns = map(slice, corner, np.add(corner, shape))
        ends = []
        for pixels in stored_slices(stack, first + np.arange(depth)):
            values = np.ma.masked_invalid(pixels[:, rows, columns] * stack.slope + stack.intercept)
            ends += [values.min(axis=(1, 2)), values.max(axis=(1, 2))]
        by_channel = np.ma.stack(ends, axis=1)
        return [[float(own.min()), float(own.max())] for own in by_channel]

    def _delivered(self, place: int, value: float) -> float:
        if not self.channels[place][1]:
            return value
        offset, span, low, high = map(self._kind, self.coefficients(place, self._kind))
        return float(min(max((self._kind(value) - offset) / span, low), high))

    def _pad_value(self, place: int) -> float:
        if self._pad is None and self.channels[place][1] == ZSCORE_NONZERO:
            return 0
        if self._pad is None:
            return self._delivered(place, self.stack.statistics[self.channels[place][0]].min)
        if not _fits(self._pad, self._pad, self._pad.is_integer(), self.dtype):
            raise UsageError(
                f"pad={self._pad:g} does not fit {self._what}, which is {self.dtype}. Choose "
                "another value, or a wider type in dtypes."
            )
        return float(self._pad)

    def _check_cast(self) -> None:
        stack, dtype = self.stack, self.dtype
        if dtype.kind != "f" and any(rule for _, rule in self.channels):
            raise UsageError(
                f"Normalised values do not fit {dtype}. Give {self._what} a floating type in "
                "dtypes, or leave it out of normalize."
            )
        unscaled = (stack.slope, stack.intercept) == (1, 0)
        if self._class_count:
            values = [0, *self.classes["delivered"].tolist()]
            ranges = [(min(values), max(values), True)]
        elif (unscaled and np.can_cast(stack.dtype, dtype)) or dtype.char in "fd":
            return
        else:
            ranges = []
            for place, (channel, _) in enumerate(self.channels):
                figures = stack.statistics[channel]
                low, high = (self._delivered(place, end) for end in (figures.min, figures.max))
                ranges.append((low, high, figures.integral))
        for low, high, integral in ranges:
            if not _fits(low, high, integral, dtype):
                problem = "" if integral or dtype.kind == "f" else ", not all of them whole numbers"
                raise UsageError(
                    f"Casting {self._what} to {dtype} would change it: its values run from "
                    f"{low:g} to {high:g}{problem}. Choose a wider or a floating type in dtypes."
                )

    def _default_dtype(self) -> np.dtype[Any]:
        if not self.is_label:
            return np.dtype(np.float32)
        if self._class_count:
            return label_dtype(self.classes["delivered"].tolist())
        # The source cannot tell all its patients' values, so the type follows the one it loaded.
        if self.stack.dtype.kind == "f":
            return np.dtype(np.int64)
        limits = np.iinfo(self.stack.dtype)
        return smallest_label_dtype(limits.min, limits.max)


def _region_tables(stack: Stack, regions: Iterable[list[int]], ignore: int | None) -> list[Array]:
    """Return a class table for each region: to 1 within it, to 0 outside, and ignore as is."""
    table = stack.class_table()
    stored, classes = table["stored"], table["delivered"]
    outside = np.where(classes == ignore, classes, 0)
    values = [np.where(np.isin(classes, region), 1, outside) for region in regions]
    return [np.array([*zip(stored, own, strict=True)], CLASS) for own in values]


def _fits(low: float, high: float, integral: bool, dtype: np.dtype[Any]) -> bool:
    if dtype.kind == "f":
        return not float(np.finfo(dtype).max) < max(-low, high) < np.inf
    limits = np.iinfo(dtype)
    return integral and limits.min <= low and high <= limits.max
