"""How each peer makes a batch's samples: what it reads, and which library augments it.

A pipeline turns (patient, slice) pairs into (image, label) pairs, which have no channel axis.
"""

import math
import random
import threading
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import product
from typing import Any

import cv2
import numpy as np

from bench.cohorts import FIELDS
from bench.job import DEGREES, SCALES, Job, python_loop
from bench.readers import READERS, npy

Keys = list[tuple[int, int]]
Pair = tuple[np.ndarray, np.ndarray]
Pipeline = Callable[[Keys], Iterable[Pair]]

cv2.setNumThreads(0)  # Workers or threads already fill the cores.
# nnU-Net reads a patch this much larger than it needs, to have room for rotating and scaling.
MARGIN = 1.6


def window(image: np.ndarray, limits: tuple[int, int]) -> np.ndarray:
    """Clipping the integers and converting in one OpenCV call is the quickest way found."""
    low, high = limits
    rows = image.clip(np.int16(low), np.int16(high)).reshape(-1, image.shape[-1])
    scaled = cv2.addWeighted(rows, 1 / (high - low), rows, 0, low / (low - high), dtype=cv2.CV_32F)
    return scaled.reshape(image.shape)


def _per_thread(make: Callable[[], Callable]) -> Callable:
    """A function made on first use in each thread, since files and transforms hold state."""
    local = threading.local()

    def call(*arguments: Any, **keywords: Any) -> Any:
        if not hasattr(local, "function"):
            local.function = make()
        return local.function(*arguments, **keywords)

    return call


def region_reader(job: Job) -> Callable[[list[tuple[int, Any]]], Iterator[Pair]]:
    """Reads the image and the label of each (patient, region)."""
    read = _per_thread(partial(READERS[job.settings.get("reader") or job.settings["form"]], job))

    def pairs(wanted: list[tuple[int, Any]]) -> Iterator[Pair]:
        arrays = iter(read([(field, p, region) for p, region in wanted for field in FIELDS]))
        return zip(arrays, arrays, strict=True)

    return pairs


