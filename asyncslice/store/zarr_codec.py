"""The delta codec for zarr-python, which finds it through an entry point."""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from zarr.abc.codec import BytesBytesCodec
from zarr.core.array_spec import ArraySpec
from zarr.core.buffer import Buffer

from asyncslice.checks import whole_number
from asyncslice.errors import StoreError, UsageError
from asyncslice.read.arrays import decode_frame
from asyncslice.read.execution import encode_delta
from asyncslice.read.plan import Codec, DamageError
from asyncslice.store.codec import DELTA_NAME


@dataclass(frozen=True)
class DeltaCodec(BytesBytesCodec):
    """Takes a chunk's bytes as rows of `width` little-endian integers of `typesize` bytes."""

    typesize: int
    width: int
    is_fixed_size = False

    def __post_init__(self) -> None:
        whole_number("width", self.width, 1)
        if self.typesize not in (1, 2):
            raise UsageError(f"{DELTA_NAME} has a typesize of 1 or 2, not {self.typesize!r}.")

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Self:
        return cls(**data["configuration"])

    def to_dict(self) -> dict[str, Any]:
        return {
            "name": DELTA_NAME,
            "configuration": {"typesize": self.typesize, "width": self.width},
        }

    def compute_encoded_size(self, input_byte_length: int, chunk_spec: ArraySpec) -> int:
        raise NotImplementedError("The size depends on the voxels.")

    async def _encode_single(self, chunk_data: Buffer, chunk_spec: ArraySpec) -> Buffer:
        rows = np.ascontiguousarray(chunk_data.as_numpy_array()).view(f"u{self.typesize}")
        return chunk_spec.prototype.buffer.from_bytes(encode_delta(rows.reshape(-1, self.width)))

    async def _decode_single(self, chunk_data: Buffer, chunk_spec: ArraySpec) -> Buffer:
        dtype, rows = np.dtype(f"u{self.typesize}"), math.prod(chunk_spec.shape) // self.width
        try:
            voxels = decode_frame(chunk_data.to_bytes(), Codec.DELTA, dtype, rows, self.width)
        except DamageError as error:
            raise StoreError(f"The array is damaged: {error}.") from error
        return chunk_spec.prototype.buffer.from_bytes(voxels.astype(f"<u{self.typesize}").tobytes())
