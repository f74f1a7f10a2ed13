"""Filling the closed contours of one region on one slice.

A pixel belongs to the region if its centre lies within a contour or on a contour's path (DICOM
PS3.3 C.8.8.6.3). Contours are (n, 2) arrays of x and y, in which pixel centres are whole numbers.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from asyncslice.grid import Array

# The work allowed for one region on one slice. A step is one edge against one row or one point.
_STEP_LIMIT = 2**22
_STEPS_PER_PIXEL = 8
# How many pixels, or bounding boxes, take as long as one step.
_PER_STEP = 16
_BATCH = 1 << 16
_ON_PATH = 1e-6  # Pixels.
_SAME_PATH = 0.02  # Pixels. Nested contours may touch, and a repeated one may be rounded anew.
_MOST_PROBES_PER_EDGE = 256


class TooIntricateError(Exception):
    """Filling the contours would pass the limit on steps."""


class _Patch(NamedTuple):
    """One contour's pixels within `window`, its bounding box in the slice."""

    window: tuple[slice, slice]
    pixels: Array


def step_limit(width: int, height: int) -> int:
    """How many steps one region may take on a slice of this size."""
    return _STEP_LIMIT + _STEPS_PER_PIXEL * width * height


def fill_contours(contours: Sequence[Array], width: int, height: int, xor: bool = False) -> Array:
    """The (y, x) mask of a region.

    A contour within another is a hole, one within a hole an island, and so on. Those that repeat
    or overlap each other add up. With `xor`, each contour inverts what it encloses instead.
    """
    return _Filler(contours, width, height).fill(xor)


