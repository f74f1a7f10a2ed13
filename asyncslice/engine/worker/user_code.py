"""Calling the user's transforms and hooks, each with its own seeds."""

import importlib
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

from asyncslice.compat import torch_worker
from asyncslice.compat.imports import after_import
from asyncslice.dataset.sample_info import SampleInfo, apply_transforms
from asyncslice.engine.config import LoaderConfig
from asyncslice.engine.messages import Task
from asyncslice.engine.seeding import borrowed_globals, seed_globals, seed_torch
from asyncslice.engine.transform_seeding import OwnGenerators
from asyncslice.grid import Array
from asyncslice.order.keyed_random import digest


class UserCode:
    """The user's transforms and hooks. They run on one thread alone, as many libraries need."""

    def __init__(self, config: LoaderConfig, number: int) -> None:
        self._config = config
        self._number = number
        self._epoch = config.seed, config.epoch
        self._torch_is_configured = False
        self._find_generators()

    def initialise(self) -> None:
        """Call `worker_init_fn`, which as in torch is for processes only."""
        self._configure_torch()
        if self._config.workers and self._config.worker_init_fn:
            seed_globals(self._worker_key())
            self._config.worker_init_fn(self._number)
            self._find_generators()
            self._configure_torch()

    def guard(self) -> AbstractContextManager[None]:
        """Protect the caller's generators during a task, if that runs in the caller's process."""
        if self._config.workers:
            return nullcontext()
        return borrowed_globals(self._of_transforms.generators + self._of_collate_fn.generators)

    def transform(self, task: Task, place: int, sample: Any, volume: Callable[[str], Array]) -> Any:
        """Apply the dataset's transforms to the sample at a place in the task."""
        key = digest(task.seed, task.epoch, "sample", task.positions[place])
        info = SampleInfo(task.epoch, int.from_bytes(key), volume)
        call = partial(apply_transforms, self._config.dataset.options.transforms, sample, info)
        return self._call_seeded(task, key, self._of_transforms, call)

    def collate(self, task: Task, samples: list[Any]) -> Any:
        """Call `collate_fn` on a batch's samples."""
        assert self._config.collate_fn is not None
        key = digest(task.seed, task.epoch, "collate", task.positions[0])
        call = partial(self._config.collate_fn, samples if self._config.batched else samples[0])
        return self._call_seeded(task, key, self._of_collate_fn, call)

    def _call_seeded(
        self, task: Task, key: bytes, own: OwnGenerators, call: Callable[[], Any]
    ) -> Any:
        if self._epoch != (task.seed, task.epoch):
            self._epoch = task.seed, task.epoch
            self._set_worker_info()
        self._configure_torch()
        seed_globals(key)
        own.seed(key)
        if self._torch_is_configured:
            return call()

        def on_import() -> None:
            self._configure_torch()
            seed_torch(key)

        with after_import("torch", on_import):
            return call()

    def _find_generators(self) -> None:
        self._of_transforms = OwnGenerators(self._config.dataset.options.transforms)
        self._of_collate_fn = OwnGenerators([self._config.collate_fn])

    def _configure_torch(self) -> None:
        """Make torch a worker's, if it has been imported since the last look."""
        if not self._torch_is_configured and "torch" in sys.modules:
            importlib.import_module("torch")  # Waits for another thread's import to end.
            self._torch_is_configured = True
            if self._config.workers:
                torch_worker.become_worker()
                self._set_worker_info()

    def _set_worker_info(self) -> None:
        config = self._config
        if config.workers and self._torch_is_configured:
            seed = int.from_bytes(self._worker_key()[:7])
            torch_worker.set_worker_info(self._number, config.workers, seed, config.dataset)

    def _worker_key(self) -> bytes:
        return digest(*self._epoch, "worker", self._config.rank, self._number)
