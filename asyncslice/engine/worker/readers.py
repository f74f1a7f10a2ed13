"""A worker's reader threads."""

import itertools
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor, wait

from asyncslice.dataset.patient import Read, run_read
from asyncslice.engine.messages import FIRST_READER, IDLE, MAIN_THREAD

if sys.platform == "linux":
    import resource

_TASKS_UNTIL_WARM = 4


class SampleError(Exception):
    """Marks which sample its cause belongs to."""

    def __init__(self, sample: int) -> None:
        self.sample = sample


class Readers:
    """Runs reads on a pool, or with one thread on the worker's own, which saves the hand-over."""

    def __init__(self, threads: int, latency_bound: bool, status: memoryview) -> None:
        self._threads = threads
        self._latency_bound = latency_bound
        self._status = status
        self._blocks = self._warm_for = 0
        self._local = threading.local()
        self._slots = itertools.count(FIRST_READER)
        self.in_background = threads > 1
        self._pool = ThreadPoolExecutor(threads, "asyncslice-reader", self._take_slot)

    def cache_is_cold(self) -> bool:
        """Whether reading has gone to the disk lately, so that announcing reads is worth a call."""
        if sys.platform != "linux" or self._latency_bound:
            return False
        before, self._blocks = self._blocks, resource.getrusage(resource.RUSAGE_SELF).ru_inblock
        self._warm_for = self._warm_for + 1 if before == self._blocks else 0
        return self._warm_for < _TASKS_UNTIL_WARM

    def start(self, reads: list[Read]) -> list[Future[int]]:
        """Begin in the background. Short reads go in runs, since a future costs as much as one."""
        step = 1 if self._latency_bound else -(-len(reads) // self._threads)
        return [
            self._pool.submit(self.run, reads[first : first + step])
            for first in range(0, len(reads), step)
        ]

    def run(self, reads: list[Read]) -> int:
        """Read on this thread, and count the bytes."""
        status, slot, fetched = self._status, getattr(self._local, "slot", MAIN_THREAD), 0
        try:
            for read in reads:
                status[slot] = read[0]
                fetched += run_read(read)
        except Exception as error:
            raise SampleError(status[slot]) from error
        finally:
            status[slot] = IDLE
        return fetched

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    def _take_slot(self) -> None:
        self._local.slot = next(self._slots)


def stop(reading: list[Future[int]]) -> None:
    """Return when none of `reading` can write any more."""
    wait([future for future in reading if not future.cancel()])
