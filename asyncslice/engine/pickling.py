"""Pickling users' code for the workers, and their results for the caller.

A class from a script or a notebook travels out by value, but must come back by reference:
cloudpickle would otherwise write the worker's copy over the caller's own class.
"""

import importlib
import io
import pickle
import weakref
from collections.abc import Callable
from types import CodeType
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from asyncslice.compat.pickles import reduce_code
from asyncslice.engine.seeding import global_generators
from asyncslice.engine.segments import Segment, aligned
from asyncslice.grid import Array
from asyncslice.tensors import from_array, is_plain_tensor, to_array

OnBuffer = Callable[[pickle.PickleBuffer], Any] | None

# By their id in the caller's process.
_classes: "weakref.WeakValueDictionary[int, type]" = weakref.WeakValueDictionary()
# Only a worker process has this: the same, the other way round.
_callers_ids: dict[type, int] | None = None


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if type(value) is np.ndarray and not value.flags.forc:  # It would not be a buffer.
            return np.asarray, (np.ascontiguousarray(value),)
        if type(value) is CodeType:
            return reduce_code(value)
        if is_plain_tensor(value):
            return from_array, to_array(value)
        reduced = super().reducer_override(value)
        if reduced is not NotImplemented and issubclass(type(value), type):
            return self.reduce_class(value, reduced)
        return reduced

    def reduce_class(self, cls: type, by_value: Any) -> Any:
        if _callers_ids is None:  # A worker thread shares the caller's classes.
            _classes[id(cls)] = cls
            return _known_class, (id(cls),)
        return (_known_class, (_callers_ids[cls],)) if cls in _callers_ids else by_value


class _ConfigPickler(_Pickler):
    def __init__(self, stream: io.BytesIO, on_buffer: OnBuffer) -> None:
        super().__init__(stream, protocol=5, buffer_callback=on_buffer)
        self.sent: dict[int, type] = {}
        self.generators = {id(found): module for module, found in global_generators().items()}

    def reducer_override(self, value: Any) -> Any:
        # After `from numpy.random import rand`, a worker would draw from a copy that nobody seeds.
        if id(value) in self.generators:
            return _global_generator, (self.generators[id(value)],)
        return super().reducer_override(value)

    def reduce_class(self, cls: type, by_value: Any) -> Any:
        self.sent[id(cls)] = _classes[id(cls)] = cls
        return by_value


def _global_generator(module: str) -> Any:
    importlib.import_module(module)
    return global_generators()[module]


def _known_class(key: int) -> type:
    return _classes[key]


def dump_config(config: Any, on_buffer: OnBuffer = None) -> bytes:
    """Pickle a config for `load_config`. Lambdas and a notebook's functions travel by value."""
    stream = io.BytesIO()
    pickler = _ConfigPickler(stream, on_buffer)
    pickler.dump(config)
    pickler.dump(dict(pickler.sent))
    return stream.getvalue()


def load_config(pickled: bytes, buffers: list[Any]) -> Any:
    """Return the config, whose classes this process will send back by reference."""
    global _callers_ids
    _callers_ids = {}
    unpickler = pickle.Unpickler(io.BytesIO(pickled), buffers=buffers)
    config, classes = unpickler.load(), unpickler.load()
    _classes.update(classes)
    _callers_ids = {cls: key for key, cls in classes.items()}
    return config


def dump_result(value: Any, on_buffer: OnBuffer = None) -> bytes:
    """Pickle a result for plain `pickle.loads`. Arrays and tensors go to `on_buffer`."""
    stream = io.BytesIO()
    _Pickler(stream, protocol=5, buffer_callback=on_buffer).dump(value)
    return stream.getvalue()


def dump_values(value: Any) -> bytes:
    """Pickle a result, several times quicker than `dump_result` if plain pickle can."""
    try:
        return pickle.dumps(value, protocol=5)
    except (pickle.PicklingError, AttributeError, TypeError):
        return dump_result(value)


class Packed(NamedTuple):
    """A pickle, and the (offset, length) of each of its buffers in `size` bytes of a segment."""

    size: int
    pickled: bytes
    spans: list[tuple[int, int]]

    def buffers(self, memory: Array) -> list[Array]:
        """Return what unpickling needs. The object's arrays will be views of `memory`."""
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
    memory = segment.view(size, grow=True)
    for (offset, length), content in zip(spans, contents, strict=True):
        memory[offset : offset + length] = content
    return Packed(size, pickled, spans)
