"""One stored slice to one delivered slice: scale, cast, normalise, crop and pad.

All of it happens right after decoding, while the slice is still in the processor's cache.
"""

import math
import threading
from typing import Any

import numpy as np

from asyncslice.dataset.normalizing import Normalizer, WholeWindow, per_channel
from asyncslice.dataset.recipe import Normalization, Recipe
from asyncslice.errors import UsageError
from asyncslice.grid import Array
from asyncslice.sources.base import Stack
from asyncslice.statistics import smallest_label_dtype

_FLOAT32_EXACT = 2**23


def centre(stored: int, wanted: int) -> tuple[slice, slice]:
    """The part of a stored axis that is kept, and where in the delivered axis it lies."""
    kept = min(stored, wanted)
    source, target = (stored - kept) // 2, (wanted - kept) // 2
    return slice(source, source + kept), slice(target, target + kept)


class FieldReader:
    """Delivers one field of one patient. Any number of threads may share it.

    Attributes:
        slice_shape: The (C, H, W) of one delivered slice.
        shape: That of a sample, whose channels hold the neighbouring slices too.
    """

    def __init__(
        self, stack: Stack, recipe: Recipe, field: str, is_label: bool, patient: str
    ) -> None:
        self.stack = stack
        self._what = f"field {field!r} of patient {patient!r}"
        channels, self.depth, *stored_size = stack.shape
        size = recipe.size or tuple(stored_size)
        self.context = 0 if is_label else recipe.context
        self.slice_shape = (channels, *size)
        self.shape = (channels * (2 * self.context + 1), *size)
        self.dtype = recipe.dtypes[field] if field in recipe.dtypes else _default(stack, is_label)

        self._stored_shape = (channels, *stored_size)
        self._scaled = (stack.slope, stack.intercept) != (1, 0)
        self._shifts_exactly = (
            stack.slope == 1
            and stack.dtype.kind in "iu"
            and stack.dtype.itemsize <= 2
            and float(stack.intercept).is_integer()
            and abs(stack.intercept) < _FLOAT32_EXACT
        )
        method = recipe.normalize.get(field, is_label)
        self._check_cast(method)
        self._normalizer = Normalizer(method, stack, self.dtype) if method else None
        fits = self._shifts_exactly and self.dtype == np.float32
        self._whole_window = WholeWindow.of(method, stack) if fits else None

        kept, placed = zip(*map(centre, stored_size, size), strict=True)
        self._kept, self._placed = (..., *kept), (..., *placed)
        self._margins = _margins(placed, size)
        if self._margins:
            self._padding = self._pad_value(recipe.pad.get(field, is_label), is_label)
        self._direct = (
            not (self._scaled or method)
            and self.dtype == stack.dtype
            and self.slice_shape == self._stored_shape
        )

    def position(self, index: int) -> int:
        """Where in the stack the source file's slice `index` lies."""
        if index >= self.depth:
            raise UsageError(
                f"Slice {index} was asked of {self._what}, which has slices 0 to {self.depth - 1}. "
                "Correct the dataset's slices."
            )
        return self.depth - 1 - index if self.stack.flipped else index

    def positions(self, index: int) -> list[int]:
        """Those of a sample's channels: with its neighbours, repeating the edge."""
        middle = self.position(index)
        around = range(middle - self.context, middle + self.context + 1)
        return [min(max(position, 0), self.depth - 1) for position in around]

    def fill(self, position: int, out: Array) -> int:
        """Write one slice into the C-contiguous `out`; count the bytes fetched."""
        if self._direct:
            return self.stack.read(position, out)
        stored = _scratch.array("stored", self._stored_shape, self.stack.dtype)
        fetched = self.stack.read(position, stored)
        stored, target = stored[self._kept], out[self._placed]
        if self._normalizer is None:
            self._scale(stored, target)
        elif self._whole_window:
            self._whole_window.apply(stored, target)
        elif self._normalizer.dtype == self.dtype:
            self._normalizer.apply(self._scale(stored, target))
        else:
            values = _scratch.array("normalised", stored.shape, self._normalizer.dtype)
            target[...] = self._normalizer.apply(self._scale(stored, values))
        for margin in self._margins:
            out[margin] = self._padding
        return fetched

    def _scale(self, stored: Array, out: Array) -> Array:
        """Give what nibabel's float64 values would, cast to the type of `out`."""
        if not self._scaled:
            out[...] = stored
        elif self._shifts_exactly and out.dtype == np.float32:
            out[...] = stored
            out += self.stack.intercept
        else:
            values = _scratch.array("scaled", stored.shape, np.dtype(np.float64))
            values[...] = stored
            values *= self.stack.slope
            values += self.stack.intercept
            out[...] = values
        return out

    def _check_cast(self, method: Normalization | None) -> None:
        if self.dtype.kind == "f":
            return
        if method:
            raise UsageError(
                f"Normalised values do not fit {self.dtype}. Give {self._what} a floating type in "
                "dtypes, or leave it out of normalize."
            )
        if not self._scaled and np.can_cast(self.stack.dtype, self.dtype):
            return
        limits = np.iinfo(self.dtype)
        for channel in self.stack.statistics:
            if not channel.integral or channel.min < limits.min or channel.max > limits.max:
                problem = "" if channel.integral else ", not all of them whole numbers"
                raise UsageError(
                    f"Casting {self._what} to {self.dtype} would change it: its values run from "
                    f"{channel.min:g} to {channel.max:g}{problem}. Choose a wider or a floating "
                    "type in dtypes."
                )

    def _pad_value(self, given: float | None, is_label: bool) -> Array:
        if given is not None or is_label:
            value = given or 0.0
            if self.dtype.kind != "f":
                limits = np.iinfo(self.dtype)
                if not (value.is_integer() and limits.min <= value <= limits.max):
                    raise UsageError(
                        f"pad={value:g} does not fit {self._what}, which is {self.dtype}. Choose "
                        "another value, or a wider type in dtypes."
                    )
            return np.array(value).astype(self.dtype)
        least = per_channel([channel.min for channel in self.stack.statistics], np.float64)
        if self._normalizer:
            least = self._normalizer.apply(least.astype(self._normalizer.dtype))
        return least.astype(self.dtype)


