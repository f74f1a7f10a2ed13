"""The scheduler's records of a pass, its batches and their pieces."""

from collections import Counter, deque
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from asyncslice.engine.failure import Failure
from asyncslice.engine.mailbox import Mailbox
from asyncslice.engine.segments import OwnedSegment
from asyncslice.engine.volume_cache import VolumeCache, VolumeLease


class Request(NamedTuple):
    """Rows to make: each one's sample and place in the epoch, and what seeds them.

    The engine treats them as one batch, and only on delivery cuts it at `ends`.
    """

    samples: list[int]
    positions: list[int]
    ends: list[int]
    seed: int
    epoch: int


@dataclass(eq=False)
class Schedule:
    """Batches numbered from 0. It has a volume cache if each patient is served by one worker.

    The caller's thread appends to `requests` and raises `allowed`; the rest is the scheduler's.

    Attributes:
        allowed: Batches numbered below this may be in flight.
        upcoming: The batches that the scheduler has seen, but not yet put in flight.
        started: How many have been put in flight.
        crashes: For each suspect, how many workers died on it.
        one_at_a_time: A worker does not load and serve at once, so that a death has one suspect.
    """

    mailbox: Mailbox
    volumes: VolumeCache | None
    requests: deque[Request] = field(default_factory=deque)
    allowed: int = 0
    upcoming: "deque[Batch]" = field(default_factory=deque)
    started: int = 0
    crashes: Counter[Any] = field(default_factory=Counter)
    one_at_a_time: bool = False


@dataclass(eq=False)
class Batch:
    """A batch on its way.

    Attributes:
        leases: With a volume cache, the rows that each lease serves.
        results: The rows and the result of each answered task.
        missing: How many rows are not answered yet.
    """

    schedule: Schedule
    number: int
    request: Request
    missing: int
    leases: list[tuple[VolumeLease, list[int]]] = field(default_factory=list)
    segment: OwnedSegment | None = None
    results: list[tuple[list[int], Any]] = field(default_factory=list)


@dataclass(eq=False)
class Piece:
    """Rows of a batch, for a chosen `worker` or for the one that holds `lease`.

    With `uncollated`, the rows have been read already and are to be collated.
    """

    batch: Batch
    rows: list[int]
    worker: int | None = None
    lease: VolumeLease | None = None
    uncollated: list[tuple[list[int], bytes]] | None = None
    failure: Failure | None = None

    @property
    def samples(self) -> list[int]:
        return [self.batch.request.samples[row] for row in self.rows]

    def ready_worker(self) -> int | None:
        """Return the worker that can take it now; nobody while its volume is not loaded."""
        if self.lease is None:
            return self.worker
        schedule = self.batch.schedule
        held_back = (
            schedule.one_at_a_time
            and schedule.volumes
            and self.lease.worker in schedule.volumes.loading
        )
        return self.lease.worker if self.lease.loaded and not held_back else None
