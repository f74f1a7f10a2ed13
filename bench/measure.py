"""What is done with a loader inside a trial's process."""

import os
import statistics
import time
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from bench import machine
from bench.job import FOLDERS, Job, Sample
from bench.loaders import volumes_loaded


@dataclass(frozen=True)
class Durations:
    """Warm up, then time whole epochs for `least` seconds or more, but give up after `most`."""

    warm_up: float
    least: float
    most: float


class Consumer:
    """The training loop, the same for all: it reads a voxel of each field, and takes its step."""

    def __init__(self, loader: Any, job: Job) -> None:
        self.loader, self.step_seconds = loader, job.workload.step_seconds
        self.batches = iter(())
        self.waited = 0.0
        self.epoch_starts: list[float] = []  # The wait for each epoch's first batch.

    def take(self) -> int:
        """Use the next batch, from a new epoch if need be, and count its slices."""
        asked = time.perf_counter()
        if (batch := next(self.batches, None)) is None:
            self.batches = iter(self.loader)
            batch = next(self.batches)
            self.epoch_starts.append(time.perf_counter() - asked)
        self.waited += time.perf_counter() - asked
        for name in FOLDERS.keys() & batch.keys():
            batch[name][-1, -1, -1, -1].item()
        if self.step_seconds:
            time.sleep(self.step_seconds)
        return len(batch["patient"])

    def window(self, least: float, most: float, period: int) -> dict[str, float]:
        """Time a multiple of `period` batches, so as to end at the point of an epoch it began."""
        cpu_before, read_before = machine.usage(os.getpid())
        started, waited = time.perf_counter(), self.waited
        slices = batches = 0
        while True:
            slices, batches = slices + self.take(), batches + 1
            seconds = time.perf_counter() - started
            if seconds >= most or (seconds >= least and batches % period == 0):
                break
        cpu, read = machine.usage(os.getpid())
        return {
            "rate": slices / seconds,
            "seconds": seconds,
            "epochs": batches / len(self.loader),
            "cpu_seconds_per_1000": (cpu - cpu_before) * 1000 / slices,
            "read_before_mb": read_before,
            "read_mb": read - read_before,
            "waiting": (self.waited - waited) / seconds,
        }


def timing(durations: Durations, loader: Any, job: Job, started: float) -> dict[str, float]:
    consumer = Consumer(loader, job)
    first = consumer.take()
    result = {"first_batch": time.perf_counter() - started - job.workload.step_seconds}
    if job.workload.cold:  # Only the rest of the first epoch is cold.
        result |= consumer.window(0, durations.most, max(len(loader) - 1, 1))
        slices = first + result["rate"] * result["seconds"]
        return result | {"rate_with_start": slices / (result["first_batch"] + result["seconds"])}
    consumer.window(0, durations.warm_up, 2**62)
    result |= consumer.window(durations.least, durations.most, len(loader))
    if len(loader) > 1 and (later := consumer.epoch_starts[1:]):  # The limit has no real epochs.
        result["later_first_batch"] = statistics.median(later)
    return result


def exercise(durations: Durations, loader: Any, job: Job, started: float) -> dict[str, Any]:
    """Run untimed, while the harness samples memory."""
    Consumer(loader, job).window(durations.least, durations.most, len(loader))
    return machine.largest_child(os.getpid())


def loads_per_epoch(quiet: float, loader: Any, job: Job, started: float) -> dict[str, float]:
    """Count between two epochs' ends, each once nothing has been loaded for `quiet` seconds."""
    counts = []
    for _ in range(2):
        for _ in loader:
            pass
        count = -1
        while count != (count := volumes_loaded(loader)):
            time.sleep(quiet)
        counts.append(count)
    return {"loads": counts[1] - counts[0]}


def samples(loader: Any, job: Job, started: float) -> dict[str, list[Sample]]:
    """Copies of an epoch's samples, up to more than the equality check asks for."""
    found = (
        {name: np.asarray(values)[row].copy() for name, values in batch.items()}
        for batch in loader
        for row in range(len(batch["patient"]))
    )
    return {"samples": list(islice(found, 64))}
