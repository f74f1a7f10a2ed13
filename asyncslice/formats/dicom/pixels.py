"""Decoding a file's frames from where its header ends, so that the header is parsed only once."""

import io
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import pydicom
from pydicom import uid
from pydicom.dataelem import DataElement, RawDataElement
from pydicom.pixels.decoders.base import get_decoder
from pydicom.pixels.utils import as_pixel_options, iter_pixels
from pydicom.tag import Tag

from asyncslice.errors import ConversionError
from asyncslice.formats.dicom.elements import (
    PIXEL_KEYWORDS,
    UNDEFINED_LENGTH,
    PixelElement,
    code,
    has,
)
from asyncslice.formats.refusals import damaged, too_short
from asyncslice.grid import Array

_IMAGE_PIXEL_TAGS = [
    Tag(keyword)
    for keyword in (
        *("SamplesPerPixel", "PhotometricInterpretation", "PlanarConfiguration", "NumberOfFrames"),
        *("Rows", "Columns", "BitsAllocated", "BitsStored", "PixelRepresentation"),
    )
]
_FLOATS = {"FloatPixelData": "float32", "DoubleFloatPixelData": "float64"}
_syntax = lru_cache(maxsize=16)(uid.UID)
_END_OF_FRAGMENTS = (0xFFFE, 0xE0DD)
_UNCOMPRESS = "Export it uncompressed, or unpack it with `gdcmconv --raw`."


class Layout(NamedTuple):
    """The size of a frame."""

    columns: int
    rows: int
    samples: int


