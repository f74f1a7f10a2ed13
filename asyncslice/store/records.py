"""What the catalog knows about one patient."""

from dataclasses import dataclass
from typing import Any

from asyncslice.grid import Array, Geometry
from asyncslice.statistics import ChannelStatistics

Attribute = str | int | float | bool | None


@dataclass(frozen=True)
class Shard:
    """The one file that holds a field's slices in one plane.

    Attributes:
        key: Its path below the store's root.
        size: Its length in bytes.
        checksums: The CRC-32C of each chunk, as uint32 in stored order. They tie the voxels to
            the catalog, so a file that is sound but of another patient or conversion is noticed.
    """

    key: str
    size: int
    checksums: Array


@dataclass(frozen=True)
class FieldRecord:
    """One field of one patient. A value is `stored * slope + intercept`.

    Attributes:
        dtype: NumPy's name of the stored type, which is little-endian.
        statistics: One entry per channel, of the scaled values.
        shards: By plane.
    """

    dtype: str
    slope: float
    intercept: float
    statistics: tuple[ChannelStatistics, ...]
    shards: dict[str, Shard]


@dataclass(frozen=True)
class ClassCounts:
    """How many voxels of each class each slice of a label field holds.

    Attributes:
        classes: The values other than 0 that occur, ascending.
        counts: By plane, a (slices, classes) array in stored order.
    """

    classes: tuple[int, ...]
    counts: dict[str, Array]


@dataclass(frozen=True)
class PatientRecord:
    """One patient.

    Attributes:
        labels: Class counts of the fields that are label maps.
        sources: By field, the converter's JSON description of the files it came from.
    """

    id: str
    geometry: Geometry
    fields: dict[str, FieldRecord]
    labels: dict[str, ClassCounts]
    attributes: dict[str, Attribute]
    sources: dict[str, Any]

    @property
    def folder(self) -> str:
        """The patient's folder below the store's root."""
        return self.shards[0].key.partition("/")[0]

    @property
    def shards(self) -> list[Shard]:
        """Those of every field and plane."""
        return [shard for field in self.fields.values() for shard in field.shards.values()]
