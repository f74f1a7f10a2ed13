"""What one DICOM file's header says."""

import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, Any, Literal

from pydicom.dataset import Dataset

from asyncslice.errors import ConversionError
from asyncslice.formats.dicom.elements import (
    PixelElement,
    code,
    has,
    is_cut_short,
    items,
    read_elements,
    text,
)
from asyncslice.formats.dicom.frames import Frame, describe_frames
from asyncslice.formats.dicom.pixels import Pixels, describe_pixels
from asyncslice.formats.dicom.segment_names import read_segments
from asyncslice.formats.dicom.values import read_padding
from asyncslice.formats.names import is_dicom
from asyncslice.formats.refusals import cut_in_header, not_a, parsing
from asyncslice.formats.scan import Padding, Segment
from asyncslice.formats.stream import Stamp, file_stamp, open_file
from asyncslice.grid import Array

Kind = Literal[
    "image", "dose", "SEG", "RTSTRUCT", "scout", "picture", "report", "unplaced", "unknown"
]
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
# What anonymisers write for everybody, once case and punctuation are gone.
_PLACEHOLDER = re.compile(
    r"(an[oy]n(ym(ous|i[sz]ed|e)?)?|unknown|de(id|identified)|removed|redacted|hidden|dummy|default"
    r"|none|null|na|no|empty|blank|unspecified|test|x+|0+|123456(7(89?)?)?)?(patient)?(id|name)?"
)
_LAST_IDENTIFYING_TAG = 0x00200052


@dataclass(frozen=True, slots=True)
class Instance:
    """The header of one DICOM file. Its ids only group files, and never enter a store.

    Attributes:
        stamp: The file's state when this was read.
        space: Its frame of reference.
        number: Its SeriesNumber.
        is_derived: Whether it says that it was made from other images, or after the examination.
        full_value: For a FRACTIONAL SEG, the value of a pixel that is wholly in its segment.
        drawn_on: For a SEG or RTSTRUCT, the series and the instances that it refers to.
        problem: Why it cannot be read.
    """

    path: Path
    stamp: Stamp = field(default=(), compare=False)
    kind: Kind = "unknown"
    uid: str = ""
    patient: str = ""
    study: str = ""
    series: str = ""
    space: str = ""
    modality: str = ""
    number: str = ""
    description: str = ""
    instance_number: int | None = None
    image_type: str = ""
    is_derived: bool = False
    padding: Padding | None = None
    frames: tuple[Frame, ...] = ()
    pixels: Pixels | None = None
    segments: tuple[Segment, ...] = ()
    full_value: int | None = None
    drawn_on: frozenset[str] = frozenset()
    problem: str | None = None

    @property
    def person(self) -> str:
        """The PatientID; empty if that is a placeholder, such as "Anonymous"."""
        is_placeholder = _PLACEHOLDER.fullmatch(re.sub(r"[\W_]", "", self.patient.lower()))
        return "" if is_placeholder else self.patient

    def read_frames(self) -> Iterator[Array]:
        """The pixels of each of `frames`."""
        with open_file(self.path) as file:
            current = self if file_stamp(self.path) == self.stamp else read_instance(self.path)
            if current != self:
                raise changed(self.path)
            assert current.pixels is not None
            yield from current.pixels.frames(self.path, file)


def read_instance(path: Path) -> Instance:
    """Read a header. What is wrong with the file is recorded, so that it fails only its series."""
    instance, stamp = Instance(path), file_stamp(path)
    try:
        with open_file(path) as file:
            if not is_dicom(path):
                raise not_a("a DICOM", path, file.read(512))
            try:
                dataset, element = read_elements(file)
                instance = _identify(path, dataset, stamp)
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


def read_header(path: Path) -> Dataset:
    """All elements before the pixels, for the few readers that need more than an `Instance`."""
    with open_file(path) as file, parsing(path):
        dataset: Dataset = read_elements(file).dataset
    return dataset


def changed(path: Path) -> ConversionError:
    """The error for a file that is no longer what its header said."""
    return ConversionError(f"{path} has changed since its header was read. Start again.")


def _identify_damaged(path: Path, file: IO[bytes]) -> Instance:
    try:
        return _identify(path, read_elements(file, _LAST_IDENTIFYING_TAG).dataset, ())
    except Exception:
        return Instance(path)


