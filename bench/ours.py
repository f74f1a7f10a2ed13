"""asyncslice, through its public interface and with default settings unless a scenario sets one."""

from functools import partial
from typing import Any

import numpy as np

import asyncslice
from asyncslice import AsyncSliceLoader, SliceDataset, augment
from bench.cohorts import FIELDS, slow_load
from bench.job import DEGREES, SCALES, Job, python_loop


def stored(job: Job) -> AsyncSliceLoader:
    return _loader(job, dataset(job))


def mapped_classes(job: Job) -> AsyncSliceLoader:
    """Each class is mapped to itself, which costs what any table does and can be checked."""
    values = np.unique(job.cohort.real("label"))[1:].tolist()
    return _loader(job, dataset(job, classes={value: value for value in values}))


def concatenated(job: Job) -> AsyncSliceLoader:
    """Each patient from a dataset of its own, which opened the store anew."""
    return _loader(
        job, asyncslice.concat([dataset(job, patients=[name]) for name in job.cohort.ids])
    )


def unconverted(job: Job) -> AsyncSliceLoader:
    return _loader(job, SliceDataset.from_files(job.cohort.folder / "nii.gz", **_options(job)))


def slow_function(job: Job) -> AsyncSliceLoader:
    cohort = job.cohort
    volumes = {name: [cohort.volume(name, p) for p in range(cohort.patients)] for name in FIELDS}
    depths = dict.fromkeys(cohort.ids, cohort.depth)
    load = partial(slow_load, volumes)
    return _loader(job, SliceDataset.from_function(load, depths, **_options(job)))


def dataset(job: Job, **options: Any) -> SliceDataset:
    store = job.settings.get("url") or job.cohort.folder / job.settings["form"]
    return SliceDataset(store, **_options(job), **options)


def prepared(job: Job, samples: SliceDataset) -> SliceDataset:
    """The samples in the order that all contenders follow, augmented as the work says."""
    work, samples = job.work, samples.select(job.order())
    if work.augment == "python":
        return samples.map(python_loop)
    if not (work.augment or work.size):
        return samples
    if work.augment == "nnunet":
        return samples.augment(*augment.nnunet())
    steps = [augment.Crop()] if work.size else []
    if work.augment == "affine":
        steps += [augment.Rotate(DEGREES), augment.Scale(*SCALES)]
    return samples.augment(*steps)


def _options(job: Job) -> dict[str, Any]:
    values = {"normalize": job.work.window}
    if not job.work.window:
        values = {"dtypes": {"image": "int16", "label": "uint8"}}
    return values | {"size": job.size if job.work.augment == "nnunet" else job.work.size}


def _loader(job: Job, samples: SliceDataset) -> AsyncSliceLoader:
    names = {"num_workers", "threads_per_worker"}
    options = {name: value for name, value in job.settings.items() if name in names}
    device = "cuda" if job.work.on_gpu else None
    return AsyncSliceLoader(prepared(job, samples), job.work.batch, device=device, **options)
