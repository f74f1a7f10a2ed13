"""Ranges of a shard: which chunks are worth one request, and finding them in its answer."""

import numpy as np
from google_crc32c import value as crc32c

from asyncslice.grid import Array
from asyncslice.read.plan import CHECKSUM_SIZE

# Chunks with their checksums, by number.
Fetched = dict[int, memoryview]

# Reading through a gap of this many bytes costs less than another request.
_SMALL_GAP = 8 << 10
# Requests run side by side, so one that spans slices ends about here.
_LARGE_REQUEST = 1 << 20
# For samples of up to this many slices, a request's wait counts for more than its bytes.
_THIN_SAMPLE = 8
# The CRC-32C of any bytes that end in the CRC-32C of the rest.
_RESIDUE = 0x48674BC7


class Extent:
    """The one range of a shard's bytes that holds some chunks.

    Args:
        entries: The offset, size and checksum of every chunk of the shard.
    """

    def __init__(self, numbers: Array, entries: Array) -> None:
        self._numbers: list[int] = numbers.tolist()
        offsets, sizes, self._checksums = entries[numbers].T.tolist()
        start = min(offsets)
        self._places = [
            slice(offset - start, offset - start + size)
            for offset, size in zip(offsets, sizes, strict=True)
        ]
        self.span = range(start, start + max(place.stop for place in self._places))

    def split(self, data: bytes) -> Fetched:
        """The chunks in the range's bytes."""
        return dict(
            zip(self._numbers, map(memoryview(data).__getitem__, self._places), strict=True)
        )

    def sound_chunks(self, chunks: Fetched) -> Fetched:
        """Of what `split` gave, the chunks that have, and end in, the checksum in the index."""
        return {
            number: chunk
            for (number, chunk), checksum in zip(chunks.items(), self._checksums, strict=True)
            if crc32c(chunk) == _RESIDUE
            and chunk[-CHECKSUM_SIZE:] == checksum.to_bytes(CHECKSUM_SIZE, "little")
        }

    def is_sound(self, data: bytes) -> bool:
        """Whether every chunk in the range's bytes ends in its own checksum."""
        return {*map(crc32c, map(memoryview(data).__getitem__, self._places))} == {_RESIDUE}


def group_chunks(numbers: Array, entries: Array, per_slice: int, samples: int) -> list[Array]:
    """Split ascending chunk numbers into groups, each to be read as one range of bytes.

    A whole slice is one group, and so is what a 2D crop needs of it. A 3D patch leaves out the
    image's tiles beside it, but reads through those of a label map, which are tiny.

    Args:
        entries: Each chunk's offset and size.
        per_slice: How many chunks a slice has.
        samples: How many samples the chunks are for.
    """
    count = len(set((numbers // per_slice).tolist()))
    if count == 1 or len(numbers) == count * per_slice:  # The rest would cost as much as the read.
        return list(numbers.reshape(count, -1))
    _, slices, wanted = np.unique(numbers // per_slice, return_inverse=True, return_counts=True)
    starts, sizes = entries[numbers, :2].astype(np.int64).T
    is_near = starts[1:] - (starts + sizes)[:-1] <= _SMALL_GAP
    is_partial = wanted[slices] < per_slice
    joins_within = is_near | (len(wanted) <= _THIN_SAMPLE * samples)
    joins_across = is_near & is_partial[1:] & is_partial[:-1]
    joins_across &= np.diff(starts[np.searchsorted(slices, slices)] // _LARGE_REQUEST) == 0
    joins = np.where(np.diff(slices) == 0, joins_within, joins_across)
    return np.split(numbers, np.flatnonzero(~joins) + 1)
