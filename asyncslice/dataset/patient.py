"""An opened patient: all that a read plan needs of it, in a form that is quick to join."""

import math
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from asyncslice.checks import require_known
from asyncslice.dataset.field import Field
from asyncslice.dataset.foreground import LabelledVoxels, VoxelsWhere, is_above
from asyncslice.dataset.layout import MAX_VOLUME_VOXELS, Layout, central_start, require_voxels
from asyncslice.dataset.recipe import Recipe
from asyncslice.dataset.steps import searched_field
from asyncslice.errors import UsageError
from asyncslice.grid import Array
from asyncslice.read.plan import NEIGHBOURS, Plan, joined
from asyncslice.sources.base import Source
from asyncslice.sources.runner import Runner
from asyncslice.sources.slices import class_mask, patient_counts
from asyncslice.sources.stack import Stack

# An open patient of a store holds 24 bytes a chunk: 230 kB for a labelled CT of 512 x 512 x 300.
_OPEN_PATIENTS = 512


class ArraySpec(NamedTuple):
    """One array of a sample: the keys that lead to it, its type and its shape."""

    path: tuple[str, ...]
    dtype: str
    shape: tuple[int, ...]


class Template(NamedTuple):
    """One view of a patient's central window at position 0, as the planner starts from it.

    Attributes:
        outputs: The bytes of its OUTPUT records, whose stacks and targets count within the patient.
        layout: The bytes of its LAYOUT record, which plain slices do without.
        channels: For each output, the number from which its channel's own draws follow.
        steps: For each output, which of the intensity steps change it.
    """

    outputs: bytes
    layout: bytes
    channels: Array
    steps: Array


class Patient:
    """A patient's stacks, fields and templates. Making one loads the volumes, if the source must.

    Attributes:
        fields: By view, under the keys that lead to it. The dataset's own are under ().
        arrays: The fields of a sample, in the order of the templates' targets.
        classes: The class tables of all fields, which the templates point into.
        refusal: Why its labels may not be read, if they may not.
    """

    def __init__(self, source: Source, recipe: Recipe, number: int) -> None:
        self.id, self.number = source.patients[number], number
        self._source, self._recipe = source, recipe
        recipes = {(): recipe} | recipe.delivered
        self._stacks = source.open(number, _fields_to_open(source, recipe))
        self.stacks = list(self._stacks.values())
        self.held_bytes = sum(stack.held_bytes for stack in self.stacks)
        self.fields: dict[tuple[str, ...], dict[str, Field]] = {}
        self._layouts: dict[tuple[str, ...], Layout] = {}
        channels = {name: stack.shape[0] for name, stack in self._stacks.items()}
        for path, view in recipes.items():
            if view.fields is None:
                view.check_names(source, channels)
            for name, count in channels.items() - source.channels.items():
                view.check_channels(source, name, count)  # Only loading has told of these.
            layout = Layout(source, number, view.grid, self.stacks[0].shape[1:])
            self._layouts[path] = layout
            self.fields[path] = {
                name: Field(source, view, number, name, self._stacks[name], layout)
                for name in view.fields or self._stacks
            }
        facts = source.facts(number)
        self.attributes = facts.attributes_with_labelled if recipe.attributes else {}
        self.instance_numbers = facts.instance_numbers
        self.layout = self._layouts[()]
        self.arrays: tuple[ArraySpec, ...] = ()
        self.classes = joined([field.classes for field in self._delivered_fields()])
        self.templates = [self._template(path, view) for path, view in recipe.delivered.items()]
        self.layout_record = self.templates[0].layout
        if recipe.views:
            self.layout_record = self.layout.record().tobytes()
        self.refusal = next(filter(None, (f.refusal for f in self._delivered_fields())), None)

    @cached_property
    def sample_voxels(self) -> int:
        """The voxels of all fields of a sample."""
        return sum(math.prod(array.shape) for array in self.arrays)

    @cached_property
    def foreground(self) -> LabelledVoxels | VoxelsWhere:
        """The voxels that the dataset's `Crop` centres its foreground windows on."""
        name, stack = self._searched()
        if self._recipe.crop and (above := self._recipe.crop.above) is not None:
            return VoxelsWhere(stack, self.layout, partial(is_above, stack, above))
        counts = patient_counts(self._source.labels[name], self.number, stack)
        return LabelledVoxels(stack, self.layout, counts, self._recipe.crop_classes)

    @cached_property
    def annotated(self) -> VoxelsWhere:
        """The voxels whose label is not the ignore value."""
        name, stack = self._searched()
        ignored = [] if (ignore := self._source.labels[name].ignore) is None else [ignore]
        return VoxelsWhere(stack, self.layout, lambda pixels: ~class_mask(stack, pixels, ignored))

    def _searched(self) -> tuple[str, Stack]:
        assert self._recipe.crop
        name = searched_field(self._source, self._recipe.crop, self._recipe.fields or self._stacks)
        if name not in self._stacks:
            raise UsageError(
                f"Patient {self.id!r} has no field {name!r} for Crop to centre on. Use "
                "foreground=0, or name the label map with labels=."
            )
        return name, self._stacks[name]

    def volumes(self) -> dict[str, Array]:
        """Read every field on the resampled grid, padded to a square if `resize` asks for one."""
        layout, shape = self.layout, self._recipe.volume_shape(self.layout)
        matrix = layout.matrix(central_start(layout.resampled, shape))
        return {
            name: self._read(name, matrix, shape, Runner(), np.empty) for name in self.fields[()]
        }

    def slices(self, name: str, runner: Runner, allocate: Any = np.empty) -> Array:
        """Read a field's slices in the source file's order, each with a sample's central window."""
        layout = self.layout
        matrix = layout.matrix(layout.start)
        matrix[0] = layout.positions.step, 0, 0, layout.positions.start
        shape = np.array([len(layout.positions), *layout.size[1:]])
        return self._read(name, matrix, shape, runner, allocate)

    def _read(self, name: str, matrix: Array, shape: Array, runner: Runner, allocate: Any) -> Array:
        require_known("field", name, self.fields[()], "the dataset")
        field, sides = self.fields[()][name], tuple(shape.tolist())
        if field.refusal:
            raise UsageError(field.refusal)
        require_voxels(f"The volume of {self.layout.name}", sides, MAX_VOLUME_VOXELS)
        outputs = field.outputs(sides, may_leave=self.layout.is_trimmed)
        outputs["matrix"] = matrix
        volume: Array = allocate((len(outputs), *sides), field.dtype)
        runner.run([field.stack], Plan([], outputs, [volume], classes=field.classes))
        return volume

    def _delivered_fields(self) -> list[Field]:
        return [field for path in self._recipe.delivered for field in self.fields[path].values()]

    def _template(self, path: tuple[str, ...], view: Recipe) -> Template:
        source, layout = self._source, self._layouts[path]
        # A channel keeps its number in all views, so that the dataset's steps treat it alike.
        first_channels, count = {}, 0
        for name in {**self.fields[()], **self._stacks}:
            first_channels[name] = count
            count += len(self.fields[()][name].channels) if name in self.fields[()] else 1024
        parts, steps, matrix = [], [], layout.matrix(layout.start)
        channels: list[int] = []
        for name, field in self.fields[path].items():
            outputs, shape = _window_outputs(view, matrix, field)
            if len(field.classes):
                earlier = self._delivered_fields()[: len(self.arrays)]
                outputs["first_class"] += sum(len(other.classes) for other in earlier)
            outputs["stack"], outputs["target"] = self.stacks.index(field.stack), len(self.arrays)
            self.arrays += (ArraySpec((*path, name), field.dtype.str, shape),)
            parts.append(outputs.tobytes())
            channels += range(first_channels[name], first_channels[name] + len(outputs))
            changing = view.steps_on(source, name)
            steps += [[step in changing for step in view.intensity_steps]] * len(outputs)
        slow_members = {"basis": view.steps, "affine": view.geometry}
        wanted = [name for name, needed in slow_members.items() if needed]
        record = b"" if self._recipe.is_plain else layout.record(*wanted).tobytes()
        return Template(b"".join(parts), record, np.array(channels), np.array(steps, bool))


