"""The steps that change a float32 image. Every operation is float32, in the kernel's order."""

from typing import Any, NamedTuple

import numpy as np

from asyncslice.grid import Array
from asyncslice.read.plan import StepKind
from asyncslice.read.reference.values import bounded

_LANES = 8
_TINY = np.float32(1e-7)
_SMALLEST = np.finfo(np.float32).tiny


def apply_step(image: Array, step: Any) -> Array:
    """One step of a plan on a (planes, height, width) image."""
    kind, values = step["kind"], step["values"]
    if kind == StepKind.NOISE:
        image = image + _normal(image.size, step["seed"]).reshape(image.shape) * values[0]
    elif kind in (StepKind.BLUR, StepKind.LOW_RESOLUTION):
        for axis, value in enumerate(values):
            taps = (_blur if kind == StepKind.BLUR else _coarsen)(image.shape[axis], value)
            image = _filter(image, axis, taps)
    elif kind == StepKind.BRIGHTNESS:
        image = image * values[0]
    elif kind == StepKind.CONTRAST:
        mean, _, low, high = _summarise(image)
        image = bounded((image - mean) * values[0] + mean, low, high)
    else:
        mean, deviation, low, high = _summarise(image)
        start, end = (high, low) if values[1] else (low, high)
        image = _bend(image, start, end - start, values[0])
        after = _summarise(image)
        image = (image - after.mean) * (deviation / np.maximum(after.deviation, _TINY)) + mean
    return image


class _Summary(NamedTuple):
    mean: np.float32
    deviation: np.float32
    min: np.float32
    max: np.float32


def _summarise(image: Array) -> _Summary:
    """Of the finite voxels."""
    finite = np.isfinite(image)
    count = int(finite.sum())
    if not count:
        return _Summary(*np.zeros(4, np.float32))
    values = np.where(finite, image, 0).astype(np.float64).reshape(-1)
    total, squares = _sum_in_lanes(values), _sum_in_lanes(values * values)
    mean = total / count
    deviation = np.sqrt(max(squares - total * mean, 0) / max(count - 1, 1))
    figures = [mean, deviation, image[finite].min() + 0.0, image[finite].max() + 0.0]
    return _Summary(*np.array(figures, np.float32))


def _sum_in_lanes(values: Array) -> float:
    lanes = np.pad(values, (_LANES, -len(values) % _LANES)).reshape(-1, _LANES)
    return float(np.cumsum(np.cumsum(lanes, axis=0)[-1])[-1])


def _bend(image: Array, start: np.float32, span: np.float32, gamma: np.float32) -> Array:
    shares = (image - start) / np.copysign(np.maximum(abs(span), _TINY), span)
    powers = _power2(gamma * _logarithm2(np.fmin(np.fmax(shares, _SMALLEST), 1)))
    return np.where(np.isfinite(image), np.where(shares > 0, powers, 0) * span + start, image)


def _series(x: Array, *coefficients: float) -> Array:
    total = np.full_like(x, coefficients[0])
    for coefficient in coefficients[1:]:
        total = total * x + np.float32(coefficient)
    return total


def _logarithm2(x: Array) -> Array:
    bits = x.view(np.int32)
    exponents = (bits - 0x3F3504F3) >> 23
    rest = (bits - (exponents << 23)).view(np.float32)
    ratios = (rest - 1) / (rest + 1)
    sums = _series(ratios * ratios, 0.41219858, 0.57707802, 0.96179669, 2.88539008)
    logarithms: Array = exponents.astype(np.float32) + ratios * sums
    return logarithms


def _power2(x: Array) -> Array:
    x = np.fmax(x, -100)
    whole = (x - np.float32(0.5)).astype(np.int32)
    coefficients = 0.00015403530, 0.0013333558, 0.0096181291, 0.055504109, 0.24022651, 0.69314718, 1
    sums = _series(x - whole.astype(np.float32), *coefficients)
    return sums * ((whole + 127) << 23).view(np.float32)


def _scramble(keys: Array) -> Array:
    keys = (keys ^ keys >> 16) * np.uint32(0x85EBCA6B)
    keys = (keys ^ keys >> 13) * np.uint32(0xC2B2AE35)
    hashes: Array = keys ^ keys >> 16
    return hashes


def _normal(count: int, seed: np.uint32) -> Array:
    """Box and Muller's method, from two hashes of each voxel's number."""
    first = _scramble(_scramble(np.arange(count, dtype=np.uint32)) + seed)
    second = _scramble(first ^ seed).view(np.int32)
    uniform = ((first >> 8) + 1).astype(np.float32) * np.float32(2**-24)
    radii = np.sqrt(_logarithm2(uniform) * np.float32(-1.38629436))
    angles = (second >> 8).astype(np.float32) * np.float32(2**-23 * 1.57079633)
    sums = _series(angles * angles, 2.7557319e-6, -1.9841270e-4, 8.3333333e-3, -0.16666667, 1)
    normal: Array = radii * (sums * angles)
    return normal


# For each tap, every new voxel's old index and its weight.
_Taps = list[tuple[Array, Array]]


def _filter(image: Array, axis: int, taps: _Taps) -> Array:
    shape = [-1 if one == axis else 1 for one in range(3)]
    terms = [weights.reshape(shape) * image.take(sources, axis) for sources, weights in taps]
    return sum(terms[1:], terms[0]) if terms else image


def _blur(size: int, sigma: np.float32) -> _Taps:
    radius = int(3 * float(sigma) + 0.25)
    if not radius:
        return []
    distances = np.arange(-radius, radius + 1, dtype=np.float32) / sigma
    weights = _power2(distances * distances * np.float32(-0.72134752))
    weights /= np.cumsum(weights)[-1]
    sources = np.pad(np.arange(size), radius, mode="reflect")
    return [(sources[tap : tap + size], weights[tap : tap + 1]) for tap in range(len(weights))]


def _coarsen(size: int, scale: np.float32) -> _Taps:
    """Down by nearest neighbour and up again linearly, rounding as torch does."""
    coarse = max(round(float(scale) * size), 1)
    if coarse == size:
        return []
    down, up = np.float32(size) / np.float32(coarse), np.float32(coarse) / np.float32(size)
    places = np.maximum((np.arange(size, dtype=np.float32) + 0.5) * up - 0.5, 0)
    below = np.floor(places)
    kept = np.minimum([below, below + 1], coarse - 1)
    sources = np.minimum(((kept + 0.5) * down).astype(np.int64), size - 1)
    return [(sources[0], 1 - (places - below)), (sources[1], places - below)]
