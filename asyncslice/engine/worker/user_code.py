"""Calling the user's transforms and hooks, each with its own seeds."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from asyncslice.dataset.sample_info import SampleInfo, apply_transforms
from asyncslice.engine.messages import Setup, Task
from asyncslice.engine.seeding import borrowed_globals, seed_globals
from asyncslice.engine.transform_seeding import own_generators
from asyncslice.grid import Array
from asyncslice.order.keyed_random import digest


class UserCode:
    """Runs on the worker's main thread alone, since many libraries' transforms need that."""

    def __init__(self, setup: Setup, number: int) -> None:
        self._setup = setup
        self._number = number
        self._key = digest(setup.seed, "worker", setup.rank, number)
        self._generators = own_generators(setup.dataset.transforms)
        self._torch_info: Any = None
        self._knows_torch = False

    def initialise(self) -> None:
        """Call `worker_init_fn`, which as in torch is for processes only."""
        self._meet_torch()
        if self._setup.workers and self._setup.worker_init_fn:
            seed_globals(self._key)
            with self._as_torch_worker():
                self._setup.worker_init_fn(self._number)
            self._generators = own_generators(self._setup.dataset.transforms)
            self._meet_torch()

    def guard(self) -> AbstractContextManager[None]:
        """Wraps a task. In the caller's own process, it protects the caller's generators."""
        runs_any = self._setup.dataset.transforms or self._setup.collate_fn
        return borrowed_globals() if runs_any and not self._setup.workers else nullcontext()

    def transform(
        self, task: Task, position: int, read: Callable[[], Any], volume: Callable[[str], Array]
    ) -> Any:
        """Transform the sample that `read` gives."""
        key = digest(task.seed, task.epoch, "sample", position)

        def attempt() -> Any:
            sample = read()
            seed_globals(key)
            for place, seed in enumerate(self._generators):
                seed(int.from_bytes(digest(key.hex(), place)[:4]))
            info = SampleInfo(task.epoch, int.from_bytes(key), volume)
            with self._as_torch_worker():
                return apply_transforms(self._setup.dataset.transforms, sample, info)

        return self._seeded(attempt)

    def collate(self, task: Task, read: Callable[[], list[Any]]) -> Any:
        """Call `collate_fn` on the samples that `read` gives."""
        collate_fn = self._setup.collate_fn
        assert collate_fn is not None

        def attempt() -> Any:
            samples = read()
            seed_globals(digest(task.seed, task.epoch, "collate", task.positions[0]))
            return collate_fn(samples if self._setup.batched else samples[0])

        return self._seeded(attempt)

    def _seeded(self, attempt: Callable[[], Any]) -> Any:
        """Code that imports torch as it runs finds it unseeded, so it is run once more."""
        result = attempt()
        return attempt() if self._meet_torch() else result

    def _meet_torch(self) -> bool:
        """Whether torch has been imported since the last look."""
        if self._knows_torch or "torch" not in sys.modules:
            return False
        self._knows_torch = True
        if self._setup.workers:
            import torch
            from torch.utils.data._utils.worker import WorkerInfo

            torch.set_num_threads(1)
            self._torch_info = WorkerInfo(
                id=self._number,
                num_workers=self._setup.workers,
                seed=int.from_bytes(self._key[:7]),
                dataset=self._setup.dataset,  # type: ignore[arg-type]
            )
        return True

    @contextmanager
    def _as_torch_worker(self) -> Iterator[None]:
        """Let `get_worker_info()` answer. Not in `collate_fn`, where torch would fill /dev/shm."""
        if self._torch_info is None:
            yield
            return
        module: Any = sys.modules["torch.utils.data._utils.worker"]
        module._worker_info = self._torch_info
        try:
            yield
        finally:
            module._worker_info = None
