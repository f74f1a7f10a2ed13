"""Calling the user's transforms and hooks, each with its own seeds."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from asyncslice.compat import torch_worker
from asyncslice.dataset.sample_info import SampleInfo, apply_transforms
from asyncslice.engine.config import LoaderConfig
from asyncslice.engine.failure import VolumesWantedError
from asyncslice.engine.messages import Task
from asyncslice.engine.seeding import borrowed_globals, seed_globals
from asyncslice.engine.transform_seeding import OwnGenerators
from asyncslice.grid import Array
from asyncslice.order.keyed_random import digest


class _NoVolume(BaseException):
    """Unwinds a transform, past its own `except Exception`."""


class UserCode:
    """Runs on the worker's main thread alone, since many libraries' transforms need that."""

    def __init__(self, config: LoaderConfig, number: int) -> None:
        self._config = config
        self._number = number
        self._epoch = config.seed, config.epoch
        self._knows_torch = False
        self._find_generators()

    def initialise(self) -> None:
        """Call `worker_init_fn`, which as in torch is for processes only."""
        self._meet_torch()
        if self._config.workers and self._config.worker_init_fn:
            seed_globals(self._worker_key())
            self._config.worker_init_fn(self._number)
            self._find_generators()
            self._meet_torch()

    @contextmanager
    def guard(self) -> Iterator[None]:
        """Wraps a task. In the caller's own process, it protects the caller's generators."""
        if self._config.workers or not self._config.runs_user_code:
            yield
            return
        with borrowed_globals(), self._of_transforms.borrowed(), self._of_collate_fn.borrowed():
            yield

    def transform(
        self, task: Task, position: int, read: Callable[[], Any], volume: Callable[[str], Array]
    ) -> Any:
        """Transform the sample that `read` gives. Only a task with leases may call `volume`."""
        key = digest(task.seed, task.epoch, "sample", position)
        wanted = []

        def refuse(field: str) -> Array:
            wanted.append(field)
            raise _NoVolume

        def attempt() -> Any:
            sample = read()
            seed_globals(key)
            self._of_transforms.seed(key)
            info = SampleInfo(task.epoch, int.from_bytes(key), volume if task.leases else refuse)
            return apply_transforms(self._config.dataset.transforms, sample, info)

        try:
            return self._call(task, attempt)
        finally:
            if wanted:  # Whatever the transform made of the refusal.
                raise VolumesWantedError

    def collate(self, task: Task, read: Callable[[], list[Any]]) -> Any:
        """Call `collate_fn` on the samples that `read` gives."""
        collate_fn = self._config.collate_fn
        assert collate_fn is not None
        key = digest(task.seed, task.epoch, "collate", task.positions[0])

        def attempt() -> Any:
            samples = read()
            seed_globals(key)
            self._of_collate_fn.seed(key)
            return collate_fn(samples if self._config.batched else samples[0])

        return self._call(task, attempt)

    def _call(self, task: Task, attempt: Callable[[], Any]) -> Any:
        """Code that imports torch as it runs finds it unseeded, so it is run once more."""
        if self._epoch != (task.seed, task.epoch):
            self._epoch = task.seed, task.epoch
            self._tell_torch()
        result = attempt()
        return attempt() if self._meet_torch() else result

    def _find_generators(self) -> None:
        self._of_transforms = OwnGenerators(self._config.dataset.transforms)
        self._of_collate_fn = OwnGenerators([self._config.collate_fn])

    def _meet_torch(self) -> bool:
        """Whether torch has been imported since the last look."""
        if self._knows_torch or "torch" not in sys.modules:
            return False
        self._knows_torch = True
        if self._config.workers:
            torch_worker.become_worker()
            self._tell_torch()
        return True

    def _tell_torch(self) -> None:
        config = self._config
        if config.workers and self._knows_torch:
            seed = int.from_bytes(self._worker_key()[:7])
            torch_worker.set_worker_info(self._number, config.workers, seed, config.dataset)

    def _worker_key(self) -> bytes:
        return digest(*self._epoch, "worker", self._config.rank, self._number)
