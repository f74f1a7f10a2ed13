"""What a contender is asked to do. Workers import this, so it must not import torch."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

Key = tuple[str, int]  # A patient and a slice.
Sample = dict[str, Any]
FOLDERS = {"image": "images", "label": "labels"}


@dataclass(frozen=True)
class Cohort:
    """Scans with one slice shape and one type per field, kept in several formats."""

    name: str
    folder: Path
    depths: dict[str, int]
    shape: tuple[int, int]
    dtypes: dict[str, str]

    def path(self, form: str, patient: str, name: str) -> Path:
        """One field of one patient in one format."""
        if form.startswith("store"):
            return self.folder / form / patient / name / "0"
        return self.folder / form / FOLDERS[name] / f"{patient}.{form.partition('-')[0]}"

    def files(self, form: str) -> list[Path]:
        return [path for path in sorted((self.folder / form).rglob("*")) if path.is_file()]


@dataclass(frozen=True)
class Workload:
    batch_size: int = 16
    shuffle: bool = True
    window: tuple[float, float] | None = None
    transform_seconds: float = 0  # Of pure Python, per sample.
    step_seconds: float = 0  # The consumer's sleep per batch.
    load_seconds: float = 0  # The sleep of a stand-in for a slow disk, per volume.
    cold: bool = False


@dataclass(frozen=True)
class Job:
    cohort: Cohort
    workload: Workload
    settings: dict[str, Any] = field(default_factory=dict)
    only: dict[str, list[int]] | None = None  # The equality check's slices, in place of all.
    transform: Callable[[Sample], Sample] | None = None

    @property
    def slices(self) -> dict[str, list[int]]:
        return self.only or {
            patient: list(range(depth)) for patient, depth in self.cohort.depths.items()
        }

    @property
    def keys(self) -> list[Key]:
        return [(patient, z) for patient, chosen in self.slices.items() for z in chosen]


def python_work(steps: int, sample: Sample) -> Sample:
    """Hold the GIL for a fixed amount of work, which takes longer on a contended core."""
    state = 1
    for _ in range(steps):
        state = (state * 75 + 74) % 65537
    return sample


@cache
def calibrated_transform(seconds: float) -> "partial[Sample]":
    """`python_work` with as many steps as take `seconds` on an undisturbed core."""
    steps, timings = 20_000, []
    for _ in range(200):
        started = time.perf_counter()
        python_work(steps, {})
        timings.append(time.perf_counter() - started)
    return partial(python_work, round(steps * seconds / min(timings)))


def made_up_volumes(cohort: Cohort, patient: str, seconds: float = 0) -> dict[str, np.ndarray]:
    """A patient's random (Z, H, W) volumes, after the wait that a slow disk would cause."""
    time.sleep(seconds)
    rng = np.random.default_rng(list(patient.encode()))
    shape = (cohort.depths[patient], *cohort.shape)
    return {name: rng.integers(0, 100, shape, dtype) for name, dtype in cohort.dtypes.items()}
