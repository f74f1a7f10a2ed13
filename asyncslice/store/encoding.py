"""A patient's record as one line of JSON, and back. Keys that are not known are ignored."""

import base64
import json
from collections.abc import Mapping
from dataclasses import asdict, fields
from functools import cache
from operator import index
from typing import Any, TypeVar

import numpy as np

from asyncslice.grid import Array, Geometry
from asyncslice.statistics import ChannelStatistics, Moments
from asyncslice.store.counts import ClassCounts, Runs
from asyncslice.store.packing import iter_unpacked, pack, pack_numbers, unpack_numbers
from asyncslice.store.records import FieldRecord, LabelRecord, PatientRecord, Shard, digest_of
from asyncslice.units import in_millimetres

T = TypeVar("T")

# Limits for one label map in one plane: its classes, their product with the slices, and how many
# of those counts are not zero. A few kilobytes of packed text could otherwise ask for gigabytes.
MAX_CLASSES = 1 << 16
MAX_COUNTS = 1 << 28
MAX_NONZERO_COUNTS = 1 << 23
_MAX_HEADER_BYTES = 1 << 16
# By the size of a NIfTI-1 or NIfTI-2 header, where its free text lies: data_type, db_name, descrip,
# aux_file, intent_name and unused_str. Hospitals keep record numbers and birth dates there.
_HEADER_TEXT = {348: ((4, 32), (148, 252), (328, 344)), 540: ((240, 344), (508, 524), (525, 540))}
_OPTIONAL = ("warnings", "instance_numbers", "nonzero_box")


def encode_record(record: PatientRecord) -> bytes:
    """One patient as a line of JSON."""
    geometry = asdict(record.geometry)
    geometry["header"] = pack(_without_text(record.geometry.header))
    value = {
        "id": record.id,
        "geometry": geometry,
        "fields": {name: _encode_field(entry) for name, entry in record.fields.items()},
        "labels": {
            name: _encode_label(entry, record.geometry, record.annotated.get(name))
            for name, entry in record.labels.items()
        },
        "attributes": record.attributes,
        "sources": record.sources,
        "digest": record.digest,
    }
    value |= {name: member for name in _OPTIONAL if (member := getattr(record, name))}
    return json_line(value)


def decode_record(value: dict[str, Any]) -> PatientRecord:
    """A patient from its parsed line."""
    grid, is_older = value["geometry"], "digest" not in value  # Than version 3.
    geometry = Geometry(
        shape=tuple(grid["shape"]),
        affine=tuple(tuple(map(float, row)) for row in grid["affine"]),
        orientation=tuple(map(tuple, grid["orientation"])),
        planes=grid["planes"],
        header=b"".join(iter_unpacked(grid["header"], _MAX_HEADER_BYTES)),
    )
    annotated = {}
    for name, entry in value["labels"].items():
        classes = entry.get("annotated")
        if classes is None and is_older:
            # Version 1 lists the value of each merged mask only among the sources.
            classes = value["sources"].get(name, {}).get("classes") or None
        if classes is not None:
            annotated[name] = tuple(map(index, classes))
    stored = {name: _decode_field(entry) for name, entry in value["fields"].items()}
    return PatientRecord(
        id=value["id"],
        geometry=in_millimetres(geometry) if is_older else geometry,
        fields=stored,
        labels={name: _decode_label(entry) for name, entry in value["labels"].items()},
        attributes=value["attributes"],
        sources=value["sources"],
        annotated=annotated,
        warnings=value.get("warnings", {}),
        instance_numbers=tuple(value.get("instance_numbers", ())) or None,
        nonzero_box=tuple(map(tuple, value.get("nonzero_box", ()))) or None,
        digest=digest_of(stored) if is_older else index(value["digest"]),
    )


def from_json(kind: type[T], value: Mapping[str, Any]) -> T:
    """A dataclass from the keys that it knows."""
    return kind(**{name: value[name] for name in _field_names(kind) if name in value})  # type: ignore[arg-type]


@cache
def _field_names(kind: Any) -> list[str]:
    return [entry.name for entry in fields(kind)]


def json_line(value: Any) -> bytes:
    """Compact JSON and a line break."""
    return json.dumps(value, separators=(",", ":"), allow_nan=False).encode() + b"\n"


def _without_text(header: bytes) -> bytes:
    blanked = bytearray(header)
    for start, end in _HEADER_TEXT.get(len(header), ()):
        blanked[start:end] = bytes(end - start)
    return bytes(blanked)


def _encode_field(entry: FieldRecord) -> dict[str, Any]:
    value = asdict(entry)
    value["shards"] = {plane: _encode_shard(shard) for plane, shard in entry.shards.items()}
    for channel in value["statistics"]:
        if channel["nonzero"] is None:
            del channel["nonzero"], channel["zeros"]
    if entry.unit is None:
        del value["unit"]
    return value


