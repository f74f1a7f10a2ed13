"""The scheduler: gives patients to workers, and turns their answers into batches.

All of it runs on one asyncio loop, woken by the caller's requests and the workers' answers.
"""

import itertools
from collections import Counter, deque
from typing import Any

from asyncslice.engine.buffers import BufferPool
from asyncslice.engine.collate import Stacked
from asyncslice.engine.crash_retry import count_crash
from asyncslice.engine.delivery import Delivery
from asyncslice.engine.failure import Failure
from asyncslice.engine.messages import (
    Answer,
    Cancel,
    Done,
    Drop,
    Load,
    Loaded,
    Setup,
    Task,
)
from asyncslice.engine.work import Batch, Piece, Request, Schedule, rows_by_patient, share_out
from asyncslice.engine.workers import WorkerPool
from asyncslice.errors import AsyncSliceError

# Each part of a batch wakes the training process once more, so a part must be this large. A pass's
# first batch is split more finely, since the caller is waiting for it.
_VOXELS_PER_PART = 4_000_000
_VOXELS_PER_FIRST_PART = 1_000_000

_RELOADS = (
    "This order returns to more patients than patients_in_memory, so whole volumes are loaded "
    'again and again. The batches are right, but slow. Use shuffle="window", raise '
    "patients_in_memory, or read single slices from a store made by asyncslice-convert."
)


