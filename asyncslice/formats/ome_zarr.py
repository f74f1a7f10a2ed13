"""The finest level of an OME-Zarr or NIfTI-Zarr image, which zarr reads."""

import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import zarr
from zarr.storage import LocalStore

from asyncslice.errors import ConversionError
from asyncslice.formats.grids import (
    count_channels,
    guessed_axes,
    make_affine,
    millimetres,
    spatial_shape,
)
from asyncslice.formats.nifti.classes import embedded_classes
from asyncslice.formats.nifti.header import header_bytes, parse_header
from asyncslice.formats.nifti.scan import header_facts
from asyncslice.formats.refusals import damaged, parsing
from asyncslice.formats.scan import Scan
from asyncslice.formats.stream import HEADER_LIMIT
from asyncslice.grid import Array

# The anatomical orientations that an axis may state, and the direction in RAS of each.
_DIRECTIONS = {
    "-to-".join(ends[::sign]): sign * np.eye(3)[axis]
    for axis, ends in enumerate(
        [("left", "right"), ("posterior", "anterior"), ("inferior", "superior")]
    )
    for sign in (1, -1)
}
# Later versions describe axes and transformations in other ways.
_VERSIONS = ("0.1", "0.2", "0.3", "0.4", "0.5")
# zarr spends time and memory on each chunk, however little it holds.
_MOST_CHUNKS = 2**18
_MOST_TINY_CHUNKS, _TINY_CHUNK = 2**12, 256


@dataclass(frozen=True, kw_only=True, eq=False)
class _ZarrImage(Scan):
    """An image's array `level`, whose axes `order` transposes to (..., z, y, x)."""

    level: str
    order: tuple[int, ...]
    frame_axis: int | None

    @property
    def files(self) -> list[Path]:
        level = self.path / self.level
        folders = (self.path / parent for parent in Path(self.level).parents)
        files = [file for folder in folders for file in folder.iterdir() if file.is_file()]
        for top in (level, level.parent / "nifti"):
            files += [Path(folder, name) for folder, _, names in os.walk(top) for name in names]
        return sorted(files)

    @property
    def seeks_frames(self) -> bool:
        return self.frame_axis is not None

    def read(self) -> Array:
        return self._read(())

    def read_frame(self, frame: int) -> Array:
        if self.frame_axis is None:
            return super().read_frame(frame)
        return self._read((*[slice(None)] * self.frame_axis, slice(frame, frame + 1)))

    def _read(self, window: tuple[slice, ...]) -> Array:
        try:
            voxels = _open(self.path)[self.level][(*window, ...)]
        except MemoryError:
            raise
        except Exception as error:  # Each codec has errors of its own.
            problem = f"has a chunk that is truncated or corrupt ({error})"
            raise damaged(self.path, problem) from error
        voxels = voxels.astype(self.dtype.newbyteorder("="), copy=False)
        return np.asarray(voxels.transpose(self.order).reshape(-1, *self.shape[::-1]))


def inspect(path: Path) -> Scan:
    """Read the metadata of a group with `multiscales`."""
    with parsing(path):
        return _interpret(path)


def _open(path: Path) -> Any:
    return zarr.open(LocalStore(path, read_only=True), mode="r")


