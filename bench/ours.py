"""asyncslice, through its public interface and with default settings unless a scenario sets one."""

import math
import mmap
import threading
import time
from collections.abc import Iterator
from functools import partial
from itertools import cycle
from typing import Any
from unittest.mock import patch

import numpy as np

import asyncslice
from asyncslice import AsyncSliceLoader, SliceDataset, augment
from asyncslice.dataset.patient import Patient
from asyncslice.dataset.reading import Reading
from asyncslice.dataset.runner import Runner
from asyncslice.read.execution import execute
from asyncslice.read.plan import Plan
from bench.check import SAMPLES
from bench.cohorts import FIELDS, slow_load
from bench.job import CORES, DEGREES, SCALES, WINDOW, Batch, Job, python_loop


def stored(job: Job) -> AsyncSliceLoader:
    return _loader(job, dataset(job))


def mapped_classes(job: Job) -> AsyncSliceLoader:
    """Each class is mapped to itself, which costs what any table does and can be checked."""
    values = np.unique(job.cohort.real("label"))[1:].tolist()
    return _loader(job, dataset(job, classes={value: value for value in values}))


def concatenated(job: Job) -> AsyncSliceLoader:
    """Each patient from a dataset of its own, which opened the store anew."""
    return _loader(job, asyncslice.concat([dataset(job, patients=[one]) for one in job.cohort.ids]))


def unconverted(job: Job) -> AsyncSliceLoader:
    return _loader(job, SliceDataset.from_files(job.cohort.folder / "nii.gz", **_options(job)))


def slow_function(job: Job) -> AsyncSliceLoader:
    cohort = job.cohort
    volumes = {name: [cohort.volume(name, p) for p in range(cohort.patients)] for name in FIELDS}
    depths = dict.fromkeys(cohort.ids, cohort.depth)
    load = partial(slow_load, volumes)
    return _loader(job, SliceDataset.from_function(load, depths, **_options(job)))


def bare_kernel(job: Job) -> Iterator[Batch]:
    """A bound: a thread per core executes ready-made plans without end, and delivers nothing."""
    samples, size, counts = prepared(job, dataset(job)), job.work.batch, [0] * CORES
    patients = [Patient(samples.source, samples.recipe, p) for p in range(job.cohort.patients)]

    def new_batch() -> Batch:
        """In shared pages, as the loader's are."""
        shapes = {name: (np.dtype(kind), (size, *one)) for name, kind, one in patients[0].signature}
        return {
            name: np.ndarray(shape, kind, mmap.mmap(-1, math.prod(shape) * kind.itemsize))
            for name, (kind, shape) in shapes.items()
        }

    def planned(number: int, batch: Batch) -> Plan:
        """The loader's own plan for that batch, which is read once on the way."""
        chosen = range(number * size, (number + 1) * size)
        theirs = [patients[samples.index.patients[one]] for one in chosen]
        reading = Reading(samples.recipe, samples.index, chosen, theirs, None, Runner())
        with patch("asyncslice.dataset.runner.execute", wraps=execute) as spy:
            reading.into_batch(batch, range(size))
        return spy.call_args.args[0]

    def spin(core: int, plans: list[Plan]) -> None:
        for plan in cycle(plans):
            execute(plan, bypass_cache=True)
            counts[core] += size

    # Each thread has two batches to fill, and all together pass over the cohort about once.
    batches, plans = [new_batch() for _ in range(2 * CORES)], []
    for number in range(max(job.cohort.patients * job.cohort.depth // size, len(batches))):
        plans.append(planned(number, batches[number % len(batches)]))
        if number * size < SAMPLES:
            yield batches[number % len(batches)]  # For the check.
    threads = [
        threading.Thread(target=spin, args=(core, plans[core::CORES]), daemon=True)
        for core in range(CORES)
    ]
    for thread in threads:
        thread.start()
    reported = 0
    while all(thread.is_alive() for thread in threads):
        time.sleep(0.01)
        before, reported = reported, sum(counts)
        yield {"image": range(reported - before)}
    raise RuntimeError("The kernel raised an error.")


def dataset(job: Job, **options: Any) -> SliceDataset:
    store = job.settings.get("url") or job.cohort.folder / job.settings["form"]
    return SliceDataset(store, **_options(job), **options)


def prepared(job: Job, samples: SliceDataset) -> SliceDataset:
    """The samples in the order that all contenders follow, augmented as the work says."""
    work, samples = job.work, samples.select(job.order())
    if work.augment == "python":
        return samples.map(python_loop)
    if not (work.augment or work.size):
        return samples
    if work.augment == "nnunet":
        return samples.augment(*augment.nnunet())
    steps = [augment.Crop()] if work.size else []
    if work.augment == "affine":
        steps += [augment.Rotate(DEGREES), augment.Scale(*SCALES)]
    return samples.augment(*steps)


def _options(job: Job) -> dict[str, Any]:
    values = {"normalize": WINDOW}
    if not job.work.window:
        values = {"dtypes": {"image": "int16", "label": "uint8"}}
    return values | {"size": job.size if job.work.augment == "nnunet" else job.work.size}


def _loader(job: Job, samples: SliceDataset) -> AsyncSliceLoader:
    names = {"num_workers", "threads_per_worker"}
    options = {name: value for name, value in job.settings.items() if name in names}
    device = "cuda" if job.work.on_gpu else None
    return AsyncSliceLoader(prepared(job, samples), job.work.batch, device=device, **options)
