"""A worker's life: take orders, do the earliest batch first, answer."""

import heapq
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Protocol

from asyncslice.dataset.reading import OpenPatients, Volumes
from asyncslice.engine.failure import Failure
from asyncslice.engine.messages import (
    IDLE,
    LOADER_THREAD,
    Answer,
    Done,
    Drop,
    Load,
    Loaded,
    Order,
    Ready,
    Setup,
    Task,
    describe,
)
from asyncslice.engine.worker.job import Job, Workshop
from asyncslice.engine.worker.readers import Readers
from asyncslice.engine.worker.user_code import UserCode


class Channel(Protocol):
    """A worker's line to the scheduler."""

    def receive(self, block: bool) -> list[Order]:
        """The orders that have arrived. Raises EOFError when the scheduler is gone."""

    def is_cancelled(self) -> bool:
        """Whether the task in hand is known to be needless."""

    def send(self, answer: Answer) -> None:
        """Any thread may call it."""


def serve(
    get_setup: Callable[[], Setup], number: int, channel: Channel, status: memoryview
) -> None:
    """Work until the scheduler is gone."""
    try:
        try:
            doing = "starting a worker"
            setup = get_setup()
            user_code = UserCode(setup, number)
            channel.send(Ready())
            doing = "calling worker_init_fn"
            user_code.initialise()
        except BaseException as error:
            _refuse_all(channel, Failure(error, doing))
        else:
            _Worker(setup, user_code, channel, status).run()
    except (EOFError, ConnectionError):
        return


def _refuse_all(channel: Channel, failure: Failure) -> None:
    channel.send(Ready(failed=True))
    while True:
        for order in channel.receive(block=True):
            if isinstance(order, Task):
                channel.send(Done(order.id, failure))
            elif isinstance(order, Load):
                channel.send(Loaded(order.stay, failure))
            elif isinstance(order, Drop):
                channel.send(order)


class _Worker:
    def __init__(
        self, setup: Setup, user_code: UserCode, channel: Channel, status: memoryview
    ) -> None:
        source = setup.dataset.source
        readers = Readers(setup.threads, source.latency_bound, status)
        patients = OpenPatients(source, setup.dataset.recipe)
        self._shop = Workshop(setup, status, readers, user_code, patients, channel.is_cancelled)
        self._channel = channel
        self._jobs: list[tuple[int, int, Job]] = []
        self._loads: SimpleQueue[tuple[Load, dict[int, Volumes]] | None] = SimpleQueue()

    def run(self) -> None:
        threading.Thread(target=self._load_all, name="asyncslice-loader", daemon=True).start()
        try:
            while True:
                for order in self._channel.receive(block=not self._jobs):
                    self._obey(order)
                if self._jobs:
                    self._channel.send(heapq.heappop(self._jobs)[2].finish())
        finally:
            self._loads.put(None)
            self._shop.readers.close()

    def _obey(self, order: Order) -> None:
        if isinstance(order, Task):
            heapq.heappush(self._jobs, (order.batch, order.id, Job(order, self._shop)))
        elif isinstance(order, Load):
            self._loads.put((order, self._shop.stays))
        elif isinstance(order, Drop):
            self._shop.stays.pop(order.stay, None)
            self._channel.send(order)
        else:
            while self._jobs:
                self._channel.send(self._jobs.pop()[2].cancel())
            # A load in progress ends up in the old dict, and is freed with it.
            self._shop.stays.clear()
            self._shop.stays = {}

    def _load_all(self) -> None:
        """Volumes load beside the main thread, which goes on serving those that it has."""
        while self._load_next():
            pass

    def _load_next(self) -> bool:
        shop, dataset = self._shop, self._shop.setup.dataset
        entry = self._loads.get()
        if entry is None:
            return False
        (stay, sample), stays = entry
        if stays is not shop.stays:
            return True
        shop.status[LOADER_THREAD] = sample
        try:
            stays[stay] = Volumes(shop.patients.open_anew(dataset.index.patients.item(sample)))
            answer = Loaded(stay, None, stays[stay].patient.held_bytes)
        except BaseException as error:
            answer = Loaded(
                stay, Failure(error, f"loading {describe(dataset, sample, whole=True)}")
            )
        shop.status[LOADER_THREAD] = IDLE
        self._channel.send(answer)
        return True
