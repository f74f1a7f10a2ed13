"""Stacking the frames of a series into volumes, by their positions."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np

from asyncslice.errors import ConversionError
from asyncslice.formats.dicom.decoding import read_frames
from asyncslice.formats.dicom.frames import Frame
from asyncslice.formats.dicom.instance import Instance, read_header
from asyncslice.formats.dicom.spacing import SPLIT, find_spacing
from asyncslice.formats.dicom.suv import suv_factors
from asyncslice.formats.dicom.values import SUV, Scaling
from asyncslice.formats.dicom.volumes import VolumeOrder, sort_frames
from asyncslice.formats.grids import (
    LPS_TO_RAS,
    MAX_MILLIMETRES,
    TOLERANCE,
    count_channels,
    describe_sizes,
    make_affine,
)
from asyncslice.formats.refusals import invalid_header
from asyncslice.formats.scan import Padding, Scan
from asyncslice.grid import Array
from asyncslice.statistics import within


@dataclass(frozen=True, kw_only=True, eq=False)
class SeriesScan(Scan):
    """A series of images. Its volumes, or its colours, are the channels.

    Attributes:
        heights: The z index of each slice as its file states it, which may be rounded or uneven.
        scalings: For each frame of each instance.
        is_rescaled: Whether the frames differ in their scaling, so that `read` has to apply it.
        inverts: Whether MONOCHROME1 frames without a unit are turned round.
        merges_padding: Whether the frames differ in their padding, so that `read` gives it one
            value.
    """

    instances: tuple[Instance, ...]
    order: VolumeOrder
    heights: Array
    scalings: tuple[Scaling, ...] = ()
    is_rescaled: bool = False
    inverts: bool = False
    merges_padding: bool = False

    @property
    def uids(self) -> set[str]:
        """The UIDs by which a segmentation may refer to the series."""
        return {uid for file in self.instances for uid in (file.series, file.uid)} - {""}

    @property
    def seeks_frames(self) -> bool:
        is_classic = len(self.instances) == self.order.frames.size
        return is_classic and len(self.order.frames) > 1 and not self.order.may_be_copies

    def read_frame(self, frame: int) -> Array:
        if not self.seeks_frames:
            return super().read_frame(frame)
        indices = self.order.frames[frame].tolist()
        return replace(
            self,
            channels=1,
            instances=tuple(self.instances[index] for index in indices),
            scalings=tuple(self.scalings[index] for index in indices),
            order=VolumeOrder(np.arange(len(indices))[None]),
        ).read()

    def read(self) -> Array:
        voxels = np.empty((self.channels, *self.shape[::-1]), self.dtype)
        volumes, slices = np.divmod(np.argsort(self.order.frames, axis=None), self.shape[2])
        for values, volume, z in zip(self._frame_values(), volumes, slices, strict=True):
            if values.ndim == 3:
                voxels[:, z] = np.moveaxis(values, -1, 0)
            else:
                voxels[volume, z] = values
        if self.order.may_be_copies:
            digests = [hashlib.sha256(volume).digest() for volume in voxels if np.ptp(volume)]
            if len(set(digests)) < len(digests):
                raise ConversionError(
                    f"{self.path} has repeated slices: some of its {len(voxels)} volumes are "
                    "copies of one another. Remove the copies."
                )
        return voxels

    def as_label_map(self) -> Self:
        rescales = [frame.rescale for file in self.instances for frame in file.frames]
        return self.with_values(rescales, inverts=False)

    def in_suv(self) -> Self:
        if self.instances[0].modality != "PT" or self.unit == SUV:
            return self
        factors = suv_factors(str(self.path), self.unit, list(map(read_header, self.files)))
        by_frame = np.repeat(factors, [len(file.frames) for file in self.instances]).tolist()
        scalings = [
            scaling._replace(
                slope=scaling.slope * factor,
                intercept=scaling.intercept * factor,
                table=(np.frombuffer(scaling.table) * factor).tobytes(),
                unit=SUV,
            )
            for scaling, factor in zip(self.scalings, by_frame, strict=True)
        ]
        return self.with_values(scalings, inverts=False)

    def with_values(self, scalings: Sequence[Scaling], inverts: bool) -> Self:
        """The scan with these scalings, and with the type, unit and padding that follow."""
        first, units = scalings[0], {scaling.unit for scaling in scalings}
        stored = np.result_type(*{file.pixels.dtype for file in self.instances if file.pixels})
        is_rescaled = bool(first.table) or len({(s.slope, s.intercept) for s in scalings}) > 1
        scan = replace(
            self,
            scalings=tuple(scalings),
            is_rescaled=is_rescaled,
            inverts=inverts,
            dtype=np.result_type(stored, np.float32) if is_rescaled else stored,
            slope=1.0 if is_rescaled else first.slope,
            intercept=0.0 if is_rescaled else first.intercept,
            unit=first.unit if len(units) == 1 else None,
        )
        paddings = scan._paddings()
        if len(paddings) <= 1:
            return replace(scan, padding=next(iter(paddings), None), merges_padding=False)
        farthest = max((end for padding in paddings for end in padding), key=abs)
        return replace(scan, padding=(farthest, farthest), merges_padding=True)

    def _frames(self) -> Iterator[tuple[Instance, Scaling]]:
        owners = (instance for instance in self.instances for _ in instance.frames)
        return zip(owners, self.scalings, strict=True)

    def _frame_values(self) -> Iterator[Array]:
        frames = zip(read_frames(self.instances), self._frames(), strict=True)
        for stored, (instance, scaling) in frames:
            values = self._convert(stored, instance, scaling)
            if self.merges_padding and self.padding and instance.padding:
                values = np.where(within(stored, instance.padding), self.padding[0], values)
            yield values

    def _convert(self, stored: Array, instance: Instance, scaling: Scaling) -> Array:
        assert instance.pixels is not None
        if self.inverts and instance.pixels.is_negative and not (scaling.unit or scaling.table):
            stored = instance.pixels.invert(stored)
        return scaling.apply(stored) if self.is_rescaled else stored

    def _paddings(self) -> set[Padding]:
        """What each frame's padding becomes in the voxels."""
        kinds = {
            (instance.padding, instance.pixels.is_negative, scaling): instance
            for instance, scaling in self._frames()
            if instance.padding and instance.pixels
        }
        ends = (
            np.sort(self._convert(np.array(padding), instance, scaling).astype(self.dtype))
            for (padding, _, scaling), instance in kinds.items()
        )
        return {(float(low), float(high)) for low, high in ends if np.isfinite([low, high]).all()}


