"""One pass over a loader, as the caller's side sees it."""

import copy
import time
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from asyncslice.engine.failure import Failure
from asyncslice.errors import AsyncSliceError, WorkerError, warn
from asyncslice.loader.order import Draw, Order, Progress
from asyncslice.loader.prefetch import Prefetcher

if TYPE_CHECKING:
    from asyncslice.loader.device import DeviceTransfer

# What `poll` gives in place of a batch.
OVER, NOT_YET = object(), object()


class Pass:
    """The delivery of one epoch's batches, which moves the loader's state. Not thread-safe."""

    def __init__(
        self,
        prefetcher: Prefetcher,
        order: Order,
        progress: Progress,
        counts: Counter[str],
        transfer: "DeviceTransfer | None",
    ) -> None:
        self._prefetcher = prefetcher
        self._engine = prefetcher.engine
        self._order = order
        self._progress = progress
        self._counts = counts
        self._transfer = transfer
        self._waiting_since: float | None = None
        self._moving: tuple[Draw, Any] | None = None
        self._over = False  # The prefetcher may then be serving a later pass.

    @property
    def may_block(self) -> bool:
        """Whether `fill` may take long, and so is nothing for an event loop's thread."""
        return not self._over and self._prefetcher.may_block

    def fill(self) -> None:
        """Put further batches in flight."""
        if self._engine.inherited:
            raise AsyncSliceError(
                "This iterator belongs to the process that forked this one. Iterate over the "
                "loader anew, which starts workers for this process."
            )
        if not self._over:
            self._prefetcher.fill()

    def poll(self, wake: Callable[[], Any]) -> Any:
        """Return the next batch or OVER; or NOT_YET, and call `wake` when it is worth asking."""
        self.fill()
        prefetcher = self._prefetcher
        if self._over or prefetcher.drained:
            return self._finish()
        mailbox = prefetcher.mailbox
        if mailbox.error:
            raise mailbox.error.exception()
        if due := prefetcher.peek():
            return self._take(*due)
        mailbox.subscribe(wake)
        return NOT_YET

    def seconds_left(self) -> float | None:
        """Return how long to wait for the next batch. Raises when `timeout` has run out."""
        timeout = self._engine.config.timeout
        if not timeout:
            return None
        now, since = time.monotonic(), self._waiting_since
        if since is None or self._engine.workers.starting():
            since = self._waiting_since = now
        if now < since + timeout:
            return since + timeout - now
        error = WorkerError(
            f"The loader timed out after {timeout:g} s without a batch: "
            f"{self._engine.workers.explain_stall()}. Raise timeout if that can take so long. The "
            "workers are ended; the next pass starts new ones."
        )
        self._order.commit(self._progress)
        self._engine.stop(copy.copy(error))  # Its traceback would keep the loader alive.
        raise error

    def abandon(self, reason: BaseException) -> None:
        """End the pass, and free what it holds. The next epoch's first batches are not its own."""
        self._moving = None
        if self._over or self._prefetcher.drained:
            self._over = True
        else:
            self._prefetcher.abandon(reason)

    def _finish(self) -> object:
        if not self._over:
            self._over = True
            self._order.commit(self._progress)
            error, self._prefetcher.draw_error = self._prefetcher.draw_error, None
            if error:
                raise error
            self._progress.over = True
        return OVER

    def _take(self, draw: Draw, outcome: Any) -> Any:
        while notices := self._engine.scheduler.notices:
            warn(notices.popleft())
        self._prefetcher.take()
        self._waiting_since = None
        self._order.commit(self._progress)
        if isinstance(outcome, Failure):
            raise outcome.exception()
        batch = self._move(draw, outcome, self._transfer) if self._transfer else outcome
        self._advance(draw)
        self._counts["batches"] += 1
        self._counts["slices"] += len(draw.samples)
        return batch

    def _advance(self, draw: Draw) -> None:
        progress = self._progress
        last = self._prefetcher.drained and not self._prefetcher.draw_error
        progress.position = max(progress.position, draw.end)
        progress.scattered = not (self._engine.config.in_order or last)
        progress.checkpoint = draw.checkpoint
        if last:
            world_size = self._engine.config.world_size
            progress.checkpoint = self._order.sampler.final_checkpoint(draw.checkpoint, world_size)

    def _move(self, draw: Draw, batch: Any, transfer: "DeviceTransfer") -> Any:
        moving, self._moving = self._moving, None
        started = moving[1] if moving and moving[0] is draw else transfer.start(batch)
        moved = transfer.finish(started)
        following = self._prefetcher.peek()
        if following and not isinstance(following[1], Failure):
            self._moving = following[0], transfer.start(following[1])
        return moved
