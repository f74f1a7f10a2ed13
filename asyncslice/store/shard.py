"""Reading single slices from a shard file."""

import sys
import weakref
from collections import deque
from functools import partial

import numpy as np
from google_crc32c import value as crc32c

from asyncslice.errors import StoreError
from asyncslice.grid import Array
from asyncslice.store.codec import CHECKSUM_SIZE, DamageError, check_chunk, decompress_chunk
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


def _open_file_limit() -> int:
    """A quarter of the process's descriptors; the rest belong to the user's program."""
    if sys.platform == "win32":
        return 128
    import resource

    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return 1024 if limit == resource.RLIM_INFINITY else min(limit // 4, 1024)


_opened: "deque[weakref.ref[ShardReader]]" = deque()


class ShardReader:
    """Reads one field of one patient in one plane. Any number of threads may share it."""

    def __init__(
        self, storage: Storage, shard: Shard, compressed: bool, patient: str, field: str
    ) -> None:
        self._storage = storage
        self._shard = shard
        self._compressed = compressed
        self._patient = patient
        self._field = field
        self._blob: Blob | None = None
        self._index: Array | None = None
        self._index_read: Once[Array] = Once()

    def read(self, position: int, out: Array) -> int:
        """Decode the slice at a stored position into the C-contiguous `out`; count the bytes."""
        try:
            blob, index = self._open()
            offset, size = index.item(position, 0), index.item(position, 1)
            expected = self._shard.checksums.item(position)
            if self._compressed:
                decompress_chunk(blob.read(offset, size), expected, out)
            else:
                body, trailer = out.data.cast("B"), memoryview(bytearray(CHECKSUM_SIZE))
                if (
                    size != len(body) + CHECKSUM_SIZE
                    or blob.read_into(offset, [body, trailer]) < size
                ):
                    raise DamageError("a chunk has the wrong size")
                check_chunk(body, trailer, expected)
        except (DamageError, OSError) as error:
            raise self._explain(error) from error
        return int(size)

    def advise(self, position: int) -> None:
        """Have the system fetch a slice in the background."""
        try:
            blob, index = self._open()
            blob.advise(*index[position].tolist())
        except (DamageError, OSError):
            pass  # The read that follows reports it.

    def close(self) -> None:
        """Give up the descriptor. The next read opens the file again."""
        self._blob = None

    def _open(self) -> tuple[Blob, Array]:
        blob, index = self._blob, self._index
        if blob is None:
            blob = self._blob = self._storage.open(self._shard.key)
            _opened.append(weakref.ref(self))
            if len(_opened) > _open_file_limit() and (oldest := _opened.popleft()()):
                oldest.close()
        if index is None:
            index = self._index = self._index_read.get(partial(self._read_index, blob))
        return blob, index

    def _read_index(self, blob: Blob) -> Array:
        chunks, end = len(self._shard.checksums), self._shard.size
        size = index_size(chunks)
        return parse_index(blob.read(max(end - size, 0), size), chunks, end)

    def _explain(self, error: Exception) -> StoreError:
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
