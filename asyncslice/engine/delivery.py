"""The last steps of a batch: from a filled buffer into the caller's mailbox."""

import asyncio
import pickle
from collections.abc import Callable
from typing import Any

from asyncslice.engine import collate
from asyncslice.engine.buffers import BufferPool
from asyncslice.engine.config import LoaderConfig
from asyncslice.engine.failure import Failure
from asyncslice.engine.messages import describe
from asyncslice.engine.pickling import Packed
from asyncslice.engine.work import Batch
from asyncslice.grid import Array

Pin = Callable[[Any], Any] | None


def deliver(batch: Batch, pool: BufferPool, config: LoaderConfig, pin: Pin) -> None:
    """Put a request's batches, or its first failure, into the mailbox. `pin` gets a thread."""
    mailbox, number = batch.schedule.mailbox, batch.number
    outcome = _attempt(_assemble, batch, pool, config)
    if batch.segment:
        pool.put_back(batch.segment)
    if pin and not isinstance(outcome, Failure):
        loop = asyncio.get_running_loop()
        loop.run_in_executor(None, lambda: mailbox.put(number, _attempt(pin, outcome)))
    else:
        mailbox.put(number, outcome)


def _assemble(batch: Batch, pool: BufferPool, config: LoaderConfig) -> Any:
    def fetch(size: int) -> Array:
        assert batch.segment is not None
        content = pool.hand_over(batch.segment, size)
        batch.segment = None
        return content

    def name(row: int) -> str:
        return describe(config.dataset, batch.request.samples[row])

    for _, result in batch.results:
        if isinstance(result, Failure):
            return result
    if isinstance(result, Packed):
        return [pickle.loads(result.pickled, buffers=result.buffers(fetch(result.size)))]
    ends = batch.request.ends if config.batched else None
    return collate.assemble(batch.results, ends, name, fetch, config.tensors)


def _attempt(step: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return step(*arguments)
    except Exception as error:
        return Failure(error)
