"""One task, from reading to its answer."""

import pickle
from concurrent.futures import CancelledError, Future
from functools import partial
from typing import Any

from asyncslice.dataset.patient import Patient, Read, Sample, list_reads
from asyncslice.engine import collate
from asyncslice.engine.failure import Failure
from asyncslice.engine.messages import IDLE, MAIN_THREAD, Done, Task, describe
from asyncslice.engine.packing import Packed, pack
from asyncslice.engine.pickling import dump_result, dump_values
from asyncslice.engine.tree import Path
from asyncslice.engine.worker.context import WorkerContext
from asyncslice.engine.worker.readers import SampleError, stop
from asyncslice.grid import Array


class ActiveTask:
    """Begins on arrival, so that reads overlap earlier tasks, and is finished in its turn."""

    def __init__(self, task: Task, context: WorkerContext) -> None:
        self.task = task
        self._context = context
        self._dataset = context.config.dataset
        self._patients: list[Patient] = []
        self._slices: list[int] = self._dataset.index.slices[task.samples].tolist()
        self._reads: list[Read] = []
        self._reading: list[Future[int]] = []
        self._ready: dict[int, Sample] = {}
        self._result: collate.Stacked | Packed | bytes | Failure | None = None
        self._bytes_read = 0
        self._volumes_loaded = 0
        try:
            if task.uncollated is None:
                self._begin()
        except BaseException as error:
            self._fail(error)

    def finish(self) -> Done:
        """Do what is left."""
        try:
            if not isinstance(self._result, Failure):
                self._bytes_read += self._context.readers.run(self._reads)
                self._bytes_read += sum(future.result() for future in self._reading)
            if self._result is None:
                with self._context.user_code.guard():
                    self._result = (
                        self._collate() if self._context.config.collate_fn else self._stack()
                    )
        except BaseException as error:
            self._fail(error)
        self._context.status[MAIN_THREAD] = IDLE
        return Done(self.task.id, self._result, self._bytes_read, self._volumes_loaded)

    def cancel(self) -> Done:
        """Give up, leaving the buffer free for another batch."""
        stop(self._reading)
        return Done(self.task.id, None)

    def _begin(self) -> None:
        task, context, dataset = self.task, self._context, self._dataset
        if task.leases is None:
            numbers = dataset.index.patients[task.samples].tolist()
            self._patients = list(map(context.patients.get, numbers))
        else:
            self._patients = [context.leases[lease].patient for lease in task.leases]
        if context.readers.cache_is_cold():
            for patient, index in zip(self._patients, self._slices, strict=True):
                patient.advise(index)
        arrays: list[Any]
        if not (dataset.transforms or context.config.collate_fn):
            arrays = self._rows_of_batch()
        elif context.readers.in_background or dataset.recipe.context:
            arrays = list(map(Patient.blank_sample, self._patients, self._slices))
            self._ready = dict(enumerate(arrays))
        else:
            return  # Each sample is read just before its transform, and so is still in cache.
        reads = list_reads(zip(task.samples, self._patients, self._slices, arrays, strict=True))
        if context.readers.in_background:
            self._reading = context.readers.start(reads)
        else:
            self._reads = reads

    def _rows_of_batch(self) -> list[dict[str, Array]]:
        """With no user's code in between, slices are decoded straight into the batch."""
        patients = self._patients
        first = patients[0]
        values: dict[str, list[Any]] = {"patient": [one.id for one in patients]}
        values["slice"] = self._slices
        for name in self._dataset.recipe.attributes:
            values[name] = [one.attributes[name] for one in patients]
        layout, form = collate.blank_form(first.signature, tuple(values))
        for place, patient in enumerate(patients):
            if patient.signature != first.signature:
                self._check(layout, collate.blank_form(patient.signature, tuple(values))[0], place)
        size, columns = self._context.columns(self.task, layout)
        self._result = collate.stacked(size, form, {(key,): one for key, one in values.items()})
        named = [(name, columns[name,]) for name in first.fields]
        return [{name: column[row] for name, column in named} for row in self.task.rows]

    def _stack(self) -> collate.Stacked:
        values: dict[Path, list[Any]] = {}
        for place in range(len(self.task.rows)):
            its_layout, its_skeleton, leaves = collate.take_apart(self._sample(place))
            if place == 0:
                layout, skeleton = its_layout, its_skeleton
                size, columns = self._context.columns(self.task, layout)
            self._check(layout, its_layout, place)
            for path, leaf in leaves.items():
                if path in columns:
                    columns[path][self.task.rows[place]] = leaf
                else:
                    values.setdefault(path, []).append(leaf)
        self._context.status[MAIN_THREAD] = IDLE
        return collate.stacked(size, dump_values((layout, skeleton)), values)

    def _collate(self) -> Packed | bytes:
        task, context = self.task, self._context
        if len(task.rows) < task.size:
            return dump_values(self._all_samples())
        batch = context.user_code.collate(task, self._all_samples)
        return pack(batch, dump_result, context.segment(task))

    def _all_samples(self) -> list[Any]:
        if self.task.uncollated is None:
            samples = [self._sample(place) for place in range(len(self.task.rows))]
            self._context.status[MAIN_THREAD] = IDLE
            return samples
        by_row: dict[int, Any] = {}
        for its_rows, pickled in self.task.uncollated:
            by_row.update(zip(its_rows, pickle.loads(pickled), strict=True))
        return [by_row[row] for row in self.task.rows]

    def _sample(self, place: int) -> Any:
        if self._context.is_cancelled():
            raise CancelledError
        if not self._dataset.transforms:
            return self._read(place)
        read, volume = partial(self._read, place), partial(self._volume, place)
        return self._context.user_code.transform(
            self.task, self.task.positions[place], read, volume
        )

    def _read(self, place: int) -> Sample:
        number, sample = self.task.samples[place], self._ready.pop(place, None)
        if sample is None:
            patient, index = self._patients[place], self._slices[place]
            sample = patient.blank_sample(index)
            reads = list_reads([(number, patient, index, sample)])
            self._bytes_read += self._context.readers.run(reads)
        self._context.status[MAIN_THREAD] = number
        return sample

    def _volume(self, place: int, name: str) -> Array:
        assert self.task.leases, "Without leases, UserCode does not call this."
        volumes = self._context.leases[self.task.leases[place]]
        first, before = not volumes.arrays, volumes.bytes_read
        array = volumes.get(name)
        self._bytes_read += volumes.bytes_read - before
        self._volumes_loaded += first and not self._dataset.source.loads_volumes
        return array

    def _check(self, layout: collate.Layout, other: collate.Layout, place: int) -> None:
        if other != layout:
            first, odd = (describe(self._dataset, self.task.samples[at]) for at in (0, place))
            raise collate.mismatch(layout, first, other, odd)

    def _fail(self, error: BaseException) -> None:
        stop(self._reading)
        sample = self._context.status[MAIN_THREAD]
        if isinstance(error, SampleError) and error.__cause__:
            sample, error = error.sample, error.__cause__
        if sample == IDLE:
            doing = f"making the batch with {describe(self._dataset, self.task.samples[0])}"
        else:
            doing = f"working on {describe(self._dataset, sample)}"
        self._result = Failure(error, doing)
