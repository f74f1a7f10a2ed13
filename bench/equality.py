"""Before any timing: does a contender deliver what nibabel reads?"""

from collections import Counter
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import nibabel as nib
import numpy as np

from bench import measure
from bench.formats import SCANS
from bench.job import Cohort, Job, Sample, made_up_volumes
from bench.trial import run_trial


def check(name: str, job: Job) -> int:
    """End the run unless the contender is right about the same few slices as all others."""
    job = replace(job, only=_chosen(job.cohort), workload=replace(job.workload, cold=False))
    samples = run_trial(name, job, measure.samples)["samples"]
    if not samples:
        raise SystemExit(f"{name} fails the equality check: it delivers nothing.")
    if "slice" in samples[0]:
        delivered = [(str(sample["patient"]), int(sample["slice"])) for sample in samples]
        arrange = Counter if job.workload.shuffle else list
        if arrange(delivered) != arrange(job.keys):
            raise SystemExit(f"{name} fails the equality check: {delivered} is not {job.keys}.")
    volumes = {patient: _volumes(job, patient) for patient in job.slices}
    for sample in samples:
        patient = str(sample["patient"])
        # A sample that names no slice must equal one of its patient's, in all fields at once.
        places = [int(sample["slice"])] if "slice" in sample else range(job.cohort.depths[patient])
        if not any(_equal(job, sample, volumes[patient], z) for z in places):
            raise SystemExit(
                f"{name} fails the equality check: with {job.settings}, slice "
                f"{sample.get('slice', '?')} of {patient} differs from nibabel's."
            )
    return len(samples)


def _chosen(cohort: Cohort) -> dict[str, list[int]]:
    """Twelve slices, from end to end, of the first, the middle and the last patient."""
    patients = list(cohort.depths)
    return {
        patient: np.unique(np.linspace(0, cohort.depths[patient] - 1, 12).astype(int)).tolist()
        for patient in (patients[0], patients[len(patients) // 2], patients[-1])
    }


def _volumes(job: Job, patient: str) -> dict[str, np.ndarray]:
    cohort = job.cohort
    if job.workload.load_seconds:
        return made_up_volumes(cohort, patient)
    return {name: _read(cohort.path(SCANS, patient, name)) for name in cohort.dtypes}


@lru_cache(6)
def _read(path: Path) -> np.ndarray:
    return np.asanyarray(nib.load(path).dataobj).T


def _equal(job: Job, sample: Sample, volumes: dict[str, np.ndarray], z: int) -> bool:
    for name, volume in volumes.items():
        found, expected = sample[name], volume[z][np.newaxis]
        if found.shape != expected.shape:
            return False
        if not job.workload.window:
            # TorchIO, whose samples name no slice, widens unsigned types.
            typed = found.dtype == expected.dtype or "slice" not in sample
            same = typed and np.array_equal(found, expected, equal_nan=True)
        elif name == "image":
            expected = np.interp(expected, job.workload.window, (0, 1))
            same = found.dtype == np.float32 and np.allclose(found, expected, 0, 1e-6, True)
        else:
            same = np.array_equal(found, expected)
        if not same:
            return False
    return True
