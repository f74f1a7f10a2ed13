"""One pass over a loader, as the caller's side sees it."""

import copy
import time
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import TYPE_CHECKING, Any

from asyncslice.engine.engine import Engine
from asyncslice.engine.failure import Failure
from asyncslice.engine.head_start import HeadStart
from asyncslice.engine.mailbox import Mailbox
from asyncslice.engine.volume_cache import VolumeCache
from asyncslice.engine.work import Request, Schedule
from asyncslice.errors import AsyncSliceError, AsyncSliceWarning, WorkerError
from asyncslice.loader.order import Draw, Order

if TYPE_CHECKING:
    from asyncslice.loader.device import Mover

_BURST = 16
# A head start may be wasted, so an epoch must be this many times as long to get one.
_LONG_EPOCH = 4


@dataclass(frozen=True)
class Pacing:
    """How a pass runs.

    Attributes:
        ahead: How many batches may be in flight besides the one that the caller waits for.
        horizon: How many samples to draw beyond those, for `volumes` to plan with.
        head_start: Whether to begin the next epoch when this one's last batch is delivered.
    """

    ahead: int
    in_order: bool
    timeout: float
    volumes: VolumeCache | None
    horizon: int
    mover: "Mover | None"
    head_start: bool


class Pass:
    """Draws batches ahead, and delivers them. Only `fill` may block."""

    def __init__(self, engine: Engine, order: Order, counts: Counter[str], pacing: Pacing) -> None:
        self._engine = engine
        self._order = order
        self._counts = counts
        self._pacing = pacing
        epoch, self._progress, draws = order.begin()
        self._draws: Iterator[Draw] | None = draws
        self._epoch = epoch
        self._schedule = Schedule(
            epoch.seed, epoch.number, Mailbox(pacing.in_order), pacing.volumes
        )
        self._widest = 0
        self._undelivered: dict[int, Draw] = {}
        self._undelivered_samples = 0
        self._taken = 0
        self._allowed = 0
        self._end = 0
        self._draw_error: Exception | None = None
        self._waiting_since: float | None = None
        self._moving: tuple[int, Any] | None = None
        self.runs_user_code = order.is_users

    @property
    def mailbox(self) -> Mailbox:
        return self._schedule.mailbox

    @property
    def needs_prefetch(self) -> bool:
        """Whether `fill` has something to do."""
        return self._allowed <= self._taken + self._pacing.ahead

    def fill(self) -> None:
        """Draw further, and put the batch that is wanted now and those ahead of it in flight."""
        if self._engine.inherited:
            raise AsyncSliceError(
                "This iterator belongs to the process that forked this one. Iterate over the "
                "loader anew, which starts workers for this process."
            )
        if not self.needs_prefetch:
            return
        requests = []
        # Plans are drawn in bursts, since the code for it is out of the cache after each step.
        spare = 0 if self.runs_user_code or not self._wants_more(0) else _BURST
        while self._draws and self._wants_more(spare):
            try:
                draw = next(self._draws)
            except StopIteration:
                self._draws = None
            except Exception as error:  # The batches before it are still due.
                self._draws, self._draw_error = None, error
            else:
                number = self._taken + len(self._undelivered)
                self._undelivered[number] = draw
                self._undelivered_samples += len(draw.samples)
                self._widest = max(self._widest, len(draw.samples))
                requests.append(Request(number, draw.samples, draw.positions))
        if not self._allowed and not self.mailbox.error:
            self._schedule, requests = self._engine.take_over(self._schedule, requests)
        self._allowed = self._taken + self._pacing.ahead + 1
        if self._undelivered:  # A pass that is over must not displace the next one's head start.
            self._engine.post(self._schedule, requests, self._allowed)

    def is_over(self) -> bool:
        """Whether all has been delivered. Raises what has ended the pass early."""
        if self._undelivered or self._draws:
            if self.mailbox.error:
                raise self.mailbox.error.exception()
            return False
        if not (self._progress.over or self.mailbox.error):
            self._order.commit(self._progress)
            if error := self._draw_error:
                self._draw_error = None
                self.abandon(AsyncSliceError("The sampler has failed."))
                raise error
            self._progress.over = True
        return True

    def seconds_left(self) -> float | None:
        """How long to wait for the next batch. Raises when `timeout` has run out."""
        if not self._pacing.timeout:
            return None
        now = time.monotonic()
        self._waiting_since = self._waiting_since or now
        if self._engine.starting():
            self._waiting_since = now
        if now < self._waiting_since + self._pacing.timeout:
            return self._waiting_since + self._pacing.timeout - now
        activity = self._engine.activity() or "the workers were in worker_init_fn or collate_fn"
        error = WorkerError(
            f"The loader timed out after {self._pacing.timeout:g} s without a batch: {activity}. "
            "Raise timeout if that can take so long. The workers are stopped; the next pass "
            "starts new ones."
        )
        self._order.commit(self._progress)
        self._engine.stop(copy.copy(error))  # Its traceback would keep the loader alive.
        raise error

    def take(self, number: int, outcome: Any) -> Any:
        """Deliver what the mailbox has due. Only this moves the loader's state."""
        while self._engine.notices:
            warnings.warn(self._engine.notices.popleft(), AsyncSliceWarning, stacklevel=3)
        self.mailbox.remove(number)
        draw = self._undelivered.pop(number)
        self._undelivered_samples -= len(draw.samples)
        self._taken += 1
        self._waiting_since = None
        self._order.commit(self._progress)
        if isinstance(outcome, Failure):
            raise outcome.exception()
        mover = self._pacing.mover
        batch = self._move(number, outcome, mover) if mover else outcome
        self._advance(draw)
        self._counts["batches"] += 1
        self._counts["slices"] += len(draw.samples)
        return batch

    def abandon(self, reason: BaseException) -> None:
        """End the pass, and free what it holds."""
        self._moving = None
        self._engine.abandon(self._schedule, reason)

    def _wants_more(self, spare: int) -> bool:
        # One more than goes in flight, so that the last batch is known to be the last.
        batches, horizon = self._pacing.ahead + 2 + spare, self._pacing.horizon
        return len(self._undelivered) < batches or (
            horizon > 0 and self._undelivered_samples < horizon + batches * self._widest
        )

    def _advance(self, draw: Draw) -> None:
        progress = self._progress
        last = not (self._undelivered or self._draws or self._draw_error)
        progress.position = self._end = max(self._end, draw.end)
        progress.scattered = not (self._pacing.in_order or last)
        progress.checkpoint = draw.checkpoint
        if last and self._pacing.head_start and self._taken > _LONG_EPOCH * self._pacing.ahead:
            self._start_next_epoch()
        if last and self.runs_user_code:
            # The sampler may have wound itself back on running out, so it is saved as it is now.
            now = self._order.checkpoint()
            epochs = {"epoch": draw.checkpoint["epoch"], "next_epoch": now["epoch"]}
            progress.checkpoint = {**now, **epochs, "finished": True}

    def _start_next_epoch(self) -> None:
        epoch = replace(self._epoch, number=self._epoch.number + 1)
        draws = islice(self._order.preview(epoch), self._pacing.ahead)

        def plan() -> list[Request]:
            return [Request(n, draw.samples, draw.positions) for n, draw in enumerate(draws)]

        schedule = Schedule(epoch.seed, epoch.number, Mailbox(self._pacing.in_order), None)
        self._engine.start_early(HeadStart(schedule, plan))

    def _move(self, number: int, batch: Any, mover: "Mover") -> Any:
        moving, self._moving = self._moving, None
        moved = mover.finish(moving[1] if moving and moving[0] == number else mover.start(batch))
        following = self.mailbox.peek()
        if following and not isinstance(following[1], Failure):
            self._moving = following[0], mover.start(following[1])
        return moved
