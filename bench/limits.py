"""Two bounds that are not usable loaders: decoding alone, and one copy alone."""

import multiprocessing
import os
import random
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np

from bench import readers
from bench.job import Job, Key, Sample


def _shuffled_batches(job: Job, keys: list[Key]) -> list[list[Key]]:
    keys, size = random.sample(keys, len(keys)), job.workload.batch_size
    return [keys[first : first + size] for first in range(0, len(keys), size)]


def _buffers(job: Job) -> dict[str, np.ndarray]:
    shape = (job.workload.batch_size, 1, *job.cohort.shape)
    return {name: np.empty(shape, dtype) for name, dtype in job.cohort.dtypes.items()}


def _batch(buffers: dict[str, np.ndarray], keys: list[Key]) -> Sample:
    ids = {"patient": [patient for patient, _ in keys], "slice": [z for _, z in keys]}
    return ids | {name: buffer[: len(keys)] for name, buffer in buffers.items()}


class Decoding:
    """A process per core that does pread, CRC and Blosc into its own reused batch, without end.

    Nothing is delivered and nobody waits. Iterating only reports how many slices were decoded.
    """

    def __init__(self, job: Job) -> None:
        self.job = job
        self.chunks = {
            (patient, name): _chunks(job.cohort.path("store", patient, name) / "c/0/0/0", depth)
            for patient, depth in job.cohort.depths.items()
            for name in job.cohort.dtypes
        }
        cores = 0 if job.only else len(os.sched_getaffinity(0))
        self.counts = [multiprocessing.RawValue("q", 0) for _ in range(cores)]
        self.reported = 0
        for core in range(cores):
            multiprocessing.Process(target=self._spin, args=(core,), daemon=True).start()

    def __len__(self) -> int:
        return 1

    def __iter__(self) -> Iterator[Sample]:
        if self.job.only:  # The equality check sees what the processes would decode.
            buffers = _buffers(self.job)
            yield from (_batch(buffers, keys) for keys in self._decode(self.job.keys, buffers))
            return
        time.sleep(0.05)
        before, self.reported = self.reported, sum(count.value for count in self.counts)
        yield {"patient": range(self.reported - before)}

    def _spin(self, core: int) -> None:
        share, buffers = self.job.keys[core :: len(self.counts)], _buffers(self.job)
        while share:
            for keys in self._decode(share, buffers):
                self.counts[core].value += len(keys)

    def _decode(self, share: list[Key], buffers: dict[str, np.ndarray]) -> Iterator[list[Key]]:
        from google_crc32c import value as crc32c
        from numcodecs import blosc

        blosc.use_threads = False
        rows = [(name, list(buffer)) for name, buffer in buffers.items()]
        for keys in _shuffled_batches(self.job, share):
            for row, (patient, z) in enumerate(keys):
                for name, out in rows:
                    chunk = memoryview(os.pread(*self.chunks[patient, name][z]))
                    if crc32c(chunk[:-4]) != int.from_bytes(chunk[-4:], "little"):
                        raise ValueError(f"Slice {z} of {patient}'s {name} fails its checksum.")
                    blosc.decompress(chunk[:-4], out[row])
            yield keys


def _chunks(shard: Path, depth: int) -> list[tuple[int, int, int]]:
    """The arguments of pread for each slice, from the index that ends a Zarr shard."""
    file = os.open(shard, os.O_RDONLY)
    index = os.pread(file, 16 * depth, os.fstat(file).st_size - 16 * depth - 4)
    entries = np.frombuffer(index, "<u8").reshape(depth, 2).tolist()
    return [(file, size, offset) for offset, size in entries]


class Copying:
    """Threads that copy a memory map into a ring of batches, which they soon overwrite."""

    def __init__(self, job: Job) -> None:
        self.job, self.keys, self.read = job, job.keys, readers.npy(job)
        self.pool = ThreadPoolExecutor(job.settings["threads"])
        self.ring = [_buffers(job) for _ in range(job.settings["threads"] + 2)]

    def __len__(self) -> int:
        return -(-len(self.keys) // self.job.workload.batch_size)

    def __iter__(self) -> Iterator[Sample]:
        pending: deque[Future[Sample]] = deque()
        for number, keys in enumerate(_shuffled_batches(self.job, self.keys)):
            pending.append(self.pool.submit(self._copy, keys, self.ring[number % len(self.ring)]))
            if len(pending) == len(self.ring):
                yield pending.popleft().result()
        yield from (future.result() for future in pending)

    def _copy(self, keys: list[Key], buffers: dict[str, np.ndarray]) -> Sample:
        for name, buffer in buffers.items():
            for row, pixels in enumerate(self.read([(p, name, z) for p, z in keys])):
                buffer[row, 0] = pixels
        return _batch(buffers, keys)
