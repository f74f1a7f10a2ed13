"""The slices of one field of one patient, as the kernel reads them."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from asyncslice.grid import Array
from asyncslice.read.arrays import readable
from asyncslice.read.plan import CLASS, Chunks
from asyncslice.statistics import (
    Box,
    ChannelStatistics,
    background_channel,
    channel_statistics,
    nonzero_box,
    value_counts,
)
from asyncslice.store.counts import channel_classes
from asyncslice.store.shard import ShardReader

# How many reads of a latency-bound source one process has under way at once.
WAITING_THREADS = 32


class Stack(ABC):
    """The slices of one field of one patient. A value is `stored * slope + intercept`.

    Attributes:
        shape: Channels, slices, height and width.
        flipped: Whether positions, which follow space, run against the source file's indices.
        statistics: Each channel's, over the whole volume.
        one_hot: For a label map whose channels are its classes, each channel's class.
        classes: The kernel's table of what each label becomes, if labels are mapped.
        held_bytes: The memory that its voxels take.
    """

    reader: "ShardReader | ArrayReader"
    shape: tuple[int, int, int, int]
    dtype: np.dtype[Any]
    slope: float
    intercept: float
    flipped: bool
    statistics: tuple[ChannelStatistics, ...]
    one_hot: tuple[int, ...] | None
    classes: Array | None = None
    held_bytes = 0

    @abstractmethod
    def distinct_values(self) -> list[int]:
        """The stored values of a label map, ascending. 0 may be listed though it does not occur."""

    def delivered(self, stored: Array) -> Array:
        """Return what some stored labels become."""
        return stored if self.classes is None else look_up(dict(self.classes.tolist()), stored)

    def class_table(self) -> Array:
        """Return a new table of what each stored label becomes, even if that is itself."""
        stored = np.union1d(self.distinct_values(), 0).astype(np.int64)
        return np.array([*zip(stored, self.delivered(stored), strict=True)], CLASS)

    def replace_label(self, old: int | None, new: int | None) -> None:
        """Deliver one label in place of another."""
        self.classes = table = self.class_table()
        table["delivered"][table["delivered"] == old] = new


class ArrayStack(Stack):
    """A stack that is wholly in memory.

    Args:
        padding: As for `channel_statistics`.
    """

    def __init__(
        self,
        voxels: Array,
        slope: float = 1.0,
        intercept: float = 0.0,
        flipped: bool = False,
        *,
        padding: Sequence[tuple[float, float] | None] = (),
    ) -> None:
        self._voxels = voxels = readable(voxels)
        self.reader = ArrayReader(Chunks.of_array(voxels))
        self.shape = voxels.shape
        self.dtype = voxels.dtype
        self.slope = slope
        self.intercept = intercept
        self.flipped = flipped
        self.held_bytes = voxels.nbytes
        self._padding = padding

    @cached_property
    def statistics(self) -> tuple[ChannelStatistics, ...]:  # type: ignore[override]
        return channel_statistics(self._voxels, self.slope, self.intercept, self._padding)

    @cached_property
    def one_hot(self) -> tuple[int, ...] | None:  # type: ignore[override]
        if len(self._voxels) == 1 or len(np.setdiff1d(value_counts(self._voxels)[0], 0)) > 1:
            return None
        return channel_classes(len(self._voxels), background_channel(self._voxels))

    def nonzero_box(self) -> Box | None:
        """The positions, rows and columns at which a channel is not 0; None if it is blank."""
        return nonzero_box(self._voxels, self.slope, self.intercept)

    def distinct_values(self) -> list[int]:
        return [int(value) for value in value_counts(self._voxels)[0].tolist()]


class ArrayReader:
    """Gives the kernel voxels that are in memory, as `ShardReader` gives it those of a store."""

    must_fetch = False

    def __init__(self, chunks: Chunks) -> None:
        self.ready = chunks
        self.header = chunks.table

    def chunks(self, fetched: object = None) -> Chunks:
        return self.ready

    def explain(self, error: BaseException) -> BaseException:
        return error


def look_up(table: Mapping[int, int], labels: Array) -> Array:
    """Return the new value of each label, or 0 if the table has none."""
    distinct, places = np.unique(labels, return_inverse=True)
    return np.array([table.get(value, 0) for value in distinct.tolist()], np.int64)[places]
