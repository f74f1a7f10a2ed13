"""NVIDIA DALI's CPU pipeline as a peer for 3D patches.

It is handed each patch's box of the memory map, with a margin only where it rotates or scales. Its
own threads window and augment that.
"""

import random
from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy.spatial.transform import Rotation

from bench.engines import keep_freed_memory
from bench.job import CORES, DEGREES, SCALES, Batch, Job
from bench.pipelines import MARGIN, random_region, region_reader


class Patches:
    """An iterable of batches, in an epoch without end."""

    def __init__(self, job: Job) -> None:
        from nvidia.dali import pipeline_def

        keep_freed_memory()
        self.job, self.read, self.order = job, region_reader(job), job.order()
        options = {"num_threads": CORES, "device_id": None, "prefetch_queue_depth": 2}
        batch = job.work.batch * job.settings["batches_at_once"]
        define = pipeline_def(batch_size=batch, enable_conditionals=True, **options)
        self.pipeline = define(_graph)(self.sample, job)

    def __iter__(self) -> Iterator[Batch]:
        size = self.job.work.batch
        while True:
            images, labels = ([np.asarray(t) for t in field] for field in self.pipeline.run())
            for first in range(0, len(images), size):
                yield {
                    "image": np.stack(images[first : first + size])[:, None, ..., 0],
                    "label": np.stack(labels[first : first + size])[:, None, ..., 0],
                }

    def sample(self, info: Any) -> list[np.ndarray]:
        """Return a box of the image and of the label, a matrix into it, and whether that moves."""
        job, linear = self.job, _random_matrix(self.job)
        patient, z = job.cohort.slices[self.order[info.idx_in_epoch % len(self.order)]]
        moves = not np.array_equal(linear, np.eye(3))
        ((image, label),) = self.read([random_region(job, patient, z, MARGIN if moves else 1)])
        shift = (image.shape[::-1] - linear @ job.size[::-1]) / 2
        matrix = np.column_stack([linear, shift]).astype(np.float32)
        boxes = [np.ascontiguousarray(box[..., None]) for box in (image, label)]
        return [*boxes, matrix, np.array(moves)]


def _random_matrix(job: Job) -> np.ndarray:
    recipe = job.work.augment == "nnunet"
    chance, scales = (0.2, (0.7, 1.4)) if recipe else (1 if job.work.augment else 0, SCALES)
    angles = [random.uniform(-DEGREES, DEGREES) for _ in range(3)]
    linear = np.eye(3)
    if random.random() < chance:
        linear = Rotation.from_euler("xyz", angles, degrees=True).as_matrix()
    return linear * (random.uniform(*scales) if random.random() < chance else 1)


def _graph(source: Any, job: Job) -> tuple[Any, Any]:
    from nvidia.dali import fn, types
    from nvidia.dali import math as ops

    layouts = ["DHWC", "DHWC", "", ""]
    image, label, matrix, moves = fn.external_source(source, 4, batch=False, layout=layouts)
    low, high = job.work.window
    image = (
        ops.clamp(image, types.Constant(low).int16(), types.Constant(high).int16()) - float(low)
    ) * (1 / (high - low))
    if moves:  # DALI turns this into a branch for each sample.
        options = {"matrix": matrix, "size": job.size, "fill_value": 0}
        image = fn.warp_affine(image, interp_type=types.INTERP_LINEAR, **options)
        label = fn.warp_affine(label, interp_type=types.INTERP_NN, **options)
    if job.work.augment == "nnunet":
        image = _intensity_steps(image, job.size)
        flips = {axis: fn.random.coin_flip() for axis in ("horizontal", "vertical", "depthwise")}
        image, label = fn.flip(image, **flips), fn.flip(label, **flips)
    return image, label


def _intensity_steps(image: Any, size: tuple[int, ...]) -> Any:
    """nnU-Net's, with their probabilities for one channel."""
    from nvidia.dali import fn, types
    from nvidia.dali import math as ops

    def happens(chance: float) -> Any:
        return fn.random.coin_flip(probability=chance, dtype=types.BOOL)

    def between(low: float, high: float) -> Any:
        return fn.random.uniform(range=(low, high))

    if happens(0.1):
        image = fn.noise.gaussian(image, stddev=between(0, 0.1))
    if happens(0.1):
        image = fn.gaussian_blur(image, sigma=between(0.5, 1))
    if happens(0.15):
        image = image * between(0.75, 1.25)
    if happens(0.15):
        mean, low, high = (
            f(image) for f in (fn.reductions.mean, fn.reductions.min, fn.reductions.max)
        )
        image = ops.clamp((image - mean) * between(0.75, 1.25) + mean, low, high)
    if happens(0.125):
        coarse = between(0.5, 1) * np.float32(size)
        image = fn.resize(fn.resize(image, size=coarse, interp_type=types.INTERP_NN), size=size)
    for chance, sign in ((0.1, -1.0), (0.3, 1.0)):
        if happens(chance):
            image = _gamma(image, sign, between(0.7, 1.5))
    return image


def _gamma(image: Any, sign: float, power: Any) -> Any:
    from nvidia.dali import fn
    from nvidia.dali import math as ops

    mean, low, high = (f(image) for f in (fn.reductions.mean, fn.reductions.min, fn.reductions.max))
    start, span = low if sign > 0 else high, (high - low + 1e-7) * sign
    curved = ops.pow((image - start) / span, power)
    return fn.normalize(curved, epsilon=1e-12) * (sign * fn.reductions.std_dev(image, mean)) + mean
