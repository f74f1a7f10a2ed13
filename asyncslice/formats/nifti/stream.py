"""A file's bytes, decompressed according to its content and not its name."""

import bz2
import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import cast

import numpy as np
from isal import igzip, isal_zlib

from asyncslice.errors import ConversionError
from asyncslice.grid import Array

_GZIP, _BZIP2 = b"\x1f\x8b", b"BZh"
_DEFLATE_GREATEST_RATIO = 1032
_STEP = 1 << 20
_InflateError = cast(type[Exception], isal_zlib.error)
COPY_AGAIN = "Download or copy it again."


def read_start(path: Path, size: int) -> bytes:
    """The first bytes of the content; fewer only if there are no more."""
    with _open(path) as stream:
        return stream.read(size)


def check_capacity(path: Path, needed: int) -> None:
    """Refuse a file that cannot hold `needed` bytes, without decompressing it."""
    with _explained(path):
        signature, size = _signature(path), path.stat().st_size
    if signature.startswith(_GZIP):
        if needed > size * _DEFLATE_GREATEST_RATIO:
            raise _too_short(path, needed, f"only {size:,} compressed bytes")
    elif signature != _BZIP2 and needed > size:
        raise _too_short(path, needed, f"only {size:,}")


def read_range(path: Path, offset: int, size: int) -> Array:
    """Bytes of the content. The stream is read to its end, where gzip keeps its checksum."""
    if not _vouches_for(path, offset + size):
        with _open(path) as stream:
            length = _drain(stream)
        if length < offset + size:
            raise _too_short(path, offset + size, f"only {length:,}")
    data = np.empty(size, np.uint8)
    with _open(path) as stream:
        stream.seek(offset)
        filled = 0
        while filled < size and (count := stream.readinto(data.data[filled : filled + _STEP])):
            filled += count
        if filled < size:
            raise _too_short(path, offset + size, f"only {offset + filled:,}")
        _drain(stream)
    return data


def _vouches_for(path: Path, length: int) -> bool:
    """Whether the file itself confirms a length, so that it is safe to allocate that much."""
    with _explained(path), path.open("rb") as file:
        signature = file.read(3)
        if not signature.startswith(_GZIP):
            return signature != _BZIP2 and path.stat().st_size >= length
        file.seek(-4, io.SEEK_END)
        return int.from_bytes(file.read(4), "little") == length % 2**32


def _drain(stream: io.BufferedIOBase) -> int:
    return sum(map(len, iter(lambda: stream.read(_STEP), b"")))


def _signature(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(3)


@contextmanager
def _open(path: Path) -> Iterator[io.BufferedIOBase]:
    with _explained(path):
        signature = _signature(path)
        opener = igzip.open if signature[:2] == _GZIP else bz2.open if signature == _BZIP2 else open
        with opener(path, "rb") as stream:
            yield cast(io.BufferedIOBase, stream)


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except EOFError as error:
        problem = "is truncated: its compressed data ends early"
        raise ConversionError(f"{path} {problem}. {COPY_AGAIN}") from error
    except FileNotFoundError as error:
        problem = "is a link to a missing file" if path.is_symlink() else "does not exist"
        raise ConversionError(f"{path} {problem}. Fetch the file, or correct the path.") from error
    except (OSError, _InflateError) as error:
        if isinstance(error, OSError) and error.errno is not None:
            raise ConversionError(f"{path} cannot be read: {error.strerror}.") from error
        problem = "fails its gzip CRC" if "CRC" in str(error) else f"does not decompress ({error})"
        raise ConversionError(f"{path} is corrupt: it {problem}. {COPY_AGAIN}") from error


def _too_short(path: Path, needed: int, held: str) -> ConversionError:
    return ConversionError(
        f"{path} is truncated, or its header is wrong: the header claims {needed:,} bytes, but "
        f"the file holds {held}. {COPY_AGAIN}"
    )
