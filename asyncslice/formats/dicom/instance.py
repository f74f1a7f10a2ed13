"""What one DICOM file's header says."""

import os
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any, Literal, NamedTuple

import numpy as np
from pydicom.dataset import Dataset

from asyncslice.errors import ConversionError
from asyncslice.formats.dicom.elements import (
    PixelElement,
    code,
    is_cut_short,
    items,
    numbers,
    read_elements,
    text,
)
from asyncslice.formats.dicom.pixels import Pixels, describe_pixels
from asyncslice.formats.impostors import not_a
from asyncslice.formats.names import is_dicom
from asyncslice.formats.scan import Segment
from asyncslice.formats.stream import cut_in_header, open_file
from asyncslice.grid import Array

Kind = Literal["image", "dose", "SEG", "RTSTRUCT", "scout", "report", "unplaced", "unknown"]
_SCOUT = re.compile(r"(?<![a-z])(locali[sz]er|(aahead_?)?scout|topogram|surview|scanogram)", re.I)
_CLASSES: dict[str, Kind] = {
    "1.2.840.10008.5.1.4.1.1.66.4": "SEG",
    "1.2.840.10008.5.1.4.1.1.66.7": "SEG",
    "1.2.840.10008.5.1.4.1.1.481.2": "dose",
    "1.2.840.10008.5.1.4.1.1.481.3": "RTSTRUCT",
}
_MODALITIES: dict[str, Kind] = {"SEG": "SEG", "RTDOSE": "dose", "RTSTRUCT": "RTSTRUCT"}
_SECONDARY_CAPTURE = "1.2.840.10008.5.1.4.1.1.7"
# CT, MR and PET images, classic, enhanced or converted.
_IMAGE_CLASSES = re.compile(
    r"1\.2\.840\.10008\.5\.1\.4\.1\.1\.(2(\.\d)?|4(\.[134])?|128(\.1)?|130)"
)
_LAST_IDENTIFYING_TAG = 0x00200052


class Frame(NamedTuple):
    """Where a frame lies, in LPS millimetres, and what its pixels mean.

    Attributes:
        orientation: The directions along a row and down a column.
        spacing: Between rows, and between columns.
        depths: The spacing between slices and their thickness, as far as they are stated.
    """

    position: tuple[float, ...]
    orientation: tuple[float, ...]
    spacing: tuple[float, ...]
    depths: tuple[float, ...]
    slope: float
    intercept: float
    segment: int

    @property
    def steps(self) -> Array:
        """From one pixel to the next along a row, and down a column."""
        directions = np.reshape(self.orientation, (2, 3))
        lengths = np.linalg.norm(directions, axis=1, keepdims=True)
        return np.asarray(directions / lengths * np.c_[[*self.spacing[::-1]]])

    @property
    def normal(self) -> Array:
        """Of unit length."""
        normal = np.cross(*self.steps)
        return np.asarray(normal / np.linalg.norm(normal))


@dataclass(frozen=True, slots=True)
class Instance:
    """One file. Its ids only group files, and never enter a store.

    Attributes:
        stamp: The file's size and time of change when this was read.
        space: Its frame of reference.
        drawn_on: For a SEG or RTSTRUCT, the series and the instances that it refers to.
        problem: Why it cannot be read.
    """

    path: Path
    stamp: tuple[int, int] = (0, 0)
    kind: Kind = "unknown"
    uid: str = ""
    patient: str = ""
    study: str = ""
    series: str = ""
    space: str = ""
    modality: str = ""
    number: str = ""
    description: str = ""
    frames: tuple[Frame, ...] = ()
    pixels: Pixels | None = None
    segments: tuple[Segment, ...] = ()
    drawn_on: frozenset[str] = frozenset()
    problem: str | None = None

    def read_frames(self) -> Iterator[Array]:
        """The pixels of each of `frames`."""
        with open_file(self.path) as file:
            current = self
            if _stamp(file) != self.stamp:
                current = read_instance(self.path)
                if replace(current, stamp=self.stamp, pixels=self.pixels) != self:
                    raise changed(self.path)
            assert current.pixels is not None and self.pixels is not None
            if (current.pixels.layout, current.pixels.dtype) != (
                self.pixels.layout,
                self.pixels.dtype,
            ):
                raise changed(self.path)
            yield from current.pixels.frames(self.path, file)


