"""One task, from reading to its answer."""

import pickle
from concurrent.futures import CancelledError
from functools import partial
from typing import Any

from asyncslice.dataset.draws import sample_keys
from asyncslice.dataset.patient import Patient
from asyncslice.dataset.reading import Reading, Sample, extra_arrays
from asyncslice.engine import collate
from asyncslice.engine.failure import Failure
from asyncslice.engine.messages import IDLE, MAIN_THREAD, Done, Task, describe
from asyncslice.engine.packing import Packed, pack
from asyncslice.engine.pickling import dump_result, dump_values
from asyncslice.engine.tree import Path
from asyncslice.engine.worker.context import WorkerContext
from asyncslice.engine.worker.readers import SampleError, Share
from asyncslice.grid import Array


class ActiveTask:
    """Begins on arrival, so that reads overlap earlier tasks, and is finished in its turn.

    Its samples are read in shares. With no user's code in between, those go straight into the
    batch; otherwise they make samples, which wait in `_ready`.
    """

    def __init__(self, task: Task, context: WorkerContext) -> None:
        self.task = task
        self._context = context
        self._dataset = context.config.dataset
        self._patients: list[Patient] = []
        self._keys: Array | None = None
        self._columns: dict[str, Array] | None = None
        self._shares: list[Share] = []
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
            if self._result is None:
                with self._context.user_code.guard():
                    collates = self._context.config.collate_fn
                    self._result = self._collate() if collates else self._stack()
            while self._shares:
                self._finish_share()
        except BaseException as error:
            self._fail(error)
        self._context.status[MAIN_THREAD] = IDLE
        return Done(self.task.id, self._result, self._bytes_read, self._volumes_loaded)

    def cancel(self) -> Done:
        """Give up, leaving the buffer free for another batch."""
        self._stop()
        return Done(self.task.id, None)

    def _begin(self) -> None:
        task, context, dataset = self.task, self._context, self._dataset
        if task.leases is None:
            numbers = dataset.index.patients.take(task.samples).tolist()
            self._patients = list(map(context.patients.get, numbers))
        else:
            self._patients = [context.leases[lease].patient for lease in task.leases]
        if dataset.recipe.steps:
            self._keys = sample_keys(task.seed, task.epoch, task.positions)
        if not context.config.runs_user_code:
            self._lay_out_batch()
        count = len(task.samples)
        size = context.readers.share_size(count, self._patients[0], self._columns is not None)
        is_cold = context.readers.cache_is_cold()
        for first in range(0, count, size):
            self._shares.append(self._share(slice(first, first + size)))
            context.readers.start(self._shares[-1], is_cold)

    def _share(self, places: slice) -> Share:
        dataset, keys = self._dataset, None if self._keys is None else self._keys[places]
        samples, runner = self.task.samples[places], self._context.readers.runner()
        reading = Reading(
            dataset.recipe, dataset.index, samples, self._patients[places], keys, runner
        )
        if self._columns is None:
            return Share(reading, reading.into_samples, places.start)
        return Share(reading, partial(reading.into_batch, self._columns, self.task.rows[places]))

    def _finish_share(self) -> None:
        share = self._shares[0]
        self._ready.update(enumerate(self._context.readers.finish(share) or (), share.first))
        self._bytes_read += self._shares.pop(0).reading.runner.bytes_read

    def _lay_out_batch(self) -> None:
        patients, dataset = self._patients, self._dataset
        values: dict[str, list[Any]] = {"patient": [one.id for one in patients]}
        values["slice"] = dataset.index.slices.take(self.task.samples).tolist()
        for name in dataset.recipe.attributes:
            values[name] = [one.attributes[name] for one in patients]
        values |= dataset.index.columns(dataset.recipe.attributes, self.task.samples)
        signature, extras = patients[0].signature, extra_arrays(dataset.recipe, dataset.index)
        layout, form = collate.blank_form(signature + extras, tuple(values))
        for place, patient in enumerate(patients):
            if patient.signature != signature:
                other, _ = collate.blank_form(patient.signature + extras, tuple(values))
                self._check(layout, other, place)
        size, columns = self._context.columns(self.task, layout)
        self._columns = {str(path[0]): column for path, column in columns.items()}
        self._result = collate.stacked(size, form, {(key,): one for key, one in values.items()})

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
        while place not in self._ready:
            if not self._shares or self._shares[0].first > place:  # User's code is run again.
                self._shares.insert(0, self._share(slice(place, place + 1)))
            self._finish_share()
        self._context.status[MAIN_THREAD] = self.task.samples[place]
        return self._ready.pop(place)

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

    def _stop(self) -> None:
        self._context.readers.stop(self._shares)
        self._shares = []

    def _fail(self, error: BaseException) -> None:
        self._stop()
        sample = self._context.status[MAIN_THREAD]
        if isinstance(error, SampleError) and error.__cause__:
            sample, error = error.sample, error.__cause__
        if sample == IDLE:
            doing = f"making the batch with {describe(self._dataset, self.task.samples[0])}"
        else:
            doing = f"working on {describe(self._dataset, sample)}"
        self._result = Failure(error, doing)
