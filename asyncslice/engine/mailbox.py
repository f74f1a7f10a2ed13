"""Where finished batches wait for the caller."""

import math
import threading
from collections.abc import Callable
from typing import Any

from asyncslice.engine.failure import Failure


class Mailbox:
    """The scheduler puts, the caller takes. Waiting takes nothing, so it is safe to cancel.

    Attributes:
        end: Batches from this number on belong to the next epoch, and are not due yet.
    """

    def __init__(self, in_order: bool) -> None:
        self._in_order = in_order
        self._lock = threading.RLock()  # A finalizer may close it on a thread that is inside.
        self._outcomes: dict[int, Any] = {}
        self._next = 0
        self._wakers: list[Callable[[], Any]] = []
        self.end = math.inf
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
        """Return the number and outcome that are due, if they have arrived."""
        with self._lock:
            number = self._next if self._in_order else min(self._outcomes, default=-1)
            due = number in self._outcomes and number < self.end
            return (number, self._outcomes[number]) if due else None

    def remove(self, number: int) -> None:
        with self._lock:
            self._outcomes.pop(number, None)
            self._next += 1

    def subscribe(self, wake: Callable[[], Any]) -> None:
        """Have `wake` called once, on any thread, as soon as there is something to see."""
        with self._lock:
            self._wakers.append(wake)
            self._wake()

    def _wake(self) -> None:
        if self._wakers and (self.error or self.peek()):
            while self._wakers:
                self._wakers.pop()()
