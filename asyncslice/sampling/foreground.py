"""Oversampling the slices that hold a label."""

from collections.abc import Iterable
from fractions import Fraction
from typing import Literal, NamedTuple

import numpy as np

from asyncslice.checks import listing, one_of
from asyncslice.dataset.dataset import SliceDataset
from asyncslice.errors import UsageError
from asyncslice.grid import Array
from asyncslice.order.balance import draw_in_turns, spread
from asyncslice.order.epoch import Epoch, group_by
from asyncslice.order.keyed_random import Indices
from asyncslice.sampling.base import SeededSampler, epoch_length
from asyncslice.sources.classes import class_groups, label_field
from asyncslice.statistics import smallest_label_dtype

# Samples to draw from, and for each level of balancing their keys.
Pool = tuple[Indices, list[Indices]]


class ForegroundSampler(SeededSampler):
    """Draws a fixed share of every batch from slices that hold a label. It reads no voxels.

    Any n consecutive samples of a rank, and so any batch, have n * `fraction` foreground draws,
    rounded up or down. No slice is drawn again before the others of its kind have been. Slices
    that nobody annotated, which hold only the ignore value, are never drawn. After `per_patient`,
    it draws patients in the same way.

    Args:
        fraction: The share of foreground draws, from 0 to 1.
        rest: Where the other draws come from. With "background" they are slices without a label,
            so `fraction` is exact, unless there are none. With "all" they are any slices, so
            `fraction` is a lower bound.
        balance_classes: Give each class, or each of the dataset's `regions`, equally many
            foreground draws.
        balance_patients: Give each patient equally many draws, within a class if those are
            balanced.
        classes: What counts as foreground, by value, name or wildcard; by default all but 0.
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
        classes: Iterable[int | str] | str | None = None,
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
        one_of("rest", ("background", "all"), rest)
        self.fraction = float(fraction)
        if num_samples is not None:
            self.total = epoch_length("num_samples", num_samples)
        labels = label_field(dataset.source, field)
        field = labels.name
        regions = dataset.regions if labels is label_field(dataset.source) else {}
        groups = class_groups(labels, classes, regions)
        wanted = None if groups is None else sorted({value for own in groups for value in own})
        holds, annotated, present = _survey(dataset, field, wanted)
        _require_foreground(holds, present, wanted, bool(regions), field)
        foreground: Pool = (np.flatnonzero(holds), [])
        if balance_classes and regions and groups:
            foreground = _by_region(dataset, field, groups)
        elif balance_classes:
            foreground = _by_class(dataset, field, wanted)
        background = annotated & ~holds
        others = background if rest == "background" and background.any() else annotated
        self._pools = [foreground, (np.flatnonzero(others), [])]
        if balance_patients:
            for members, levels in self._pools:
                levels.append(dataset.windows.patient_ranks()[members])
        self._description = (
            f"ForegroundSampler(fraction={self.fraction}, {rest=}, "
            f"balance_classes={bool(balance_classes)}, balance_patients={bool(balance_patients)}, "
            f"classes={wanted}, {field=}, num_samples={self.total})"
        )

    def items(self, epoch: Epoch) -> Indices:
        marked = spread(self.fraction, epoch.ranks.share_size(self.total))
        turns = np.where(marked, 0, 1)
        return draw_in_turns(turns, self._pools, epoch.ranks, epoch.random("foreground"))


class _Survey(NamedTuple):
    """What a dataset's label maps hold.

    Attributes:
        holds: For each sample, whether it holds a wanted class.
        annotated: For each sample, whether it holds more than the ignore value.
        present: The classes in any sample. They are looked for only if some are wanted.
    """

    holds: Array
    annotated: Array
    present: set[int]


def _survey(dataset: SliceDataset, field: str, wanted: list[int] | None) -> _Survey:
    windows = dataset.windows
    holds, annotated = np.zeros((2, len(windows)), bool)
    present: set[int] = set()
    for samples in group_by(windows.patients):
        counts = dataset.source.labels[field].counts(windows.patients.item(samples[0]))
        if windows.selection is None:
            slices = windows.slices[samples]
            holds[samples] = counts.holds_any(wanted)[slices]
            annotated[samples] = ~counts.ignored[slices]
            present.update(() if wanted is None else counts.present_in(slices))
        else:  # A sample stands for the whole patient.
            holds[samples] = counts.holds_any(wanted).any()
            annotated[samples] = not counts.ignored.all()
            present.update(counts.present)
    return _Survey(holds, annotated, present)


def _require_foreground(
    holds: Array, present: set[int], wanted: list[int] | None, of_regions: bool, field: str
) -> None:
    if not (present or holds.any()):
        raise UsageError(
            f"ForegroundSampler found no foreground: {field!r} is 0 in all {len(holds)} slices. "
            "Check the label maps with `asyncslice info`, or use shuffle=True."
        )
    if of_regions and not holds.any():
        raise UsageError(f"ForegroundSampler found none of the classes {wanted} in {field!r}.")
    if wanted is not None and not of_regions and not (wanted and present.issuperset(wanted)):
        raise UsageError(
            f"classes={wanted} must name classes that {field!r} holds in this dataset, which are "
            f"{listing(sorted(present))}."
        )


def _by_region(dataset: SliceDataset, field: str, regions: list[list[int]]) -> Pool:
    """Each sample once for every region that it holds, with that region's number."""
    holding = [np.flatnonzero(_survey(dataset, field, region).holds) for region in regions]
    return np.concatenate(holding), [np.repeat(range(len(regions)), [*map(len, holding)])]


def _by_class(dataset: SliceDataset, field: str, wanted: list[int] | None) -> Pool:
    """Each sample once for every wanted class that it holds, with that class."""
    windows, members, values = dataset.windows, [], []
    for samples in group_by(windows.patients):
        counts = dataset.source.labels[field].counts(windows.patients.item(samples[0]))
        if not counts.present:
            continue
        if windows.selection is None:
            rows, classes = counts.pairs(windows.slices[samples])
        else:
            rows = np.arange(len(samples)).repeat(len(counts.present))
            classes = np.tile(counts.present, len(samples))
        kept = slice(None) if wanted is None else np.isin(classes, wanted)
        # A whole-body atlas has fifteen such pairs a slice, so their types matter.
        members.append(samples[rows[kept]].astype(np.int32))
        dtype = smallest_label_dtype(counts.present[0], counts.present[-1])
        values.append(classes[kept].astype(dtype))
    return np.concatenate(members), [np.concatenate(values)]
