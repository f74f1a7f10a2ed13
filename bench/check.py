"""Before any timing: does a contender deliver the same data, or do the same work?"""

from collections.abc import Iterator

import numpy as np

from bench.cohorts import FIELDS
from bench.job import Batch, Job

SAMPLES = 32
_RUN = 16  # A sample counts as changed if so many of its voxels stand in no row of the scan.
# The least and the most of the samples that each augmentation changes, by more than a crop or a
# flip. nnU-Net's recipe changes 79% on average.
_CHANGED = {None: (0, 0), "affine": (0.9, 1), "nnunet": (0.4, 1)}


class Mismatch(Exception):
    """A contender's times cannot be compared with the others'."""


def check(job: Job, batches: Iterator[Batch]) -> None:
    """Take an epoch's first samples, and hold them against the scan that the cohort came from."""
    dtypes = {"image": "float32" if job.work.window else "int16", "label": "uint8"}
    samples = []
    while len(samples) < min(SAMPLES, len(job.cohort.slices)):
        batch = next(batches)
        arrays = {field: np.asarray(_on_cpu(batch[field])) for field in FIELDS}
        for field, array in arrays.items():
            found, wanted = (array.shape[1:], array.dtype.name), ((1, *job.size), dtypes[field])
            if found != wanted:
                raise Mismatch(f"Its {field} is {found}, not {wanted}.")
        samples += zip(arrays["image"][:, 0].copy(), arrays["label"][:, 0].copy(), strict=True)
    if job.work.size or job.work.augment in ("affine", "nnunet"):
        _same_work(job, samples)
    else:
        _same_data(job, samples)


def _on_cpu(array):
    return array.cpu() if hasattr(array, "cpu") else array


def _same_data(job: Job, samples: list[tuple[np.ndarray, np.ndarray]]) -> None:
    for number, (image, label) in zip(job.order().tolist(), samples, strict=False):
        patient, z = job.cohort.slices[number]
        right, right_label = (job.cohort.slice(field, patient, z) for field in FIELDS)
        if job.work.window:
            right = np.interp(right, job.work.window, (0, 1))
        same = np.allclose(image, right, 0, 1e-6)
        if not (same and np.array_equal(label, right_label)):
            raise Mismatch(f"Slice {z} of {job.cohort.ids[patient]} differs from the source.")


def _same_work(job: Job, samples: list[tuple[np.ndarray, np.ndarray]]) -> None:
    """Random draws differ between libraries, so this checks what all draws have in common."""
    low, high = job.work.window
    scans = [scan.clip(low, high) - np.int16(low) for scan in job.cohort.originals("image")]
    values, classes = (
        np.concatenate(volumes, axis=None) for volumes in (scans, job.cohort.originals("label"))
    )
    counts = np.bincount(classes, minlength=256)
    means = np.bincount(classes, values, 256) / np.maximum(counts, 1) / (high - low)
    # A swept cohort's rows are rotations of these, so each is followed by its own start.
    rows = b"".join(
        np.concatenate([scan, scan[..., :_RUN]], axis=-1).astype(np.uint8).tobytes()
        for scan in scans
    )
    changed, errors = [], []
    for image, label in samples:
        if not counts[label].all():
            raise Mismatch("Its labels have gained a class, so they were interpolated.")
        errors.append(image[label > 0] - means[label[label > 0]])
        plane = image[len(image) // 2] if image.ndim == 3 else image
        runs = np.rint(plane[:, : plane.shape[1] // _RUN * _RUN] * (high - low)).reshape(-1, _RUN)
        run = runs[np.count_nonzero(np.diff(runs), axis=1).argmax()].astype(int).astype(np.uint8)
        if len(set(run.tolist())) > _RUN // 2:  # Air would be found whatever was done to it.
            changed.append(run.tobytes() not in rows and run[::-1].tobytes() not in rows)
    if not abs(error := np.concatenate(errors).mean()) < 0.06:
        raise Mismatch(f"Labelled voxels are {error:+.2f} off their classes' mean intensities.")
    least, most = _CHANGED[job.work.augment]
    if not least <= (share := np.mean(changed)) <= most:
        raise Mismatch(f"It changes {share:.0%} of the samples, not {least:.0%} to {most:.0%}.")
