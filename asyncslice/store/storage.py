"""Where a store's bytes come from: the protocol, and a folder on this machine."""

import errno
import os
import stat
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from asyncslice.store.catalog import MAX_CATALOG_BYTES

# Whether bytes are as they were written. Where they cross a network, those that are not are asked
# for again. What arrives last is returned either way, so the caller must still check it.
Check = Callable[[bytes], bool]


def unchecked(data: bytes) -> bool:
    """The `Check` for a file without a checksum."""
    return True


class Storage(Protocol):
    """A picklable store root. Threads may share it. A missing key raises FileNotFoundError.

    Attributes:
        location: The path or URL for messages, without credentials.
        latency_bound: Whether reads spend their time waiting, so that many should run at once.
        has_descriptors: Whether the kernel can read its files itself.
        repair: What to do about a damaged patient, for messages.
        unfinished: Likewise, why the catalog may be missing and what to do.
        cache: The `ChunkCache` of a remote store that has one.
    """

    location: str
    latency_bound: bool
    has_descriptors: bool
    repair: str
    unfinished: str
    cache: Any

    def read(self, key: str, is_sound: Check = unchecked) -> bytes:
        """A whole file."""

    def read_range(self, key: str, span: range, is_sound: Check) -> bytes:
        """Some bytes of a file, which may be fewer only where it ends."""


class LocalStorage:
    """A store in a folder on this machine."""

    latency_bound = False
    has_descriptors = hasattr(os, "pread")
    repair = "delete this patient's folder and run the same asyncslice-convert command again"
    unfinished = (
        "its conversion is still running or was interrupted, or the file was lost. Run the same "
        "asyncslice-convert command again to finish it"
    )
    cache: Any = None

    def __init__(self, root: str | os.PathLike[str]) -> None:
        # Absolute, so that a later change of directory does not lose the store.
        self.location = str(Path(root).expanduser().absolute())

    def read(self, key: str, is_sound: Check = unchecked) -> bytes:
        return read_regular(Path(self.location, key), MAX_CATALOG_BYTES)

    def read_range(self, key: str, span: range, is_sound: Check) -> bytes:
        with os.fdopen(open_regular(f"{self.location}/{key}"), "rb") as file:
            file.seek(span.start)
            return file.read(len(span))


def open_regular(path: str | os.PathLike[str]) -> int:
    """A descriptor for reading. A pipe or a device, which might block for ever, is an OSError."""
    descriptor = os.open(
        path, os.O_RDONLY | getattr(os, "O_BINARY", 0) | getattr(os, "O_NONBLOCK", 0)
    )
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise OSError(errno.EINVAL, "Not a regular file", os.fspath(path))
    return descriptor


def read_regular(path: str | os.PathLike[str], limit: int) -> bytes:
    """A whole file. One of over `limit` bytes is an OSError, and is not read."""
    with os.fdopen(open_regular(path), "rb") as file:
        if os.fstat(file.fileno()).st_size > limit:
            raise OSError(errno.EFBIG, f"Over the limit of {limit:,} bytes", os.fspath(path))
        return file.read()
