"""Rotated candidates, and two augmented views of a crop, beside MONAI and TorchIO.

The peers hold whole volumes in memory, windowed and resampled beforehand, and crop before they
rotate. That is less work than ours, and leaves their corners empty.
"""

import math
from collections.abc import Callable, Iterator
from itertools import chain, repeat
from typing import Any

import numpy as np

from bench.check import Mismatch
from bench.engines import ENGINES, FEW_THREADS, PROCESSES, _Batches
from bench.job import CORES, DEGREES, SOFT_TISSUE, Batch, Contender, Figures, Job, Scenario, Work
from bench.measure import _consume
from bench.pipelines import _per_thread, window

CANDIDATES = Work(batch=32, window=SOFT_TISSUE, size=(32, 32, 32))
VIEWS = Work(batch=4, window=SOFT_TISSUE, size=(64, 64, 64))
_POINTS, _GAMMA, _NOISE = 20_000, (0.7, 1.5), 0.1

Transform = Callable[[Any], Any]


def points(job: Job) -> np.ndarray:
    """Each candidate's patient, z, y and x, in the middle of the scan, where the body is."""
    cohort, rng = job.cohort, np.random.default_rng(0)
    height, width = cohort.shape
    low = 0, cohort.depth // 4, height // 4, width // 4
    high = cohort.patients, 3 * cohort.depth // 4, 3 * height // 4, 3 * width // 4
    return rng.integers(low, high, (_POINTS, 4))


def ours(job: Job) -> Iterator[Batch]:
    from asyncslice import AsyncSliceLoader, SliceDataset, View, augment

    store = job.cohort.folder / job.settings["form"]
    dataset = SliceDataset(store, fields=["image"], size=job.size, normalize=SOFT_TISSUE)
    if job.work == CANDIDATES:
        ids = job.cohort.ids
        table = [{"patient": ids[p], "x": x, "y": y, "z": z} for p, z, y, x in points(job).tolist()]
        dataset = dataset.with_options(spacing=(1, 1, 1)).at(table, space="voxel")
        loader = AsyncSliceLoader(dataset.augment(augment.Rotate(DEGREES)), job.work.batch)
        return chain.from_iterable(repeat(loader))
    steps = (
        augment.Rotate(DEGREES),
        augment.Flip(),
        augment.Gamma(*_GAMMA),
        augment.Noise(0, _NOISE),
    )
    dataset = dataset.per_patient(_POINTS).augment(augment.Crop())
    loader = AsyncSliceLoader(dataset.views(a=View(*steps), b=View(*steps)), job.work.batch, True)
    batches = chain.from_iterable(repeat(loader))
    return ({"image": batch["a"]["image"], "other": batch["b"]["image"]} for batch in batches)


def _volume(job: Job, patient: int) -> Any:
    """A patient as a windowed (1, Z, H, W) tensor; for candidates at 1 mm."""
    import torch

    stored = np.load(job.cohort.path("npy", "image", patient))
    volume = torch.from_numpy(window(stored, SOFT_TISSUE))[None]
    if job.work == VIEWS:
        return volume
    scale = job.cohort.spacing[::-1]
    return torch.nn.functional.interpolate(volume[None], scale_factor=scale, mode="trilinear")[0]


def monai(job: Job) -> tuple[Any, Callable[[], Transform]]:
    from monai import data
    from monai import transforms as t

    data.set_track_meta(False)
    load = t.Compose([t.Lambda(lambda patient: _volume(job, patient), track_meta=False)])
    cached = data.CacheDataset(range(job.cohort.patients), load, copy_cache=False, progress=False)

    def transform() -> Transform:
        angles = [math.radians(DEGREES)] * 3
        steps = [
            t.RandAffine(1, angles, spatial_size=job.size, padding_mode="zeros", cache_grid=True)
        ]
        if job.work == VIEWS:
            steps += [t.RandFlip(0.5, axis) for axis in range(3)]
            steps += [t.RandAdjustContrast(1, _GAMMA), t.RandGaussianNoise(1, std=_NOISE)]
        return t.Compose(steps)

    return cached, transform


def torchio(job: Job) -> tuple[Any, Callable[[], Transform]]:
    import torchio as tio

    def transform() -> Transform:
        steps = [tio.RandomAffine(0, DEGREES, default_pad_value=0, check_shape=False, copy=False)]
        if job.work == VIEWS:
            steps += [
                tio.RandomFlip((0, 1, 2), copy=False),
                tio.RandomGamma(tuple(map(math.log, _GAMMA)), copy=False),
                tio.RandomNoise(std=(0, _NOISE), copy=False),
            ]
        composed = tio.Compose(steps, copy=False)
        return lambda crop: composed(tio.Subject(image=tio.ScalarImage(tensor=crop))).image.data

    return [_volume(job, patient) for patient in range(job.cohort.patients)], transform


