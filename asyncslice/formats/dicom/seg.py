"""DICOM-SEG. It leaves out empty frames, and has the others in any order."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from asyncslice.errors import ConversionError
from asyncslice.formats.dicom.annotation import Annotation
from asyncslice.formats.dicom.decoding import read_frames
from asyncslice.formats.dicom.instance import Instance
from asyncslice.formats.dicom.stack import check_planes
from asyncslice.formats.grids import TOLERANCE, is_regular
from asyncslice.formats.scan import LPS_TO_RAS, Scan, invalid_header, make_affine
from asyncslice.grid import Array


@dataclass(frozen=True, kw_only=True, eq=False)
class SegScan(Annotation):
    """`places` has the z of each frame."""

    places: tuple[int, ...] = ()

    def read_segments(self, values: Sequence[int]) -> Iterator[tuple[int, Array]]:
        table = {one.value: value for one, value in zip(self.segments, values, strict=True)}
        frames = zip(read_frames([self.instance]), self.instance.frames, self.places, strict=True)
        for pixels, frame, z in frames:
            if not frame.segment:
                # A LABELMAP, in which all that is not a chosen segment is background.
                lookup = np.zeros(
                    max(int(pixels.max()), *table) + 1, np.min_scalar_type(max(values))
                )
                lookup[list(table)] = list(table.values())
                yield z, lookup[pixels]
            elif (value := table.get(frame.segment)) and pixels.any():
                if pixels[pixels != 0].min() != pixels.max():
                    raise ConversionError(
                        f"{self.path} is a FRACTIONAL segmentation with partial values. Threshold "
                        "it, and save it as BINARY or LABELMAP."
                    )
                yield z, (pixels != 0) * np.min_scalar_type(value).type(value)

    def _on_slices_of(self, image: Scan | None) -> Self:
        first = self.instance.frames[0]
        positions = np.array([frame.position for frame in self.instance.frames])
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

    def _possible_steps(self, image: Scan | None, positions: Array) -> Iterator[Array]:
        """That of the image comes first, since writers often state the thickness as the spacing."""
        first = self.instance.frames[0]
        if image is not None and is_regular(image.affine):
            axes = (LPS_TO_RAS @ image.affine)[:3, :3]
            along = np.abs(np.linalg.solve(axes, first.steps.T))
            if np.abs(along - np.eye(3)[:, along.argmax(axis=0)]).max() < 0.01:
                yield axes[:, along.sum(axis=1).argmin()]
        gaps = np.diff(np.unique((positions @ first.normal).round(3)))
        for depth in (*first.depths, gaps.min() if len(gaps) else 1.0):
            if 0 < abs(depth) < np.inf:
                yield first.normal * abs(depth)


def inspect_seg(instance: Instance) -> SegScan:
    """A SEG whose grid is still to be settled."""
    assert instance.pixels is not None
    columns, rows, _ = instance.pixels.layout
    frames = instance.frames
    check_planes(str(instance.path), frames, [instance] * len(frames), (columns, rows))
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
        space=instance.space,
    )