def read_instance(path: Path) -> Instance:
    """Read a header. What is wrong with the file is recorded, so that it fails only its series."""
    instance = Instance(path)
    try:
        with open_file(path) as file:
            if not is_dicom(path):
                raise not_a("a DICOM", path, file.read(512))
            try:
                dataset, element = read_elements(file)
                instance = _identify(path, dataset, _stamp(file))
                return _describe(instance, file, dataset, element)
            except ConversionError:
                raise
            except Exception as error:  # pydicom's parser has errors of many types.
                instance = instance if instance.series else _identify_damaged(path, file)
                raise ConversionError(
                    f"{path} is truncated, or its header is invalid ({error}). Export it again."
                ) from error
    except ConversionError as error:
        # The study's UID follows the PatientID, so without it nobody can be sure of that.
        is_known = instance.study or instance.space
        return replace(instance if is_known else Instance(path), problem=str(error))


def changed(path: Path) -> ConversionError:
    """The error for a file that is no longer what its header said."""
    return ConversionError(f"{path} has changed since its header was read. Start again.")


def _stamp(file: IO[bytes]) -> tuple[int, int]:
    status = os.fstat(file.fileno())
    return status.st_size, status.st_mtime_ns


def _identify_damaged(path: Path, file: IO[bytes]) -> Instance:
    try:
        return _identify(path, read_elements(file, _LAST_IDENTIFYING_TAG)[0], _stamp(file))
    except Exception:
        return Instance(path)


def _identify(path: Path, dataset: Any, stamp: tuple[int, int]) -> Instance:
    def shared(keyword: str) -> str:
        return sys.intern(code(dataset, keyword))

    description = text(dataset, "SeriesDescription") or text(dataset, "StructureSetLabel")
    spaces = [dataset, *items(dataset, "ReferencedFrameOfReferenceSequence")]
    return Instance(
        path,
        stamp,
        _kind(dataset, description),
        uid=code(dataset, "SOPInstanceUID"),
        patient=shared("PatientID"),
        study=shared("StudyInstanceUID"),
        series=shared("SeriesInstanceUID"),
        space=sys.intern(
            next(filter(None, (code(one, "FrameOfReferenceUID") for one in spaces)), "")
        ),
        modality=shared("Modality"),
        number=shared("SeriesNumber"),
        description=sys.intern(description),
    )


def _kind(dataset: Any, description: str) -> Kind:
    storage = code(dataset, "SOPClassUID") or code(dataset.file_meta, "MediaStorageSOPClassUID")
    image_type = code(dataset, "ImageType").split("\\")
    if kind := _CLASSES.get(storage) or _MODALITIES.get(code(dataset, "Modality")):
        return kind
    if "LOCALIZER" in image_type or _SCOUT.search(description):
        return "scout"
    is_placed = "ImagePositionPatient" in dataset or "PerFrameFunctionalGroupsSequence" in dataset
    if "SCREEN SAVE" in image_type or (storage.startswith(_SECONDARY_CAPTURE) and not is_placed):
        return "report"
    if "Rows" in dataset or _IMAGE_CLASSES.fullmatch(storage):
        return "report" if code(dataset, "Modality") == "SR" else "image"
    return (
        "report" if code(dataset, "Modality") or "DirectoryRecordSequence" in dataset else "unknown"
    )


