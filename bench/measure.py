"""The ways to time a contender. Each runs in that contender's process, and yields rounds."""

import math
import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain, repeat
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from bench import server
from bench.check import check
from bench.cohorts import FIELDS
from bench.job import CORES, Batch, Contender, Figures, Job, Skip
from bench.readers import volume_loads

STEP_SECONDS, LATENCY_SECONDS = 0.02, 0.03


class _Consumed(NamedTuple):
    samples: int
    batches: int
    seconds: float
    waiting_seconds: float


def steady(contender: Contender, job: Job, served: Callable[[], int] = int) -> Iterator[Figures]:
    """The rate of a loader that has been running for a while."""
    step = _training_step(job)
    loader = contender.build(job)

    def bytes_read() -> int:
        return loader.stats["bytes_read"] if contender.kind == "ours" else 0

    batches = chain.from_iterable(repeat(loader))
    check(job, batches)
    _consume(batches, step, job.seconds / 2, 8 * CORES)  # Uses up what was loaded during the check.
    while True:
        _consume(batches, step, job.seconds / 10, 1)  # The last contender had the CPU's caches.
        for _ in range(3):  # Again if it went to the disk, since Linux may evict idle pages.
            disk, fetched, read = _disk_bytes(), served(), bytes_read()
            cpu = time.process_time()
            samples, count, seconds, waited = _consume(batches, step, job.seconds, 2 * CORES)
            cpu, disk = time.process_time() - cpu, _disk_bytes() - disk
            if disk < 1e6:
                break
        else:
            print(f"{contender.title} read {disk / 1e6:.0f} MB from the disk in a timed round.")
        figures = {"rate": samples / seconds}
        if contender.kind == "ours":
            figures["batch_cpu_us"] = cpu / count * 1e6
            figures["worker_mb"] = _largest_worker()
            figures["read_mb"] = (bytes_read() - read) / samples / 1e6
        if step:
            figures["waiting"] = waited / seconds
        if fetched:
            figures["fetched"] = (served() - fetched) / samples
        yield figures


def remote(contender: Contender, job: Job) -> Iterator[Figures]:
    """`steady` over HTTP, with the bytes fetched: for a patch, or for each that a slice needs."""
    cohort, form = job.cohort, job.settings["form"]
    needed = sum(path.stat().st_size for path in cohort.files(form)) / len(cohort.slices)
    with server.serving(cohort.folder / form, LATENCY_SECONDS) as url:
        job = replace(job, settings=job.settings | {"url": url})
        for figures in steady(contender, job, lambda: server.bytes_served(url) + 1):
            rate, fetched = figures["rate"], figures["fetched"]
            yield {"rate": rate} | (
                {"read_mb": fetched / 1e6} if job.work.size else {"fetched": fetched / needed}
            )


def scaling(contender: Contender, job: Job) -> Iterator[Figures]:
    if CORES == 1:
        raise Skip("this process may use only one core")
    return steady(contender, job)


def first_epoch(contender: Contender, job: Job) -> Iterator[Figures]:
    """The rate from opening the dataset to the end of an epoch, with an empty page cache."""
    _evict(job.cohort.files(job.settings["form"]))
    started = time.perf_counter()
    loader = contender.build(job)
    arrivals = [(time.perf_counter() - started, len(batch["image"])) for batch in loader]
    (first, _), (last, _), samples = arrivals[0], arrivals[-1], sum(n for _, n in arrivals)
    check(job, iter(loader))
    yield {"rate": samples / last, "first_batch": first}


def cold_rate(contender: Contender, job: Job) -> Iterator[Figures]:
    """The rate from an empty page cache, without start-up: the first batches are untimed."""
    _evict(job.cohort.files(job.settings["form"]))
    loader = contender.build(job)
    batches = iter(loader)
    _consume(batches, None, 0, 4 * CORES)
    timed = _consume(batches, None, math.inf, 0)
    check(job, iter(loader))
    yield {"rate": timed.samples / timed.seconds}


