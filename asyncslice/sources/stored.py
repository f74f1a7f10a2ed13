"""A converted store as a source."""

import shlex
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from asyncslice.checks import listing, one_of
from asyncslice.errors import UsageError
from asyncslice.grid import PLANES
from asyncslice.sources.base import PatientFacts, Source
from asyncslice.sources.labels import LabelField, Masks
from asyncslice.sources.stack import Stack
from asyncslice.spelling import names_by_value
from asyncslice.statistics import smallest_label_dtype
from asyncslice.store.counts import ClassCounts, channel_classes
from asyncslice.store.records import PatientRecord
from asyncslice.store.store import Store


class StoredStack(Stack):
    """A stack that is read from its shard, tile by tile."""

    def __init__(self, store: Store, record: PatientRecord, field: str, plane: str) -> None:
        entry = record.fields[field]
        self.reader = store.reader(record, field, plane)
        self.shape = self.reader.shape
        self.dtype = np.dtype(entry.dtype)
        self.slope, self.intercept, self.statistics = entry.slope, entry.intercept, entry.statistics
        self.flipped = record.geometry.is_flipped(plane)
        self._present = record.labels[field].present if field in record.labels else ()
        one_hot = store.catalog.settings.one_hot
        is_one_hot = field in one_hot and record.has_map(field)
        self.one_hot = channel_classes(self.shape[0], one_hot[field]) if is_one_hot else None

    def distinct_values(self) -> list[int]:
        return sorted([0, *self._present])


class _Records:
    """A store's patient records. The last one is kept, since questions about it come in a row."""

    def __init__(self, store: Store) -> None:
        self.catalog = store.catalog
        self._last: tuple[int, PatientRecord] | None = None

    def __getitem__(self, patient: int) -> PatientRecord:
        if not (last := self._last) or last[0] != patient:
            self._last = last = patient, self.catalog.record(patient)
        return last[1]


class StoredLabels(LabelField):
    """A store's label field, of which the catalog tells all."""

    def __init__(self, name: str, where: str, records: _Records, plane: str) -> None:
        self._records, self._catalog, self._plane = records, records.catalog, plane
        settings = self._catalog.settings
        super().__init__(
            name,
            where,
            names_by_value(settings.class_names.get(name, {})),
            settings.ignore_values.get(name),
            settings.regions.get(name, {}),
            settings.regions_class_order.get(name, ()),
        )
        if name in settings.one_hot:
            channels = len(records[0].fields[name].statistics)
            self.one_hot = channel_classes(channels, settings.one_hot[name])

    def values(self) -> frozenset[int]:
        return self._catalog.label_values(self.name) | {0}

    def may_hold(self, value: int) -> bool:
        low, high = self._catalog.ranges[self.name]
        return low <= value <= high and value in self.values()

    def dtype(self) -> np.dtype[Any]:
        return smallest_label_dtype(*self._catalog.ranges[self.name])

    def counts(self, patient: int) -> ClassCounts:
        record = self._records[patient]
        counts = self._catalog.class_counts(record, self.name, self._plane)
        return counts.flipped() if record.geometry.is_flipped(self._plane) else counts

    def annotated(self, patient: int) -> Masks:
        return self._records[patient].annotated.get(self.name)

    def mask_sets(self) -> Counter[Masks]:
        return self._catalog.mask_sets(self.name)


class StoreSource(Source):
    """One plane of a store, local or remote."""

    plane: str
    fields: tuple[str, ...]

    def __init__(self, store: Store, plane: str | None) -> None:
        catalog, settings, name = store.catalog, store.catalog.settings, store.storage.location
        super().__init__(name, settings.conversion.get("source", name), catalog.patients)
        self._store, self._records = store, _Records(store)
        self.plane = settings.planes[0] if plane is None else plane
        if self.plane not in settings.planes:
            raise self._missing_plane(one_of("plane", PLANES, plane))
        self.depths = catalog.shapes[self.plane][:, 0].copy()
        self.shapes = catalog.shapes[self.plane][:, 1:].copy()
        self.fields = tuple(settings.fields)
        self.labels = {
            field: StoredLabels(field, name, self._records, self.plane) for field in settings.labels
        }
        self.channel_names = settings.channel_names
        self.latency_bound = store.storage.latency_bound

    @cached_property
    def channels(self) -> dict[str, int]:  # type: ignore[override]
        return {name: len(entry.statistics) for name, entry in self._records[0].fields.items()}

    def facts(self, patient: int) -> PatientFacts:
        record = self._records[patient]
        geometry, box = record.geometry, record.nonzero_box
        if box is not None:
            sides = list(box)
            box = (sides.pop(2 - geometry.planes[self.plane]), *sides)
        numbers = record.instance_numbers if geometry.is_native(self.plane) else None
        labelled = bool(self.labels) and record.labelled
        return PatientFacts(labelled, record.attributes, geometry, numbers, box)

    def stacks(self, patient: int, fields: Sequence[str] | None) -> dict[str, Stack]:
        record = self._records[patient]
        return {
            name: StoredStack(self._store, record, name, self.plane)
            for name in fields or self.fields
        }

    def digest(self, patient: int) -> int:
        return int(self._store.catalog.digests[patient])

    def _missing_plane(self, missing: str) -> UsageError:
        settings = self._store.catalog.settings
        words = ["asyncslice-convert", settings.conversion.get("source", "SOURCE"), self.name]
        words += settings.conversion.get("arguments", [])
        for plane in (*settings.planes, missing):
            words += ["--plane", plane]
        return UsageError(
            f"{self.name} has no {missing} slices, only {listing(settings.planes)}. "
            f"Add them with: {shlex.join(words)}"
        )
