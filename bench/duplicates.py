"""The duplicate-read experiment: how often is each volume loaded, and what does that cost?"""

import math
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

from bench import equality, measure
from bench.job import Cohort, Job, Workload
from bench.trial import run_trial

PATIENTS, SLICES, LOAD_SECONDS = 8, 5, 0.04
WORKERS, BATCH_SIZES = (1, 2, 4, 8), range(1, 9)
SIDES = {"asyncslice": "asyncslice-function", "DataLoader": "last-volume-function"}
_COHORT = Cohort(
    "made up",
    Path(),
    {f"p{number}": SLICES for number in range(PATIENTS)},
    (64, 64),
    {"image": "int16", "label": "uint8"},
)


def run_duplicates(rounds: int) -> dict[str, Any]:
    for name in SIDES.values():
        equality.check(name, _job(4, 3))
    cells = []
    for workers, batch_size in product(WORKERS, BATCH_SIZES):
        job, task = _job(workers, batch_size), partial(_loads_and_times, rounds)
        sides = {side: run_trial(name, job, task) for side, name in SIDES.items()}
        cells.append({"workers": workers, "batch_size": batch_size, **sides})
        loads = ", ".join(f"{side} {found['loads']}" for side, found in sides.items())
        print(f"  {workers} workers, batch {batch_size}: loads by {loads}", flush=True)
    return {"patients": PATIENTS, "slices": SLICES, "load_seconds": LOAD_SECONDS, "cells": cells}


def _job(workers: int, batch_size: int) -> Job:
    workload = Workload(batch_size, shuffle=False, load_seconds=LOAD_SECONDS)
    return Job(_COHORT, workload, {"workers": workers})


def _loads_and_times(rounds: int, loader: Any, job: Job, started: float) -> dict[str, Any]:
    """Sleeps set these times, not the machine's mood, so one process takes all of its rounds."""
    result: dict[str, Any] = measure.loads_per_epoch(1.5 * LOAD_SECONDS, loader, job, started)
    consumer = measure.Consumer(loader, job)
    consumer.window(0, math.inf, len(loader))  # Use up what was loaded ahead during the count.
    windows = [consumer.window(0.15, math.inf, len(loader)) for _ in range(rounds)]
    return result | {"epoch_seconds": [one["seconds"] / one["epochs"] for one in windows]}
