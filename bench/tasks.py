"""Work other than loading. Each task prepares a call, lets it be timed, and checks its result."""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import asyncslice
from bench.check import Mismatch
from bench.cohorts import FIELDS
from bench.job import Figures, Job

Task = Iterator[Callable[[], Any]]


@contextmanager
def convert(job: Job, figures: Figures) -> Task:
    source, compression = job.cohort.folder / job.settings["form"], job.settings["compression"]
    with _scratch(job, figures) as store:
        yield partial(asyncslice.convert, source, store, compression=compression)
        dataset = asyncslice.SliceDataset(store)
        _check_voxels(job, lambda field, p, z: dataset[p * job.cohort.depth + z][field][0])


@contextmanager
def convert_plainly(job: Job, figures: Figures) -> Task:
    """Writes the same arrays with the same codecs, but no statistics, class counts or catalog."""
    import zarr
    from zarr.codecs import BloscCodec, Crc32cCodec

    read = _read_series if job.settings["form"] == "dicom" else _read_nifti

    def run(store: Path) -> None:
        for patient in range(job.cohort.patients):
            for field in _fields(job):
                voxels = read(job, field, patient)
                array = zarr.create_array(
                    store / f"{patient}/{field}",
                    shape=voxels.shape,
                    dtype=voxels.dtype,
                    shards=voxels.shape,
                    chunks=(1, *voxels.shape[1:]),
                    compressors=[
                        BloscCodec(cname="lz4", clevel=9, shuffle="shuffle"),
                        Crc32cCodec(),
                    ],
                    config={"write_empty_chunks": True},  # Spares it the search for blank chunks.
                )
                array[:] = voxels

    with _scratch(job, figures) as store:
        yield partial(run, store)
        _check_voxels(job, lambda field, p, z: zarr.open_array(store / f"{p}/{field}")[z])


@contextmanager
def discover(job: Job, figures: Figures) -> Task:
    found = []
    with _scratch(job, {}) as store:
        source = job.cohort.folder / job.settings["form"]
        yield lambda: found.append(asyncslice.convert(source, store, dry_run=True).patients)
    if found != [job.cohort.patients]:
        raise Mismatch(f"It finds {found[0]} of {job.cohort.patients} patients.")


@contextmanager
def open_stores(job: Job, figures: Figures) -> Task:
    """Opens one store several times over, as that many sites. Nothing is cached between them."""
    store, count, opened = job.cohort.folder / job.settings["form"], job.settings["stores"], []

    def run() -> None:
        sites = {f"site{number}": asyncslice.SliceDataset(store) for number in range(count)}
        # All are kept, or a single store would reuse the last one's memory, which ten cannot.
        opened.append(asyncslice.concat(sites) if count > 1 else sites["site0"])

    run()  # Untimed, since the first call imports modules.
    yield run
    if len(opened[1]) != (wanted := count * len(asyncslice.SliceDataset(store))):
        raise Mismatch(f"It opens {len(opened[1])} slices, not {wanted}.")


@contextmanager
def plan_epoch(job: Job, figures: Figures) -> Task:
    """From an open dataset to its first shuffled batch, with no process to start."""
    dataset = asyncslice.SliceDataset(job.cohort.folder / job.settings["form"])
    with asyncslice.AsyncSliceLoader(dataset, 16, job.settings["shuffle"], num_workers=0) as loader:
        yield lambda: next(iter(loader))


def mixing(job: Job) -> Figures:
    """Distinct patients in a batch, for 100 patients of 60 to 300 slices, over five epochs."""
    from asyncslice.order.epoch import Epoch, Ranks, exact_order, window_order

    patients = np.repeat(np.arange(100), np.linspace(60, 300, 100).astype(int))
    window, size, counts = job.settings["window"], job.work.batch, []
    for epoch in (Epoch(0, number, Ranks()) for number in range(5)):
        order = (
            window_order(patients, window, epoch) if window else exact_order(len(patients), epoch)
        )
        batches = patients[order[: len(order) // size * size]].reshape(-1, size)
        counts += [len(set(batch)) for batch in batches.tolist()]
    return {"patients": float(np.mean(counts))}


def _read_nifti(job: Job, field: str, patient: int) -> np.ndarray:
    import nibabel as nib

    scan = nib.as_closest_canonical(nib.load(job.cohort.path("nii.gz", field, patient)))
    return np.asanyarray(scan.dataobj).T


def _read_series(job: Job, field: str, patient: int) -> np.ndarray:
    import SimpleITK

    folder = job.cohort.folder / "dicom" / job.cohort.ids[patient]
    reader = SimpleITK.ImageSeriesReader()
    reader.SetFileNames(reader.GetGDCMSeriesFileNames(str(folder)))
    return SimpleITK.GetArrayFromImage(reader.Execute())


def _fields(job: Job) -> list[str]:
    return ["image"] if job.settings["form"] == "dicom" else list(FIELDS)


@contextmanager
def _scratch(job: Job, figures: Figures) -> Iterator[Path]:
    """The path of a store to write, whose size is noted before it is deleted."""
    os.sync()  # Or this contender would wait for the writes of the one before.
    with tempfile.TemporaryDirectory(dir=job.cohort.folder) as folder:
        yield Path(folder) / "out.zarr"
        files = [path for path in Path(folder).rglob("*") if path.is_file()]
        figures["disk_mb"] = sum(path.stat().st_size for path in files) / 1e6


def _check_voxels(job: Job, read: Callable[[str, int, int], np.ndarray]) -> None:
    cohort = job.cohort
    for patient in range(cohort.patients):
        for z in (0, cohort.depth // 2, cohort.depth - 1):
            for field in _fields(job):
                if not np.array_equal(read(field, patient, z), cohort.slice(field, patient, z)):
                    raise Mismatch(f"Slice {z} of {cohort.ids[patient]} differs from the source.")