def _describe(
    instance: Instance, file: IO[bytes], dataset: Any, element: PixelElement | None
) -> Instance:
    path, kind = instance.path, instance.kind
    if element is None:
        if is_cut_short(dataset):
            raise cut_in_header(path)
        if kind in ("image", "SEG", "unknown"):
            raise ConversionError(
                f"{path} is truncated, or was saved without its pixels. Export it again."
            )
        if kind == "RTSTRUCT":
            if "ROIContourSequence" not in dataset:
                raise cut_in_header(path)
            return replace(instance, drawn_on=_references(dataset))
        return replace(instance, kind="report")
    if kind == "report":
        return instance
    if "MOSAIC" in code(dataset, "ImageType").split("\\"):
        raise ConversionError(
            f"{path} is a Siemens mosaic: a whole volume tiled into one image of "
            f"{dataset.Columns} x {dataset.Rows} pixels. Convert the series with dcm2niix."
        )
    frames = _frames(dataset)
    if frames is None:
        if kind == "SEG":
            raise ConversionError(f"{path} is a SEG without positions. Export it from a 3D series.")
        return replace(instance, kind="scout" if kind == "scout" else "unplaced")
    if "ModalityLUTSequence" in dataset or (
        "PALETTE" in code(dataset, "PhotometricInterpretation") and kind != "SEG"
    ):
        raise ConversionError(
            f"{path} gives its values through a lookup table, which is not supported. Apply it "
            "with pydicom, or convert the series with dcm2niix."
        )
    pixels = describe_pixels(path, file, dataset, element)
    if pixels.options["number_of_frames"] != len(frames):
        raise ConversionError(
            f"{path} has {pixels.options['number_of_frames']} frames, but positions for "
            f"{len(frames)}. Export it as a series of single slices."
        )
    instance = replace(instance, frames=frames, pixels=pixels)
    if kind == "SEG":
        return replace(instance, segments=_segments(dataset), drawn_on=_references(dataset))
    return instance


def _frames(dataset: Dataset) -> tuple[Frame, ...] | None:
    """None if the file does not say where its frames lie."""
    shared = items(dataset, "SharedFunctionalGroupsSequence")
    groups = [[own, *shared] for own in items(dataset, "PerFrameFunctionalGroupsSequence")]
    frames = [_frame(dataset, one) for one in groups or [shared]]
    if not all(
        (len(one.position), len(one.orientation), len(one.spacing)) == (3, 6, 2) for one in frames
    ):
        return None
    if offsets := numbers(dataset, "GridFrameOffsetVector"):
        first = frames[0]
        places = first.position + np.outer(np.subtract(offsets, offsets[0]), first.normal)
        frames = [first._replace(position=tuple(place)) for place in places.tolist()]
    return tuple(frames)


def _frame(dataset: Dataset, groups: list[Dataset]) -> Frame:
    def find(sequence: str, keyword: str) -> tuple[float, ...]:
        """An enhanced file has the element in a group of the frame, or in one that all share."""
        holders = (item for group in groups for item in items(group, sequence))
        return next(filter(None, (numbers(one, keyword) for one in holders)), ()) or numbers(
            dataset, keyword
        )

    measures, values = "PixelMeasuresSequence", "PixelValueTransformationSequence"
    slope = find(values, "RescaleSlope") or numbers(dataset, "DoseGridScaling") or (1.0,)
    segments = [item for group in groups for item in items(group, "SegmentIdentificationSequence")]
    return Frame(
        position=find("PlanePositionSequence", "ImagePositionPatient"),
        orientation=find("PlaneOrientationSequence", "ImageOrientationPatient"),
        spacing=find(measures, "PixelSpacing"),
        depths=find(measures, "SpacingBetweenSlices") + find(measures, "SliceThickness"),
        slope=slope[0] or 1.0,
        intercept=(find(values, "RescaleIntercept") or (0.0,))[0],
        segment=int(segments[0].ReferencedSegmentNumber) if segments else 0,
    )


def _segments(dataset: Dataset) -> tuple[Segment, ...]:
    """A LABELMAP describes its background too, under the value with which it is padded."""
    background = dataset.get("PixelPaddingValue") or 0
    return tuple(
        Segment(text(item, "SegmentLabel") or f"Segment {item.SegmentNumber}", item.SegmentNumber)
        for item in items(dataset, "SegmentSequence")
        if item.SegmentNumber != background
    )


def _references(dataset: Dataset) -> frozenset[str]:
    series = items(dataset, "ReferencedSeriesSequence") + items(
        dataset,
        "ReferencedFrameOfReferenceSequence",
        "RTReferencedStudySequence",
        "RTReferencedSeriesSequence",
    )
    # One slice is enough to tell a series whose own UID was blanked or changed.
    slices = [
        item
        for one in series
        for item in (items(one, "ReferencedInstanceSequence") + items(one, "ContourImageSequence"))[
            :3
        ]
    ]
    uids = [code(one, "SeriesInstanceUID") for one in series]
    return frozenset(uids + [code(one, "ReferencedSOPInstanceUID") for one in slices]) - {""}
