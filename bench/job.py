"""What a scenario asks for, and who takes part. Workers import this, so it imports little."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np

from bench.cohorts import Cohort

CORES = len(os.sched_getaffinity(0))
SOFT_TISSUE = (-160, 240)
DEGREES, SCALES = 30, (0.8, 1.25)

Batch = dict[str, Any]
Figures = dict[str, float]


class Skip(Exception):
    """This machine cannot run the contender, for the reason given."""


@dataclass(frozen=True)
class Work:
    """What each batch holds. By default whole slices and labels, in their stored types."""

    cohort: str = "ct512"
    batch: int = 16
    window: tuple[int, int] | None = None  # Images as float32, with this range mapped to 0..1.
    size: tuple[int, ...] | None = None  # Of a random crop, or of a 3D patch.
    augment: Literal["affine", "nnunet", "python"] | None = None
    passes: int = 100  # Over the cohort in one epoch, so that no loader's restart is timed.
    shuffle: bool = True
    step: Literal["sleep", "copy", "unet"] | None = None  # What the loop does with a batch.
    cold: bool = False
    samples: int | None = None  # Cuts the epoch short.

    @property
    def on_gpu(self) -> bool:
        return self.step in ("copy", "unet")


@dataclass(frozen=True)
class Job:
    """One contender's task in one scenario."""

    work: Work
    cohort: Cohort
    settings: dict[str, Any]
    seconds: float  # The least that a round times.

    @property
    def size(self) -> tuple[int, ...]:
        return self.work.size or self.cohort.shape

    def order(self) -> np.ndarray:
        """An epoch's samples, which are the same for all: indices into `cohort.slices`."""
        count, rng = len(self.cohort.slices), np.random.default_rng(0)
        order_of = rng.permutation if self.work.shuffle else np.arange
        return np.concatenate([order_of(count) for _ in range(self.work.passes)])[
            : self.work.samples
        ]


@dataclass(frozen=True)
class Contender:
    """One way to do a scenario's work.

    Attributes:
        kind: Ours, a bound that delivers nothing, or a peer on compressed or uncompressed data.
        build: Makes what the scenario measures, which is mostly an iterable of batches.
        choices: The values of each setting. Tuning tries every combination and keeps the quickest.
            `form` names the copy of the cohort that it reads, and `cohort` another cohort.
        needs: Modules that are imported before the clock starts. If one is missing, it is skipped.
        checkout: Another build of asyncslice, which it runs in place of this one.
    """

    title: str
    kind: Literal["ours", "bound", "compressed", "uncompressed"]
    build: Callable[[Job], Any]
    choices: dict[str, list[Any]] = field(default_factory=dict)
    needs: tuple[str, ...] = ()
    checkout: Path | None = None


@dataclass(frozen=True)
class Scenario:
    """One kind of work, and who is timed at it.

    Attributes:
        group: The table that it appears in.
        contenders: By name. Ratios are given against the first.
        measure: Runs in a contender's own process, and yields the figures of one round at a time.
            Once it ends, the next round gets a new process.
        length: Multiplies the length of a round, where samples are few or differ much in cost.
        rounds: The most that are worth running.
    """

    group: str
    title: str
    work: Work
    contenders: dict[str, Contender]
    measure: Callable[[Contender, Job], Iterator[Figures]]
    length: float = 1
    rounds: int | None = None


def python_loop(sample: Any) -> Any:
    """A stand-in for a transform in pure Python, which holds the GIL."""
    state = 1
    for _ in range(20_000):
        state = (state * 75 + 74) % 65537
    return sample
