"""The catalog: one file of JSON lines that tells all that planning needs.

The first line describes the whole store, each further line is one patient, and the last is the
checksum of the rest. Patients are parsed only when asked for, so opening is quick at any size.
"""

import json
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from itertools import chain
from operator import index
from typing import Any

import numpy as np
from google_crc32c import extend as extend_crc32c
from google_crc32c import value as crc32c

from asyncslice.errors import ConversionError, StoreError
from asyncslice.grid import Array, Geometry
from asyncslice.read.plan import MAX_SIDE
from asyncslice.spelling import names_by_value
from asyncslice.store.codec import COMPRESSIONS
from asyncslice.store.counts import ClassCounts, channel_classes
from asyncslice.store.encoding import (
    decode_counts,
    decode_record,
    encode_record,
    from_json,
    json_line,
)
from asyncslice.store.packing import MALFORMED
from asyncslice.store.records import PatientRecord, Shard
from asyncslice.store.shard_index import MAX_CHUNKS
from asyncslice.store.tiles import tile_count

FORMAT_VERSION = 3
CATALOG_KEY = "catalog.jsonl"
GROUP_KEY = "zarr.json"
MAX_CATALOG_BYTES = 4 << 30
MAX_LINE_BYTES = 64 << 20
# In one plane. A dataset lists every slice, so a short catalog could otherwise ask for any memory.
MAX_SLICES = 1 << 28
_DTYPES = {np.dtype(code).name for code in np.typecodes["AllInteger"] + "efd"}
_OPENING = b'{"asyncslice":'
_CLOSING = b'{"crc32c":"%08x"}\n'
_CLOSING_SIZE = len(_CLOSING % 0)
# In versions 2 and 1, what the line of a patient without a whole label map holds.
_MARKS_OF_MASKS = (rb'"annotated":\[', rb'"label":true,"classes":\[[^]]')

