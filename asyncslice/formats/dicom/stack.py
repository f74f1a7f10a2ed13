"""Stacking the frames of a series into a volume, by their positions alone."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from asyncslice.errors import ConversionError
from asyncslice.formats.dicom.decoding import read_frames
from asyncslice.formats.dicom.instance import Frame, Instance
from asyncslice.formats.grids import TOLERANCE, describe_sizes
from asyncslice.formats.scan import LPS_TO_RAS, Scan, invalid_header, make_affine
from asyncslice.grid import Array

_SAME_PLACE = 0.01  # Millimetres. Positions are written with two decimals at the least.
_SPLIT = "Move the odd slices out of the source, or split the series with dcm2niix."


@dataclass(frozen=True, kw_only=True, eq=False)
class SeriesScan(Scan):
    """A series of images.

    Attributes:
        places: The z of each frame of each instance, in their order.
        is_rescaled: Whether slices differ in their scaling, so that `read` has to apply it.
    """

    instances: tuple[Instance, ...]
    places: Array
    is_rescaled: bool

    @property
    def files(self) -> list[Path]:
        return [instance.path for instance in self.instances]

    @property
    def uids(self) -> set[str]:
        """By which a segmentation may refer to it."""
        return {uid for one in self.instances for uid in (one.series, one.uid)} - {""}

    def read(self) -> Array:
        voxels = np.empty((self.channels, *self.shape[::-1]), self.dtype)
        frames = (frame for instance in self.instances for frame in instance.frames)
        for pixels, frame, z in zip(read_frames(self.instances), frames, self.places, strict=True):
            values = pixels * frame.slope + frame.intercept if self.is_rescaled else pixels
            voxels[:, z] = np.moveaxis(values, -1, 0) if values.ndim == 3 else values
        return voxels


def stack_series(path: Path, name: str, instances: Sequence[Instance]) -> SeriesScan:
    """One regular volume, or a refusal that begins with `name`."""
    frames = [frame for instance in instances for frame in instance.frames]
    owners = [instance for instance in instances for _ in instance.frames]
    layouts = {one.pixels.layout for one in instances if one.pixels}
    if len(layouts) > 1:
        sizes = " and ".join(describe_sizes(layout[:2]) for layout in sorted(layouts)[:3])
        raise ConversionError(f"{name} mixes slices of {sizes} pixels. {_SPLIT}")
    columns, rows, samples = layouts.pop()
    check_planes(name, frames, owners, (columns, rows))
    positions = np.array([frame.position for frame in frames])
    order = np.argsort(positions @ frames[0].normal, kind="stable")
    step = _step(name, frames[0], positions[order], [owners[index] for index in order])
    scalings = {(frame.slope, frame.intercept) for frame in frames}
    dtype = np.result_type(*{one.pixels.dtype for one in instances if one.pixels})
    is_rescaled = len(scalings) > 1
    slope, intercept = (1.0, 0.0) if is_rescaled else scalings.pop()
    return SeriesScan(
        path=path,
        instances=tuple(instances),
        places=np.argsort(order),
        is_rescaled=is_rescaled,
        shape=(columns, rows, len(frames)),
        channels=samples,
        dtype=np.result_type(dtype, np.float32) if is_rescaled else dtype,
        slope=slope,
        intercept=intercept,
        affine=LPS_TO_RAS @ make_affine(np.vstack([frames[0].steps, step]), positions[order[0]]),
        space=instances[0].space,
    )


def check_planes(
    name: str, frames: Sequence[Frame], owners: Sequence[Instance], size: tuple[int, int]
) -> None:
    """Refuse frames that differ in their directions or their pixel size, or have none."""
    kinds = {(frame.orientation, frame.spacing): index for index, frame in enumerate(frames)}
    for frame, owner in zip(frames, owners, strict=True):
        if not all(map(math.isfinite, (*frame.position, frame.slope, frame.intercept))):
            raise invalid_header(owner.path, "a position or a scaling is not finite")
    first = frames[0]
    for index in kinds.values():
        frame = frames[index]
        with np.errstate(all="ignore"):
            is_sound = np.isfinite([first.normal, frame.normal]).all() and min(frame.spacing) > 0
        if not is_sound:
            cause = f"the orientation {frame.orientation} and the spacing {frame.spacing}"
            raise invalid_header(owners[index].path, cause)
        drift = np.linalg.norm(frame.steps - first.steps, axis=1) * size
        if (drift <= TOLERANCE * np.array(first.spacing[::-1])).all():
            continue
        files = f"{owners[0].path.name} and {owners[index].path.name}"
        cosines = (frame.steps * first.steps).sum(axis=1) / np.multiply(
            frame.spacing, first.spacing
        )[::-1]
        if np.allclose(frame.spacing, first.spacing, rtol=TOLERANCE / max(size), atol=0):
            angle = np.degrees(np.arccos(cosines.clip(-1, 1))).max()
            raise ConversionError(
                f"{name} mixes orientations: {files} are turned by {angle:.3g} degrees against "
                f"each other. {_SPLIT}"
            )
        raise ConversionError(
            f"{name} mixes pixel sizes: {files} have {describe_sizes(first.spacing)} and "
            f"{describe_sizes(frame.spacing)} mm. {_SPLIT}"
        )


def _step(name: str, first: Frame, positions: Array, owners: list[Instance]) -> Array:
    """From one slice to the next. Under a gantry's tilt, that is not along their normal."""
    if len(positions) == 1:
        return first.normal * next((abs(depth) for depth in first.depths if depth), 1.0)
    heights = positions @ first.normal
    gaps = np.diff(heights)
    if gaps.min() < _SAME_PLACE:
        raise _repeated(name, heights, owners)
    step = (positions[-1] - positions[0]) / len(gaps)
    expected = positions[0] + np.outer(range(len(positions)), step)
    errors = np.abs(np.linalg.solve(np.vstack([first.steps, step]).T, (positions - expected).T))
    if errors[2].max() > TOLERANCE:
        raise _uneven(name, heights, owners)
    if errors[:2].max() > 2.5 * TOLERANCE:
        worst = owners[int(errors[:2].max(axis=0).argmax())]
        raise ConversionError(
            f"{name} has slices that are shifted sideways, {worst.path.name} by "
            f"{errors[:2].max():.3g} pixels. {_SPLIT}"
        )
    return np.asarray(step)