def stack_series(path: Path, name: str, instances: Sequence[Instance]) -> SeriesScan:
    """The volumes of a series, or a refusal that begins with `name`."""
    frames = [frame for instance in instances for frame in instance.frames]
    encodings = [instance.pixels for instance in instances if instance.pixels]
    layouts = {pixels.layout for pixels in encodings}
    if len(layouts) > 1:
        sizes = " and ".join(describe_sizes(layout[:2]) for layout in sorted(layouts)[:3])
        raise ConversionError(f"{name} mixes slices of {sizes} pixels. {SPLIT}")
    columns, rows, samples = layouts.pop()
    check_planes(name, frames, (columns, rows))
    positions = np.array([frame.position for frame in frames])
    order = sort_frames(name, instances, positions @ frames[0].normal)
    first = order.frames[0]
    _check_volumes_coincide(name, positions[order.frames], min(frames[0].spacing))
    spacing = find_spacing(name, [frames[index] for index in first], frames[0])
    mappings = [frame.mapping for frame in frames if frame.mapping]
    is_mapped = len(mappings) == len(frames)
    scalings = mappings if is_mapped else [frame.rescale for frame in frames]
    _check_units(name, scalings, order)
    scan = SeriesScan(
        path=path,
        parts=[instance.path for instance in instances],
        instances=tuple(instances),
        order=order,
        heights=spacing.heights,
        uneven=spacing.uneven,
        shape=(columns, rows, len(first)),
        channels=count_channels(path, [len(order.frames), samples]),
        dtype=encodings[0].dtype,
        affine=LPS_TO_RAS
        @ make_affine(np.vstack([frames[0].steps, spacing.step]), positions[first[0]]),
        instance_numbers=_instance_numbers(instances, order),
        person=instances[0].person,
        space=instances[0].space,
    ).with_values(scalings, inverts=True)
    is_inverted = not scan.unit and any(pixels.is_negative for pixels in encodings)
    return replace(scan, is_corrected=is_inverted or scan.padding is not None or is_mapped)


def _instance_numbers(
    instances: Sequence[Instance], order: VolumeOrder
) -> tuple[tuple[int | None, ...], ...]:
    """The InstanceNumbers by volume and slice. Frames of one file share theirs, so have none."""
    if any(len(instance.frames) > 1 for instance in instances):
        return ()
    return tuple(tuple(instances[i].instance_number for i in volume) for volume in order.frames)


def _check_volumes_coincide(name: str, positions: Array, pixel_size: float) -> None:
    shift = np.linalg.norm(positions - positions[0], axis=-1).max() / pixel_size
    if shift > 2.5 * TOLERANCE:
        raise ConversionError(
            f"{name} holds several volumes that are shifted sideways by {shift:.3g} pixels. {SPLIT}"
        )


def _check_units(name: str, scalings: Sequence[Scaling], order: VolumeOrder) -> None:
    for volume in order.frames:
        if len(units := {scalings[index].unit or "" for index in volume} - {""}) > 1:
            raise ConversionError(f"{name} mixes the units {' and '.join(sorted(units))}. {SPLIT}")


def check_planes(name: str, frames: Sequence[Frame], size: tuple[int, int]) -> None:
    """Refuse frames that differ in their directions or their pixel size, or have none."""
    for frame in frames:
        scaling = frame.mapping or frame.rescale
        is_placed = all(abs(length) < MAX_MILLIMETRES for length in frame.position + frame.spacing)
        if not (is_placed and math.isfinite(scaling.slope) and math.isfinite(scaling.intercept)):
            raise invalid_header(frame.path, "a position, a spacing or a scaling is out of range")
    first = frames[0]
    for frame in {(frame.orientation, frame.spacing): frame for frame in frames}.values():
        with np.errstate(all="ignore"):
            is_sound = np.isfinite([first.normal, frame.normal]).all() and min(frame.spacing) > 0
        if not is_sound:
            cause = f"the orientation {frame.orientation} and the spacing {frame.spacing}"
            raise invalid_header(frame.path, cause)
        drift = np.linalg.norm(frame.steps - first.steps, axis=1) * size
        if (drift <= TOLERANCE * np.array(first.spacing[::-1])).all():
            continue
        files = f"{first.path.name} and {frame.path.name}"
        if np.allclose(frame.spacing, first.spacing, rtol=TOLERANCE / max(size), atol=0):
            lengths = np.multiply(frame.spacing, first.spacing)[::-1]
            cosines = (frame.steps * first.steps).sum(axis=1) / lengths
            angle = np.degrees(np.arccos(cosines.clip(-1, 1))).max()
            raise ConversionError(
                f"{name} mixes orientations: {files} are turned by {angle:.3g} degrees against "
                f"each other. {SPLIT}"
            )
        raise ConversionError(
            f"{name} mixes pixel sizes: {files} have {describe_sizes(first.spacing)} and "
            f"{describe_sizes(frame.spacing)} mm. {SPLIT}"
        )
