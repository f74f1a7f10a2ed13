"""The private thread that runs a loader's scheduler."""

import asyncio
import os
import threading
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.util import Finalize
from typing import Any

from asyncslice.engine.delivery import Delivery
from asyncslice.engine.failure import Failure
from asyncslice.engine.head_start import HeadStart
from asyncslice.engine.messages import Setup
from asyncslice.engine.scheduler import Scheduler
from asyncslice.engine.work import Request, Run
from asyncslice.errors import AsyncSliceError, WorkerError

_CLOSE_SECONDS = 10


class Engine:
    """Any thread may call it, and only `close` blocks.

    It holds no reference to its loader, so that a dropped loader can be collected and stop it.
    """

    def __init__(
        self, setup: Setup, context: Any, delivery: Delivery, counts: Counter[str]
    ) -> None:
        self.setup = setup
        self.delivery = delivery
        self._scheduler = Scheduler(setup, context, delivery, counts)
        self.notices = self._scheduler.notices
        self._process = os.getpid()
        self._run: Run | None = None
        self._head_start: HeadStart | None = None
        self._error: Failure | None = None
        self._loop = asyncio.new_event_loop()
        self._loop.set_exception_handler(self._on_loop_error)
        self._stopping = asyncio.Event()
        self._thread = threading.Thread(
            target=self._serve, name="asyncslice-scheduler", daemon=True
        )
        # Unlike atexit, this runs in a multiprocessing child too, and before its children are
        # terminated, which the scheduler would take for a crash.
        self._at_exit = Finalize(None, self.close, exitpriority=10)
        self._loop.call_soon(self._scheduler.crew.start)
        self._thread.start()

    @property
    def inherited(self) -> bool:
        """Whether this is a forked child's copy, which has neither the thread nor the workers."""
        return self._process != os.getpid()

    @property
    def alive(self) -> bool:
        """Whether it can serve another pass."""
        return not (self._error or self.inherited or self._scheduler.crew.failed)

    def post(self, run: Run, requests: list[Request], allowed: int) -> None:
        """See `Scheduler.post`."""
        self._run = run
        if self._error:
            run.mailbox.close(self._error)
        self._call(self._scheduler.post, run, requests, allowed)

    def start_early(self, head_start: HeadStart) -> None:
        """Begin a guess at the next pass. The present one must have been delivered."""

        def post() -> None:
            requests = head_start.plan()
            self._scheduler.post(head_start.run, requests, len(requests))

        self._head_start, self._run = head_start, head_start.run
        self._call(post)

    def take_over(self, run: Run, requests: list[Request]) -> tuple[Run, list[Request]]:
        """For a pass's first requests: the run to use, and those that are not yet under way."""
        guess, self._head_start = self._head_start, None
        if guess is None:
            return run, requests
        same = (guess.run.seed, guess.run.epoch, None) == (run.seed, run.epoch, run.residency)
        if same and (covered := guess.covers(requests)):
            return guess.run, requests[covered:]
        self.abandon(guess.run, AsyncSliceError("Another pass began."))
        return run, requests

    def abandon(self, run: Run, reason: BaseException) -> None:
        """End a pass. Whoever waits for it gets `reason`."""
        if not self.inherited:
            run.mailbox.close(Failure(reason))
            self._call(self._scheduler.abandon, run)

    def starting(self) -> bool:
        """Whether a worker is still starting, and so cannot be said to stall."""
        return self._scheduler.crew.starting()

    def activity(self) -> str:
        """What the workers are busy with."""
        crew = self._scheduler.crew
        doings = {link.number: crew.activity(link) for link in list(crew.links.values())}
        return "; ".join(
            f"worker {number} was {doing}" for number, doing in doings.items() if doing
        )

    def stop(self, reason: BaseException | None = None) -> None:
        """Begin to shut down. Whoever waits for a batch gets `reason`."""
        if self.inherited:
            return
        reason = reason or AsyncSliceError("The loader was closed in mid-epoch.")
        self._error = self._error or Failure(reason)
        if self._run:
            self._run.mailbox.close(self._error)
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
            self._scheduler.crew.join()
            self._scheduler.pool.close()
            self._at_exit.cancel()

    async def _until_stopped(self) -> None:
        await self._stopping.wait()
        self._scheduler.crew.stop()

    def _on_loop_error(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        """Whatever goes wrong on the loop must reach the caller, who would otherwise wait."""
        error = context.get("exception")
        if not isinstance(error, AsyncSliceError):
            cause = error
            error = WorkerError(
                f"The loader's scheduler failed: {cause or context['message']!r}. If the system "
                "is short of processes, memory or open files, lower num_workers or raise the limit."
            )
            error.__cause__ = cause
        self.stop(error)
