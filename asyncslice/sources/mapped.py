"""A label field whose values are changed as they are read."""

from collections import Counter
from functools import cached_property
from typing import Any

import numpy as np

from asyncslice.read.plan import CLASS
from asyncslice.sources.labels import LabelField, Masks, label_dtype
from asyncslice.sources.stack import Stack, look_up
from asyncslice.store.counts import ClassCounts


class MappedLabels(LabelField):
    """Labels that go through a table of each old value's new one. Those that it lacks become 0."""

    def __init__(self, inner: LabelField, table: dict[int, int], names: dict[int, str]) -> None:
        super().__init__(**inner.description())
        self.class_names, self.regions, self.is_mapped = names, {}, True
        self._inner, self._table = inner, table

    def values(self) -> frozenset[int]:
        return frozenset((0, *self._table.values()))

    def dtype(self) -> np.dtype[Any]:
        return label_dtype(self.values())

    def counts(self, patient: int) -> ClassCounts:
        counts = self._inner.counts(patient)
        return counts.relabelled(look_up(self._table, counts.classes))

    def annotated(self, patient: int) -> Masks:
        return self._mapped(self._inner.annotated(patient))

    def mask_sets(self) -> Counter[Masks]:
        counts: Counter[Masks] = Counter()
        for masks, count in self._inner.mask_sets().items():
            counts[self._mapped(masks)] += count
        return counts

    @cached_property
    def classes(self) -> tuple[int, ...]:
        # Only loading all volumes could tell which of the table's values they hold.
        held = [old for old in self._table if self.loads_volumes or self._inner.has_class(old)]
        return tuple(sorted({self._table[old] for old in held} - {0, self.ignore}))

    def original_classes(self) -> set[tuple[str, int]]:
        return {(name, self._table.get(old, 0)) for name, old in self._inner.original_classes()}

    def relabel(self, patient: int, stack: Stack) -> None:
        self._inner.relabel(patient, stack)
        if stack.classes is None:
            stack.classes = np.array(sorted(self._table.items()), CLASS)
        else:
            stack.classes["delivered"] = look_up(self._table, stack.classes["delivered"])

    def _mapped(self, masks: Masks) -> Masks:
        if not masks:
            return masks
        # Half of a merged class, such as one kidney of two, does not count as annotated.
        lacking = {self._table.get(old) for old in self._inner.classes if old not in masks}
        return tuple(sorted({self._table.get(old, 0) for old in masks} - lacking - {0})) or (0,)
