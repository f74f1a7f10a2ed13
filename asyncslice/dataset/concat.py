"""Several datasets as one."""

import copy
import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from asyncslice.dataset.columns import Column
from asyncslice.dataset.dataset import SliceDataset
from asyncslice.dataset.options import LargestSize, Options
from asyncslice.dataset.windows import Windows, slice_keys
from asyncslice.errors import UsageError, warn
from asyncslice.sources.agreement import check_kinds, require_same
from asyncslice.sources.concat import ConcatSource, Part


def concat(datasets: Mapping[str, SliceDataset] | Iterable[SliceDataset]) -> SliceDataset:
    """Return one dataset with the samples of several, in turn. Each keeps its own `classes`.

    With a mapping, ids become `name/id` and the attribute `dataset` holds the name. A list, like
    `a + b`, keeps the ids. Other options, steps and transforms must be the same in all, or be set
    on the result.

    Example:
        >>> organs = {"liver": 1, "spleen": 2}
        >>> sites = {name: SliceDataset(f"{name}.zarr", classes=organs) for name in ("a", "b")}
        >>> study = concat(sites).with_options(spacing="median", size=(256, 256))
    """
    parts, titled = [], {}
    for number, (name, dataset) in enumerate(_named(datasets), 1):
        title = repr(name) if name else f"dataset {number} ({dataset.source.name})"
        parts.append(Part(title, name, dataset._mapped, np.sort(dataset.windows.distinct_patients)))
        titled[title] = dataset
    options = _shared_options(titled)
    joined = copy.copy(dataset)
    joined._unmapped = ConcatSource(parts, options.fields or ())
    joined._configure(_joined_windows(parts, list(titled.values())), options)
    _warn_of_replaced_attribute(parts)
    return joined


def _named(datasets: Any) -> list[tuple[str | None, SliceDataset]]:
    example = "as in concat({'a': SliceDataset('a.zarr'), 'b': SliceDataset('b.zarr')})"
    if isinstance(datasets, SliceDataset | str) or not isinstance(datasets, Iterable):
        raise UsageError(
            f"concat takes a dict or a list of datasets, {example}, not one "
            f"{type(datasets).__name__}."
        )
    named: list[Any] = (
        [*datasets.items()] if isinstance(datasets, Mapping) else [(None, d) for d in datasets]
    )
    if not named:
        raise UsageError(f"concat needs at least one dataset, {example}.")
    for name, dataset in named:
        if isinstance(datasets, Mapping) and not (isinstance(name, str) and name):
            raise UsageError(f"A dataset's name must be some text, {example}, not {name!r}.")
        if not isinstance(dataset, SliceDataset):
            kind = type(dataset).__name__
            raise UsageError(f"concat joins SliceDatasets, {example}, not a {kind}.")
    return named


def _shared_options(datasets: Mapping[str, SliceDataset]) -> Options:
    """Return the options of the whole, and refuse parts that differ in any."""
    check_kinds({title: part.source for title, part in datasets.items()})
    require_same(
        "their fields",
        {title: part.fields and sorted(part.fields) for title, part in datasets.items()},
        "Choose those that all have with fields=, or convert them with the same --field names. To "
        "train on scans without label maps, convert them together with some that have one, with "
        "--allow-unlabelled.",
    )
    require_same(
        "their windows",
        {title: part.windows.noun for title, part in datasets.items()},
        "Join them first, and call tiles, per_patient or at on the result.",
    )
    first, *_ = parts = list(datasets.values())
    own: dict[str, Any] = {
        "classes": None,  # They are in each part's source already.
        "fields": first.fields,
        "attributes": tuple({name: 0 for part in parts for name in part.options.attributes}),
    }
    # What each part worked out from its own patients is worked out again from all. Not so for the
    # splits of one dataset, which share it, nor for tiles, which depend on it.
    spacings, sizes = ({getattr(p.recipe, name) for p in parts} for name in ("spacing", "size"))
    if len(spacings) == 1:
        own["spacing"] = first.options.spacing
    if first.windows.tiles is None and (len(spacings), len(sizes)) != (1, 1):
        medians = {part.options.spacing for part in parts}
        if len(medians) > 1 and all(part.options.has_median_spacing for part in parts):
            own["spacing"] = "median"
        if all(isinstance(part.options.size, LargestSize) for part in parts):
            own["size"] = "max"
    for field in dataclasses.fields(Options):
        if field.name not in own:
            method = field.metadata["method"] or f"with_options({field.name}=...)"
            require_same(
                f"their {field.name}" if field.metadata["method"] else field.name,
                {title: getattr(part.options, field.name) for title, part in datasets.items()},
                f"Join them first, and call {method} on the result.",
            )
    return dataclasses.replace(first.options, **own)


def _joined_windows(parts: Sequence[Part], datasets: Sequence[SliceDataset]) -> Windows:
    tables, first = [], 0
    for part, dataset in zip(parts, datasets, strict=True):
        numbers = np.full(len(part.source.patients), -1, np.int32)
        numbers[part.patients] = first + np.arange(len(part.patients))
        first += len(part.patients)
        selection = dataset.windows.selection
        if selection is not None:
            selection = slice_keys(numbers[selection >> 32], selection & 0xFFFFFFFF)
            selection = selection[selection >= 0]
        patients = numbers[dataset.windows.patients]
        tables.append(dataclasses.replace(dataset.windows, patients=patients, selection=selection))
    arrays: dict[str, Any] = {
        name: np.concatenate([getattr(table, name) for table in tables])
        for name in ("patients", "slices", "points", "tiles", "selection")
        if getattr(tables[0], name) is not None
    }
    columns = {
        name: Column.of(cell for dataset in datasets for cell in _cells(dataset, name))
        for name in {name: 0 for table in tables for name in table.columns}
    }
    return Windows(**arrays, columns=columns)


def _cells(dataset: SliceDataset, name: str) -> list[Any]:
    """Return a part's values of a column, which it may have by patient instead, or not at all."""
    own = dataset.source.facts(dataset.windows.patients.item(0)).attributes if len(dataset) else {}
    known = name in own or name in dataset.windows.columns
    return dataset.attribute_values(name) if known else [None] * len(dataset)


def _warn_of_replaced_attribute(parts: Sequence[Part]) -> None:
    for part in parts:
        if part.name and len(part.patients):
            patient = part.patients.item(0)
            own = part.source.facts(patient).attributes.get("dataset")
            # That of an inner concat lives on in the ids.
            if own is not None and own not in part.source.id_parts(patient)[:-1]:
                warn(
                    f"{part.title} has an attribute 'dataset' of its own, such as {own!r}, which "
                    "its name replaces. Rename that column to keep it."
                )