def _decode_field(entry: dict[str, Any]) -> FieldRecord:
    return FieldRecord(
        dtype=entry["dtype"],
        slope=entry["slope"],
        intercept=entry["intercept"],
        statistics=tuple(map(_decode_statistics, entry["statistics"])),
        shards={plane: _decode_shard(shard) for plane, shard in entry["shards"].items()},
        unit=entry.get("unit"),
    )


def _encode_shard(shard: Shard) -> dict[str, Any]:
    if shard.checksums is None:
        return {name: value for name, value in asdict(shard).items() if name != "checksums"}
    checksums = base64.b64encode(shard.fingerprint).decode()
    return {"key": shard.key, "size": shard.size, "checksums": checksums}


def _decode_shard(shard: dict[str, Any]) -> Shard:
    if "checksums" in shard:
        checksums = _uint32(base64.b64decode(shard["checksums"]))
        return Shard(shard["key"], shard["size"], checksums=checksums)
    height, width = map(index, shard["tile"])
    axis, checksum = index(shard["axis"]), index(shard["index_checksum"])
    return Shard(shard["key"], shard["size"], (height, width), axis, checksum)


def _decode_statistics(channel: dict[str, Any]) -> ChannelStatistics:
    if "nonzero" in channel:
        size, mean, std = channel["nonzero"]
        nonzero = Moments(index(size), float(mean), float(std))
        channel = channel | {"nonzero": nonzero, "zeros": index(channel["zeros"])}
    return from_json(ChannelStatistics, channel)


def _encode_label(
    label: LabelRecord, geometry: Geometry, annotated: tuple[int, ...] | None = None
) -> dict[str, Any]:
    counts = {
        plane: encode_counts(decode_counts(label, geometry, plane))
        if isinstance(packed, str)  # As before version 3.
        else packed
        for plane, packed in label.counts.items()
    }
    value: dict[str, Any] = {"classes": label.present, "counts": counts}
    if label.channels:
        value["channels"] = {
            **_encode_label(label.channels, geometry),
            "background": label.background,
        }
    if annotated is not None:
        value["annotated"] = annotated
    return value


def _decode_label(entry: dict[str, Any]) -> LabelRecord:
    present, counts = tuple(map(index, entry["classes"])), entry["counts"]
    if channels := entry.get("channels"):
        return LabelRecord(present, counts, _decode_label(channels), channels["background"])
    return LabelRecord(present, counts)


def encode_counts(counts: ClassCounts) -> dict[str, Any]:
    """One plane's counts, as a `LabelRecord` keeps them."""
    classes, starts, lengths = counts.runs
    rows = np.unique(classes, return_inverse=True)[1]
    table = pack_numbers(np.concatenate([rows, starts, lengths]))
    return {"runs": len(rows), "table": table, "voxels": pack_numbers(counts.unpacked())}


def decode_counts(label: LabelRecord, geometry: Geometry, plane: str) -> ClassCounts:
    """One plane's counts, in stored order."""
    classes, depth = (
        np.array(label.present or np.empty(0, np.int64)),
        geometry.stack_shape(plane)[0],
    )
    if classes.dtype.kind not in "iu":
        raise ValueError("wrong classes")
    if len(classes) > MAX_CLASSES or max(len(classes), 1) * depth > MAX_COUNTS:
        raise ValueError(f"over {MAX_CLASSES:,} classes or {MAX_COUNTS:,} class counts")
    counts = label.counts[plane]
    if isinstance(counts, str):
        return _decode_table(counts, classes, depth)
    _limit_entries(size := index(counts["runs"]))
    rows, starts, lengths = unpack_numbers(counts["table"], 3 * size).reshape(3, size)
    _limit_entries(lengths.sum())
    if (starts + lengths > depth).any() or not isinstance(counts["voxels"], str):
        raise ValueError("wrong class counts")
    runs = Runs(classes[rows], starts.astype(np.int32), lengths.astype(np.int32))
    return ClassCounts(runs, counts["voxels"], np.zeros(depth, bool))


def _decode_table(text: str, classes: Array, depth: int) -> ClassCounts:
    """Before version 3, counts were a (classes, slices) table that is nearly all zeros."""
    total = len(classes) * depth
    places, voxels = [np.empty(0, np.int64)], [np.empty(0, np.uint32)]
    start = entries = 0
    for piece in map(_uint32, iter_unpacked(text, 4 * total)):
        found = np.flatnonzero(piece != 0)
        places.append(start + found)
        voxels.append(piece[found])
        start += len(piece)
        entries += len(found)
        _limit_entries(entries)
    if start != total:
        raise ValueError("wrong number of class counts")
    rows, slices = np.divmod(np.concatenate(places), depth)
    return ClassCounts.from_entries(slices, classes[rows], np.concatenate(voxels), depth)


def _limit_entries(count: int) -> None:
    if not 0 <= count <= MAX_NONZERO_COUNTS:
        raise ValueError(f"over {MAX_NONZERO_COUNTS:,} class counts that are not zero")


def _uint32(data: bytes) -> Array:
    return np.frombuffer(data, "<u4")