@dataclass(frozen=True)
class Pixels:
    """How a file's frames are encoded.

    Attributes:
        options: What pydicom's decoders need to know.
    """

    syntax: uid.UID
    offset: int = field(compare=False)
    options: dict[str, Any]

    @property
    def layout(self) -> Layout:
        """The size of each frame."""
        return Layout(*(self.options[key] for key in ("columns", "rows", "samples_per_pixel")))

    @property
    def count(self) -> int:
        """The number of frames."""
        return int(self.options["number_of_frames"])

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of one sample."""
        kind = "i" if self.options.get("pixel_representation") else "u"
        integer = f"{kind}{max(self.options['bits_allocated'] // 8, 1)}"
        return np.dtype(_FLOATS.get(self.options["pixel_keyword"], integer))

    @property
    def needs_gdcm(self) -> bool:
        """Whether pydicom is left to choose a decoder, which is GDCM wherever that is installed."""
        return self.syntax.is_compressed and not self._plugin

    @property
    def is_negative(self) -> bool:
        """Whether the least value is meant to be white."""
        return bool(self.options["photometric_interpretation"] == "MONOCHROME1")

    def invert(self, stored: Array) -> Array:
        """Mirror values within the range of the stored bits, which loses none of them."""
        bits = self.options.get("bits_stored") or self.options["bits_allocated"]
        least_plus_greatest = {"u": 2**bits - 1, "i": -1, "f": 0}[self.dtype.kind]
        return np.asarray(least_plus_greatest - stored)

    def frames(self, path: Path, file: IO[bytes]) -> Iterator[Array]:
        """Each frame as (y, x), or in colour as (y, x, 3)."""
        file.seek(self.offset)
        count = 0
        try:
            for count, frame in enumerate(self._decode(file), 1):
                if count <= self.count:
                    yield frame
        except MemoryError:
            raise
        except Exception as error:  # Each decoder has errors of its own.
            cause = " ".join(str(error).split())
            raise ConversionError(
                f"{path} is corrupt, or uses a variant of {self.syntax.name} that is not "
                f"supported ({cause}). {_UNCOMPRESS}"
            ) from error
        if count < self.count:
            raise damaged(path, f"holds only {count} of its {self.count} frames")

    def _decode(self, file: Any) -> Iterator[Array]:
        if self.syntax.is_deflated:
            file.seek(0)
            dataset = pydicom.dcmread(file)
            if self.options["bits_allocated"] > 1:
                return iter_pixels(dataset)
            file = io.BytesIO(dataset.PixelData)
        if self.options["bits_allocated"] == 1 and not self.syntax.is_compressed:
            return self._unpack_bits(file)
        # Without indices, pydicom fails to correct the unused bits of a compressed frame.
        is_wide = self.options["bits_allocated"] > 8
        frames = get_decoder(self.syntax).iter_array(
            file,
            indices=range(self.count) if is_wide else None,
            decoding_plugin=self._plugin,
            **self.options,
        )
        return (frame for frame, _ in frames)

    @property
    def _plugin(self) -> str:
        """A decoder that is safe to run in this process; else nothing, for pydicom's choice."""
        if self.syntax == uid.RLELossless:
            return "pydicom"
        is_plain = self.options["samples_per_pixel"] == 1 and self.options["bits_allocated"] <= 16
        is_jpeg2000 = self.syntax in (uid.JPEG2000, uid.JPEG2000Lossless)
        has_pillow = "pillow" in get_decoder(self.syntax).available_plugins
        return "pillow" if is_plain and is_jpeg2000 and has_pillow else ""

    def _unpack_bits(self, file: IO[bytes]) -> Iterator[Array]:
        """Frames of one bit a pixel. They are not padded, so a frame may begin within a byte."""
        columns, rows, _ = self.layout
        start = file.tell()
        for index in range(self.count):
            first, skipped = divmod(index * rows * columns, 8)
            file.seek(start + first)
            data = np.frombuffer(file.read(-(-(skipped + rows * columns) // 8)), np.uint8)
            bits = np.unpackbits(data, bitorder="little")
            yield bits[skipped : skipped + rows * columns].reshape(rows, columns)


def describe_pixels(path: Path, file: IO[bytes], dataset: Any, element: PixelElement) -> Pixels:
    """Check that a file holds all of its pixels, in an encoding that can be decoded."""
    syntax = _transfer_syntax(dataset)
    options = _pixel_options(dataset) | {"pixel_keyword": PIXEL_KEYWORDS[element.tag]}
    options["number_of_frames"] = int(options["number_of_frames"])
    if element.vr:
        options["pixel_vr"] = element.vr
    pixels = Pixels(syntax, element.offset, options)
    try:
        is_decodable = get_decoder(syntax).is_available
    except NotImplementedError:
        is_decodable = False
    if not is_decodable:
        raise ConversionError(
            f"{path} is encoded as {syntax.name}, for which no decoder is installed. {_UNCOMPRESS}"
        )
    columns, rows, samples = pixels.layout
    if options["bits_allocated"] not in (1, 8, 16, 32, 64) or not min(columns, rows, samples):
        raise ValueError(f"{columns} x {rows} pixels of {options['bits_allocated']} bits")
    size = file.seek(0, io.SEEK_END)
    if element.length == UNDEFINED_LENGTH:
        _check_fragments(path, file, element.offset)
    elif not syntax.is_deflated:
        bits = columns * rows * samples * options["bits_allocated"] * pixels.count
        if options["photometric_interpretation"] == "YBR_FULL_422":
            bits = bits * 2 // 3
        if bits > 8 * (held := min(element.length, size - element.offset)):
            raise too_short(path, -(-bits // 8), held)
    return pixels


def _pixel_options(dataset: Any) -> dict[str, Any]:
    """What pydicom's decoders need to know. The slices of a series share its conversion."""
    elements = [dataset.get_item(tag, keep_deferred=True) for tag in _IMAGE_PIXEL_TAGS]
    if has(dataset, "ExtendedOffsetTable") or DataElement in map(type, elements):
        return as_pixel_options(dataset)
    return _convert_options(*(raw._replace(value_tell=0) for raw in elements if raw))


@lru_cache(maxsize=64)
def _convert_options(*elements: RawDataElement) -> dict[str, Any]:
    return as_pixel_options(pydicom.Dataset({element.tag: element for element in elements}))


def _transfer_syntax(dataset: Any) -> uid.UID:
    if stated := code(dataset.file_meta, "TransferSyntaxUID"):
        return _syntax(stated)
    is_implicit, is_little_endian = dataset.original_encoding
    explicit = uid.ExplicitVRLittleEndian if is_little_endian else uid.ExplicitVRBigEndian
    return uid.ImplicitVRLittleEndian if is_implicit else explicit


def _check_fragments(path: Path, file: IO[bytes], position: int) -> None:
    while file.seek(position) and len(item := file.read(8)) == 8:
        group, element, length = struct.unpack("<HHI", item)
        if (group, element) == _END_OF_FRAGMENTS:
            return
        if group != _END_OF_FRAGMENTS[0]:
            break
        position += 8 + length
    raise damaged(path, "is truncated: its compressed data ends early")
