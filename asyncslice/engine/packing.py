"""Any object into a segment, and out again with no copy of its arrays and tensors."""

import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from asyncslice.engine.pickling import OnBuffer
from asyncslice.engine.segments import Segment, aligned
from asyncslice.grid import Array


class Packed(NamedTuple):
    """A pickle, and the (offset, length) of each of its buffers in `size` bytes of a segment."""

    size: int
    pickled: bytes
    spans: list[tuple[int, int]]

    def buffers(self, memory: Array) -> list[Array]:
        """What unpickling needs. The object's arrays will be views of `memory`."""
        return [memory[offset : offset + length] for offset, length in self.spans]


def pack(value: Any, dump: Callable[[Any, OnBuffer], bytes], segment: Segment) -> Packed:
    """Pickle `value` with `dump`, and write its buffers into `segment`."""
    buffers: list[pickle.PickleBuffer] = []
    pickled = dump(value, buffers.append)
    contents = [np.frombuffer(buffer.raw(), np.uint8) for buffer in buffers]
    spans, size = [], 0
    for content in contents:
        spans.append((size, content.size))
        size = aligned(size + content.size)
    packed = Packed(size, pickled, spans)
    for target, content in zip(
        packed.buffers(segment.view(size, grow=True)), contents, strict=True
    ):
        target[:] = content
    return packed
