"""How each peer's library reads slices.

A reader is made in the process that uses it, and keeps its files open. It turns a batch's
(patient, field, slice) requests into (H, W) arrays.
"""

import asyncio
import mmap
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from bench.job import Job

Requests = list[tuple[str, str, int]]
Reader = Callable[[Requests], Iterable[np.ndarray]]


def nibabel_gzip(job: Job) -> Reader:
    import nibabel as nib

    # With indexed_gzip installed, an open file keeps the seek points that it has passed.
    scan = _kept_open(job, lambda path: nib.load(path, keep_file_open=True).dataobj)
    return lambda requests: (scan(p, name)[..., z].T for p, name, z in requests)


def nibabel_plain(job: Job) -> Reader:
    import nibabel as nib

    return _mapped(job, lambda path: np.asarray(nib.load(path).dataobj).T)


def npy(job: Job) -> Reader:
    # Copy-on-write, since torch wants writable arrays. Nothing is written, so nothing is copied.
    return _mapped(job, lambda path: np.asarray(np.load(path, mmap_mode="c")))


def blosc2(job: Job) -> Reader:
    import blosc2

    blosc2.set_nthreads(job.settings["threads"])
    options: dict[str, Any] = {"mmap_mode": "r"} if job.settings["mmap"] else {}
    options["dparams"] = {"nthreads": job.settings["threads"]}
    array = _kept_open(job, lambda path: blosc2.open(str(path), mode="r", **options))
    return lambda requests: (array(p, name)[z] for p, name, z in requests)


def zarr_python(job: Job) -> Reader:
    import zarr
    from numcodecs import blosc

    blosc.use_threads = False
    zarr.config.set({"threading.max_workers": job.settings["threads"]})
    array = _kept_open(job, lambda path: zarr.open_array(path, mode="r"))
    if not job.settings["gather"]:
        return lambda requests: (array(p, name)[z] for p, name, z in requests)

    async def gather(arrays: list[tuple[Any, int]]) -> list[np.ndarray]:
        return await asyncio.gather(*(one.async_array.getitem(z) for one, z in arrays))

    run = asyncio.new_event_loop().run_until_complete
    return lambda requests: run(gather([(array(p, name), z) for p, name, z in requests]))


def zarrs(job: Job) -> Reader:
    import zarr

    # Strict, or it would fall back to zarr-python's pipeline without a word.
    pipeline = {"path": "zarrs.ZarrsCodecPipeline", "strict": True, "validate_checksums": False}
    zarr.config.set({f"codec_pipeline.{name}": value for name, value in pipeline.items()})
    return zarr_python(job)


def tensorstore(job: Job) -> Reader:
    import tensorstore as ts

    limit = {"limit": job.settings["threads"] or "shared"}
    context = ts.Context({"data_copy_concurrency": limit, "file_io_concurrency": limit})

    def open_array(path: Path) -> Any:
        spec = {"driver": "zarr3", "kvstore": {"driver": "file", "path": str(path)}}
        return ts.open({**spec, "recheck_cached_data": False}, read=True, context=context).result()

    array = _kept_open(job, open_array)

    def read(requests: Requests) -> Iterable[np.ndarray]:
        with ts.Batch() as batch:
            pending = [array(p, name)[z].read(batch=batch) for p, name, z in requests]
        return (future.result() for future in pending)

    if job.settings["gather"]:
        return read
    return lambda requests: (array(p, name)[z].read().result() for p, name, z in requests)


def _kept_open(job: Job, open_file: Callable[[Path], Any]) -> Callable[[str, str], Any]:
    form = job.settings["format"]
    return cache(lambda patient, name: open_file(job.cohort.path(form, patient, name)))


def _mapped(job: Job, map_file: Callable[[Path], np.ndarray]) -> Reader:
    """Views of a memory map, so that the copy into the batch is the only one."""

    def open_file(path: Path) -> np.ndarray:
        volume = map_file(path)
        if not job.workload.cold:  # A long run has every page mapped; a short one must too.
            volume.reshape(-1)[:: mmap.PAGESIZE // volume.itemsize].max()
        return volume

    volume = _kept_open(job, open_file)
    return lambda requests: (volume(p, name)[z] for p, name, z in requests)
