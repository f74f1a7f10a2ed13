"""The footer by which a delta frame's bands are checked without reading the whole frame."""

import struct

from google_crc32c import extend

_HEADER = struct.Struct("<2xH4xI")  # Of it, the rows in a band and in the frame.
# A smaller frame is read whole in the time of a second read. The kernel has the same number.
_LEAST_FRAME = 32768


def with_footer(frame: bytes) -> bytes:
    """The frame, and if it is large a copy of its header and table, and each band's checksum."""
    if len(frame) < _LEAST_FRAME:
        return frame
    band_rows, rows = _HEADER.unpack_from(frame)
    table = struct.Struct(f"<{-(-rows // band_rows)}I")
    start, running, checksums = 0, 0, []
    for end in table.unpack_from(frame, _HEADER.size):
        start, running = end, extend(running, frame[start:end])
        checksums.append(running)
    return b"".join([frame, frame[: _HEADER.size + table.size], table.pack(*checksums)])
