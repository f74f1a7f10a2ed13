"""What is known about each sample, and each patient, without reading voxels."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache, cached_property
from typing import Any

import numpy as np

from asyncslice.checks import require_known
from asyncslice.dataset.classes import class_values, label_field
from asyncslice.dataset.index import SliceIndex
from asyncslice.grid import Array
from asyncslice.order.epoch import group_by
from asyncslice.sources.base import Source
from asyncslice.store.counts import ClassCounts

Lookup = Callable[[str], list[int]]


class Classes(tuple[int, ...]):
    """Label values, among which `in` also finds a class's name or a wildcard."""

    _lookup: Lookup

    def __contains__(self, key: object) -> bool:
        values = self._lookup(key) if isinstance(key, str) else [key]
        return any(map(super().__contains__, values))

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, (tuple(self),)


class _PatientFacts:
    """What the records of one patient's samples share. Each fact is found when it is asked for."""

    def __init__(self, source: Source, index: SliceIndex, samples: Array, lookup: Lookup) -> None:
        self._source, self._index, self._lookup = source, index, lookup
        self.samples = samples
        self.slices = index.slices[samples]
        self.number = index.patients.item(samples[0])
        self.id = source.patients[self.number]

    @cached_property
    def attributes(self) -> Mapping[str, Any]:
        return self._source.attributes(self.number)

    @cached_property
    def columns(self) -> dict[str, list[Any]]:
        return self._index.columns(self._index.table.columns, self.samples)

    @cached_property
    def labels(self) -> ClassCounts:
        return self._source.class_counts(self.number, label_field(self._source))

    @cached_property
    def labelled(self) -> bool:
        return self._source.labelled(self.number)

    @cached_property
    def annotated(self) -> Classes:
        source, field = self._source, label_field(self._source)
        masks = source.annotated(self.number, field)
        return self.classes(source.classes(field) if masks is None else filter(None, masks))

    def classes(self, values: Iterable[int]) -> Classes:
        classes = Classes(values)
        classes._lookup = self._lookup
        return classes


class Record(Mapping[str, Any]):
    """What `filter` sees of a slice, and `split` of a patient's slices in the dataset.

    Read it as `record.patient` or as `record["patient"]`. It also has the patient's attributes and
    the columns of a slice table. Where a patient's slices differ in one, that is a tuple of values.

    Attributes:
        patient: The id.
        slice: The index in the source file. A patient's record has none.
        foreground: How many voxels have a class, which 0 and the ignore value are not.
        classes: The classes that occur. `in` takes a value, a name or a wildcard.
        labelled: Whether the patient has a label map.
        annotated: The classes that the patient's label map was made to show, like `classes`.
    """

    def __init__(self, facts: _PatientFacts, place: int | None) -> None:
        self._facts = facts
        self._place = place

    def __getitem__(self, key: str) -> Any:
        facts, place = self._facts, self._place
        if key == "patient":
            return facts.id
        if key == "slice" and place is not None:
            return facts.slices.item(place)
        if key in facts.columns:
            if place is not None:
                return facts.columns[key][place]
            values = sorted(set(facts.columns[key]), key=str)
            return tuple(values) if values[1:] else values[0]
        if key == "foreground":
            return int(self._counts()[1].sum())
        if key == "classes":
            return facts.classes(sorted(set(self._counts()[0].tolist())))
        if key in ("labelled", "annotated") and key not in facts.attributes:
            return getattr(facts, key)
        return facts.attributes[key]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        try:
            return self[name]
        except KeyError:
            kind = "patient" if self._place is None else "slice"
            known = ", ".join(map(repr, dict.fromkeys([*self, "labelled", "annotated"])))
            raise AttributeError(f"A {kind}'s record has no {name!r}, only {known}.") from None

    def __iter__(self) -> Iterator[str]:
        own = ("patient",) if self._place is None else ("patient", "slice")
        facts = self._facts
        keys = (*own, "foreground", "classes", *facts.attributes, *facts.columns)
        return iter(dict.fromkeys(keys))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __repr__(self) -> str:
        if self._place is None:
            return f"PatientRecord(patient={self.patient!r})"
        return f"SliceRecord(patient={self.patient!r}, slice={self.slice})"

    def _counts(self) -> tuple[Array, Array]:
        labels, slices = self._facts.labels, self._facts.slices
        if self._place is not None:
            return labels.of(slices.item(self._place))
        held = np.isin(labels.slices, slices)
        return labels.classes[held], labels.voxels[held]


def slice_records(source: Source, index: SliceIndex) -> Iterator[tuple[int, Record]]:
    """Each sample's number and record, patient by patient."""
    for facts in _patients(source, index):
        for place, sample in enumerate(facts.samples.tolist()):
            yield sample, Record(facts, place)


def patient_records(source: Source, index: SliceIndex) -> Iterator[tuple[int, Record]]:
    """Each patient's number and record."""
    return ((facts.number, Record(facts, None)) for facts in _patients(source, index))


def attribute_values(source: Source, index: SliceIndex, name: str) -> list[Any]:
    """Each sample's value of a slice table's column, a patient's attribute, or its id."""
    if name in index.table.columns:
        return index.columns([name], np.arange(len(index)))[name]
    values = {}
    for patient in index.distinct_patients().tolist():
        known = {**source.attributes_with_labelled(patient), "patient": source.patients[patient]}
        require_known("attribute", name, [*known, *index.table.columns], source.name)
        values[patient] = known[name]
    return [values[patient] for patient in index.patients.tolist()]


def _patients(source: Source, index: SliceIndex) -> Iterator[_PatientFacts]:
    lookup = cache(lambda name: class_values(source, label_field(source), name))
    return (_PatientFacts(source, index, samples, lookup) for samples in group_by(index.patients))
