"""Where the frames of a DICOM file lie in the patient."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from pydicom.dataset import Dataset

from asyncslice.formats.dicom.elements import FrameTags, frame_tags, numbers
from asyncslice.formats.dicom.values import Scaling, read_scalings
from asyncslice.grid import Array


class Frame(NamedTuple):
    """Where a frame lies, in LPS millimetres, and what its pixels mean.

    Attributes:
        orientation: The directions along a row and down a column.
        spacing: Between rows, and between columns.
        depths: The spacing between slices and their thickness, as far as they are stated.
        mapping: Its Real World Value Mapping, if it has one and `rescale` changes nothing.
        segment: In a SEG, the number of the segment that it shows. A LABELMAP has 0.
    """

    path: Path
    position: tuple[float, ...]
    orientation: tuple[float, ...]
    spacing: tuple[float, ...]
    depths: tuple[float, ...]
    rescale: Scaling
    mapping: Scaling | None
    segment: int

    @property
    def steps(self) -> Array:
        """The vectors from one pixel to the next along a row, and down a column."""
        directions = np.reshape(self.orientation, (2, 3))
        lengths = np.linalg.norm(directions, axis=1, keepdims=True)
        return np.asarray(directions / lengths * np.c_[[*self.spacing[::-1]]])

    @property
    def normal(self) -> Array:
        """The unit vector at right angles to the frame."""
        normal = np.cross(*self.steps)
        return np.asarray(normal / np.linalg.norm(normal))


def describe_frames(path: Path, dataset: Dataset, modality: str) -> tuple[Frame, ...] | None:
    """A file's frames, or None if it does not say where they lie."""
    frames = [_frame(path, tags, modality) for tags in frame_tags(dataset)]
    sizes = {(len(frame.position), len(frame.orientation), len(frame.spacing)) for frame in frames}
    if sizes != {(3, 6, 2)}:
        return None
    if offsets := numbers(dataset, "GridFrameOffsetVector"):
        first = frames[0]
        places = first.position + np.outer(np.subtract(offsets, offsets[0]), first.normal)
        frames = [first._replace(position=tuple(place)) for place in places.tolist()]
    return tuple(frames)


def _frame(path: Path, tags: FrameTags, modality: str) -> Frame:
    measures = "PixelMeasuresSequence"
    rescale, mapping = read_scalings(tags, modality)
    segments = tags.macros("SegmentIdentificationSequence")
    return Frame(
        path=path,
        position=tags.numbers("PlanePositionSequence", "ImagePositionPatient"),
        orientation=tags.numbers("PlaneOrientationSequence", "ImageOrientationPatient"),
        spacing=tags.numbers(measures, "PixelSpacing"),
        depths=tags.numbers(measures, "SpacingBetweenSlices")
        + tags.numbers(measures, "SliceThickness"),
        rescale=rescale,
        mapping=mapping,
        segment=int(segments[0].ReferencedSegmentNumber) if segments else 0,
    )
