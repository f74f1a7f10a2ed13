"""A loader's workers: started together, and each again when it is needed after its death."""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from asyncslice.engine.config import LoaderConfig
from asyncslice.engine.handles import ProcessHandle, ThreadHandle, WorkerHandle
from asyncslice.engine.messages import IDLE, LOADER_THREAD, Answer, Command, describe
from asyncslice.engine.pickling import Packed, dump_config, pack
from asyncslice.engine.segments import OwnedSegment
from asyncslice.errors import UsageError

# Importing torch takes a worker seconds. That is no stall, unless it goes on for this long.
_START_SECONDS = 60


class WorkerPool:
    """The workers, for the scheduler's thread. Any may call `starting` or `explain_stall`."""

    def __init__(
        self,
        config: LoaderConfig,
        on_answer: Callable[[int, Answer], None],
        on_death: Callable[[int, str], None],
    ) -> None:
        self.size = max(config.workers, 1)
        self.failed = False
        self.handles: dict[int, WorkerHandle] = {}
        self._started_at = time.monotonic()
        self._config = config
        self._on_answer = on_answer
        self._on_death = on_death
        self._packed: tuple[OwnedSegment, Packed] | None = None

    def start(self) -> None:
        if self._config.workers:
            self._packed = _pack(self._config)
        for number in range(self.size):
            self._start_worker(number)

    def send(self, number: int, command: Command) -> None:
        (self.handles.get(number) or self._start_worker(number)).send(command)

    def starting(self) -> bool:
        """Return whether a worker is yet to be started, or is still importing."""
        recent = time.monotonic() < self._started_at + _START_SECONDS
        handles = list(self.handles.values())
        return recent and not (handles and all(handle.ready for handle in handles))

    def activity(self, handle: WorkerHandle) -> str:
        """Return what a worker is doing, or was when it died; empty if it has no sample."""
        dataset = self._config.dataset
        doings = [
            f"loading {describe(dataset, sample, whole=True)}"
            if thread == LOADER_THREAD
            else f"working on {describe(dataset, sample)}"
            for thread, sample in enumerate(handle.status.tolist())
            if sample != IDLE
        ]
        return " and ".join(list(dict.fromkeys(doings))[:4])

    def explain_stall(self) -> str:
        """Return what keeps the workers from answering."""
        config, reasons = self._config, []
        for handle in list(self.handles.values()):
            if handle.is_suspended():
                reasons.append(f"worker {handle.number} was suspended, by a signal or a debugger")
            elif activity := self.activity(handle):
                reasons.append(f"worker {handle.number} was {activity}")
        hooks = {"worker_init_fn": config.worker_init_fn, "collate_fn": config.collate_fn}
        if not reasons and (given := [name for name, hook in hooks.items() if hook]):
            return f"no worker had a sample in hand, so look at {' and '.join(given)}"
        return "; ".join(reasons) or "no worker had a sample in hand; the machine may be overloaded"

    def stop(self) -> None:
        for handle in self.handles.values():
            handle.stop()

    def join(self) -> None:
        while self.handles:
            self.handles.popitem()[1].join()
        if self._packed:
            self._packed[0].close()

    def _start_worker(self, number: int) -> WorkerHandle:
        config, on_answer = self._config, self._on_answer
        if self._packed:
            packed = self._packed[0].name, self._packed[1]
            self.handles[number] = ProcessHandle(number, config, on_answer, self._on_death, packed)
        else:
            self.handles[number] = ThreadHandle(config, on_answer)
        self._started_at = time.monotonic()
        return self.handles[number]


def _pack(config: LoaderConfig) -> tuple[OwnedSegment, Packed]:
    segment = OwnedSegment()
    try:
        return segment, pack(replace(config, context=None), dump_config, segment)
    except Exception as error:
        segment.close()
        arguments = {
            "the dataset's transform": config.dataset.options.transforms,
            "collate_fn": config.collate_fn,
            "worker_init_fn": config.worker_init_fn,
            config.dataset.source.name: config.dataset.source,
        }
        culprit = next((name for name, value in arguments.items() if not _pickles(value)), None)
        if culprit is None:
            raise
        raise UsageError(
            f"Cannot send {culprit} to the workers: {error}. Open files, locks and connections "
            "inside the function, on its first call."
        ) from error


def _pickles(value: Any) -> bool:
    try:
        dump_config(value)
    except Exception:
        return False
    return True
