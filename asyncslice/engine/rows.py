"""The default collation: each sample's arrays become one row of the batch's, in shared memory.

Where an array lies follows from the sample alone. So workers that fill one batch agree without
asking each other, and if they do not agree, the samples could not have been stacked anyway.
"""

import math
import pickle
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from asyncslice.engine.segments import aligned
from asyncslice.engine.tensors import from_array, is_tensor, to_array
from asyncslice.errors import UsageError
from asyncslice.geometry import Array

Path = tuple[Any, ...]
# Path, NumPy's type, torch's type where that differs, and shape. A value that is no array has None.
Column = tuple[Path, str | None, str | None, tuple[int, ...]]
Layout = tuple[Column, ...]
_NUMBERS = (int, float, np.number, np.bool)


class Rows(NamedTuple):
    """A worker's part of a batch. The pickle holds the layout, skeleton and other values."""

    size: int
    pickled: bytes


def map_leaves(tree: Any, change: Callable[[Path, Any], Any], path: Path = ()) -> Any:
    """Nested dicts, lists and tuples with each leaf changed."""
    if isinstance(tree, Mapping):
        changed = {key: map_leaves(value, change, (*path, key)) for key, value in tree.items()}
        return changed if type(tree) is dict else _same_mapping(tree, changed)
    if isinstance(tree, list | tuple):
        items = [map_leaves(item, change, (*path, place)) for place, item in enumerate(tree)]
        return type(tree)(*items) if hasattr(tree, "_fields") else items
    return change(path, tree)


def _same_mapping(original: Any, content: dict[Any, Any]) -> Any:
    try:
        return type(original)(content)
    except TypeError:
        return content


def take_apart(sample: Any) -> tuple[Layout, Any, dict[Path, Any]]:
    """A sample's layout, its skeleton (all leaves None), and its leaves."""
    columns: list[Column] = []
    leaves: dict[Path, Any] = {}

    def note(path: Path, leaf: Any) -> None:
        torch_dtype = None
        if is_tensor(leaf):
            leaf, torch_dtype = to_array(leaf)
        if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biufc":
            columns.append((path, "=" + leaf.dtype.str[1:], torch_dtype, leaf.shape))
        else:
            columns.append((path, None, None, ()))
        leaves[path] = leaf

    skeleton = map_leaves(sample, note)
    return tuple(sorted(columns, key=repr)), skeleton, leaves


@lru_cache(64)
def blank_layout(
    arrays: tuple[tuple[str, str, tuple[int, ...]], ...], attributes: tuple[str, ...]
) -> tuple[Layout, dict[str, None]]:
    """The layout and skeleton of an untransformed sample, given its (field, type, shape)s."""
    sample = {name: np.broadcast_to(np.zeros((), dtype), shape) for name, dtype, shape in arrays}
    return take_apart({**sample, **dict.fromkeys(("patient", "slice", *attributes))})[:2]


def place(layout: Layout, count: int) -> tuple[list[int], int]:
    """Each column's offset in a batch of `count`, and the batch's size in bytes."""
    offsets, size = [], 0
    for _, dtype, _, shape in layout:
        offsets.append(size)
        if dtype:
            size = aligned(size + count * math.prod(shape) * np.dtype(dtype).itemsize)
    return offsets, size


def arrays_in(memory: Array, layout: Layout, offsets: list[int], count: int) -> dict[Path, Array]:
    """The batch's arrays, as views of `memory`."""
    return {
        path: np.ndarray((count, *shape), dtype, memory, offset)
        for (path, dtype, _, shape), offset in zip(layout, offsets, strict=True)
        if dtype
    }


def assemble(
    parts: Sequence[tuple[list[int], Rows]],
    describe: Callable[[int], str],
    fetch: Callable[[int], Array],
    tensors: bool,
    batched: bool,
) -> Any:
    """The batch that `parts` have filled, each with the rows that it lists.

    `describe` names a row's sample, and `fetch` gives the buffer's content.
    """
    count = sum(len(rows) for rows, _ in parts)
    (first_rows, first), *others = parts
    layout, skeleton, values = pickle.loads(first.pickled)
    for rows, part in others:
        its_layout, _, its_values = pickle.loads(part.pickled)
        if its_layout != layout:
            raise mismatch(layout, describe(first_rows[0]), its_layout, describe(rows[0]))
        for path, column in values.items():
            column += its_values[path]
    if others:
        order = np.argsort([row for rows, _ in parts for row in rows]).tolist()
        values = {path: [column[at] for at in order] for path, column in values.items()}
    arrays = arrays_in(fetch(first.size), layout, place(layout, count)[0], count)
    torch_dtypes = {path: torch_dtype for path, _, torch_dtype, _ in layout}

    def leaf(path: Path, _: None) -> Any:
        if path in arrays:
            array = arrays[path] if batched else arrays[path][0, ...]
        elif not batched and isinstance(values[path][0], np.number | np.bool):
            array = np.array(values[path][0])
        elif not batched:
            return values[path][0]
        elif all(isinstance(value, _NUMBERS) for value in values[path]):
            array = np.array(values[path])
        else:
            return values[path]
        if torch_dtypes[path] and not tensors:
            raise UsageError(f'NumPy has no {torch_dtypes[path]}. Use output="torch", or cast it.')
        return from_array(array, torch_dtypes[path]) if tensors else array

    return map_leaves(skeleton, leaf)


def mismatch(layout: Layout, sample: str, other_layout: Layout, other_sample: str) -> UsageError:
    """Say why two samples cannot share a batch."""
    one, other = ({column[0]: column[1:] for column in each} for each in (layout, other_layout))
    path = next(path for path in (*one, *other) if one.get(path) != other.get(path))
    remedy = "Make the transform return the same keys, types and shapes, or pass a collate_fn."
    if path in one and path in other and one[path][2][-2:] != other[path][2][-2:]:
        remedy = (
            'Give the dataset size=(height, width) or size="max", batch equal shapes with '
            "ShapeBatchSampler, or pass a collate_fn. A transform must return one shape."
        )

    def show(column: tuple[Any, ...] | None) -> str:
        if column is None:
            return "missing"
        dtype, torch_dtype, shape = column
        return f"{torch_dtype or np.dtype(dtype)} of shape {shape}" if dtype else "not an array"

    return UsageError(
        f"Cannot stack {'/'.join(map(str, path))!r} into one batch: it is {show(one.get(path))} in "
        f"{sample}, but {show(other.get(path))} in {other_sample}. {remedy}"
    )
