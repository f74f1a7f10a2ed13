"""The scheduler: gives patients to workers, and turns their answers into batches.

All of it runs on one asyncio loop, woken by the caller's requests and the workers' answers.
"""

import itertools
from collections import Counter, deque
from typing import Any

import numpy as np

from asyncslice.engine.buffers import BufferPool
from asyncslice.engine.collate import Stacked
from asyncslice.engine.config import LoaderConfig, sample_voxels
from asyncslice.engine.crash_retry import count_crash
from asyncslice.engine.delivery import Pin, deliver
from asyncslice.engine.messages import (
    Answer,
    Cancel,
    Done,
    Drop,
    Load,
    Loaded,
    Task,
    WantVolume,
)
from asyncslice.engine.shared_volumes import SharedVolumes
from asyncslice.engine.volume_cache import VolumeCache
from asyncslice.engine.work import Batch, Piece, Schedule
from asyncslice.engine.workers import WorkerPool
from asyncslice.grid import Array

# A part of a batch must be worth its message.
_VOXELS_PER_PART = 250_000
# Up to here a task may hold several batches. Its messages then cost a few percent of its time.
_BYTES_PER_TASK = 48 << 20
_SECONDS_PER_TASK = 0.05

_RELOADS = (
    "This order returns to more patients than patients_in_memory, so whole volumes are loaded "
    'again and again. The batches are right, but slow. Use shuffle="window", raise '
    "patients_in_memory, or read single slices from a store made by asyncslice-convert."
)