def _identify(path: Path, dataset: Any, stamp: Stamp) -> Instance:
    def shared(keyword: str) -> str:
        return sys.intern(code(dataset, keyword))

    description = text(dataset, "SeriesDescription") or text(dataset, "StructureSetLabel")
    holders = [dataset, *items(dataset, "ReferencedFrameOfReferenceSequence")]
    spaces = (code(item, "FrameOfReferenceUID") for item in holders)
    storage = code(dataset, "SOPClassUID") or code(dataset.file_meta, "MediaStorageSOPClassUID")
    image_type, number = shared("ImageType"), code(dataset, "InstanceNumber")
    return Instance(
        path,
        stamp,
        _kind(dataset, storage, image_type.split("\\"), description),
        uid=code(dataset, "SOPInstanceUID"),
        patient=shared("PatientID"),
        study=shared("StudyInstanceUID"),
        series=shared("SeriesInstanceUID"),
        space=sys.intern(next(filter(None, spaces), "")),
        modality=shared("Modality"),
        number=shared("SeriesNumber"),
        description=sys.intern(description),
        instance_number=int(number) if re.fullmatch(r"[-+]?[0-9]{1,10}", number) else None,
        image_type=image_type,
        is_derived="DERIVED" in image_type
        or "SECONDARY" in image_type
        or storage.startswith(_SECONDARY_CAPTURE),
    )


def _kind(dataset: Any, storage: str, image_type: list[str], description: str) -> Kind:
    modality = code(dataset, "Modality")
    if kind := _CLASSES.get(storage) or _MODALITIES.get(modality):
        return kind
    if "LOCALIZER" in image_type or _SCOUT.search(description):
        return "scout"
    placements = ("ImagePositionPatient", "PerFrameFunctionalGroupsSequence")
    is_placed = any(has(dataset, keyword) for keyword in placements)
    if "SCREEN SAVE" in image_type or (storage.startswith(_SECONDARY_CAPTURE) and not is_placed):
        return "report"
    if has(dataset, "Rows") or _IMAGE_CLASSES.fullmatch(storage):
        return "report" if modality == "SR" else "image"
    return "report" if modality or "DirectoryRecordSequence" in dataset else "unknown"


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
    if "MOSAIC" in instance.image_type.split("\\"):
        raise ConversionError(
            f"{path} is a Siemens mosaic: a whole volume tiled into one image of "
            f"{dataset.Columns} x {dataset.Rows} pixels. Convert the series with dcm2niix."
        )
    frames = describe_frames(path, dataset, instance.modality)
    if frames is None:
        if kind == "SEG":
            raise ConversionError(f"{path} is a SEG without positions. Export it from a 3D series.")
        return replace(instance, kind="scout" if kind == "scout" else "unplaced")
    if has(dataset, "ModalityLUTSequence") or (
        "PALETTE" in code(dataset, "PhotometricInterpretation") and kind != "SEG"
    ):
        raise ConversionError(
            f"{path} gives its values through a lookup table, which is not supported. Apply it "
            "with pydicom, or convert the series with dcm2niix."
        )
    pixels = describe_pixels(path, file, dataset, element)
    if pixels.count != len(frames):
        raise ConversionError(
            f"{path} has {pixels.count} frames, but positions for {len(frames)}. Export it as a "
            "series of single slices."
        )
    if kind == "SEG":
        return _describe_seg(replace(instance, pixels=pixels), dataset, frames)
    is_grey = pixels.layout.samples == 1
    padding = read_padding(dataset, pixels.options["pixel_keyword"]) if is_grey else None
    return replace(instance, frames=frames, pixels=pixels, padding=padding)


def _describe_seg(instance: Instance, dataset: Dataset, frames: tuple[Frame, ...]) -> Instance:
    kind, segments = code(dataset, "SegmentationType"), read_segments(dataset)
    if kind in ("BINARY", "FRACTIONAL") and not all(frame.segment for frame in frames):
        if len(segments) != 1:
            raise ValueError("a frame does not say which segment it shows")
        only = segments[0].value
        frames = tuple(frame._replace(segment=frame.segment or only) for frame in frames)
    full_value = dataset.get("MaximumFractionalValue") or 255
    return replace(
        instance,
        frames=frames,
        segments=segments,
        full_value=full_value if kind == "FRACTIONAL" else None,
        drawn_on=_references(dataset),
    )


def _references(dataset: Dataset) -> frozenset[str]:
    series = items(dataset, "ReferencedSeriesSequence") + items(
        dataset,
        "ReferencedFrameOfReferenceSequence",
        "RTReferencedStudySequence",
        "RTReferencedSeriesSequence",
    )
    # A few slices are enough to tell a series whose own UID was blanked or changed.
    slices = [
        image
        for item in series
        for keyword in ("ReferencedInstanceSequence", "ContourImageSequence")
        for image in items(item, keyword)[:3]
    ]
    uids = [code(item, "SeriesInstanceUID") for item in series]
    return frozenset(uids + [code(image, "ReferencedSOPInstanceUID") for image in slices]) - {""}
