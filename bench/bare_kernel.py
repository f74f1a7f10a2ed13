"""The kernel without the loader around it, as a bound on the loader's rate."""

import math
import mmap
import threading
import time
from collections.abc import Iterator
from itertools import cycle
from unittest.mock import patch

import numpy as np

from asyncslice.dataset.patient import Patient
from asyncslice.dataset.planner import plan_batch
from asyncslice.read.execution import execute
from asyncslice.read.plan import Plan
from asyncslice.sources.runner import Runner
from bench.check import SAMPLES
from bench.job import CORES, Batch, Job
from bench.ours import dataset, prepared


def bare_kernel(job: Job) -> Iterator[Batch]:
    """A bound: a thread per core executes ready-made plans without end, and delivers nothing."""
    samples, size, counts = prepared(job, dataset(job)), job.work.batch, [0] * CORES
    patients = [Patient(samples.source, samples.recipe, p) for p in range(job.cohort.patients)]

    def new_batch() -> Batch:
        """In shared pages, as the loader's are."""
        shapes = {a.path[0]: (np.dtype(a.dtype), (size, *a.shape)) for a in patients[0].arrays}
        return {
            name: np.ndarray(shape, kind, mmap.mmap(-1, math.prod(shape) * kind.itemsize))
            for name, (kind, shape) in shapes.items()
        }

    def planned(number: int, batch: Batch) -> Plan:
        """The loader's own plan for that batch, which is read once on the way."""
        chosen = range(number * size, (number + 1) * size)
        theirs = [patients[samples.windows.patients[row]] for row in chosen]
        plan = plan_batch(samples.recipe, samples.windows, chosen, theirs, None, Runner())
        with patch("asyncslice.sources.runner.execute", wraps=execute) as spy:
            plan.read_into({(name,): array for name, array in batch.items()}, range(size), Runner())
        return spy.call_args.args[0]

    def spin(core: int, plans: list[Plan]) -> None:
        for plan in cycle(plans):
            execute(plan, bypass_cache=True)
            counts[core] += size

    # Each thread has two batches to fill, and all together pass over the cohort about once.
    batches, plans = [new_batch() for _ in range(2 * CORES)], []
    for number in range(max(len(job.cohort.slices) // size, len(batches))):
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
