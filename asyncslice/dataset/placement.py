"""Where a batch's samples lie: window, spacing and spatial steps, composed into one matrix each."""

from collections.abc import Sequence

import numpy as np

from asyncslice.augment import Translate
from asyncslice.augment.spatial import LinearStep
from asyncslice.dataset.draws import subkeys, uniform
from asyncslice.dataset.foreground import Search, draw_voxels
from asyncslice.dataset.layout import resampled_voxels
from asyncslice.dataset.patient import Patient
from asyncslice.dataset.recipe import Recipe
from asyncslice.dataset.windows import Windows
from asyncslice.grid import Array
from asyncslice.sources.runner import Runner


def window_starts(
    recipe: Recipe,
    windows: Windows,
    rows: Sequence[int],
    patients: Sequence[Patient],
    positions: list[int],
    layouts: Array,
    keys: Array,
    runner: Runner,
) -> Array:
    """Return where each window begins on its patient's resampled grid.

    Args:
        positions: Those of the windows' slices.
    """
    size, central, room = layouts["size"], layouts["start"], layouts["resampled"] - layouts["size"]
    if windows.tiles is not None:
        return windows.tiles.take(rows, axis=0).astype(np.int64)
    if windows.points is not None:
        return np.asarray(resampled_voxels(layouts, windows.points.take(rows, axis=0)) - size // 2)
    # The range of starts at which a window is padded only where the patient is the smaller.
    low, high = np.where(room > 0, 0, central), np.where(room > 0, room, central)
    on_slice = np.array([windows.selection is None or recipe.axes == 2, False, False])
    held = resampled_voxels(layouts, np.array(positions)[:, None]).clip(0, layouts["resampled"] - 1)
    starts: Array = np.where(on_slice, np.clip(held - size // 2, low, high), central)
    if not (crop := recipe.crop):
        return starts

    keys = subkeys(keys, recipe.options.steps.index(crop))
    draws = uniform(keys, 6)
    moved = draws[:, 0] < crop.p

    def allowed_positions(place: int) -> Array:
        layout = patients[place].layout
        if not on_slice[0]:
            return np.arange(layout.stored[0]) + int(layout.origin[0])
        if windows.selection is None:
            return np.array([positions[place]])
        selected = windows.selected_slices(patients[place].number)
        return np.sort(layout.positions.start + layout.positions.step * selected)

    draws_slice = on_slice[0] and windows.selection is not None
    if draws_slice:
        choices = map(allowed_positions, range(len(rows)))
        drawn = [own[int(draw * len(own))] for own, draw in zip(choices, draws[:, 5], strict=True)]
        held = resampled_voxels(layouts, np.array(drawn)[:, None])
    first = np.where(on_slice, np.maximum(low, held - size + 1), low)
    last = np.where(on_slice, np.minimum(high, held), high)
    starts[moved] = (first + (draws[:, [4, 2, 3]] * (last - first + 1)).astype(np.int64))[moved]
    moved &= draws_slice | (last > first).any(axis=1)  # A window without room needs no search.
    centred = crop.is_centred(draws[:, 1], rows)
    wanted = {"foreground": centred, "annotated": moved & crop.annotated}
    for number, (voxels, is_wanted) in enumerate(wanted.items(), 6):
        places = np.flatnonzero(moved & is_wanted)
        searches = [
            Search(getattr(patients[place], voxels), allowed_positions(place), rows[place])
            for place in places.tolist()
        ]
        if searches and (found := draw_voxels(searches, subkeys(keys[places], number), runner)):
            places = places[list(found)]
            centres = resampled_voxels(layouts[places], np.array(list(found.values())))
            starts[places] = np.clip(centres - size[places] // 2, low[places], high[places])
            moved[places] = False
    return starts


def view_starts(window: Array, view: Array, starts: Array) -> Array:
    """Return the starts that give a view the centre of its window, from the layouts of both.

    Where the two share a grid, a view stays on its voxels, so that none is interpolated.
    """
    centres = (starts + window["size"] / 2) * window["step"] + window["shift"]
    exact = (centres - view["shift"]) / view["step"] - view["size"] / 2
    on_grid = starts + window["size"] // 2 - view["size"] // 2
    return np.asarray(np.where(window["step"] == view["step"], on_grid, exact))


def sample_matrices(recipe: Recipe, layouts: Array, starts: Array, draws: Array) -> Array:
    """Return the (samples, 3, 4) matrices from each sample's indices to its stack's."""
    linear = np.broadcast_to(np.eye(3), (len(layouts), 3, 3))
    for place, (step, _, size, _) in enumerate(recipe.steps):
        if isinstance(step, LinearStep):
            linear = linear @ step.matrices(draws[:, place], layouts["basis"], size)
        elif isinstance(step, Translate):
            starts = (
                starts + (linear @ step.shifts(draws[:, place], layouts["basis"], size))[..., 0]
            )
    centres = (layouts["size"] - 1) / 2
    corners = starts + centres - (linear @ centres[..., None])[..., 0]
    offsets = (corners + 0.5) * layouts["step"] - 0.5 + layouts["shift"]
    return np.concatenate([linear * layouts["step"][..., None], offsets[..., None]], axis=2)


def sample_affines(layouts: Array, matrices: Array) -> Array:
    """Return the matrices from each sample's (column, row, depth, 1) to RAS millimetres."""
    square = np.zeros((len(matrices), 4, 4))
    square[:, :3] = matrices[:, ::-1][..., [2, 1, 0, 3]]
    square[:, 3, 3] = 1
    affines: Array = layouts["affine"] @ square
    return affines
