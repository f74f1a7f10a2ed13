"""A loader's order: which epoch is next, how far it has got, and the batches from there on."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from asyncslice.errors import UsageError
from asyncslice.order.epoch import Epoch, Ranks
from asyncslice.order.keyed_random import digest
from asyncslice.sampling.base import Checkpoint, EpochSampler, blank_checkpoint
from asyncslice.sampling.context import default_seed, find_ranks

# A batch sampler's item is a batch. This many low bits of a sample's position then hold its row.
_ROW_BITS = 24


class Draw(NamedTuple):
    """A batch's samples and their positions; and the position and checkpoint after it."""

    samples: list[int]
    positions: range
    end: int
    checkpoint: Checkpoint


@dataclass
class Progress:
    """How far an epoch has been delivered.

    Attributes:
        restart: How many passes came before this one in the same epoch of a trainer.
        pending: No pass has delivered from here yet, so the next one starts here.
        scattered: Batches came out of order, so no position tells which are done.
        over: The caller has seen the epoch end.
    """

    epoch: int
    position: int
    checkpoint: Checkpoint
    restart: int = 0
    pending: bool = True
    scattered: bool = False
    over: bool = False


class Order:
    """A loader's place in its sampler's order. The two share `epoch`, so either may set it."""

    def __init__(
        self,
        sampler: EpochSampler,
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
        self._seed = self.given_seed = _either(sampler.seed, seed)
        own = sampler.rank, sampler.world_size, sampler.even_ranks
        self._ranks = tuple(map(_either, own, (rank, world_size, even_ranks)))
        self._progress: Progress | None = None
        self._loaded: tuple[int, Progress] | None = None
        self._alone = False
        sampler.belong_to(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.sampler.belong_to(self)

    @property
    def ranks(self) -> Ranks:
        return find_ranks(*self._ranks)

    @property
    def seed(self) -> int:
        if self._seed is None:
            self._seed = default_seed(self.ranks)
        return int(self._seed)

    def __len__(self) -> int:
        items = self.sampler.count(self.ranks)
        return items // self._size if self._drop_last else -(-items // self._size)

    def current(self) -> Progress:
        """Return where a loader restored now would go on."""
        self._notice_process_group()
        progress = self._progress
        if progress and not progress.pending and not (progress.over or self.sampler.epoch_was_set):
            return progress
        return self._upcoming()

    def next_epoch(self) -> Epoch:
        """Return the epoch of the next pass."""
        self._notice_process_group()
        return self._epoch(self.sampler.epoch, self.sampler.restarts or 0)

    def set_trainer_epoch(self, epoch: int) -> None:
        """Set the epoch for a trainer that may start several passes before it calls again.

        Those passes count on, and the trainer will come to the same numbers later. So each has its
        own seed, which follows from the number of restarts alone: a resumed trainer repeats them.
        """
        self._notice_process_group()
        self.sampler.set_epoch(epoch)
        loaded = self._progress
        resumes = loaded and loaded.pending and loaded.epoch - loaded.restart == epoch
        self.sampler.restarts = loaded.restart if loaded and resumes else 0
        self.sampler.epoch += self.sampler.restarts

    def restore(self, seed: int, progress: Progress) -> None:
        """Have the next pass start at `progress`, unless another epoch is set first."""
        # A place in mid-epoch waits for `begin`, since another epoch may be set first.
        between_passes = not progress.position or progress.checkpoint["finished"]
        self.sampler.restore(progress.checkpoint, own_state=between_passes)
        self._seed, self._progress = seed, progress
        self._loaded = seed, replace(progress)
        self._alone = self.ranks.world_size == 1
        self.sampler.epoch = self.sampler.first_epoch = progress.epoch
        self.sampler.restarts = progress.restart or None
        self.sampler.epoch_was_set = False

    def begin(self) -> tuple[Epoch, Progress, Iterator[Draw]]:
        """Begin a pass. Until its first `commit` it has changed nothing."""
        self._notice_process_group()
        progress = self._upcoming()
        if progress is self._progress:
            self.sampler.restore(progress.checkpoint)
        self._progress = progress
        self.sampler.epoch = progress.epoch
        epoch = self._epoch(progress.epoch, progress.restart)
        return epoch, progress, self._draws(epoch, progress.position, progress.checkpoint)

    def guess_next_epoch(self) -> tuple[Epoch, Iterator[Draw]]:
        """Return the likeliest epoch after the present one, of a sampler that keeps no state."""
        assert self._progress is not None
        restart = self._progress.restart
        epoch = self._epoch(self._progress.epoch + 1, restart and restart + 1)
        return epoch, self._draws(epoch, 0, blank_checkpoint())

    def commit(self, progress: Progress) -> None:
        """Make the next pass the next epoch, since the caller has had an outcome of this one."""
        sampler = self.sampler
        if progress.pending and sampler.epoch == progress.epoch:
            sampler.epoch += 1
            if sampler.restarts is not None:
                sampler.restarts += 1
        progress.pending = sampler.epoch_was_set = False

    def _epoch(self, number: int, restart: int) -> Epoch:
        seed = int.from_bytes(digest(self.seed, "restart", restart)[:7]) if restart else self.seed
        return Epoch(seed, number, self.ranks)

    def _notice_process_group(self) -> None:
        """Forget the seed and the epochs that this rank took alone, or the ranks would disagree."""
        sampler, alone = self.sampler, self.ranks.world_size == 1
        if self._alone and not alone:
            epoch, was_set = sampler.first_epoch, sampler.epoch_was_set
            self._seed, self._progress = self.given_seed, None
            if self._loaded:
                seed, progress = self._loaded
                if progress.position and progress.epoch == epoch and not sampler.elastic:
                    raise UsageError(
                        "Cannot resume: the state was saved in mid-epoch with world_size 1, but a "
                        'process group has begun since. That works only with shuffle="exact".'
                    )
                self.restore(seed, replace(progress))
            sampler.epoch, sampler.epoch_was_set = epoch, was_set
        self._alone = alone

    def _upcoming(self) -> Progress:
        sampler, progress = self.sampler, self._progress
        epoch, restart = sampler.epoch, sampler.restarts or 0
        own_epoch = None if sampler.epoch_was_set else sampler.own_epoch()
        if own_epoch not in (None, progress.checkpoint["epoch"] if progress else 0):
            epoch = own_epoch or 0  # It was set on the user's sampler itself.
        elif (
            progress and progress.pending and (progress.epoch, progress.restart) == (epoch, restart)
        ):
            return progress
        return Progress(epoch, 0, sampler.checkpoint(self.ranks.world_size), restart)

    def _draws(self, epoch: Epoch, position: int, start: Checkpoint) -> Iterator[Draw]:
        sampler, size = self.sampler, self._size
        rank, world_size = epoch.ranks.rank, epoch.ranks.world_size
        last = sampler.last_position(position, world_size)
        for samples, checkpoint in sampler.draw(epoch, position, size, start):
            if self._drop_last and len(samples) < size:
                continue
            if sampler.batched:
                first, step, items = (position + rank) << _ROW_BITS, 1, 1
            else:
                first, step, items = position + rank, world_size, len(samples)
            if last is None:
                position += items * world_size
            else:  # Uneven ranks end on batches of different lengths, yet all save one position.
                position = min(position + size * world_size, last)
            positions = range(first, first + len(samples) * step, step)
            yield Draw(samples, positions, position, checkpoint)


def _either(first: Any, second: Any) -> Any:
    return second if first is None else first
