"""Running one plan on vector C, portable C and the NumPy reference."""

from contextlib import contextmanager
from functools import partial

import numpy as np
from google_crc32c import value as crc32c

from asyncslice.read import _kernel, blosc, reference
from asyncslice.read.execution import encode_delta, encode_lz4, execute, kernel_name
from asyncslice.read.plan import Chunks, Codec, Plan, plain_outputs, stack_header

C_PATHS = ("vector", "portable")
PATHS = (*C_PATHS, "reference")
ENCODERS = {
    "lz4": (Codec.BLOSC, encode_lz4),
    "numcodecs": (Codec.BLOSC, partial(blosc.compress, compressor="lz4")),
    "zstd": (Codec.BLOSC, partial(blosc.compress, compressor="zstd")),
    "delta": (Codec.DELTA, encode_delta),
    "none": (Codec.RAW, np.ndarray.tobytes),
}


@contextmanager
def instructions(path):
    usual = kernel_name()
    _kernel.select(path == "vector")
    try:
        yield
    finally:
        _kernel.select(usual != "portable")


def run(plan, path, **options):
    """The targets that a plan gives, and the bytes that it reads. Its own stay as they are."""
    plan = plan._replace(targets=[target.copy() for target in plan.targets])
    if path == "reference":
        return plan.targets, reference.execute(plan)
    with instructions(path):
        return plan.targets, execute(plan, **options)


def stored(frames, codec, dtype, shape, tile=None):
    """A stack of these frames, each with a right checksum."""
    chunks = [frame + crc32c(frame).to_bytes(4, "little") for frame in frames]
    sizes = np.array([*map(len, chunks)])
    entries = np.column_stack([sizes.cumsum() - sizes, sizes, [*map(crc32c, frames)]])
    table = stack_header(codec, np.dtype(dtype), shape, tile) + entries.astype(np.uint64).tobytes()
    return Chunks(table, b"".join(chunks))


def tiled(voxels, compression, tile=None):
    """A stack of (channels, slices, height, width) voxels, in tiles."""
    codec, encode = ENCODERS[
        compression if voxels.itemsize <= 2 or compression != "delta" else "lz4"
    ]
    height, width = tile or voxels.shape[2:]
    margins = (0, -voxels.shape[2] % height), (0, -voxels.shape[3] % width)
    padded = np.pad(voxels, ((0, 0), (0, 0), *margins))
    frames = [
        encode(padded[:, position, top : top + height, left : left + width].copy())
        for position in range(voxels.shape[1])
        for top in range(0, voxels.shape[2], height)
        for left in range(0, voxels.shape[3], width)
    ]
    return stored(frames, codec, voxels.dtype, voxels.shape, tile)


def copying(chunks):
    """The plan that copies a whole stack."""
    _, dtype, shape, _ = chunks.header
    return Plan([chunks], plain_outputs(shape[0], shape[1:], dtype), [np.zeros(shape, dtype)])


def bits(array):
    """Values to compare exactly: the sign of 0 counts, and the payload of NaN does not."""
    if array.dtype.kind != "f":
        return array
    return np.where(np.isnan(array), np.nan, array).astype(array.dtype).view(f"u{array.itemsize}")
