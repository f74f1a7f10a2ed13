"""The default collation: each sample's arrays become one row of the batch's, in shared memory.

Where an array lies follows from the sample alone. So workers that fill one batch agree without
asking each other, and if they do not agree, the samples could not have been stacked anyway.
"""

import math
import pickle
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from asyncslice.dataset.patient import ArraySpec
from asyncslice.dataset.planner import nested
from asyncslice.engine.pickling import dump_values
from asyncslice.engine.segments import aligned
from asyncslice.engine.tree import Path, map_leaves
from asyncslice.errors import UsageError
from asyncslice.grid import Array
from asyncslice.tensors import from_array, from_arrays, is_tensor, to_array


class Column(NamedTuple):
    """A leaf of a sample. Only an array has a `dtype`; `torch_dtype` is one that NumPy lacks."""

    path: Path
    dtype: str | None = None
    torch_dtype: str | None = None
    shape: tuple[int, ...] = ()

    def __str__(self) -> str:
        kind = self.dtype and (self.torch_dtype or np.dtype(self.dtype))
        return f"{kind} of shape {self.shape}" if self.dtype else "not an array"


Layout = tuple[Column, ...]

_NUMBERS = (int, float, np.number, np.bool)


class Stacked(NamedTuple):
    """A worker's part of a batch.

    Attributes:
        form: The pickled layout and skeleton. They seldom change, so what follows is cached.
        values: By path, the pickled values that are no arrays.
    """

    size: int
    form: bytes
    values: bytes


class Placement(NamedTuple):
    """Where a batch's arrays lie: their path, shape, type and offset, and their total size."""

    arrays: tuple[tuple[Path, tuple[int, ...], np.dtype[Any], int], ...]
    size: int

    def views(self, memory: Array) -> dict[Path, Array]:
        return {
            path: np.ndarray(shape, dtype, memory, offset)
            for path, shape, dtype, offset in self.arrays
        }


def take_apart(sample: Any) -> tuple[Layout, Any, dict[Path, Any]]:
    """Return a sample's layout, its skeleton (all leaves None), and its leaves."""
    columns: list[Column] = []
    leaves: dict[Path, Any] = {}

    def note(path: Path, leaf: Any) -> None:
        torch_dtype = None
        if is_tensor(leaf):
            leaf, torch_dtype = to_array(leaf)
        if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biufc":
            columns.append(Column(path, "=" + leaf.dtype.str[1:], torch_dtype, leaf.shape))
        else:
            columns.append(Column(path))
        leaves[path] = leaf

    skeleton = map_leaves(sample, note, sequence=list)
    return tuple(sorted(columns, key=lambda column: repr(column.path))), skeleton, leaves


@lru_cache(64)
def blank_form(arrays: tuple[ArraySpec, ...], values: tuple[str, ...]) -> tuple[Layout, bytes]:
    """Return the layout and form of a sample with `arrays` and other `values`."""
    sample = nested({a.path: np.broadcast_to(np.zeros((), a.dtype), a.shape) for a in arrays})
    layout, skeleton, _ = take_apart(sample | dict.fromkeys(values))
    return layout, dump_values((layout, skeleton))


@lru_cache(64)
def place(layout: Layout, count: int) -> Placement:
    """Return where the arrays lie in a batch of `count`."""
    arrays, size = [], 0
    for path, dtype, _, shape in layout:
        if dtype:
            arrays.append((path, (count, *shape), np.dtype(dtype), size))
            size = aligned(size + count * math.prod(shape) * np.dtype(dtype).itemsize)
    return Placement(tuple(arrays), size)


@lru_cache(64)
def _read_form(form: bytes, count: int) -> tuple[Layout, Any, Placement, dict[Path, str]]:
    layout, skeleton = pickle.loads(form)
    torch_dtypes = {path: torch_dtype for path, _, torch_dtype, _ in layout if torch_dtype}
    return layout, skeleton, place(layout, count), torch_dtypes


