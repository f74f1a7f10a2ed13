"""A worker's reader threads."""

import itertools
import sys
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Any, TypeVar

from asyncslice.dataset.patient import Patient
from asyncslice.dataset.planner import BatchPlan, Sample
from asyncslice.engine.messages import FIRST_READER, IDLE, MAIN_THREAD
from asyncslice.grid import Array
from asyncslice.sources.runner import Runner

if sys.platform == "linux":
    import resource

T = TypeVar("T")

_TASKS_UNTIL_WARM = 4
# Samples that user's code will get are read this many voxels at a time, and so are still in cache.
_VOXELS_AT_ONCE = 2**20


class SampleError(Exception):
    """An error that names the sample which its cause belongs to."""

    def __init__(self, sample: int) -> None:
        self.sample = sample


@dataclass
class ReadTask:
    """Samples that one call of the kernel reads: into `rows` of a `batch`, or else on their own."""

    make_plan: Callable[[Runner], BatchPlan]
    runner: Runner
    batch: Mapping[Any, Array] | None
    rows: list[int]
    future: Future[list[Sample]] | None = None
    _plan: BatchPlan | None = None

    def planned(self) -> BatchPlan:
        """Return the read plan, which is built on first use."""
        self._plan = self._plan or self.make_plan(self.runner)
        return self._plan

    def advise(self) -> None:
        """Have the system fetch the chunks in the background."""
        self.runner.advise(self.planned().stacks, self.planned().plan)

    def read(self) -> list[Sample]:
        """Return the samples, unless they go into a batch."""
        if self.batch is None:
            return self.planned().read_samples(self.runner)
        self.planned().read_into(self.batch, self.rows, self.runner)
        return []


class Readers:
    """A worker's pool for reads. With one thread they run on its own, which saves the hand-over.

    For a remote store, a read only waits and decodes, and a second pool makes its requests.
    """

    def __init__(self, threads: int, latency_bound: bool, status: memoryview) -> None:
        self._threads = threads
        self._latency_bound = latency_bound
        self._status = status
        self._blocks = self._warm_for = 0
        self._local = threading.local()
        self._slots = itertools.count(FIRST_READER)
        self._pool = ThreadPoolExecutor(threads, "asyncslice-reader", self._take_slot)
        self.requests = ThreadPoolExecutor(threads, "asyncslice-request")

    def cache_is_cold(self) -> bool:
        """Return whether reads have gone to the disk lately, so that announcing them pays."""
        if sys.platform != "linux" or self._latency_bound:
            return False
        before, self._blocks = self._blocks, resource.getrusage(resource.RUSAGE_SELF).ru_inblock
        self._warm_for = self._warm_for + 1 if before == self._blocks else 0
        return self._warm_for < _TASKS_UNTIL_WARM

    def samples_per_read(self, count: int, like: Patient, together: bool) -> int:
        """Return how many of a task's samples one call of the kernel takes."""
        if self._threads > 1 and not self._latency_bound:
            return -(-count // self._threads)
        if together or self._latency_bound:
            return count
        return max(_VOXELS_AT_ONCE // like.sample_voxels, 1)

    def start(self, read: ReadTask, is_cold: bool) -> None:
        """Do what can be done before a read's turn."""
        if is_cold:
            self._run(read, read.advise)
        if self._threads > 1:
            read.future = self._pool.submit(self._run, read, read.read)

    def finish(self, read: ReadTask) -> list[Sample]:
        """Return a read's samples, unless they went into a batch."""
        return read.future.result() if read.future else self._run(read, read.read)

    def stop(self, reads: list[ReadTask]) -> None:
        """Return when none of `reads` can write any more."""
        for read in reads:
            read.runner.cancel()
        wait([read.future for read in reads if read.future and not read.future.cancel()])

    def close(self) -> None:
        self.requests.shutdown(cancel_futures=True)
        self._pool.shutdown(cancel_futures=True)

    def _run(self, read: ReadTask, work: Callable[[], T]) -> T:
        slot = getattr(self._local, "slot", MAIN_THREAD)
        progress = read.runner.progress = self._status[slot : slot + 1]
        try:
            return work()
        except Exception as error:
            raise SampleError(progress[0]) from error
        finally:
            progress[0] = IDLE

    def _take_slot(self) -> None:
        self._local.slot = next(self._slots)
