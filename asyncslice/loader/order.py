"""A loader's order: which epoch is next, how far it has got, and the batches from there on."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from asyncslice.loader.user_sampler import Checkpoint, UserSampler, blank_checkpoint
from asyncslice.order.epoch import Epoch, Ranks
from asyncslice.order.keyed_random import Indices
from asyncslice.sampling.base import SeededSampler
from asyncslice.sampling.context import default_seed, find_ranks

# A batch sampler's item is a batch. This many low bits of a sample's position then hold its row.
_ROW_BITS = 24


class Draw(NamedTuple):
    """A batch's samples and their positions; and the position and checkpoint after it."""

    samples: list[int]
    positions: list[int]
    end: int
    checkpoint: Checkpoint


@dataclass
class Progress:
    """How far an epoch has been delivered.

    Attributes:
        pending: No pass has delivered from here yet, so the next one starts here.
        scattered: Batches came out of order, so no position tells which are done.
        over: The caller has seen the epoch end.
    """

    epoch: int
    position: int
    checkpoint: Checkpoint
    pending: bool = True
    scattered: bool = False
    over: bool = False


class Order:
    """The sampler's `epoch` is the loader's too, so naming it on either has the same effect."""

    def __init__(
        self,
        sampler: SeededSampler | UserSampler,
        batch_size: int,
        drop_last: bool,
        seed: int | None,
        rank: int | None,
        world_size: int | None,
        even_ranks: bool,
    ) -> None:
        self.sampler = sampler
        self._size = 1 if sampler.batched else batch_size
        self._drop_last = drop_last
        self.given_seed = seed
        if isinstance(sampler, SeededSampler):
            self.given_seed = _either(sampler.seed, seed)
            rank, world_size = _either(sampler.rank, rank), _either(sampler.world_size, world_size)
            even_ranks = _either(sampler.even_ranks, even_ranks)
        self._ranks = rank, world_size, even_ranks
        self._seed = self.given_seed
        self._progress: Progress | None = None

    @property
    def is_users(self) -> bool:
        """Whether drawing runs a user's code."""
        return isinstance(self.sampler, UserSampler)

    @property
    def ranks(self) -> Ranks:
        return find_ranks(*self._ranks)

    @property
    def seed(self) -> int:
        if self._seed is None:
            self._seed = default_seed(self.ranks.world_size)
        return self._seed

    def __len__(self) -> int:
        if isinstance(self.sampler, SeededSampler):
            items = self.ranks.share_size(self.sampler.total())
        else:
            items = len(self.sampler)
        return items // self._size if self._drop_last else -(-items // self._size)

    def current(self) -> Progress:
        """Where a loader restored now would go on."""
        progress = self._progress
        if progress and not progress.pending and not (progress.over or self.sampler.named):
            return progress
        return self._upcoming()

    def restore(self, seed: int, progress: Progress) -> None:
        """Have the next pass start at `progress`, unless another epoch is named first."""
        if isinstance(self.sampler, UserSampler):
            # A place in mid-epoch waits for `begin`, since another epoch may be named first.
            between_passes = not progress.position or progress.checkpoint["finished"]
            self.sampler.restore(progress.checkpoint, own_state=between_passes)
        self._seed = seed
        self._progress = progress
        self.sampler.epoch = progress.epoch
        self.sampler.named = False

    def begin(self) -> tuple[Epoch, Progress, Iterator[Draw]]:
        """A pass. Until its first `advance` it has changed nothing."""
        progress = self._upcoming()
        if progress is self._progress and isinstance(self.sampler, UserSampler):
            self.sampler.restore(progress.checkpoint)
        self._progress = progress
        self.sampler.epoch = progress.epoch
        epoch = Epoch(self.seed, progress.epoch, self.ranks)
        return epoch, progress, self._draws(epoch, progress.position, progress.checkpoint)

    def preview(self, epoch: Epoch) -> Iterator[Draw]:
        """An epoch of one of the package's samplers. Nothing changes, so any thread may draw it."""
        return self._draws(epoch, 0, blank_checkpoint())

    def commit(self, progress: Progress) -> None:
        """The caller has had an outcome of this pass, so the next pass is the next epoch."""
        if progress.pending and self.sampler.epoch == progress.epoch:
            self.sampler.epoch += 1
        progress.pending = False
        self.sampler.named = False

    def checkpoint(self) -> Checkpoint:
        """The sampler as it is now."""
        if isinstance(self.sampler, UserSampler):
            return self.sampler.checkpoint(self.ranks.world_size)
        return blank_checkpoint()

    def _upcoming(self) -> Progress:
        progress, epoch = self._progress, self.sampler.epoch
        if isinstance(self.sampler, UserSampler) and not self.sampler.named:
            own_epoch = self.sampler.own_epoch()
            if own_epoch is not None and own_epoch != (
                progress.checkpoint["epoch"] if progress else 0
            ):
                return Progress(own_epoch, 0, self.checkpoint())  # Named on the sampler itself.
        if progress and progress.pending and progress.epoch == epoch:
            return progress
        return Progress(epoch, 0, self.checkpoint())

    def _draws(self, epoch: Epoch, position: int, start: Checkpoint) -> Iterator[Draw]:
        rank, world_size = epoch.ranks.rank, epoch.ranks.world_size
        # Uneven ranks end on batches of different lengths, yet all must save the same position.
        last = None
        if isinstance(self.sampler, SeededSampler):
            steps = Ranks(0, world_size).share_size(self.sampler.total() - position)
            last = position + steps * world_size
        for indices, checkpoint in self._batches(epoch, position, start):
            if self._drop_last and len(indices) < self._size:
                continue
            if self.sampler.batched:
                first, step, items = (position + rank) << _ROW_BITS, 1, 1
            else:
                first, step, items = position + rank, world_size, len(indices)
            if last is None:
                position += items * world_size
            else:
                position = min(position + self._size * world_size, last)
            positions = range(first, first + len(indices) * step, step)
            yield Draw(indices.tolist(), list(positions), position, checkpoint)

    def _batches(
        self, epoch: Epoch, position: int, start: Checkpoint
    ) -> Iterator[tuple[Indices, Checkpoint]]:
        sampler, size = self.sampler, self._size
        if isinstance(sampler, UserSampler):
            return sampler.draw(epoch, position // epoch.ranks.world_size, size, start)
        items: Any = sampler.items_from(epoch, position)
        if sampler.batched:
            return ((batch, start) for batch in items)
        return ((items[first : first + size], start) for first in range(0, len(items), size))


def _either(first: Any, second: Any) -> Any:
    return second if first is None else first
