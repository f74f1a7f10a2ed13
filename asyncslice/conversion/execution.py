"""Running jobs in the caller's thread, on threads or on an executor, and showing their progress."""

import itertools
from bisect import bisect_right
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import (
    BrokenExecutor,
    CancelledError,
    Executor,
    Future,
    ThreadPoolExecutor,
)
from contextlib import contextmanager
from functools import partial
from queue import SimpleQueue

from asyncslice.conversion.patient import Converted
from asyncslice.conversion.planning import Job
from asyncslice.errors import ConversionError
from asyncslice.memory import available_memory

# Inflating, compressing and counting all release the GIL. Beyond this many threads the little
# that does not, and the disk, leave nothing to gain.
_MOST_THREADS = 16
# Enough for a large cluster, while a cohort of 100,000 is never pickled all at once.
_MOST_SUBMITTED = 2048
_MEMORY_SHARE = 0.7


@contextmanager
def thread_pool(
    requested: int | None, jobs: list[Job], notes: list[str]
) -> Iterator[Executor | None]:
    """Provide threads for some jobs, or None where the caller's own is enough.

    By default there is one for each core. If the largest jobs leave memory for fewer, `notes`
    says so.
    """
    if requested is None:
        from loky import cpu_count  # It knows of affinity and cgroup quotas, but is slow to import.

        requested = min(cpu_count(), _MOST_THREADS)
    wanted = max(1, min(requested, len(jobs)))
    peaks = sorted(
        (max(field.peak_bytes for field in job.info.fields.values()) for job in jobs), reverse=True
    )
    budget = _MEMORY_SHARE * available_memory()
    fitting = max(1, bisect_right(list(itertools.accumulate(peaks[:wanted])), budget))
    if fitting < wanted:
        notes.append(f"Only {fitting} of {wanted} workers fit in memory.")
    if fitting == 1:
        yield None
        return
    pool = ThreadPoolExecutor(fitting, thread_name_prefix="asyncslice-convert")
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


def run_jobs(
    work: Callable[[Job], Converted], jobs: list[Job], executor: Executor | None
) -> Generator[tuple[Job, Converted | str], None, None]:
    """Yield each job as it ends, with its result or why it failed. Closing cancels the rest."""
    if executor is None:
        for job in jobs:
            yield job, _outcome(partial(work, job))
        return
    waiting = iter(jobs)
    running: dict[Future[Converted], Job] = {}
    finished: SimpleQueue[Future[Converted]] = SimpleQueue()
    try:
        while True:
            for job in itertools.islice(waiting, _MOST_SUBMITTED - len(running)):
                future = executor.submit(work, job)
                running[future] = job
                future.add_done_callback(finished.put)
            if not running:
                break
            future = finished.get()
            yield running.pop(future), _outcome(future.result)
    except (BrokenExecutor, CancelledError) as error:
        raise ConversionError(
            f"The executor lost a worker or was shut down ({error!r}), perhaps for lack of memory. "
            "Finished patients are kept: run the same command again to convert the rest."
        ) from error
    finally:
        for future in running:
            future.cancel()


@contextmanager
def progress_bar(description: str, total: int, visible: bool) -> Iterator[Callable[[], None]]:
    """Show a bar of patients on standard error, and yield the function that advances it."""
    if not (visible and total):
        yield lambda: None
        return
    from rich import progress
    from rich.console import Console

    columns = (
        progress.TextColumn(description),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TextColumn("patients"),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
    )
    with progress.Progress(*columns, console=Console(stderr=True), refresh_per_second=4) as bar:
        task = bar.add_task(description, total=total)
        yield lambda: bar.advance(task)


def _outcome(result: Callable[[], Converted]) -> Converted | str:
    try:
        return result()
    except ConversionError as error:
        return str(error)  # Its traceback would keep the patient's volumes alive.