class _Filler:
    def __init__(self, contours: Sequence[Array], width: int, height: int) -> None:
        self._contours = contours
        self._width, self._height = width, height
        self._steps_left = step_limit(width, height)
        self._lows = np.array([(x.min(), y.min()) for x, y in map(np.transpose, contours)])
        self._highs = np.array([(x.max(), y.max()) for x, y in map(np.transpose, contours)])
        # Paths go straight into the mask, since no hole takes them away.
        self._mask = np.zeros((height, width), bool)

    def fill(self, xor: bool) -> Array:
        inside = np.zeros_like(self._mask)
        if xor:
            for patch in map(self._trace, range(len(self._contours))):
                inside[patch.window] ^= patch.pixels
            return np.asarray(self._mask | inside)
        for index, holes in self._outlines().items():
            patch = self._trace(index)
            inside[patch.window] = patch.pixels
            for hole in map(self._trace, holes):
                inside[hole.window] &= ~hole.pixels
            self._mask[patch.window] |= inside[patch.window]
        return self._mask

    def _outlines(self) -> dict[int, list[int]]:
        """The contours that enclose a part of the region, each with its holes."""
        if len(self._contours) == 1:
            return {0: []}
        # An enclosing contour has the larger box or, where the boxes are the same, the larger area.
        sizes = np.round((self._highs - self._lows).sum(axis=1), 1)
        order = np.lexsort((-np.array(list(map(_area, self._contours))), -sizes))
        depths = np.zeros(len(order), int)
        inner = {}
        for place, index in enumerate(order.tolist()):
            inner[index] = self._enclosed(index, order[place + 1 :])
            depths[inner[index]] = np.maximum(depths[inner[index]], depths[index] + 1)
        return {
            index: found[depths[found] % 2 == 1].tolist()
            for index, found in inner.items()
            if depths[index] % 2 == 0
        }

    def _enclosed(self, outer: int, others: Array) -> Array:
        """Those of `others` that nowhere leave a contour, and do not merely repeat its path."""
        self._spend(len(others) // _PER_STEP)
        margins = np.hstack(
            [self._lows[others] - self._lows[outer], self._highs[outer] - self._highs[others]]
        )
        fits = (margins >= -_SAME_PATH).all(axis=1)
        others, is_smaller = others[fits], (margins[fits] > _SAME_PATH).any(axis=1)
        if not len(others):
            return np.zeros(0, np.intp)
        points, owners = self._probes([self._contours[index] for index in others])
        is_inside, is_on_path = self._locate(points, self._contours[outer])
        leaves = np.bincount(owners[~is_inside & ~is_on_path], minlength=len(others)) > 0
        enters = np.bincount(owners[is_inside & ~is_on_path], minlength=len(others)) > 0
        return np.asarray(others[(enters | is_smaller) & ~leaves])

    def _probes(self, contours: list[Array]) -> tuple[Array, Array]:
        """Points along some contours, about a pixel apart, and the contour of each."""
        self._spend(_PER_STEP * len(contours))
        starts, ends = np.concatenate(contours), np.concatenate(list(map(_ends, contours)))
        lengths = np.hypot(*(ends - starts).T)
        counts = np.ceil(lengths).clip(1, _MOST_PROBES_PER_EDGE).astype(np.intp)
        self._spend(int(counts.sum()))
        edges, steps = _expand(counts)
        points = starts[edges] + (ends - starts)[edges] * (steps / counts[edges])[:, None]
        return points, np.repeat(np.arange(len(contours)), list(map(len, contours)))[edges]

    def _locate(self, points: Array, contour: Array) -> tuple[Array, Array]:
        """Whether each point is inside a contour, and whether it is on its path."""
        order = np.argsort(points[:, 1])
        xs, ys = points[order].T
        (x0, y0), (x1, y1) = contour.T, _ends(contour).T
        self._spend(len(contour))
        first = np.searchsorted(ys, np.minimum(y0, y1) - _SAME_PATH)
        last = np.searchsorted(ys, np.maximum(y0, y1) + _SAME_PATH, "right")
        is_inside, is_on_path = np.zeros((2, len(points)), bool)
        for edge, point in self._pairs(first, last):
            dx, dy = x1[edge] - x0[edge], y1[edge] - y0[edge]
            px, py = xs[point] - x0[edge], ys[point] - y0[edge]
            spans = (y0[edge] <= ys[point]) != (y1[edge] <= ys[point])
            crosses = spans & ((px * dy < py * dx) == (dy > 0))
            np.logical_xor.at(is_inside, order[point[crosses]], True)
            along = ((px * dx + py * dy) / np.maximum(dx * dx + dy * dy, _ON_PATH)).clip(0, 1)
            is_near = np.hypot(px - along * dx, py - along * dy) <= _SAME_PATH
            is_on_path[order[point[is_near]]] = True
        return is_inside, is_on_path

    def _trace(self, index: int) -> _Patch:
        """Mark a contour's path in the mask, and return the pixels that it encloses."""
        contour = self._contours[index]
        lows, highs = self._lows[index].tolist(), self._highs[index].tolist()
        left, right = _centres_between(lows[0], highs[0], self._width)
        top, bottom = _centres_between(lows[1], highs[1], self._height)
        window = slice(top, bottom), slice(left, right)
        width, height = right - left, bottom - top
        self._spend(len(contour) + width * height // _PER_STEP)
        x0, y0 = contour[:, 0] - left, contour[:, 1] - top
        x1, y1 = _ends(x0), _ends(y0)
        # An edge crosses the rows from its lower end up to, but not including, its upper end.
        first, last = _ceil([np.minimum(y0, y1), np.maximum(y0, y1)], height)
        flips = np.zeros((height, width + 1), bool)
        path = self._mask[window]
        slopes = (x1 - x0) / np.where(y0 == y1, 1, y1 - y0)
        for edge, row in self._pairs(first, last):
            x = x0[edge] + (row - y0[edge]) * slopes[edge]
            column = _ceil(x - _ON_PATH, width)
            np.logical_xor.at(flips.reshape(-1), row * (width + 1) + column, True)
            hits = np.abs(x - column) <= _ON_PATH
            if hits.any():
                hits &= column < width
                path[row[hits], column[hits]] = True
        # That leaves out the vertices at upper ends, and the edges that run along a row.
        on_row = np.flatnonzero((y0 == np.rint(y0)) & (y0 >= 0) & (y0 < height))
        if on_row.size:
            start = x0[on_row]
            end = np.where(y1[on_row] == y0[on_row], x1[on_row], start)
            first = _ceil(np.minimum(start, end) - _ON_PATH, width)
            last = _ceil(np.maximum(start, end) + _ON_PATH, width)
            for edge, column in self._pairs(first, last):
                path[y0[on_row[edge]].astype(np.intp), column] = True
        return _Patch(window, _between_flips(flips)[:, :width])

    def _pairs(self, first: Array, last: Array) -> Iterator[tuple[Array, Array]]:
        """Each i with each number in `range(first[i], last[i])`, in batches of bounded size."""
        counts = last - first
        total = int(counts.sum())
        self._spend(total)
        start = 0
        while total:
            end = len(counts)
            if total > _BATCH:
                end = start + 1 + int(counts[start : start + _BATCH].cumsum().searchsorted(_BATCH))
            owners, steps = _expand(counts[start:end])
            owners += start
            yield owners, first[owners] + steps
            start, total = end, total - len(owners)

    def _spend(self, steps: int) -> None:
        self._steps_left -= steps
        if self._steps_left < 0:
            raise TooIntricateError


def _expand(counts: Array) -> tuple[Array, Array]:
    """Each index as often as its count says, and 0, 1, ... within each run."""
    owners = np.arange(len(counts)).repeat(counts)
    return owners, np.arange(len(owners)) - (counts.cumsum() - counts)[owners]


def _ceil(values: ArrayLike, size: int) -> Array:
    """The first pixel at or after each coordinate, from 0 to `size`."""
    return np.asarray(np.minimum(np.maximum(np.ceil(values), 0), size), np.intp)


def _between_flips(flips: Array) -> Array:
    """The pixels from each odd flip to the next. A closed contour has pairs in every row."""
    cuts = np.concatenate([[0], np.flatnonzero(flips), [flips.size]])
    return np.repeat(np.arange(len(cuts) - 1) % 2 == 1, cuts[1:] - cuts[:-1]).reshape(flips.shape)


def _ends(contour: Array) -> Array:
    """The vertex at which each edge ends."""
    return np.concatenate([contour[1:], contour[:1]])


def _area(contour: Array) -> float:
    ends = _ends(contour)
    return abs(float(contour[:, 0] @ ends[:, 1] - contour[:, 1] @ ends[:, 0])) / 2


def _centres_between(low: float, high: float, size: int) -> tuple[int, int]:
    """The half-open range of the pixels, along one axis, whose centres lie from `low` to `high`."""
    start = min(max(math.ceil(low - _ON_PATH), 0), size)
    return start, min(max(math.floor(high + _ON_PATH) + 1, start), size)
