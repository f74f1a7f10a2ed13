"""NRRD, attached or detached, and 3D Slicer's segmentations. pynrrd parses the header."""

import io
import math
import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nrrd
import numpy as np

from asyncslice.errors import ConversionError
from asyncslice.formats.grids import millimetres
from asyncslice.formats.impostors import not_a
from asyncslice.formats.scan import (
    PackedScan,
    Scan,
    Segment,
    complex_data,
    count_channels,
    detached_file,
    invalid_header,
    make_affine,
    spatial_shape,
)
from asyncslice.formats.stream import (
    COPY_AGAIN,
    HEADER_LIMIT,
    Compression,
    Stream,
    cut_in_header,
    long_header,
    open_file,
)
from asyncslice.grid import Array

Header = dict[str, Any]
_COMPRESSIONS: dict[str, Compression] = {
    "raw": "none",
    "gzip": "gzip",
    "gz": "gzip",
    "bzip2": "bzip2",
    "bz2": "bzip2",
}
_SPELLINGS = {"datafile": "data file", "lineskip": "line skip", "byteskip": "byte skip"}
_TEXT = ("ascii", "text", "txt")
_LPS = (-1, -1, 1)
_TO_RAS = {
    **dict.fromkeys(("right-anterior-superior", "ras", "rast"), (1, 1, 1)),
    **dict.fromkeys(("left-anterior-superior", "las", "last"), (-1, 1, 1)),
    **dict.fromkeys(("left-posterior-superior", "lps", "lpst"), _LPS),
}
_SPATIAL_KINDS = ("domain", "space", "none", "???")
_ERRORS = (nrrd.NRRDError, ValueError, KeyError, IndexError, OverflowError)


@dataclass(frozen=True, kw_only=True, eq=False)
class _TextScan(Scan):
    """Voxels that are written out as numbers."""

    data_path: Path
    channel_axis: int

    @property
    def files(self) -> list[Path]:
        return list(dict.fromkeys([self.path, self.data_path]))

    def read(self) -> Array:
        try:
            voxels, _ = nrrd.read(str(self.path), index_order="C")
        except (*_ERRORS, OSError) as error:
            problem = f"is truncated or corrupt ({error})"
            raise ConversionError(f"{self.data_path} {problem}. {COPY_AGAIN}") from error
        shape = list(self.shape[::-1])
        shape.insert(self.channel_axis, self.channels)
        return np.moveaxis(np.asarray(voxels).reshape(shape), self.channel_axis, 0)


def inspect(path: Path) -> Scan:
    """Read the header of a .nrrd or .nhdr file."""
    header, end = _read_header(path)
    try:
        return _interpret(path, header, end)
    except _ERRORS as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise invalid_header(path, cause) from error


def data_files(path: Path) -> list[Path]:
    """The file, and the one with its voxels if they are detached."""
    return list(dict.fromkeys([path, _data_path(path, _read_header(path)[0])]))


def _read_header(path: Path) -> tuple[Header, int]:
    """The fields, and where they end."""
    lines: list[str] = []
    with open_file(path) as file:
        if not (start := file.read(512)).startswith(b"NRRD"):
            raise not_a("an NRRD", path, start)
        file.seek(0)
        while (line := file.readline(HEADER_LIMIT)).strip():
            # Given bytes, pynrrd would drop the letters of a segment's name that are not ASCII.
            lines.append(os.fsdecode(line))
            if re.match(rb"data ?file: *LIST\b", line):
                break  # The lines that follow are file names.
            if file.tell() > HEADER_LIMIT:
                raise long_header(path)
        end = file.tell()
    if not (line or any(re.match(r"data ?file:", text) for text in lines)):
        raise cut_in_header(path)
    try:
        header = nrrd.read_header(lines)
    except _ERRORS as error:
        raise invalid_header(path, error) from error
    return {_SPELLINGS.get(key, key): value for key, value in header.items()}, end


