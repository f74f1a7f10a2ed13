"""Writing one field in one plane as an OME-Zarr and NIfTI-Zarr image."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from google_crc32c import value as crc32c

from asyncslice.errors import ConversionError
from asyncslice.grid import Array, Geometry
from asyncslice.read.plan import CHECKSUM_SIZE
from asyncslice.store.catalog import GROUP_KEY
from asyncslice.store.codec import DELTA_NAME, encode_chunk, zarr_compressors
from asyncslice.store.records import Shard
from asyncslice.store.shard_index import MAX_CHUNKS, encode_index, index_checksum
from asyncslice.store.tiles import cut_tiles, tile_count, tile_shape

_SLAB = 32


@dataclass(frozen=True)
class Image:
    """A field as other tools will see it, and how it is to be stored.

    Attributes:
        voxels: (c, z, y, x), on the grid of `geometry`.
        nifti_header: The NIfTI header that describes these voxels.
        chunks: As `parse_chunks` gives it.
    """

    name: str
    voxels: Array
    geometry: Geometry
    nifti_header: bytes
    compression: str
    chunks: str


def write_image(root: Path, key: str, image: Image, plane: str) -> Shard:
    """Write the folder `root / key`, whose parent must exist, chunked for `plane`."""
    compression, stack = image.compression, image.geometry.stack(image.voxels, plane)
    _, depth, height, width = stack.shape
    tile = tile_shape(image.chunks, height, width)
    if (chunks := depth * tile_count(tile, height, width)) > MAX_CHUNKS:
        raise ConversionError(
            f"{image.name!r} would have {chunks:,} chunks, and the limit is {MAX_CHUNKS:,}. Pass "
            "larger --chunks."
        )
    axes = "czyx" if len(image.voxels) > 1 else "zyx"
    shard_key = f"{key}/0/c" + "/0" * len(axes)
    folder = root / key
    # One level at a time, so that an abandoned job cannot bring back a folder that was removed.
    levels = reversed(Path(shard_key).relative_to(key).parents)
    for path in [*levels, Path("nifti"), Path("nifti/c")]:
        (folder / path).mkdir()
    (folder / GROUP_KEY).write_bytes(encode_group({"ome": _ome_metadata(image, axes)}))
    shape, cut = image.voxels.shape[-len(axes) :], 2 - image.geometry.planes[plane]
    metadata = _voxel_metadata(shape, cut, tile, image.voxels.dtype.name, compression)
    (folder / "0" / GROUP_KEY).write_bytes(metadata)
    (folder / "nifti" / GROUP_KEY).write_bytes(_header_metadata(len(image.nifti_header)))
    (folder / "nifti/c/0").write_bytes(image.nifti_header)
    return _write_shard(root, shard_key, stack, tile, cut, compression)


def iter_slices(stack: Array) -> Iterator[Array]:
    """The (c, height, width) slices of a `Geometry.stack`, each quick to read through."""
    # Slices across the fastest axis would each touch every cache line of the volume. Copied a few
    # dozen at a time, they take a third as long.
    scattered = abs(stack.strides[1]) == stack.itemsize
    for first in range(0, stack.shape[1], _SLAB):
        slab = stack[:, first : first + _SLAB]
        yield from (slab.copy(order="K") if scattered else slab).swapaxes(0, 1)


def image_files(shard: Shard) -> list[str]:
    """The keys of the files that other tools need beside a shard."""
    image = "/".join(shard.key.split("/")[:2])
    names = [GROUP_KEY, f"0/{GROUP_KEY}", f"nifti/{GROUP_KEY}", "nifti/c/0"]
    return [f"{image}/{name}" for name in names]


def _write_shard(
    root: Path, key: str, stack: Array, tile: tuple[int, int], axis: int, compression: str
) -> Shard:
    """Stream the tiles of each slice in turn to a file, and then the index."""
    grid = stack.shape[1], math.ceil(stack.shape[2] / tile[0]), -1
    sizes, checksums = [], []
    with (root / key).open("wb") as file:
        for pixels in iter_slices(stack):
            parts = []
            for voxels in cut_tiles(pixels, tile):
                body = encode_chunk(voxels, compression)
                checksums.append(crc32c(body))
                sizes.append(len(body) + CHECKSUM_SIZE)
                parts += [body, checksums[-1].to_bytes(CHECKSUM_SIZE, "little")]
            file.write(b"".join(parts))
        index = encode_index(np.reshape(sizes, grid), np.reshape(checksums, grid), axis)
        file.write(index)
        return Shard(key, file.tell(), tile, axis, index_checksum(index, len(sizes)))


def encode_group(attributes: dict[str, Any]) -> bytes:
    """The zarr.json of a group."""
    import zarr  # It is slow to import, and only the converter needs it.

    files: dict[str, Any] = {}
    zarr.create_group(files, attributes=attributes, zarr_format=3)
    return bytes(files[GROUP_KEY].to_bytes())


def _encode_array(**arguments: Any) -> bytes:
    """The metadata of the array that `zarr.create_array` makes from these arguments."""
    import zarr
    from zarr.registry import register_codec

    from asyncslice.store.zarr_codec import DeltaCodec

    # A checkout that is not installed has no entry point to do this.
    register_codec(DELTA_NAME, DeltaCodec)
    files: dict[str, Any] = {}
    zarr.create_array(files, fill_value=0, filters=None, zarr_format=3, **arguments)
    return bytes(files[GROUP_KEY].to_bytes())


@lru_cache(256)
def _voxel_metadata(
    shape: tuple[int, ...], cut: int, tile: tuple[int, int], dtype: str, compression: str
) -> bytes:
    """An array in one shard, whose slices lie across the axis `cut` of (z, y, x)."""
    chunk = (*shape[:-3], *tile[:cut], 1, *tile[cut:])
    return _encode_array(
        shape=shape,
        shards=tuple(-(-size // side) * side for size, side in zip(shape, chunk, strict=True)),
        chunks=chunk,
        dtype=dtype,
        serializer={"name": "bytes", "configuration": {"endian": "little"}},
        compressors=zarr_compressors(compression, np.dtype(dtype), tile[1]),
        dimension_names=list("czyx"[-len(shape) :]),
    )


@cache
def _header_metadata(size: int) -> bytes:
    return _encode_array(shape=(size,), chunks=(size,), dtype="uint8", compressors=None)


def _ome_metadata(image: Image, axes: str) -> dict[str, Any]:
    space = [{"name": name, "type": "space", "unit": "millimeter"} for name in "zyx"]
    scale = [1.0, *image.geometry.spacing[::-1]][-len(axes) :]
    level = {"path": "0", "coordinateTransformations": [{"type": "scale", "scale": scale}]}
    multiscale = {
        "name": image.name,
        "axes": [{"name": "c", "type": "channel"}, *space][-len(axes) :],
        "datasets": [level],
    }
    return {"version": "0.5", "multiscales": [multiscale]}
