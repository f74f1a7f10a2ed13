"""Normalising one slice by its volume's statistics or by a window."""

from typing import Any, Self

import numpy as np

from asyncslice.dataset.recipe import Normalization
from asyncslice.grid import Array
from asyncslice.sources.base import Stack


class Normalizer:
    """`(value - offset) / range` per channel, clipped to 0..1 where values can lie outside."""

    def __init__(self, method: Normalization, stack: Stack, delivered: np.dtype[Any]) -> None:
        self.dtype = np.promote_types(delivered, np.float32)
        if not isinstance(method, str):
            ends = [method]
        elif method == "zscore":
            ends = [(one.mean, one.mean + one.std) for one in stack.statistics]
        elif method == "minmax":
            ends = [(one.min, one.max) for one in stack.statistics]
        else:
            ends = [(one.low, one.high) for one in stack.statistics]
        self._offset = per_channel([low for low, _ in ends], self.dtype)
        self._range = per_channel([high - low for low, high in ends], self.dtype)
        self._range[self._range == 0] = 1  # A constant volume becomes 0, not NaN.
        self._clips = method != "zscore"

    def apply(self, values: Array) -> Array:
        values -= self._offset
        values /= self._range
        return values.clip(0, 1, out=values) if self._clips else values


class WholeWindow:
    """A window whose ends are stored integers, as CT's are.

    It gives `Normalizer`'s very values, but clips and shifts before they are widened to float32,
    which takes a third less time.
    """

    def __init__(self, low: int, high: int, stored: np.dtype[Any]) -> None:
        self._low, self._high = stored.type(low), stored.type(high)
        self._range = np.float32(high - low)
        self._unsigned = np.dtype(f"u{stored.itemsize}")

    @classmethod
    def of(cls, method: Normalization | None, stack: Stack) -> Self | None:
        """One for `method`, if it is such a window. The stack holds short integers, of slope 1."""
        if not isinstance(method, tuple):
            return None
        ends, limits = [end - stack.intercept for end in method], np.iinfo(stack.dtype)
        if not all(end.is_integer() and limits.min <= end <= limits.max for end in ends):
            return None
        return cls(int(ends[0]), int(ends[1]), stack.dtype)

    def apply(self, stored: Array, out: Array) -> None:
        """This overwrites `stored`."""
        stored.clip(self._low, self._high, out=stored)
        stored -= self._low  # It may wrap around, which the unsigned view undoes.
        np.divide(stored.view(self._unsigned), self._range, out=out, dtype=np.float32)


def per_channel(values: list[float], dtype: Any) -> Array:
    """Values that broadcast over a (C, H, W) slice."""
    return np.array(values, dtype).reshape(-1, 1, 1)
