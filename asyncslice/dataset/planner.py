"""The read plan of a batch, and the samples that come of it."""

import math
from collections.abc import Mapping, Sequence
from itertools import accumulate
from operator import getitem
from typing import Any, NamedTuple

import numpy as np

from asyncslice.augment import Elastic
from asyncslice.augment.intensity import IntensityStep
from asyncslice.dataset.draws import subkeys, uniform
from asyncslice.dataset.layout import LAYOUT, central_slices
from asyncslice.dataset.patient import ArraySpec, Patient, Template
from asyncslice.dataset.placement import sample_affines, sample_matrices, view_starts, window_starts
from asyncslice.dataset.recipe import INSTANCE_NUMBER, Recipe
from asyncslice.dataset.windows import Windows, missing_slice
from asyncslice.errors import UsageError
from asyncslice.grid import Array
from asyncslice.read.plan import MAX_DISPLACEMENT, OUTPUT, STEP, Plan, joined
from asyncslice.sources.runner import Runner
from asyncslice.sources.stack import Stack

Sample = dict[str, Any]
Path = tuple[str, ...]

# A step's key has this many subkeys for its own use. Those of a sample's channels follow.
_OWN_SUBKEYS = 8
# The rows of a table with a column for each sample, which one operation spreads over the outputs.
_PLACE, _ROW, _FIRST_STACK, _FIRST_CLASS, _POSITION = range(5)


