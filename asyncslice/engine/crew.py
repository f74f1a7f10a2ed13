"""A loader's workers: started together, and each again when it is needed after its death."""

import time
from collections.abc import Callable
from typing import Any

from asyncslice.engine.links import Link, ProcessLink, ThreadLink
from asyncslice.engine.messages import IDLE, LOADER_THREAD, Answer, Order, Setup, describe
from asyncslice.engine.packing import Packed, pack
from asyncslice.engine.pickling import dump_setup
from asyncslice.engine.segments import OwnedSegment
from asyncslice.errors import UsageError

# Importing torch takes a worker seconds. That is no stall, unless it goes on for this long.
_START_SECONDS = 60


class Crew:
    """Used on the scheduler's thread, though any may call `starting` and `activity`."""

    def __init__(
        self,
        setup: Setup,
        context: Any,
        on_answer: Callable[[int, Answer], None],
        on_death: Callable[[int, str], None],
    ) -> None:
        self.size = max(setup.workers, 1)
        self.failed = False
        self.links: dict[int, Link] = {}
        self._hired_at = time.monotonic()
        self._setup = setup
        self._context = context
        self._on_answer = on_answer
        self._on_death = on_death
        self._packed: tuple[OwnedSegment, Packed] | None = None

    def start(self) -> None:
        if self._setup.workers:
            self._packed = _pack(self._setup)
        for number in range(self.size):
            self._hire(number)

    def send(self, number: int, order: Order) -> None:
        (self.links.get(number) or self._hire(number)).send(order)

    def starting(self) -> bool:
        """Whether a worker is yet to be started, or is still importing."""
        hiring = time.monotonic() < self._hired_at + _START_SECONDS
        links = list(self.links.values())
        return hiring and not (links and all(link.ready for link in links))

    def activity(self, link: Link) -> str:
        """What a worker is doing, or was when it died; empty if it has no sample in hand."""
        dataset = self._setup.dataset
        doings = [
            f"loading {describe(dataset, sample, whole=True)}"
            if thread == LOADER_THREAD
            else f"working on {describe(dataset, sample)}"
            for thread, sample in enumerate(link.status.tolist())
            if sample != IDLE
        ]
        return " and ".join(list(dict.fromkeys(doings))[:4])

    def stop(self) -> None:
        for link in self.links.values():
            link.stop()

    def join(self) -> None:
        while self.links:
            self.links.popitem()[1].join()
        if self._packed:
            self._packed[0].close()

    def _hire(self, number: int) -> Link:
        link: Link
        if self._packed:
            segment, packed = self._packed
            link = ProcessLink(
                number,
                self._setup,
                self._on_answer,
                self._on_death,
                self._context,
                (segment.name, packed),
            )
        else:
            link = ThreadLink(self._setup, self._on_answer)
        self.links[number] = link
        self._hired_at = time.monotonic()
        return link


def _pack(setup: Setup) -> tuple[OwnedSegment, Packed]:
    segment = OwnedSegment()
    try:
        return segment, pack(setup, dump_setup, segment)
    except Exception as error:
        segment.close()
        arguments = {
            "the dataset's transform": setup.dataset.transforms,
            "collate_fn": setup.collate_fn,
            "worker_init_fn": setup.worker_init_fn,
            setup.dataset.source.name: setup.dataset.source,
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
        dump_setup(value)
    except Exception:
        return False
    return True
