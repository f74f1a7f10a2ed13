"""An opened patient: all that a read plan needs of it, in a form that is quick to join."""

import math
from functools import cached_property

import numpy as np

from asyncslice.dataset.field import Field
from asyncslice.dataset.foreground_search import search_outputs
from asyncslice.dataset.placement import make_frame
from asyncslice.dataset.recipe import Recipe
from asyncslice.errors import UsageError
from asyncslice.grid import Array
from asyncslice.read.plan import NEIGHBOURS
from asyncslice.sources.base import Source


class Patient:
    """Making one loads the volumes of a source that must.

    Attributes:
        stacks: Those of the fields, and then a label map that only a `Crop` looks at.
        frame: Its geometry, as the bytes of one FRAME.
        positions: For each slice of the source file, its position in the stacks.
        outputs: The bytes of the outputs of the central window at position 0. Their stacks and
            targets count through its fields.
        row_sizes: For each output, the voxels of its field in a sample.
        signature: The name, type and shape of each field of a sample.
    """

    def __init__(self, source: Source, recipe: Recipe, number: int) -> None:
        self.id = source.patients[number]
        self._source, self._recipe = source, recipe
        wanted = recipe.fields
        if wanted and recipe.crop and recipe.crop.foreground and source.labels[0] not in wanted:
            wanted = (*wanted, source.labels[0])
        self._stacks = source.open(number, wanted)
        if recipe.fields is None:
            recipe.check_names(source, self._stacks)
        self.stacks = list(self._stacks.values())
        self.fields = {
            name: Field(source, recipe, number, name, self._stacks[name])
            for name in recipe.fields or self._stacks
        }
        self.held_bytes = sum(stack.held_bytes for stack in self.stacks)
        known = source.attributes_with_labelled(number) if recipe.attributes else {}
        self.attributes = {name: known.get(name) for name in recipe.attributes}

        self.flipped = self.stacks[0].flipped
        self.layout = recipe.layout(source, number, self.stacks[0].shape[1:])
        self.frame = make_frame(self.layout, recipe)
        self.positions = range(self.layout.stored[0])[:: -1 if self.flipped else 1]
        self.classes = np.concatenate([field.classes for field in self.fields.values()])
        self.signature: tuple[tuple[str, str, tuple[int, ...]], ...] = ()
        parts, first_class = [], 0
        for place, (name, field) in enumerate(self.fields.items()):
            outputs, shape = self._sample_outputs(field)
            outputs["stack"] = outputs["target"] = place
            outputs["first_class"] = first_class
            first_class += len(field.classes)
            parts.append(outputs)
            self.signature += ((name, field.dtype.name, shape),)
        self.has_depth = bool(recipe.context) or len(recipe.size) == 3
        sizes = [math.prod(shape) for _, _, shape in self.signature]
        self.sample_voxels = sum(sizes)
        self.row_sizes = np.repeat(sizes, [*map(len, parts)])
        self.outputs = b"".join(part.tobytes() for part in parts)

    @cached_property
    def search(self) -> tuple[Array, Array]:
        """The outputs and class table that find a labelled voxel in a slice."""
        name = self._source.labels[0]
        if name not in self._stacks:
            raise UsageError(
                f"Patient {self.id!r} has no field {name!r} for Crop to centre on. Use "
                "foreground=0, or name the label map with labels=."
            )
        ignore = self._source.ignore_values.get(name)
        outputs, classes = search_outputs(self._stacks[name], self._recipe.crop_classes, ignore)
        outputs["stack"] = list(self._stacks).index(name)
        return outputs, classes

    def _sample_outputs(self, field: Field) -> tuple[Array, tuple[int, ...]]:
        recipe, layout = self._recipe, self.layout
        context = 0 if field.is_label else recipe.context
        depth, height, width = layout.size.tolist()
        outputs = field.outputs(
            (depth + 2 * context, height, width),
            may_pad=bool(recipe.steps) or bool((layout.size > layout.resampled).any()),
        )
        outputs["matrix"] = layout.matrix(layout.start)
        outputs["matrix"][:, 0, 3] = -context
        outputs["step_count"] = 0 if field.is_label else len(recipe.intensity_steps)
        if len(recipe.size) == 3:
            return outputs, (len(outputs), depth, height, width)
        # Each neighbour has all channels before the next one's begin.
        outputs["flags"] |= NEIGHBOURS
        outputs["start"] = np.arange(len(outputs)) * height * width
        outputs["plane_stride"] = len(outputs) * height * width
        return outputs, (len(outputs) * (2 * context + 1), height, width)
