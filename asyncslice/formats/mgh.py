"""FreeSurfer's MGH and MGZ, whose header nibabel parses."""

import re
from pathlib import Path
from typing import Any

import numpy as np
from nibabel.freesurfer.mghformat import DATA_OFFSET, MGHHeader

from asyncslice.formats.grids import guessed_axes
from asyncslice.formats.refusals import cut_in_header, invalid_header, not_a
from asyncslice.formats.scan import PackedScan, Scan
from asyncslice.formats.stream import Stream

# Version 1, in four bytes. FreeSurfer puts what the volume is for, such as labels, in the middle.
_VERSION = re.compile(rb"\0..\x01", re.DOTALL)
_FIELDS_SIZE = 90
_HAS_ORIENTATION = slice(28, 30)


def inspect(path: Path) -> Scan:
    """Read the header. The tags that follow the voxels are not used."""
    stream = Stream.of(path)
    start = stream.read_start(512)
    if not _VERSION.match(start):
        raise not_a("an MGH or MGZ", path, start)
    if len(start) < DATA_OFFSET:
        raise cut_in_header(path)
    header: Any = MGHHeader(start[:_FIELDS_SIZE], check=False)  # type: ignore[no-untyped-call]
    try:
        dtype = header.get_data_dtype()
    except KeyError as error:
        raise invalid_header(path, f"no voxel type has the code {error}") from error
    x, y, z, frames = header["dims"].tolist()
    placed = any(start[_HAS_ORIENTATION])
    with np.errstate(all="ignore"):
        affine = header.get_affine().astype(np.float64)
    return PackedScan(
        path=path,
        stream=stream,
        offset=DATA_OFFSET,
        shape=(x, y, z),
        channels=frames,
        dtype=dtype,
        affine=affine,
        placed=placed,
        warnings={} if placed else guessed_axes(path, "nibabel takes them"),
    )
