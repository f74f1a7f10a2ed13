"""NRRD, attached or detached, and 3D Slicer's segmentations. pynrrd parses the header."""

import io
import math
import os
import re
import sys
from bisect import bisect
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import nrrd
import numpy as np

from asyncslice.errors import ConversionError
from asyncslice.formats.grids import (
    count_channels,
    guessed_axes,
    make_affine,
    millimetres,
    spatial_shape,
)
from asyncslice.formats.refusals import complex_data, cut_in_header, damaged, not_a, parsing
from asyncslice.formats.scan import PackedScan, Scan, Segment
from asyncslice.formats.stream import HEADER_LIMIT, Compression, Stream, open_file
from asyncslice.formats.text_header import TextHeader, detached_file, header_lines
from asyncslice.grid import Array

Header = dict[str, Any]
_COMPRESSIONS: dict[str, Compression] = {
    "raw": "none",
    "gzip": "gzip",
    "gz": "gzip",
    "bzip2": "bzip2",
    "bz2": "bzip2",
}
# By name without spaces, as the format also allows. Any other line is of no use here.
_FIELDS = {
    name.replace(" ", ""): name
    for name in (
        *("type", "dimension", "sizes", "encoding", "endian"),
        *("data file", "line skip", "byte skip"),
        *("space", "space directions", "space origin", "space units", "kinds", "spacings", "units"),
        *("axis mins", "axis maxs", "centerings"),
    )
} | {"centers": "centerings"}
_CASELESS = ("type", "encoding", "endian", "space", "space directions", "kinds", "centerings")
_TEXT = ("ascii", "text", "txt")
_LPS = (-1, -1, 1)
_TO_RAS = {
    **dict.fromkeys(("right-anterior-superior", "ras", "rast"), (1, 1, 1)),
    **dict.fromkeys(("left-anterior-superior", "las", "last"), (-1, 1, 1)),
    **dict.fromkeys(("left-posterior-superior", "lps", "lpst"), _LPS),
}
_SPATIAL_KINDS = ("domain", "space", "none", "???")


@dataclass(frozen=True, kw_only=True, eq=False)
class _TextScan(Scan):
    """Voxels that are written out as numbers."""

    fields: Header
    stream: Stream
    channel_axis: int

    def read(self) -> Array:
        with open_file(self.stream.path) as file:
            file.seek(self.stream.start)
            try:
                voxels = nrrd.read_data(self.fields, file, index_order="C")
            except (nrrd.NRRDError, ValueError, OverflowError) as error:
                raise damaged(self.stream.path, f"is truncated or corrupt ({error})") from error
        shape = list(self.shape[::-1])
        shape.insert(self.channel_axis, self.channels)
        return np.moveaxis(np.asarray(voxels).reshape(shape), self.channel_axis, 0)


def inspect(path: Path) -> Scan:
    """Read the header of a .nrrd or .nhdr file."""
    with parsing(path):
        return _interpret(path, *read_header(path))


def read_header(path: Path) -> TextHeader:
    """Parse the header, without judging its fields."""
    lines: list[str] = []
    with open_file(path) as file:
        if not (start := file.read(512)).startswith(b"NRRD"):
            raise not_a("an NRRD", path, start)
        for line in header_lines(path, file):
            lines.append(_in_usual_spelling(line) if lines else line)
            # The lines that follow a LIST are file names.
            if not line.strip() or re.match(r"data file: *LIST\b", lines[-1]):
                break
        end = file.tell()
    if lines[-1].strip() and not any(line.startswith("data file:") for line in lines):
        raise cut_in_header(path)
    with parsing(path):
        # Given bytes, pynrrd would drop the letters of a segment's name that are not ASCII.
        fields = dict(nrrd.read_header(lines))
    if "data file" in fields:
        return TextHeader(fields, detached_file(path, fields["data file"]))
    return TextHeader(fields, path, end)


def _in_usual_spelling(line: str) -> str:
    """A header's line as pynrrd expects it. The format ignores the case of names and of terms."""
    name, colon, value = line.partition(":")
    if value.startswith("="):  # A key and its value, which must not pass for a field.
        return line if name.startswith("Segment") else "#"
    if not colon or name.startswith("#"):
        return line
    if (field := _FIELDS.get(name.lower().replace(" ", ""))) is None:
        return "#"
    return f"{field}:{value.lower() if field in _CASELESS else value}"


