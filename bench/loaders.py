"""asyncslice, and torch's DataLoader over each peer's reader."""

import multiprocessing
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any

import numpy as np

import asyncslice
from bench.job import Job, Sample, made_up_volumes
from bench.readers import Reader, Requests


def asyncslice_store(job: Job) -> Any:
    store = job.cohort.folder / job.settings["format"]
    return _asyncslice(job, partial(asyncslice.SliceDataset, store, slices=job.only))


def asyncslice_nifti(job: Job) -> Any:
    scans = job.cohort.folder / job.settings["format"]
    return _asyncslice(job, partial(asyncslice.SliceDataset.from_nifti, scans, slices=job.only))


def asyncslice_function(job: Job) -> Any:
    load = partial(made_up_volumes, job.cohort, seconds=job.workload.load_seconds)
    return _asyncslice(job, partial(asyncslice.SliceDataset.from_function, load, job.slices))


def _asyncslice(job: Job, make_dataset: Callable[..., Any]) -> Any:
    work = job.workload
    values = {"normalize": work.window} if work.window else {"dtypes": job.cohort.dtypes}
    # Only the duplicate-read experiment, which varies them for both sides, names the workers.
    workers = {"num_workers": job.settings["workers"]} if "workers" in job.settings else {}
    dataset = make_dataset(transform=job.transform, **values)
    return asyncslice.AsyncSliceLoader(dataset, work.batch_size, work.shuffle, **workers)


class Slices:
    """A map-style dataset. It is handed a batch at a time, for readers that can overlap reads."""

    def __init__(self, make_reader: Callable[[Job], Reader], job: Job) -> None:
        self.make_reader, self.job, self.keys = make_reader, job, job.keys

    @cached_property
    def read(self) -> Reader:
        return self.make_reader(self.job)

    def __len__(self) -> int:
        return len(self.keys)

    def __getitems__(self, indices: list[int]) -> list[Sample]:
        job, keys = self.job, [self.keys[index] for index in indices]
        arrays = iter(self.read([(p, name, z) for p, z in keys for name in job.cohort.dtypes]))
        samples = []
        for patient, z in keys:
            sample = {name: next(arrays)[np.newaxis] for name in job.cohort.dtypes}
            if job.workload.window:
                sample["image"] = _window(sample["image"], *job.workload.window)
            # As text, since each further tensor would cost DataLoader a shared-memory file.
            sample |= {"patient": patient, "slice": str(z)}
            samples.append(job.transform(sample) if job.transform else sample)
        return samples


def _window(image: np.ndarray, low: float, high: float) -> np.ndarray:
    values = image.clip(low, high).astype(np.float32, copy=False)  # Fewer bytes to clip than after.
    values -= low
    values *= 1 / (high - low)
    return values


def worker_options(job: Job) -> dict[str, Any]:
    workers = job.settings["workers"]
    return {"num_workers": workers, "persistent_workers": workers > 0}


def dataloader(make_reader: Callable[[Job], Reader], job: Job) -> Any:
    import torch
    from torch.utils.data import DataLoader

    if threads := job.settings.get("torch threads"):  # Those that stack, if there is no worker.
        torch.set_num_threads(threads)
    work = job.workload
    return DataLoader(
        Slices(make_reader, job), work.batch_size, work.shuffle, **worker_options(job)
    )


class LastVolume:
    """A reader that keeps the last patient's volumes. Each worker has its own."""

    def __init__(self, load: Callable[[str], dict[str, np.ndarray]]) -> None:
        self.load, self.patient, self.volumes = load, "", {}
        self.loads = multiprocessing.Value("q", 0)

    def __call__(self, requests: Requests) -> Iterator[np.ndarray]:
        for patient, name, z in requests:
            if patient != self.patient:
                self.patient, self.volumes = patient, self.load(patient)
                with self.loads.get_lock():
                    self.loads.value += 1
            yield self.volumes[name][z]


def last_volume_nifti(job: Job) -> Any:
    from bench.formats import read_scan

    cohort = job.cohort
    reader = LastVolume(lambda p: {name: read_scan(cohort, p, name) for name in cohort.dtypes})
    return dataloader(lambda _: reader, job)


def last_volume_function(job: Job) -> Any:
    reader = LastVolume(partial(made_up_volumes, job.cohort, seconds=job.workload.load_seconds))
    return dataloader(lambda _: reader, job)


def volumes_loaded(loader: Any) -> int:
    """So far, by all the workers of a loader of whole volumes."""
    if isinstance(loader, asyncslice.AsyncSliceLoader):
        return int(loader.stats["volumes_loaded"])
    return loader.dataset.read.loads.value
