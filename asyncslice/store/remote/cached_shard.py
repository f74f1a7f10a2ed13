"""Fetching a shard's index and chunks through the cache."""

import hashlib
from itertools import groupby
from typing import Any

import numpy as np

from asyncslice.grid import Array
from asyncslice.store.ranges import Extent, Fetched
from asyncslice.store.remote.cache import ChunkCache
from asyncslice.store.shard import ShardReader


class CachedShardReader(ShardReader):
    """Checks bytes against the catalog before they are kept, and again whenever they are used.

    Each slice has a file in the cache. Chunks that were never fetched are holes in it, which fail
    their checksum like any damage.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        shard = self._shard
        self._cache: ChunkCache = self._storage.cache
        # With the checksums in it, a shard that is converted anew has other names.
        place = f"{self._storage.location}\0{shard.key}\0{shard.size}\0".encode()
        self._identity = hashlib.sha256(place + shard.fingerprint).hexdigest()[:24]

    def fetch(self, numbers: Array) -> Fetched:
        fetched: Fetched = {}
        entries, positions = self.entries(), numbers // self._per_slice
        for wanted in np.split(numbers, np.flatnonzero(positions[1:] != positions[:-1]) + 1):
            extent, position = Extent(wanted, entries), wanted.item(0) // self._per_slice
            offset = extent.span.start - self._bounds(position).start
            kept = self._cache.get(self._name(position), offset, len(extent.span))
            fetched |= extent.sound_chunks(extent.split(kept))
        if len(fetched) < len(numbers):
            missing = np.array([number for number in numbers.tolist() if number not in fetched])
            arrived = super().fetch(missing)
            self._keep(Extent(missing, entries).sound_chunks(arrived))
            fetched |= arrived
        return fetched

    def _fetch_index(self) -> bytes:
        name, size = f"{self._identity}.index", len(self._index_span)
        data = self._cache.get(name, 0, size)
        if not self._is_sound_index(data):
            data = super()._fetch_index()
            if self._is_sound_index(data):
                self._cache.put(name, size, {0: memoryview(data)})
        return data

    def _keep(self, chunks: Fetched) -> None:
        entries = self.entries()
        for position, numbers in groupby(chunks, lambda number: number // self._per_slice):
            bounds = self._bounds(position)
            pieces = {entries.item(number, 0) - bounds.start: chunks[number] for number in numbers}
            self._cache.put(self._name(position), len(bounds), pieces)

    def _bounds(self, position: int) -> range:
        """Where a slice lies in the shard."""
        entries, first = self.entries(), position * self._per_slice
        last = first + self._per_slice - 1
        return range(entries.item(first, 0), entries.item(last, 0) + entries.item(last, 1))

    def _name(self, position: int) -> str:
        return f"{self._identity}{position:08x}.chunk"
