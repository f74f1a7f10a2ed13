"""Oversampling the slices that hold a label."""

from collections.abc import Iterable
from fractions import Fraction
from typing import Literal

import numpy as np

from asyncslice.checks import listing, whole_number
from asyncslice.dataset.classes import label_field
from asyncslice.dataset.dataset import SliceDataset
from asyncslice.dataset.index import integer_array
from asyncslice.errors import UsageError
from asyncslice.order.balance import draw_balanced, spread
from asyncslice.order.epoch import Epoch, group_by
from asyncslice.order.keyed_random import Indices
from asyncslice.sampling.base import SeededSampler


class ForegroundSampler(SeededSampler):
    """Draws a fixed share of every batch from slices that hold a label. It reads no voxels.

    Any n consecutive samples of a rank, and so any batch, have n * `fraction` foreground draws,
    rounded up or down. No slice is drawn again before the others of its kind have been.

    Args:
        fraction: The share of foreground draws, from 0 to 1.
        rest: Where the other draws come from. With "background" they are slices without a label,
            so `fraction` is exact, unless there are none. With "all" they are any slices, so
            `fraction` is a lower bound.
        balance_classes: Give each class equally many foreground draws.
        balance_patients: Give each patient equally many draws, within a class if those are
            balanced.
        classes: The labels that count as foreground; by default all but 0.
        field: The label field; by default the first.
        num_samples: The length of an epoch, over all ranks; by default the dataset's.

    Example:
        >>> loader = AsyncSliceLoader(dataset, 16, sampler=ForegroundSampler(dataset, 0.5))
    """

    def __init__(
        self,
        dataset: SliceDataset,
        fraction: float,
        *,
        rest: Literal["background", "all"] = "background",
        balance_classes: bool = False,
        balance_patients: bool = False,
        classes: Iterable[int] | None = None,
        field: str | None = None,
        num_samples: int | None = None,
        seed: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        super().__init__(dataset, seed, rank, world_size, even_ranks=True)
        if (
            not isinstance(fraction, int | float | np.floating | Fraction)
            or not 0 <= float(fraction) <= 1
        ):
            raise UsageError(f"fraction must be a number from 0 to 1, not {fraction!r}.")
        if rest not in ("background", "all"):
            raise UsageError(f'rest must be "background" or "all", not {rest!r}.')
        self.fraction = float(fraction)
        self._count = (
            len(dataset) if num_samples is None else whole_number("num_samples", num_samples, 1)
        )
        self._balance_patients = balance_patients
        field = label_field(dataset.source, field)
        wanted = (
            None if classes is None else sorted(set(integer_array(classes, "classes").tolist()))
        )
        samples, values = _labelled(dataset, field, wanted)
        foreground = np.unique(samples)
        self._foreground = (samples, [values]) if balance_classes else (foreground, [])
        everything = np.arange(len(dataset))
        background = np.setdiff1d(everything, foreground, assume_unique=True)
        self._rest = background if rest == "background" and len(background) else everything
        self._description = (
            f"ForegroundSampler(fraction={self.fraction}, {rest=}, "
            f"balance_classes={bool(balance_classes)}, balance_patients={bool(balance_patients)}, "
            f"classes={wanted}, {field=}, num_samples={self._count})"
        )

    def items(self, epoch: Epoch) -> Indices:
        ranks = epoch.ranks
        marked = spread(self.fraction, ranks.share_size(self._count))
        order = np.empty(len(marked), np.int64)
        random = epoch.random("foreground")
        for places, (members, levels) in ((marked, self._foreground), (~marked, (self._rest, []))):
            if self._balance_patients:
                levels = [*levels, self.dataset.index.patient_ranks()[members]]
            drawn = draw_balanced(members, levels, int(places.sum()) * ranks.world_size, random)
            order[places] = ranks.strided(drawn)
        return order

    def total(self) -> int:
        return self._count

    def describe(self) -> str:
        return self._description


def _labelled(
    dataset: SliceDataset, field: str, wanted: list[int] | None
) -> tuple[Indices, Indices]:
    """Every pair of a sample and a wanted class that it holds."""
    index = dataset.index
    pairs = [np.empty((2, 0), np.int64)]
    for group in group_by(index.patients):
        counts = dataset.source.class_counts(int(index.patients[group[0]]), field)
        rows, classes = counts.pairs(index.slices[group])
        pairs.append(np.stack([group[rows], classes.astype(np.int64)]))
    samples, values = np.concatenate(pairs, axis=1)
    present = np.unique(values).tolist()
    if not present:
        raise UsageError(
            f"ForegroundSampler found no foreground: {field!r} is 0 in all {len(dataset)} slices. "
            "Check the label maps with `asyncslice info`, or use shuffle=True."
        )
    if wanted is None:
        return samples, values
    if not wanted or not set(wanted) <= set(present):
        raise UsageError(
            f"classes={wanted} must name classes that {field!r} holds in this dataset, which are "
            f"{listing(present)}."
        )
    keep = np.isin(values, wanted)
    return samples[keep], values[keep]
