"""Drawing batches ahead of the caller and keeping them in flight, across the end of an epoch."""

import math
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np

from asyncslice.engine.engine import Engine
from asyncslice.engine.failure import Failure
from asyncslice.engine.mailbox import Mailbox
from asyncslice.engine.volume_cache import VolumeCache
from asyncslice.engine.work import Request, Schedule
from asyncslice.errors import AsyncSliceError
from asyncslice.loader.order import Draw, Order
from asyncslice.order.epoch import Epoch

# Batches are drawn this many at a time, since the code for it leaves the cache during each step.
_BURST = 16
_LARGEST_BUNDLE = 32
# An epoch that nothing follows fills the window this often. With larger bundles, workers would idle
# at its end, and much of it would go into pages that are touched for the first time.
_WINDOWS_PER_EPOCH = 8


class Prefetcher:
    """A window over the batches to come. It serves pass after pass while they follow its guess.

    If no user code runs, it prefetches into the next epoch, and groups small batches of one shape
    into bundles, since a task costs the same messages whatever its size.

    Attributes:
        draw_error: What the sampler raised. The batches before it are still due.
    """

    def __init__(
        self,
        engine: Engine,
        order: Order,
        epoch: Epoch,
        draws: Iterator[Draw],
        previous: "Prefetcher | None",
    ) -> None:
        config, source = engine.config, engine.config.dataset.source
        self.engine = engine
        self.draw_error: Exception | None = None
        self._order = order
        self._ahead = config.ahead
        self._epoch = epoch
        self._next_epoch: Epoch | None = None
        self._draws: Iterator[Draw] | None = draws
        self._bundles: dict[int, list[Draw]] = {}
        self._ready: deque[tuple[Draw, Any]] = deque()
        self._opened = self._widest = 0
        costly = source.loads_volumes or source.latency_bound
        self._is_unobserved = not (costly or config.runs_user_code or order.sampler.runs_user_code)
        # A loader that is used once reads nothing in vain.
        self._looks_ahead = self._is_unobserved and config.persistent and previous is not None
        self._largest_bundle = 1
        if self._is_unobserved and engine.has_one_shape:
            windows = 1 if self._looks_ahead else _WINDOWS_PER_EPOCH
            self._largest_bundle = min(len(order) // (windows * (self._ahead + 2)), _LARGEST_BUNDLE)
        self._begin_schedule([])

    @property
    def drained(self) -> bool:
        """Whether all of the present epoch has been taken."""
        return self._taken >= self.mailbox.end

    @property
    def needs_prefetch(self) -> bool:
        """Whether `fill` has something to do."""
        return self._schedule.allowed <= self._taken + self._ahead

    @property
    def may_block(self) -> bool:
        """Whether `fill` would run a user's sampler, or shuffle an epoch."""
        return self.needs_prefetch and (self._order.sampler.runs_user_code or self._at_boundary())

    def fill(self) -> None:
        """Draw further, and put the bundle that is wanted now and those ahead of it in flight."""
        if not self.needs_prefetch:
            return
        if self._wants_more():
            # Unset meanwhile, so that no pass goes on from draws that Ctrl-C has cut short.
            boundary, guess, self._next_epoch = self._at_boundary(), self._next_epoch, None
            if boundary:
                guess, self._draws = self._order.guess_next_epoch()
            spare = 0 if self._order.sampler.runs_user_code or not self._taken else _BURST
            while self._draws and (spare > 0 or self._wants_more()):
                spare -= self._draw_bundle(self._draws, guess or self._epoch)
            self._next_epoch = guess
        self._schedule.allowed = self._taken + self._ahead + 1
        if self._bundles:
            self.engine.post(self._schedule)

    def peek(self) -> tuple[Draw, Any] | None:
        """Return the draw that is due and its batch or `Failure`, if that has arrived."""
        if not self._ready and (due := self.mailbox.peek()):
            self._opened, outcome = due
            draws, failed = self._bundles[self._opened], isinstance(outcome, Failure)
            if failed and len(draws) > 1:
                self._retry_singly()
                return None
            self.mailbox.remove(self._opened)
            self._ready.extend(zip(draws, [outcome] if failed else outcome, strict=True))
        return self._ready[0] if self._ready else None

    def take(self) -> None:
        """Move on from what `peek` gave."""
        self._samples_ahead -= len(self._ready.popleft()[0].samples)
        if not self._ready:
            del self._bundles[self._opened]
            self._taken += 1

    def continue_with(self, epoch: Epoch) -> bool:
        """Go on to serve `epoch` from its start, if that is what comes next in the window."""
        if not self.drained or epoch != self._next_epoch or self.mailbox.error:
            return False
        self._epoch, self._next_epoch, self._first = epoch, None, self._taken
        self.mailbox.end = math.inf if self._draws else self._taken + len(self._bundles)
        return True

    def abandon(self, reason: BaseException) -> None:
        self.engine.abandon(self._schedule, reason)
        self._ready = deque()

    def _retry_singly(self) -> None:
        """Ask again for each batch on its own, so that an error comes with the one that has it."""
        self.abandon(AsyncSliceError("The pass is scheduled anew."))
        end = self.mailbox.end
        if end < math.inf:
            self._draws = self._next_epoch = None
        self._largest_bundle, self._looks_ahead = 1, False
        bundles = [bundle for number, bundle in self._bundles.items() if number < end]
        self._begin_schedule([draw for bundle in bundles for draw in bundle])

    def _begin_schedule(self, draws: list[Draw]) -> None:
        config = self.engine.config
        volumes, self._horizon = None, 0
        if config.dataset.source.loads_volumes:
            workers = max(config.workers, 1)
            volumes = VolumeCache(config.patients_in_memory, workers)
            # Far enough to see a patient's next use in any window, and each worker's next patient.
            largest = int(np.bincount(config.dataset.windows.patients).max(initial=0))
            self._horizon = (2 * config.patients_in_memory + workers + 1) * largest
        self._bundles = {}
        self._taken: int = 0
        self._first = self._samples_ahead = 0
        self.mailbox: Mailbox = Mailbox(config.in_order)
        self.mailbox.end = math.inf if self._draws else len(draws)
        self._schedule = Schedule(self.mailbox, volumes)
        for draw in draws:
            self._request([draw], self._epoch)

    def _draw_bundle(self, draws: Iterator[Draw], epoch: Epoch) -> int:
        number = self._taken + len(self._bundles)
        # The first bundles are small, since the caller is waiting for them.
        most, room = min(self._largest_bundle, number + 1), self.engine.scheduler.samples_per_task
        bundle: list[Draw] = []
        try:
            while not bundle or (len(bundle) < most and room >= len(bundle[-1].samples)):
                bundle.append(next(draws))
                room -= len(bundle[-1].samples)
        except Exception as error:
            self.draw_error = None if isinstance(error, StopIteration) else error
            self._draws = None
            self.mailbox.end = min(self.mailbox.end, number + 1 if bundle else number)
        if bundle:
            self._request(bundle, epoch)
        return len(bundle)

    def _request(self, bundle: list[Draw], epoch: Epoch) -> None:
        request = Request([], [], [], epoch.seed, epoch.number)
        for draw in bundle:
            request.samples.extend(draw.samples)
            request.positions.extend(draw.positions)
            request.ends.append(len(request.samples))
        self._bundles[self._taken + len(self._bundles)] = bundle
        self._samples_ahead += len(request.samples)
        self._widest = max(self._widest, len(request.samples))
        self._schedule.requests.append(request)

    def _wants_more(self) -> bool:
        # One more than goes in flight, so that the last batch is known to be the last.
        bundles = self._ahead + 2
        return len(self._bundles) < bundles or (
            self._horizon > 0 and self._samples_ahead < self._horizon + bundles * self._widest
        )

    def _at_boundary(self) -> bool:
        # The guess may be wrong, and must not cost more than the epoch itself.
        long_enough = self.mailbox.end - self._first > self._ahead
        unfinished = self._draws or self._next_epoch or self.draw_error
        return self._looks_ahead and long_enough and not unfinished
