"""One NIfTI file: what its header promises, and its voxels."""

import math
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from nibabel.spatialimages import HeaderDataError

from asyncslice.errors import ConversionError
from asyncslice.formats.nifti.header import parse_header, read_header_bytes
from asyncslice.formats.nifti.names import pair_files
from asyncslice.formats.nifti.stream import COPY_AGAIN, check_capacity, read_range
from asyncslice.grid import Array

VOLUME_LIMIT = 256 * 2**30
_CIFTI_INTENTS = range(3000, 3100)
_COMPLEX_TYPES = (32, 1792, 2048)


@dataclass(frozen=True)
class Scan:
    """A file whose header has been checked.

    Attributes:
        shape: (x, y, z), in the file's own voxel order.
        dtype: Of one channel, in the file's byte order.
        interleaved: Whether the channels of a voxel lie side by side, as in RGB.
        affine: The sform, else the qform, else nibabel's guess from the voxel size.
        placed: Whether the header has an sform or a qform at all.
        rival_affine: The qform, where the header has both.
    """

    path: Path
    header: bytes
    offset: int
    shape: tuple[int, int, int]
    channels: int
    dtype: np.dtype[Any]
    interleaved: bool
    slope: float
    intercept: float
    affine: Array
    placed: bool
    rival_affine: Array | None

    @property
    def nbytes(self) -> int:
        """The size of the voxels."""
        return math.prod(self.shape) * self.channels * self.dtype.itemsize

    def read(self) -> Array:
        """The unscaled voxels as a writable (c, z, y, x) array in this machine's byte order."""
        voxels = read_range(self.path, self.offset, self.nbytes).view(self.dtype)
        if not self.dtype.isnative:
            voxels = voxels.byteswap(inplace=True).view(self.dtype.newbyteorder("="))
        if self.interleaved:
            return np.moveaxis(voxels.reshape(*self.shape[::-1], self.channels), -1, 0)
        return voxels.reshape(self.channels, *self.shape[::-1])


class _UnsupportedError(Exception):
    """Completes the sentence that begins with the file's name."""


def open_scan(file: str) -> Scan:
    """Read a file's header, and refuse at once whatever cannot be a whole volume of numbers."""
    header_path, voxel_path = pair_files(Path(file))
    block = read_header_bytes(header_path)
    try:
        scan = replace(_interpret(block, header_path == voxel_path), path=voxel_path)
    except _UnsupportedError as error:
        raise ConversionError(f"{header_path} {error}") from None
    except (HeaderDataError, ValueError, KeyError, OverflowError) as error:
        problem = f"has an invalid header ({error})"
        raise ConversionError(f"{header_path} {problem}. {COPY_AGAIN}") from error
    check_capacity(voxel_path, scan.offset + scan.nbytes)
    return scan


# A patient may have a hundred masks with one and the same header.
@lru_cache(maxsize=64)
def _interpret(block: bytes, single_file: bool) -> Scan:
    header: Any = parse_header(block)
    if int(header["intent_code"]) in _CIFTI_INTENTS:
        raise _UnsupportedError(
            "is a CIFTI file: it holds a matrix of surface data, not a volume. Leave it out, or "
            "extract its volume with `wb_command -cifti-separate`."
        )
    dtype, colours = _voxel_type(header)
    shape, channels = _split_shape(header.get_data_shape(), colours)
    slope, intercept = (None, None) if colours else header.get_slope_inter()
    with np.errstate(all="ignore"):
        affine = _complete(header.get_best_affine(), shape)
        rival_affine = _rival_affine(header)
    scan = Scan(
        path=Path(),
        header=block,
        # The standard reads an offset that points into the header as the first byte after it.
        offset=max(header.get_data_offset(), len(block) + 4 if single_file else 0),
        shape=shape,
        channels=channels,
        dtype=dtype,
        interleaved=bool(colours),
        slope=1.0 if slope is None else float(slope),
        intercept=0.0 if intercept is None else float(intercept),
        affine=affine,
        placed=bool(header["sform_code"] or header["qform_code"]),
        rival_affine=rival_affine,
    )
    if scan.nbytes > VOLUME_LIMIT:
        raise _UnsupportedError(
            f"has a header that claims {scan.nbytes / 2**30:,.0f} GiB of voxels (shape "
            f"{header.get_data_shape()}), above the limit of {VOLUME_LIMIT // 2**30} GiB a volume. "
            "If the header is right, split the volume; otherwise copy the file again."
        )
    return scan


def _voxel_type(header: Any) -> tuple[np.dtype[Any], int]:
    """The type of one channel, and the number of colours if the voxels are RGB or RGBA."""
    if int(header["datatype"]) in _COMPLEX_TYPES:
        raise _UnsupportedError(
            "holds complex data. Save its magnitude, or its real and imaginary parts as channels."
        )
    dtype = header.get_data_dtype()
    if dtype.names:
        return np.dtype(np.uint8), len(dtype.names)
    if dtype.kind not in "iuf" or dtype.itemsize > 8:
        kind = header.get_value_label("datatype")
        raise _UnsupportedError(f"holds voxels of type {kind}. Save it as float32 or float64.")
    return dtype, 0


def _split_shape(dimensions: tuple[int, ...], colours: int) -> tuple[tuple[int, int, int], int]:
    if not dimensions or min(dimensions) < 1:
        raise _UnsupportedError(f"has no voxels: its shape is {dimensions}. {COPY_AGAIN}")
    x, y, z = (*dimensions, 1, 1)[:3]
    further = [size for size in (*dimensions[3:], colours) if size > 1]
    if len(further) > 1:
        raise _UnsupportedError(
            f"has the shape {dimensions}{' in colour' if colours else ''}, but only one axis "
            "beyond x, y and z can become channels. Save one file per time point."
        )
    return (x, y, z), math.prod(further)


def _complete(affine: Array, shape: tuple[int, int, int]) -> Array:
    """Give a direction to the third axis of a 2D image, which some writers leave at zero."""
    normal = np.cross(affine[:3, 0], affine[:3, 1])
    if shape[2] == 1 and not affine[:3, 2].any() and normal.any():
        affine[:3, 2] = normal / np.linalg.norm(normal)
    return affine


def _rival_affine(header: Any) -> Array | None:
    if not (header["sform_code"] and header["qform_code"]):
        return None
    try:
        return np.asarray(header.get_qform())
    except (HeaderDataError, ValueError):
        return None  # A broken qform says nothing against the sform.
