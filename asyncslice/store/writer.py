"""Writing one field in one plane as an OME-Zarr and NIfTI-Zarr image."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from google_crc32c import value as crc32c
from numcodecs import blosc

from asyncslice.grid import Array, Geometry
from asyncslice.store.codec import CHECKSUM_SIZE
from asyncslice.store.records import Shard
from asyncslice.store.store import GROUP_KEY

_SLAB = 32
_LEVELS = {"lz4": 9, "zstd": 1}
_LITTLE_ENDIAN = {"name": "bytes", "configuration": {"endian": "little"}}
_CRC = {"name": "crc32c"}


@dataclass(frozen=True)
class Image:
    """A field as other tools will see it.

    Attributes:
        voxels: (c, z, y, x), on the grid of `geometry`.
        nifti_header: The NIfTI header that describes these voxels.
        unit: OME-Zarr's name for the unit of the spacing.
    """

    name: str
    voxels: Array
    geometry: Geometry
    nifti_header: bytes
    unit: str


def write_image(root: Path, key: str, image: Image, plane: str, compression: str) -> Shard:
    """Write the folder `root / key`, whose parent must exist, with a chunk per slice of `plane`."""
    axes = "czyx" if len(image.voxels) > 1 else "zyx"
    shard_key = f"{key}/0/c" + "/0" * len(axes)
    folder = root / key
    # One level at a time, so that an abandoned job cannot bring back a folder that was removed.
    levels = reversed(Path(shard_key).relative_to(key).parents)
    for path in [*levels, Path("nifti"), Path("nifti/c")]:
        (folder / path).mkdir()
    write_group(folder, {"ome": _ome_metadata(image, axes)})
    _write_json(folder / "0", _voxel_metadata(image, axes, plane, compression))
    size = len(image.nifti_header)
    _write_json(folder / "nifti", _array_metadata([size], "uint8", [{"name": "bytes"}]))
    (folder / "nifti/c/0").write_bytes(image.nifti_header)
    stack = image.geometry.stack(image.voxels, plane)
    return Shard(shard_key, *_write_shard(root / shard_key, stack, compression))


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


def write_group(folder: Path, attributes: dict[str, Any]) -> None:
    """Make an existing folder a Zarr group."""
    (folder / GROUP_KEY).write_bytes(encode_group(attributes))


def encode_group(attributes: dict[str, Any]) -> bytes:
    """The content of a group's zarr.json."""
    return json.dumps({"zarr_format": 3, "node_type": "group", "attributes": attributes}).encode()


def _write_shard(path: Path, stack: Array, compression: str) -> tuple[int, Array]:
    """Stream the slices to a file, and return its size and their checksums."""
    count = stack.shape[1]
    index, checksums = np.empty((count, 2), "<u8"), np.empty(count, np.uint32)
    dtype = stack.dtype.newbyteorder("<")
    offset = 0
    with path.open("wb") as file:
        for position, view in enumerate(iter_slices(stack)):
            pixels = np.ascontiguousarray(view, dtype)
            body = (
                pixels.data.cast("B") if compression == "none" else _compress(pixels, compression)
            )
            checksums[position] = checksum = crc32c(body)
            file.write(body)
            file.write(checksum.to_bytes(CHECKSUM_SIZE, "little"))
            index[position] = offset, len(body) + CHECKSUM_SIZE
            offset += len(body) + CHECKSUM_SIZE
        table = index.tobytes()
        file.write(table + crc32c(table).to_bytes(CHECKSUM_SIZE, "little"))
        return file.tell(), checksums


def _compress(pixels: Array, compression: str) -> memoryview:
    return memoryview(
        blosc.compress(pixels, compression.encode(), _LEVELS[compression], blosc.SHUFFLE)
    )


def _voxel_metadata(image: Image, axes: str, plane: str, compression: str) -> dict[str, Any]:
    chunk = list(image.voxels.shape)
    chunk[3 - image.geometry.planes[plane]] = 1
    codecs: list[dict[str, Any]] = [_LITTLE_ENDIAN, _CRC]
    if compression != "none":
        settings = {
            "cname": compression,
            "clevel": _LEVELS[compression],
            "shuffle": "shuffle",
            "typesize": image.voxels.itemsize,
            "blocksize": 0,
        }
        codecs.insert(1, {"name": "blosc", "configuration": settings})
    sharding = {
        "chunk_shape": chunk[-len(axes) :],
        "codecs": codecs,
        "index_codecs": [_LITTLE_ENDIAN, _CRC],
        "index_location": "end",
    }
    metadata = _array_metadata(
        list(image.voxels.shape[-len(axes) :]),
        image.voxels.dtype.name,
        [{"name": "sharding_indexed", "configuration": sharding}],
    )
    return {**metadata, "dimension_names": list(axes)}


def _array_metadata(shape: list[int], dtype: str, codecs: list[dict[str, Any]]) -> dict[str, Any]:
    """An array that is stored in one file."""
    return {
        "zarr_format": 3,
        "node_type": "array",
        "shape": shape,
        "data_type": dtype,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": shape}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "/"}},
        "fill_value": 0,
        "codecs": codecs,
        "attributes": {},
    }


def _ome_metadata(image: Image, axes: str) -> dict[str, Any]:
    space = [{"name": name, "type": "space", "unit": image.unit} for name in "zyx"]
    scale = [1.0, *image.geometry.spacing[::-1]][-len(axes) :]
    level = {"path": "0", "coordinateTransformations": [{"type": "scale", "scale": scale}]}
    multiscale = {
        "name": image.name,
        "axes": [{"name": "c", "type": "channel"}, *space][-len(axes) :],
        "datasets": [level],
    }
    return {"version": "0.5", "multiscales": [multiscale]}


def _write_json(folder: Path, metadata: dict[str, Any]) -> None:
    (folder / GROUP_KEY).write_text(json.dumps(metadata, indent=2))
