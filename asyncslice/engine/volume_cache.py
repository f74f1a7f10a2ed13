"""Which worker holds which patient, from when to when, where whole volumes are loaded."""

import itertools
from collections import deque
from dataclasses import dataclass, field

from asyncslice.engine.failure import Failure
from asyncslice.order.leases import LeaseTracker

_ids = itertools.count()


@dataclass(eq=False)
class VolumeLease:
    """One load of one patient, and the uses that it serves.

    Attributes:
        sample: The first sample that needs it.
        batch: That sample's batch.
        rows: How many of its rows are not done yet.
    """

    sample: int
    batch: int
    rows: int = 0
    worker: int | None = None
    loaded: bool = False
    failure: Failure | None = None
    id: int = field(default_factory=_ids.__next__)


class VolumeCache:
    """The leases of a pass, admitted as needed: `capacity` in use, and one a worker ahead.

    The tracker never lets more than `capacity` overlap, so the next lease always finds room once
    earlier batches are done.
    """

    def __init__(self, capacity: int, workers: int) -> None:
        self._capacity = capacity
        self._workers = workers
        self._tracker = LeaseTracker(capacity)
        self._latest: dict[int, VolumeLease] = {}
        self._waiting: deque[VolumeLease] = deque()
        self._resident: dict[int, VolumeLease] = {}
        self._leased = 0
        self.loading: dict[int, VolumeLease] = {}

    @property
    def thrashing(self) -> bool:
        """Whether the order so far loads volumes more than twice each, on average."""
        return self._leased > 2 * len(self._latest)

    def lease(self, batch: int, patient: int, sample: int, rows: int) -> VolumeLease:
        """Return the lease for a patient's rows in a batch. Call it in the order of use."""
        if not (self._tracker.use(patient) and self._latest[patient].rows):
            self._latest[patient] = VolumeLease(sample, batch)
            self._waiting.append(self._latest[patient])
            self._leased += 1
        lease = self._latest[patient]
        lease.rows += rows
        return lease

    def admit(self, started: int, workers: list[int]) -> VolumeLease | None:
        """Give one of `workers` the next lease, if it has room. Batches below `started` are due."""
        while self._waiting and (self._waiting[0].failure or not self._waiting[0].rows):
            self._waiting.popleft()
        # Only a worker that is not loading gets one, which balances by the time that loads take.
        work = {worker: 0 for worker in workers if worker not in self.loading}
        if not (self._waiting and work) or len(self._resident) >= self._capacity + self._workers:
            return None
        ahead = len([lease for lease in self._resident.values() if lease.batch >= started])
        if self._waiting[0].batch >= started and ahead >= self._workers:
            return None
        for other in self._resident.values():
            if other.worker in work:
                work[other.worker] += other.rows
        lease = self._waiting.popleft()
        lease.worker = min(work, key=work.__getitem__)
        self._resident[lease.id] = lease
        self.loading[lease.worker] = lease
        return lease

    def loaded(self, worker: int, lease_id: int, failure: Failure | None) -> None:
        """Note a worker's answer to a load, unless that belongs to an earlier pass."""
        if worker in self.loading and self.loading[worker].id == lease_id:
            lease = self.loading.pop(worker)
            lease.loaded, lease.failure = True, failure

    def use(self, lease: VolumeLease, rows: int) -> bool:
        """Note that rows are done. True if they were the last, and the worker may drop it."""
        lease.rows -= rows
        return not lease.rows and lease.id in self._resident

    def dropped(self, lease: int) -> None:
        """Note that a worker has freed a lease's memory, which makes room for the next."""
        self._resident.pop(lease, None)

    def lose(self, worker: int) -> VolumeLease | None:
        """Have all that a dead worker held loaded again, first. Return what it was loading."""
        lost = [lease for lease in self._resident.values() if lease.worker == worker]
        for lease in lost:
            del self._resident[lease.id]
            lease.worker, lease.loaded = None, False
        self._waiting = deque(sorted([*lost, *self._waiting], key=lambda lease: lease.id))
        return self.loading.pop(worker, None)
