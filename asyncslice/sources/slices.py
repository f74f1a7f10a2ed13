"""Reading a stack's stored values, and counting the classes among them."""

import math
from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from asyncslice.grid import Array
from asyncslice.read.plan import NEAREST, TYPES, Plan, plain_outputs
from asyncslice.sources.labels import LabelField
from asyncslice.sources.runner import Runner
from asyncslice.sources.stack import Stack
from asyncslice.statistics import value_counts
from asyncslice.store.counts import ClassCounts

_VOXELS_AT_ONCE = 2**22


class Rectangles(NamedTuple):
    """Equally large parts of a stack's slices.

    Attributes:
        corners: The (position, row, column) of each one's first voxel.
        sample: The sample that errors and stalls are put down to.
    """

    stack: Stack
    corners: Array
    shape: tuple[int, ...]
    sample: int = 0


def read_stored(runner: Runner, requests: Sequence[Rectangles]) -> list[Array]:
    """Return each request's (channels, rectangles, height, width) values, in the stored type."""
    if not requests:
        return []
    stacks = {stack: place for place, stack in enumerate({r.stack: 0 for r in requests})}
    arrays = [
        np.empty((r.stack.shape[0], len(r.corners), *r.shape), r.stack.dtype) for r in requests
    ]
    # A row for each channel of each rectangle. Plain lists are quicker than arrays this small.
    rows = [
        (target, stacks[stack], TYPES.index(stack.dtype), sample, channel, place, *shape, *corner)
        for target, (stack, corners, shape, sample) in enumerate(requests)
        for place, (channel, corner) in enumerate(product(range(stack.shape[0]), corners.tolist()))
    ]
    table, outputs = np.array(rows), plain_outputs(len(rows), (1, 1, 1), TYPES[0])
    for column, name in enumerate(("target", "stack", "type", "sample", "channel")):
        outputs[name] = table[:, column]
    outputs["shape"][:, 1:], outputs["matrix"][..., 3] = table[:, 6:8], table[:, 8:]
    outputs["plane_stride"] = table[:, 6] * table[:, 7]
    outputs["start"], outputs["flags"] = table[:, 5] * outputs["plane_stride"], NEAREST
    runner.run(list(stacks), Plan([], outputs, arrays))
    return arrays


def stored_slices(stack: Stack, positions: Array, runner: Runner | None = None) -> Iterator[Array]:
    """Yield the (channels, height, width) stored values of some slices, read a few at a time."""
    step = max(_VOXELS_AT_ONCE // math.prod(stack.shape[2:]), 1)
    for first in range(0, len(positions), step):
        corners = positions[first : first + step, None] * np.array([1, 0, 0])
        (voxels,) = read_stored(runner or Runner(), [Rectangles(stack, corners, stack.shape[2:])])
        yield from voxels.swapaxes(0, 1)


def class_mask(stack: Stack, pixels: Array, classes: Sequence[int]) -> Array:
    """Return where a label slice's (channels, height, width) stored values hold some classes."""
    if stack.one_hot is not None:
        return np.asarray(pixels[np.isin(stack.one_hot, classes)].any(axis=0))
    if stack.classes is not None:
        classes = [stored for stored, delivered in stack.classes.tolist() if delivered in classes]
    mask = pixels == classes[0] if len(classes) == 1 else np.isin(pixels, classes)
    return np.asarray(mask[0] if len(mask) == 1 else mask.any(axis=0))


def patient_counts(labels: LabelField, patient: int, stack: Stack) -> ClassCounts:
    """Return the `counts` of an opened label stack, without loading it again."""
    return count_classes(stack, labels.ignore) if labels.loads_volumes else labels.counts(patient)


def count_classes(stack: Stack, ignore: int | None) -> ClassCounts:
    """Return the classes in each slice of a label stack, by source index, by reading all of it."""
    _, depth, height, width = stack.shape
    positions = np.arange(depth)[:: -1 if stack.flipped else 1]
    entries = []
    for index, pixels in enumerate(stored_slices(stack, positions)):
        if stack.one_hot is None:
            stored, voxels = value_counts(pixels)
            classes = stack.delivered(stored)
        else:
            classes, voxels = np.array(stack.one_hot), np.count_nonzero(pixels, axis=(1, 2))
        entries.append(np.array([np.full(len(voxels), index), classes, voxels], np.int64))
    table = np.concatenate(entries, axis=1)
    slices, classes, voxels = table[:, table[2] > 0]
    counts = ClassCounts.from_entries(slices, classes, voxels, depth)
    return counts if ignore is None else counts.ignoring(ignore, stack.shape[0] * height * width)
