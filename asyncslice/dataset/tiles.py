"""Windows that cover each slice, or each patient."""

from numbers import Real

import numpy as np

from asyncslice.dataset.index import SliceIndex
from asyncslice.dataset.layout import Layout
from asyncslice.dataset.recipe import Recipe
from asyncslice.errors import UsageError
from asyncslice.grid import Array
from asyncslice.order.epoch import group_by
from asyncslice.sources.base import Source

MAX_TILES = 10**8


def make_tiles(source: Source, index: SliceIndex, recipe: Recipe, overlap: float) -> SliceIndex:
    """Each slice's tiles in the order of the slices; in 3D, each patient's."""
    _check(source, index, recipe, overlap)
    groups = group_by(index.patients)
    layouts = [recipe.layout(source, index.patients.item(samples[0])) for samples in groups]
    grids = [[_starts(layout, axis, overlap) for axis in range(3)] for layout in layouts]
    is_3d = len(recipe.size) == 3
    total = sum(
        len(depths if is_3d else samples) * len(rows) * len(columns)
        for samples, (depths, rows, columns) in zip(groups, grids, strict=True)
    )
    if total > MAX_TILES:
        raise UsageError(
            f"There would be {total:,} tiles, but the limit is {MAX_TILES:,}. Choose a larger size "
            "or less overlap."
        )
    parts: list[tuple[Array, Array, Array]] = [(np.arange(0), np.arange(0), np.zeros((0, 3), int))]
    for samples, layout, axes in zip(groups, layouts, grids, strict=True):
        depth, flipped = layout.stored[0], source.is_flipped(index.patients.item(samples[0]))
        if is_3d:
            centres = np.clip(axes[0] + recipe.size[0] // 2, 0, layout.resampled[0] - 1)
            stored = ((centres + 0.5) * layout.step[0] + layout.shift[0]).astype(int)
            slices = _turned(np.clip(stored, 0, depth - 1), depth, flipped)
            samples = np.full(len(slices), samples[0])
        else:
            slices = index.slices[samples]
            axes[0] = _turned(slices, depth, flipped)
        each = len(axes[1]) * len(axes[2])
        starts = np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1).reshape(-1, 3)
        parts.append((samples.repeat(each), slices.repeat(each), starts))
    samples, slices, starts = map(np.concatenate, zip(*parts, strict=True))
    order = np.argsort(samples, kind="stable")
    return index.tiled(samples[order], slices[order], starts[order])


def _starts(layout: Layout, axis: int, overlap: float) -> Array:
    """Even steps, with the last window moved back to fit, as in MONAI's sliding windows."""
    room = layout.resampled[axis] - layout.size[axis]
    if room <= 0:
        return layout.start[axis : axis + 1]
    step = max(int(layout.size[axis] * (1 - overlap)), 1)
    starts: Array = np.minimum(np.arange(0, room + step, step), room)
    return starts


def _turned(indices: Array, depth: int, flipped: bool) -> Array:
    return depth - 1 - indices if flipped else indices


def _check(source: Source, index: SliceIndex, recipe: Recipe, overlap: float) -> None:
    if not isinstance(overlap, Real) or not 0 <= float(overlap) < 1:
        raise UsageError(f"overlap must be a fraction from 0 to below 1, not {overlap!r}.")
    if not recipe.size:
        raise UsageError("tiles needs the windows' size: use with_options(size=...) first.")
    if index.tiles is not None:
        raise UsageError("The dataset is tiled already. Call tiles on the one that it came from.")
    if source.shapes is None:
        raise UsageError(
            f"tiles needs every patient's shape, which {source.name} tells only by loading. "
            "Convert the scans to a store, or use SliceDataset.from_files."
        )
    check_tiled(source, recipe)


def check_tiled(source: Source, recipe: Recipe) -> None:
    """Refuse what cannot go together with tiles."""
    if recipe.crop:
        raise UsageError("Crop and tiles both choose the window. Use only one of them.")
    if "tile" in (*(recipe.fields or ()), *recipe.attributes):
        raise UsageError(f'A sample from {source.name} would hold "tile" twice. Rename the other.')
