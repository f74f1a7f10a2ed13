"""The private thread that runs a loader's scheduler."""

import asyncio
import threading
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from multiprocessing.util import Finalize
from typing import Any

from asyncslice import forks
from asyncslice.engine.config import LoaderConfig
from asyncslice.engine.delivery import Pin
from asyncslice.engine.failure import Failure
from asyncslice.engine.scheduler import Scheduler
from asyncslice.engine.work import Schedule
from asyncslice.errors import AsyncSliceError, WorkerError

_CLOSE_SECONDS = 10


class Engine:
    """A scheduler on a thread of its own. Any thread may call it, and only `close` blocks.

    It holds no reference to its loader, so that a dropped loader can be collected and stop it.
    """

    def __init__(self, config: LoaderConfig, pin: Pin, counts: Counter[str]) -> None:
        self.config = config
        self.scheduler = Scheduler(config, pin, counts)
        self.workers = self.scheduler.workers
        self._generation = forks.generation
        self._schedule: Schedule | None = None
        self._error: Failure | None = None
        self._loop = asyncio.new_event_loop()
        self._loop.set_exception_handler(self._on_loop_error)
        if pin:
            self._loop.set_default_executor(ThreadPoolExecutor(1, "asyncslice-pin"))
        self._stopping = asyncio.Event()
        self._thread = threading.Thread(
            target=self._serve, name="asyncslice-scheduler", daemon=True
        )
        # Unlike atexit, this runs in a multiprocessing child too, and before its children are
        # terminated, which the scheduler would take for a crash.
        self._at_exit = Finalize(None, self.close, exitpriority=10)
        self._loop.call_soon(self.workers.start)
        self._thread.start()

    @cached_property
    def has_one_shape(self) -> bool:
        """Whether all samples are known to have one shape, so that any may share a buffer."""
        shapes = self.config.dataset.patient_shapes()
        return shapes is not None and bool((shapes == shapes[:1]).all())

    @property
    def inherited(self) -> bool:
        """Whether this is a forked child's copy, which has neither the thread nor the workers."""
        return self._generation != forks.generation

    @property
    def alive(self) -> bool:
        """Whether it can serve another pass."""
        return not (self._error or self.inherited or self.workers.failed)

    def post(self, schedule: Schedule) -> None:
        """Have the scheduler see what has been added to `schedule`."""
        new, self._schedule = schedule is not self._schedule, schedule
        if self._error:
            schedule.mailbox.close(self._error)
        elif new or self.scheduler.needs_waking():
            self._call(self.scheduler.post, schedule)

    def abandon(self, schedule: Schedule, reason: BaseException) -> None:
        """End a pass. Whoever waits for it gets `reason`."""
        if not self.inherited:
            schedule.mailbox.close(Failure(reason))
            self._call(self.scheduler.abandon, schedule)

    def stop(self, reason: BaseException | None = None) -> None:
        """Begin to shut down. Whoever waits for a batch gets `reason`."""
        if self.inherited:
            return
        reason = reason or AsyncSliceError("The loader was closed in mid-epoch.")
        self._error = self._error or Failure(reason)
        if self._schedule:
            self._schedule.mailbox.close(self._error)
        with suppress(RuntimeError):  # The loop is closed already.
            self._loop.call_soon_threadsafe(self._stopping.set)

    def close(self) -> None:
        """Shut down, and return when the workers are gone."""
        self.stop()
        if not self.inherited and threading.current_thread() is not self._thread:
            # Bounded, since a signal handler may call this while its thread holds a lock of ours.
            self._thread.join(_CLOSE_SECONDS)

    def _call(self, method: Callable[..., None], *arguments: Any) -> None:
        def call() -> None:
            if self._error is None:
                method(*arguments)

        with suppress(RuntimeError):  # The loop is closed, and the mailbox says why.
            self._loop.call_soon_threadsafe(call)

    def _serve(self) -> None:
        try:
            with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
                runner.run(self._until_stopped())
        finally:
            self.stop()
            self.workers.join()
            self.scheduler.pool.close()
            self.scheduler.shared_volumes.close()
            self._at_exit.cancel()

    async def _until_stopped(self) -> None:
        await self._stopping.wait()
        self.workers.stop()

    def _on_loop_error(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        """Pass whatever goes wrong on the loop to the caller, who would otherwise wait."""
        error = context.get("exception")
        if not isinstance(error, AsyncSliceError):
            cause = error
            error = WorkerError(
                f"The loader's scheduler failed: {cause or context['message']!r}. If the system "
                "is short of processes, memory or open files, lower num_workers or raise the limit."
            )
            error.__cause__ = cause
        self.stop(error)
