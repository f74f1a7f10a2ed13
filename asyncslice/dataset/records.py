"""What is known about each sample without reading voxels."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

from asyncslice.checks import listing
from asyncslice.dataset.classes import label_field
from asyncslice.dataset.index import SliceIndex
from asyncslice.order.epoch import group_by
from asyncslice.sources.base import Source
from asyncslice.store.counts import ClassCounts

_KEYS = ("patient", "slice", "foreground", "classes")


class _PatientFacts:
    def __init__(self, source: Source, number: int) -> None:
        self._source = source
        self._number = number
        self.id = source.patients[number]

    @cached_property
    def attributes(self) -> Mapping[str, Any]:
        return self._source.attributes(self._number)

    @cached_property
    def labels(self) -> ClassCounts:
        return self._source.class_counts(self._number, label_field(self._source))


class SliceRecord(Mapping[str, Any]):
    """What `SliceDataset.filter` sees. Read it as `record.slice` or as `record["slice"]`.

    Besides `patient`, `slice`, `foreground` and `classes`, it has the patient's attributes.
    """

    def __init__(self, facts: _PatientFacts, index: int) -> None:
        self._facts = facts
        self.patient = facts.id
        self.slice = index

    @property
    def foreground(self) -> int:
        """How many voxels have a label other than 0."""
        return int(self._facts.labels.of(self.slice)[1].sum())

    @property
    def classes(self) -> tuple[int, ...]:
        """The labels other than 0 that occur."""
        return tuple(self._facts.labels.of(self.slice)[0].tolist())

    def __getitem__(self, key: str) -> Any:
        return getattr(self, key) if key in _KEYS else self._facts.attributes[key]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name not in self._facts.attributes:
            raise AttributeError(f"A slice's record has no {name!r}, only {listing(self)}.")
        return self._facts.attributes[name]

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys((*_KEYS, *self._facts.attributes)))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __repr__(self) -> str:
        return f"SliceRecord(patient={self.patient!r}, slice={self.slice})"


def slice_records(source: Source, index: SliceIndex) -> Iterator[tuple[int, SliceRecord]]:
    """Each sample's number and record, patient by patient."""
    for samples in group_by(index.patients):
        facts = _PatientFacts(source, int(index.patients[samples[0]]))
        for sample, slice_index in zip(
            samples.tolist(), index.slices[samples].tolist(), strict=True
        ):
            yield sample, SliceRecord(facts, slice_index)
