"""Where a store's bytes come from: the protocol, and a folder on this machine."""

import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Protocol


class Blob(Protocol):
    """One open file or object. Any number of threads may use it at once."""

    def read(self, offset: int, size: int) -> bytes:
        """A range of bytes, which may be short only where the file ends."""

    def read_into(self, offset: int, buffers: list[memoryview]) -> int:
        """Fill `buffers` with consecutive bytes, and return how many there were."""

    def advise(self, offset: int, size: int) -> None:
        """Say that a range will be read soon."""


class Storage(Protocol):
    """A picklable store root. A missing key raises FileNotFoundError.

    Attributes:
        location: The path or URL for messages, without credentials.
        latency_bound: Whether reads spend their time waiting, so that many should run at once.
        repair: What to do about a damaged patient, for messages.
    """

    location: str
    latency_bound: bool
    repair: str

    def read(self, key: str) -> bytes:
        """A whole file."""

    async def aread(self, key: str) -> bytes:
        """A whole file, without blocking the event loop."""

    def open(self, key: str) -> Blob:
        """A file for ranged reads."""


class LocalStorage:
    """A folder."""

    latency_bound = False
    repair = "delete this patient's folder and run the same asyncslice-convert command again"

    def __init__(self, root: str | os.PathLike[str]) -> None:
        # Absolute, so that a later change of directory does not lose the store.
        self.location = str(Path(root).expanduser().absolute())

    def read(self, key: str) -> bytes:
        return Path(self.location, key).read_bytes()

    async def aread(self, key: str) -> bytes:
        import aiofiles  # It imports asyncio, which workers have no use for.

        async with aiofiles.open(Path(self.location, key), "rb") as file:
            return await file.read()

    def open(self, key: str) -> Blob:
        kind = _PositionedFile if hasattr(os, "pread") and hasattr(os, "preadv") else _SeekingFile
        return kind(f"{self.location}/{key}")


class _File:
    """Closes with its last reference, so a cache may drop it while a thread still reads."""

    _descriptor = -1

    def __init__(self, path: str) -> None:
        self._descriptor = os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0))

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        if self._descriptor >= 0:
            close(self._descriptor)

    def advise(self, offset: int, size: int) -> None:
        if hasattr(os, "posix_fadvise"):
            os.posix_fadvise(self._descriptor, offset, size, os.POSIX_FADV_WILLNEED)


class _PositionedFile(_File):
    def read(self, offset: int, size: int) -> bytes:
        return os.pread(self._descriptor, size, offset)

    def read_into(self, offset: int, buffers: list[memoryview]) -> int:
        return os.preadv(self._descriptor, buffers, offset)


class _SeekingFile(_File):
    """For systems without pread."""

    def __init__(self, path: str) -> None:
        super().__init__(path)
        self._lock = threading.Lock()

    def read(self, offset: int, size: int) -> bytes:
        with self._lock:
            os.lseek(self._descriptor, offset, os.SEEK_SET)
            return os.read(self._descriptor, size)

    def read_into(self, offset: int, buffers: list[memoryview]) -> int:
        return scatter(self.read(offset, sum(map(len, buffers))), buffers)


def scatter(data: bytes, buffers: list[memoryview]) -> int:
    """Copy `data` into consecutive `buffers`, and return its length."""
    rest = memoryview(data)
    for buffer in buffers:
        piece, rest = rest[: len(buffer)], rest[len(buffer) :]
        buffer[: len(piece)] = piece
    return len(data)
