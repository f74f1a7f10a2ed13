"""What predictions mean: how scores become classes, and which values classes are saved as."""

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np

from asyncslice.checks import listing, whole_number
from asyncslice.dataset.dataset import SliceDataset
from asyncslice.errors import UsageError
from asyncslice.grid import Array
from asyncslice.statistics import smallest_label_dtype
from asyncslice.writer.devices import Device, Values, device_of, dtype_name, is_float

_INT64 = np.iinfo(np.int64)
# Sums of greater scores could become infinite, and then NaN beside a masked logit of -inf.
_GREATEST_SCORE = 1e30


class Labelling:
    """The writer's options on what to save. A voxel's choice is the channel that wins there.

    With a threshold, choices count from 1, and 0 means that no channel is over it.

    Attributes:
        takes_scores: Whether predictions are scores to choose from.
    """

    def __init__(
        self, dataset: SliceDataset, argmax: bool, threshold: Any, values: Any, fill: Any
    ) -> None:
        if not isinstance(fill, Real):
            raise UsageError(f"fill must be a number, not {fill!r}.")
        if threshold is not None and not (_is_number(threshold) and math.isfinite(threshold)):
            raise UsageError(f"threshold must be a finite number, not {threshold!r}.")
        if argmax and threshold is not None:
            raise UsageError(
                "argmax and threshold both choose the class. Use argmax=True for a channel per "
                "class, and threshold for one channel or for regions."
            )
        if argmax and dataset.regions:
            raise UsageError(
                f"The regions {listing(dataset.regions)} may overlap and have no channel for the "
                "background, so argmax=True cannot choose among them. Use threshold=0 for logits, "
                "or threshold=0.5 for probabilities."
            )
        self.fill, self.takes_scores = float(fill), bool(argmax) or threshold is not None
        self._threshold = None if threshold is None else float(threshold)
        self._regions = list(dataset.regions)
        self._classes = [] if threshold is None else [0, *_region_classes(dataset)]
        self._values = _checked_values(values)

    def gives_labels(self, predictions: Values) -> bool:
        """Return whether some predictions are saved as a label map."""
        return self.takes_scores or not is_float(predictions)

    def checked(self, predictions: Values, what: str) -> Values:
        """Return (C, D, H, W) predictions that are safe to blend, or refuse them."""
        self._check_channels(len(predictions))
        fill = self.fill
        if not self.gives_labels(predictions):
            if self._values:
                raise UsageError(
                    "values maps labels, but the predictions are floats. Add argmax=True or "
                    "threshold for scores, or pass label maps as integers."
                )
        elif not (fill.is_integer() and _INT64.min <= fill <= _INT64.max):
            raise UsageError(f"fill={fill:g} cannot be a label. Give a whole number.")
        if dtype_name(predictions) == "uint64" and predictions.max() > _INT64.max:
            raise UsageError(f"The label {predictions.max()} does not fit int64. Renumber them.")
        if not (self.takes_scores and is_float(predictions)):
            return predictions
        greatest = float(device_of(predictions).xp.amax(predictions))  # It is NaN if any score is.
        if math.isnan(greatest):
            raise UsageError(
                f"The scores for {what} hold NaN, so no class can be chosen. Check the model's "
                "weights and input, and whether half precision overflows."
            )
        if greatest > _GREATEST_SCORE:
            floats = device_of(predictions).put(predictions, self.working_dtype(predictions))
            return floats.clip(max=_GREATEST_SCORE)
        return predictions

    def working_dtype(self, predictions: Values) -> str:
        """Return the type in which some predictions are blended."""
        if self.takes_scores or is_float(predictions):
            return "float64" if dtype_name(predictions) == "float64" else "float32"
        return smallest_label_dtype(int(predictions.min()), int(predictions.max())).name

    def prepared(self, device: Device, predictions: Values) -> Values:
        """Return predictions on a device, ready to blend."""
        values = device.put(predictions, self.working_dtype(predictions))
        # Taken off first, so that no rounding in a blend lifts a score that equals it.
        return values - self._threshold if self._threshold else values

    def choose(self, device: Device, scores: Values) -> Values:
        """Return the choice at each voxel of prepared (C, ...) scores.

        A choice that holds at several voxels also holds for any weighted mean of their scores.
        """
        xp, count = device.xp, len(scores)
        ranks = np.arange(1, count + 1, dtype=smallest_label_dtype(0, count))
        ranks = ranks.reshape(-1, *[1] * (scores.ndim - 1))
        if self._threshold is not None:
            return xp.amax((scores > 0) * device.put(ranks), 0)
        # Several times as quick as either library's argmax along the first axis.
        is_greatest = device.equal(scores, xp.amax(scores, 0))
        return count - xp.amax(is_greatest * device.put(ranks[::-1]), 0)

    def saved_labels(self, labels: Array) -> Array:
        """Return the values to save for some choices, or for a label map's own values."""
        if self.takes_scores:
            classes = np.array(self._classes or range(int(labels.max()) + 1))
            table = self._mapped(classes)
            return table.astype(smallest_label_dtype(table.min(), table.max())).take(labels)
        return self._mapped(labels)

    def _mapped(self, labels: Array) -> Array:
        if not self._values:
            return labels
        old, new = np.array(sorted(self._values.items())).T
        places = np.searchsorted(old, labels).clip(max=len(old) - 1)
        return np.where(old[places] == labels, new[places], labels)

    def _check_channels(self, channels: int) -> None:
        if self._threshold is None:
            if self.takes_scores and channels == 1:
                raise UsageError(
                    "argmax=True needs a channel for each class, but the prediction has one. Pass "
                    "the model's whole output, use threshold for a single score, or leave argmax "
                    "out for label maps."
                )
        elif self._regions and channels != len(self._regions):
            raise UsageError(
                f"threshold needs a channel for each of the regions {listing(self._regions)}, but "
                f"the prediction has {channels}. Give the dataset the regions that the model has."
            )
        elif not self._regions and channels > 1:
            raise UsageError(
                f"threshold takes one channel, but the prediction has {channels}. Use argmax=True "
                "for a channel per class, or give the dataset the model's regions."
            )


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def _checked_values(values: Any) -> dict[int, int]:
    if values is None:
        return {}
    if not isinstance(values, Mapping):
        raise UsageError(f"values must map labels to labels, as in {{1: 6}}, not {values!r:.80}.")
    mapping = {
        whole_number("A key of values", old, None): whole_number(f"values[{old}]", new, None)
        for old, new in values.items()
    }
    for label in (*mapping, *mapping.values()):
        if not _INT64.min <= label <= _INT64.max:
            raise UsageError(f"values holds {label}, which does not fit int64.")
    return mapping


def _region_classes(dataset: SliceDataset) -> list[int]:
    """Return the class that each channel paints, when later channels paint over earlier ones."""
    regions = dataset.regions
    if not regions:
        return [1]
    if order := dataset.recipe.region_order(dataset.source):
        return order
    painted: list[int] = []
    for name in reversed(regions):
        remaining = sorted(set(regions[name]).difference(painted))
        if len(remaining) == 1:
            painted.insert(0, remaining[0])
        elif len(regions) == 1:
            return [1]
        else:
            raise UsageError(
                "threshold saves a region as its one class that no later region holds, but "
                f"{name!r} has {listing(remaining)}. {_advise_order(regions)}"
            )
    return painted


def _advise_order(regions: Mapping[str, list[int]]) -> str:
    """Return a sentence with an order in which every region has one class to paint."""
    order: list[str] = []
    painted: set[int] = set()
    while len(order) < len(regions):
        last = [name for name in regions if len(set(regions[name]) - painted) == 1]
        if not last:
            return (
                "No order of these regions works. Change them, or leave threshold out to save a "
                "channel for each."
            )
        order.insert(0, last[-1])
        painted.update(regions[last[-1]])
    return f"Put the regions, and the model's channels, in the order {', '.join(map(repr, order))}."
