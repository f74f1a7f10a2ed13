"""One task, from reading to its answer."""

import pickle
import time
from concurrent.futures import CancelledError
from functools import partial
from typing import Any

from asyncslice.dataset.draws import sample_keys
from asyncslice.dataset.patient import Patient
from asyncslice.dataset.planner import Sample, other_arrays, plan_batch
from asyncslice.engine import collate
from asyncslice.engine.failure import Failure
from asyncslice.engine.messages import IDLE, MAIN_THREAD, Done, Task, describe
from asyncslice.engine.pickling import Packed, dump_result, dump_values, pack
from asyncslice.engine.tree import Path
from asyncslice.engine.worker.context import WorkerContext
from asyncslice.engine.worker.readers import ReadTask, SampleError
from asyncslice.grid import Array
from asyncslice.sources.runner import Runner


class ActiveTask:
    """A task that begins on arrival, so that reads overlap earlier tasks, and ends in its turn.

    Where no user's code runs, its reads go straight into the batch. Otherwise they make samples.
    """

    def __init__(self, task: Task, context: WorkerContext) -> None:
        self.task = task
        self._context = context
        self._dataset = context.config.dataset
        self._status = context.channel.status
        self._patients: list[Patient] = []
        self._reads: list[ReadTask] = []
        self._unused: list[Sample] = []
        self._blank: collate.Stacked | None = None
        self._failure: Failure | None = None
        self._bytes_read = 0
        try:
            if task.uncollated is None:
                self._begin()
        except BaseException as error:
            self._fail(error)

    def finish(self) -> Done:
        """Do what is left."""
        started = time.perf_counter()
        result: collate.Stacked | Packed | bytes | None = None
        try:
            if self._blank:
                result = self._finish_batch(self._blank)
            elif not self._failure:
                with self._context.user_code.guard():
                    result = self._collate() if self._context.config.collate_fn else self._stack()
        except BaseException as error:
            self._fail(error)
        self._status[MAIN_THREAD] = IDLE
        seconds = time.perf_counter() - started
        return Done(self.task.id, self._failure or result, self._bytes_read, seconds)

    def cancel(self) -> Done:
        """Give up, leaving the buffer free for another batch."""
        self._context.readers.stop(self._reads)
        return Done(self.task.id, None)

    def _begin(self) -> None:
        task, context, dataset = self.task, self._context, self._dataset
        recipe, readers = dataset.recipe, context.readers
        if task.leases is None:
            numbers = dataset.windows.patients.take(task.samples).tolist()
            self._patients = list(map(context.patients.get, numbers))
        else:
            self._patients = [context.leases[lease].patient for lease in task.leases]
        keys = sample_keys(task.seed, task.epoch, task.positions) if recipe.is_random else None
        batch = None if context.config.runs_user_code else self._lay_out_batch()
        # Neighbouring slices and patches share chunks, which one read decodes once.
        together = batch is not None or recipe.axes == 3 or recipe.options.context > 0
        size = readers.samples_per_read(len(task.samples), self._patients[0], together)
        is_cold = readers.cache_is_cold()
        for first in range(0, len(task.samples), size):
            some = slice(first, first + size)
            samples = task.samples[some], self._patients[some], None if keys is None else keys[some]
            plan = partial(plan_batch, recipe, dataset.windows, *samples)
            self._reads.append(ReadTask(plan, Runner(readers.requests), batch, task.rows[some]))
            readers.start(self._reads[-1], is_cold)

    def _lay_out_batch(self) -> dict[Path, Array]:
        recipe, first = self._dataset.recipe, self._patients[0]
        others = other_arrays(recipe, self._dataset.windows)
        values = ("patient", "slice", *recipe.attributes)
        layout, form = collate.blank_form(first.arrays + others, values)
        for place, patient in enumerate(self._patients):
            if patient.arrays != first.arrays:
                self._check(layout, collate.blank_form(patient.arrays + others, values)[0], place)
        size, columns = self._context.columns(self.task, layout)
        self._blank = collate.Stacked(size, form, b"")
        return columns

    def _finish_read(self) -> list[Sample]:
        samples = self._context.readers.finish(self._reads[0])
        self._bytes_read += self._reads.pop(0).runner.bytes_read
        return samples

    def _finish_batch(self, blank: collate.Stacked) -> collate.Stacked:
        values: dict[Path, list[Any]] = {}
        for read in list(self._reads):
            self._finish_read()
            for name, column in read.planned().values.items():
                values.setdefault((name,), []).extend(column)
        return blank._replace(values=dump_values(values))

    def _sample(self, place: int) -> Any:
        """Return the next sample, which is read shortly before its transforms run."""
        # A thread holds the caller's generators. A process may as well finish a needless task.
        if not self._context.config.workers and self._context.channel.is_cancelled():
            raise CancelledError
        if not self._unused:
            self._unused = self._finish_read()
        self._status[MAIN_THREAD] = self.task.samples[place]
        sample = self._unused.pop(0)
        if not self._dataset.options.transforms:
            return sample
        return self._context.user_code.transform(
            self.task, place, sample, partial(self._volume, place)
        )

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
        self._status[MAIN_THREAD] = IDLE
        return collate.Stacked(size, dump_values((layout, skeleton)), dump_values(values))

    def _collate(self) -> Packed | bytes:
        task, context = self.task, self._context
        samples = [self._sample(place) for place in range(len(self._patients))]
        self._status[MAIN_THREAD] = IDLE
        if len(task.rows) < task.size:
            return dump_values(samples)
        if task.uncollated is not None:
            by_row: dict[int, Any] = {}
            for rows, pickled in task.uncollated:
                by_row.update(zip(rows, pickle.loads(pickled), strict=True))
            samples = [by_row[row] for row in task.rows]
        return pack(context.user_code.collate(task, samples), dump_result, context.segment(task))

    def _volume(self, place: int, field: str) -> Array:
        if self.task.leases:
            return self._context.leases[self.task.leases[place]].get(field)
        return self._context.shared_volume(self._patients[place].number, field)

    def _check(self, layout: collate.Layout, other: collate.Layout, place: int) -> None:
        if other != layout:
            first, odd = (describe(self._dataset, self.task.samples[at]) for at in (0, place))
            raise collate.mismatch(layout, first, other, odd)

    def _fail(self, error: BaseException) -> None:
        self._context.readers.stop(self._reads)
        self._reads, self._blank = [], None
        sample = self._status[MAIN_THREAD]
        if isinstance(error, SampleError) and error.__cause__:
            sample, error = error.sample, error.__cause__
        if sample == IDLE:
            doing = f"making the batch with {describe(self._dataset, self.task.samples[0])}"
        else:
            doing = f"working on {describe(self._dataset, sample)}"
        self._failure = Failure(error, doing)
