"""The protocol that stores, unconverted files and users' functions stand behind."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

from asyncslice.errors import UsageError
from asyncslice.grid import Array, Geometry
from asyncslice.sources.labels import LabelField
from asyncslice.sources.stack import Stack
from asyncslice.statistics import Box, ChannelStatistics
from asyncslice.store.records import Attribute


class PatientFacts(NamedTuple):
    """What a source knows of a patient without reading its voxels.

    Attributes:
        labelled: Whether it came with a label map.
        attributes: Its columns in the manifest.
        instance_numbers: DICOM's InstanceNumber of each slice, by source index.
        nonzero_box: The positions, rows and columns at which an image is not 0.
    """

    labelled: bool
    attributes: Mapping[str, Attribute] = {}
    geometry: Geometry | None = None
    instance_numbers: tuple[int | None, ...] | None = None
    nonzero_box: Box | None = None

    @property
    def attributes_with_labelled(self) -> dict[str, Attribute]:
        """The attributes and "labelled", unless a column has that name."""
        return {"labelled": self.labelled, **self.attributes}


class Nonzero(NamedTuple):
    """The box round a patient's nonzero voxels, and by field any statistics that a store lacks."""

    box: Box
    statistics: dict[str, tuple[ChannelStatistics, ...]]


class Source(ABC):
    """Patients that are cut into slices along one plane. It is picklable.

    Attributes:
        name: What messages call it.
        origin: The place that its scans came from.
        patients: The ids. Elsewhere a patient is a number, its place in this list.
        depths: Each patient's number of slices, where that is known without loading.
        shapes: Each patient's slice height and width, likewise.
        fields: The field names, likewise.
        channels: Each field's number of channels, likewise.
        labels: The fields that are label maps.
        surveyed: The findings of reading the patients that have no `nonzero_box` on record.
        loads_volumes: Whether `open` loads whole volumes, and so is costly.
        latency_bound: Whether reads spend their time waiting, so that many should run at once.
    """

    plane: str | None = None
    depths: Array | None = None
    shapes: Array | None = None
    fields: tuple[str, ...] | None = None
    channels: Mapping[str, int] = {}
    labels: dict[str, LabelField]
    channel_names: Mapping[str, Sequence[str]] = {}
    loads_volumes = False
    latency_bound = False

    def __init__(self, name: str, origin: str, patients: Sequence[str]) -> None:
        self.name, self.origin, self.patients = name, origin, patients
        self.surveyed: dict[int, Nonzero] = {}

    @abstractmethod
    def facts(self, patient: int) -> PatientFacts:
        """What is known of a patient."""

    @abstractmethod
    def stacks(self, patient: int, fields: Sequence[str] | None) -> dict[str, Stack]:
        """The named fields of a patient, or all of them, with labels as they are stored."""

    def open(self, patient: int, fields: Sequence[str] | None) -> dict[str, Stack]:
        """The `stacks`, with labels as they are to be delivered."""
        stacks = self.stacks(patient, fields)
        for name in stacks.keys() & self.labels.keys():
            self.labels[name].relabel(patient, stacks[name])
        return stacks

    def with_labels(self, labels: Mapping[str, LabelField]) -> Self:
        """Return the same patients, with some label fields replaced."""
        changed = copy.copy(self)
        changed.labels = {**self.labels, **labels}
        return changed

    def slice_voxels(self) -> int:
        """The mean size of a slice; 0 if that is unknown."""
        if self.shapes is None or not len(self.shapes):
            return 0
        return int(self.shapes.prod(axis=1).mean())

    def id_parts(self, patient: int) -> tuple[str, ...]:
        """The names of the datasets that a patient was joined under, and then its own id."""
        return (self.patients[patient],)

    def owner(self, patient: int) -> tuple["Source", int]:
        """The store, files or function that a patient comes from, and its number there."""
        return self, patient

    def digest(self, patient: int) -> int:
        """A number that changes with a patient's data, as far as can be told without loading."""
        return 0

    def geometry(self, patient: int) -> Geometry:
        """How a patient lies in space and in its source file."""
        if (geometry := self.facts(patient).geometry) is None:
            raise UsageError(
                f"{self.name} has no geometry. Use a converted store or SliceDataset.from_files."
            )
        return geometry

    def is_flipped(self, patient: int) -> bool:
        """Whether a patient's positions run against the source file's slice numbers."""
        return self.plane is not None and self.geometry(patient).is_flipped(self.plane)
