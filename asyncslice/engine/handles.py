"""The scheduler's hold on one worker: a process, or with `num_workers=0` a thread."""

import asyncio
import os
import signal
import socket
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

import numpy as np
import psutil

from asyncslice.compat.processes import start_deaf_to_interrupts
from asyncslice.engine import seeding
from asyncslice.engine.config import LoaderConfig
from asyncslice.engine.messages import FIRST_READER, IDLE, Answer, Command, Frames, frame
from asyncslice.engine.pickling import Packed
from asyncslice.engine.segments import OwnedSegment, SegmentName
from asyncslice.engine.worker import process
from asyncslice.engine.worker.channel import Channel
from asyncslice.engine.worker.serve import serve

_EXIT_SECONDS = 2
_WATCH_SECONDS = 0.5


class WorkerHandle(ABC):
    """A worker, for the scheduler's thread. Any thread may read `ready` and `status`.

    Attributes:
        ready: Whether the worker has finished starting.
        status: The sample that each of its threads is working on.
    """

    def __init__(
        self, number: int, config: LoaderConfig, on_answer: Callable[[int, Answer], None]
    ) -> None:
        self.number = number
        self.ready = False
        self.status = np.full(FIRST_READER + config.threads, IDLE, np.int64)
        self._on_answer = on_answer
        self._loop = asyncio.get_running_loop()

    def is_suspended(self) -> bool:
        """Return whether the system has stopped the worker."""
        return False

    @abstractmethod
    def send(self, command: Command) -> None:
        """Send the worker a command, without blocking."""

    @abstractmethod
    def stop(self) -> None:
        """Begin to end the worker."""

    @abstractmethod
    def join(self) -> None:
        """Wait a bounded time for its end."""


class ProcessHandle(WorkerHandle, asyncio.BufferedProtocol):
    """A worker process. `on_death` is told its number and how it ended."""

    def __init__(
        self,
        number: int,
        config: LoaderConfig,
        on_answer: Callable[[int, Answer], None],
        on_death: Callable[[int, str], None],
        packed: tuple[SegmentName, Packed],
    ) -> None:
        super().__init__(number, config, on_answer)
        self._on_death = on_death
        self._frames = Frames()
        self._transport: asyncio.WriteTransport | None = None
        self._unsent: list[bytes] = []
        self._stopped = False
        self._status_segment = OwnedSegment()
        size = self.status.nbytes
        self.status = self._status_segment.view(size, grow=True)[:size].view(np.int64)
        self.status[:] = IDLE
        self._line, their_line = socket.socketpair()
        self._lifeline, their_lifeline = socket.socketpair()
        process.close_in_children(self._line, self._lifeline)
        self._process = config.context.Process(
            target=process.main,
            args=(number, their_line, their_lifeline, (self._status_segment.name, size), packed),
            name=f"{process.WORKER_NAME}-{number}",
            daemon=True,
        )
        # multiprocessing's own start methods ignore this.
        self._process.env = {name: os.environ.get(name, "1") for name in process.THREAD_LIMITS}
        with their_line, their_lifeline:
            try:
                start_deaf_to_interrupts(self._process)
            except BaseException:
                self._release()
                raise
        self._connecting = self._loop.create_task(
            self._loop.create_connection(lambda: self, sock=self._line)
        )
        self._watching = self._loop.call_later(_WATCH_SECONDS, self._watch)

    def is_suspended(self) -> bool:
        with suppress(psutil.Error):
            status = psutil.Process(self._process.pid).status()
            return status in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
        return False

    def send(self, command: Command) -> None:
        if self._transport is None:
            self._unsent.append(frame(command))
        elif not self._transport.is_closing():
            self._transport.write(frame(command))

    def stop(self) -> None:
        self._stopped = True
        # A worker has nothing to save, and may be stuck in anything.
        if self._process.exitcode is None:
            with suppress(OSError):
                os.kill(self._process.pid, getattr(signal, "SIGKILL", signal.SIGTERM))
        self._connecting.cancel()
        self._watching.cancel()
        if self._transport is not None:
            self._transport.abort()

    def join(self) -> None:
        # Joining waits for a pipe to close, which a child of the worker may hold open.
        deadline = time.monotonic() + _EXIT_SECONDS
        while self._process.exitcode is None and time.monotonic() < deadline:
            self._process.join(0.01)
        self._process.join(0)  # Only this takes it off multiprocessing's list.
        self._release()

    def connection_made(self, transport: Any) -> None:
        self._transport = transport
        transport.write(b"".join(self._unsent))
        self._unsent.clear()

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._frames.inbox

    def buffer_updated(self, nbytes: int) -> None:
        for answer in self._frames.received(nbytes):
            self._on_answer(self.number, answer)

    def connection_lost(self, exc: Exception | None) -> None:
        if self._stopped:
            return
        self.stop()
        self.join()
        self._on_death(self.number, _cause(self._process.exitcode))

    def _watch(self) -> None:
        """Notice a death that the socket hides, because a child of the worker has a copy of it."""
        if self._process.exitcode is None:
            self._watching = self._loop.call_later(_WATCH_SECONDS, self._watch)
        else:
            self.connection_lost(None)

    def _release(self) -> None:
        self.status = self.status.copy()
        self._status_segment.close()
        self._line.close()
        self._lifeline.close()


def _cause(exit_code: int | None) -> str:
    if exit_code is None or exit_code >= 0:
        return f"exit code {exit_code}"
    try:
        return signal.Signals(-exit_code).name
    except ValueError:
        return f"signal {-exit_code}"


class ThreadHandle(WorkerHandle):
    """A worker thread, which serves as a process would."""

    def __init__(self, config: LoaderConfig, on_answer: Callable[[int, Answer], None]) -> None:
        super().__init__(0, config, on_answer)
        self._commands: SimpleQueue[Command | None] = SimpleQueue()
        self._thread = threading.Thread(
            target=serve,
            args=(lambda: config, 0, Channel(self._receive, self._answer, self.status.data)),
            name=process.WORKER_NAME,
            daemon=True,
        )
        self._thread.start()

    def send(self, command: Command) -> None:
        self._commands.put(command)

    def stop(self) -> None:
        self._commands.put(None)

    def join(self) -> None:
        self._thread.join(_EXIT_SECONDS)
        if self._thread.is_alive():
            seeding.forget_borrower()

    def _receive(self, block: bool) -> list[Command]:
        commands: list[Command] = []
        with suppress(Empty):
            while (command := self._commands.get(block and not commands)) is not None:
                commands.append(command)
            self._commands.put(None)  # A transform may swallow the error.
            raise EOFError
        return commands

    def _answer(self, answer: Answer) -> None:
        with suppress(RuntimeError):  # The loop is closed.
            self._loop.call_soon_threadsafe(self._on_answer, 0, answer)
