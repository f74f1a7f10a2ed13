"""A loader's running parts: its engine and its present pass."""

import importlib
import os
import threading
import weakref
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numpy as np

from asyncslice.engine.delivery import Delivery
from asyncslice.engine.engine import Engine
from asyncslice.engine.messages import Setup
from asyncslice.engine.transform_seeding import asks_for_volumes
from asyncslice.engine.volume_cache import VolumeCache
from asyncslice.errors import AsyncSliceError, UsageError
from asyncslice.loader.order import Order
from asyncslice.loader.passes import Pacing, Pass

STATS = ("slices", "batches", "bytes_read", "volumes_loaded", "wait_seconds", "worker_deaths")


@dataclass(frozen=True)
class Settings:
    """The loader's options that the running parts need."""

    context: Any
    persistent: bool
    prefetch_factor: int
    patients_in_memory: int
    in_order: bool
    timeout: float
    tensors: bool
    pin_memory: bool
    device: Any


class Runtime:
    """Starts the engine for the first pass, and again if it has stopped. Copies start idle."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter(dict.fromkeys(STATS, 0))
        self.closed = False
        self._engine: Engine | None = None
        self._stop_when_dropped: weakref.finalize[..., Runtime] | None = None
        self._pass: Pass | None = None
        self._volumes_asked = False
        self._locks = {os.getpid(): threading.RLock()}

    def __reduce__(self) -> tuple[Any, ...]:
        return Runtime, ()

    def begin(self, order: Order, make_setup: Callable[[], Setup], settings: Settings) -> Pass:
        """Start a pass, which ends the one before. This may take seconds."""
        with self._lock():
            if self.closed:
                raise UsageError("The loader is closed. Make a new one, or enter it with `with`.")
            self.end_pass("a newer one of the same loader began")
            if settings.tensors:
                importlib.import_module("torch")
            engine, setup = self._engine, make_setup()
            if not (engine and engine.alive and settings.persistent and _same_hooks(engine, setup)):
                engine = self._restart(setup, settings)
            if self.closed:  # By a signal handler, on this very thread.
                engine.close()
            self._pass = Pass(engine, order, self.counts, self._pacing(engine, order, settings))
            return self._pass

    def end_pass(self, reason: str) -> None:
        if self._pass:
            self._pass.abandon(
                AsyncSliceError(
                    f"This iterator has ended, because {reason}. A loader serves one pass at a "
                    "time: make a second loader to iterate twice at once."
                )
            )

    def close(self) -> None:
        self.closed = True
        with self._lock():
            if self._engine:
                self._engine.close()

    def _lock(self) -> AbstractContextManager[bool]:
        """One per process, since a fork may copy a lock that another thread holds."""
        return self._locks.setdefault(os.getpid(), threading.RLock())

    def _restart(self, setup: Setup, settings: Settings) -> Engine:
        if self._engine and self._stop_when_dropped:
            self._engine.close()
            self._stop_when_dropped.detach()
        pin = None
        if settings.pin_memory or settings.device is not None:
            from asyncslice.loader.device import pinner  # It imports torch.

            pin = pinner(settings.pin_memory, settings.device)
        # In the caller's process, users' code shares the global generators with the caller. So it
        # runs only while the caller waits for it.
        shares_globals = not setup.workers and (setup.dataset.transforms or setup.collate_fn)
        ahead = 0 if shares_globals else settings.prefetch_factor * max(setup.workers, 1)
        self._volumes_asked = asks_for_volumes(setup.dataset.transforms)
        delivery = Delivery(ahead, settings.tensors, pin)
        self._engine = Engine(setup, settings.context, delivery, self.counts)
        self._stop_when_dropped = weakref.finalize(self, self._engine.stop)
        self._stop_when_dropped.atexit = False
        return self._engine

    def _pacing(self, engine: Engine, order: Order, settings: Settings) -> Pacing:
        dataset, workers = engine.setup.dataset, max(engine.setup.workers, 1)
        volumes, horizon, mover = None, 0, None
        # The count gives away a transform whose code does not show that it asks for volumes.
        if dataset.source.loads_volumes or self._volumes_asked or self.counts["volumes_loaded"]:
            volumes = VolumeCache(settings.patients_in_memory, workers)
            # Far enough to see a patient's next use in any window, and each worker's next patient.
            largest = int(np.bincount(dataset.index.patients).max(initial=0))
            horizon = (2 * settings.patients_in_memory + workers + 1) * largest
        if settings.device is not None:
            from asyncslice.loader.device import Mover

            mover = Mover(settings.device)
        # Guessing the next epoch must be cheap and have no effect that a user could notice. It
        # starts with the second pass, so a loader that is used once reads nothing in vain.
        costly = volumes or dataset.source.latency_bound or not settings.persistent
        users_code = dataset.transforms or engine.setup.collate_fn or order.is_users
        head_start = self._pass is not None and not (costly or users_code)
        return Pacing(
            engine.delivery.in_flight,
            settings.in_order,
            settings.timeout,
            volumes,
            horizon,
            mover,
            head_start,
        )


def _same_hooks(engine: Engine, setup: Setup) -> bool:
    running = engine.setup
    return running.collate_fn is setup.collate_fn and running.worker_init_fn is setup.worker_init_fn
