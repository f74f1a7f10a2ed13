"""Windows that cover each slice, or each patient."""

from dataclasses import replace
from numbers import Real

import numpy as np

from asyncslice.dataset.columns import find_rows
from asyncslice.dataset.layout import Layout, central_slices
from asyncslice.dataset.recipe import Recipe
from asyncslice.dataset.windows import Windows, require_count, require_slices
from asyncslice.errors import UsageError
from asyncslice.grid import Array
from asyncslice.order.epoch import group_by
from asyncslice.sources.base import Source


def tile_windows(source: Source, slices: Windows, recipe: Recipe, overlap: float) -> Windows:
    """Return each slice's tiles in the order of the slices; in 3D, each patient's."""
    if not isinstance(overlap, Real) or not 0 <= float(overlap) < 1:
        raise UsageError(f"overlap must be a fraction from 0 to below 1, not {overlap!r}.")
    if not recipe.size:
        raise UsageError("tiles needs the windows' size: use with_options(size=...) first.")
    require_slices(slices, "tiles")
    if source.shapes is None:
        raise UsageError(
            f"tiles needs every patient's shape, which {source.name} tells only by loading. "
            "Convert the scans to a store, or use SliceDataset.from_files."
        )
    groups = group_by(slices.patients)
    layouts = [recipe.layout(source, slices.patients.item(rows[0])) for rows in groups]
    grids = [[_starts(layout, axis, overlap) for axis in range(3)] for layout in layouts]
    total = sum(
        len(depths if recipe.axes == 3 else rows) * len(heights) * len(widths)
        for rows, (depths, heights, widths) in zip(groups, grids, strict=True)
    )
    require_count(total, "tiles", "Choose a larger size or less overlap.")
    # For each patient's tiles: the rows that they come from, their slices, and their starts.
    parts = [(np.arange(0), np.arange(0), np.zeros((0, 3), np.int32))]
    for rows, layout, (depths, *in_plane) in zip(groups, layouts, grids, strict=True):
        if recipe.axes == 3:
            rows, indices = np.full(len(depths), rows[0]), central_slices(layout.record(), depths)
        else:
            indices = slices.slices[rows]
            depths = np.array(layout.positions)[indices] - layout.origin[0]
        each = len(in_plane[0]) * len(in_plane[1])
        starts = np.stack(np.meshgrid(depths, *in_plane, indexing="ij"), axis=-1, dtype=np.int32)
        parts.append((rows.repeat(each), indices.repeat(each), starts.reshape(-1, 3)))
    rows, indices, starts = map(np.concatenate, zip(*parts, strict=True))
    tiles = Windows(slices.patients[rows], indices.astype(np.int32), tiles=starts)
    if slices.columns:
        tiles = replace(tiles, columns=slices.take(find_rows(slices.keys(), tiles.keys())).columns)
    return tiles.take(np.argsort(rows, kind="stable"))


def _starts(layout: Layout, axis: int, overlap: float) -> Array:
    """Return even steps, with the last window moved back to fit, as in MONAI's sliding windows."""
    room = layout.resampled[axis] - layout.size[axis]
    if room <= 0:
        return layout.start[axis : axis + 1]
    step = max(int(layout.size[axis] * (1 - overlap)), 1)
    starts: Array = np.minimum(np.arange(0, room + step, step), room)
    return starts
