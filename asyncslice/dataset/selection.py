"""The methods of `SliceDataset` that choose among its samples."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np

from asyncslice.checks import one_of, sample_indices, whole_number
from asyncslice.dataset.records import attribute_values, sample_records
from asyncslice.dataset.slice_table import join_slice_table
from asyncslice.dataset.splits import Key, split_samples
from asyncslice.dataset.windows import Windows
from asyncslice.errors import UsageError
from asyncslice.grid import Array
from asyncslice.order.epoch import Ranks
from asyncslice.order.keyed_random import KeyedRandom
from asyncslice.order.partition import balance_by_weight
from asyncslice.sources.base import Source
from asyncslice.store.store import Location


class Selection(ABC):
    """Some windows on a source, in an order. Each method gives a copy with other rows."""

    source: Source
    windows: Windows

    @abstractmethod
    def __getitem__(self, index: int) -> Any: ...

    def __len__(self) -> int:
        return len(self.windows)

    @property
    def patients(self) -> list[str]:
        """The ids of the patients that have slices here, in order of first appearance."""
        return [self.source.patients[number] for number in self.windows.distinct_patients]

    def attribute_values(self, name: str) -> list[Any]:
        """Return each sample's value of an attribute, a column, "labelled" or "patient"."""
        return attribute_values(self.source, self.windows, name)

    def filter(self, fn: Callable[[Any], Any], *, load: bool = False) -> Self:
        """Keep the samples for which `fn` is true. It runs now, so the length stays known.

        `fn` sees a record with `patient`, `slice`, `foreground`, `classes`, `labelled`, `annotated`
        and the attributes. With `load=True` it sees whole samples, which are all read once.

        Example:
            >>> dataset.filter(lambda record: "liver" in record.classes and record.age > 60)
        """
        keep = np.zeros(len(self), bool)
        for sample, record in sample_records(self.source, self.windows):
            keep[sample] = bool(fn(self[sample] if load else record))
        return self._take(keep)

    def with_slice_table(self, path: Location) -> Self:
        """Keep the slices that a CSV file lists in its columns `patient` and `slice`.

        `instance_number` may stand in place of `slice`. The other columns are there for `filter`
        and `attributes`. Rows that match no patient or slice of the source give a warning.
        """
        joined = copy.copy(self)
        joined.windows = join_slice_table(self.source, self.windows, Path(path).expanduser())
        return joined

    def select(self, indices: Iterable[int]) -> Self:
        """Return the samples at `indices`, in that order."""
        return self._take(sample_indices(indices, len(self), "indices"))

    def shuffle(self, seed: int = 0) -> Self:
        """Return one fixed random order. For a new one each epoch, use the loader's."""
        return self._take(
            KeyedRandom(whole_number("seed", seed, None), "dataset").permutation(len(self))
        )

    def shard(self, n: int, i: int, *, by: Literal["slice", "patient"] = "slice") -> Self:
        """Return part `i` of `n`: an unbroken run, or whole patients with about as many slices."""
        n, i = whole_number("n", n, 1), whole_number("i", i)
        if i >= n:
            raise UsageError(f"There is no shard {i} of {n}: they count from 0 to {n - 1}.")
        if one_of("by", ("slice", "patient"), by) == "slice":
            return self._take(Ranks(i, n, even=False).block(np.arange(len(self))))
        parts = balance_by_weight(np.bincount(self.windows.patients), n)
        return self._take(parts[self.windows.patients] == i)

    def split(
        self, fractions: Sequence[float], seed: int = 0, group_by: Key = None, stratify: Key = None
    ) -> tuple[Self, ...]:
        """Return disjoint parts with `fractions` of the patients each, and at least one.

        `group_by` and `stratify` take an attribute's name, or a function of a patient's record.
        That is like the one that `filter` sees, over all of the patient's slices here.

        Args:
            group_by: Patients with one value stay together, and `fractions` count the values. By
                default those are the patients with one `subject`, and one scan joined twice.
            stratify: Each value is spread over the parts in proportion.
        """
        parts = split_samples(self.source, self.windows, fractions, seed, group_by, stratify)
        return tuple(self._take(parts == part) for part in range(len(fractions)))

    def kfold(
        self, k: int, seed: int = 0, group_by: Key = None, stratify: Key = None
    ) -> list[tuple[Self, Self]]:
        """Return `k` (training, validation) pairs. Each patient is validated once; see `split`."""
        k = whole_number("k", k, 2)
        parts = split_samples(self.source, self.windows, [1 / k] * k, seed, group_by, stratify)
        return [(self._take(parts != fold), self._take(parts == fold)) for fold in range(k)]

    def _take(self, chosen: Array) -> Self:
        taken = copy.copy(self)
        taken.windows = self.windows.take(chosen)
        return taken
