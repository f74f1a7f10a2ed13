"""A source's label fields: what their values mean, and which of them each patient has."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any

import numpy as np

from asyncslice.sources.stack import Stack
from asyncslice.statistics import smallest_label_dtype
from asyncslice.store.counts import ClassCounts

# The classes that a patient had a mask for; see `LabelField.annotated`.
Masks = tuple[int, ...] | None


@dataclass(eq=False)
class LabelField(ABC):
    """One label field, in all patients of a source. `classes=` and `unannotated=` each wrap one.

    Attributes:
        where: What messages call its source.
        ignore: The value of voxels that nobody annotated, if it has one.
        regions: The sets of classes that dataset.json names.
        regions_class_order: The class that each of those is painted with.
        one_hot: Each channel's class, if it is known to have a channel a class.
        is_mapped: Whether the user chose its values with `classes=`.
        loads_volumes: Whether only loading whole volumes tells which values it holds.
    """

    name: str
    where: str
    class_names: Mapping[int, str] = field(default_factory=dict)
    ignore: int | None = None
    regions: Mapping[str, Sequence[int]] = field(default_factory=dict)
    regions_class_order: Sequence[int] = ()
    one_hot: tuple[int, ...] | None = None
    is_mapped: bool = False
    loads_volumes: bool = False

    def description(self) -> dict[str, Any]:
        """Return the attributes above, for a field that wraps this one to start from."""
        return {own.name: getattr(self, own.name) for own in fields(self)}

    @abstractmethod
    def values(self) -> frozenset[int]:
        """The values that it holds in any patient. The first call may load them all."""

    @abstractmethod
    def dtype(self) -> np.dtype[Any] | None:
        """The type that holds its values in every patient, if that can be known."""

    @abstractmethod
    def counts(self, patient: int) -> ClassCounts:
        """The classes in each of a patient's slices, by source index."""

    @abstractmethod
    def annotated(self, patient: int) -> Masks:
        """The classes that a patient had a mask for; None for a whole map, which has them all.

        Only a patient that lacks the field has none. One whose masks show no class has 0.
        """

    @abstractmethod
    def mask_sets(self) -> Counter[Masks]:
        """How many patients have each value of `annotated`."""

    def may_hold(self, value: int) -> bool:
        """Whether `value` is among the `values`, which a source may tell more quickly."""
        return value in self.values()

    @cached_property
    def classes(self) -> tuple[int, ...]:
        """The classes that a whole label map shows: those with names, or else all that occur."""
        if self.one_hot:
            return tuple(filter(None, self.one_hot))
        return tuple(sorted({*(self.class_names or self.values())} - {0, self.ignore}))

    def has_class(self, value: int) -> bool:
        """Whether a value is one of the `classes`, or occurs without a name."""
        if value == self.ignore:
            return False
        if value in self.class_names:
            return True
        return value in self.classes if self.one_hot else self.may_hold(value)

    def original_classes(self) -> set[tuple[str, int]]:
        """Each class's name before any `classes=`, with the value that it has now."""
        return {(name, value) for value, name in self.class_names.items()}

    def relabel(self, patient: int, stack: Stack) -> None:  # noqa: B027
        """Give a patient's opened stack the class table that it is to be read through, if any."""

    def padding(self, patient: int) -> int:
        """The label that lies beyond a patient's edges."""
        return self.ignore if self.ignore and self.annotated(patient) == () else 0

    def refusal(self, patient: int) -> str | None:
        """Why a patient's labels cannot be delivered, if they cannot."""
        return None


def label_dtype(values: Collection[int]) -> np.dtype[Any]:
    """Return the type in which some labels, and 0, are delivered."""
    return smallest_label_dtype(min(0, *values), max(0, *values))
