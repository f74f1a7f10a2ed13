"""The outputs that find a labelled voxel for a `Crop` to centre on."""

import numpy as np

from asyncslice.grid import Array
from asyncslice.read.plan import (
    CLASS,
    KEEP_UNLISTED,
    LOCATE,
    MAP_CLASSES,
    NEAREST,
    plain_outputs,
)
from asyncslice.sources.base import Stack


def search_outputs(
    stack: Stack, wanted: list[int] | None, ignore: int | None
) -> tuple[Array, Array]:
    """One for each channel that may hold a `wanted` class, and their class table."""
    outputs = plain_outputs(stack.shape[0], (1, *stack.shape[2:]), np.dtype(np.int64))
    outputs["flags"] = LOCATE | NEAREST | MAP_CLASSES
    if stack.one_hot is not None:
        outputs = outputs[
            [bool(one) and (wanted is None or one in wanted) for one in stack.one_hot]
        ]
        wanted = None
    if stack.classes is not None:
        delivered = stack.classes["delivered"]
        classes = stack.classes[
            delivered != ignore if wanted is None else np.isin(delivered, wanted)
        ]
    elif wanted is not None:
        classes = np.array([(value, value) for value in wanted], CLASS)
    else:
        outputs["flags"] |= KEEP_UNLISTED
        classes = np.array([] if ignore is None else [(ignore, 0)], CLASS)
    outputs["class_count"] = len(classes)
    return outputs, classes
