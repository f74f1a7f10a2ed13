"""MONAI and TorchIO. Both draw their own random slices, so their samples name none.

They read (Z, H, W) .npy files. From NIfTI they would spend most of their time transposing.
"""

from typing import Any

import numpy as np

from bench.job import Job, Sample
from bench.loaders import worker_options


def monai_cache(job: Job) -> Any:
    """CacheDataset, MONAI's quickest: all volumes in RAM, never copied, without meta tensors."""
    from monai import data, transforms
    from torch.utils.data import RandomSampler

    data.set_track_meta(False)
    names, crops = list(job.cohort.dtypes), job.settings["slices per volume"]
    steps = [
        transforms.LoadImaged(names, dtype=None, ensure_channel_first=True),
        transforms.RandSpatialCropSamplesd(names, (1, -1, -1), crops),
    ]
    dataset = data.CacheDataset(
        _files(job), transforms.Compose(steps), num_workers=None, copy_cache=False, progress=False
    )

    def collate(items: list[list[Sample]]) -> Sample:
        batch = data.list_data_collate(items)
        return batch | {name: batch[name].squeeze(2) for name in names}

    sampler = RandomSampler(dataset, num_samples=max(len(job.keys) // crops, 1))
    volumes = max(job.workload.batch_size // crops, 1)
    options = worker_options(job)
    return data.DataLoader(
        dataset, batch_size=volumes, sampler=sampler, collate_fn=collate, **options
    )


def torchio_queue(job: Job) -> Any:
    """A Queue of one-slice patches, filled from two volumes at a time."""
    import torch
    import torchio as tio

    kinds = {"image": tio.ScalarImage, "label": tio.LabelMap}
    names, patches = list(job.cohort.dtypes), job.settings["slices per volume"]
    subjects = [
        tio.Subject(files | {name: kinds[name](files[name], reader=_map) for name in names})
        for files in _files(job)
    ]
    sampler = tio.UniformSampler((1, *job.cohort.shape))
    workers = job.settings["workers"]
    queue = tio.Queue(tio.SubjectsDataset(subjects), 2 * patches, patches, sampler, None, workers)

    def collate(items: list[Any]) -> Sample:
        batch = {name: torch.stack([one[name].data[:, 0] for one in items]) for name in names}
        return batch | {"patient": [one["patient"] for one in items]}

    return tio.SubjectsLoader(queue, batch_size=job.workload.batch_size, collate_fn=collate)


def _map(path: Any) -> tuple[np.ndarray, np.ndarray]:
    return np.asarray(np.load(path, mmap_mode="c"))[np.newaxis], np.eye(4)


def _files(job: Job) -> list[dict[str, str]]:
    cohort, form = job.cohort, job.settings["format"]
    return [
        {"patient": p} | {name: str(cohort.path(form, p, name)) for name in cohort.dtypes}
        for p in job.slices
    ]
