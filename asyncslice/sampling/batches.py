"""Samplers that decide whole batches."""

from typing import Literal

import numpy as np

from asyncslice.checks import whole_number
from asyncslice.dataset.dataset import SliceDataset
from asyncslice.errors import UsageError
from asyncslice.order.balance import draw_patient_batches
from asyncslice.order.epoch import Epoch, group_by
from asyncslice.order.keyed_random import Indices
from asyncslice.sampling.base import SeededSampler, epoch_length


class PatientBatchSampler(SeededSampler):
    """Batches of `patients` different patients with `slices` slices each, side by side.

    Patients get equal turns, whatever their size. A patient's slices within a batch differ,
    unless it has fewer than `slices`.

    Args:
        slices: How many to draw; or "all" for whole patients, as multiple-instance learning needs.
            An epoch then has each patient once, and batches differ in length.
        ordered: Sort each patient's slices in space, as `volume` has them. "all" always does.
        num_batches: The length of an epoch, over all ranks; by default what the dataset fills.

    Example:
        >>> loader = AsyncSliceLoader(dataset, batch_sampler=PatientBatchSampler(dataset, 4, 2))
    """

    batched = True

    def __init__(
        self,
        dataset: SliceDataset,
        patients: int,
        slices: int | Literal["all"],
        *,
        ordered: bool = False,
        num_batches: int | None = None,
        seed: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        whole = isinstance(slices, str) and slices == "all"
        # Whole patients may be for evaluation, where the loader's even_ranks=False must hold.
        super().__init__(dataset, seed, rank, world_size, even_ranks=None if whole else True)
        self.patients = whole_number("patients", patients, 1)
        self.slices = None if whole else whole_number('slices, unless "all",', slices, 1)
        self.ordered = bool(ordered) or whole
        if self.patients > len(dataset.patients):
            raise UsageError(
                f"A batch cannot have {patients} different patients: the dataset has "
                f"{len(dataset.patients)}. Ask for fewer."
            )
        if num_batches is None and self.slices:
            num_batches = max(len(dataset) // (self.patients * self.slices), 1)
        elif num_batches is None:
            num_batches = -(-len(dataset.patients) // self.patients)
        self.total = epoch_length("num_batches", num_batches, self.patients * (self.slices or 1))
        order = ", ordered=True" if self.ordered and self.slices else ""
        self._description = (
            f"PatientBatchSampler(patients={self.patients}, slices={self.slices or 'all'}, "
            f"num_batches={self.total}{order})"
        )
        if self.ordered:
            windows, source = dataset.windows, dataset.source
            flipped = [source.is_flipped(p) for p in windows.distinct_patients.tolist()]
            is_flipped = np.array(flipped)[windows.patient_ranks()]
            self._positions = np.where(is_flipped, -windows.slices, windows.slices)

    def items(self, epoch: Epoch) -> Indices | list[Indices]:
        ranks = epoch.ranks
        owners, random = self.dataset.windows.patient_ranks(), epoch.random("patients")
        if self.slices is None:
            bags = [self._sorted(group) for group in group_by(owners)]
            hands: list[Indices] = []
            while len(hands) < self.total:
                cuts = range(self.patients, len(bags), self.patients)
                hands += np.split(random.permutation(len(bags)), cuts)
            mine = ranks.strided(np.arange(self.total))
            return [np.concatenate([bags[patient] for patient in hands[at]]) for at in mine]
        count = ranks.share_size(self.total) * ranks.world_size
        drawn = draw_patient_batches(owners, self.patients, self.slices, count, random)
        if self.ordered:
            drawn = self._sorted(drawn.reshape(-1, self.slices)).reshape(drawn.shape)
        return ranks.strided(drawn)

    def _sorted(self, samples: Indices) -> Indices:
        order = np.argsort(self._positions[samples], kind="stable")
        return np.take_along_axis(samples, order, -1)


class ShapeBatchSampler(SeededSampler):
    """Batches of samples with one shape as delivered, so that none is padded. Each comes once.

    The last batch of each shape may be short; `drop_last` leaves those out.

    Example:
        >>> loader = AsyncSliceLoader(dataset, batch_sampler=ShapeBatchSampler(dataset, 16))
    """

    batched = True

    def __init__(
        self,
        dataset: SliceDataset,
        batch_size: int,
        *,
        shuffle: bool = True,
        drop_last: bool = False,
        seed: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        even_ranks: bool | None = None,
    ) -> None:
        super().__init__(dataset, seed, rank, world_size, even_ranks)
        self.batch_size = whole_number("batch_size", batch_size, 1)
        self.shuffle = bool(shuffle)
        self.drop_last = bool(drop_last)
        shapes = dataset.patient_shapes()
        if shapes is None:
            raise UsageError(
                f"ShapeBatchSampler needs every slice shape, which {dataset.source.name} tells "
                "only by loading. Give the dataset a size and use batch_size, or convert the scans."
            )
        keys = shapes[:, -2].astype(np.int64) << 32 | shapes[:, -1]
        self._groups = group_by(keys[dataset.windows.patient_ranks()])
        self.total = sum(len(self._starts(group)) for group in self._groups)
        self._description = (
            f"ShapeBatchSampler(batch_size={self.batch_size}, shuffle={self.shuffle}, "
            f"drop_last={self.drop_last}, shapes={len(self._groups)})"
        )

    def items(self, epoch: Epoch) -> list[Indices]:
        random = epoch.random("shapes")
        batches = []
        for group in self._groups:
            members = group[random.permutation(len(group))] if self.shuffle else group
            batches += [members[start : start + self.batch_size] for start in self._starts(group)]
        order = random.permutation(len(batches)) if self.shuffle else np.arange(len(batches))
        return [batches[place] for place in epoch.ranks.strided(order)]

    def _starts(self, group: Indices) -> range:
        end = len(group) - (self.batch_size - 1 if self.drop_last else 0)
        return range(0, end, self.batch_size)
