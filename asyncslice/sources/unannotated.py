"""The `unannotated` option: what is known of a patient that lacks the mask of some class."""

from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np

from asyncslice.checks import listing
from asyncslice.sources.base import Source
from asyncslice.sources.labels import LabelField, Masks
from asyncslice.sources.stack import Stack
from asyncslice.statistics import ignore_value, smallest_label_dtype
from asyncslice.store.counts import ClassCounts


def mark_unannotated(source: Source, option: str | None) -> Source:
    """Return the source with the unlabelled voxels of such patients as `option` says."""
    marked = {}
    for name, labels in source.labels.items() if option != "background" else ():
        sets = () if labels.one_hot else labels.mask_sets()
        if incomplete := {masks for masks in sets if masks and set(labels.classes) - set(masks)}:
            marked[name] = PartialLabels(labels, incomplete, source, is_chosen=option == "ignore")
    return source.with_labels(marked)


class PartialLabels(LabelField):
    """Labels whose 0 is the ignore value in patients that lack a mask, which any 0 may hide.

    Args:
        incomplete: The sets of masks that lack a class.
        is_chosen: Whether the user asked for that. Otherwise it is refused where most patients lack
            a mask, since a missing one may then well mean an absent structure.
    """

    ignore: int

    def __init__(
        self, inner: LabelField, incomplete: set[Any], source: Source, *, is_chosen: bool
    ) -> None:
        super().__init__(**inner.description())
        self._inner, self._incomplete, self._ids = inner, incomplete, source.patients
        self.classes, counts = inner.classes, inner.mask_sets()
        if inner.ignore is None:
            held = () if self.loads_volumes else self.values()
            self.ignore = ignore_value([*self.classes, *held])
        self._lacking = sum(counts[masks] for masks in incomplete)
        self._labelled = counts.total() - counts[()]
        self._is_refused = 2 * self._lacking > self._labelled and not is_chosen

    def values(self) -> frozenset[int]:
        return self._inner.values()

    def may_hold(self, value: int) -> bool:
        return self._inner.may_hold(value)

    def original_classes(self) -> set[tuple[str, int]]:
        return self._inner.original_classes()

    def annotated(self, patient: int) -> Masks:
        return self._inner.annotated(patient)

    def mask_sets(self) -> Counter[Masks]:
        return self._inner.mask_sets()

    def dtype(self) -> np.dtype[Any] | None:
        own, needed = self._inner.dtype(), smallest_label_dtype(0, self.ignore)
        return None if own is None else np.promote_types(own, needed)

    def counts(self, patient: int) -> ClassCounts:
        counts = self._inner.counts(patient)
        if self._is_refused or not self._lacks_masks(patient):
            return counts
        return replace(counts, ignored=~np.isin(np.arange(counts.depth), counts.slices))

    def relabel(self, patient: int, stack: Stack) -> None:
        self._inner.relabel(patient, stack)
        if self._lacks_masks(patient):
            stack.replace_label(0, self.ignore)

    def padding(self, patient: int) -> int:
        return self.ignore if self._lacks_masks(patient) else super().padding(patient)

    def refusal(self, patient: int) -> str | None:
        if not (self._is_refused and self._lacks_masks(patient)):
            return None
        masks = self.annotated(patient) or ()
        missing = [self.class_names.get(c, c) for c in self.classes if c not in masks]
        return (
            f"Patient {self._ids[patient]!r} has no mask for {listing(missing)}, and "
            f"{self._lacking} of the {self._labelled} labelled patients of {self.where} lack one. "
            "If a missing mask means that the structure is absent, give the dataset "
            'unannotated="background". If it was just not drawn, give unannotated="ignore", or '
            "keep the classes that all have with classes=."
        )

    def _lacks_masks(self, patient: int) -> bool:
        return self.annotated(patient) in self._incomplete