def _interpret(path: Path) -> Scan:
    group, prefix = _open(path), ""
    if "bioformats2raw.layout" in _ome(group):
        if "1" in group:
            raise ConversionError(
                f"{path} holds several images. Name the one to read, such as {path / '0'}, in a "
                "CSV manifest."
            )
        group, prefix = group["0"], "0/"
    if not _ome(group).get("multiscales"):
        raise ConversionError(
            f"{path} is Zarr without OME's `multiscales`, so its axes are unknown. Save it as "
            "OME-Zarr or NIfTI-Zarr."
        )
    image = _ome(group)["multiscales"][0]
    _check_version(path, _ome(group).get("version") or image.get("version"), image)
    level = image["datasets"][0]
    array = group[level["path"]]
    _check_chunks(path, array)
    axes = image.get("axes", "tczyx"[-array.ndim :])
    axes = [{"name": axis} if isinstance(axis, str) else axis for axis in axes]
    names = [axis["name"].lower() for axis in axes]
    if len(names) != array.ndim or not {"x", "y"} <= set(names) or len(set(names)) < len(names):
        raise ConversionError(
            f"{path} has the axes {names} for an array of shape {array.shape}. Name those in "
            "space x, y and z."
        )
    spatial = [names.index(name) for name in "xyz" if name in names]
    others = [axis for axis in range(array.ndim) if axis not in spatial]
    shape = spatial_shape([array.shape[axis] for axis in spatial])
    if "nifti" in group:
        facts = _nifti_facts(path, group["nifti"], shape)
    else:
        transforms = [node.get("coordinateTransformations", []) for node in (level, image)]
        facts = _ome_facts(path, axes, spatial, [*transforms[0], *transforms[1]])
    labels = _ome(group["labels"]).get("labels", []) if "labels" in group else []
    frames = [axis for axis in others if array.shape[axis] > 1]
    scan = _ZarrImage(
        path=path,
        level=prefix + level["path"],
        order=(*others, *spatial[::-1]),
        frame_axis=next((axis for axis in frames if array.chunks[axis] == 1), None),
        shape=shape,
        channels=count_channels(path, [array.shape[axis] for axis in others]),
        dtype=array.dtype if array.dtype != bool else np.dtype(np.uint8),
        attached=tuple(path / prefix / "labels" / name for name in labels),
        **facts,
    )
    if (absent := array.nchunks - array.nchunks_initialized) > 0:
        scan.warnings["absent chunks"] = (
            f"{path} lacks {absent:,} of its {array.nchunks:,} chunks, which read as "
            f"{array.fill_value}. Zarr leaves out empty chunks, but a lost one looks the same."
        )
    return scan


def _check_version(path: Path, version: object, image: Any) -> None:
    """Refuse a later version. One that is not stated shows in its coordinate systems."""
    if (version is not None and str(version) not in _VERSIONS) or "coordinateSystems" in image:
        raise ConversionError(
            f"{path} is OME-Zarr {version or '0.6 or later'}, but only versions {_VERSIONS[0]} to "
            f"{_VERSIONS[-1]} are read. Save it in one of those, or as NIfTI."
        )


def _check_chunks(path: Path, array: Any) -> None:
    count = math.prod(
        -(-size // chunk) for size, chunk in zip(array.shape, array.chunks, strict=True)
    )
    size = math.prod(map(min, array.shape, array.chunks))
    limit = _MOST_TINY_CHUNKS if size < _TINY_CHUNK else _MOST_CHUNKS
    if count > limit:
        raise ConversionError(
            f"{path} has {count:,} chunks of shape {array.chunks}, above the limit of {limit:,} "
            "for chunks of that size. Save it with larger chunks, such as whole slices."
        )


def _ome(node: Any) -> Any:
    """OME's metadata, which has a key of its own from version 0.5 on."""
    return node.attrs.get("ome", node.attrs)


def _nifti_facts(path: Path, array: Any, shape: tuple[int, ...]) -> dict[str, Any]:
    data = np.asarray(array[: HEADER_LIMIT // array.dtype.itemsize] if array.ndim else array[()])
    header = header_bytes(path, start := data.tobytes())
    parsed: Any = parse_header(header)
    if spatial_shape(parsed.get_data_shape()) != shape:
        raise ValueError(f"its NIfTI header has the shape {parsed.get_data_shape()}, not {shape}")
    segments = embedded_classes(start[len(header) :], parsed.endianness)
    return {**header_facts(header, path), "segments": segments}


def _ome_facts(
    path: Path, axes: list[Any], spatial: list[int], transforms: list[Any]
) -> dict[str, Any]:
    scale, shift = np.ones(len(axes)), np.zeros(len(axes))
    for transform in transforms:
        if transform["type"] == "scale":
            scale, shift = scale * transform["scale"], shift * transform["scale"]
        elif transform["type"] == "translation":
            shift = shift + transform["translation"]
        elif transform["type"] != "identity":
            raise ConversionError(
                f"{path} has a transformation of type {transform['type']!r}, which is not "
                "supported. Save it with a scale and a translation only, or as NIfTI-Zarr."
            )
    stated = [
        _DIRECTIONS.get((axes[axis].get("orientation") or {}).get("value", "")) for axis in spatial
    ]
    is_oriented = all(direction is not None for direction in stated)
    directions = np.array(stated) if is_oriented else np.eye(3)[: len(spatial)]
    units = np.array([millimetres(axes[axis].get("unit"), path) for axis in spatial])
    steps = directions * (scale[spatial] * units)[:, None]
    return {
        "affine": make_affine(steps, (shift[spatial] * units) @ directions),
        "warnings": {} if is_oriented else guessed_axes(path, "RAS"),
    }
