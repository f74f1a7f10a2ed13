"""What a loader asks of a sampler, and what the package's samplers share."""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

from asyncslice.checks import whole_number
from asyncslice.dataset.dataset import SliceDataset
from asyncslice.errors import UsageError
from asyncslice.order.epoch import Epoch, Ranks
from asyncslice.order.keyed_random import Indices
from asyncslice.sampling.context import default_seed, find_ranks

# What resuming a sampler takes besides a position, as JSON apart from a sampler's own state.
Checkpoint = dict[str, Any]

MAX_EPOCH = 10**8


def blank_checkpoint() -> Checkpoint:
    """Return a checkpoint that knows nothing.

    `epoch` is the sampler's own when the pass began, and `next_epoch` when it had finished.
    """
    unknown = dict.fromkeys(("epoch", "next_epoch", "state", "generator", "checksum"))
    return {**unknown, "finished": False}


def require_dataset(dataset: Any, user: str) -> SliceDataset:
    """Refuse what is no `SliceDataset`, and name the counterpart of torch's wrappers."""
    if isinstance(dataset, SliceDataset):
        return dataset
    kinds = {cls.__name__ for cls in type(dataset).__mro__}
    if "ConcatDataset" in kinds:
        remedy = "Join datasets with asyncslice.concat([a, b]) or a + b, which keep the fast path."
    elif "Subset" in kinds:
        remedy = "In place of Subset and random_split, use dataset.select and dataset.split."
    else:
        remedy = "For data that your own code loads, use SliceDataset.from_function."
    raise UsageError(f"{user} needs a SliceDataset, not a {type(dataset).__name__}. {remedy}")


def epoch_length(name: str, value: Any, samples_each: int = 1) -> int:
    """Return a sampler's `num_samples` or `num_batches`, if an epoch that long fits in memory."""
    length = whole_number(name, value, 1)
    if length * samples_each > MAX_EPOCH:
        raise UsageError(
            f"{name}={length:,} makes an epoch of {length * samples_each:,} samples, but the limit "
            f"is {MAX_EPOCH:,}. Choose a shorter epoch and run more of them: each is drawn anew."
        )
    return length


class Owner(Protocol):
    """The loader's side, from which a sampler takes what it was not given."""

    @property
    def ranks(self) -> Ranks: ...

    def next_epoch(self) -> Epoch: ...


class EpochSampler(ABC):
    """The one kind of sampler that a loader knows. Users' samplers are wrapped in one.

    Attributes:
        epoch: The number of the next pass.
        first_epoch: The last number that was set or loaded.
        epoch_was_set: Whether `set_epoch` was called since the last batch.
        restarts: The passes since a trainer set the epoch; None if it was set in another way.
        batched: Whether it yields batches of indices, and not indices.
        elastic: Whether a pass can go on with another world size.
        seed: With `rank`, `world_size` and `even_ranks`: its own, or None to take the loader's.
    """

    epoch = first_epoch = 0
    epoch_was_set = batched = elastic = runs_user_code = False
    restarts: int | None = None
    seed: int | None = None
    rank: int | None = None
    world_size: int | None = None
    even_ranks: bool | None = None
    _owner: "weakref.ref[Owner] | None" = None

    def set_epoch(self, epoch: int) -> None:
        """Set the epoch number for the next iteration. Without this, epochs count on."""
        self.epoch = self.first_epoch = whole_number("epoch", epoch)
        self.epoch_was_set, self.restarts = True, None

    def belong_to(self, owner: Owner) -> None:
        self._owner = weakref.ref(owner)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_owner": None}

    @abstractmethod
    def __iter__(self) -> Iterator[Any]: ...

    @abstractmethod
    def describe(self) -> str:
        """All options that decide the order, for a saved state to be checked against."""

    @abstractmethod
    def count(self, ranks: Ranks) -> int:
        """The number of one rank's items."""

    @abstractmethod
    def draw(
        self, epoch: Epoch, position: int, size: int, start: Checkpoint
    ) -> Iterator[tuple[list[int], Checkpoint]]:
        """Yield from `position` on the indices of `size` items at a time, with a checkpoint."""

    def last_position(self, position: int, world_size: int) -> int | None:
        """Where a pass from `position` ends, if that is known in advance."""
        return None

    def own_epoch(self) -> int | None:
        """An epoch number that its user may set without telling the loader."""
        return None

    def checkpoint(self, world_size: int) -> Checkpoint:
        """The sampler as it is now, between passes."""
        return blank_checkpoint()

    def final_checkpoint(self, last: Checkpoint, world_size: int) -> Checkpoint:
        """What replaces the checkpoint of a pass's last batch."""
        return last

    def restore(self, checkpoint: Checkpoint, own_state: bool = True) -> None:  # noqa: B027
        """Go back to a checkpoint."""


class SeededSampler(EpochSampler):
    """A sampler whose order is a pure function of the epoch, and that splits itself among ranks.

    What is None of `seed`, `rank`, `world_size` and `even_ranks` comes from the
    `AsyncSliceLoader`, or elsewhere from torch.

    Attributes:
        total: The number of items of all ranks, before they are evened out; by default the samples.
    """

    _description: str

    def __init__(
        self,
        dataset: SliceDataset,
        seed: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        even_ranks: bool | None = None,
    ) -> None:
        self.dataset = require_dataset(dataset, type(self).__name__)
        self.seed = None if seed is None else whole_number("seed", seed, None)
        self.total = len(dataset)
        self.rank = rank
        self.world_size = world_size
        self.even_ranks = even_ranks
        self._drawn_seeds: dict[Ranks, int] = {}

    @abstractmethod
    def items(self, epoch: Epoch) -> Indices | Sequence[Indices]:
        """Return one rank's items."""

    def describe(self) -> str:
        return self._description

    def items_from(self, epoch: Epoch, position: int) -> Indices | Sequence[Indices]:
        """Return one rank's items after all ranks together have taken `position`."""
        return self.items(epoch)[position // epoch.ranks.world_size :]

    def count(self, ranks: Ranks) -> int:
        return ranks.share_size(self.total)

    def draw(
        self, epoch: Epoch, position: int, size: int, start: Checkpoint
    ) -> Iterator[tuple[list[int], Checkpoint]]:
        items: Any = self.items_from(epoch, position)
        for first in range(0, len(items), size):
            yield (items[first] if self.batched else items[first : first + size]).tolist(), start

    def last_position(self, position: int, world_size: int) -> int:
        return position + Ranks(0, world_size).share_size(self.total - position) * world_size

    def __len__(self) -> int:
        owner = self._owner() if self._owner else None
        return self.count(self._own_ranks() if owner is None else owner.ranks)

    def __iter__(self) -> Iterator[Any]:
        """A new order each time. In an `AsyncSliceLoader` it only shows that loader's next one."""
        owner = self._owner() if self._owner else None
        if owner is not None:
            epoch = owner.next_epoch()
        else:
            ranks = self._own_ranks()
            if self.seed is None and ranks not in self._drawn_seeds:
                self._drawn_seeds[ranks] = default_seed(ranks)
            epoch = Epoch(self._drawn_seeds.get(ranks, self.seed or 0), self.epoch, ranks)
            self.epoch += 1
        for item in self.items(epoch):
            yield item.tolist()

    def __repr__(self) -> str:
        return self.describe()

    def _own_ranks(self) -> Ranks:
        return find_ranks(self.rank, self.world_size, self.even_ranks is not False)
