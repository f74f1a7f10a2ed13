"""Sorting the frames of a series into slices and, where positions repeat, into volumes."""

import re
import struct
from collections.abc import Callable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from asyncslice.errors import ConversionError
from asyncslice.formats.dicom.elements import FrameTags, code, frame_tags, private_element
from asyncslice.formats.dicom.instance import Instance, read_header
from asyncslice.formats.refusals import parsing
from asyncslice.formats.stream import Stamp
from asyncslice.grid import Array

_SAME_PLACE = 0.01  # Millimetres. Positions are written with two decimals at the least.
_CONTENT = "FrameContentSequence"
_PRIVATE_B_VALUES = (
    ("SIEMENS MR HEADER", 0x0019, 0x0C),
    ("GEMS_PARM_01", 0x0043, 0x39),
    ("Philips Imaging DD 001", 0x2001, 0x03),
)
_GE_B_VALUE_OFFSET = 10**9


class VolumeOrder(NamedTuple):
    """The frames of a series, arranged.

    Attributes:
        frames: By volume and by slice, an index into the frames of all instances.
        may_be_copies: Whether only their numbers or types tell some volumes apart.
    """

    frames: Array
    may_be_copies: bool = False


class _Acquisition(NamedTuple):
    """What tells the frames at one position apart, in the order in which it sorts them."""

    time_index: float
    echo: tuple[float, float]
    b_value: float
    phase: tuple[float, ...]
    dimensions: tuple[int, ...]
    image_type: str
    clock: str
    number: float


def sort_frames(name: str, instances: Sequence[Instance], heights: Array) -> VolumeOrder:
    """Arrange frames by their heights. Every height must occur equally often."""
    order = np.argsort(heights, kind="stable")
    is_new = np.diff(heights[order], prepend=-np.inf) >= _SAME_PLACE
    if is_new.all():
        return VolumeOrder(order[None])
    owners = [instance for instance in instances for _ in instance.frames]
    counts = np.bincount(np.cumsum(is_new))[1:]

    def repeated(first: int, second: int) -> ConversionError:
        return ConversionError(
            f"{name} has repeated slices: {len(heights)} lie at {len(counts)} positions, as "
            f"{owners[first].path} and {owners[second].path} do at {heights[first]:.6g} mm. Remove "
            "the copies, or if it holds several volumes, export all their slices."
        )

    if counts.min() < counts.max():
        most = int(counts[: counts.argmax()].sum())
        raise repeated(order[most], order[most + 1])
    return _sort_volumes(name, instances, order.reshape(len(counts), -1).tolist(), repeated)


def _sort_volumes(
    name: str,
    instances: Sequence[Instance],
    slices: list[list[int]],
    repeated: Callable[[int, int], ConversionError],
) -> VolumeOrder:
    headers = [_read_acquisitions(instance.path, instance.stamp) for instance in instances]
    keys = [key for header in headers for key in header.acquisitions]
    if len(keys) != sum(map(len, slices)):
        raise repeated(*slices[0][:2])
    if len(slices) == 1 and len({header.location for header in headers}) > 1:
        raise ConversionError(
            f"{name} has one position for slices with different SliceLocations, so its positions "
            "were lost. Export it again."
        )
    numbers = [
        (instance.instance_number or 0, frame)
        for instance in instances
        for frame in range(len(instance.frames))
    ]
    types = {tuple(sorted(keys[index].image_type for index in frames)) for frames in slices}
    # Magnitude and phase keep the order in which the series first has them.
    ranked = dict.fromkeys(
        keys[index].image_type for index in sorted(slices[0], key=numbers.__getitem__)
    )
    ranks = {kind: str(rank) for rank, kind in enumerate(ranked)} if len(types) == 1 else {}
    keys = [key._replace(image_type=ranks.get(key.image_type, "")) for key in keys]
    # Two scans that merely share their UIDs differ in their times too, but lie in two folders.
    is_together = len({instance.path.parent for instance in instances}) == 1
    marks = keys if is_together else [key._replace(clock="", number=0) for key in keys]
    for frames in slices:
        frames.sort(key=lambda index: (keys[index], numbers[index]))
        seen: dict[object, int] = {}
        for index in frames:
            if (twin := seen.setdefault((marks[index], numbers[index]), index)) != index:
                raise repeated(twin, index)
    contrasts = {tuple((keys[i].echo, keys[i].b_value) for i in frames) for frames in slices}
    if len(contrasts) > 1:
        raise ConversionError(
            f"{name} holds several volumes, but its positions differ in their echoes or b-values. "
            "Export the whole series."
        )
    # An archive that copies an image may mark it as derived.
    distinct = {keys[index]._replace(image_type="") for index in slices[0]}
    return VolumeOrder(np.array(slices).T, len(distinct) < len(slices[0]))


class _Header(NamedTuple):
    acquisitions: list[_Acquisition]
    location: str


@lru_cache(maxsize=8192)
def _read_acquisitions(path: Path, stamp: Stamp) -> _Header:
    """The tags that order a file's frames, read apart so that ordinary series do not pay."""
    dataset = read_header(path)
    with parsing(path):
        return _Header(list(map(_acquisition, frame_tags(dataset))), code(dataset, "SliceLocation"))


def _acquisition(tags: FrameTags) -> _Acquisition:
    def number(sequence: str, *keywords: str) -> float:
        values = (tags.value(sequence, keyword) for keyword in keywords)
        return next((float(np.ravel(value)[0]) for value in values if value is not None), 0.0)

    dataset = tags.dataset
    # GE and Siemens give each slice of a dynamic scan its own TriggerTime, which still ascends.
    phase = (
        number("RespiratorySynchronizationSequence", "NominalPercentageOfRespiratoryPhase"),
        number("CardiacSynchronizationSequence", "NominalCardiacTriggerDelayTime", "TriggerTime"),
        number("", "FrameReferenceTime"),
    )
    dimensions = tags.value(_CONTENT, "DimensionIndexValues")
    return _Acquisition(
        time_index=number(_CONTENT, "TemporalPositionIndex", "TemporalPositionIdentifier"),
        echo=(number("MREchoSequence", "EffectiveEchoTime", "EchoTime"), number("", "EchoNumbers")),
        b_value=number("MRDiffusionSequence", "DiffusionBValue") or _private_b_value(dataset),
        phase=phase,
        dimensions=() if dimensions is None else tuple(np.ravel(dimensions).tolist()),
        image_type=tags.code("MRImageFrameTypeSequence", "FrameType") or code(dataset, "ImageType"),
        clock=tags.code(_CONTENT, "FrameAcquisitionDateTime")
        or code(dataset, "AcquisitionDateTime")
        or code(dataset, "AcquisitionDate") + code(dataset, "AcquisitionTime"),
        number=number("", "AcquisitionNumber"),
    )


def _private_b_value(dataset: Any) -> float:
    for creator, group, offset in _PRIVATE_B_VALUES:
        value = private_element(dataset, creator, group, offset)
        if isinstance(value, bytes):  # Its type was lost on the way.
            digits = re.match(rb" *(\d+)[ \0]*(\\|$)", value)
            value = (
                digits[1] if digits else struct.unpack("<f", value)[0] if len(value) == 4 else None
            )
        if value is not None:
            return float(np.ravel(value)[0]) % _GE_B_VALUE_OFFSET
    return 0.0