class Scheduler:
    """Other threads may read `counts` and take from `notices`; all else is the loop's."""

    def __init__(
        self, setup: Setup, context: Any, delivery: Delivery, counts: Counter[str]
    ) -> None:
        self.workers = WorkerPool(setup, context, self._on_answer, self._on_death)
        self.pool = BufferPool(delivery.in_flight)
        self.notices: deque[str] = deque()
        self.counts = counts
        self._setup = setup
        self._dataset = setup.dataset
        self._delivery = delivery
        self._schedule: Schedule | None = None
        self._unsent: list[Piece] = []
        self._sent: dict[int, tuple[int, list[Piece]]] = {}
        self._rows_to_do = [0] * self.workers.size
        self._warned_of_reloads = False
        self._task_ids = itertools.count()
        self._slice_voxels = self._dataset.source.slice_voxels()

    def post(self, schedule: Schedule, requests: list[Request], allowed: int) -> None:
        """Learn of further batches, and put those numbered below `allowed` in flight."""
        if schedule.mailbox.error:
            return
        if schedule is not self._schedule:
            self.abandon(self._schedule)
            self._schedule = schedule
        schedule.upcoming.extend(self._announce(schedule, request) for request in requests)
        while schedule.upcoming and schedule.started < allowed:
            self._start(schedule.upcoming.popleft())
            schedule.started += 1
        self._pump()

    def abandon(self, schedule: Schedule | None) -> None:
        """Forget a pass. Its buffers return as the workers answer."""
        if schedule is None or schedule is not self._schedule:
            return
        self._schedule = None
        pieces = [*self._unsent, *(pieces[0] for _, pieces in self._sent.values())]
        if schedule.upcoming or any(piece.batch.schedule is schedule for piece in pieces):
            # Its batches will never come, so nobody must be left waiting for them.
            schedule.mailbox.close(
                Failure(AsyncSliceError("This pass has been replaced by another."))
            )
        schedule.upcoming.clear()
        unsent, self._unsent = self._unsent, []
        for piece in unsent:
            self._settle([piece], None)
        if self._sent or schedule.volumes:
            for handle in self.workers.handles.values():
                handle.send(Cancel())

    def _announce(self, schedule: Schedule, request: Request) -> Batch:
        batch = Batch(schedule, request, len(request.samples))
        if schedule.volumes:
            for patient, its_rows in self._patients(request).items():
                sample = request.samples[its_rows[0]]
                lease = schedule.volumes.lease(request.number, patient, sample, len(its_rows))
                batch.leases.append((lease, its_rows))
            if schedule.volumes.thrashing and not self._warned_of_reloads:
                self._warned_of_reloads = True
                self.notices.append(_RELOADS)
        return batch

    def _patients(self, request: Request) -> dict[int, list[int]]:
        return rows_by_patient(self._dataset.index.patients[request.samples].tolist())

    def _start(self, batch: Batch) -> None:
        batch.segment = self.pool.take()
        if batch.schedule.volumes:
            self._unsent += [
                Piece(batch, its_rows, lease=lease) for lease, its_rows in batch.leases
            ]
            return
        least = _VOXELS_PER_PART if batch.request.number else _VOXELS_PER_FIRST_PART
        parts = batch.missing * self._slice_voxels // least
        if parts > 1 and not self._setup.collate_fn:
            shares = share_out(self._patients(batch.request), self._rows_to_do, parts)
        else:
            shares = {self._least_busy(): list(range(batch.missing))}
        for worker, its_rows in shares.items():
            self._send(worker, [Piece(batch, its_rows, worker)])

    def _least_busy(self) -> int:
        return self._rows_to_do.index(min(self._rows_to_do))

    def _pump(self) -> None:
        """Send all that can be sent."""
        schedule = self._schedule
        if schedule is None or not (self._unsent or schedule.volumes):
            return
        waiting, self._unsent = self._unsent, []
        ready: dict[tuple[Batch, int], list[Piece]] = {}
        for piece in waiting:
            if failure := piece.failure or (piece.lease and piece.lease.failure):
                self._settle([piece], failure)
            elif (worker := piece.ready_worker()) is None:
                self._unsent.append(piece)
            else:
                ready.setdefault((piece.batch, worker), []).append(piece)
        for (_, worker), pieces in ready.items():
            self._send(worker, pieces)
        free = [
            n for n, rows in enumerate(self._rows_to_do) if not (rows and schedule.one_at_a_time)
        ]
        while schedule.volumes and (lease := schedule.volumes.admit(schedule.started, free)):
            assert lease.worker is not None
            self.workers.send(lease.worker, Load(lease.id, lease.sample))

    def _send(self, worker: int, pieces: list[Piece]) -> None:
        batch = pieces[0].batch
        schedule, (number, samples, positions) = batch.schedule, batch.request
        assert batch.segment is not None
        its_rows = _rows_of(pieces)
        leases = None
        if pieces[0].lease:
            by_row = {row: piece.lease.id for piece in pieces if piece.lease for row in piece.rows}
            leases = [by_row[row] for row in its_rows]
        size = len(samples)
        if len(its_rows) < size:
            samples = [samples[row] for row in its_rows]
            positions = [positions[row] for row in its_rows]
        task = Task(
            id=next(self._task_ids),
            batch=number,
            segment=batch.segment.name,
            size=size,
            rows=its_rows,
            samples=samples,
            positions=positions,
            seed=schedule.seed,
            epoch=schedule.epoch,
            leases=leases,
            uncollated=pieces[0].uncollated,
        )
        self._sent[task.id] = worker, pieces
        self._rows_to_do[worker] += len(its_rows)
        self.workers.send(worker, task)

    def _on_answer(self, worker: int, answer: Answer) -> None:
        if isinstance(answer, Done):
            pieces = self._sent.pop(answer.task)[1]
            self._rows_to_do[worker] -= sum(len(piece.rows) for piece in pieces)
            self.counts["bytes_read"] += answer.bytes_read
            self.counts["volumes_loaded"] += answer.volumes_loaded
            self._settle(pieces, answer.result)
        elif isinstance(answer, Loaded):
            self._on_loaded(worker, answer)
        elif isinstance(answer, Drop):
            if self._schedule and self._schedule.volumes:
                self._schedule.volumes.dropped(answer.lease)
        elif worker in self.workers.handles:
            self.workers.handles[worker].ready = True
            self.workers.failed |= answer.failed
        self._pump()

    def _on_loaded(self, worker: int, answer: Loaded) -> None:
        if self._dataset.source.loads_volumes and not answer.failure:
            self.counts["volumes_loaded"] += 1
            self.counts["bytes_read"] += answer.bytes_read
        loading = (
            self._schedule.volumes.loading if self._schedule and self._schedule.volumes else {}
        )
        if worker in loading and loading[worker].id == answer.lease:
            lease = loading.pop(worker)
            lease.loaded, lease.failure = True, answer.failure

    def _on_death(self, worker: int, cause: str) -> None:
        handle, schedule = self.workers.handles.pop(worker), self._schedule
        self.counts["worker_deaths"] += 1
        self._rows_to_do[worker] = 0
        tasks = [task for task, (its_worker, _) in self._sent.items() if its_worker == worker]
        lost = []
        for piece in [piece for task in tasks for piece in self._sent.pop(task)[1]]:
            if piece.batch.schedule is schedule:
                lost.append(piece)
            else:
                self._settle([piece], None)
        activity = self.workers.activity(handle)
        death = f"Worker {worker} died of {cause}" + (f" while {activity}" if activity else "")
        loading = schedule.volumes.loading.get(worker) if schedule and schedule.volumes else None
        if not (schedule and count_crash(schedule, handle.status.tolist(), loading, lost, death)):
            self.notices.append(f"{death}. It is replaced and its work redone; no batch changes.")
        if schedule and schedule.volumes:
            schedule.volumes.lose(worker)
        self._unsent[:0] = lost
        self._pump()

    def _settle(self, pieces: list[Piece], result: Any) -> None:
        """Note that no worker will touch these pieces again."""
        batch, its_rows = pieces[0].batch, _rows_of(pieces)
        assert batch.segment is not None
        current = batch.schedule is self._schedule
        if current and (volumes := batch.schedule.volumes):
            for piece in pieces:
                if piece.lease and volumes.use(piece.lease, len(piece.rows)):
                    assert piece.lease.worker is not None
                    self.workers.send(piece.lease.worker, Drop(piece.lease.id))
        if isinstance(result, Stacked):
            batch.segment.view(result.size)  # On Windows, the rows would die with their worker.
        batch.results.append((its_rows, result))
        batch.missing -= len(its_rows)
        if batch.missing:
            return
        batch.results.sort(key=lambda entry: entry[0])
        if not current:
            self.pool.put_back(batch.segment)
        elif all(isinstance(one, bytes) for _, one in batch.results):
            # No worker had all the samples, so one collates them now.
            uncollated, batch.results = batch.results, []
            batch.missing = len(batch.request.samples)
            everything = list(range(batch.missing))
            self._unsent.append(Piece(batch, everything, self._least_busy(), uncollated=uncollated))
        else:
            self._delivery.deliver(batch, self.pool, self._setup)


def _rows_of(pieces: list[Piece]) -> list[int]:
    if len(pieces) == 1:
        return pieces[0].rows
    return sorted(row for piece in pieces for row in piece.rows)
