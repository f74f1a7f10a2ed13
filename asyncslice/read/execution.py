"""Carrying out a plan, in the C kernel or, where that was not built, in the NumPy reference."""

import os
import warnings
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np

from asyncslice.errors import AsyncSliceWarning, UsageError
from asyncslice.grid import Array
from asyncslice.read import blosc
from asyncslice.read.plan import ChunkError, Chunks, Codec, DamageError, Plan, StackHeader, Status

VARIABLE = "ASYNCSLICE_KERNEL"


@cache
def _kernel() -> tuple[Any, str]:
    """Return the C module or the reference, and the name of what runs."""
    wanted = os.environ.get(VARIABLE, "")
    if wanted not in ("", "portable", "reference"):
        raise UsageError(f'{VARIABLE} must be "portable", "reference" or unset, not {wanted!r}.')
    if wanted != "reference":
        with suppress(ImportError):
            from asyncslice.read import _kernel as module

            return module, module.select(not wanted)
    from asyncslice.read import reference

    return reference, "reference"


def kernel_name() -> str:
    """Name what reads voxels: C as "avx2", "neon" or "portable", or the NumPy "reference"."""
    return _kernel()[1]


@cache
def warn_without_kernel() -> None:
    """Say once that the fast path is missing."""
    if kernel_name() == "reference" and os.environ.get(VARIABLE) != "reference":
        warnings.warn(
            "The C kernel of asyncslice was not built, so samples are made in NumPy: the same "
            "values, many times more slowly. Install GCC or Clang and Python's headers, and then "
            "asyncslice again, with `pip install --force-reinstall --no-deps --no-cache-dir`.",
            AsyncSliceWarning,
            stacklevel=3,
        )


def execute(plan: Plan, progress: memoryview | None = None, *, bypass_cache: bool = False) -> int:
    """Fill the plan's targets, and count the stored bytes that were read.

    Args:
        progress: One int64, which is kept at the `sample` of the output in hand.
        bypass_cache: For targets that this process will not read. It saves a third of the time.

    Raises:
        ChunkError: A chunk is damaged or cannot be read.
    """
    module, name = _kernel()
    if name == "reference":
        return int(module.execute(plan, progress))
    status, number, output, position, bytes_read = module.execute(
        plan, progress, blosc.decompress, bypass_cache
    )
    if not status:
        return int(bytes_read)
    if status == Status.NO_MEMORY:
        raise MemoryError("There is not enough memory for the voxels that one sample touches.")
    if status == Status.READ_FAILED:
        raise ChunkError(output, position) from OSError(number, os.strerror(number))
    raise ChunkError(output, position) from DamageError(Status(status))


def touched_chunks(headers: list[bytes], plan: Plan) -> list[Array]:
    """Return, for each stack, the sorted numbers of the chunks that `execute` would read.

    The stacks' `headers` stand in for those of the plan, which need not be open yet.
    """
    module, _ = _kernel()
    marks = [np.zeros(StackHeader.parse(header).grid, bool) for header in headers]
    stacks = [Chunks(header, b"") for header in headers]
    module.mark_chunks(plan._replace(stacks=stacks, targets=marks))
    return [marked.ravel().nonzero()[0] for marked in marks]


def encode_lz4(pixels: Array) -> bytes:
    """Encode a C-contiguous, little-endian array as a Blosc frame that is quick to decode.

    Rows run along the last axis.
    """
    module, _ = _kernel()
    return bytes(module.encode(pixels, Codec.BLOSC))


def encode_delta(pixels: Array) -> bytes:
    """Encode C-contiguous, little-endian integers as a delta frame, in rows along the last axis."""
    module, _ = _kernel()
    return bytes(module.encode(pixels, Codec.DELTA))
