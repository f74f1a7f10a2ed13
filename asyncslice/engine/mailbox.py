"""Where finished batches wait. `for` and `async for` are two ways to wait on it."""

import asyncio
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from asyncslice.engine.failure import Failure


class Mailbox:
    """The scheduler puts, the caller takes. Waiting takes nothing, so it is safe to cancel."""

    def __init__(self, in_order: bool) -> None:
        self._in_order = in_order
        self._lock = threading.RLock()  # A finalizer may close it on a thread that is inside.
        self._outcomes: dict[int, Any] = {}
        self._next = 0
        self._wakers: list[Callable[[], Any]] = []
        self.error: Failure | None = None

    def put(self, number: int, outcome: Any) -> None:
        """Leave a batch, or its `Failure`."""
        with self._lock:
            if self.error is None:
                self._outcomes[number] = outcome
                self._wake()

    def close(self, error: Failure) -> None:
        """Drop what waits, and have the caller raise `error` from now on."""
        with self._lock:
            self.error = self.error or error
            self._outcomes.clear()
            self._wake()

    def peek(self) -> tuple[int, Any] | None:
        """The number and outcome that are due, if they have arrived."""
        with self._lock:
            number = self._next if self._in_order else next(iter(self._outcomes), -1)
            return (number, self._outcomes[number]) if number in self._outcomes else None

    def remove(self, number: int) -> None:
        with self._lock:
            self._outcomes.pop(number, None)
            self._next += 1

    def wait(self, timeout: float | None) -> None:
        """Return when something is due, or after `timeout` seconds."""
        arrived = threading.Lock()
        arrived.acquire()
        if self._subscribe(arrived.release):
            arrived.acquire(timeout=-1 if timeout is None else timeout)

    async def await_(self, timeout: float | None) -> None:
        """As `wait`, on whichever loop is running."""
        loop, arrived = asyncio.get_running_loop(), asyncio.Event()

        def wake() -> None:
            with suppress(RuntimeError):  # The waiter was cancelled, and its loop is closed.
                loop.call_soon_threadsafe(arrived.set)

        if self._subscribe(wake):
            with suppress(TimeoutError):
                async with asyncio.timeout(timeout):
                    await arrived.wait()

    def _subscribe(self, waker: Callable[[], Any]) -> bool:
        with self._lock:
            if self.error or self.peek():
                return False
            self._wakers.append(waker)
            return True

    def _wake(self) -> None:
        while self._wakers and (self.error or self.peek()):
            self._wakers.pop()()
