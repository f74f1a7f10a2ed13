"""The last steps of a batch: from a filled buffer into the caller's mailbox."""

import asyncio
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from asyncslice.engine import collate
from asyncslice.engine.buffers import BufferPool
from asyncslice.engine.failure import Failure
from asyncslice.engine.messages import Setup, describe
from asyncslice.engine.packing import Packed
from asyncslice.engine.work import Batch
from asyncslice.grid import Array


@dataclass(frozen=True)
class Delivery:
    """How batches reach the caller.

    Attributes:
        in_flight: How many may be on their way, besides the one that the caller waits for.
        finish: A last, slow step such as pinning. It runs beside the loop.
    """

    in_flight: int
    tensors: bool
    finish: Callable[[Any], Any] | None

    def deliver(self, batch: Batch, pool: BufferPool, setup: Setup) -> None:
        """Put a complete batch, or its first failure, into its mailbox."""
        put = partial(batch.schedule.mailbox.put, batch.request.number)
        outcome = next((one for _, one in batch.results if isinstance(one, Failure)), None)
        if outcome is None:
            outcome = _attempt(self._assemble, batch, pool, setup)
        if batch.segment:
            pool.put_back(batch.segment)
        if (finish := self.finish) and not isinstance(outcome, Failure):
            loop = asyncio.get_running_loop()
            loop.run_in_executor(None, lambda: put(_attempt(finish, outcome)))
        else:
            put(outcome)

    def _assemble(self, batch: Batch, pool: BufferPool, setup: Setup) -> Any:
        def fetch(size: int) -> Array:
            assert batch.segment is not None
            content = pool.hand_over(batch.segment, size)
            batch.segment = None
            return content

        def name(row: int) -> str:
            return describe(setup.dataset, batch.request.samples[row])

        first = batch.results[0][1]
        if isinstance(first, Packed):
            return pickle.loads(first.pickled, buffers=first.buffers(fetch(first.size)))
        return collate.assemble(batch.results, name, fetch, self.tensors, setup.batched)


def _attempt(step: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return step(*arguments)
    except Exception as error:
        return Failure(error)
