"""What SEG and RTSTRUCT have in common: they lie on the slices of the series that they refer to."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from asyncslice.formats.dicom.instance import Instance
from asyncslice.formats.dicom.stack import SeriesScan
from asyncslice.formats.scan import Scan, UnevenSlices
from asyncslice.grid import Array

# How far, in slices, a contour or a frame may lie from the middle of one.
OFF_SLICE = 0.25


class SliceMatch(NamedTuple):
    """Which slices of an image some contours or frames lie on.

    Attributes:
        places: The z of each. It may lie outside the image.
        distances: How far each lies from its slice.
        depth: The number of slices, among them any that only the annotation has.
    """

    places: Array
    distances: Array
    depth: int
    uneven: UnevenSlices | None


def match_slices(heights: Array, image: Scan, axis: int = 2) -> SliceMatch:
    """Match indices along an axis to the slices that a series' files state, or to even steps."""
    stated: Array = np.arange(image.shape[axis])
    if isinstance(image, SeriesScan) and axis == 2:
        stated = image.heights
    nearest = np.searchsorted((stated[1:] + stated[:-1]) / 2, heights)
    is_stated = np.abs(heights - stated[nearest]) <= OFF_SLICE
    snapped = np.where(is_stated, stated[nearest], np.rint(heights))
    distances = np.abs(heights - snapped)
    if image.uneven is None:
        distances = np.minimum(distances, np.abs(heights - np.rint(heights)))
        places = np.where(is_stated, nearest, snapped).astype(int)
        return SliceMatch(places, distances, len(stated), None)
    # An annotation may still have the slice that the series has lost.
    is_inside = (snapped >= 0) & (snapped <= stated[-1])
    planes = np.union1d(stated, snapped[is_inside])
    places = np.where(is_inside, np.searchsorted(planes, snapped), -1)
    return SliceMatch(places, distances, len(planes), replace(image.uneven, heights=planes))


@dataclass(frozen=True, kw_only=True, eq=False)
class Annotation(Scan):
    """A DICOM file of segments. Until `is_settled`, its grid is provisional."""

    instance: Instance
    is_segmentation: bool = True
    is_settled: bool = False

    def read(self) -> Array:
        """All segments at once, for a look at the file. Label maps are merged by their sizes."""
        if not self.is_settled:
            return self.drawn_on([]).read()
        voxels = np.zeros((1, *self.shape[::-1]), self.dtype)
        for z, pixels in self.read_segments([segment.value for segment in self.segments]):
            np.maximum(voxels[0, z], pixels, out=voxels[0, z], casting="unsafe")
        return voxels

    def drawn_on(self, images: Sequence[Scan]) -> Self:
        if self.is_settled:
            return self
        series = [image for image in images if isinstance(image, SeriesScan)]
        named = [image for image in series if self.instance.drawn_on & image.uids]
        image = next(iter([*named, *images]), None)
        settled = replace(self._on_slices_of(image), is_settled=True)
        if isinstance(image, SeriesScan) and self.instance.drawn_on and not named:
            warning = (
                f"{self.path} refers to another series than {image.path}, on which it is placed "
                "by position. Check with `asyncslice preview` that they belong together."
            )
            return replace(settled, warnings={**settled.warnings, "other series": warning})
        return settled

    @abstractmethod
    def read_segments(self, values: Sequence[int]) -> Iterator[tuple[int, Array]]: ...

    @abstractmethod
    def _on_slices_of(self, image: Scan | None) -> Self:
        """The annotation with the grid that it has on an image, or on its own."""
