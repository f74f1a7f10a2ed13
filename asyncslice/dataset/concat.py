"""Several datasets as one."""

import copy
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from asyncslice.dataset.dataset import SliceDataset
from asyncslice.dataset.index import SliceIndex
from asyncslice.dataset.layout import MedianSpacing
from asyncslice.dataset.recipe import RecipeOptions
from asyncslice.dataset.slice_table import SliceTable
from asyncslice.errors import AsyncSliceWarning, UsageError
from asyncslice.sources.agreement import check_kinds, require_same
from asyncslice.sources.concat import ConcatSource, Part

Datasets = Mapping[str, SliceDataset]


def concat(datasets: Mapping[str, SliceDataset] | Iterable[SliceDataset]) -> SliceDataset:
    """One dataset with the samples of several, in turn. Each keeps its own `classes`.

    With a mapping, ids become `name/id` and the attribute `dataset` holds the name. A list, like
    `a + b`, keeps the ids. Other options, steps and transforms must be the same in all, or be set
    on the result.

    Example:
        >>> organs = {"liver": 1, "spleen": 2}
        >>> sites = {name: SliceDataset(f"{name}.zarr", classes=organs) for name in ("a", "b")}
        >>> study = concat(sites).with_options(spacing="median", size=(256, 256))
    """
    named = _named(datasets)
    parts = [
        Part(_title(place, name, one), name, one.source, np.sort(one.index.distinct_patients()))
        for place, (name, one) in enumerate(named)
    ]
    titled = {part.title: one for part, (_, one) in zip(parts, named, strict=True)}
    first = named[0][1]
    options = _shared_options(titled)
    joined = copy.copy(first)
    joined._unmapped = ConcatSource(parts, first.fields or ())
    joined.index = _joined_index(parts, list(titled.values()))
    joined._configure(options, first.recipe.steps)
    joined._fits_largest = all(one._fits_largest for one in titled.values())
    _warn_of_replaced_attribute(parts)
    return joined


def _named(datasets: Any) -> list[tuple[str | None, SliceDataset]]:
    example = "as in concat({'a': SliceDataset('a.zarr'), 'b': SliceDataset('b.zarr')})"
    if isinstance(datasets, SliceDataset | str) or not isinstance(datasets, Iterable):
        raise UsageError(
            f"concat takes a dict or a list of datasets, {example}, not one "
            f"{type(datasets).__name__}."
        )
    is_mapping = isinstance(datasets, Mapping)
    named = list(datasets.items() if is_mapping else ((None, one) for one in datasets))  # type: ignore[attr-defined]
    if not named:
        raise UsageError(f"concat needs at least one dataset, {example}.")
    for name, one in named:
        if is_mapping and not (isinstance(name, str) and name):
            raise UsageError(f"A dataset's name must be some text, {example}, not {name!r}.")
        if not isinstance(one, SliceDataset):
            raise UsageError(f"concat joins SliceDatasets, {example}, not a {type(one).__name__}.")
    return named


def _title(place: int, name: str | None, dataset: SliceDataset) -> str:
    return repr(name) if name else f"dataset {place + 1} ({dataset.source.name})"


def _shared_options(datasets: Datasets) -> RecipeOptions:
    """Those of the whole. Each part's classes are in its source already."""

    def same(what: str, of: Callable[[SliceDataset], object], remedy: str) -> None:
        require_same(what, {title: of(one) for title, one in datasets.items()}, remedy)

    check_kinds({title: one.source for title, one in datasets.items()})
    same(
        "their fields",
        lambda one: one.fields and sorted(one.fields),
        "Choose those that all have with fields=, or convert them with the same --field names. To "
        "train on scans without label maps, convert them together with some that have one, with "
        "--allow-unlabelled.",
    )
    later = "Join them first, and call {} on the result."
    same("their steps", lambda one: list(one.recipe.steps), later.format("augment"))
    same("their transforms", lambda one: list(one.transforms), later.format("map"))
    same(
        "tiling",
        lambda one: "slices" if one.index.tiles is None else "tiles",
        later.format("tiles"),
    )

    first, *_ = parts = list(datasets.values())
    options = first._options.copy()
    options["classes"], options["fields"] = None, first.fields
    options["attributes"] = [name for one in parts for name in one._options["attributes"] or ()]
    # What each part worked out from its own patients is worked out again from all. Not so for the
    # splits of one dataset, which share it, nor for tiles, which depend on it.
    anew = first.index.tiles is None and any(
        (one.recipe.spacing, one.recipe.size) != (first.recipe.spacing, first.recipe.size)
        for one in parts
    )
    spacings = [one._options["spacing"] for one in parts]
    redone: dict[str, Any] = {}
    if anew and all(isinstance(one, MedianSpacing) for one in spacings) and len({*spacings}) > 1:
        redone["spacing"] = "median"
    if anew and all(one._fits_largest for one in parts):
        redone["size"] = "max"
    for name in ("context", "size", "spacing", "resize", "normalize", "pad", "dtypes"):
        if name not in redone:
            remedy = later.format(f"with_options({name}=...)")
            require_same(
                name, {title: _Option(one, name) for title, one in datasets.items()}, remedy
            )
    return options | redone  # type: ignore[return-value]


class _Option:
    """Compares as it was understood, and prints as it was given."""

    def __init__(self, dataset: SliceDataset, name: str) -> None:
        self._given = dataset._options.get(name)
        self._parsed = getattr(dataset.recipe, name)
        if name == "dtypes":  # The recipe also has the label types that nobody asked for.
            self._parsed = {field: self._parsed[field] for field in dataset._options[name] or ()}  # type: ignore[literal-required]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Option) and bool(self._parsed == other._parsed)

    def __repr__(self) -> str:
        return repr(self._given)


def _joined_index(parts: Sequence[Part], datasets: Sequence[SliceDataset]) -> SliceIndex:
    indices = [one.index for one in datasets]
    patients, first = [], 0
    for part, index in zip(parts, indices, strict=True):
        numbers = np.zeros(len(part.source.patients), np.int32)
        numbers[part.patients] = first + np.arange(len(part.patients))
        first += len(part.patients)
        patients.append(numbers.take(index.patients))
    tiles = [index.tiles for index in indices if index.tiles is not None]
    joined = SliceIndex(
        np.concatenate(patients),
        np.concatenate([index.slices for index in indices]),
        np.concatenate(tiles) if tiles else None,
    )
    names = dict.fromkeys(name for index in indices for name in index.table.columns)
    if not names:
        return joined
    columns = {name: [cell for one in datasets for cell in _column(one, name)] for name in names}
    return joined.with_table(SliceTable.of(joined.keys(), columns))


def _column(dataset: SliceDataset, name: str) -> list[Any]:
    """One part's slice table may have a column that another has by patient, or not at all."""
    own = dataset.source.attributes(dataset.index.patients.item(0)) if len(dataset) else {}
    known = name in own or name in dataset.index.table.columns
    return dataset.attribute_values(name) if known else [None] * len(dataset)


def _warn_of_replaced_attribute(parts: Sequence[Part]) -> None:
    for part in parts:
        if part.name and len(part.patients):
            patient = part.patients.item(0)
            own = part.source.attributes(patient).get("dataset")
            # That of an inner concat lives on in the ids.
            if own is not None and own not in part.source.id_parts(patient)[:-1]:
                warnings.warn(
                    f"{part.title} has an attribute 'dataset' of its own, such as {own!r}, which "
                    "its name replaces. Rename that column to keep it.",
                    AsyncSliceWarning,
                    stacklevel=3,
                )
