"""Any object into a segment, and out again with no copy of its arrays and tensors."""

import io
import pickle
import sys
from types import CodeType
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from asyncslice.engine.segments import Segment, aligned
from asyncslice.engine.tensors import from_array, to_array
from asyncslice.geometry import Array

_NO_FILE = "<dynamic-code>"


class Packed(NamedTuple):
    """A pickle, and the (offset, length) of each of its buffers in `size` bytes of a segment."""

    size: int
    pickled: bytes
    spans: list[tuple[int, int]]


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if type(value) is np.ndarray and not value.flags.forc:  # It would go into the pickle.
            return np.asarray, (np.ascontiguousarray(value),)
        if type(value) is CodeType:  # cloudpickle blanks the file name, which tracebacks need.
            make, parts = self.dispatch_table[CodeType](value)
            return make, tuple(
                value.co_filename if isinstance(p, str) and p == _NO_FILE else p for p in parts
            )
        if _is_plain_tensor(value):
            return from_array, to_array(value)
        return super().reducer_override(value)


def _is_plain_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return (
        torch is not None
        and type(value) is torch.Tensor
        and value.is_cpu
        and value.layout == torch.strided
        and not (value.requires_grad or value.is_quantized or value.__dict__)
    )


def pack(value: Any, segment: Segment) -> Packed:
    """Write `value` into `segment`. Lambdas and a notebook's functions travel by value."""
    buffers: list[pickle.PickleBuffer] = []
    stream = io.BytesIO()
    _Pickler(stream, protocol=5, buffer_callback=buffers.append).dump(value)
    contents = [np.frombuffer(buffer.raw(), np.uint8) for buffer in buffers]
    spans, size = [], 0
    for content in contents:
        spans.append((size, content.size))
        size = aligned(size + content.size)
    memory = segment.view(size, grow=True)
    for (offset, length), content in zip(spans, contents, strict=True):
        memory[offset : offset + length] = content
    return Packed(size, stream.getvalue(), spans)


def unpack(packed: Packed, memory: Array) -> Any:
    """The object, whose arrays are views of `memory`."""
    buffers = [memory[offset : offset + length] for offset, length in packed.spans]
    return pickle.loads(packed.pickled, buffers=buffers)


def dumps(value: Any) -> bytes:
    """A pickle of anything. Plain pickle is tried first because it is several times quicker."""
    try:
        return pickle.dumps(value, protocol=5)
    except (pickle.PicklingError, AttributeError, TypeError):
        return bytes(cloudpickle.dumps(value))
