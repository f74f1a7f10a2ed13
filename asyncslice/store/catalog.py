"""The catalog: one file of JSON lines that tells all that planning needs.

The first line describes the whole store, each further line is one patient, and the last is the
checksum of the rest. Patients are parsed only when asked for, so opening is quick at any size.
"""

import base64
import json
import math
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from operator import index
from typing import Any

import numpy as np
from google_crc32c import value as crc32c

from asyncslice.errors import StoreError
from asyncslice.grid import Array, Geometry
from asyncslice.statistics import ChannelStatistics
from asyncslice.store.codec import COMPRESSIONS
from asyncslice.store.records import Attribute, ClassCounts, FieldRecord, PatientRecord, Shard

FORMAT_VERSION = 1
CATALOG_KEY = "catalog.jsonl"
_DTYPES = {np.dtype(code).name for code in np.typecodes["AllInteger"] + "efd"}
_OPENING = b'{"asyncslice":'
_CLOSING = b'{"crc32c":"%08x"}\n'
_CLOSING_SIZE = len(_CLOSING % 0)


@dataclass(frozen=True)
class StoreSettings:
    """What holds for every patient of a store.

    Attributes:
        planes: The stored planes; the first is the default.
        fields: Every patient has each of these.
        labels: The fields that are label maps.
        class_names: By label field, the name of each value, keyed by the value as text.
        channel_names: By field.
        conversion: The converter's JSON note of its source and other options.
    """

    planes: list[str]
    compression: str
    fields: list[str]
    labels: list[str]
    class_names: dict[str, dict[str, str]] = field(default_factory=dict)
    channel_names: dict[str, list[str]] = field(default_factory=dict)
    conversion: dict[str, Any] = field(default_factory=dict)


class Catalog:
    """A parsed catalog. Patients are numbered in the order of their ids.

    Attributes:
        shapes: By plane, a (patients, 3) array of slice count, height and width.
        ranges: By field, the least and greatest value in the store.
        digests: Per patient, a checksum of the voxels' checksums and scaling.
    """

    def __init__(self, data: bytes, location: str) -> None:
        _check(data, location)
        self._location = location
        # As an array, the text reaches the workers through shared memory and not as copies.
        self._text = np.frombuffer(data, np.uint8)
        self._ends = np.flatnonzero(self._text == ord("\n"))
        try:
            head = json.loads(data[: self._ends[0]])
            self.settings = StoreSettings(**head["settings"])
            self.patients: list[str] = head["patients"]
            count = len(self.patients)
            self.shapes = {
                plane: np.array(head["shapes"][plane], np.int64).reshape(count, 3)
                for plane in self.settings.planes
            }
            self.ranges = {name: _pair(*head["ranges"][name]) for name in self.settings.fields}
            self.digests = np.array(head["digests"], np.uint32).reshape(count)
            self._check_head()
        except _MALFORMED as error:
            raise _damaged(location, f"its first line is malformed ({error!r})") from error

    def __len__(self) -> int:
        return len(self.patients)

    def __iter__(self) -> Iterator[PatientRecord]:
        return map(self.record, range(len(self)))

    def record(self, patient: int, *, labels: bool = True) -> PatientRecord:
        """Parse one patient. `labels=False` leaves out the class counts, the costly part."""
        line = self._text[self._ends[patient] + 1 : self._ends[patient + 1]].tobytes()
        try:
            record = decode_record(line, labels=labels)
            self._check_record(patient, record, labels)
        except _MALFORMED as error:
            problem = f"the line of patient {self.patients[patient]!r} is malformed ({error!r})"
            raise _damaged(self._location, problem) from error
        return record

    def attributes(self, patient: int) -> dict[str, Attribute]:
        """One patient's attributes."""
        return self.record(patient, labels=False).attributes

    # The checksum catches accidents. These catch a catalog that another program has written.

    def _check_head(self) -> None:
        settings = self.settings
        _require(len(self._ends) == len(self) + 2, "number of lines")
        _require(settings.compression in COMPRESSIONS, "compression")
        for names in (self.patients, settings.planes, settings.fields):
            _require({*map(type, names)} == {str} and len({*names}) == len(names), "names")
        _require({*settings.labels} <= {*settings.fields} - {"patient", "slice"}, "labels")
        # A slice's checksum takes more than four bytes of text.
        fitting = (
            one.min() > 0 and one[:, 0].sum() < self._text.size for one in self.shapes.values()
        )
        _require(all(fitting), "shapes")

    def _check_record(self, patient: int, record: PatientRecord, labels: bool) -> None:
        _require(record.id == self.patients[patient], "id")
        _require(record.fields.keys() == {*self.settings.fields}, "fields")
        _require(isinstance(record.attributes, dict), "attributes")
        for plane, shapes in self.shapes.items():
            shape = record.geometry.stack_shape(plane)
            _require([*map(index, shape)] == shapes[patient].tolist(), "shape")
            for entry in record.fields.values():
                shard = entry.shards[plane]
                _require(len(shard.checksums) == shape[0], "number of checksums")
                _require(shard.key.isprintable() and ".." not in shard.key.split("/"), "shard key")
                _require(0 < index(shard.size) < 2**62, "shard size")
            for name in self.settings.labels if labels else ():
                _require(plane in record.labels[name].counts, "class counts")
        for entry in record.fields.values():
            _require(entry.dtype in _DTYPES and bool(entry.statistics), "type")
            _require(math.isfinite(entry.slope) and math.isfinite(entry.intercept), "scaling")


