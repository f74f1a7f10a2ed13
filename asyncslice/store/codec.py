"""One slice to one Zarr chunk and back: Blosc or raw bytes, then a CRC-32C."""

import struct

from google_crc32c import value as crc32c
from numcodecs import blosc

from asyncslice.grid import Array

COMPRESSIONS = ("lz4", "zstd", "none")
CHECKSUM_SIZE = 4
# Decoded size and frame size, from the 16-byte header of a Blosc frame.
_FRAME_SIZES = struct.Struct("<4xI4xI")

# numcodecs would make a multiprocessing lock for Blosc's own thread pool, which we never want.
# That lock fixes the start method for the whole program, and leaks when a worker is killed.
blosc._MUTEX_IS_INIT = True


class DamageError(Exception):
    """Bytes are not what was written. Whoever knows their place turns this into a StoreError."""


def check_chunk(body: memoryview, trailer: bytes | memoryview, expected: int) -> None:
    """Compare a chunk's checksum with the one that follows it, and with the catalog's."""
    computed = crc32c(body)
    if computed.to_bytes(CHECKSUM_SIZE, "little") != trailer:
        raise DamageError("a chunk fails its checksum")
    if computed != expected:
        raise DamageError("a chunk is not the one that the catalog lists")


def decompress_chunk(chunk: bytes, expected: int, out: Array) -> None:
    """Check a Blosc chunk, then decode it into the C-contiguous `out`.

    Blosc notices almost no damage and reads past a short input, so all is checked before it runs.
    """
    body = memoryview(chunk)[:-CHECKSUM_SIZE]
    check_chunk(body, chunk[-CHECKSUM_SIZE:], expected)
    size = len(body)
    if size < _FRAME_SIZES.size or _FRAME_SIZES.unpack_from(body) != (out.nbytes, size):
        raise DamageError("a chunk has the wrong size")
    blosc.decompress(body, out)
