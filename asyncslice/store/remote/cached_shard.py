"""Reading slices through the cache."""

import hashlib
from contextlib import suppress

from asyncslice.grid import Array
from asyncslice.store.codec import CHECKSUM_SIZE, DamageError, check_chunk, decompress_chunk
from asyncslice.store.records import Shard
from asyncslice.store.remote.cache import ChunkCache
from asyncslice.store.shard import ShardReader
from asyncslice.store.storage import Storage


class CachedShardReader(ShardReader):
    """Checks a chunk against the catalog before it is kept, and again whenever it is used.

    Shard indexes are not kept: the catalog cannot vouch for them, and a hit needs none.
    """

    def __init__(
        self,
        cache: ChunkCache,
        storage: Storage,
        shard: Shard,
        compressed: bool,
        patient: str,
        field: str,
    ) -> None:
        super().__init__(storage, shard, compressed, patient, field)
        self._cache = cache
        # With the checksums in it, a shard that is converted anew has other names.
        place = f"{storage.location}\0{shard.key}\0{shard.size}\0".encode()
        self._identity = hashlib.sha256(place + shard.checksums.tobytes()).hexdigest()[:24]

    def read(self, position: int, out: Array) -> int:
        name = f"{self._identity}{position:08x}"
        if kept := self._cache.get(name):
            with suppress(DamageError):
                return self._decode(kept, position, out)
        try:
            blob, index = self._open()
            chunk = blob.read(*index[position].tolist())
            size = self._decode(chunk, position, out)
        except (DamageError, OSError) as error:
            raise self._explain(error) from error
        self._cache.put(name, chunk)
        return size

    def advise(self, position: int) -> None:
        """That would fetch the index, which the read may not need."""

    def _decode(self, chunk: bytes, position: int, out: Array) -> int:
        expected = self._shard.checksums.item(position)
        if self._compressed:
            decompress_chunk(chunk, expected, out)
        elif len(chunk) != out.nbytes + CHECKSUM_SIZE:
            raise DamageError("a chunk has the wrong size")
        else:
            body = memoryview(chunk)[:-CHECKSUM_SIZE]
            check_chunk(body, chunk[-CHECKSUM_SIZE:], expected)
            out.data.cast("B")[:] = body
        return len(chunk)
