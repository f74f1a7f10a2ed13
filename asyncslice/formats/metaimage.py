"""MetaImage, as .mha or as .mhd with a data file. SimpleITK reads it."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import SimpleITK

from asyncslice.errors import ConversionError
from asyncslice.formats.grids import (
    LPS_TO_RAS,
    count_channels,
    guessed_axes,
    make_affine,
    spatial_shape,
)
from asyncslice.formats.refusals import cut_in_header, damaged, invalid_header, not_a
from asyncslice.formats.scan import Scan
from asyncslice.formats.stream import Stream, check_deflated, open_file
from asyncslice.formats.text_header import TextHeader, detached_file, header_lines
from asyncslice.grid import Array

_LAST_FIELD = "ElementDataFile"
_DIRECTION_FIELDS = {"TransformMatrix", "Rotation", "Orientation"}
_ORIGIN_FIELDS = {"Offset", "Position", "Origin"}
_TRUE = ("T", "t", "1")


@dataclass(frozen=True, kw_only=True, eq=False)
class _MetaImage(Scan):
    stream: Stream

    def read(self) -> Array:
        if self.stream.compression != "none":
            # ITK only prints a remark about a damaged stream, and returns whatever it has.
            check_deflated(self.stream.path, self.stream.start, self.nbytes)
        try:
            image = _reader(self.path).Execute()
        except RuntimeError as error:
            if "allocate" in str(error):
                raise MemoryError from error
            raise damaged(self.stream.path, f"is truncated or corrupt ({_cause(error)})") from error
        voxels: Array = SimpleITK.GetArrayFromImage(image)
        if image.GetNumberOfComponentsPerPixel() > 1:
            voxels = np.moveaxis(voxels, -1, 0)
        return voxels.reshape(self.channels, *self.shape[::-1])


def inspect(path: Path) -> Scan:
    """Read the header of a .mha or .mhd file."""
    fields, data_path, start = read_header(path)
    reader = _reader(path)
    try:
        reader.ReadImageInformation()
        sample = SimpleITK.Image([1, 1], reader.GetPixelID())
        skipped = max(int(fields.get("HeaderSize", 0)), 0)
    except (RuntimeError, ValueError) as error:
        raise invalid_header(path, _cause(error)) from error
    sizes = reader.GetSize()
    steps = np.reshape(reader.GetDirection(), (len(sizes), -1)).T * np.c_[[*reader.GetSpacing()]]
    is_compressed = fields.get("CompressedData", "F").startswith(_TRUE)
    scan = _MetaImage(
        path=path,
        parts=(path, data_path),
        stream=Stream(data_path, "gzip" if is_compressed else "none", skipped or start),
        shape=spatial_shape(sizes),
        channels=count_channels(path, [*sizes[3:], reader.GetNumberOfComponents()]),
        dtype=SimpleITK.GetArrayViewFromImage(sample).dtype,
        affine=LPS_TO_RAS @ make_affine(steps[:3, :3], np.array(reader.GetOrigin()[:3])),
        placed=bool(fields.keys() & (_DIRECTION_FIELDS | _ORIGIN_FIELDS)),
        warnings={} if fields.keys() & _DIRECTION_FIELDS else guessed_axes(path, "LPS"),
    )
    is_text = not fields.get("BinaryData", "T").startswith(_TRUE)
    scan.stream.check_capacity(0, scan.nbytes // (scan.dtype.itemsize if is_text else 1))
    return scan


def _reader(path: Path) -> Any:
    name = os.fsencode(path).decode(errors="replace")
    if name != str(path):
        raise ConversionError(f"SimpleITK cannot open {path}, whose name is not UTF-8. Rename it.")
    reader = SimpleITK.ImageFileReader()
    reader.SetImageIO("MetaImageIO")
    reader.SetFileName(name)
    return reader


def read_header(path: Path) -> TextHeader:
    """Parse the header here too, since ITK does not tell where the voxels are."""
    fields: dict[str, str] = {}
    with open_file(path) as file:
        if not re.match(rb"\s*\w+\s*(=|$)", start := file.read(512)):
            raise not_a("a MetaImage", path, start)
        for line in header_lines(path, file):
            key, _, value = line.partition("=")
            fields[key.strip()] = value.strip()
            if _LAST_FIELD in fields:
                break
        name = fields.get(_LAST_FIELD, "")
        if name.upper() == "LOCAL":
            return TextHeader(fields, path, file.tell())
    if "LOCAL".startswith(name):
        raise cut_in_header(path)
    return TextHeader(fields, detached_file(path, name))


def _cause(error: Exception) -> str:
    """ITK's message, without the place in its source code."""
    return " ".join(str(error).rpartition("): ")[2].split())