def encode_catalog(settings: StoreSettings, records: Sequence[PatientRecord]) -> bytes:
    """The content of a catalog file."""
    records = sorted(records, key=lambda record: record.id)
    head = {
        "asyncslice": FORMAT_VERSION,
        "settings": asdict(settings),
        "patients": [record.id for record in records],
        "shapes": {
            plane: [record.geometry.stack_shape(plane) for record in records]
            for plane in settings.planes
        },
        "ranges": {name: _range(records, name) for name in settings.fields},
        "digests": [_digest(record) for record in records],
    }
    body = b"".join([_line(head), *map(encode_record, records)])
    return body + _CLOSING % int(crc32c(body))


def encode_record(record: PatientRecord) -> bytes:
    """One patient as a line of JSON."""
    value = asdict(record)
    value["geometry"]["header"] = _pack(record.geometry.header)
    for entry in value["fields"].values():
        for shard in entry["shards"].values():
            shard["checksums"] = base64.b64encode(shard["checksums"].astype("<u4")).decode()
    for entry in value["labels"].values():
        entry["counts"] = {
            plane: _pack(counts.T.astype("<u4").tobytes())
            for plane, counts in entry["counts"].items()
        }
    return _line(value)


def decode_record(line: bytes, *, labels: bool = True) -> PatientRecord:
    """The inverse of `encode_record`."""
    value = json.loads(line)
    grid = value["geometry"]
    geometry = Geometry(
        shape=tuple(grid["shape"]),
        affine=tuple(map(tuple, grid["affine"])),
        orientation=tuple(map(tuple, grid["orientation"])),
        planes=grid["planes"],
        header=_unpack(grid["header"]),
    )
    counted = value["labels"] if labels else {}
    return PatientRecord(
        id=value["id"],
        geometry=geometry,
        fields={name: _decode_field(entry) for name, entry in value["fields"].items()},
        labels={name: _decode_counts(entry, geometry) for name, entry in counted.items()},
        attributes=value["attributes"],
        sources=value["sources"],
    )


def _decode_field(entry: dict[str, Any]) -> FieldRecord:
    return FieldRecord(
        dtype=entry["dtype"],
        slope=entry["slope"],
        intercept=entry["intercept"],
        statistics=tuple(ChannelStatistics(**channel) for channel in entry["statistics"]),
        shards={
            plane: Shard(shard["key"], shard["size"], _uint32(base64.b64decode(shard["checksums"])))
            for plane, shard in entry["shards"].items()
        },
    )


def _decode_counts(entry: dict[str, Any], geometry: Geometry) -> ClassCounts:
    classes = tuple(entry["classes"])
    counts = {
        plane: _uint32(_unpack(text)).reshape(len(classes), geometry.stack_shape(plane)[0]).T
        for plane, text in entry["counts"].items()
    }
    return ClassCounts(classes, counts)


_MALFORMED = (
    ValueError,
    LookupError,
    TypeError,
    AttributeError,
    OverflowError,
    RecursionError,
    zlib.error,
)


def _check(data: bytes, location: str) -> None:
    # The version comes first, because a later format may be checksummed in another way.
    version = data[len(_OPENING) : len(_OPENING) + 8].partition(b",")[0]
    if not data.startswith(_OPENING) or not version.isdigit() or int(version) < 1:
        raise _damaged(location, "it does not begin with a format version")
    if int(version) > FORMAT_VERSION:
        raise StoreError(
            f"The catalog of {location} has store format version {int(version)}, but this release "
            f"of asyncslice reads up to version {FORMAT_VERSION}. Upgrade asyncslice, or convert "
            "the scans again with this release."
        )
    if data[-_CLOSING_SIZE:] != _CLOSING % crc32c(memoryview(data)[:-_CLOSING_SIZE]):
        raise _damaged(location, "it fails its checksum")


def _require(condition: bool, what: str) -> None:
    if not condition:
        raise ValueError(f"wrong {what}")


def _damaged(location: str, problem: str) -> StoreError:
    return StoreError(
        f"The catalog of {location} is damaged: {problem}. Copy {CATALOG_KEY} again from a sound "
        "copy of the store, or run the same asyncslice-convert command again to rebuild it."
    )


def _range(records: Sequence[PatientRecord], name: str) -> tuple[float, float]:
    channels = [channel for record in records for channel in record.fields[name].statistics]
    return min(channel.min for channel in channels), max(channel.max for channel in channels)


def _digest(record: PatientRecord) -> int:
    parts = []
    for _, entry in sorted(record.fields.items()):
        parts.append(np.array([entry.slope, entry.intercept], "<f8").tobytes())
        # The first plane stands for all, so that adding a plane does not change the digest.
        parts.append(next(iter(entry.shards.values())).checksums.astype("<u4").tobytes())
    return int(crc32c(b"".join(parts)))


def _pair(low: float, high: float) -> tuple[float, float]:
    return float(low), float(high)


def _line(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":"), allow_nan=False).encode() + b"\n"


def _pack(data: bytes) -> str:
    return base64.b64encode(zlib.compress(data)).decode()


def _unpack(text: str) -> bytes:
    return zlib.decompress(base64.b64decode(text))


def _uint32(data: bytes) -> Array:
    return np.frombuffer(data, "<u4")
