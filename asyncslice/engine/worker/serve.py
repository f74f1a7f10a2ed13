"""A worker's life: take commands, do the earliest batch first, answer."""

import heapq
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue

from asyncslice.dataset.patient import Volumes
from asyncslice.engine.config import LoaderConfig
from asyncslice.engine.failure import Failure
from asyncslice.engine.messages import (
    IDLE,
    LOADER_THREAD,
    Command,
    Done,
    Drop,
    Load,
    Loaded,
    Ready,
    Task,
    describe,
)
from asyncslice.engine.worker.channel import Channel
from asyncslice.engine.worker.context import WorkerContext
from asyncslice.engine.worker.task import ActiveTask
from asyncslice.engine.worker.user_code import UserCode


def serve(get_config: Callable[[], LoaderConfig], number: int, channel: Channel) -> None:
    """Work until the scheduler is gone."""
    with suppress(EOFError, ConnectionError):
        try:
            doing = "starting a worker"
            config = get_config()
            user_code = UserCode(config, number)
            channel.send(Ready())
            doing = "calling worker_init_fn"
            user_code.initialise()
        except BaseException as error:
            _refuse_all(channel, Failure(error, doing))
        else:
            _Worker(WorkerContext(config, channel, user_code)).run()


def _refuse_all(channel: Channel, failure: Failure) -> None:
    channel.send(Ready(failed=True))
    while True:
        for command in channel.commands(block=True):
            if isinstance(command, Task):
                channel.send(Done(command.id, failure))
            elif isinstance(command, Load):
                channel.send(Loaded(command.lease, failure))
            elif isinstance(command, Drop):
                channel.send(command)


class _Worker:
    def __init__(self, context: WorkerContext) -> None:
        self._context = context
        self._channel = context.channel
        self._tasks: list[tuple[int, int, ActiveTask]] = []
        self._loads: SimpleQueue[tuple[Load, dict[int, Volumes]] | None] = SimpleQueue()

    def run(self) -> None:
        threading.Thread(target=self._load_all, name="asyncslice-loader", daemon=True).start()
        try:
            while True:
                for command in self._channel.commands(block=not self._tasks):
                    self._handle(command)
                if self._tasks:
                    self._channel.send(heapq.heappop(self._tasks)[2].finish())
                    self._context.shared_volume.cache_clear()
        finally:
            self._loads.put(None)
            self._context.readers.close()

    def _handle(self, command: Command) -> None:
        if isinstance(command, Task):
            active = ActiveTask(command, self._context)
            heapq.heappush(self._tasks, (command.batch, command.id, active))
        elif isinstance(command, Load):
            self._loads.put((command, self._context.leases))
        elif isinstance(command, Drop):
            self._context.leases.pop(command.lease, None)
            self._channel.send(command)
        else:
            while self._tasks:
                self._channel.send(self._tasks.pop()[2].cancel())
            # A load in progress ends up in the old dict, and is freed with it.
            self._context.leases.clear()
            self._context.leases = {}

    def _load_all(self) -> None:
        """Load volumes beside the main thread, which goes on serving those that it has."""
        for load, leases in iter(self._loads.get, None):
            if leases is self._context.leases:
                self._channel.send(self._load(load, leases))
            del leases  # Or a cancelled pass's volume would stay until the next load.

    def _load(self, load: Load, leases: dict[int, Volumes]) -> Loaded:
        dataset = self._context.config.dataset
        self._channel.status[LOADER_THREAD] = load.sample
        try:
            patient = self._context.patients.open_anew(dataset.windows.patients.item(load.sample))
            leases[load.lease] = Volumes(patient)
            return Loaded(load.lease, None, patient.held_bytes)
        except BaseException as error:
            doing = f"loading {describe(dataset, load.sample, whole=True)}"
            return Loaded(load.lease, Failure(error, doing))
        finally:
            self._channel.status[LOADER_THREAD] = IDLE