class Scheduler:
    """Cuts batches into tasks for the workers, and delivers them when all are answered.

    Attributes:
        notices: Warnings for the caller's thread to take.
        samples_per_task: How many a task may have, going by the last one's cost. Any may read it.
    """

    def __init__(self, config: LoaderConfig, pin: Pin, counts: Counter[str]) -> None:
        self.workers = WorkerPool(config, self._on_answer, self._on_death)
        self.pool = BufferPool(config.ahead)
        self.shared_volumes = SharedVolumes(config, counts)
        self.notices: deque[str] = deque()
        self._counts = counts
        self.samples_per_task = 0.0
        self._config = config
        self._dataset = config.dataset
        self._pin = pin
        self._schedule: Schedule | None = None
        self._unsent: list[Piece] = []
        self._sent: dict[int, tuple[int, list[Piece]]] = {}
        self._tasks_of = [0] * self.workers.size
        self._warned_of_reloads = False
        self._task_ids = itertools.count()

    @property
    def _volumes(self) -> VolumeCache | None:
        return self._schedule.volumes if self._schedule else None

    def needs_waking(self) -> bool:
        """Return, on any thread, whether new requests must be posted before the next answer.

        They can wait while each worker has a task behind the one in hand, unless tasks overlap.
        """
        schedule = self._schedule
        overlap = self._dataset.source.latency_bound or not schedule or schedule.volumes
        return bool(overlap) or min(self._tasks_of) < 2

    def post(self, schedule: Schedule) -> None:
        """Make `schedule` the present one, and send what it allows."""
        if not schedule.mailbox.error:
            if schedule is not self._schedule:
                self.abandon(self._schedule)
                self._schedule = schedule
            self._pump()

    def abandon(self, schedule: Schedule | None) -> None:
        """Forget a schedule. Its buffers return as the workers answer."""
        if schedule is None or schedule is not self._schedule:
            return
        self._schedule = None
        self.shared_volumes.clear()
        schedule.upcoming.clear()
        unsent, self._unsent = self._unsent, []
        for piece in unsent:
            self._settle([piece], None)
        if self._sent or schedule.volumes:
            for handle in self.workers.handles.values():
                handle.send(Cancel())

    def _admit(self, schedule: Schedule) -> None:
        """Take in the caller's requests, and put those that are allowed in flight."""
        while schedule.requests:
            request = schedule.requests.popleft()
            number = schedule.started + len(schedule.upcoming)
            schedule.upcoming.append(Batch(schedule, number, request, len(request.samples)))
            if schedule.volumes:
                self._lease(schedule.upcoming[-1], schedule.volumes)
        while schedule.upcoming and schedule.started < schedule.allowed:
            self._start(schedule.upcoming.popleft())
            schedule.started += 1

    def _lease(self, batch: Batch, volumes: VolumeCache) -> None:
        rows_by_patient: dict[int, list[int]] = {}
        for row, patient in enumerate(self._patients(batch).tolist()):
            rows_by_patient.setdefault(patient, []).append(row)
        for patient, rows in rows_by_patient.items():
            lease = volumes.lease(batch.number, patient, batch.request.samples[rows[0]], len(rows))
            batch.leases.append((lease, rows))
        self._warn_if(volumes.thrashing)

    def _warn_if(self, thrashing: bool) -> None:
        if thrashing and not self._warned_of_reloads:
            self._warned_of_reloads = True
            self.notices.append(_RELOADS)

    def _patients(self, batch: Batch) -> Array:
        return self._dataset.windows.patients[batch.request.samples]

    def _start(self, batch: Batch) -> None:
        batch.segment = self.pool.take()
        if batch.schedule.volumes:
            self._unsent += [Piece(batch, rows, lease=lease) for lease, rows in batch.leases]
            return
        for rows in self._split(batch):
            worker = self._least_busy()
            self._send(worker, [Piece(batch, rows, worker)])

    def _split(self, batch: Batch) -> list[list[int]]:
        """Return the rows of each task.

        With a batch or more for each worker, splitting gains nothing and costs messages. But the
        caller is waiting for the first few, so batch n is shared by one in n + 1 of the workers.
        """
        parts = min(self.workers.size // (batch.number + 1), batch.missing)
        if parts > 1:
            parts = min(parts, batch.missing * sample_voxels(self._dataset) // _VOXELS_PER_PART)
        if parts < 2 or self._config.collate_fn:
            return [list(range(batch.missing))]
        # A patient's rows stay together, so that chunks which they share are decoded once.
        by_patient = np.argsort(self._patients(batch), kind="stable")
        return [sorted(rows.tolist()) for rows in np.array_split(by_patient, parts)]

    def _least_busy(self) -> int:
        return self._tasks_of.index(min(self._tasks_of))

    def _pump(self) -> None:
        """Send all that can be sent."""
        schedule = self._schedule
        if schedule is None:
            return
        self._admit(schedule)
        if not (self._unsent or schedule.volumes):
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
            n for n, tasks in enumerate(self._tasks_of) if not (tasks and schedule.one_at_a_time)
        ]
        while schedule.volumes and (lease := schedule.volumes.admit(schedule.started, free)):
            assert lease.worker is not None
            self.workers.send(lease.worker, Load(lease.id, lease.sample))

    def _send(self, worker: int, pieces: list[Piece]) -> None:
        batch = pieces[0].batch
        samples, positions, _, seed, epoch = batch.request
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
            batch=batch.number,
            segment=batch.segment.name,
            size=size,
            rows=its_rows,
            samples=samples,
            positions=positions,
            seed=seed,
            epoch=epoch,
            leases=leases,
            uncollated=pieces[0].uncollated,
        )
        self._sent[task.id] = worker, pieces
        self._tasks_of[worker] += 1
        self.workers.send(worker, task)

    def _on_answer(self, worker: int, answer: Answer) -> None:
        if isinstance(answer, Done):
            pieces = self._sent.pop(answer.task)[1]
            self._tasks_of[worker] -= 1
            self._counts["bytes_read"] += answer.bytes_read
            if isinstance(answer.result, Stacked):
                share = len(pieces[0].rows) / len(pieces[0].batch.request.samples)
                size, seconds = answer.result.size * share, answer.seconds
                load = max(size / _BYTES_PER_TASK, seconds / _SECONDS_PER_TASK, 1e-9)
                self.samples_per_task = len(pieces[0].rows) / load
            self._settle(pieces, answer.result)
        elif isinstance(answer, Loaded):
            self._counts["volumes_loaded"] += 0 if answer.failure else 1
            self._counts["bytes_read"] += answer.bytes_read
            if self._volumes:
                self._volumes.loaded(worker, answer.lease, answer.failure)
        elif isinstance(answer, WantVolume):
            if handle := self.workers.handles.get(worker):
                self.shared_volumes.lend(worker, answer, handle.send)
                self._warn_if(self.shared_volumes.thrashing)
        elif isinstance(answer, Drop):
            if self._volumes:
                self._volumes.dropped(answer.lease)
        elif worker in self.workers.handles:
            self.workers.handles[worker].ready = True
            self.workers.failed |= answer.failed
        self._pump()

    def _on_death(self, worker: int, cause: str) -> None:
        handle, schedule = self.workers.handles.pop(worker), self._schedule
        self._counts["worker_deaths"] += 1
        self._tasks_of[worker] = 0
        tasks = [task for task, (its_worker, _) in self._sent.items() if its_worker == worker]
        lost = []
        for piece in [piece for task in tasks for piece in self._sent.pop(task)[1]]:
            if piece.batch.schedule is schedule:
                lost.append(piece)
            else:
                self._settle([piece], None)
        activity = self.workers.activity(handle)
        death = f"Worker {worker} died of {cause}" + (f" while {activity}" if activity else "")
        loading = self._volumes.lose(worker) if self._volumes else None
        if not (schedule and count_crash(schedule, handle.status.tolist(), loading, lost, death)):
            self.notices.append(f"{death}. It is replaced and its work redone; no batch changes.")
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
        elif all(isinstance(part, bytes) for _, part in batch.results):
            # No worker had all the samples, so one collates them now.
            uncollated, batch.results = batch.results, []
            batch.missing = len(batch.request.samples)
            everything = list(range(batch.missing))
            self._unsent.append(Piece(batch, everything, self._least_busy(), uncollated=uncollated))
        else:
            deliver(batch, self.pool, self._config, self._pin)


def _rows_of(pieces: list[Piece]) -> list[int]:
    if len(pieces) == 1:
        return pieces[0].rows
    return sorted(row for piece in pieces for row in piece.rows)
