"""Which worker holds which patient, from when to when, where whole volumes are loaded."""

import itertools
from collections import deque
from dataclasses import dataclass, field

from asyncslice.engine.failure import Failure
from asyncslice.order.stays import StayPlanner

_ids = itertools.count()


@dataclass(eq=False)
class Stay:
    """One load of one patient, and the uses that it serves.

    Attributes:
        sample: The first sample that needs it.
        batch: That sample's batch.
        rows: How many planned rows are not done yet.
    """

    sample: int
    batch: int
    rows: int = 0
    worker: int | None = None
    loaded: bool = False
    failure: Failure | None = None
    id: int = field(default_factory=_ids.__next__)


class Residency:
    """Admits stays in the order of need: `capacity` in use, and one ahead for each worker.

    The planner never lets more than `capacity` overlap, so the next stay always finds room once
    earlier batches are done.
    """

    def __init__(self, capacity: int, workers: int) -> None:
        self._capacity = capacity
        self._workers = workers
        self._planner = StayPlanner(capacity)
        self._latest: dict[int, Stay] = {}
        self._waiting: deque[Stay] = deque()
        self._resident: dict[int, Stay] = {}
        self._planned = 0
        self.loading: dict[int, Stay] = {}

    @property
    def thrashing(self) -> bool:
        """Whether the order so far loads volumes more than twice each, on average."""
        return self._planned > 2 * len(self._latest)

    def plan(self, batch: int, patient: int, sample: int, rows: int) -> Stay:
        """The stay that will serve a patient's rows in a batch. Call it in the order of use."""
        if not (self._planner.use(patient) and self._latest[patient].rows):
            self._latest[patient] = Stay(sample, batch)
            self._waiting.append(self._latest[patient])
            self._planned += 1
        stay = self._latest[patient]
        stay.rows += rows
        return stay

    def admit(self, started: int, workers: list[int]) -> Stay | None:
        """The next stay for one of `workers`, if there is room. Batches below `started` are due."""
        while self._waiting and (self._waiting[0].failure or not self._waiting[0].rows):
            self._waiting.popleft()
        # Only a worker that is not loading gets one, which balances by the time that loads take.
        work = {worker: 0 for worker in workers if worker not in self.loading}
        if not (self._waiting and work) or len(self._resident) >= self._capacity + self._workers:
            return None
        ahead = sum(stay.batch >= started for stay in self._resident.values())
        if self._waiting[0].batch >= started and ahead >= self._workers:
            return None
        for other in self._resident.values():
            if other.worker in work:
                work[other.worker] += other.rows
        stay = self._waiting.popleft()
        stay.worker = min(work, key=work.__getitem__)
        self._resident[stay.id] = stay
        self.loading[stay.worker] = stay
        return stay

    def use(self, stay: Stay, rows: int) -> bool:
        """Note that rows are done. True if they were the last, and the worker may drop it."""
        stay.rows -= rows
        return not stay.rows and stay.id in self._resident

    def dropped(self, stay: int) -> None:
        """A worker has freed a stay's memory, which makes room for the next."""
        self._resident.pop(stay, None)

    def lose(self, worker: int) -> None:
        """A worker has died, so what it held has to be loaded again, first of all."""
        self.loading.pop(worker, None)
        lost = [stay for stay in self._resident.values() if stay.worker == worker]
        for stay in lost:
            del self._resident[stay.id]
            stay.worker, stay.loaded = None, False
        self._waiting = deque(sorted([*lost, *self._waiting], key=lambda stay: stay.id))