def _window_outputs(recipe: Recipe, matrix: Array, field: Field) -> tuple[Array, tuple[int, ...]]:
    """Return a field's outputs for the central window at position 0, and the array's shape."""
    context = 0 if field.is_label else recipe.options.context
    depth, height, width = field.layout.size.tolist()
    outputs = field.outputs((depth + 2 * context, height, width), recipe.may_leave_patient)
    outputs["matrix"] = matrix
    outputs["matrix"][:, 0, 3] = -context
    if recipe.axes == 3:
        return outputs, (len(outputs), depth, height, width)
    # Each neighbour has all channels before the next one's begin.
    outputs["flags"] |= NEIGHBOURS
    outputs["start"] = np.arange(len(outputs)) * height * width
    outputs["plane_stride"] = len(outputs) * height * width
    return outputs, (len(outputs) * (2 * context + 1), height, width)


def _fields_to_open(source: Source, recipe: Recipe) -> tuple[str, ...] | None:
    """Return the fields of all views and the one that `Crop` searches; None for all there are."""
    views = recipe, *recipe.views.values()
    if any(view.fields is None for view in views):
        return None
    names = [name for view in views for name in view.fields or ()]
    if recipe.crop and (recipe.crop.centred_share or recipe.crop.annotated):
        names.append(searched_field(source, recipe.crop, recipe.fields or ()))
    return tuple(dict.fromkeys(names))


class OpenPatients:
    """A cache of the patients that a process used last. A pickled copy starts empty."""

    def __init__(self, source: Source, recipe: Recipe) -> None:
        self._arguments = source, recipe
        self.open_anew = partial(Patient, source, recipe)
        self.get = lru_cache(1 if source.loads_volumes else _OPEN_PATIENTS)(self.open_anew)
        self.volumes = lru_cache(1)(Volumes)

    def __reduce__(self) -> tuple[Any, ...]:
        return OpenPatients, self._arguments


class Volumes:
    """The whole fields that transforms have asked of one patient, as read-only arrays."""

    def __init__(self, patient: Patient) -> None:
        self.patient = patient
        self._arrays: dict[str, Array] = {}

    def get(self, field: str) -> Array:
        if field not in self._arrays:
            self._arrays[field] = self.patient.slices(field, Runner())
            self._arrays[field].flags.writeable = False
        return self._arrays[field]