def assemble(
    parts: Sequence[tuple[list[int], Stacked]],
    ends: list[int] | None,
    describe: Callable[[int], str],
    fetch: Callable[[int], Array],
    tensors: bool,
) -> list[Any]:
    """Return the batches that `parts` have filled, each with the rows that it lists.

    Args:
        ends: The row after each batch; None for single samples, with no batch axis.
        describe: Names a row's sample.
        fetch: Gives the buffer's content.
    """
    count = sum(len(rows) for rows, _ in parts)
    (first_rows, first), *others = parts
    layout, skeleton, placement, torch_dtypes = _read_form(first.form, count)
    values = pickle.loads(first.values)
    for rows, part in others:
        if (its_layout := _read_form(part.form, count)[0]) != layout:
            raise mismatch(layout, describe(first_rows[0]), its_layout, describe(rows[0]))
        for path, column in pickle.loads(part.values).items():
            values[path] += column
    if others:
        order = np.argsort([row for rows, _ in parts for row in rows]).tolist()
        values = {path: [column[at] for at in order] for path, column in values.items()}
    if torch_dtypes and not tensors:
        lacking = " or ".join(torch_dtypes.values())
        raise UsageError(f'NumPy has no {lacking}. Use output="torch", or cast it.')
    cuts = list(map(slice, [0, *ends], ends)) if ends else range(count)
    leaves = {path: _cut_values(column, cuts, tensors) for path, column in values.items()}
    for path, array in placement.views(fetch(first.size)).items():
        arrays = [array[rows, ...] for rows in cuts]
        leaves[path] = from_arrays(arrays, torch_dtypes.get(path)) if tensors else arrays
    if type(skeleton) is dict and skeleton and all(leaf is None for leaf in skeleton.values()):
        columns = [leaves[key,] for key in skeleton]  # The usual flat dict needs no walking.
        return [dict(zip(skeleton, row, strict=True)) for row in zip(*columns, strict=True)]
    return [map_leaves(skeleton, partial(_pick, leaves, at)) for at in range(len(cuts))]


def _pick(leaves: dict[Path, list[Any]], at: int, path: Path, _: None) -> Any:
    return leaves[path][at]


def _cut_values(column: list[Any], cuts: Sequence[Any], tensors: bool) -> list[Any]:
    """Return for each batch an array if its values are all numbers, and otherwise the values."""
    if isinstance(cuts, range):  # As in torch, single samples keep Python's numbers.
        convert: Any = from_array if tensors else np.asarray
        numpys = (np.number, np.bool)
        return [convert(np.array(cell)) if isinstance(cell, numpys) else cell for cell in column]
    kinds = set(map(type, column))
    if len(kinds) > 1 and len(cuts) > 1:  # A batch's type must not depend on its neighbours.
        return [_cut_values(column[rows], [slice(None)], tensors)[0] for rows in cuts]
    if not all(issubclass(kind, _NUMBERS) for kind in kinds):
        return [column[rows] for rows in cuts]
    array = np.array(column)
    arrays = [array[rows] for rows in cuts]
    return from_arrays(arrays) if tensors else arrays


def mismatch(layout: Layout, sample: str, other_layout: Layout, other_sample: str) -> UsageError:
    """Say why two samples cannot share a batch."""
    own, other = ({column.path: column for column in each} for each in (layout, other_layout))
    path = next(path for path in (*own, *other) if own.get(path) != other.get(path))
    remedy = "Make the transform return the same keys, types and shapes, or pass a collate_fn."
    if path in own and path in other and own[path].shape[-2:] != other[path].shape[-2:]:
        remedy = (
            'Give the dataset size=(height, width) or size="max", batch equal shapes with '
            "ShapeBatchSampler, or pass a collate_fn. A transform must return one shape."
        )
    return UsageError(
        f"Cannot stack {'/'.join(map(str, path))!r} into one batch: it is "
        f"{own.get(path, 'missing')} in {sample}, but {other.get(path, 'missing')} in "
        f"{other_sample}. {remedy}"
    )