def _interpret(path: Path, header: Header, end: int) -> Scan:
    sizes = header["sizes"].tolist()
    if len(sizes) != header["dimension"]:
        raise ValueError(f"{header['dimension']} dimensions, but the sizes {sizes}")
    if any(kind == "complex" for kind in header.get("kinds", ())):
        raise complex_data(path)
    axes, affine = _grid(path, header, len(sizes))
    others = [axis for axis in range(len(sizes)) if axis not in axes]
    channel_axis = max(others, key=sizes.__getitem__, default=len(sizes))
    signs = _TO_RAS.get(header.get("space", "").lower().removesuffix("-time"))
    doubt = (
        f"{path} names no anatomical space. Its axes are taken as LPS, as ITK takes them, so left "
        "and right may be swapped."
    )
    channels = count_channels(path, [sizes[axis] for axis in others])
    segments = _segments(header, channels)
    facts: dict[str, Any] = {
        "path": path,
        "shape": spatial_shape([sizes[axis] for axis in axes]),
        "channels": channels,
        "channel_axis": 3 - sum(axis < channel_axis for axis in axes) if others else 0,
        "dtype": _voxel_type(header),
        "affine": np.diag([*(signs or _LPS), 1]) @ affine,
        "placed": "space directions" in header,
        "segments": segments,
        "is_segmentation": bool(segments),
        "warnings": {} if signs else {"no orientation": doubt},
    }
    data_path, encoding = _data_path(path, header), header["encoding"].lower()
    if encoding in _TEXT:
        scan = _TextScan(data_path=data_path, **facts)
        Stream(data_path, "none").check_capacity(0, scan.nbytes // scan.dtype.itemsize)
        return scan
    if encoding not in _COMPRESSIONS:
        raise ConversionError(
            f"{path} has the encoding {encoding!r}, which is not supported. Save it as raw or gzip."
        )
    size = math.prod(sizes) * facts["dtype"].itemsize
    start, offset = _skip(data_path, header, end if data_path == path else 0, size)
    return PackedScan(
        stream=Stream(data_path, _COMPRESSIONS[encoding], start), offset=offset, **facts
    )


def _grid(path: Path, header: Header, count: int) -> tuple[list[int], Array]:
    """The axes that run through space, and their affine in the file's own space."""
    kinds = header.get("kinds", ["domain"] * count)
    axes = [axis for axis in range(count) if kinds[axis].lower() in _SPATIAL_KINDS]
    if "space directions" not in header:
        axes = axes[:3]
        spacings = np.nan_to_num(header.get("spacings", np.ones(count)), nan=1)
        units = header.get("units", [""] * count)
        steps = [spacings[axis] * millimetres(units[axis], path) for axis in axes]
        return axes, make_affine(np.diag([*steps, 1][: max(len(axes), 2)]), np.zeros(3))
    # An axis of channels has no direction, and ITK gives time one outside of space.
    directions = np.nan_to_num(np.asarray(header["space directions"], float)[:, :3])
    axes = [axis for axis in range(count) if directions[axis].any()]
    if not 2 <= len(axes) <= 3:
        raise ValueError(f"{len(axes)} of its axes have a direction in space")
    affine = make_affine(directions[axes], header.get("space origin", np.zeros(3))[:3])
    for row, unit in enumerate(header.get("space units", ())[:3]):
        affine[row] *= millimetres(unit, path)
    return axes, affine


def _voxel_type(header: Header) -> np.dtype[Any]:
    """pynrrd knows the forty names of types, and tells only by reading voxels: so read none."""
    fields: Header = {key: header[key] for key in ("type", "endian") if key in header}
    if header["encoding"].lower() in _TEXT:
        fields["endian"] = sys.byteorder
    empty: Header = {**fields, "dimension": 1, "sizes": np.zeros(1, int), "encoding": "raw"}
    return np.asarray(nrrd.read_data(empty, io.BytesIO())).dtype


def _data_path(path: Path, header: Header) -> Path:
    return detached_file(path, header["data file"]) if "data file" in header else path


def _skip(path: Path, header: Header, start: int, size: int) -> tuple[int, int]:
    """Where the stream starts in the file, and the voxels in the stream."""
    offset = header.get("byte skip", 0)
    with open_file(path) as file:
        file.seek(start)
        for _ in range(header.get("line skip", 0)):
            if not file.readline(HEADER_LIMIT):
                break
        start = file.tell()
        if offset == -1 and header["encoding"].lower() == "raw":
            offset = max(file.seek(0, io.SEEK_END) - start - size, 0)
    if offset < 0:
        raise ValueError(f"a byte skip of {offset}")
    return start, offset


def _segments(header: Header, layers: int) -> tuple[Segment, ...]:
    """Older versions of Slicer give each segment a layer, and do not say so."""
    segments: list[Segment] = []
    while (name := header.get(f"Segment{len(segments)}_Name")) is not None:
        key = f"Segment{len(segments)}_"
        layer = int(header.get(f"{key}Layer", len(segments)))
        value = int(header.get(f"{key}LabelValue", 1))
        if not (0 <= layer < layers and 0 < value < 2**31):
            raise ValueError(f"the segment {name!r} has the layer {layer} and the value {value}")
        name = os.fsencode(name or header.get(f"{key}ID", key)).decode(errors="replace")
        segments.append(Segment(name, value, layer))
    return tuple(segments)
