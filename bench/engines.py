"""What runs a peer's pipeline: DataLoader, plain threads, SPDL or Grain."""

import ctypes
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from bench.cohorts import FIELDS
from bench.job import CORES, Batch, Job
from bench.pipelines import Keys, Pipeline
from bench.readers import volume_loads

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3


def peer(make_pipeline: Callable[[Job], Pipeline], job: Job) -> Iterable[Batch]:
    """The setting `engine` is a name and a number of workers or threads."""
    volume_loads()
    name, count = job.settings["engine"]
    return ENGINES[name](_Batches(make_pipeline, job), count)


def keep_freed_memory() -> None:
    """By default glibc may hand each freed batch back to Linux, and fault the next one in again.

    Whether it does depends on what else lies on the heap, and it can halve a peer's rate.
    """
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_TRIM_THRESHOLD, 1 << 30)
    mallopt(_M_MMAP_THRESHOLD, 1 << 25)
    mallopt(_M_TOP_PAD, 1 << 26)  # Keeps the heaps of threads, which are this large.


def _pinned(shape: tuple[int, ...], dtype: str) -> Any:
    """Threads write a batch straight into memory that the GPU can read."""
    import torch

    return torch.empty(shape, dtype=getattr(torch, dtype), pin_memory=True)


class _Batches:
    """An epoch's batches by number. Each sample is copied once, as soon as it is made."""

    def __init__(self, make_pipeline: Callable[[Job], Pipeline], job: Job) -> None:
        keep_freed_memory()
        self.make_pipeline, self.job = make_pipeline, job
        self.pipeline, self.order = make_pipeline(job), job.order()
        self.empty: Callable[[tuple[int, ...], Any], Any] = _pinned if job.work.on_gpu else np.empty

    def __reduce__(self) -> Any:
        return _Batches, (self.make_pipeline, self.job)

    def __len__(self) -> int:
        return -(-len(self.order) // self.job.work.batch)

    def keys(self, number: int) -> Keys:
        size, slices = self.job.work.batch, self.job.cohort.slices
        return [slices[sample] for sample in self.order[number * size :][:size].tolist()]

    def __getitem__(self, number: int) -> Batch:
        keys, size = self.keys(number), self.job.size
        dtypes = ("float32" if self.job.work.window else "int16", "uint8")
        fields = [self.empty((len(keys), 1, *size), dtype) for dtype in dtypes]
        images, labels = map(np.asarray, fields)
        for row, (image, label) in enumerate(self.pipeline(keys)):
            images[row, 0], labels[row, 0] = image, label
        return dict(zip(FIELDS, fields, strict=True))


class _Samples:
    """The same batches as lists of samples, which torch stacks on all of its threads."""

    def __init__(self, batches: _Batches) -> None:
        self.batches = batches

    def __len__(self) -> int:
        return len(self.batches)

    def __getitem__(self, number: int) -> list[Batch]:
        pairs = self.batches.pipeline(self.batches.keys(number))
        return [{"image": image[None], "label": label[None]} for image, label in pairs]


def dataloader(batches: _Batches, workers: int) -> Iterable[Batch]:
    import torch
    from torch.utils.data import DataLoader, default_collate

    def shared(shape: tuple[int, ...], dtype: str) -> Any:
        """As torch's own collation allocates in a worker, so that nothing is copied to send it."""
        like = torch.empty(0, dtype=getattr(torch, dtype))
        storage = like._typed_storage()._new_shared(int(np.prod(shape)))
        return like.new(storage).resize_(shape)

    options = {"batch_size": None, "pin_memory": batches.job.work.on_gpu}
    if workers:
        batches.empty = shared
        return DataLoader(batches, num_workers=workers, persistent_workers=True, **options)
    if batches.job.work.window:  # Computed samples are best copied while they are in the cache.
        return DataLoader(batches, **options)
    return DataLoader(_Samples(batches), collate_fn=default_collate, **options)


class _Restarting:
    """An iterable that starts its engine anew for each epoch."""

    def __init__(self, run: Callable[[_Batches, int], Iterator[Batch]], *arguments: Any) -> None:
        import torch

        torch.set_num_threads(1)  # The engine's threads fill the cores.
        self.run, self.arguments = run, arguments

    def __iter__(self) -> Iterator[Batch]:
        return self.run(*self.arguments)


def _threads(batches: _Batches, threads: int) -> Iterator[Batch]:
    with ThreadPoolExecutor(threads) as pool:
        pending = deque()
        for number in range(len(batches)):
            pending.append(pool.submit(batches.__getitem__, number))
            if len(pending) > 2 * threads:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)


def _spdl(batches: _Batches, threads: int) -> Iterator[Batch]:
    """A task per batch, which costs its scheduler less than a task per sample."""
    from spdl.pipeline import PipelineBuilder

    builder = PipelineBuilder().add_source(range(len(batches)))
    builder = builder.pipe(batches.__getitem__, concurrency=threads, output_order="input")
    pipeline = builder.add_sink(2).build(num_threads=threads, use_thread_output_queue=True)
    with pipeline.auto_stop():
        yield from pipeline


def _grain(batches: _Batches, threads: int) -> Iterator[Batch]:
    import grain

    options = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=2 * threads)
    return iter(grain.MapDataset.source(batches).to_iter_dataset(options))


def _grain_processes(batches: _Batches, workers: int) -> Iterator[Batch]:
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()
    dataset = grain.MapDataset.source(batches).to_iter_dataset(grain.ReadOptions(0, 0))
    return iter(dataset.mp_prefetch(grain.MultiprocessingOptions(workers, 2)))


ENGINES: dict[str, Callable[[_Batches, int], Iterable[Batch]]] = {
    "DataLoader": dataloader,
    "threads": lambda *arguments: _Restarting(_threads, *arguments),
    "SPDL": lambda *arguments: _Restarting(_spdl, *arguments),
    "Grain": lambda *arguments: _Restarting(_grain, *arguments),
    "Grain processes": lambda *arguments: _Restarting(_grain_processes, *arguments),
}
# On many cores fewer threads can be quicker, since they wait for the GIL or for memory.
_COUNTS = [count for count in (CORES // 4, CORES // 2) if count > 1] + [CORES]
PROCESSES = [("DataLoader", count) for count in _COUNTS[-2:]]
FEW_THREADS = [("threads", count) for count in _COUNTS]
WORKERS = [("DataLoader", 0), *PROCESSES]
THREADS = [*FEW_THREADS, ("threads", 2 * CORES)]
