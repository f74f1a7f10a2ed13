"""A size-bounded folder of chunks, which any number of processes may share.

A file holds a slice's chunks or a shard's index. Writers take turns under a file lock and keep the
total in one more file. Readers take no lock: they check what they get, so half a file is a miss.
"""

import io
import os
import re
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from google_crc32c import value as crc32c

from asyncslice.checks import whole_number
from asyncslice.errors import UsageError, warn

_DEFAULT_SIZE = 10 * 2**30
# A file takes whole blocks of the disk, and most label chunks are smaller than one.
_BLOCK = 4096
# Eviction lists the whole folder, so it makes room for many chunks at once.
_LEFT_AFTER_EVICTION = 0.9
# Keeping a chunk is not worth a longer wait for a process that is evicting, or stopped.
_PATIENCE = 1.0
_ENTRY = re.compile(r"[0-9a-f]{32}\.chunk|[0-9a-f]{24}\.index")
_TOTAL_SIZE = 12


class ChunkCache:
    """Keeps the files that were used last."""

    def __init__(self, root: Path, size: int) -> None:
        self._root = root
        self._folder = root / "asyncslice-chunks"
        self._size = size
        self._turn = threading.Lock()
        self._warned = False

    def __reduce__(self) -> tuple[Any, ...]:
        return ChunkCache, (self._root, self._size)

    def prepare(self) -> None:
        """Refuse a folder that cannot be written, and shrink one that had a greater bound."""
        try:
            with suppress(TimeoutError), self._locked():
                self._reserve(0)
        except OSError as error:
            raise UsageError(
                f"Cannot use {self._root} as cache_dir: {error}. Give a folder that you may write."
            ) from error

    def get(self, name: str, offset: int, size: int) -> bytes:
        """What a file holds in a range, which may be nothing. The caller must check it."""
        path, data = f"{self._folder}/{name}", b""
        with suppress(OSError), io.FileIO(path) as file:
            file.seek(offset)
            data = file.read(size)
            os.utime(path)
        return data

    def put(self, name: str, size: int, pieces: Mapping[int, memoryview]) -> None:
        """Write bytes at their offsets in a file of `size`. Reading goes on if that fails."""
        # Counted whole and anew each time: a total that is too high only leads to a recount.
        cost = _on_disk(size)
        if cost > self._size:
            return
        try:
            with suppress(TimeoutError), self._locked():
                self._reserve(cost)
                with _open_to_update(self._folder / name) as file:
                    file.truncate(size)
                    for offset, piece in pieces.items():
                        file.seek(offset)
                        file.write(piece)
        except OSError as error:
            if not self._warned:
                self._warned = True
                warn(
                    f"Cannot write to cache_dir {self._root}: {error}. Slices that it does not "
                    "hold will be fetched each time."
                )

    @contextmanager
    def _locked(self) -> Iterator[None]:
        from filelock import FileLock  # It is slow to import, and only a cache needs it.

        # A file lock is polled for, so one thread does that for its process.
        if not self._turn.acquire(timeout=_PATIENCE):
            raise TimeoutError
        with ExitStack() as held:
            held.callback(self._turn.release)
            self._folder.mkdir(parents=True, exist_ok=True)
            lock = FileLock(self._folder / "lock")
            held.enter_context(lock.acquire(timeout=_PATIENCE, poll_interval=0.001))
            yield

    def _reserve(self, cost: int) -> None:
        """Count bytes before they are written, so that a crash leaves the total too high."""
        with _open_to_update(self._folder / "total") as file:
            saved = file.read(_TOTAL_SIZE)
            total = int.from_bytes(saved[:8], "little")
            if saved != _sealed(total) or total + cost > self._size:
                total = self._evict(cost)
            file.seek(0)
            file.write(_sealed(total + cost))

    def _evict(self, cost: int) -> int:
        """Count anew, make room for `cost` if there is too little, and return the total."""
        entries = []
        with os.scandir(self._folder) as listing:
            for entry in listing:
                if _ENTRY.fullmatch(entry.name) and entry.is_file(follow_symlinks=False):
                    with suppress(FileNotFoundError):
                        status = entry.stat()
                        entries.append((status.st_mtime_ns, entry.name, _on_disk(status.st_size)))
        total = sum(size for _, _, size in entries)
        for _, name, size in sorted(entries):
            if total + cost <= self._size * _LEFT_AFTER_EVICTION:
                break
            (self._folder / name).unlink(missing_ok=True)
            total -= size
        return total


def open_cache(folder: str | os.PathLike[str] | None, size: int | None) -> ChunkCache | None:
    """The cache that `cache_dir` and `cache_size` ask for, if any."""
    if folder is None:
        if size is not None:
            raise UsageError("cache_size needs a cache_dir: the folder that is to keep chunks.")
        return None
    if not isinstance(folder, str | os.PathLike) or "://" in os.fspath(folder):
        raise UsageError("cache_dir must be the path of a folder on this machine.")
    size = _DEFAULT_SIZE if size is None else whole_number("cache_size, in bytes,", size, _BLOCK)
    cache = ChunkCache(Path(folder).expanduser().absolute(), size)
    cache.prepare()
    return cache


def _open_to_update(path: Path) -> BinaryIO:
    # Not emptied first, which some file systems answer by flushing to disk.
    flags = os.O_RDWR | os.O_CREAT | getattr(os, "O_BINARY", 0)
    return os.fdopen(os.open(path, flags, 0o666), "r+b")


def _on_disk(size: int) -> int:
    return -(-size // _BLOCK) * _BLOCK


def _sealed(total: int) -> bytes:
    number = total.to_bytes(8, "little")
    return number + int(crc32c(number)).to_bytes(4, "little")
