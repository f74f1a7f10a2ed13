"""Patients of several sources as one source."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from asyncslice.checks import listing
from asyncslice.errors import UsageError
from asyncslice.grid import Array
from asyncslice.sources.agreement import (
    check_field,
    shared_channel_names,
    shared_class_names,
    shared_ignore_value,
)
from asyncslice.sources.base import PatientFacts, Source
from asyncslice.sources.labels import LabelField, Masks, label_dtype
from asyncslice.sources.stack import Stack
from asyncslice.store.counts import ClassCounts


class Part(NamedTuple):
    """Some patients of a source.

    Attributes:
        title: What messages call it.
        name: The prefix of its ids and its value of the attribute "dataset", if it has one.
        patients: Their numbers in the source.
    """

    title: str
    name: str | None
    source: Source
    patients: Array


class ConcatSource(Source):
    """The parts' patients in turn, with the fields that all of them have.

    A patient is opened by its own source, so reading costs nothing extra.

    Args:
        wanted: The fields that the parts have to agree on. Others are left out unless they do.
    """

    def __init__(self, parts: Sequence[Part], wanted: Sequence[str]) -> None:
        name = f"concat({listing(part.name or part.source.name for part in parts)})"
        super().__init__(name, "", _ids(parts))
        sources, first = {part.title: part.source for part in parts}, parts[0].source
        self._parts = parts
        owners = np.arange(len(parts)).repeat([len(part.patients) for part in parts])
        self._places = np.column_stack([owners, np.concatenate([part.patients for part in parts])])
        self.loads_volumes = first.loads_volumes
        self.latency_bound = any(source.latency_bound for source in sources.values())
        self._join_fields(sources, wanted)
        if first.fields is not None:
            self.fields = tuple(self.channel_names)
            self.channels = {name: first.channels[name] for name in self.fields}
            self.plane = "+".join(dict.fromkeys(str(source.plane) for source in sources.values()))
            self.depths, self.shapes = (
                np.concatenate([getattr(part.source, name)[part.patients] for part in parts])
                for name in ("depths", "shapes")
            )
        self._blank = {
            name: None
            for part in parts
            for patient in part.patients[:1].tolist()
            for name in part.source.facts(patient).attributes
        }

    def _join_fields(self, sources: Mapping[str, Source], wanted: Sequence[str]) -> None:
        first, *others = sources.values()
        if first.fields is None:  # Functions tell only which of their fields are label maps.
            wanted = [*dict.fromkeys(name for source in sources.values() for name in source.labels)]
        channel_names, labels = {}, {}
        for name in first.fields or wanted:
            if any(source.fields is not None and name not in source.fields for source in others):
                continue
            try:
                check_field(sources, name)
                named = shared_channel_names(sources, name, is_wanted=name in wanted)
                if name in first.labels:
                    own = {title: source.labels[name] for title, source in sources.items()}
                    labels[name] = JoinedLabels(own, self.name, self._places)
                channel_names[name] = named
            except UsageError:
                if name in wanted:
                    raise
        self.channel_names = channel_names
        self.labels = {name: labels[name] for name in first.labels if name in labels}

    def facts(self, patient: int) -> PatientFacts:
        part, number = self._find(patient)
        facts = part.source.facts(number)
        own = facts.attributes_with_labelled if "labelled" in self._blank else facts.attributes
        if (geometry := facts.geometry) and part.source.plane != self.plane:
            cut = geometry.planes[str(part.source.plane)]
            geometry = replace(geometry, planes={str(self.plane): cut})
        return facts._replace(
            labelled=bool(self.labels) and facts.labelled,
            attributes={**self._blank, **own, **({"dataset": part.name} if part.name else {})},
            geometry=geometry,
        )

    def stacks(self, patient: int, fields: Sequence[str] | None) -> dict[str, Stack]:
        part, number = self._find(patient)
        return part.source.stacks(number, fields or self.fields)

    def id_parts(self, patient: int) -> tuple[str, ...]:
        part, number = self._find(patient)
        return (*([part.name] if part.name else []), *part.source.id_parts(number))

    def owner(self, patient: int) -> tuple[Source, int]:
        part, number = self._find(patient)
        return part.source.owner(number)

    def digest(self, patient: int) -> int:
        part, number = self._find(patient)
        return part.source.digest(number)

    def _find(self, patient: int) -> tuple[Part, int]:
        part, number = self._places[patient].tolist()
        return self._parts[part], number


class JoinedLabels(LabelField):
    """One label field of several sources. Their own ignore values become the one that they share.

    Args:
        places: For each patient, the place of its part and its number there.
    """

    def __init__(self, parts: Mapping[str, LabelField], where: str, places: Array) -> None:
        self._parts, self._places = list(parts.values()), places
        first = self._parts[0]
        super().__init__(**first.description())
        self.where, self.ignore = where, shared_ignore_value(self._parts)
        self.class_names = shared_class_names(parts, self.ignore)
        self.is_mapped = all(part.is_mapped for part in self._parts)
        if any(part.regions != first.regions for part in self._parts):
            self.regions = {}
        if any(part.regions_class_order != first.regions_class_order for part in self._parts):
            self.regions_class_order = ()

    def values(self) -> frozenset[int]:
        return frozenset().union(*map(self._values_of, self._parts))

    def may_hold(self, value: int) -> bool:
        return any(value != part.ignore and part.may_hold(value) for part in self._parts)

    def dtype(self) -> np.dtype[Any] | None:
        dtypes = [
            label_dtype(self._values_of(part)) if self._changes_ignore(part) else part.dtype()
            for part in self._parts
        ]
        known = [dtype for dtype in dtypes if dtype is not None]
        return np.result_type(*set(known)) if len(known) == len(dtypes) else None

    def counts(self, patient: int) -> ClassCounts:
        part, number = self._find(patient)
        return part.counts(number)

    def annotated(self, patient: int) -> Masks:
        own, number = self._find(patient)
        masks = own.annotated(number)
        if masks is None and (own.is_mapped or own.class_names or not own.loads_volumes):
            return own.classes or (0,)  # A whole map shows the classes of its own site, if known.
        return masks

    def mask_sets(self) -> Counter[Masks]:
        counts: Counter[Masks] = Counter()
        for place, part in enumerate(self._parts):
            patients = np.flatnonzero(self._places[:, 0] == place).tolist()
            if len(part.mask_sets()) > 1:
                counts.update(map(self.annotated, patients))
            elif patients:
                counts[self.annotated(patients[0])] += len(patients)
        return counts

    @cached_property
    def classes(self) -> tuple[int, ...]:
        return tuple(sorted({value for part in self._parts for value in part.classes}))

    def original_classes(self) -> set[tuple[str, int]]:
        return {named for part in self._parts for named in part.original_classes()}

    def relabel(self, patient: int, stack: Stack) -> None:
        part, number = self._find(patient)
        part.relabel(number, stack)
        if self._changes_ignore(part):
            stack.replace_label(part.ignore, self.ignore)

    def _find(self, patient: int) -> tuple[LabelField, int]:
        part, number = self._places[patient].tolist()
        return self._parts[part], number

    def _changes_ignore(self, part: LabelField) -> bool:
        return part.ignore not in (None, self.ignore)

    def _values_of(self, part: LabelField) -> frozenset[int]:
        if not self._changes_ignore(part):
            return part.values()
        return part.values() - {part.ignore} | {0, self.ignore or 0, *part.classes}


def _ids(parts: Sequence[Part]) -> list[str]:
    owners: dict[str, Part] = {}
    for part in parts:
        prefix = f"{part.name}/" if part.name else ""
        ids = [prefix + part.source.patients[number] for number in part.patients.tolist()]
        if twice := [name for name in ids if name in owners]:
            other = owners[twice[0]]
            raise UsageError(
                f"Both {other.title} and {part.title} have the patients "
                f"{listing(name for name in twice if owners[name] is other)}. Name the datasets, "
                "as in concat({'a': first, 'b': second}), which makes the ids a/ID and b/ID."
            )
        owners |= dict.fromkeys(ids, part)
    return list(owners)
