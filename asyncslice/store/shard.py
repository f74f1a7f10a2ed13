"""Reading a shard file: its chunks as the kernel takes them, and its errors in words."""

import math
import os
import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import cast

import numpy as np

from asyncslice.errors import StoreError
from asyncslice.grid import Array
from asyncslice.read.arrays import read_slice
from asyncslice.read.plan import Chunks, DamageError, StackHeader, stack_header
from asyncslice.store.codec import chunk_codec
from asyncslice.store.once import Once
from asyncslice.store.ranges import Extent, Fetched, group_chunks
from asyncslice.store.records import PatientRecord
from asyncslice.store.shard_index import index_damage, index_size, parse_index
from asyncslice.store.storage import Storage, open_regular


def open_file_limit() -> int:
    """A quarter of the process's descriptors; the rest belong to the user's program."""
    if sys.platform == "win32":
        return 128
    import resource

    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return 1024 if limit == resource.RLIM_INFINITY else min(limit // 4, 1024)


_opened: "deque[weakref.ref[ShardReader]]" = deque()


class _OpenFile:
    """A descriptor that closes with its last reference, so no reading thread can lose it."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        close(self.descriptor)


class ShardReader:
    """Reads one field of one patient in one plane. Any number of threads may share it.

    Attributes:
        shape: The stack's channels, slices, height and width.
        header: The kernel's description of the stack.
        chunk_count: How many chunks the shard has. They are numbered as the kernel numbers them.
        ready: What `chunks` would give, if that takes no work.
        must_fetch: Whether the kernel cannot read the chunks where they lie.
    """

    def __init__(
        self, storage: Storage, record: PatientRecord, field: str, plane: str, compression: str
    ) -> None:
        entry = record.fields[field]
        self._storage = storage
        self._shard = entry.shards[plane]
        self._owner = f"field {field!r} of patient {record.id!r} in {storage.location}"
        self._dtype = dtype = np.dtype(entry.dtype)
        self.shape = shape = len(entry.statistics), *record.geometry.stack_shape(plane)
        self.header = stack_header(chunk_codec(compression, dtype), dtype, shape, self._shard.tile)
        self._grid = grid = StackHeader.parse(self.header).grid
        self._per_slice = grid[1] * grid[2]
        self.chunk_count = math.prod(grid)
        size = index_size(self._shard, self.chunk_count)
        self._index_span = range(max(self._shard.size - size, 0), self._shard.size)
        self._index: Chunks | None = None
        self._index_fetched: Once[Chunks] = Once()
        self.ready: Chunks | None = None
        self.must_fetch = not storage.has_descriptors

    @property
    def has_index(self) -> bool:
        """Whether the index has been read, so that `entries` does not wait."""
        return self._index is not None

    def entries(self) -> Array:
        """Each chunk's offset, size and checksum. The first call reads the index."""
        if self._index is not None:
            return self._index.entries
        if not self.must_fetch:
            return self._open().entries
        with self._explained():
            return self._index_fetched.get(lambda: self._keep_index(self._fetch_index())).entries

    def chunks(self, fetched: Fetched | None = None) -> Chunks:
        """All chunks where they lie in the file; or, if they `must_fetch`, those `fetched`."""
        if fetched is None:
            return self._open()
        chunks, numbers = self._blank_table(b"".join(fetched.values())), list(fetched)
        if numbers:
            entries = self.entries()[numbers]
            entries[:, 1] = sizes = np.array([*map(len, fetched.values())], np.uint64)
            entries[:, 0] = np.cumsum(sizes) - sizes
            chunks.entries[numbers] = entries
        return chunks

    def group(self, numbers: Array, samples: int) -> list[Array]:
        """Split the ascending chunk numbers that some samples need into those of one `fetch`."""
        return group_chunks(numbers, self.entries(), self._per_slice, samples)

    def fetch(self, numbers: Array) -> Fetched:
        """Some chunks, in one read. The kernel checks them."""
        extent = Extent(numbers, self.entries())
        with self._explained():
            data = self._storage.read_range(self._shard.key, extent.span, extent.is_sound)
        return extent.split(data)

    def read(self, position: int) -> Array:
        """The unscaled (channels, height, width) slice at a stored position."""
        numbers = np.arange(self._per_slice) + position * self._per_slice
        chunks = self.chunks(self.fetch(numbers) if self.must_fetch else None)
        pixels = np.empty((self.shape[0], *self.shape[2:]), self._dtype)
        with self._explained():
            read_slice(chunks, position, pixels)
        return pixels

    def advise(self, numbers: Array, samples: int) -> None:
        """Have the system fetch the chunks that some samples need in the background."""
        if not hasattr(os, "posix_fadvise"):
            return
        with suppress(StoreError, OSError):  # The read that follows reports it.
            chunks, entries = self._open(), self.entries()
            for group in self.group(numbers, samples):
                start, last = entries.item(group[0], 0), group.item(-1)
                size = max(entries.item(last, 0) + entries.item(last, 1) - start, 1)
                os.posix_fadvise(cast(int, chunks.data), start, size, os.POSIX_FADV_WILLNEED)

    def explain(self, error: BaseException) -> StoreError:
        """Turn a DamageError or an OSError of this shard into a message for the user."""
        if isinstance(error, OSError) and not isinstance(error, FileNotFoundError):
            return StoreError(f"Cannot read {self._owner} ({self._shard.key}): {error}.")
        problem = error if isinstance(error, DamageError) else "the file is missing"
        return StoreError(
            f"Cannot read {self._owner}: {problem} ({self._shard.key}). If the store was converted "
            "again since it was opened, open it anew. Otherwise it is damaged: `asyncslice verify` "
            f"lists all damage. To repair it, {self._storage.repair}."
        )

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (DamageError, OSError) as error:
            raise self.explain(error) from error

    def _open(self) -> Chunks:
        """The chunks in the local file. It is open while this reader or a plan holds them."""
        if ready := self.ready:
            return ready
        with self._explained():
            file = _OpenFile(open_regular(f"{self._storage.location}/{self._shard.key}"))
            span = self._index_span
            index = self._index or self._keep_index(
                os.pread(file.descriptor, len(span), span.start)
            )
        ready = self.ready = Chunks(index.table, file.descriptor, file)
        _opened.append(weakref.ref(self))
        if len(_opened) > open_file_limit() and (oldest := _opened.popleft()()):
            oldest.ready = None
        return ready

    def _keep_index(self, data: bytes) -> Chunks:
        index = self._blank_table(b"")
        parse_index(data, self._shard, index.entries.reshape(*self._grid, 3))
        self._index = index
        return index

    def _fetch_index(self) -> bytes:
        return self._storage.read_range(self._shard.key, self._index_span, self._is_sound_index)

    def _is_sound_index(self, data: bytes) -> bool:
        return index_damage(data, self._shard, self.chunk_count) is None

    def _blank_table(self, data: bytes) -> Chunks:
        table = bytearray(len(self.header) + 3 * 8 * self.chunk_count)
        table[: len(self.header)] = self.header
        return Chunks(table, data)  # type: ignore[arg-type]
