"""Where a batch's samples lie: spacing, window and spatial steps, composed into one matrix each."""

from collections.abc import Callable

import numpy as np

from asyncslice.augment import Crop
from asyncslice.augment.spatial import LinearStep
from asyncslice.dataset.draws import subkeys, uniform
from asyncslice.dataset.layout import Layout
from asyncslice.dataset.recipe import Recipe
from asyncslice.grid import Array

# A patient's Layout, so that those of a batch make one array.
FRAME = np.dtype(
    [
        *((name, "i8", 3) for name in ("resampled", "size", "start")),
        *((name, "f8", 3) for name in ("step", "shift")),
        ("basis", "f8", (3, 3)),
        ("affine", "f8", (4, 4)),
    ]
)

# Takes some samples' places in the batch, and their keys. Gives, for those whose slice has a
# labelled voxel, their places and its (position, row, column).
Search = Callable[[Array, Array], tuple[Array, Array]]


def make_frame(layout: Layout, recipe: Recipe) -> bytes:
    """One FRAME. What the recipe has no use for is left out, since it takes time."""
    frame = np.zeros((), FRAME)
    for name in ("resampled", "size", "start", "step", "shift"):
        frame[name] = getattr(layout, name)
    if recipe.steps:
        frame["basis"] = layout.basis
    if recipe.geometry:
        frame["affine"] = layout.affine
    return frame.tobytes()


def place_samples(
    recipe: Recipe,
    frames: Array,
    positions: Array,
    tiles: Array | None,
    step_keys: Array | None,
    search: Search,
) -> Array:
    """The (samples, 3, 4) matrices from each sample's indices to its stack's."""
    starts = _starts(recipe, frames, positions) if tiles is None else tiles.astype(np.int64)
    linear = np.broadcast_to(np.eye(3), (len(frames), 3, 3))
    if step_keys is not None:
        draws = uniform(step_keys, 4)
        for place, step in enumerate(recipe.steps):
            if isinstance(step, Crop):
                _crop(step, frames, draws[:, place], step_keys[:, place], search, starts)
            elif isinstance(step, LinearStep):
                linear = linear @ step.matrices(draws[:, place], frames["basis"], recipe.size)
    centres = (frames["size"] - 1) / 2
    corners = starts + centres - (linear @ centres[..., None])[..., 0]
    offsets = (corners + 0.5) * frames["step"] - 0.5 + frames["shift"]
    return np.concatenate([linear * frames["step"][..., None], offsets[..., None]], axis=2)


def _resampled(frames: Array, stored: Array) -> Array:
    """The voxels of the resampled grids in which some stored indices lie."""
    indices = np.floor((stored + 0.5 - frames["shift"]) / frames["step"]).astype(np.int64)
    within: Array = np.clip(indices, 0, frames["resampled"] - 1)
    return within


def _starts(recipe: Recipe, frames: Array, positions: Array) -> Array:
    starts: Array = frames["start"].copy()
    if len(recipe.size) < 3:
        starts[:, 0] = positions
        return starts
    room = frames["resampled"][:, 0] - recipe.size[0]
    centred = _resampled(frames, positions[:, None])[:, 0] - recipe.size[0] // 2
    starts[:, 0] = np.where(room < 0, starts[:, 0], np.clip(centred, 0, np.maximum(room, 0)))
    return starts


def _crop(
    step: Crop, frames: Array, draws: Array, keys: Array, search: Search, starts: Array
) -> None:
    """Move `starts` within their slices."""
    happens = draws[:, 0] < step.p
    room = (frames["resampled"] - frames["size"])[:, 1:]
    anywhere = (draws[:, 2:] * (room + 1)).astype(np.int64)
    np.copyto(starts[:, 1:], anywhere, where=happens[:, None] & (room > 0))
    wanted = np.flatnonzero(happens & (draws[:, 1] < step.foreground))
    if len(wanted):
        found, voxels = search(wanted, subkeys(keys[wanted], 4))
        centred = _resampled(frames[found], voxels) - frames["size"][found] // 2
        starts[found, 1:] = centred[:, 1:]


def sample_affines(frames: Array, matrices: Array) -> Array:
    """From each sample's (column, row, depth, 1) to RAS millimetres."""
    square = np.zeros((len(matrices), 4, 4))
    square[:, :3] = matrices[:, ::-1][..., [2, 1, 0, 3]]
    square[:, 3, 3] = 1
    affines: Array = frames["affine"] @ square
    return affines
