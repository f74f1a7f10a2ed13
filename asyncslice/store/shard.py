"""A shard file: its index, and its chunks as the kernel takes them."""

import sys
import weakref
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from functools import partial

import numpy as np
from google_crc32c import value as crc32c

from asyncslice.errors import StoreError
from asyncslice.grid import Array
from asyncslice.read.arrays import read_slice
from asyncslice.read.plan import CHECKSUM_SIZE, Chunks, DamageError
from asyncslice.store.once import Once
from asyncslice.store.records import Shard
from asyncslice.store.storage import Blob, Storage


def index_size(chunks: int) -> int:
    """The length of the index that ends a shard: an offset and a size per chunk, and a checksum."""
    return 16 * chunks + CHECKSUM_SIZE


def parse_index(data: bytes, chunks: int, shard_size: int) -> Array:
    """A shard's index as a (chunks, 2) array of offsets and sizes."""
    if len(data) != index_size(chunks):
        raise DamageError("the file has the wrong length")
    if crc32c(data[:-CHECKSUM_SIZE]).to_bytes(CHECKSUM_SIZE, "little") != data[-CHECKSUM_SIZE:]:
        raise DamageError("the shard index fails its checksum")
    index = np.frombuffer(data, "<u8", 2 * chunks).reshape(chunks, 2)
    end = shard_size - len(data)
    # Each number is bounded before any two are added, since their sum could wrap around.
    if index.max() > end or (index[:, 0] + index[:, 1]).max() > end:
        raise DamageError("the shard index points outside the file")
    return index


def open_file_limit() -> int:
    """A quarter of the process's descriptors; the rest belong to the user's program."""
    if sys.platform == "win32":
        return 128
    import resource

    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return 1024 if limit == resource.RLIM_INFINITY else min(limit // 4, 1024)


_opened: "deque[weakref.ref[ShardReader]]" = deque()


class ShardReader:
    """One field of one patient in one plane. Any number of threads may share it.

    Args:
        header: The kernel's description of the stack.

    Attributes:
        ready: What `chunks` would give, if that takes no work.
        must_fetch: Whether the kernel cannot read the chunks where they lie.
    """

    def __init__(
        self, storage: Storage, shard: Shard, header: bytes, patient: str, field: str
    ) -> None:
        self._storage = storage
        self._shard = shard
        self._header = header
        self._patient = patient
        self._field = field
        self._blob: Blob | None = None
        self._index: Array | None = None
        self._index_read: Once[Array] = Once()
        self.ready: Chunks | None = None
        self.must_fetch = not storage.has_descriptors

    def chunks(self, fetched: Mapping[int, bytes] | None = None) -> Chunks:
        """All chunks where they lie in the file; or, if they `must_fetch`, those `fetched`."""
        if fetched is not None:
            index = np.zeros((len(self._shard.checksums), 2), np.uint64)
            sizes = np.array([*map(len, fetched.values())], np.uint64)
            index[list(fetched)] = np.column_stack([np.cumsum(sizes) - sizes, sizes])
            return Chunks(self._table(index), b"".join(fetched.values()))
        chunks = self.ready
        if chunks is None:
            try:
                blob, index = self._open()
            except (DamageError, OSError) as error:
                raise self.explain(error) from error
            chunks = self.ready = Chunks(self._table(index), blob.descriptor, blob)
            if self._blob is not blob:  # Another thread has closed it meanwhile.
                self.ready = None
        return chunks

    def fetch(self, position: int) -> bytes:
        """One chunk with its checksum, which is yet to be checked."""
        try:
            blob, index = self._open()
            return blob.read(*index[position].tolist())
        except (DamageError, OSError) as error:
            raise self.explain(error) from error

    def read(self, position: int, out: Array) -> int:
        """Decode the slice at a stored position into the C-contiguous `out`; count the bytes."""
        chunks = self.chunks({position: self.fetch(position)} if self.must_fetch else None)
        try:
            return read_slice(chunks, position, out)
        except (DamageError, OSError) as error:
            raise self.explain(error) from error

    def advise(self, first: int, end: int) -> None:
        """Have the system fetch some consecutive slices in the background."""
        with suppress(DamageError, OSError):  # The read that follows reports it.
            blob, index = self._open()
            start = index.item(first, 0)
            blob.advise(start, max(index.item(end - 1, 0) + index.item(end - 1, 1) - start, 1))

    def close(self) -> None:
        """Give up the descriptor once no plan holds it. The next read opens the file again."""
        self._blob = self.ready = None

    def _open(self) -> tuple[Blob, Array]:
        blob, index = self._blob, self._index
        if blob is None:
            blob = self._blob = self._storage.open(self._shard.key)
            _opened.append(weakref.ref(self))
            if len(_opened) > open_file_limit() and (oldest := _opened.popleft()()):
                oldest.close()
        if index is None:
            index = self._index = self._index_read.get(partial(self._read_index, blob))
        return blob, index

    def _read_index(self, blob: Blob) -> Array:
        chunks, end = len(self._shard.checksums), self._shard.size
        size = index_size(chunks)
        return parse_index(blob.read(max(end - size, 0), size), chunks, end)

    def _table(self, index: Array) -> bytes:
        entries = np.column_stack([index, self._shard.checksums])
        return self._header + entries.astype(np.uint64).tobytes()

    def explain(self, error: BaseException) -> StoreError:
        """Words a DamageError or an OSError of this shard."""
        location = self._storage.location
        where = f"field {self._field!r} of patient {self._patient!r} in {location}"
        if isinstance(error, OSError) and not isinstance(error, FileNotFoundError):
            return StoreError(f"Cannot read {where} ({self._shard.key}): {error}.")
        problem = error if isinstance(error, DamageError) else "the file is missing"
        return StoreError(
            f"Cannot read {where}: {problem} ({self._shard.key}). If the store was converted again "
            "since it was opened, open it anew. Otherwise it is damaged: `asyncslice verify` lists "
            f"all damage. To repair it, {self._storage.repair}."
        )
