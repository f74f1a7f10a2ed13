"""The windows that a dataset's samples show, and the keys by which a batch names them.

A key is (slice,) for a slice or a patient's one window, (slice, row, column) for a slice's tile,
and (plane, row, column) for a 3D tile. Slices count as in the source file, and the rest on the
resampled grid.
"""

import math
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from asyncslice.checks import listing
from asyncslice.dataset.dataset import SliceDataset
from asyncslice.dataset.layout import Layout, central_slices, central_start
from asyncslice.errors import UsageError
from asyncslice.grid import Array
from asyncslice.order.epoch import group_by

Key = tuple[int, ...]


class Cover(NamedTuple):
    """The windows from which one patient is put together.

    Attributes:
        size: Their (depth, height, width).
        starts: By key, where each begins on the resampled grid.
        overlaps: Whether they are tiles, which are blended.
    """

    layout: Layout
    size: tuple[int, ...]
    starts: dict[Key, list[int]]
    overlaps: bool


class DatasetWindows:
    """The windows of one dataset, by patient.

    Attributes:
        axes: 2 for slices and their tiles, and 3 for patches.
        numbers: By id, each patient's number in the source.
    """

    def __init__(self, dataset: SliceDataset) -> None:
        self._source, self._recipe, self._table = dataset.source, dataset.recipe, dataset.windows
        self.axes = self._recipe.axes
        self.tiled = self._table.tiles is not None
        self.noun = "tile" if self.tiled else "slice" if self.axes == 2 else "window"
        self._require_fixed_windows()
        patients = self._table.patients
        self._rows = {patients.item(rows[0]): rows for rows in group_by(patients)}
        if self._rows:
            self._source.geometry(next(iter(self._rows)))  # Refuse now a source that has none.
        self.numbers = {self._source.patients[number]: number for number in self._rows}

    def make_keys(self, slices: Array, tiles: Array | None) -> list[Key]:
        """Return the keys of some samples, from their slices and the starts of their tiles."""
        if tiles is None:
            keys = slices[:, None]
        else:
            keys = tiles if self.axes == 3 else np.column_stack([slices, tiles[:, -2:]])
        return list(map(tuple, keys.tolist()))

    def cover(self, patient: str) -> Cover:
        """Return the windows that the dataset's samples of a patient show."""
        layout, rows, tiles = self._layout(patient), self._rows[self.numbers[patient]], None
        slices, starts = self._table.slices[rows], np.tile(layout.start, (len(rows), 1))
        if self._table.tiles is not None:
            tiles = starts = self._table.tiles[rows]
        elif self.axes == 3:
            slices = central_slices(layout.record(), starts[:, 0])
        else:
            starts[:, 0] = np.array(layout.positions)[slices] - layout.origin[0]
        by_key = dict(zip(self.make_keys(slices, tiles), starts.tolist(), strict=True))
        return Cover(layout, tuple(layout.size.tolist()), by_key, self.tiled)

    def whole_volume(self, patient: str) -> Cover:
        """Return the one window that `dataset.volume(patient)` shows."""
        layout = self._layout(patient)
        size = self._recipe.volume_shape(layout)
        start = central_start(layout.resampled, size).tolist()
        return Cover(layout, tuple(size.tolist()), {(): start}, overlaps=False)

    def require_cover(self, may_crop: bool) -> None:
        """Refuse samples from which patients cannot be put together."""
        if self.axes == 3 and not self.tiled and self._table.selection is None:
            raise UsageError(
                "The dataset has a 3D patch about each slice, and those need not cover a patient. "
                "Give dataset.tiles() to both the loader and the VolumeWriter, or "
                "dataset.per_patient() if one window holds a patient."
            )
        if not may_crop:
            require = self._require_whole_layers if self.tiled else self._require_no_crop
            for patient in self.numbers:
                require(patient)

    def describe(self, key: Key) -> str:
        """Return one window as a message names it."""
        if not self.tiled:
            return f"slice {key[0]}" if self.axes == 2 else f"the window on slice {key[0]}"
        return f"tile {key}" if self.axes == 3 else f"tile {key[1:]} of slice {key[0]}"

    def describe_all(self, keys: Collection[Key]) -> str:
        """Return several windows as a message names them."""
        if self.axes == 3:
            return f"tiles {listing(sorted(keys))}"
        slices = f"slices {listing(sorted({key[0] for key in keys}))}"
        return f"{len(keys)} tile(s) of {slices}" if self.tiled else slices

    def _layout(self, patient: str) -> Layout:
        return self._recipe.layout(self._source, self.numbers[patient])

    def _require_whole_layers(self, patient: str) -> None:
        """Refuse tiles of which some were left out, unless whole layers were, like slices."""
        assert self._table.tiles is not None
        starts = np.unique(self._table.tiles[self._rows[self.numbers[patient]]], axis=0)
        layout, grid = self._layout(patient), [np.unique(axis) for axis in starts.T]
        steps = [np.diff([-layout.size[a], *grid[a], layout.resampled[a]]) for a in (1, 2)]
        has_gaps = steps[0].max() > layout.size[1] or steps[1].max() > layout.size[2]
        if has_gaps or len(starts) < math.prod(map(len, grid)):
            raise UsageError(
                f"The dataset holds only some of the tiles that cover patient {patient!r}. Divide "
                'tiles among ranks with shard(n, i, by="patient"), or give fill for the voxels '
                "that no tile shows."
            )

    def _require_no_crop(self, patient: str) -> None:
        size, is_one_slice = self._recipe.size, self.axes == 2 and self._table.selection is not None
        if is_one_slice and (count := len(self._table.selected_slices(self.numbers[patient]))) > 1:
            raise UsageError(
                f"per_patient() shows one of the {count} slices of patient {patient!r}, so the "
                "others would not be predicted. Use the dataset's slices or tiles, or give fill "
                "for them."
            )
        if not size:
            return
        shape = tuple(self._layout(patient).resampled.tolist()[-self.axes :])
        if np.greater(shape, size).any():
            raise UsageError(
                f"size={tuple(size)} cuts voxels off patient {patient!r}, which has {shape}, so "
                "they would not be predicted. Give dataset.tiles() to both the loader and the "
                "VolumeWriter, or give fill for those voxels."
            )

    def _require_fixed_windows(self) -> None:
        recipe = self._recipe
        if steps := [s.step for view in recipe.delivered.values() for s in view.steps]:
            raise UsageError(
                f"The dataset is randomly augmented, by {steps[0]!r}, which VolumeWriter cannot "
                "undo. Predict on the dataset as it was before augment() and views()."
            )
        if others := [name for name, view in recipe.views.items() if view.grid != recipe.grid]:
            raise UsageError(
                f"The view {others[0]!r} has a size or spacing of its own, so VolumeWriter cannot "
                "tell which grid predictions are on. Give it the dataset as it was before views()."
            )
        if self._table.points is not None:
            raise UsageError(
                "The windows of at() lie round single points, and VolumeWriter cannot make "
                "patients of them. Predict on dataset.tiles()."
            )
