"""The step from slice to slice, which the slices' positions tell."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from asyncslice.errors import ConversionError
from asyncslice.formats.dicom.frames import Frame
from asyncslice.formats.grids import TOLERANCE, rounding_step
from asyncslice.formats.scan import UnevenSlices
from asyncslice.grid import Array

SPLIT = "Move the odd slices out of the source, or split the series with dcm2niix."
_LARGEST_GAP = 3  # In usual steps.
# Rounding makes gaps of 0.2 and 0.3 mm, whereas a missing slice doubles one.
_ROUNDED_GAP_RATIO = 1.75
_NOISE = 1e-6


class Spacing(NamedTuple):
    """How a series' slices follow each other.

    Attributes:
        step: The vector between slices. Under a gantry's tilt, it is not along their normal.
        heights: Each slice's stated distance from the first, in steps.
    """

    step: Array
    heights: Array
    uneven: UnevenSlices | None = None


def find_spacing(name: str, frames: Sequence[Frame], first: Frame) -> Spacing:
    """The spacing of frames in ascending order, whose planes are that of `first`."""
    positions = np.array([frame.position for frame in frames])
    if len(positions) == 1:
        depth = next((abs(depth) for depth in first.depths if depth), 1.0)
        return Spacing(first.normal * depth, np.zeros(1))
    offsets = positions - positions[0]
    distances = offsets @ first.normal
    direction = offsets[-1] / distances[-1]
    rounding = rounding_step(positions)
    indices = np.linalg.solve(np.vstack([first.steps, direction]).T, offsets.T)
    sideways = np.abs(indices[:2]).max(axis=0)
    if sideways.max() > max(2.5 * TOLERANCE, rounding / min(first.spacing) + _NOISE):
        raise ConversionError(
            f"{name} has slices that are shifted sideways, {frames[sideways.argmax()].path.name} "
            f"by {sideways.max():.3g} pixels. {SPLIT}"
        )
    gaps = np.diff(distances)
    if _is_even(distances, rounding * np.abs(first.normal).sum(), first.depths):
        return Spacing(direction * gaps.mean(), distances / gaps.mean())
    median = np.quantile(gaps, 0.5, method="lower")
    noise = min(max(rounding, 0.01), median / 2) + _NOISE
    usual = float(gaps[np.abs(gaps - median) <= noise].mean())
    uneven = _describe_uneven(name, distances, usual, [frame.path for frame in frames])
    return Spacing(direction * usual, uneven.heights, uneven)


def _is_even(distances: Array, rounding: float, stated_steps: Sequence[float]) -> bool:
    gaps, indices = np.diff(distances), np.arange(len(distances))
    error = np.abs(distances - indices * gaps.mean()).max()
    if error <= TOLERANCE * gaps.mean():
        return True
    if gaps.max() > _ROUNDED_GAP_RATIO * gaps.min():
        return False
    # Whole millimetres are as likely to be exact, so the header must confirm the step.
    is_whole = np.abs(distances - np.rint(distances)).max() < _NOISE
    return error <= rounding + _NOISE or (
        is_whole
        and any(
            step % 1 and np.ptp(distances - indices * abs(step)) < 1 + _NOISE
            for step in stated_steps
        )
    )


def _describe_uneven(
    name: str, distances: Array, usual: float, files: Sequence[Path]
) -> UnevenSlices:
    gaps = np.diff(distances)
    multiples = np.rint(gaps / usual)
    index = int(np.abs(gaps - usual).argmax())
    where = f"{gaps[index]:.4g} mm between {files[index].name} and {files[index + 1].name}"
    is_whole = multiples.min() == 1 and np.abs(gaps / usual - multiples).max() <= TOLERANCE
    # Gaps in a row are a change of spacing, as in a head CT with thin slices at the skull's base.
    is_scattered = not (np.convolve(multiples > 1, np.ones(3)) == 3).any()
    if is_whole and is_scattered and multiples.max() > 1:
        missing = int(multiples.sum()) - len(gaps)
        problem = (
            f"{name} is missing {missing} of {len(distances) + missing} slices: they are "
            f"{usual:.4g} mm apart, but there are {where}."
        )
    else:
        problem = (
            f"{name} has unevenly spaced slices: the steps run from {gaps.min():.4g} to "
            f"{gaps.max():.4g} mm, with {where}."
        )
    if gaps.max() > (_LARGEST_GAP + TOLERANCE) * usual:
        raise ConversionError(
            f"{problem} A gap of over {_LARGEST_GAP} steps is too large to interpolate. Export or "
            "copy the whole series."
        )
    return UnevenSlices(distances / usual, problem)
