"""The kernel in plain NumPy: its specification, its oracle, and what runs without a compiler."""

from asyncslice.grid import Array
from asyncslice.read.plan import Codec
from asyncslice.read.reference import delta, lz4
from asyncslice.read.reference.outputs import execute, mark_chunks

__all__ = ["encode", "execute", "mark_chunks"]


def encode(pixels: Array, codec: Codec) -> bytes:
    """Make a frame of Blosc with LZ4, or of delta."""
    return delta.encode(pixels) if codec == Codec.DELTA else lz4.encode(pixels)
