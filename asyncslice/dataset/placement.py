"""Where a batch's samples lie: spacing, window and spatial steps, composed into one matrix each."""

from collections.abc import Callable

import numpy as np

from asyncslice.augment import Crop, Elastic
from asyncslice.augment.spatial import LinearStep
from asyncslice.dataset.draws import subkeys, uniform
from asyncslice.dataset.layout import Layout
from asyncslice.dataset.recipe import Recipe
from asyncslice.grid import Array

# A patient's Layout, so that those of a batch make one array.
FRAME = np.dtype(
    [
        ("matrix", "f8", (3, 4)),  # Of the central window at position 0.
        ("first", "i8"),  # Slice i of the source file is at position `first + i * sign`.
        ("sign", "i8"),
        *((name, "i8", 3) for name in ("stored", "resampled", "size", "start")),
        *((name, "f8", 3) for name in ("step", "shift")),
        ("basis", "f8", (3, 3)),
        ("affine", "f8", (4, 4)),
    ]
)

# Takes some samples' places in the batch, and their positions and keys. Gives, for those that have
# a labelled voxel, their places and its (position, row, column).
Search = Callable[[Array, Array, Array], tuple[Array, Array]]


def make_frame(layout: Layout, flipped: bool, recipe: Recipe) -> bytes:
    """One FRAME. What the recipe has no use for is left out, since it takes time."""
    frame = np.zeros((), FRAME)
    frame["matrix"] = layout.matrix(layout.start * (0, 1, 1))
    frame["first"], frame["sign"] = (layout.stored[0] - 1, -1) if flipped else (0, 1)
    for name in ("stored", "resampled", "size", "start", "step", "shift"):
        frame[name] = getattr(layout, name)
    if recipe.steps:
        frame["basis"] = layout.basis
    if recipe.geometry:
        frame["affine"] = layout.affine
    return frame.tobytes()


def place_samples(
    recipe: Recipe,
    frames: Array,
    slices: Array,
    tiles: Array | None,
    step_keys: Array | None,
    search: Search,
) -> Array:
    """The (samples, 3, 4) matrices from each sample's indices to its stack's."""
    positions = frames["first"] + frames["sign"] * slices
    if step_keys is None and tiles is None and len(recipe.size) < 3:
        matrices: Array = frames["matrix"].copy()
        matrices[:, 0, 3] = positions
        return matrices
    starts = _starts(recipe, frames, positions) if tiles is None else tiles.astype(np.int64)
    linear = np.broadcast_to(np.eye(3), (len(frames), 3, 3))
    if step_keys is not None:
        draws = uniform(step_keys, 4)
        for place, step in enumerate(recipe.steps):
            if isinstance(step, Crop):
                _crop(step, frames, positions, draws[:, place], step_keys[:, place], search, starts)
            elif isinstance(step, LinearStep):
                linear = linear @ step.matrices(draws[:, place], frames["basis"], recipe.size)
    centres = (frames["size"] - 1) / 2
    corners = starts + centres - (linear @ centres[..., None])[..., 0]
    offsets = (corners + 0.5) * frames["step"] - 0.5 + frames["shift"]
    return np.concatenate([linear * frames["step"][..., None], offsets[..., None]], axis=2)


def _resampled(frames: Array, stored: Array) -> Array:
    """The voxels of the resampled grids in which some stored indices lie."""
    indices = np.floor((stored + 0.5 - frames["shift"]) / frames["step"]).astype(np.int64)
    return np.clip(indices, 0, frames["resampled"] - 1)  # type: ignore[no-any-return]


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
    step: Crop,
    frames: Array,
    positions: Array,
    draws: Array,
    keys: Array,
    search: Search,
    starts: Array,
) -> None:
    """Move `starts` within their slices."""
    happens = draws[:, 0] < step.p
    room = (frames["resampled"] - frames["size"])[:, 1:]
    anywhere = (draws[:, 2:] * (room + 1)).astype(np.int64)
    np.copyto(starts[:, 1:], anywhere, where=happens[:, None] & (room > 0))
    wanted = np.flatnonzero(happens & (draws[:, 1] < step.foreground))
    if len(wanted):
        found, voxels = search(wanted, positions[wanted], subkeys(keys[wanted], 4))
        centred = _resampled(frames[found], voxels) - frames["size"][found] // 2
        starts[found, 1:] = centred[:, 1:]


def deform(step: Elastic, frames: Array, keys: Array, is_3d: bool) -> tuple[Array, Array]:
    """Which samples are deformed, and their (3, *points) displacements in stored voxels."""
    chosen = uniform(keys, 1)[:, 0] < step.p
    frames, shape = frames[chosen], (step.points if is_3d else 1, step.points, step.points)
    draws = uniform(subkeys(keys[chosen], 1), 3 * int(np.prod(shape)))
    millimetres = (2 * draws.reshape(len(frames), 3, draws.shape[1] // 3) - 1) * step.magnitude
    millimetres[:, 0] *= is_3d
    voxels = frames["step"][..., None] * (np.linalg.inv(frames["basis"]) @ millimetres)
    voxels[:, 0] *= is_3d
    return chosen, voxels.astype(np.float32).reshape(len(frames), 3, *shape)


def sample_affines(frames: Array, matrices: Array) -> Array:
    """From each sample's (column, row, depth, 1) to RAS millimetres."""
    square = np.zeros((len(matrices), 4, 4))
    square[:, :3] = matrices[:, ::-1][..., [2, 1, 0, 3]]
    square[:, 3, 3] = 1
    return frames["affine"] @ square  # type: ignore[no-any-return]
