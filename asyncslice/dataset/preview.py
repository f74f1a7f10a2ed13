"""A picture of a dataset's samples."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import chain, islice
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL.Image import Image

from asyncslice.augment.intensity import IntensityStep
from asyncslice.checks import listing, whole_number
from asyncslice.dataset.field import Field
from asyncslice.dataset.normalization import coefficients
from asyncslice.dataset.open_patients import OpenPatients
from asyncslice.dataset.patient import Patient
from asyncslice.drawing.montage import Panel, draw_montage, make_upright
from asyncslice.drawing.values import default_window, spread, to_classes, to_grey
from asyncslice.errors import UsageError
from asyncslice.grid import Array
from asyncslice.statistics import channel_statistics
from asyncslice.tensors import as_numpy

if TYPE_CHECKING:
    from asyncslice.dataset.dataset import SliceDataset

MAX_SAMPLES = 64
_COLUMNS = 4
_MOST_PANELS = 9
_AXES = ("depth", "height", "width")


def draw_samples(dataset: "SliceDataset", opened: OpenPatients, n: int) -> Image:
    """A panel for each channel of each sample. A patch gets three, through its centre."""
    if whole_number("n", n, 1) > MAX_SAMPLES:
        raise UsageError(f"A preview shows at most {MAX_SAMPLES} samples, not {n}.")
    if not len(dataset):
        raise UsageError("The dataset has no samples to show.")
    samples = []
    for number in _choose(dataset, n):
        patient = opened.get(dataset.index.patients.item(number))
        samples.append(list(islice(_panels(dataset, patient, number), _MOST_PANELS)))
    abreast = max(_COLUMNS // max(map(len, samples)), 1)
    rows = [[*chain(*samples[at : at + abreast])] for at in range(0, len(samples), abreast)]
    return draw_montage(rows, dataset.source.class_names.get(_label(dataset, patient), {}))


def _choose(dataset: "SliceDataset", n: int) -> Iterator[int]:
    """Samples across the dataset, and within a patient across its labelled slices."""
    index = dataset.index
    is_random = dataset.recipe.steps or dataset.transforms
    picks = spread(range(len(index)), n if is_random else min(n, len(index)))
    for patient, count in Counter(index.patients[picks].tolist()).items():
        samples = np.flatnonzero(index.patients == patient)
        if dataset.source.labels and not dataset.source.loads_volumes:
            counts = dataset.source.class_counts(patient, dataset.source.labels[0])
            labelled = samples[np.isin(index.slices[samples], counts.slices)]
            samples = labelled if len(labelled) >= count else samples
        yield from spread(samples.tolist(), count)


def _label(dataset: "SliceDataset", patient: Patient) -> str:
    return next((name for name in dataset.source.labels if name in patient.fields), "")


def _panels(dataset: "SliceDataset", patient: Patient, number: int) -> Iterator[Panel]:
    arrays = _arrays(dataset, patient, dataset[number])
    label = _label(dataset, patient)
    classes = _classes(dataset, patient, label, arrays[label]) if label in arrays else None
    images = {name: one for name, one in arrays.items() if not patient.fields[name].is_label}
    channels = [
        channel
        for name, image in images.items()
        for channel in _channels(dataset, patient.fields[name], name, image)
    ] or [("", np.zeros(next(iter(arrays.values())).shape[1:], np.uint8), True)]
    for name, grey, is_central in channels:
        fits = classes is not None and is_central and classes.shape == grey.shape
        overlay = classes if classes is not None and fits else np.zeros_like(grey)
        for axis in range(3 if len(grey) > 1 else 1):
            parts = [patient.id, f"slice {dataset.index.slices[number]}"]
            parts += [name] if len(channels) > 1 else []
            parts += [f"mid-{_AXES[axis]}"] if len(grey) > 1 else []
            cuts = [one.take(one.shape[axis] // 2, axis) for one in (grey, overlay)]
            panel = Panel(", ".join(parts), cuts[0], cuts[1], cuts[0].shape[1] / cuts[0].shape[0])
            yield _upright(dataset, dataset.index.patients.item(number), panel, axis)


def _arrays(dataset: "SliceDataset", patient: Patient, sample: Any) -> dict[str, Array]:
    """The sample's fields, as (C, D, H, W)."""
    axes, arrays = max(len(dataset.recipe.size), 2), {}
    for name in patient.fields if isinstance(sample, Mapping) else ():
        array = as_numpy(sample.get(name))
        if array.dtype.kind in "biuf" and array.ndim in (axes, axes + 1) and array.size:
            arrays[name] = array.reshape(-1, *(1, *array.shape[-axes:])[-3:])
    if not arrays:
        raise UsageError(
            f"preview needs samples that are dicts with an array under {listing(patient.fields)}, "
            f"but a transform made them {sample!r:.80}. Call preview before that map."
        )
    return arrays


def _classes(dataset: "SliceDataset", patient: Patient, name: str, labels: Array) -> Array:
    stack = patient.fields[name].stack
    one_hot = stack.one_hot
    if len(labels) != stack.shape[0]:  # A transform has encoded or decoded them.
        first = 0 if labels.any(0).all() else 1
        one_hot = tuple(range(first, first + len(labels))) if len(labels) > 1 else None
    return to_classes(labels, dataset.source.ignore_values.get(name), one_hot)


def _channels(
    dataset: "SliceDataset", field: Field, name: str, image: Array
) -> Iterator[tuple[str, Array, bool]]:
    """Each one's name and greys, and whether it is the sample's own slice and no neighbour."""
    context, count = dataset.recipe.context, len(field.channels)
    is_known = len(image) == count * (2 * context + 1)
    for place, values in enumerate(image[:_MOST_PANELS]):
        if dataset.transforms:  # They may have put the values on any scale.
            window = default_window(channel_statistics(values[None])[0])
        else:
            window = _delivered_window(field, place % count)
        is_central = not is_known or place // count == context
        yield f"{name}[{place}]" if len(image) > 1 else name, to_grey(values, *window), is_central


def _delivered_window(field: Field, place: int) -> tuple[float, float]:
    """It is the same for every draw, so that steps such as Brightness show."""
    channel, rule = field.channels[place]
    window = default_window(field.stack.statistics[channel])
    if not rule:
        return window
    offset, span, low, high = coefficients(rule, field.stack, channel, np.float64)
    if not isinstance(rule, str):  # The user has chosen the range.
        return low, high
    low, high = ((np.array(window) - offset) / span).clip(low, high).tolist()
    return low, high


def _upright(dataset: "SliceDataset", patient: int, panel: Panel, axis: int) -> Panel:
    """The turn depends on the patient alone, so a Flip shows. Sides are named if nothing moved."""
    if dataset.source.plane is None:
        return panel
    geometry = dataset.source.geometry(patient)
    cut = geometry.planes[dataset.source.plane]
    stored_axes = [cut, *(one for one in (2, 1, 0) if one != cut)]
    del stored_axes[axis]
    panel = make_upright(panel, geometry, *stored_axes)
    moved = not all(isinstance(step, IntensityStep) for step in dataset.recipe.steps)
    return replace(panel, sides="") if moved or dataset.transforms else panel