MaskSets = Counter[tuple[int, ...] | None]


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
        ignore_values: By label field, the value of voxels that nobody annotated, if it has one.
        one_hot: The label fields whose channels are the classes, each with its background channel
            or None. The other channels are the classes 1, 2 and so on.
        regions: By label field, the classes that make up each region of dataset.json, in its order.
        regions_class_order: By label field, the class that each region is saved as.
    """

    planes: list[str]
    compression: str
    fields: list[str]
    labels: list[str]
    class_names: dict[str, dict[str, str]] = field(default_factory=dict)
    channel_names: dict[str, list[str]] = field(default_factory=dict)
    conversion: dict[str, Any] = field(default_factory=dict)
    ignore_values: dict[str, int] = field(default_factory=dict)
    one_hot: dict[str, int | None] = field(default_factory=dict)
    regions: dict[str, dict[str, list[int]]] = field(default_factory=dict)
    regions_class_order: dict[str, list[int]] = field(default_factory=dict)


class Catalog:
    """A parsed catalog. Patients are numbered in the order of their ids.

    Attributes:
        version: The format version.
        shapes: By plane, a (patients, 3) array of slice count, height and width.
        ranges: By field, the least and greatest value in the store.
        digests: Per patient, a checksum of the voxels' checksums and scaling.
    """

    def __init__(self, data: bytes, location: str) -> None:
        self.version = _check(data, location)
        self._location = location
        # As an array, the text reaches the workers through shared memory and not as copies.
        self._text = np.frombuffer(data, np.uint8)
        try:
            head = json.loads(data[: _line_end(data, 0)])
            # Before version 3, some settings stood beside the others.
            self.settings = from_json(StoreSettings, head | head["settings"])
            self.patients: list[str] = head["patients"]
            count = len(self.patients)
            self._ends = _line_ends(data, count + 2)
            self.shapes = {
                plane: np.array(head["shapes"][plane], np.int64).reshape(count, 3)
                for plane in self.settings.planes
            }
            self.ranges = {name: _pair(*head["ranges"][name]) for name in self.settings.fields}
            self.digests = np.array(head["digests"], np.uint32).reshape(count)
            self._values = {
                name: frozenset(found) for name, found in head.get("values", {}).items()
            }
            self._mask_sets = {
                name: Counter({masks if masks is None else tuple(masks): n for masks, n in pairs})
                for name, pairs in head.get("masks", {}).items()
            }
            self._check_head()
        except MALFORMED as error:
            raise _damaged(location, f"its first line is malformed ({error!r})") from error

    def __len__(self) -> int:
        return len(self.patients)

    def __iter__(self) -> Iterator[PatientRecord]:
        return map(self.record, range(len(self)))

    def record(self, patient: int) -> PatientRecord:
        """Parse one patient."""
        line = self._text[self._ends[patient] + 1 : self._ends[patient + 1]].tobytes()
        with self._parsing(self.patients[patient]):
            record = decode_record(json.loads(line))
            self._check_record(patient, record)
        return record

    def class_counts(self, record: PatientRecord, field: str, plane: str) -> ClassCounts:
        """The classes in each slice, in stored order. The ignore value is no class."""
        settings, grid = self.settings, record.geometry
        with self._parsing(record.id):
            label, channels = record.labels[field], len(record.fields[field].statistics)
            if field in settings.one_hot and label.channels:
                counts = decode_counts(label.channels, grid, plane)
                classes = np.array(channel_classes(channels, settings.one_hot[field]))
                return counts.relabelled(classes[counts.classes - 1])
            counts = decode_counts(label, grid, plane)
        if field not in settings.ignore_values:
            return counts
        _, height, width = grid.stack_shape(plane)
        return counts.ignoring(settings.ignore_values[field], channels * height * width)

    def label_values(self, field: str) -> frozenset[int]:
        """The values other than 0 that a label field holds in any patient."""
        if field not in self._values:  # Before version 3, only the patients' lines tell.
            self._values[field] = _label_values(self, field)
        return self._values[field]

    def mask_sets(self, field: str) -> MaskSets:
        """How many patients had masks for each set of classes. None stands for a whole map."""
        if field not in self._mask_sets:  # Likewise, but most such stores have only whole maps.
            if any(re.search(mark, self._text.data) for mark in _MARKS_OF_MASKS):
                self._mask_sets[field] = _mask_sets(self, field)
            else:
                self._mask_sets[field] = Counter({None: len(self)})
        return self._mask_sets[field].copy()

    @contextmanager
    def _parsing(self, patient: str) -> Iterator[None]:
        """Turn what is malformed in a patient's line into a StoreError."""
        try:
            yield
        except MALFORMED as error:
            problem = f"the line of patient {patient!r} is malformed ({error!r})"
            raise _damaged(self._location, problem) from error

    # The checksum catches accidents. These catch a catalog that another program has written.

    def _check_head(self) -> None:
        settings = self.settings
        _require(settings.compression in COMPRESSIONS, "compression")
        for names in (self.patients, settings.planes, settings.fields):
            _require({*map(type, names)} == {str} and len({*names}) == len(names), "names")
        _require(isinstance(settings.conversion.get("source", ""), str), "source")
        texts = [*settings.channel_names.values()]
        texts += [[*names_by_value(names).values()] for names in settings.class_names.values()]
        _require(all(type(name) is str for names in texts for name in names), "names")
        _require(self.patients == sorted(self.patients), "order of patients")
        _require({*settings.labels} <= {*settings.fields} - {"patient", "slice"}, "labels")
        for values in (settings.ignore_values, settings.one_hot):
            _require(values.keys() <= {*settings.labels}, "label settings")
        _require(all(type(value) is int for value in settings.ignore_values.values()), "ignore")
        _require({*map(type, settings.one_hot.values())} <= {int, type(None)}, "one-hot")
        class_lists = [*settings.regions_class_order.values()]
        class_lists += [region for named in settings.regions.values() for region in named.values()]
        _require(all(type(value) is int for values in class_lists for value in values), "regions")
        for shapes in self.shapes.values():
            _require(shapes.min() > 0 and shapes.max() <= MAX_SIDE, "shapes")
            _require(shapes[:, 0].sum() <= MAX_SLICES, "number of slices")

    def _check_record(self, patient: int, record: PatientRecord) -> None:
        _require(record.id == self.patients[patient], "id")
        _require(record.fields.keys() == {*self.settings.fields}, "fields")
        _require(record.labels.keys() == {*self.settings.labels}, "labels")
        _require(isinstance(record.attributes, dict), "attributes")
        _check_geometry(record.geometry)
        if record.nonzero_box:
            sides = zip(record.nonzero_box, record.geometry.shape[::-1], strict=True)
            inside = (0 <= index(start) < index(stop) <= size for (start, stop), size in sides)
            _require(all(inside), "nonzero box")
        for plane, shapes in self.shapes.items():
            shape = record.geometry.stack_shape(plane)
            _require([*map(index, shape)] == shapes[patient].tolist(), "shape")
            for entry in record.fields.values():
                _check_shard(entry.shards[plane], *shape)
        for name in filter(record.has_map, self.settings.one_hot):
            _require(record.labels[name].channels is not None, "channel counts")
        for entry in record.fields.values():
            _require(entry.dtype in _DTYPES and bool(entry.statistics), "type")
            _require(math.isfinite(entry.slope) and math.isfinite(entry.intercept), "scaling")
            for own in entry.statistics:
                figures = own.min, own.max, own.mean, own.std, own.low, own.high, own.nonfinite
                _require(all(map(math.isfinite, figures)), "statistics")


