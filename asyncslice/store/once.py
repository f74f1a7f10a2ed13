"""Waiting for work that another thread does."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Generic, TypeVar

from asyncslice import forks

T = TypeVar("T")


class Once(Generic[T]):
    """A value that one thread makes, while others that ask wait for its result or its error.

    Behind a plain lock they would each repeat a request that has just timed out, one by one.
    An error is not remembered: whoever asks later tries again.
    """

    def __init__(self) -> None:
        # By process, since a forked child must not wait for a thread that stayed in its parent.
        self._attempts: dict[int, Future[T]] = {}

    def get(self, make: Callable[[], T]) -> T:
        process = forks.generation
        attempt = self._attempts.get(process)
        if attempt is None:
            mine: Future[T] = Future()
            attempt = self._attempts.setdefault(process, mine)
            if attempt is mine:
                try:
                    mine.set_result(make())
                except BaseException as error:
                    del self._attempts[process]
                    mine.set_exception(error)
        return attempt.result()


def in_background(work: Callable[[], T]) -> Future[T]:
    """Start work on a daemon thread. obstore notices neither Ctrl-C nor a cancelled task."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="asyncslice-open", daemon=True).start()
    return future