class _Scratch(threading.local):
    """Each thread's work arrays. Fresh ones would cost more in page faults than the work."""

    def __init__(self) -> None:
        self._arrays: dict[str, tuple[Array, Array]] = {}

    def array(self, purpose: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        memory, last = self._arrays.get(purpose, (None, None))
        if last is not None and last.shape == shape and last.dtype == dtype:
            return last
        size = math.prod(shape) * dtype.itemsize
        if memory is None or memory.size < size:
            memory = np.empty(size, np.uint8)
        array: Array = np.ndarray(shape, dtype, memory)
        self._arrays[purpose] = memory, array
        return array


_scratch = _Scratch()


def _default(stack: Stack, is_label: bool) -> np.dtype[Any]:
    if not is_label:
        return np.dtype(np.float32)
    # The source cannot tell all its patients' values, so the type follows the one it loaded.
    if stack.dtype.kind == "f":
        return np.dtype(np.int64)
    limits = np.iinfo(stack.dtype)
    return smallest_label_dtype(limits.min, limits.max)


def _margins(placed: tuple[slice, ...], size: tuple[int, ...]) -> list[tuple[Any, ...]]:
    (rows, columns), (height, width) = placed, size
    bands = [
        (slice(0, rows.start), slice(0, width)),
        (slice(rows.stop, height), slice(0, width)),
        (rows, slice(0, columns.start)),
        (rows, slice(columns.stop, width)),
    ]
    return [(..., *band) for band in bands if all(side.start < side.stop for side in band)]