def whole_epochs(contender: Contender, job: Job) -> Iterator[Figures]:
    """The rate over whole epochs, for loaders of whole volumes, and how many those load."""
    loader = contender.build(job)

    def loads() -> int:
        return loader.stats["volumes_loaded"] if contender.kind == "ours" else volume_loads().value

    batches = iter(loader)
    check(job, batches)
    sum(1 for _ in batches)
    while True:
        sum(1 for _ in loader)  # Or what was loaded ahead before this round would be free.
        before, started, samples, epochs = loads(), time.perf_counter(), 0, 0
        while (seconds := time.perf_counter() - started) < job.seconds:
            samples, epochs = samples + sum(len(batch["image"]) for batch in loader), epochs + 1
        yield {"rate": samples / seconds, "loads": (loads() - before) / epochs}


def once(contender: Contender, job: Job) -> Iterator[Figures]:
    """One call in a new process. `build` is a context manager that prepares it and checks it."""
    if "cores" in job.settings:
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: job.settings["cores"]])
    figures: Figures = {}
    with contender.build(job, figures) as call:
        memory, started = _status_mb("VmRSS"), time.perf_counter()
        call()
        figures["seconds"] = time.perf_counter() - started
        figures["peak_mb"] = _status_mb("VmHWM") - memory
    yield figures


def untimed(contender: Contender, job: Job) -> Iterator[Figures]:
    yield contender.build(job)


def _consume(
    batches: Iterable[Batch], step: Callable[[Batch], Any] | None, seconds: float, least: int
) -> _Consumed:
    """Run the training loop for some seconds, and at `least` so many batches."""
    samples = count = 0
    started = asked = time.perf_counter()
    waited = 0.0
    for batch in batches:
        waited += time.perf_counter() - asked
        if step:
            step(batch)
        samples, count, asked = samples + len(batch["image"]), count + 1, time.perf_counter()
        if asked - started >= seconds and count >= least:
            break
    return _Consumed(samples, count, asked - started, waited)


def _training_step(job: Job) -> Callable[[Batch], Any] | None:
    if not job.work.on_gpu:
        return (lambda batch: time.sleep(STEP_SECONDS)) if job.work.step else None
    import torch

    if not torch.cuda.is_available():
        raise Skip("torch finds no CUDA device")

    def copy(batch: Batch) -> None:
        _fields_on("cuda", batch)
        torch.cuda.current_stream().synchronize()

    return unet_step("cuda") if job.work.step == "unet" else copy


def _fields_on(device: str, batch: Batch) -> list[Any]:
    import torch

    return [torch.as_tensor(batch[field]).to(device, non_blocking=True) for field in FIELDS]


def unet_step(device: str) -> Callable[[Batch], float]:
    import torch
    from monai.networks.nets import UNet

    model = UNet(2, 1, 2, channels=(32, 64, 128, 256), strides=(2, 2, 2)).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def step(batch: Batch) -> float:
        image, label = _fields_on(device, batch)
        with torch.autocast(device):
            loss = torch.nn.functional.cross_entropy(model(image), (label[:, 0] > 0).long())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.item()  # Waits for the device, so that the step is not taken for waiting.

    return step


def _of_children(ask: Callable[[psutil.Process], int]) -> Iterator[int]:
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess, psutil.AccessDenied):  # Denied while it exits.
            yield ask(child)


def _largest_worker() -> float:
    """The largest worker's memory in MB, apart from shared batches and libraries."""
    sizes = _of_children(lambda child: (memory := child.memory_info()).rss - memory.shared)
    return max(sizes, default=0) / 1e6


def _disk_bytes() -> int:
    """What this process and its workers have had to fetch from the disk so far."""
    own = psutil.Process().io_counters().read_bytes
    return own + sum(_of_children(lambda child: child.io_counters().read_bytes))


def _status_mb(name: str) -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(name)) * 1024 / 1e6


def warm(files: list[Path]) -> None:
    """Cache files afresh. Linux caches what is read in order in larger, quicker pages than what is
    read at random, so otherwise a rate would depend on which scenarios had run before."""
    _drop_from_cache(files)
    buffer = bytearray(1 << 20)
    for path in files:
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def _drop_from_cache(files: list[Path]) -> None:
    for path in files:
        with path.open("rb") as file:
            os.fdatasync(file)  # Dirty pages would stay.
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _evict(files: list[Path]) -> None:
    """Drop files from the page cache, and make sure of it by reading from the largest."""
    _drop_from_cache(files)
    before = _disk_bytes()
    with max(files, key=lambda path: path.stat().st_size).open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
        file.read(1)
    if _disk_bytes() == before:
        raise Skip("the data folder stays in memory after eviction, as it does in tmpfs")
