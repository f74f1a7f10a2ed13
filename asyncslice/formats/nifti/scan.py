"""One NIfTI file."""

from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from nibabel.spatialimages import HeaderDataError

from asyncslice.errors import ConversionError
from asyncslice.formats.grids import (
    coincide,
    count_channels,
    describe_sizes,
    guessed_axes,
    is_regular,
    make_affine,
    spatial_shape,
)
from asyncslice.formats.names import pair_files
from asyncslice.formats.nifti.classes import embedded_classes
from asyncslice.formats.nifti.header import parse_header, read_header_bytes
from asyncslice.formats.refusals import complex_data, parsing
from asyncslice.formats.scan import PackedScan, Scan
from asyncslice.formats.stream import Stream
from asyncslice.grid import Array
from asyncslice.units import header_lengths

_CIFTI_INTENTS = range(3000, 3100)
_COMPLEX_TYPES = (32, 1792, 2048)
_EXTENSIONS_READ = 1 << 20
# A patient may have a hundred masks with one and the same header.
_parse = lru_cache(maxsize=64)(parse_header)


def inspect(path: Path) -> Scan:
    """Read the header of a single file, or of either half of a pair."""
    header_path, voxel_path = pair_files(path)
    stream = Stream.of(header_path)
    block = read_header_bytes(stream)
    with parsing(header_path):
        header: Any = _parse(block)
        _require_real_volume(header, header_path)
        colours = len(header.get_data_dtype().names or ())
        dimensions = header.get_data_shape()
        channels = count_channels(header_path, [*dimensions[3:], colours or 1])
        facts = header_facts(block, header_path)
        offset = header.get_data_offset()
    is_single = header_path == voxel_path
    if is_single:
        offset = max(offset, len(block) + 4)
    end = min(offset, _EXTENSIONS_READ) if is_single else _EXTENSIONS_READ
    extensions = stream.read_start(end)[len(block) :] if end > len(block) + 4 else b""
    return PackedScan(
        path=voxel_path,
        parts=(header_path, voxel_path),
        stream=stream if is_single else Stream.of(voxel_path),
        offset=offset,
        shape=spatial_shape(dimensions),
        channels=channels,
        channel_axis=3 if colours else 0,
        dtype=np.dtype(np.uint8) if colours else header.get_data_dtype(),
        segments=embedded_classes(extensions, header.endianness) if channels == 1 else (),
        **facts,
    )


def header_facts(block: bytes, path: Path) -> dict[str, Any]:
    """The arguments of `Scan` that a header decides: its scaling, affine and warnings."""
    header: Any = _parse(block)
    slope, intercept = (None, None) if header.get_data_dtype().names else header.get_slope_inter()
    lengths = header_lengths(block)
    stated = _stated_affine(block)
    placed = bool(header["sform_code"] or header["qform_code"])
    warnings = {}
    if not placed:
        warnings = guessed_axes(path, "LAS", "has neither an sform nor a qform")
    elif lengths.voxel_size:
        warnings["unit sform"] = (
            f"The sform of {path} has voxels of size 1, but its pixdim says "
            f"{describe_sizes(lengths.voxel_size)}. That size is used, with the sform's directions."
        )
    elif _forms_disagree(block):
        warnings["sform and qform"] = f"The sform and qform of {path} disagree. The sform is used."
    with np.errstate(all="ignore"):
        affine = stated if lengths.as_stated else lengths.correct(stated)
    return {
        "header": block,
        "slope": 1.0 if slope is None else float(slope),
        "intercept": 0.0 if intercept is None else float(intercept),
        "affine": affine,
        "stated_affine": None if lengths.as_stated else stated,
        "placed": placed,
        "warnings": warnings,
    }


def _require_real_volume(header: Any, path: Path) -> None:
    if int(header["intent_code"]) in _CIFTI_INTENTS:
        raise ConversionError(
            f"{path} is a CIFTI file: it holds a matrix of surface data, not a volume. Leave it "
            "out, or extract its volume with `wb_command -cifti-separate`."
        )
    if int(header["datatype"]) in _COMPLEX_TYPES:
        raise complex_data(path)


@lru_cache(maxsize=64)
def _stated_affine(block: bytes) -> Array:
    """The sform, else the qform, else nibabel's guess."""
    header: Any = _parse(block)
    with np.errstate(all="ignore"):
        affine: Array = header.get_best_affine()
        if spatial_shape(header.get_data_shape())[2] == 1 and not affine[:3, 2].any():
            return make_affine(affine[:3, :2].T, affine[:3, 3])
    return affine


@lru_cache(maxsize=64)
def _forms_disagree(block: bytes) -> bool:
    header: Any = _parse(block)
    sform, shape = _stated_affine(block), spatial_shape(header.get_data_shape())
    if not (header["sform_code"] and header["qform_code"] and is_regular(sform)):
        return False
    try:
        with np.errstate(all="ignore"):
            # A quaternion in float32 is too coarse for the usual tolerance near a half turn.
            return not coincide(sform, header.get_qform(), shape, tolerance=1.0)
    except (HeaderDataError, ValueError):
        return False  # A broken qform says nothing against the sform.