def _repeated(name: str, heights: Array, owners: list[Instance]) -> ConversionError:
    is_new = np.diff(heights, prepend=-np.inf) >= _SAME_PLACE
    counts = np.bincount(np.cumsum(is_new))[1:]
    index = int(np.argmin(is_new))
    one, other = owners[index - 1], owners[index]
    is_copy = one is not other and one.uid == other.uid != ""
    if counts.min() > 1 and not is_copy:
        return ConversionError(
            f"{name} holds several volumes, such as phases, echoes or b-values: {len(heights)} "
            f"slices at {len(counts)} positions. Convert it to NIfTI with dcm2niix, or move all "
            "but one volume out of the source."
        )
    return ConversionError(
        f"{name} has repeated slices: {len(heights)} lie at {len(counts)} positions, as "
        f"{one.path} and {other.path} do at {heights[index]:.6g} mm. Remove the copies."
    )


def _uneven(name: str, heights: Array, owners: list[Instance]) -> ConversionError:
    gaps = np.diff(heights)
    usual = float(np.quantile(gaps, 0.5, method="lower"))
    multiples = np.rint(gaps / usual)
    index = int(np.abs(gaps - usual).argmax())
    where = (
        f"{gaps[index]:.4g} mm between {owners[index].path.name} and {owners[index + 1].path.name}"
    )
    is_whole = multiples.min() == 1 and np.abs(gaps / usual - multiples).max() <= TOLERANCE
    # Gaps in a row are a change of spacing, as in a head CT with thin slices at the skull's base.
    is_scattered = not (np.convolve(multiples > 1, np.ones(3)) == 3).any()
    if is_whole and is_scattered and multiples.max() > 1:
        missing = int(multiples.sum()) - len(gaps)
        return ConversionError(
            f"{name} is missing {missing} of {len(heights) + missing} slices: they are "
            f"{usual:.4g} mm apart, but there are {where}. Export or copy the whole series."
        )
    return ConversionError(
        f"{name} has unevenly spaced slices: the steps run from {gaps.min():.4g} to "
        f"{gaps.max():.4g} mm, with {where}. Resample it to even steps, as dcm2niix does in its "
        "_Eq_1 file."
    )