def _interpret(path: Path, header: Header, data_path: Path, start: int) -> Scan:
    sizes = header["sizes"].tolist()
    if len(sizes) != header["dimension"]:
        raise ValueError(f"{header['dimension']} dimensions, but the sizes {sizes}")
    if "complex" in header.get("kinds", ()):
        raise complex_data(path)
    axes = _spatial_axes(header)
    others = [axis for axis in range(len(sizes)) if axis not in axes]
    channel_axis = max(others, key=sizes.__getitem__, default=len(sizes))
    signs = _TO_RAS.get(header.get("space", "").removesuffix("-time"))
    channels = count_channels(path, [sizes[axis] for axis in others])
    segments = _segments(header, channels)
    facts: dict[str, Any] = {
        "path": path,
        "parts": (path, data_path),
        "shape": spatial_shape([sizes[axis] for axis in axes]),
        "channels": channels,
        "channel_axis": 3 - bisect(axes, channel_axis) if others else 0,
        "dtype": _voxel_type(header),
        "affine": np.diag([*(signs or _LPS), 1]) @ _affine(path, header, axes),
        "placed": "space directions" in header,
        "segments": segments,
        "is_segmentation": bool(segments),
        "warnings": {} if signs else guessed_axes(path, "LPS", "names no anatomical space"),
    }
    start = _skip_lines(data_path, header, start)
    encoding, offset = header["encoding"], header.get("byte skip", 0)
    if offset < (0 if encoding in _TEXT else -1):
        raise ValueError(f"a byte skip of {offset}")
    if encoding in _TEXT:
        fields = {key: header[key] for key in ("type", "dimension", "sizes", "encoding")}
        text = _TextScan(fields=fields, stream=Stream(data_path, "none", start + offset), **facts)
        text.stream.check_capacity(0, text.nbytes // text.dtype.itemsize)
        return text
    if encoding not in _COMPRESSIONS:
        raise ConversionError(
            f"{path} has the encoding {encoding!r}, which is not supported. Save it as raw or gzip."
        )
    scan = PackedScan(
        stream=Stream(data_path, _COMPRESSIONS[encoding], start), offset=max(offset, 0), **facts
    )
    if offset == -1:  # The voxels are the last bytes.
        return replace(scan, offset=max(scan.stream.length(scan.nbytes) - scan.nbytes, 0))
    return scan


def _spatial_axes(header: Header) -> list[int]:
    count = header["dimension"]
    if "space directions" not in header:
        kinds = header.get("kinds", ["domain"] * count)
        return [axis for axis in range(count) if kinds[axis] in _SPATIAL_KINDS][:3]
    axes = [axis for axis in range(count) if _directions(header)[axis].any()]
    if not 2 <= len(axes) <= 3:
        raise ValueError(f"{len(axes)} of its axes have a direction in space")
    return axes


def _directions(header: Header) -> Array:
    """An axis of channels has no direction, and ITK gives time one outside of space."""
    directions: Array = np.asarray(header["space directions"], float)
    return np.nan_to_num(directions[:, :3])


def _affine(path: Path, header: Header, axes: list[int]) -> Array:
    """The affine in the file's own space."""
    if "space directions" not in header:
        return _affine_of_scales(path, header, axes)
    affine = make_affine(_directions(header)[axes], header.get("space origin", np.zeros(3))[:3])
    for row, unit in enumerate(header.get("space units", ())[:3]):
        affine[row] *= millimetres(unit, path)
    return affine


def _affine_of_scales(path: Path, header: Header, axes: list[int]) -> Array:
    """The affine of axes that have no direction in space, but may have steps or ends."""
    affine = np.eye(4)
    for index, axis in enumerate(axes):
        step, least, greatest = (
            float(header[name][axis]) if name in header else math.nan
            for name in ("spacings", "axis mins", "axis maxs")
        )
        # The ends of an axis are the outer edges of its cells, unless its samples are nodes.
        is_node = "centerings" in header and header["centerings"][axis] == "node"
        intervals = int(header["sizes"][axis]) - (1 if is_node else 0)
        if math.isnan(step):
            step = (greatest - least) / intervals if intervals else math.nan
        step = 1.0 if math.isnan(step) else step
        centre = 0.0 if math.isnan(least) else least + (0 if is_node else step / 2)
        unit = millimetres(header["units"][axis] if "units" in header else None, path)
        affine[index, [index, 3]] = step * unit, centre * unit
    return affine if len(axes) == 3 else make_affine(affine[:2, :2], affine[:2, 3])


def _voxel_type(header: Header) -> np.dtype[Any]:
    """The voxels' type. pynrrd tells it only by reading voxels, so it is given none to read."""
    fields: Header = {key: header[key] for key in ("type", "endian") if key in header}
    if header["encoding"] in _TEXT:
        fields["endian"] = sys.byteorder
    empty: Header = {**fields, "dimension": 1, "sizes": np.zeros(1, int), "encoding": "raw"}
    return np.asarray(nrrd.read_data(empty, io.BytesIO())).dtype


def _skip_lines(path: Path, header: Header, start: int) -> int:
    """Where the data starts in its file."""
    with open_file(path) as file:
        file.seek(start)
        for _ in range(header.get("line skip", 0)):
            if not file.readline(HEADER_LIMIT):
                break
        return file.tell()


def _segments(header: Header, layers: int) -> tuple[Segment, ...]:
    """Slicer's segments. Its older versions give each a layer, and do not say so."""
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
