"""DICOM-SEG. It leaves out empty frames, and has the others in any order."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from asyncslice.errors import ConversionError
from asyncslice.formats.dicom.annotation import OFF_SLICE, Annotation, match_slices
from asyncslice.formats.dicom.decoding import read_frames
from asyncslice.formats.dicom.instance import Instance
from asyncslice.formats.dicom.stack import SeriesScan, check_planes
from asyncslice.formats.grids import LPS_TO_RAS, MAX_MILLIMETRES, TOLERANCE, is_regular, make_affine
from asyncslice.formats.refusals import invalid_header
from asyncslice.formats.scan import Scan
from asyncslice.grid import Array


@dataclass(frozen=True, kw_only=True, eq=False)
class SegScan(Annotation):
    """A SEG file, in which `places` has the z of each frame."""

    places: tuple[int, ...] = ()

    def read_segments(self, values: Sequence[int]) -> Iterator[tuple[int, Array]]:
        table = {segment.value: value for segment, value in zip(self.segments, values, strict=True)}
        frames = zip(read_frames([self.instance]), self.instance.frames, self.places, strict=True)
        for pixels, frame, z in frames:
            if not frame.segment:
                # A LABELMAP, in which all that is not a chosen segment is background.
                lookup = np.zeros(max(table) + 2, np.min_scalar_type(max(values)))
                lookup[list(table)] = list(table.values())
                yield z, lookup.take(pixels, mode="clip")
            elif (value := table.get(frame.segment)) and pixels.any():
                full = self.instance.full_value
                if full and (least := pixels[pixels != 0].min()) < full:
                    raise ConversionError(
                        f"{self.path} is a FRACTIONAL segmentation with partial values, such as "
                        f"{least} of {full}. Threshold it, and save it as BINARY or LABELMAP."
                    )
                yield z, (pixels != 0) * np.min_scalar_type(value).type(value)

    def _on_slices_of(self, image: Scan | None) -> Self:
        first = self.instance.frames[0]
        positions = np.array([frame.position for frame in self.instance.frames])
        if isinstance(image, SeriesScan) and (settled := self._on_stated_slices(image, positions)):
            return settled
        for step in self._possible_steps(image, positions):
            affine = make_affine(np.vstack([first.steps, step]), positions[0])
            indices = np.linalg.solve(affine[:3, :3], (positions - positions[0]).T)
            places = np.rint(indices[2]).astype(int)
            indices[2] -= places
            if np.abs(indices).max() <= 2 * TOLERANCE:
                affine[:3, 3] = positions[places.argmin()]
                return replace(
                    self,
                    shape=(*self.shape[:2], int(np.ptp(places)) + 1),
                    affine=LPS_TO_RAS @ affine,
                    places=tuple((places - places.min()).tolist()),
                )
        raise ConversionError(
            f"The frames of {self.path} lie neither on the slices of its image nor on a regular "
            "grid of their own. Pair it with the series that it was drawn on."
        )

    def _on_stated_slices(self, image: SeriesScan, positions: Array) -> Self | None:
        """The SEG on a series whose positions are rounded or uneven, if it copies those."""
        first, affine = self.instance.frames[0], LPS_TO_RAS @ image.affine
        if np.abs(image.heights - np.arange(len(image.heights))).max() <= TOLERANCE / 2:
            return None
        indices = np.linalg.solve(affine[:3, :3], (positions - affine[:3, 3]).T).T
        match, corner = match_slices(indices[:, 2], image), np.rint(indices[0, :2])
        if (
            np.abs(np.linalg.solve(affine[:3, :3], first.steps.T)[2]).max() * max(self.shape)
            > OFF_SLICE
            or match.distances.max() > OFF_SLICE
            or not 0 <= match.places.min() <= match.places.max() < match.depth
            or np.ptp(indices[:, :2], axis=0).max() > 2 * OFF_SLICE
        ):
            return None
        if np.abs(indices[0, :2] - corner).max() > OFF_SLICE:
            corner = indices[0, :2]
        origin = (affine @ [*corner, 0, 1])[:3]
        return replace(
            self,
            shape=(*self.shape[:2], match.depth),
            affine=LPS_TO_RAS @ make_affine(np.vstack([first.steps, affine[:3, 2]]), origin),
            places=tuple(match.places.tolist()),
            uneven=match.uneven,
        )

    def _possible_steps(self, image: Scan | None, positions: Array) -> Iterator[Array]:
        """Steps between slices to try. The image's is first: writers often state the thickness."""
        first = self.instance.frames[0]
        if image is not None and is_regular(image.affine):
            axes = (LPS_TO_RAS @ image.affine)[:3, :3]
            along = np.abs(np.linalg.solve(axes, first.steps.T))
            if np.abs(along - np.eye(3)[:, along.argmax(axis=0)]).max() < 0.01:
                yield axes[:, along.sum(axis=1).argmin()]
        gaps = np.diff(np.unique((positions @ first.normal).round(3)))
        for depth in (*first.depths, gaps.min() if len(gaps) else 1.0):
            if 1 / MAX_MILLIMETRES < abs(depth) < MAX_MILLIMETRES:
                yield first.normal * abs(depth)


def inspect_seg(instance: Instance) -> SegScan:
    """A SEG whose grid is still to be settled."""
    assert instance.pixels is not None
    columns, rows, _ = instance.pixels.layout
    frames = instance.frames
    check_planes(str(instance.path), frames, (columns, rows))
    values = {segment.value for segment in instance.segments}
    if not values or {frame.segment for frame in frames} - values - {0}:
        raise invalid_header(instance.path, "its frames and its segments do not match")
    return SegScan(
        path=instance.path,
        instance=instance,
        shape=(columns, rows, 1),
        dtype=np.min_scalar_type(max(values)),
        affine=LPS_TO_RAS @ make_affine(frames[0].steps, np.array(frames[0].position)),
        segments=instance.segments,
        person=instance.person,
        space=instance.space,
    )
