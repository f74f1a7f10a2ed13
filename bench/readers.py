"""How each peer's library reads a copy of the cohort.

A reader turns a batch's (field, patient, region) requests into arrays. It is made in the thread
that uses it, and keeps its files open.
"""

import asyncio
import mmap
import multiprocessing
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from bench.cohorts import FIELDS, slow_load
from bench.job import Job

Requests = list[tuple[str, int, Any]]
Reader = Callable[[Requests], Iterable[np.ndarray]]


def npy(job: Job) -> Reader:
    # Copy-on-write, since torch wants writable arrays. Nothing is written, so nothing is copied.
    return _mapped(job, lambda path: np.asarray(np.load(path, mmap_mode="c")))


def nii(job: Job) -> Reader:
    import nibabel as nib

    return _mapped(job, lambda path: np.asarray(nib.load(path).dataobj).T)


def b2nd(job: Job) -> Reader:
    import blosc2

    blosc2.set_nthreads(1)
    options = {"mode": "r", "mmap_mode": None if job.work.cold else "r", "dparams": {"nthreads": 1}}
    return _in_turn(_kept_open(job, lambda path: blosc2.open(str(path), **options)))


def zarr(job: Job) -> Reader:
    import zarr
    from numcodecs import blosc

    blosc.use_threads = False
    array = _kept_open(job, lambda path: zarr.open_array(path, mode="r"))
    if "url" in job.settings:
        from obstore.store import HTTPStore

        client = HTTPStore(job.settings["url"], client_options={"allow_http": True})
        store = zarr.storage.ObjectStore(client, read_only=True)
        root = job.cohort.folder / job.settings["form"]
        array = _kept_open(
            job, lambda path: zarr.open_array(store, path=str(path.relative_to(root)), mode="r")
        )
        for field in FIELDS:  # Or a short run would mostly time the opening.
            for patient in range(job.cohort.patients):
                array(field, patient)

    async def gather(wanted: list[tuple[Any, Any]]) -> list[np.ndarray]:
        return await asyncio.gather(
            *(array.async_array.getitem(region) for array, region in wanted)
        )

    run = asyncio.new_event_loop().run_until_complete
    return lambda requests: run(gather([(array(f, p), region) for f, p, region in requests]))


def zarrs(job: Job) -> Reader:
    from zarr import config

    # Strict, or it would fall back to zarr-python's pipeline without a word.
    pipeline = {"path": "zarrs.ZarrsCodecPipeline", "strict": True, "validate_checksums": False}
    config.set({f"codec_pipeline.{name}": value for name, value in pipeline.items()})
    return zarr(job)


def tensorstore(job: Job) -> Reader:
    import tensorstore as ts

    def open_array(path: Path) -> Any:
        spec = {"driver": "zarr3", "kvstore": {"driver": "file", "path": str(path)}}
        return ts.open({**spec, "recheck_cached_data": False}, read=True, context=context).result()

    context, array = ts.Context(), _kept_open(job, open_array)

    def read(requests: Requests) -> Iterable[np.ndarray]:
        with ts.Batch() as batch:
            pending = [array(f, p)[region].read(batch=batch) for f, p, region in requests]
        return (future.result() for future in pending)

    return read


def medrs(job: Job) -> Reader:
    import medrs

    def crop(field: str, patient: int, region: tuple[slice, ...]) -> np.ndarray:
        start, size = zip(
            *((side.start, side.stop - side.start) for side in region[::-1]), strict=True
        )
        path = str(job.cohort.path("nii", field, patient))
        return medrs.load_cropped(path, start, size).to_numpy_native().T

    return lambda requests: (crop(*request) for request in requests)


@cache
def volume_loads() -> Any:
    """The count of `last_volume`'s loads. Workers share it if it is made before they fork."""
    return multiprocessing.Value("q", 0)


def last_volume(job: Job) -> Reader:
    """Loads whole patients and keeps the last, as datasets over .nii.gz commonly do."""
    import nibabel as nib

    cohort, loads, kept = job.cohort, volume_loads(), {}
    if "form" not in job.settings:
        made = {name: [cohort.volume(name, p) for p in range(cohort.patients)] for name in FIELDS}

    def load(patient: int) -> dict[str, np.ndarray]:
        with loads.get_lock():
            loads.value += 1
        if "form" not in job.settings:
            return slow_load(made, cohort.ids[patient])
        paths = {field: cohort.path("nii.gz", field, patient) for field in FIELDS}
        return {field: np.asarray(nib.load(path).dataobj).T for field, path in paths.items()}

    def read(requests: Requests) -> Iterator[np.ndarray]:
        nonlocal kept
        for field, patient, region in requests:
            kept = kept if patient in kept else {patient: load(patient)}
            yield kept[patient][field][region]

    return read


def _kept_open(job: Job, open_file: Callable[[Path], Any]) -> Callable[[str, int], Any]:
    form = job.settings["form"]
    return cache(lambda field, patient: open_file(job.cohort.path(form, field, patient)))


def _in_turn(array: Callable[[str, int], Any]) -> Reader:
    return lambda requests: (array(field, patient)[region] for field, patient, region in requests)


def _mapped(job: Job, map_file: Callable[[Path], np.ndarray]) -> Reader:
    """Views of a memory map, so that the copy into the batch is the only one."""

    def open_file(path: Path) -> np.ndarray:
        volume = map_file(path)
        if not job.work.cold:  # A long run has every page mapped, so a short one must too.
            volume.reshape(-1)[:: mmap.PAGESIZE // volume.itemsize].max()
        return volume

    return _in_turn(_kept_open(job, open_file))


# By the form that each reads, unless a contender's `reader` names another.
READERS: dict[str, Callable[[Job], Reader]] = {
    "npy": npy,
    "nii": nii,
    "b2nd": b2nd,
    "b2nd-3d": b2nd,
    "zarr": zarr,
    "zarrs": zarrs,
    "tensorstore": tensorstore,
    "medrs": medrs,
    "last-volume": last_volume,
}
