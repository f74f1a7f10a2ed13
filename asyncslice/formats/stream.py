"""Voxels that lie in a file in one piece, plain or compressed."""

import bz2
import io
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, cast

import numpy as np
from isal import igzip, isal_zlib

from asyncslice.errors import ConversionError
from asyncslice.formats.refusals import damaged, too_short
from asyncslice.grid import Array

Compression = Literal["none", "gzip", "bzip2"]
Stamp = tuple[int, ...]
# What may stand before or after the voxels of a compressed file, all of which has to be unpacked.
_SURPLUS_LIMIT = 64 * 2**20
HEADER_LIMIT = 8 * 2**20
_DEFLATE_GREATEST_RATIO = 1032
_STEP = 1 << 20
_InflateError = cast(type[Exception], isal_zlib.error)


@dataclass(frozen=True)
class Stream:
    """The content of a file from the byte `start` on. Offsets count in the unpacked content."""

    path: Path
    compression: Compression
    start: int = 0

    @classmethod
    def of(cls, path: Path) -> "Stream":
        """A whole file, whose compression is told by its content and not its name."""
        with open_file(path) as file:
            signature = file.read(3)
        if signature.startswith(b"\x1f\x8b"):
            return cls(path, "gzip")
        return cls(path, "bzip2" if signature == b"BZh" else "none")

    def read_start(self, size: int) -> bytes:
        """The first bytes; fewer only if there are no more."""
        with self._open() as stream:
            return stream.read(size)

    def check_capacity(self, offset: int, size: int) -> None:
        """Refuse a file that cannot hold that range, without unpacking it."""
        with open_file(self.path) as file:
            held = os.fstat(file.fileno()).st_size - self.start
        if self.compression == "none" and offset + size > held:
            raise too_short(self.path, offset + size, held)
        if self.compression == "gzip" and offset + size > held * _DEFLATE_GREATEST_RATIO:
            raise too_short(self.path, offset + size, held, " compressed bytes")
        if self.compression != "none" and offset > _SURPLUS_LIMIT:
            raise _surplus(self.path, "before")

    def read(self, offset: int, size: int, *, is_last: bool = True) -> Array:
        """A range of bytes. After the last range comes the checksum, which is then tested."""
        end = offset + size
        if is_last and not self._confirms_length(end) and (length := self.length(end)) < end:
            raise too_short(self.path, end, length)
        data = np.empty(size, np.uint8)
        with self._open() as stream:
            stream.seek(offset + (self.start if self.compression == "none" else 0))
            filled = 0
            while filled < size and (count := stream.readinto(data.data[filled : filled + _STEP])):
                filled += count
            if filled < size:
                raise too_short(self.path, end, offset + filled)
            if is_last and self.compression != "none":
                self._drain(stream, 0)
        return data

    def length(self, expected: int) -> int:
        """The size of the content. A compressed file is unpacked to tell."""
        with self._open() as stream:
            if self.compression == "none":
                return stream.seek(0, io.SEEK_END) - self.start
            return self._drain(stream, expected)

    def _confirms_length(self, length: int) -> bool:
        """Whether the file itself confirms a length, so that it is safe to allocate that much."""
        with open_file(self.path) as file:
            if self.compression == "gzip":
                file.seek(-4, io.SEEK_END)
                return int.from_bytes(file.read(4), "little") == length % 2**32
            return self.compression == "none"

    def _drain(self, stream: io.BufferedIOBase, expected: int) -> int:
        length = 0
        while block := stream.read(_STEP):
            length += len(block)
            if length > expected + _SURPLUS_LIMIT:
                raise _surplus(self.path, "after")
        return length

    @contextmanager
    def _open(self) -> Iterator[io.BufferedIOBase]:
        with open_file(self.path) as file:
            file.seek(self.start)
            if self.compression == "none":
                yield file
            else:
                with (igzip.open if self.compression == "gzip" else bz2.open)(file, "rb") as stream:
                    yield cast(io.BufferedIOBase, stream)


def check_deflated(path: Path, start: int, size: int) -> None:
    """Refuse a zlib or gzip stream that is damaged, or does not unpack to `size` bytes."""
    with open_file(path) as file:
        file.seek(start)
        inflater = isal_zlib.decompressobj(32 + isal_zlib.MAX_WBITS)
        length = 0
        while not inflater.eof:
            data = inflater.unconsumed_tail or file.read(_STEP)
            count = len(inflater.decompress(data, _STEP))
            length += count
            if not (data or count or inflater.eof):
                raise EOFError
            if length > size + _SURPLUS_LIMIT:
                raise _surplus(path, "after")
    if length < size:
        raise too_short(path, size, length)


@contextmanager
def open_file(path: Path) -> Iterator[io.BufferedReader]:
    """Open a regular file. What goes wrong while it is read becomes an error that names it."""
    try:
        mode = path.stat().st_mode
        if stat.S_ISDIR(mode):
            raise ConversionError(f"{path} is a folder, where a file is expected.")
        if not stat.S_ISREG(mode):
            # Opening a pipe would wait for a writer, perhaps for ever.
            raise ConversionError(f"{path} is a pipe or a device. Save the scan as a file.")
        with path.open("rb") as file:
            yield file
    except EOFError as error:
        raise damaged(path, "is truncated: its compressed data ends early") from error
    except FileNotFoundError as error:
        problem = "is a link to a missing file" if path.is_symlink() else "does not exist"
        raise ConversionError(f"{path} {problem}. Fetch the file, or correct the path.") from error
    except (OSError, _InflateError) as error:
        if isinstance(error, OSError) and error.errno is not None:
            raise ConversionError(f"{path} cannot be read: {error.strerror}.") from error
        problem = "fails its gzip CRC" if "CRC" in str(error) else f"does not decompress ({error})"
        raise damaged(path, f"is corrupt: it {problem}") from error


def file_stamp(path: Path) -> Stamp:
    """What differs once a file has changed. It is empty for a file that cannot be found."""
    try:
        status = path.stat()
    except OSError:
        return ()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _surplus(path: Path, where: str) -> ConversionError:
    return ConversionError(
        f"{path} unpacks to more than {_SURPLUS_LIMIT // 2**20} MiB {where} its voxels, which is "
        "the limit. Its header is wrong, or other data was added: save the scan anew."
    )
