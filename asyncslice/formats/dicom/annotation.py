"""What SEG and RTSTRUCT have in common: they lie on the slices of the series that they refer to."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from asyncslice.formats.dicom.instance import Instance
from asyncslice.formats.dicom.stack import SeriesScan
from asyncslice.formats.scan import Scan
from asyncslice.grid import Array


@dataclass(frozen=True, kw_only=True, eq=False)
class Annotation(Scan):
    """A DICOM file of segments. Until `is_settled`, its grid is provisional."""

    instance: Instance
    is_segmentation: bool = True
    is_settled: bool = False

    def read(self) -> Array:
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
            doubt = (
                f"{self.path} refers to another series than {image.path}, on which it is placed "
                "by position. Check with `asyncslice preview` that they belong together."
            )
            return replace(settled, warnings={**settled.warnings, "other series": doubt})
        return settled

    @abstractmethod
    def read_segments(self, values: Sequence[int]) -> Iterator[tuple[int, Array]]: ...

    @abstractmethod
    def _on_slices_of(self, image: Scan | None) -> Self:
        """The annotation with its grid."""