class _PeerBatches(_Batches):
    def __init__(self, library: Callable[[Job], Any], job: Job) -> None:
        super().__init__(library, job)
        self.volumes, transform = self.pipeline
        self.transform, self.order = _per_thread(transform), points(job)

    def __getitem__(self, number: int) -> Batch:
        job, size = self.job, np.array(self.job.size)
        rows = self.order[number * job.work.batch :][: job.work.batch]
        names = ("image", "other") if job.work == VIEWS else ("image",)
        batch = {name: self.empty((len(rows), 1, *job.size), "float32") for name in names}
        for row, (patient, *voxel) in enumerate(rows.tolist()):
            volume = self.volumes[patient]
            if job.work == VIEWS:
                start = np.random.randint(volume.shape[1:] - size + 1)
            else:
                start = ((np.add(voxel, 0.5)) * job.cohort.spacing[::-1]).astype(int) - size // 2
            crop = volume[:, *map(slice, start, start + size)]
            for array in batch.values():
                np.asarray(array)[row] = self.transform(crop)
        return batch


def _peer(title: str, library: Callable[[Job], Any]) -> Contender:
    choices = {"engine": [*PROCESSES, *FEW_THREADS], "form": ["npy"], "library": [library.__name__]}
    return Contender(title, "uncompressed", peer, choices, (library.__name__,))


def peer(job: Job) -> Iterator[Batch]:
    name, count = job.settings["engine"]
    library = {"monai": monai, "torchio": torchio}[job.settings["library"]]
    return chain.from_iterable(repeat(ENGINES[name](_PeerBatches(library, job), count)))


def check(job: Job, batches: Iterator[Batch]) -> None:
    """Candidates must show their points. Two views must differ, yet show one crop."""
    arrays: dict[str, list[np.ndarray]] = {"image": [], "other": []}
    while len(arrays["image"]) < 64:
        batch = next(batches)
        for name in arrays.keys() & batch.keys():
            arrays[name] += [*np.array(np.asarray(batch[name]))]
    images = np.array(arrays["image"])
    if (images.shape[1:], images.dtype.name) != ((1, *job.size), "float32"):
        raise Mismatch(f"Its samples are {images.dtype} of {images.shape[1:]}.")
    middle = (slice(None), 0, *(slice(side // 2 - 2, side // 2 + 2) for side in job.size))
    found = images[middle].mean(axis=(1, 2, 3))
    if job.work == VIEWS:
        others = np.array(arrays["other"])
        expected, same = (
            others[middle].mean(axis=(1, 2, 3)),
            (images == others).all(axis=(1, 2, 3, 4)),
        )
    else:
        places = points(job)[: len(images)].tolist()
        around = [
            job.cohort.slice("image", p, z)[y - 2 : y + 2, x - 2 : x + 2] for p, z, y, x in places
        ]
        expected, same = window(np.array(around), SOFT_TISSUE).mean(axis=(1, 2)), np.array(False)
    if same.any() or not np.corrcoef(found, expected)[0, 1] > 0.8:
        raise Mismatch("Its samples do not show the places that they should, or are not augmented.")


def measure(contender: Contender, job: Job) -> Iterator[Figures]:
    batches = contender.build(job)
    check(job, batches)
    _consume(batches, None, job.seconds / 2, 8 * CORES)
    while True:
        _consume(batches, None, job.seconds / 10, 1)
        samples, _, seconds, _ = _consume(batches, None, job.seconds, 2 * CORES)
        yield {"rate": samples / seconds}


_CONTENDERS = {
    "lz4": Contender("asyncslice, lz4", "ours", ours, {"form": ["lz4"]}),
    "delta": Contender("asyncslice, delta", "ours", ours, {"form": ["delta"]}),
    "monai": _peer("MONAI CacheDataset", monai),
    "torchio": _peer("TorchIO, in memory", torchio),
}
SCENARIOS = {
    "candidates": Scenario("tasks", "rotated 32³ candidates", CANDIDATES, _CONTENDERS, measure),
    "views": Scenario("tasks", "two 64³ views of a crop", VIEWS, _CONTENDERS, measure),
}
