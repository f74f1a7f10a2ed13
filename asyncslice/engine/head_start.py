"""The next epoch's first batches, begun while the caller still works on this one's last."""

import threading
from collections.abc import Callable

from asyncslice.engine.work import Request, Schedule

_PLANNING_SECONDS = 5


class HeadStart:
    """A guess at the next pass. That pass takes it over only if it asks for the very same."""

    def __init__(self, schedule: Schedule, plan: Callable[[], list[Request]]) -> None:
        self.schedule = schedule
        self._plan = plan
        self._requests: list[Request] = []
        self._planned = threading.Event()

    def plan(self) -> list[Request]:
        """For the scheduler's thread, since a large epoch takes a while to shuffle."""
        try:
            self._requests = self._plan()
            return self._requests
        finally:
            self._planned.set()

    def covers(self, requests: list[Request]) -> int:
        """How many of a pass's first `requests` are under way already."""
        if self.schedule.mailbox.error or not self._planned.wait(_PLANNING_SECONDS):
            return 0
        count = len(self._requests)
        return count if requests[:count] == self._requests else 0
