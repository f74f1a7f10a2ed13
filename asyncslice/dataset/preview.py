"""A picture of a dataset's samples."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from PIL.Image import Image

from asyncslice.checks import listing, whole_number
from asyncslice.dataset.field import Field
from asyncslice.dataset.patient import OpenPatients, Patient
from asyncslice.dataset.recipe import Recipe
from asyncslice.drawing.montage import Panel, draw_montage, make_upright
from asyncslice.drawing.values import default_window, spread, to_classes, to_grey
from asyncslice.errors import UsageError
from asyncslice.grid import Array
from asyncslice.sources.classes import label_field
from asyncslice.statistics import channel_statistics
from asyncslice.tensors import as_numpy

if TYPE_CHECKING:
    from asyncslice.dataset.dataset import SliceDataset

MAX_SAMPLES = 64
_COLUMNS = 4
_MOST_PANELS = 9
_AXES = ("depth", "height", "width")


def draw_samples(dataset: "SliceDataset", opened: OpenPatients, n: int) -> Image:
    """Return a panel for each channel of each view. A patch gets three, through its centre."""
    if whole_number("n", n, 1) > MAX_SAMPLES:
        raise UsageError(f"A preview shows at most {MAX_SAMPLES} samples, not {n}.")
    if not len(dataset):
        raise UsageError("The dataset has no samples to show.")
    samples = []
    for row in _choose(dataset, n):
        patient, sample = opened.get(dataset.windows.patients.item(row)), dataset[row]
        for path, view in dataset.recipe.delivered.items():
            index = _entry(sample, ("slice",))
            titles = [
                patient.id,
                f"slice {dataset.windows.slices[row] if index is None else index}",
            ]
            drawing = _Drawing(dataset, patient, view, patient.fields[path], [*titles, *path])
            samples.append(list(islice(drawing.panels(_entry(sample, path)), _MOST_PANELS)))
    abreast = max(_COLUMNS // max(map(len, samples)), 1)
    rows = [[*chain(*samples[at : at + abreast])] for at in range(0, len(samples), abreast)]
    labels = dataset.source.labels.get(drawing.label)
    names = dict(enumerate(dataset.regions, 1)) or (labels.class_names if labels else {})
    return draw_montage(rows, {str(value): name for value, name in names.items()})


def _entry(sample: Any, path: tuple[str, ...]) -> Any:
    for key in path:
        sample = sample.get(key) if isinstance(sample, Mapping) else None
    return sample


def _choose(dataset: "SliceDataset", n: int) -> Iterator[int]:
    """Yield samples across the dataset, and within a patient across its labelled slices."""
    windows, source = dataset.windows, dataset.source
    is_random = dataset.recipe.is_random or dataset.options.transforms
    picks = spread(range(len(windows)), n if is_random else min(n, len(windows)))
    for patient, count in Counter(windows.patients[picks].tolist()).items():
        rows = np.flatnonzero(windows.patients == patient)
        if source.labels and not source.loads_volumes:
            counts = label_field(source).counts(patient)
            labelled = rows[np.isin(windows.slices[rows], counts.slices)]
            rows = labelled if len(labelled) >= count else rows
        yield from spread(rows.tolist(), count)


class _Channel(NamedTuple):
    """A channel's name and greys, and whether it is the sample's own slice and no neighbour."""

    name: str
    grey: Array
    is_central: bool


@dataclass
class _Drawing:
    """One view of one sample."""

    dataset: "SliceDataset"
    patient: Patient
    recipe: Recipe
    fields: dict[str, Field]
    titles: list[str]

    @property
    def label(self) -> str:
        return next((name for name in self.dataset.source.labels if name in self.fields), "")

    def panels(self, sample: Any) -> Iterator[Panel]:
        arrays = self._arrays(sample)
        classes = self._classes(arrays[self.label]) if self.label in arrays else None
        images = [name for name in arrays if not self.fields[name].is_label]
        blank = _Channel("", np.zeros(next(iter(arrays.values())).shape[1:], np.uint8), True)
        channels = [channel for name in images for channel in self._channels(name, arrays[name])]
        for name, grey, is_central in channels or [blank]:
            fits = classes is not None and is_central and classes.shape == grey.shape
            overlay = classes if classes is not None and fits else np.zeros_like(grey)
            for axis in range(3 if len(grey) > 1 else 1):
                parts = [*self.titles, name] if len(channels) > 1 else [*self.titles]
                parts += [f"mid-{_AXES[axis]}"] if len(grey) > 1 else []
                cuts = [array.take(array.shape[axis] // 2, axis) for array in (grey, overlay)]
                height, width = cuts[0].shape
                yield self._upright(Panel(", ".join(parts), cuts[0], cuts[1], width / height), axis)

    def _arrays(self, sample: Any) -> dict[str, Array]:
        """Return the sample's fields, as (C, D, H, W)."""
        axes, arrays = self.recipe.axes, {}
        for name in self.fields:
            array = as_numpy(_entry(sample, (name,)))
            if array.dtype.kind in "biuf" and array.ndim in (axes, axes + 1) and array.size:
                arrays[name] = array.reshape(-1, *(1, *array.shape[-axes:])[-3:])
        if not arrays:
            raise UsageError(
                f"preview needs samples that are dicts with an array under {listing(self.fields)}, "
                f"but a transform made them {sample!r:.80}. Call preview before that map."
            )
        return arrays

    def _classes(self, labels: Array) -> Array:
        stack = self.fields[self.label].stack
        one_hot, ignore = stack.one_hot, self.dataset.source.labels[self.label].ignore
        if self.recipe.regions and len(labels) == len(self.recipe.regions):
            last = ((labels == 1) * np.arange(1, len(labels) + 1).reshape(-1, 1, 1, 1)).max(axis=0)
            return to_classes(np.where(labels[:1] > 1, labels[:1], last), ignore, None)
        if len(labels) != stack.shape[0]:  # A transform has encoded or decoded them.
            first = 0 if labels.any(0).all() else 1
            one_hot = tuple(range(first, first + len(labels))) if len(labels) > 1 else None
        return to_classes(labels, ignore, one_hot)

    def _channels(self, name: str, image: Array) -> Iterator[_Channel]:
        context, count = self.recipe.options.context, len(self.fields[name].channels)
        is_known = len(image) == count * (2 * context + 1)
        for place, values in enumerate(image[:_MOST_PANELS]):
            if self.dataset.options.transforms:  # They may have put the values on any scale.
                window = default_window(channel_statistics(values[None])[0])
            else:
                window = _delivered_window(self.fields[name], place % count)
            title = f"{name}[{place}]" if len(image) > 1 else name
            yield _Channel(
                title, to_grey(values, *window), not is_known or place // count == context
            )

    def _upright(self, panel: Panel, axis: int) -> Panel:
        """Turn a panel by its patient alone, so that a Flip shows. Name sides if nothing moved."""
        source = self.dataset.source
        if source.plane is None:
            return panel
        geometry = source.geometry(self.patient.number)
        cut = geometry.planes[source.plane]
        stored_axes = [cut, *(other for other in (2, 1, 0) if other != cut)]
        del stored_axes[axis]
        panel = make_upright(panel, geometry, *stored_axes)
        moved = self.recipe.steps != tuple(self.recipe.intensity_steps)
        return replace(panel, sides="") if moved or self.dataset.options.transforms else panel


def _delivered_window(field: Field, place: int) -> tuple[float, float]:
    """Return the values to show as black and white: the same for every draw, so that steps show."""
    channel, rule = field.channels[place]
    window = default_window(field.stack.statistics[channel])
    if not rule:
        return window
    offset, span, low, high = field.coefficients(place, np.float64)
    if not isinstance(rule, str):  # The user has chosen the range.
        return low, high
    low, high = ((np.array(window) - offset) / span).clip(low, high).tolist()
    return low, high