def catalog_lines(settings: StoreSettings, records: Sequence[PatientRecord]) -> Iterator[bytes]:
    """The lines of a catalog file, one at a time, so that it is never in memory as a whole."""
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
        "values": {name: sorted(_label_values(records, name)) for name in settings.labels},
        "masks": {name: list(_mask_sets(records, name).items()) for name in settings.labels},
        "digests": [record.digest for record in records],
    }
    checksum, size = 0, _CLOSING_SIZE
    for line in chain([json_line(head)], map(encode_record, records)):
        checksum, size = extend_crc32c(checksum, line), size + len(line)
        check_size(size, len(line))
        yield line
    yield _CLOSING % checksum


def encode_catalog(settings: StoreSettings, records: Sequence[PatientRecord]) -> bytes:
    """The content of a catalog file."""
    return b"".join(catalog_lines(settings, records))


def check_size(size: int, longest_line: int, slices: int = 0) -> None:
    """Refuse to write a catalog that could not be read."""
    for found, limit, what in [
        (size, MAX_CATALOG_BYTES, "bytes"),
        (longest_line, MAX_LINE_BYTES, "bytes in a line"),
        (slices, MAX_SLICES, "slices in a plane"),
    ]:
        if found > limit:
            raise ConversionError(
                f"The catalog would have about {found:,} {what}, and the limit is {limit:,}. "
                "Convert the patients to several stores, and join those with asyncslice.concat."
            )


def _check(data: bytes, location: str) -> int:
    """The format version of a catalog that is whole."""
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
    if len(data) > MAX_CATALOG_BYTES:
        raise _damaged(location, f"it is larger than the limit of {MAX_CATALOG_BYTES:,} bytes")
    if not passes_checksum(data):
        raise _damaged(location, "it fails its checksum")
    return int(version)


def passes_checksum(data: bytes) -> bool:
    """Whether a catalog's last line is the checksum of the rest."""
    return bool(data[-_CLOSING_SIZE:] == _CLOSING % crc32c(memoryview(data)[:-_CLOSING_SIZE]))


def _check_geometry(geometry: Geometry) -> None:
    affine = geometry.affine
    _require(len(affine) == 4 and all(map(math.isfinite, chain(*affine))), "affine")
    _require(np.linalg.slogdet(affine)[0] != 0, "affine")
    axes = sorted(index(axis) for axis, sign in geometry.orientation if index(sign) in (1, -1))
    _require(axes == [0, 1, 2], "orientation")


def _check_shard(shard: Shard, depth: int, height: int, width: int) -> None:
    _require(shard.key.isprintable() and ".." not in shard.key.split("/"), "shard key")
    _require(0 < index(shard.size) < 2**62, "shard size")
    if shard.checksums is not None:
        _require(len(shard.checksums) == depth, "number of checksums")
    if shard.tile:
        _require(0 < shard.tile[0] <= height and 0 < shard.tile[1] <= width, "tile")
        _require(0 <= shard.axis < 3, "axis")
        _require(depth * tile_count(shard.tile, height, width) <= MAX_CHUNKS, "number of chunks")


def _line_end(data: bytes, start: int) -> int:
    end = data.find(b"\n", start, start + MAX_LINE_BYTES)
    if end < 0:
        raise ValueError(f"a line is missing, or longer than the limit of {MAX_LINE_BYTES:,} bytes")
    return end


def _line_ends(data: bytes, count: int) -> Array:
    end = -1
    ends = np.fromiter((end := _line_end(data, end + 1) for _ in range(count)), np.int64, count)
    _require(end == len(data) - 1, "number of lines")
    return ends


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


def _label_values(records: Iterable[PatientRecord], name: str) -> frozenset[int]:
    return frozenset(value for record in records for value in record.labels[name].present)


def _mask_sets(records: Iterable[PatientRecord], name: str) -> MaskSets:
    return Counter(record.annotated.get(name) for record in records)


def _pair(low: float, high: float) -> tuple[float, float]:
    return float(low), float(high)
