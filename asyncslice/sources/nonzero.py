"""Where a patient's images are not 0, and the statistics of those voxels."""

import numpy as np

from asyncslice.sources.base import Nonzero, Source
from asyncslice.sources.slices import stored_slices
from asyncslice.sources.stack import ArrayStack, Stack
from asyncslice.statistics import enclosing_box


def find_nonzero(source: Source, patient: int) -> Nonzero:
    """Return a patient's box from the catalog, or else by reading its images once."""
    owner, number = source.owner(patient)
    if box := owner.facts(number).nonzero_box:
        return Nonzero(box, {})
    if number not in owner.surveyed:
        images = [name for name in owner.fields or () if name not in owner.labels]
        boxes, statistics = [], {}
        for name, stack in owner.stacks(number, images).items():
            if name not in owner.labels:
                loaded = _in_memory(stack)
                boxes.append(loaded.nonzero_box())
                if loaded is not stack:
                    statistics[name] = loaded.statistics
        owner.surveyed[number] = Nonzero(enclosing_box(boxes, stack.shape[1:]), statistics)
    return owner.surveyed[number]


def _in_memory(stack: Stack) -> ArrayStack:
    if isinstance(stack, ArrayStack):
        return stack
    voxels = np.empty(stack.shape, stack.dtype)
    for position, pixels in enumerate(stored_slices(stack, np.arange(stack.shape[1]))):
        voxels[:, position] = pixels
    return ArrayStack(voxels, stack.slope, stack.intercept)
