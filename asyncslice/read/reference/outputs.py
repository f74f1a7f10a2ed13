"""A plan's outputs, each made from the slices that it touches."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from asyncslice.grid import Array
from asyncslice.read.plan import (
    BY_CLASS,
    KEEP_ZEROS,
    MAP_WINNER,
    SKIP,
    TYPES,
    ChunkError,
    DamageError,
    Plan,
)
from asyncslice.read.reference.chunks import decode_slice
from asyncslice.read.reference.footprint import touched_tiles
from asyncslice.read.reference.intensity import STEP_FUNCTIONS
from asyncslice.read.reference.sampling import Sampling
from asyncslice.read.reference.values import cast, convert


def execute(plan: Plan, progress: memoryview | None = None) -> int:
    """Fill the plan's targets, and count the stored bytes that were read."""
    marks = [np.zeros(stack.header.grid, bool) for stack in plan.stacks]
    samplings = mark_chunks(plan._replace(targets=marks))
    keys = [[(sampling.stack, position) for position in sampling.slices] for sampling in samplings]
    users = Counter(key for its_keys in keys for key in its_keys)
    decoded: dict[tuple[int, int], Array] = {}
    bytes_read = 0
    for number in sorted(range(len(keys)), key=lambda number: keys[number][:1]):
        output = plan.outputs[number]
        if progress is not None:
            progress[0] = int(output["sample"])
        for stack, position in keys[number]:
            if (stack, position) not in decoded:
                try:
                    voxels, size = decode_slice(
                        plan.stacks[stack], position, marks[stack][position]
                    )
                except (DamageError, OSError) as error:
                    raise ChunkError(number, position) from error
                decoded[stack, position] = voxels
                bytes_read += size
        slices = [decoded[key][output["channel"]] for key in keys[number]]
        with np.errstate(all="ignore"):
            _write(plan, output, samplings[number], slices)
        users.subtract(keys[number])
        for key in keys[number]:
            if not users[key]:
                del decoded[key]
    return bytes_read


def mark_chunks(plan: Plan) -> list[Sampling]:
    """Mark the chunks that `execute` would read, and return the outputs' geometry.

    Each stack's marks are the target of its number, in the shape of its grid.
    """
    samplings = []
    for output in plan.outputs:
        header = plan.stacks[output["stack"]].header
        sampling = Sampling(output, header.shape[1:], plan.points)
        if sampling.slices:
            marked = plan.targets[sampling.stack][sampling.slices.start : sampling.slices.stop]
            marked |= touched_tiles(output, sampling, header)
        samplings.append(sampling)
    return samplings


def _write(plan: Plan, output: Any, sampling: Sampling, slices: list[Array]) -> None:
    dtype = TYPES[output["type"]]
    target = plan.targets[output["target"]].reshape(-1).view(dtype)[output["start"] :]
    classes = plan.classes[output["first_class"] :][: output["class_count"]]
    steps = plan.steps[output["first_step"] :][: output["step_count"]]
    steps = steps[steps["kind"] != SKIP]
    kind = np.dtype(np.float32) if len(steps) else dtype
    image = np.full(output["shape"], cast(np.array(output["pad"]), kind))
    if slices:
        # The stand-in keeps a voxel from counting as 0 after the steps.
        stand_in = 2.0**-60 if len(steps) else 0
        deliver = partial(convert, output=output, classes=classes, zero_stand_in=stand_in)
        _sample(image, output, sampling, sampling.box(slices), deliver)
    zeros = image == 0 if output["flags"] & KEEP_ZEROS else False
    for step in steps:
        image = STEP_FUNCTIONS[step["kind"]](image, step)
    if len(steps):
        image = np.where(zeros, np.float32(0), image)
    for plane, values in enumerate(cast(image, dtype)):
        target[plane * output["plane_stride"] :][: values.size] = values.reshape(-1)


def _sample(
    image: Array, output: Any, sampling: Sampling, box: Array, deliver: Callable[..., Array]
) -> None:
    """Fill the part of `image` that lies within the stack."""
    if not sampling.picks and output["flags"] & BY_CLASS and output["flags"] & MAP_WINNER:
        box = cast(box, np.dtype(np.int64))
    elif not sampling.picks and output["flags"] & (BY_CLASS | KEEP_ZEROS):
        class_type = np.uint8 if image.dtype == np.uint8 else np.int64
        box = deliver(box, dtype=np.dtype(class_type if output["flags"] & BY_CLASS else np.float32))
        deliver = cast
    elif not sampling.picks:
        box = box.astype(np.float32)
    for plane, out in enumerate(image):
        values, inside = sampling.sample(box, plane)
        np.copyto(out, deliver(values, dtype=image.dtype), where=inside)
