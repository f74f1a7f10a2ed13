"""The protocol that stores, NIfTI files and users' functions stand behind."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from asyncslice.errors import UsageError
from asyncslice.grid import Array, Geometry
from asyncslice.statistics import ChannelStatistics, channel_statistics
from asyncslice.store.counts import ClassCounts
from asyncslice.store.records import Attribute

# How many reads of a latency-bound source one process has under way at once.
WAITING_THREADS = 32


class Stack(Protocol):
    """The slices of one field of one patient. A value is `stored * slope + intercept`.

    Attributes:
        shape: Channels, slices, height and width.
        flipped: Whether positions, which follow space, run against the source file's indices.
        held_bytes: The memory that its voxels take.
    """

    shape: tuple[int, int, int, int]
    dtype: np.dtype[Any]
    slope: float
    intercept: float
    flipped: bool
    held_bytes: int

    @property
    def statistics(self) -> tuple[ChannelStatistics, ...]:
        """Per channel, over the whole volume."""

    def read(self, position: int, out: Array) -> int:
        """Put a slice's stored values into the C-contiguous `out`; count the bytes fetched."""

    def advise(self, position: int) -> None:
        """Say that a slice will be read soon."""


class ArrayStack:
    """A stack that is wholly in memory."""

    def __init__(
        self, voxels: Array, slope: float = 1.0, intercept: float = 0.0, flipped: bool = False
    ) -> None:
        self._voxels = voxels
        self.shape: tuple[int, int, int, int] = voxels.shape
        self.dtype = voxels.dtype.newbyteorder("=")
        self.slope = slope
        self.intercept = intercept
        self.flipped = flipped
        self.held_bytes = voxels.nbytes

    @cached_property
    def statistics(self) -> tuple[ChannelStatistics, ...]:
        return channel_statistics(self._voxels, self.slope, self.intercept)

    def read(self, position: int, out: Array) -> int:
        out[...] = self._voxels[:, position]
        return 0

    def advise(self, position: int) -> None:
        """There is nothing to fetch."""


class Source(ABC):
    """Patients that are cut into slices along one plane. It is picklable.

    Attributes:
        name: What messages call it.
        patients: The ids. Elsewhere a patient is a number, its place in this list.
        depths: Each patient's number of slices, where that is known without loading.
        shapes: Each patient's slice height and width, likewise.
        fields: The field names, likewise.
        labels: The fields that are label maps.
        ignore_values: By label field, the value of voxels that nobody annotated, if it has one.
        loads_volumes: Whether `open` loads whole volumes, and so is costly.
        latency_bound: Whether reads spend their time waiting, so that many should run at once.
    """

    name: str
    patients: Sequence[str]
    plane: str | None = None
    depths: Array | None = None
    shapes: Array | None = None
    fields: tuple[str, ...] | None = None
    labels: tuple[str, ...]
    class_names: Mapping[str, Mapping[str, str]] = {}
    channel_names: Mapping[str, Sequence[str]] = {}
    ignore_values: Mapping[str, int] = {}
    loads_volumes = False
    latency_bound = False

    @abstractmethod
    def open(self, patient: int, fields: Sequence[str] | None) -> dict[str, Stack]:
        """The named fields of a patient, or all of them."""

    def slice_voxels(self) -> int:
        """The mean size of a slice; 0 if that is unknown."""
        return 0 if self.shapes is None else int(self.shapes.prod(axis=1).mean())

    def label_dtype(self, field: str) -> np.dtype[Any] | None:
        """The type that holds a label field's values in every patient, if that can be known."""
        return None

    def digest(self, patient: int) -> int:
        """A number that changes with a patient's data, as far as can be told without loading."""
        return 0

    def attributes(self, patient: int) -> Mapping[str, Attribute]:
        """A patient's columns in the manifest."""
        return {}

    def labelled(self, patient: int) -> bool:
        """Whether a patient came with a label map."""
        return bool(self.labels)

    def annotated(self, patient: int, field: str) -> tuple[int, ...] | None:
        """The classes that a patient had a mask for; None for a whole map, which has them all."""
        return None

    def geometry(self, patient: int) -> Geometry:
        """How a patient lies in space and in its source file."""
        raise UsageError(
            f"{self.name} has no NIfTI geometry. Use a converted store or SliceDataset.from_nifti."
        )

    def class_counts(self, patient: int, field: str) -> ClassCounts:
        """The classes in each slice of a label field, by source index."""
        raise UsageError(
            f"Which slices hold a label is known only after conversion, and {self.name} is not "
            "converted. Run `asyncslice-convert SOURCE STORE` and open the store, or look at the "
            "samples themselves with dataset.filter(fn, load=True)."
        )
