"""Reading the time frames of a file one by one, without unpacking it for each."""

import threading
from collections import OrderedDict
from dataclasses import dataclass, field

from asyncslice.formats.scan import Scan
from asyncslice.formats.stream import file_stamp
from asyncslice.grid import Array

_HELD_BYTES = 2**30
_HELD_FILES = 8


@dataclass
class _Unpacked:
    nbytes: int
    unread: set[int]
    voxels: Array | None = None
    lock: threading.Lock = field(default_factory=threading.Lock)


_held: OrderedDict[object, _Unpacked] = OrderedDict()
_lock = threading.Lock()


def read_frame(scan: Scan, frame: int) -> Array:
    """A frame as (1, z, y, x). A compressed file stays in memory until each frame has been read."""
    if scan.seeks_frames or scan.nbytes > _HELD_BYTES:
        return scan.read_frame(frame)
    # The same files give other voxels as SUV, or at even steps.
    key = (*((file, file_stamp(file)) for file in scan.files), scan.unit, type(scan))
    with _lock:
        entry = _held.pop(key, None) or _Unpacked(scan.nbytes, set(range(scan.channels)))
        entry.unread.discard(frame)
        if entry.unread:
            _held[key] = entry
        while len(_held) > _HELD_FILES or sum(file.nbytes for file in _held.values()) > _HELD_BYTES:
            _held.popitem(last=False)
    with entry.lock:
        if entry.voxels is None:
            entry.voxels = scan.read()
        return entry.voxels[frame : frame + 1].copy()
