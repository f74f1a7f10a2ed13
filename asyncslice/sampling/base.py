"""What the package's samplers share."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

from asyncslice.checks import whole_number
from asyncslice.dataset.dataset import SliceDataset
from asyncslice.errors import UsageError
from asyncslice.order.epoch import Epoch, Ranks
from asyncslice.order.keyed_random import Indices
from asyncslice.sampling.context import default_seed, find_ranks


class EpochCounter:
    """The number of the next pass.

    Attributes:
        named: Whether `set_epoch` was called since the last batch.
    """

    epoch = 0
    named = False

    def set_epoch(self, epoch: int) -> None:
        """Name the next pass. Without this, each pass is the epoch after the last."""
        self.epoch = whole_number("epoch", epoch)
        self.named = True


class SeededSampler(EpochCounter, ABC):
    """A sampler that splits itself among ranks and draws a new order for each pass.

    What is None of `seed`, `rank`, `world_size` and `even_ranks` comes from the
    `AsyncSliceLoader`, or elsewhere from torch.

    Attributes:
        batched: Whether it yields batches of indices, and not indices.
        elastic: Whether a pass can go on with another world size.
    """

    batched = False
    elastic = False

    def __init__(
        self,
        dataset: SliceDataset,
        seed: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        even_ranks: bool | None = None,
    ) -> None:
        if not isinstance(dataset, SliceDataset):
            raise UsageError(
                f"{type(self).__name__} needs a SliceDataset, not a {type(dataset).__name__}."
            )
        self.dataset = dataset
        self.seed = None if seed is None else whole_number("seed", seed, None)
        self.rank = rank
        self.world_size = world_size
        self.even_ranks = even_ranks

    @abstractmethod
    def items(self, epoch: Epoch) -> Indices | Sequence[Indices]:
        """One rank's items."""

    @abstractmethod
    def total(self) -> int:
        """The number of items of all ranks, before they are evened out."""

    @abstractmethod
    def describe(self) -> str:
        """All options that decide the order, for a saved state to be checked against."""

    def items_from(self, epoch: Epoch, position: int) -> Indices | Sequence[Indices]:
        """One rank's items after all ranks together have taken `position`."""
        return self.items(epoch)[position // epoch.ranks.world_size :]

    def _ranks(self) -> Ranks:
        return find_ranks(self.rank, self.world_size, self.even_ranks is not False)

    def _epoch(self) -> Epoch:
        ranks = self._ranks()
        seed = default_seed(ranks.world_size) if self.seed is None else self.seed
        return Epoch(seed, self.epoch, ranks)

    def __len__(self) -> int:
        return self._ranks().share_size(self.total())

    def __iter__(self) -> Iterator[Any]:
        items = self.items(self._epoch())
        self.epoch += 1
        for item in items:
            yield item.tolist()

    def __repr__(self) -> str:
        return self.describe()
