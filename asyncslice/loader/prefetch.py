"""Drawing batches ahead of the caller and keeping them in flight, across the end of an epoch."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from asyncslice.engine.engine import Engine
from asyncslice.engine.failure import Failure
from asyncslice.engine.mailbox import Mailbox
from asyncslice.engine.volume_cache import VolumeCache
from asyncslice.engine.work import Schedule
from asyncslice.errors import AsyncSliceError
from asyncslice.loader.order import Draw, Order
from asyncslice.order.epoch import Epoch

# Batches are drawn this many at a time, since the code for it leaves the cache during each step.
_BURST = 16


class Prefetcher:
    """A window over the batches to come. It serves pass after pass while they follow its guess.

    Attributes:
        draw_error: What the sampler raised. The batches before it are still due.
        looks_ahead: Whether the window may slide on into the next epoch.
    """

    def __init__(
        self, engine: Engine, order: Order, draws: Iterator[Draw], holds_volumes: bool
    ) -> None:
        self.engine = engine
        self.draw_error: Exception | None = None
        self.looks_ahead = False
        self._order = order
        self._ahead = engine.config.ahead
        self._draws: Iterator[Draw] | None = draws
        self._next_epoch: Epoch | None = None
        self._pending: dict[int, Draw] = {}
        self._pending_samples = self._widest = 0
        self._begin_schedule(holds_volumes)

    @property
    def holds_volumes(self) -> bool:
        """Whether each patient is served by one worker, who keeps its whole volumes."""
        return self._schedule.volumes is not None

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
        """Draw further, and put the batch that is wanted now and those ahead of it in flight."""
        if not self.needs_prefetch:
            return
        if self._wants_more(0):
            # Unset meanwhile, so that no pass goes on from draws that Ctrl-C has cut short.
            boundary, guess, self._next_epoch = self._at_boundary(), self._next_epoch, None
            if boundary:
                guess, self._draws = self._order.guess_next_epoch()
            spare = 0 if self._order.sampler.runs_user_code else _BURST
            while self._draws and self._wants_more(spare):
                self._draw(self._draws)
            self._next_epoch = guess
        self._schedule.allowed = self._taken + self._ahead + 1
        if self._pending:
            self.engine.post(self._schedule)

    def peek(self) -> tuple[int, Any] | None:
        """The number and outcome that are due, if they have arrived."""
        due = self.mailbox.peek()
        if due and isinstance(due[1], Failure) and due[1].wants_volumes:
            self.abandon(AsyncSliceError("The pass is scheduled anew, with whole volumes."))
            self._begin_schedule(holds_volumes=True)
            return None
        return due

    def take(self, number: int) -> Draw:
        self.mailbox.remove(number)
        draw = self._pending.pop(number)
        self._pending_samples -= len(draw.request.samples)
        self._taken += 1
        return draw

    def continue_with(self, epoch: Epoch) -> bool:
        """Go on to serve `epoch` from its start, if that is what comes next in the window."""
        if not self.drained or epoch != self._next_epoch or self.mailbox.error:
            return False
        self._next_epoch, self._first = None, self._taken
        self.mailbox.end = math.inf if self._draws else self._taken + len(self._pending)
        return True

    def abandon(self, reason: BaseException) -> None:
        self.engine.abandon(self._schedule, reason)

    def _begin_schedule(self, holds_volumes: bool) -> None:
        config = self.engine.config
        volumes, self._horizon = None, 0
        if holds_volumes:
            workers = max(config.workers, 1)
            volumes = VolumeCache(config.patients_in_memory, workers)
            # Far enough to see a patient's next use in any window, and each worker's next patient.
            largest = int(np.bincount(config.dataset.index.patients).max(initial=0))
            self._horizon = (2 * config.patients_in_memory + workers + 1) * largest
        self._pending = dict(enumerate(self._pending.values()))
        self._first = self._taken = 0
        self.mailbox = Mailbox(config.in_order)
        self.mailbox.end = math.inf if self._draws else len(self._pending)
        self._schedule = Schedule(self.mailbox, volumes)
        self._schedule.requests.extend(draw.request for draw in self._pending.values())

    def _draw(self, draws: Iterator[Draw]) -> None:
        number = self._taken + len(self._pending)
        try:
            draw = next(draws)
        except Exception as error:
            self.draw_error = None if isinstance(error, StopIteration) else error
            self._draws = None
            self.mailbox.end = min(self.mailbox.end, number)
        else:
            self._pending[number] = draw
            self._pending_samples += len(draw.request.samples)
            self._widest = max(self._widest, len(draw.request.samples))
            self._schedule.requests.append(draw.request)

    def _wants_more(self, spare: int) -> bool:
        # One more than goes in flight, so that the last batch is known to be the last.
        batches = self._ahead + 2 + spare
        return len(self._pending) < batches or (
            self._horizon > 0 and self._pending_samples < self._horizon + batches * self._widest
        )

    def _at_boundary(self) -> bool:
        # The guess may be wrong, and must not cost more than the epoch itself.
        long_enough = self.mailbox.end - self._first > self._ahead
        unfinished = self._draws or self._next_epoch or self.draw_error
        return self.looks_ahead and long_enough and not unfinished
