"""What the catalog knows about one patient."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from google_crc32c import value as crc32c

from asyncslice.grid import Array, Geometry
from asyncslice.statistics import Box, ChannelStatistics

Attribute = str | int | float | bool | None


@dataclass(frozen=True)
class Shard:
    """The one file that holds a field's slices in one plane.

    Attributes:
        key: Its path below the store's root.
        size: Its length in bytes.
        tile: The height and width of its chunks. None in an older store, where that is the slice's.
        axis: Which of the array's (z, y, x) axes the slices lie across.
        index_checksum: Vouches for the shard's list of its chunks' checksums. So a file that is
            sound but of another patient or conversion is noticed.
        checksums: Before version 3, that list itself, as uint32.
    """

    key: str
    size: int
    tile: tuple[int, int] | None = None
    axis: int = 0
    index_checksum: int = 0
    checksums: Array | None = None

    @property
    def fingerprint(self) -> bytes:
        """Bytes that change with any of the chunks."""
        listed = self.index_checksum if self.checksums is None else self.checksums
        return np.asarray(listed, "<u4").tobytes()


@dataclass(frozen=True)
class FieldRecord:
    """One field of one patient. A value is `stored * slope + intercept`.

    Attributes:
        dtype: NumPy's name of the stored type, which is little-endian.
        statistics: One entry per channel, of the scaled values.
        shards: By plane.
        unit: The physical unit of the scaled values, where the source states one.
    """

    dtype: str
    slope: float
    intercept: float
    statistics: tuple[ChannelStatistics, ...]
    shards: dict[str, Shard]
    unit: str | None = None


@dataclass(frozen=True)
class LabelRecord:
    """What one label map holds, slice by slice in stored order.

    These are the plain voxels, so they stay true when the store's ignore value or its reading of
    channels changes. `Catalog.class_counts` turns them into counts of classes.

    Attributes:
        present: The values other than 0 that occur, ascending.
        counts: By plane, the voxels of each value over all channels, packed as in the catalog.
        channels: The same with each channel's number, from 1, as its value. None unless the map
            may be one-hot: it has several channels and at most one value besides 0.
        background: The channel, from 0, that looks like the background of a one-hot map.
    """

    present: tuple[int, ...]
    counts: dict[str, Any]
    channels: "LabelRecord | None" = None
    background: int | None = None


@dataclass(frozen=True)
class PatientRecord:
    """One patient.

    Attributes:
        labels: By label field.
        sources: By field, the converter's JSON description of the files it came from.
        annotated: By label field, the classes that the patient had a mask for; none if its map is
            missing. A field that is not listed came as a whole label map, with every class.
        warnings: By kind, what the converter had to say about this patient.
        instance_numbers: For DICOM, the InstanceNumber at each index of the source's third axis.
            It is None for a slice that has none, such as an interpolated one.
        nonzero_box: The (z, y, x) box of the stored grid round the voxels at which any image
            channel is not 0. Patients converted before version 3 lack it.
        digest: Tells a saved loader state that the voxels are the same. It is kept when a patient
            is converted again from unchanged files.
    """

    id: str
    geometry: Geometry
    fields: dict[str, FieldRecord]
    labels: dict[str, LabelRecord]
    attributes: dict[str, Attribute]
    sources: dict[str, Any]
    annotated: dict[str, tuple[int, ...]] = field(default_factory=dict)
    warnings: dict[str, str] = field(default_factory=dict)
    instance_numbers: tuple[int | None, ...] | None = None
    nonzero_box: Box | None = None
    digest: int = 0

    def has_map(self, label: str) -> bool:
        """Whether a label field came from a file, and is not just filled with the ignore value."""
        return self.annotated.get(label) != ()

    @property
    def labelled(self) -> bool:
        """Whether the patient came with any label map."""
        return any(map(self.has_map, self.labels))

    @property
    def folder(self) -> str:
        """The patient's folder below the store's root."""
        return self.shards[0].key.partition("/")[0]

    @property
    def shards(self) -> list[Shard]:
        """The shards of every field and plane."""
        return [shard for entry in self.fields.values() for shard in entry.shards.values()]


def digest_of(fields: Mapping[str, FieldRecord]) -> int:
    """A checksum of a patient's scaling and of its chunks' checksums."""
    parts = []
    for _, entry in sorted(fields.items()):
        parts.append(np.array([entry.slope, entry.intercept], "<f8").tobytes())
        # The first plane stands for all, so that adding a plane does not change the digest.
        parts.append(next(iter(entry.shards.values())).fingerprint)
    return int(crc32c(b"".join(parts)))
