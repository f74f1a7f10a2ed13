"""`for` and `async for`: two thin waits on one pass."""

import asyncio
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any, Self

from asyncslice.engine.seeding import wait_for_borrower
from asyncslice.errors import AsyncSliceError
from asyncslice.loader.passes import Pass


class _Iterator:
    """Begins its pass at the first batch, since frameworks make iterators that they never use."""

    def __init__(self, begin: Callable[[], Pass], seconds: Counter[str]) -> None:
        self._begin = begin
        self._seconds: Any = seconds
        self._pass: Pass | None = None
        self._filling = threading.Lock()

    def _fill(self) -> Pass:
        with self._filling:
            current = self._pass
            if current is None:
                current = self._begin()
                dropped = AsyncSliceError("The iterator was dropped.")
                weakref.finalize(self, current.abandon, dropped).atexit = False
                self._pass = current
            current.fill()
            return current


class BatchIterator(_Iterator):
    """Blocks only its own thread, so it works inside a running loop too, as in Jupyter."""

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        started = time.perf_counter()
        try:
            while not (current := self._fill()).is_over():
                if due := current.mailbox.peek():
                    return current.take(*due)
                current.mailbox.wait(current.seconds_left())
            raise StopIteration
        except KeyboardInterrupt:  # It may have struck between any two lines of the pass.
            if self._pass:
                self._pass.abandon(AsyncSliceError("This iterator has ended, because of Ctrl-C."))
            wait_for_borrower(2)  # Or a transform still running would undo the user's next seed.
            raise
        finally:
            self._seconds["wait_seconds"] += time.perf_counter() - started


class AsyncBatchIterator(_Iterator):
    """Never blocks the loop. A batch is taken after the last await, so cancelling loses none."""

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        started = time.perf_counter()
        try:
            while not (current := await self._afill()).is_over():
                if due := current.mailbox.peek():
                    return current.take(*due)
                await current.mailbox.await_(current.seconds_left())
            raise StopAsyncIteration
        finally:
            self._seconds["wait_seconds"] += time.perf_counter() - started

    async def _afill(self) -> Pass:
        current = self._pass
        if (
            current is None
            or (current.runs_user_code and current.needs_prefetch)
            or self._filling.locked()
        ):
            return await asyncio.to_thread(self._fill)
        # Other tasks get a turn even when every batch is ready before it is asked for.
        await asyncio.sleep(0)
        return self._fill()
