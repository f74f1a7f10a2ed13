"""Samplers that decide whole batches."""

import numpy as np

from asyncslice.checks import whole_number
from asyncslice.dataset.dataset import SliceDataset
from asyncslice.errors import UsageError
from asyncslice.order.balance import draw_patient_batches
from asyncslice.order.epoch import Epoch, group_by
from asyncslice.order.keyed_random import Indices
from asyncslice.sampling.base import SeededSampler


class PatientBatchSampler(SeededSampler):
    """Batches of `patients` different patients with `slices` slices each, side by side.

    Patients get equal turns, whatever their size. A patient's slices within a batch differ,
    unless it has fewer than `slices`.

    Args:
        num_batches: The length of an epoch, over all ranks; by default what the dataset fills.

    Example:
        >>> loader = AsyncSliceLoader(dataset, batch_sampler=PatientBatchSampler(dataset, 4, 2))
    """

    batched = True

    def __init__(
        self,
        dataset: SliceDataset,
        patients: int,
        slices: int,
        *,
        num_batches: int | None = None,
        seed: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        super().__init__(dataset, seed, rank, world_size, even_ranks=True)
        self.patients = whole_number("patients", patients, 1)
        self.slices = whole_number("slices", slices, 1)
        if self.patients > len(dataset.patients):
            raise UsageError(
                f"A batch cannot have {patients} different patients: the dataset has "
                f"{len(dataset.patients)}. Ask for fewer."
            )
        if num_batches is None:
            num_batches = max(len(dataset) // (self.patients * self.slices), 1)
        self._count = whole_number("num_batches", num_batches, 1)

    def items(self, epoch: Epoch) -> Indices:
        ranks = epoch.ranks
        count = ranks.share_size(self._count) * ranks.world_size
        owners = self.dataset.index.patient_ranks()
        random = epoch.random("patients")
        return ranks.strided(
            draw_patient_batches(owners, self.patients, self.slices, count, random)
        )

    def total(self) -> int:
        return self._count

    def describe(self) -> str:
        return (
            f"PatientBatchSampler(patients={self.patients}, slices={self.slices}, "
            f"num_batches={self._count})"
        )


class ShapeBatchSampler(SeededSampler):
    """Batches of slices with one shape, so that none needs padding. Each slice comes once.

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
        shapes = dataset.source.shapes
        if shapes is None:
            raise UsageError(
                f"ShapeBatchSampler needs every slice shape, which {dataset.source.name} tells "
                "only by loading. Give the dataset size=(height, width), or convert the scans."
            )
        kinds = (shapes[:, 0] << 32 | shapes[:, 1])[dataset.index.patients]
        self._groups = group_by(np.zeros_like(kinds) if dataset.recipe.size else kinds)

    def items(self, epoch: Epoch) -> list[Indices]:
        random = epoch.random("shapes")
        batches = []
        for group in self._groups:
            members = group[random.permutation(len(group))] if self.shuffle else group
            batches += [members[start : start + self.batch_size] for start in self._starts(group)]
        order = random.permutation(len(batches)) if self.shuffle else np.arange(len(batches))
        return [batches[place] for place in epoch.ranks.strided(order)]

    def total(self) -> int:
        return sum(len(self._starts(group)) for group in self._groups)

    def describe(self) -> str:
        return (
            f"ShapeBatchSampler(batch_size={self.batch_size}, shuffle={self.shuffle}, "
            f"drop_last={self.drop_last}, shapes={len(self._groups)})"
        )

    def _starts(self, group: Indices) -> range:
        end = len(group) - (self.batch_size - 1 if self.drop_last else 0)
        return range(0, end, self.batch_size)