class BatchPlan(NamedTuple):
    """All that is known of some samples before their voxels are read.

    Attributes:
        plan: What the kernel is to do, without stacks and targets.
        owners: For each of its outputs, the place of its sample.
        arrays: The samples' arrays that are no fields.
        values: Their entries that are no arrays.
    """

    patients: Sequence[Patient]
    stacks: list[Stack]
    plan: Plan
    owners: Array
    arrays: dict[Path, Array]
    values: dict[str, list[Any]]

    def read_into(self, batch: Mapping[Path, Array], rows: Sequence[int], runner: Runner) -> None:
        """Fill some rows of a batch's arrays, which must fit every sample."""
        targets, outputs = (
            [batch[array.path] for array in self.patients[0].arrays],
            self.plan.outputs,
        )
        firsts = np.multiply.outer(rows, [target.size // len(target) for target in targets])
        outputs["start"] += firsts[self.owners, outputs["target"]]
        runner.run(self.stacks, self.plan._replace(targets=targets), bypass_cache=True)
        for path, values in self.arrays.items():
            batch[path][rows] = values

    def read_samples(self, runner: Runner) -> list[Sample]:
        """Return the samples, each with arrays of its own."""
        fields = [
            {array.path: np.empty(array.shape, array.dtype) for array in patient.arrays}
            for patient in self.patients
        ]
        self.plan.outputs["target"] += np.array([0, *accumulate(map(len, fields))])[self.owners]
        targets = [array for own in fields for array in own.values()]
        runner.run(self.stacks, self.plan._replace(targets=targets))
        return [
            nested(own | {path: values[place].copy() for path, values in self.arrays.items()})
            | {name: values[place] for name, values in self.values.items()}
            for place, own in enumerate(fields)
        ]


def nested(leaves: Mapping[Path, Any]) -> Sample:
    """Return a sample that has each leaf under its keys."""
    sample: Sample = {}
    for (*view, name), leaf in leaves.items():
        (sample.setdefault(view[0], {}) if view else sample)[name] = leaf
    return sample


def other_arrays(recipe: Recipe, windows: Windows) -> tuple[ArraySpec, ...]:
    """Return a sample's arrays that are no fields."""
    shapes = {"affine": (4, 4), "spacing": (recipe.axes,)}
    arrays = [
        ArraySpec((*path, name), "float64", shapes[name])
        for path in recipe.delivered
        for name in recipe.geometry
    ]
    tile = [] if windows.tiles is None else [ArraySpec(("tile",), "int64", (recipe.axes,))]
    return (*arrays, *tile)


def plan_batch(
    recipe: Recipe,
    windows: Windows,
    rows: Sequence[int],
    patients: Sequence[Patient],
    keys: Array | None,
    runner: Runner,
) -> BatchPlan:
    """Plan the windows at `rows`: draw where they lie, describe the outputs, and add the steps.

    The kernel leaves the caches cold, and each further kind of array operation then costs as much
    as reading a small slice. So plain slices take as few as can be.

    Args:
        patients: Each window's opened patient.
        keys: What each window's draws follow from, if the recipe has steps.
        runner: Reads the slices in which a `Crop` looks for foreground.
    """
    slices: list[int] = windows.slices.take(rows).tolist()
    positions = _positions(rows, patients, slices, runner)
    stacks: list[Stack] = []
    firsts, class_count = dict.fromkeys(patients, (0, 0)), 0
    for patient in firsts:
        if patient.refusal:
            raise UsageError(patient.refusal)
        firsts[patient] = len(stacks), class_count
        stacks += patient.stacks
        class_count += len(patient.classes)
    first_stacks, first_classes = zip(*map(firsts.__getitem__, patients), strict=True)
    by_sample = np.array([range(len(rows)), rows, first_stacks, first_classes, positions])

    arrays: dict[Path, Array] = {}
    if recipe.is_plain:
        outputs, by_output = _outputs([patient.templates[0] for patient in patients], by_sample)
        outputs["matrix"][:, 0, 3] += by_output[_POSITION]
        plan, owners = Plan([], outputs, []), by_output[_PLACE]
    else:
        keys = np.zeros(len(rows), np.uint64) if keys is None else keys
        window = _layouts([patient.layout_record for patient in patients])
        starts = window_starts(recipe, windows, rows, patients, positions, window, keys, runner)
        if windows.selection is not None:
            slices = central_slices(window, starts[:, 0]).tolist()
        plan, owners = Plan([], np.empty(0, OUTPUT), []), np.arange(0)
        for number, (path, view) in enumerate(recipe.delivered.items()):
            templates = [patient.templates[number] for patient in patients]
            layouts = _layouts([template.layout for template in templates]) if path else window
            step_keys, draws = _draw_steps(view, keys)
            own_starts = view_starts(window, layouts, starts) if path else starts
            matrices = sample_matrices(view, layouts, own_starts, draws)
            outputs, by_output = _outputs(templates, by_sample)
            places, first_neighbours = by_output[_PLACE], outputs["matrix"][:, 0, 3].copy()
            outputs["matrix"] = matrices[places]
            outputs["matrix"][:, 0, 3] += first_neighbours
            points = _add_elastic(outputs, places, view, layouts, step_keys, draws)
            steps = _add_intensity_steps(outputs, places, view, templates, step_keys, draws)
            plan = _extended(plan, Plan([], outputs, [], steps, points=points))
            owners = np.concatenate([owners, places])
            arrays |= _geometry(path, view, layouts, matrices)
        if windows.tiles is not None:
            arrays["tile",] = starts[:, -recipe.axes :]
    if class_count:
        plan = plan._replace(classes=joined([patient.classes for patient in firsts]))
    values: dict[str, list[Any]] = {"patient": [p.id for p in patients], "slice": slices}
    for name in recipe.attributes:
        values[name] = _attribute(name, windows, rows, patients, slices)
    return BatchPlan(patients, stacks, plan, owners, arrays, values)


def _outputs(templates: list[Template], by_sample: Array) -> tuple[Array, Array]:
    """Join the samples' outputs, and return them with the columns of `by_sample` for each."""
    outputs = np.frombuffer(bytearray().join([template.outputs for template in templates]), OUTPUT)
    by_output = by_sample.repeat([len(template.channels) for template in templates], axis=1)
    outputs["sample"] = by_output[_ROW]
    outputs["stack"] += by_output[_FIRST_STACK]
    outputs["first_class"] += by_output[_FIRST_CLASS]
    return outputs, by_output


def _extended(plan: Plan, view: Plan) -> Plan:
    """Return a plan with a further view's outputs, which the kernel serves from the same chunks."""
    if not len(plan.outputs):
        return view
    view.outputs["first_step"] += len(plan.steps)
    view.outputs["first_point"] += len(plan.points)
    outputs, steps = joined([plan.outputs, view.outputs]), joined([plan.steps, view.steps])
    return Plan([], outputs, [], steps, points=joined([plan.points, view.points]))


def _positions(
    rows: Sequence[int], patients: Sequence[Patient], slices: list[int], runner: Runner
) -> list[int]:
    """Return the position of each window's slice. A user's function tells its depths only now."""
    stacks = [patient.layout.positions for patient in patients]
    for row, patient, index, positions in zip(rows, patients, slices, stacks, strict=True):
        if index >= len(positions):
            runner.progress[0] = row
            raise missing_slice(patient.id, index, len(positions))
    return [*map(getitem, stacks, slices)]


def _layouts(records: list[bytes]) -> Array:
    return np.frombuffer(b"".join(records), LAYOUT)


def _draw_steps(recipe: Recipe, keys: Array) -> tuple[Array, Array]:
    """Return each sample's key for each step, and four uniform draws from it.

    A step that its `OneOf` passed over gets draws of 1, with which no step happens.
    """
    step_keys = subkeys(keys[:, None], np.array([step.number for step in recipe.steps], np.int64))
    draws = uniform(step_keys, 4)
    for place, step in enumerate(recipe.steps):
        for number, low, high in step.conditions:
            choices = uniform(subkeys(keys, number), 1)[:, 0]
            draws[(choices < low) | (choices >= high), place] = 1
    return step_keys, draws


def _add_elastic(
    outputs: Array, owners: Array, recipe: Recipe, layouts: Array, keys: Array, draws: Array
) -> Array:
    """Point the outputs at their control points' displacements, and return those."""
    found = [(at, s.step) for at, s in enumerate(recipe.steps) if isinstance(s.step, Elastic)]
    if not found:
        return np.empty(0, np.float32)
    ((place, step),) = found
    chosen = draws[:, place, 0] < step.p
    shape = (1, *[step.points] * recipe.axes)[-3:]
    count, fixed_axes, layouts = math.prod(shape), slice(3 - recipe.axes), layouts[chosen]
    moves = uniform(subkeys(keys[chosen, place], 1), 3 * count).reshape(len(layouts), 3, count)
    millimetres = (2 * moves - 1) * step.magnitude
    millimetres[:, fixed_axes] = 0
    voxels = layouts["step"][..., None] * (np.linalg.inv(layouts["basis"]) @ millimetres)
    voxels[:, fixed_axes] = 0
    outputs["first_point"] = np.searchsorted(np.flatnonzero(chosen), owners) * 3 * count
    outputs["points"][chosen[owners]] = shape
    points: Array = np.clip(voxels, -MAX_DISPLACEMENT, MAX_DISPLACEMENT).astype(np.float32)
    return points.reshape(-1)


def _add_intensity_steps(
    outputs: Array,
    owners: Array,
    recipe: Recipe,
    templates: list[Template],
    keys: Array,
    draws: Array,
) -> Array:
    """Give each image output a row of all intensity steps, and return the rows.

    A step that does not happen to a channel has the kind 0.
    """
    found = {at: s.step for at, s in enumerate(recipe.steps) if isinstance(s.step, IntensityStep)}
    if not found:
        return np.empty(0, STEP)
    applies = np.concatenate([template.steps for template in templates])
    images = np.flatnonzero(applies.any(axis=1))
    channels = np.concatenate([template.channels for template in templates])[images, None]
    cells = owners[images, None], np.array([*found])
    own_keys = subkeys(keys[cells], _OWN_SUBKEYS + channels)
    shared, own = draws[cells], uniform(own_keys, 4)
    kinds, p, per_channel = np.array([(s.kind, s.p, s.per_channel) for s in found.values()]).T
    happens = applies[images] & (shared[..., 0] < p) & (own[..., 0] < per_channel)
    steps = np.zeros(own_keys.shape, STEP)
    steps["kind"], steps["seed"] = np.where(happens, kinds, 0), own_keys.astype(np.uint32)
    for column, (place, step) in enumerate(found.items()):
        if happens[:, column].any():
            steps["values"][:, column] = step.values(
                own[:, column, 1:], shared[:, column, 1:], recipe.steps[place].size
            )
    outputs["first_step"][images] = np.arange(len(images)) * len(found)
    outputs["step_count"][images] = len(found)
    return steps.reshape(-1)


def _geometry(path: Path, recipe: Recipe, layouts: Array, matrices: Array) -> dict[Path, Array]:
    if not recipe.geometry:
        return {}
    affines = sample_affines(layouts, matrices)
    spacings = np.linalg.norm(affines[:, :3, recipe.axes - 1 :: -1], axis=1)
    known = {"affine": affines, "spacing": spacings}
    return {(*path, name): known[name] for name in recipe.geometry}


def _attribute(
    name: str, windows: Windows, rows: Sequence[int], patients: Sequence[Patient], slices: list[int]
) -> list[Any]:
    if name in windows.columns:
        return windows.columns[name].cells(np.array(rows))
    if name != INSTANCE_NUMBER or name in patients[0].attributes:
        return [patient.attributes.get(name) for patient in patients]
    numbers = [patient.instance_numbers for patient in patients]
    return [own[index] if own else None for own, index in zip(numbers, slices, strict=True)]
