"""Drawing from a sampler that is not the package's own, and resuming it."""

import base64
import copy
import itertools
import sys
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

from asyncslice.checks import sample_indices
from asyncslice.engine.seeding import borrowed_globals, seed_globals
from asyncslice.errors import UsageError, warn
from asyncslice.order.epoch import Epoch, Ranks
from asyncslice.order.keyed_random import digest
from asyncslice.sampling.base import Checkpoint, EpochSampler, blank_checkpoint


class UserSampler(EpochSampler):
    """Counts the epochs of a user's sampler or batch sampler, and passes `set_epoch` on."""

    runs_user_code = True

    def __init__(self, sampler: Iterable[Any], batched: bool, samples: int) -> None:
        self.batched = batched
        self._sampler: Any = sampler
        self._samples = samples
        self._restored = False
        self._name = "batch_sampler" if batched else "sampler"
        if not (isinstance(sampler, Iterable) or hasattr(sampler, "__getitem__")):
            raise UsageError(f"{self._name} must be iterable, not a {type(sampler).__name__}.")
        self._stateful = hasattr(sampler, "state_dict") and hasattr(sampler, "load_state_dict")

    def __iter__(self) -> Iterator[Any]:
        return _lazily(self._sampler)

    def count(self, ranks: Ranks) -> int:
        return len(self._sampler)

    def describe(self) -> str:
        return f"{self._name}={type(self._sampler).__name__}"

    def set_epoch(self, epoch: int) -> None:
        super().set_epoch(epoch)
        self._pass_on(epoch)

    def own_epoch(self) -> int | None:
        epoch = getattr(self._part("set_epoch"), "epoch", None)
        return epoch if isinstance(epoch, int) else None

    def checkpoint(self, world_size: int) -> Checkpoint:
        found = {**blank_checkpoint(), "epoch": self.own_epoch(), "state": self._own_state()}
        generator = self._generator()
        # One saved state serves all ranks, so it holds nothing that differs among them.
        if generator is not None and world_size == 1:
            packed = zlib.compress(generator.get_state().numpy().tobytes())
            found["generator"] = base64.b64encode(packed).decode()
        return found

    def final_checkpoint(self, last: Checkpoint, world_size: int) -> Checkpoint:
        """Return the sampler as it is now, since it may have wound itself back on running out."""
        now = self.checkpoint(world_size)
        return {**now, "epoch": last["epoch"], "next_epoch": now["epoch"], "finished": True}

    def restore(self, checkpoint: Checkpoint, own_state: bool = True) -> None:
        self._move_to(checkpoint["epoch"])
        if own_state and self._stateful and checkpoint["state"] is not None:
            self._restored = True
            self._sampler.load_state_dict(copy.deepcopy(checkpoint["state"]))
        generator = self._generator()
        if generator is not None and checkpoint["generator"]:
            torch = sys.modules["torch"]
            state = bytearray(zlib.decompress(base64.b64decode(checkpoint["generator"])))
            generator.set_state(torch.frombuffer(state, dtype=torch.uint8))

    def draw(
        self, epoch: Epoch, position: int, size: int, start: Checkpoint
    ) -> Iterator[tuple[list[int], Checkpoint]]:
        if start["finished"]:
            self._move_to(start["next_epoch"])
            return
        # Ranks draw apart, unless the sampler shares out one order that all must agree on.
        shares_out = any(self._part(name) is not None for name in ("rank", "process_index"))
        stream = 0 if shares_out else epoch.ranks.rank
        alone = epoch.ranks.world_size == 1
        done = position // epoch.ranks.world_size
        drawn, checksum = (done if self._stateful else 0), 0
        # Restored between passes, some samplers take themselves to be at the end of the last one.
        tries = 2 if self._restored and not done else 1
        self._restored = False
        items = _lazily(self._sampler, tries)
        while True:
            skipping = drawn < done
            # torch's random samplers draw from the global generators. Seeded here, they repeat
            # after a resume, and the caller's own draws are not disturbed.
            with borrowed_globals():
                seed_globals(digest(epoch.seed, epoch.number, "sampler", stream, drawn))
                taken = list(itertools.islice(items, min(size, done - drawn) if skipping else size))
            if not taken:
                return
            indices = sample_indices(taken[0] if self.batched else taken, self._samples, self._name)
            if not len(indices):
                raise UsageError("batch_sampler gave an empty batch. Each needs an index or more.")
            drawn += len(taken)
            checksum = zlib.crc32(indices.astype("<i8").tobytes(), checksum)
            if not skipping:
                known = checksum if alone and not self._stateful else None
                yield indices.tolist(), {**start, "state": self._own_state(), "checksum": known}
            elif drawn == done:
                self._check_repeat(checksum, start, alone)

    def _check_repeat(self, checksum: int, start: Checkpoint, alone: bool) -> None:
        differs = start["checksum"] not in (None, checksum)
        if differs or (not alone and self._generator() is not None):
            warn(
                f"The {self._name} {'did' if differs else 'may'} not repeat the order in which the "
                "state was saved, so this epoch loses and repeats slices. Make its order follow "
                "from set_epoch, or give it state_dict and load_state_dict."
            )

    def _own_state(self) -> Any:
        return copy.deepcopy(self._sampler.state_dict()) if self._stateful else None

    def _generator(self) -> Any:
        generator = getattr(self._part("generator"), "generator", None)
        is_torchs = isinstance(generator, getattr(sys.modules.get("torch"), "Generator", ()))
        return generator if is_torchs and not self._stateful else None

    def _move_to(self, epoch: int | None) -> None:
        if epoch is not None and epoch != self.own_epoch():
            self._pass_on(epoch)

    def _pass_on(self, epoch: int) -> None:
        if (part := self._part("set_epoch")) is not None:
            part.set_epoch(epoch)

    def _part(self, attribute: str) -> Any:
        """Return the sampler, or the one that it batches, whichever has `attribute`."""
        parts = self._sampler, getattr(self._sampler, "sampler", None)
        return next((part for part in parts if hasattr(part, attribute)), None)


def _lazily(sampler: Iterable[Any], tries: int = 1) -> Iterator[Any]:
    """Yield the first pass that is not empty, begun only when the generators have been seeded."""
    for _ in range(tries):
        empty = True
        for item in sampler:  # `yield from` would close a user's generator along with the pass.
            empty = False
            yield item
        if not empty:
            return
