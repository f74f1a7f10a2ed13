"""A worker's end of its line to the scheduler."""

import math
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from asyncslice.engine.failure import Failure
from asyncslice.engine.messages import Answer, Cancel, Command, SharedArray, WantVolume
from asyncslice.engine.segments import Segment
from asyncslice.grid import Array


class Channel:
    """A worker's commands, and its ways to answer.

    Args:
        receive: Returns the commands that have arrived, and waits for one if it is given True. It
            raises EOFError when the scheduler is gone.
        send: Sends an answer, from any thread.
        status: The sample that each of the worker's threads is working on.
    """

    def __init__(
        self,
        receive: Callable[[bool], list[Command]],
        send: Callable[[Answer], None],
        status: memoryview,
    ) -> None:
        self.send = send
        self.status = status
        self._receive = receive
        self._held_back: list[Any] = []  # They came in the middle of a task.
        self._asking = threading.Lock()

    def commands(self, block: bool) -> list[Command]:
        """Return the commands that have arrived."""
        earlier, self._held_back = self._held_back, []
        return earlier + self._receive(block and not earlier)

    def is_cancelled(self) -> bool:
        """Return whether the task in hand has become needless."""
        self._held_back += self._receive(False)
        return any(isinstance(command, Cancel) for command in self._held_back)

    def ask_for_volume(self, patient: int, field: str) -> Array:
        """Wait for the scheduler to decode a whole field of a store's patient."""
        with self._asking:  # A transform may ask from threads of its own.
            self.send(WantVolume(patient, field))
            while not (
                found := [c for c in self._held_back if isinstance(c, SharedArray | Failure)]
            ):
                self._held_back += self._receive(True)
            self._held_back.remove(reply := found[0])
        if isinstance(reply, Failure):
            raise reply.exception()
        size = math.prod(reply.shape) * np.dtype(reply.dtype).itemsize
        volume: Array = np.ndarray(reply.shape, reply.dtype, Segment(reply.segment).view(size))
        volume.flags.writeable = False
        return volume
