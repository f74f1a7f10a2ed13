"""What is known about each sample, and each patient, without reading voxels."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache, cached_property
from typing import Any

import numpy as np

from asyncslice.checks import require_known
from asyncslice.dataset.columns import shared_value
from asyncslice.dataset.recipe import INSTANCE_NUMBER
from asyncslice.dataset.windows import Windows
from asyncslice.grid import Array
from asyncslice.order.epoch import group_by
from asyncslice.sources.base import PatientFacts, Source
from asyncslice.sources.classes import class_values, label_field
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


class _Shared:
    """What the records of one patient's samples share. Each fact is found when it is asked for."""

    def __init__(self, source: Source, windows: Windows, samples: Array, lookup: Lookup) -> None:
        self._source, self._windows, self._lookup = source, windows, lookup
        self.samples = samples
        # None where the samples stand for the whole patient.
        self.slices = windows.slices[samples] if windows.selection is None else None
        self.number = windows.patients.item(samples[0])
        self.id = source.patients[self.number]

    @cached_property
    def facts(self) -> PatientFacts:
        return self._source.facts(self.number)

    @cached_property
    def columns(self) -> dict[str, list[Any]]:
        columns = {name: own.cells(self.samples) for name, own in self._windows.columns.items()}
        numbers = self.facts.instance_numbers
        if numbers and self.slices is not None and INSTANCE_NUMBER not in self.facts.attributes:
            columns.setdefault(INSTANCE_NUMBER, [numbers[index] for index in self.slices.tolist()])
        return columns

    @cached_property
    def labels(self) -> ClassCounts:
        return label_field(self._source).counts(self.number)

    @cached_property
    def annotated(self) -> Classes:
        labels = label_field(self._source)
        masks = labels.annotated(self.number)
        return self.classes(labels.classes if masks is None else filter(None, masks))

    def classes(self, values: Iterable[int]) -> Classes:
        classes = Classes(values)
        classes._lookup = self._lookup
        return classes


class Record(Mapping[str, Any]):
    """What `filter` sees of a sample, and `split` of a patient's samples in the dataset.

    Read it as `record.patient` or as `record["patient"]`. It also has the patient's attributes and
    the columns of a slice table. Where a patient's slices differ in one, that is a tuple of values.

    Attributes:
        patient: The id.
        slice: The index in the source file. A patient's record has none, nor has a sample of
            `per_patient`, whose record covers all of the patient.
        foreground: How many voxels have a class, which 0 and the ignore value are not.
        classes: The classes that occur. `in` takes a value, a name or a wildcard.
        labelled: Whether the patient has a label map.
        annotated: The classes that the patient's label map was made to show, like `classes`.
    """

    def __init__(self, shared: _Shared, place: int | None) -> None:
        self._shared = shared
        self._place = place
        self._slice = None if place is None or shared.slices is None else shared.slices.item(place)

    def __getitem__(self, key: str) -> Any:
        shared, place = self._shared, self._place
        if key == "patient":
            return shared.id
        if key == "slice" and self._slice is not None:
            return self._slice
        if key in shared.columns:
            return (
                shared_value(shared.columns[key]) if place is None else shared.columns[key][place]
            )
        if key == "foreground":
            return int(self._counts()[1].sum())
        if key == "classes":
            return shared.classes(sorted(set(self._counts()[0].tolist())))
        if key in ("labelled", "annotated") and key not in shared.facts.attributes:
            return shared.facts.labelled if key == "labelled" else shared.annotated
        return shared.facts.attributes[key]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        try:
            return self[name]
        except KeyError:
            kind = "patient" if self._slice is None else "slice"
            known = ", ".join(map(repr, dict.fromkeys([*self, "labelled", "annotated"])))
            raise AttributeError(f"A {kind}'s record has no {name!r}, only {known}.") from None

    def __iter__(self) -> Iterator[str]:
        own = ("patient",) if self._slice is None else ("patient", "slice")
        shared = self._shared
        keys = (*own, "foreground", "classes", *shared.facts.attributes, *shared.columns)
        return iter(dict.fromkeys(keys))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __repr__(self) -> str:
        if self._slice is None:
            return f"PatientRecord(patient={self.patient!r})"
        return f"SliceRecord(patient={self.patient!r}, slice={self.slice})"

    def _counts(self) -> tuple[Array, Array]:
        labels, slices = self._shared.labels, self._shared.slices
        if self._slice is not None:
            return labels.of(self._slice)
        held = slice(None) if slices is None else np.isin(labels.slices, slices)
        return labels.classes[held], labels.voxels[held]


def sample_records(source: Source, windows: Windows) -> Iterator[tuple[int, Record]]:
    """Yield each sample's number and record, patient by patient."""
    for shared in _patients(source, windows):
        for place, sample in enumerate(shared.samples.tolist()):
            yield sample, Record(shared, place)


def patient_records(source: Source, windows: Windows) -> Iterator[tuple[int, Record]]:
    """Yield each patient's number and record."""
    return ((shared.number, Record(shared, None)) for shared in _patients(source, windows))


def attribute_values(source: Source, windows: Windows, name: str) -> list[Any]:
    """Return each sample's value of a table's column, a patient's attribute, or its id."""
    if name in windows.columns:
        return windows.columns[name].cells()
    patients = windows.distinct_patients.tolist()
    values = {patient: patient_attribute(source, windows, patient, name) for patient in patients}
    return [values[patient] for patient in windows.patients.tolist()]


def patient_attribute(source: Source, windows: Windows, patient: int, name: str) -> Any:
    """Return a patient's id or attribute, and refuse a name that it lacks."""
    known = source.facts(patient).attributes_with_labelled | {"patient": source.patients[patient]}
    require_known("attribute", name, [*known, *windows.columns], source.name)
    return known[name]


def _patients(source: Source, windows: Windows) -> Iterator[_Shared]:
    lookup = cache(lambda name: class_values(label_field(source), name))
    return (_Shared(source, windows, rows, lookup) for rows in group_by(windows.patients))
