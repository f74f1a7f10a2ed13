"""The scheduler's records of a pass, its batches and their pieces."""

from collections import Counter, deque
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from asyncslice.engine.failure import Failure
from asyncslice.engine.mailbox import Mailbox
from asyncslice.engine.segments import OwnedSegment
from asyncslice.engine.volume_cache import VolumeCache, VolumeLease


class Request(NamedTuple):
    """A batch to make: its number in the pass, and each row's sample and place in the epoch."""

    number: int
    samples: list[int]
    positions: list[int]


@dataclass(eq=False)
class Schedule:
    """One pass. It has a volume cache if each patient must be served by one worker.

    Attributes:
        upcoming: The batches that are known but not yet in flight.
        started: How many have been put in flight.
        crashes: For each suspect, how many workers died on it.
        one_at_a_time: A worker does not load and serve at once, so that a death has one suspect.
    """

    seed: int
    epoch: int
    mailbox: Mailbox
    volumes: VolumeCache | None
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
        """Who can take it now; nobody while its volume is not loaded."""
        if self.lease is None:
            return self.worker
        schedule = self.batch.schedule
        held_back = (
            schedule.one_at_a_time
            and schedule.volumes
            and self.lease.worker in schedule.volumes.loading
        )
        return self.lease.worker if self.lease.loaded and not held_back else None


def rows_by_patient(patients: list[int]) -> dict[int, list[int]]:
    """Each patient's rows, in the order of first appearance."""
    groups: dict[int, list[int]] = {}
    for row, patient in enumerate(patients):
        groups.setdefault(patient, []).append(row)
    return groups


def share_out(groups: dict[int, list[int]], loads: list[int], parts: int) -> dict[int, list[int]]:
    """Rows by worker, among the `parts` workers with the fewest rows to do.

    A patient goes to its owner, who has its files open, unless that leaves another worker idle.
    Its rows stay together, so that neighbours which they share are decoded once.
    """
    hands = {
        worker: loads[worker] for worker in sorted(range(len(loads)), key=loads.__getitem__)[:parts]
    }
    level = (sum(hands.values()) + sum(map(len, groups.values()))) / len(hands)
    shares: dict[int, list[int]] = {}
    for patient, rows in groups.items():
        worker = patient % len(loads)
        if worker not in hands or hands[worker] + len(rows) / 2 > level:
            worker = min(hands, key=hands.__getitem__)
        hands[worker] += len(rows)
        shares.setdefault(worker, []).extend(rows)
    return {worker: sorted(rows) for worker, rows in shares.items()}