def random_region(job: Job, patient: int, z: int, margin: float = 1) -> tuple[int, Any]:
    """The patient and its slice, a random crop of that, or a patch round it inside the volume."""
    if not job.work.size:
        return patient, z
    sides = job.cohort.sides(patient)[-len(job.size) :]
    sizes = [min(round(size * margin), side) for size, side in zip(job.size, sides, strict=True)]
    starts = [random.randint(0, side - size) for size, side in zip(sizes, sides, strict=True)]
    if len(sizes) == 3:
        starts[0] = min(max(z - sizes[0] // 2, 0), sides[0] - sizes[0])
    box = tuple(slice(start, start + size) for start, size in zip(starts, sizes, strict=True))
    return patient, box if len(box) == 3 else (z, *box)


def plain(job: Job) -> Pipeline:
    read = region_reader(job)

    def samples(keys: Keys) -> Iterator[Pair]:
        for image, label in read([random_region(job, *key) for key in keys]):
            pair = window(image, job.work.window) if job.work.window else image, label
            yield python_loop(pair) if job.work.augment == "python" else pair

    return samples


def opencv(job: Job) -> Pipeline:
    """One warp straight into the output, after windowing only the box that it draws on."""
    read, (height, width) = region_reader(job), job.size

    def samples(keys: Keys) -> Iterator[Pair]:
        draws = [(random.uniform(-DEGREES, DEGREES), random.uniform(*SCALES)) for _ in keys]
        wanted = [
            random_region(job, *key, 2**0.5 * math.sin(math.radians(45 + abs(angle))) / scale)
            for key, (angle, scale) in zip(keys, draws, strict=True)
        ]
        for (image, label), (angle, scale) in zip(read(wanted), draws, strict=True):
            centre = (np.array(image.shape[::-1]) - 1) / 2
            matrix = cv2.getRotationMatrix2D(centre, angle, scale)
            matrix[:, 2] += ((width - 1) / 2, (height - 1) / 2) - centre
            image = window(image, job.work.window)
            yield (
                cv2.warpAffine(image, matrix, (width, height), flags=cv2.INTER_LINEAR),
                cv2.warpAffine(label, matrix, (width, height), flags=cv2.INTER_NEAREST),
            )

    return samples


def albumentations(job: Job) -> Pipeline:
    """It crops first, which is its quickest order, though the corners are then padding."""
    import albumentations

    ranges = {"scale": SCALES, "rotate": (-DEGREES, DEGREES)}
    source = plain(job)
    affine = _per_thread(partial(albumentations.Affine, **ranges, keep_ratio=True, p=1))

    def samples(keys: Keys) -> Iterator[Pair]:
        for image, label in source(keys):
            done = affine(image=image, mask=label)
            yield done["image"], done["mask"]

    return samples


def batchgenerators(job: Job) -> Pipeline:
    """nnU-Net reads a margin for every sample. This reads it only for those that need it."""
    read, recipe = region_reader(job), _Recipe(job)

    def samples(keys: Keys) -> Iterator[Pair]:
        draws = [recipe.draw() for _ in keys]
        wanted = [
            random_region(job, *key, MARGIN if any(draw) else 1)
            for key, draw in zip(keys, draws, strict=True)
        ]
        return map(recipe, read(wanted), draws)

    return samples


class _Recipe:
    """nnU-Net's augmentation in batchgeneratorsv2 with nearest labels, or only its warp."""

    def __init__(self, job: Job) -> None:
        from batchgeneratorsv2.transforms.intensity import brightness, contrast, gamma
        from batchgeneratorsv2.transforms.intensity.gaussian_noise import GaussianNoiseTransform
        from batchgeneratorsv2.transforms.noise.gaussian_blur import GaussianBlurTransform
        from batchgeneratorsv2.transforms.spatial import low_resolution, mirroring, spatial
        from batchgeneratorsv2.transforms.utils.compose import ComposeTransforms
        from batchgeneratorsv2.transforms.utils.random import RandomTransform

        self.window, self.always = job.work.window, job.work.augment == "affine"
        angle, factor = math.pi if len(job.size) == 2 else math.pi / 6, contrast.BGContrast
        move = partial(spatial.SpatialTransform, job.size, 0, False, mode_seg="nearest")
        ranges = {"rotation": (-angle, angle), "scaling": SCALES if self.always else (0.7, 1.4)}
        self.spatial = {
            (turn, scale): move(
                p_rotation=turn, p_scaling=scale, p_synchronize_scaling_across_axes=1, **ranges
            )
            for turn, scale in product((False, True), repeat=2)
        }
        coarsen = low_resolution.SimulateLowResolutionTransform
        chances = [
            (GaussianNoiseTransform((0, 0.1), 1, True), 0.1),
            (GaussianBlurTransform((0.5, 1), p_per_channel=0.5, benchmark=True), 0.2),
            (brightness.MultiplicativeBrightnessTransform(factor((0.75, 1.25)), False), 0.15),
            (contrast.ContrastTransform(factor((0.75, 1.25)), True, False), 0.15),
            (coarsen((0.5, 1), False, True, None, p_per_channel=0.5), 0.25),
            (gamma.GammaTransform(factor((0.7, 1.5)), 1, False, 1, 1), 0.1),
            (gamma.GammaTransform(factor((0.7, 1.5)), 0, False, 1, 1), 0.3),
        ]
        mirror = mirroring.MirrorTransform(tuple(range(len(job.size))))
        rest = [*(RandomTransform(*chance) for chance in chances), mirror]
        self.rest = ComposeTransforms([] if self.always else rest)

    def draw(self) -> tuple[bool, bool]:
        """Whether to rotate, and whether to scale."""
        chance = 1 if self.always else 0.2
        return random.random() < chance, random.random() < chance

    def __call__(self, pair: Pair, draw: tuple[bool, bool]) -> Pair:
        import torch

        arrays = window(pair[0], self.window), pair[1]
        image, label = (torch.from_numpy(array)[None] for array in arrays)
        sample = {"image": image, "segmentation": label}
        done = self.rest(**(self.spatial[draw](**sample) if any(draw) else sample))
        return done["image"][0].numpy(), done["segmentation"][0].numpy()


def monai(job: Job) -> Pipeline:
    """CacheDataset at its quickest: windowed beforehand, never copied, without meta tensors."""
    import torch
    from monai import data, transforms

    data.set_track_meta(False)
    cohort, read, whole = job.cohort, npy(job), len(job.size) == 3

    def load(key: tuple[int, Any]) -> dict[str, Any]:
        image, label = read([(field, *key) for field in FIELDS])
        image = window(image, job.work.window) if job.work.window else image.copy()
        return {"image": torch.from_numpy(image)[None], "label": torch.tensor(label)[None]}

    items = [(p, slice(None)) for p in range(cohort.patients)] if whole else cohort.slices
    position = {key: number for number, key in enumerate(cohort.slices)}
    loading = transforms.Compose([transforms.Lambda(load, track_meta=False)], map_items=False)
    cached = data.CacheDataset(items, loading, copy_cache=False, progress=False)
    augment = _per_thread(
        lambda: transforms.Compose(steps) if (steps := _monai_steps(job)) else dict
    )

    def samples(keys: Keys) -> Iterator[Pair]:
        for patient, z in keys:
            done = augment(cached[patient if whole else position[patient, z]])
            yield done["image"][0].numpy(), done["label"][0].numpy()

    return samples


def _monai_steps(job: Job) -> list[Any]:
    from monai import transforms as t

    both, axes = list(FIELDS), len(job.size)
    crop = [t.RandSpatialCropd(both, job.size)] if job.work.size else []
    affine = partial(t.RandAffined, both, job.size, mode=("bilinear", "nearest"), cache_grid=True)
    if job.work.augment == "affine":
        scales = [tuple(scale - 1 for scale in SCALES)] * axes
        angles = [math.radians(DEGREES)] * (1 if axes == 2 else 3)
        return [*crop, affine(1, angles, scale_range=scales, padding_mode="zeros")]
    if job.work.augment != "nnunet":
        return crop
    angles = [math.pi] if axes == 2 else [math.pi / 6] * 3
    return [
        *crop,
        affine(1 - 0.8**2, angles, scale_range=[(-0.3, 0.4)] * axes, padding_mode="zeros"),
        t.RandGaussianNoised("image", 0.1, std=0.1),
        t.RandGaussianSmoothd("image", (0.5, 1), (0.5, 1), (0.5, 1), prob=0.1),
        t.RandScaleIntensityd("image", 0.25, 0.15),
        t.RandScaleIntensityFixedMeand("image", 0.25, preserve_range=True, prob=0.15),
        t.RandSimulateLowResolutiond(
            "image", 0.125, upsample_mode="bilinear" if axes == 2 else "trilinear"
        ),
        t.RandAdjustContrastd("image", 0.1, (0.7, 1.5), invert_image=True, retain_stats=True),
        t.RandAdjustContrastd("image", 0.3, (0.7, 1.5), retain_stats=True),
        *(t.RandFlipd(both, 0.5, axis) for axis in range(axes)),
    ]


def torchio(job: Job) -> Pipeline:
    """A Queue over memory maps in each worker or thread.

    TorchIO augments whole volumes before it cuts patches, and lacks some of nnU-Net's steps. So
    batchgeneratorsv2 augments its patches.
    """
    import torchio as tio

    def subject(patient: int) -> Any:
        image, label = (job.cohort.path("npy", field, patient) for field in FIELDS)
        image, label = tio.ScalarImage(image, reader=mapped), tio.LabelMap(label, reader=mapped)
        return tio.Subject(image=image, label=label)

    def mapped(path: Any) -> Pair:
        return np.asarray(np.load(path, mmap_mode="c"))[np.newaxis], np.eye(4)

    subjects = tio.SubjectsDataset([subject(patient) for patient in range(job.cohort.patients)])
    take = _per_thread(
        lambda: tio.Queue(subjects, 32, 16, tio.UniformSampler(job.size)).__getitem__
    )
    recipe = _Recipe(job) if job.work.augment else None

    def samples(keys: Keys) -> Iterator[Pair]:
        for patch in (take(0) for _ in keys):
            image, label = (patch[field].numpy()[0] for field in FIELDS)
            if recipe:
                yield recipe((image, label), recipe.draw())
            else:
                yield window(image, job.work.window), label

    return samples
