"""Shared memory that any process can open by name, and that grows for whoever writes to it.

So nobody has to know a batch's size beforehand, which a transform would make impossible.
"""

import mmap
import os
import secrets
import time
from contextlib import suppress
from multiprocessing.shared_memory import SharedMemory
from pathlib import Path
from typing import NamedTuple

import numpy as np

from asyncslice.grid import Array

_SMALLEST_BLOCK_BITS, _LARGEST_BLOCK_BITS = 16, 40


class SegmentName(NamedTuple):
    """Where a segment is. Only a memfd has an inode."""

    slot: int
    path: str
    inode: int | None


class Window:
    """The base of an array over memory that `owner` keeps mapped. It dies with the last view."""

    def __init__(self, owner: object, memory: Array, size: int) -> None:
        self._owner = owner
        self.__array_interface__ = {**memory.__array_interface__, "shape": (size,)}


class Segment:
    """One process's mapping of a segment."""

    def __init__(self, name: SegmentName) -> None:
        self.name = name
        self._memory: Array = np.empty(0, np.uint8)

    def view(self, size: int, *, grow: bool = False) -> Array:
        """Return at least `size` bytes. A reader must ask for the same size as the writer did."""
        if self.name.inode is not None:
            if size > self._memory.size:
                self._memory = _map_memfd(self.name, size, grow, mmap.MAP_SHARED)
        elif size and _block_size(size) != self._memory.size:
            self._memory = _map_block(self.name, _block_size(size), grow)
        return self._memory

    def private_view(self, size: int) -> Array:
        """Return the content, which this process may change without others seeing it."""
        if self.name.inode is None or not size:
            return self.view(size).copy()
        return _map_memfd(self.name, size, False, mmap.MAP_PRIVATE)


class OwnedSegment(Segment):
    """A new segment. Closing it leaves existing views valid."""

    def __init__(self, slot: int = -1) -> None:
        self._descriptor: int | None = None
        if memfd_is_usable():
            # It ignores the size of /dev/shm, and cannot outlive a crash.
            self._descriptor = os.memfd_create("asyncslice")
            path = f"{Path('/proc/self').resolve()}/fd/{self._descriptor}"
            super().__init__(SegmentName(slot, path, os.fstat(self._descriptor).st_ino))
        else:
            super().__init__(SegmentName(slot, f"as{secrets.token_hex(8)}", None))

    def close(self) -> None:
        self._memory = np.empty(0, np.uint8)
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None
        elif self.name.inode is None:
            for bits in range(_SMALLEST_BLOCK_BITS, _LARGEST_BLOCK_BITS + 1):
                with suppress(FileNotFoundError, ValueError):
                    SharedMemory(_block_name(self.name, 1 << bits)).unlink()


def memfd_is_usable() -> bool:
    # Workers open a memfd through /proc, which is closed to them after a change of user.
    try:
        return hasattr(os, "memfd_create") and Path("/proc/self/fd").stat().st_uid == os.geteuid()
    except OSError:
        return False


def _map_memfd(name: SegmentName, size: int, grow: bool, flags: int) -> Array:
    descriptor = os.open(name.path, os.O_RDWR)
    try:
        if os.fstat(descriptor).st_ino != name.inode:
            raise FileNotFoundError(f"{name.path} is no longer the loader's shared memory")
        if grow:
            # Unlike ftruncate, this cannot undo what another worker has just grown.
            os.posix_fallocate(descriptor, size - 1, 1)
            # Every worker comes to write to every buffer. A fault for each page would cost more
            # than filling it does.
            flags |= mmap.MAP_POPULATE
        return np.frombuffer(mmap.mmap(descriptor, size, flags), np.uint8)
    finally:
        os.close(descriptor)


def _map_block(name: SegmentName, size: int, create: bool) -> Array:
    """Map a named block. Those cannot grow, so a segment has one for each power of two needed."""
    deadline = time.monotonic() + 5
    while True:
        try:
            block = _open_block(_block_name(name, size), size, create)
        except ValueError:  # Another worker has made it and is about to give it its size.
            if time.monotonic() > deadline:
                raise
            time.sleep(0.001)
        else:
            assert block.buf is not None
            return np.asarray(Window(block, np.frombuffer(block.buf, np.uint8), size))


def _open_block(name: str, size: int, create: bool) -> SharedMemory:
    if create:
        with suppress(FileExistsError):
            return SharedMemory(name, create=True, size=size)
    return SharedMemory(name)


def _block_name(name: SegmentName, size: int) -> str:
    return f"{name.path}_{size.bit_length()}"


def _block_size(size: int) -> int:
    return 1 << max((size - 1).bit_length(), _SMALLEST_BLOCK_BITS)


def aligned(offset: int) -> int:
    """Return the next start of a cache line."""
    return -(-offset // 64) * 64
