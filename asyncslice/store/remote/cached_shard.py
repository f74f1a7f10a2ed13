"""Fetching chunks through the cache."""

import hashlib
from contextlib import suppress

from asyncslice.read.checksum import check_chunk
from asyncslice.read.plan import DamageError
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
        header: bytes,
        patient: str,
        field: str,
    ) -> None:
        super().__init__(storage, shard, header, patient, field)
        self._cache = cache
        # With the checksums in it, a shard that is converted anew has other names.
        place = f"{storage.location}\0{shard.key}\0{shard.size}\0".encode()
        self._identity = hashlib.sha256(place + shard.checksums.tobytes()).hexdigest()[:24]

    def fetch(self, position: int) -> bytes:
        name, expected = f"{self._identity}{position:08x}", self._shard.checksums.item(position)
        if kept := self._cache.get(name):
            with suppress(DamageError):
                check_chunk(kept, expected)
                return kept
        chunk = super().fetch(position)
        try:
            check_chunk(chunk, expected)
        except DamageError as error:
            raise self.explain(error) from error
        self._cache.put(name, chunk)
        return chunk
