"""What every format's reader returns."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from asyncslice.errors import ConversionError
from asyncslice.formats.refusals import complex_data
from asyncslice.formats.stream import Stream
from asyncslice.grid import Array

_VOLUME_LIMIT = 256 * 2**30
# The least and the greatest unscaled value that mark a voxel as lying outside the scanned area.
Padding = tuple[float, float]


@dataclass(frozen=True)
class Segment:
    """A class that a file names: the voxels that hold `value` in the channel `layer`."""

    name: str
    value: int
    layer: int = 0


@dataclass(frozen=True, eq=False)
class UnevenSlices:
    """Slices that lie at uneven steps, which only `--resample` reads.

    Attributes:
        heights: Each slice's distance from the first, in steps of the affine's third axis.
        problem: A sentence that names the scan and its worst gap.
    """

    heights: Array
    problem: str


@dataclass(frozen=True, kw_only=True, eq=False)
class Scan(ABC):
    """A volume whose headers have been checked. A value is `voxel * slope + intercept`.

    Attributes:
        path: What messages call it.
        parts: The files that hold it, if `path` is not the only one.
        shape: (x, y, z), in the file's own voxel order.
        dtype: Of one channel, in the file's byte order.
        affine: From a voxel's index to RAS millimetres.
        unit: Of the values, such as "HU", if the file states one.
        instance_numbers: The InstanceNumber of each slice of each channel of a DICOM series.
        is_corrected: Whether its DICOM tags invert or map its values, or mark some as padding.
        placed: Whether the file says how its axes lie in the body. If not, `affine` is a guess.
        stated_affine: The numbers in the file, where `affine` corrects them.
        header: The file's own NIfTI header, if it has one.
        segments: The classes that the file names.
        is_segmentation: Whether it is a set of segments, whose values only tell them apart.
        person: The PatientID, which only checks pairings. Empty if that is unknown.
        space: Scans in different spaces are not registered. Empty if that is unknown.
        attached: Label maps that are kept inside it, and are scans of their own.
        warnings: By kind of warning, a message about this file.
    """

    path: Path
    shape: tuple[int, int, int]
    dtype: np.dtype[Any]
    affine: Array
    parts: Sequence[Path] = ()
    channels: int = 1
    slope: float = 1.0
    intercept: float = 0.0
    unit: str | None = None
    padding: Padding | None = None
    instance_numbers: tuple[tuple[int | None, ...], ...] = ()
    is_corrected: bool = False
    uneven: UnevenSlices | None = None
    placed: bool = True
    stated_affine: Array | None = None
    header: bytes | None = None
    segments: tuple[Segment, ...] = ()
    is_segmentation: bool = False
    person: str = ""
    space: str = ""
    attached: tuple[Path, ...] = ()
    warnings: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if min(*self.shape, self.channels) < 1:
            raise ConversionError(
                f"{self.path} has no voxels: its shape is {(*self.shape, self.channels)}. Leave it "
                "out, or save it again with the tool that made it."
            )
        if self.dtype.kind == "c":
            raise complex_data(self.path)
        if self.dtype.kind not in "iuf" or self.dtype.itemsize > 8:
            raise ConversionError(
                f"{self.path} holds voxels of type {self.dtype}. Save it as float32 or float64."
            )
        if self.nbytes > _VOLUME_LIMIT:
            raise ConversionError(
                f"{self.path} has a header that claims {self.nbytes / 2**30:,.0f} GiB of voxels "
                f"(shape {self.shape}), above the limit of {_VOLUME_LIMIT // 2**30} GiB a volume. "
                "If the header is right, split the volume; otherwise copy the file again."
            )

    @property
    def nbytes(self) -> int:
        """The size of the voxels."""
        return math.prod(self.shape) * self.channels * self.dtype.itemsize

    @property
    def files(self) -> list[Path]:
        """Every file that holds a part of the scan."""
        return list(dict.fromkeys(self.parts or [self.path]))

    @property
    def seeks_frames(self) -> bool:
        """Whether `read_frame` takes no longer than its share of `read`."""
        return False

    @abstractmethod
    def read(self) -> Array:
        """The unscaled voxels as a writable (c, z, y, x) array in this machine's byte order."""

    def read_frame(self, frame: int) -> Array:
        """One channel, or time frame, as (1, z, y, x)."""
        return self.read()[frame : frame + 1].copy()

    def read_segments(self, values: Sequence[int]) -> Iterator[tuple[int, Array]]:
        """Pieces of a label map in which `segments` have `values`: z, and a (y, x) array.

        A slice comes several times where segments may overlap, and need not come if it is empty.
        """
        for layer, volume in enumerate(self.read()):
            table = {
                segment.value: value
                for segment, value in zip(self.segments, values, strict=True)
                if segment.layer == layer
            }
            for z, pixels in enumerate(volume):
                if pixels.any():
                    yield z, self._renumber(pixels, {0: 0, **table})

    def drawn_on(self, images: Sequence["Scan"]) -> "Scan":
        """The scan with its grid settled, if it takes that from one of its patient's images."""
        return self

    def as_label_map(self) -> "Scan":
        """The scan without the corrections that are only meant for intensities."""
        return self

    def in_suv(self) -> "Scan":
        """The scan in SUV by body weight, if it is DICOM PET."""
        return self

    def _renumber(self, pixels: Array, table: dict[int, int]) -> Array:
        old, new = np.array(sorted(table.items())).T
        places = np.searchsorted(old, pixels).clip(max=len(old) - 1)
        if (unnamed := pixels[old[places] != pixels]).size:
            raise ConversionError(
                f"{self.path} holds the value {unnamed[0]}, which none of its segments has. Save "
                "it again with the tool that made it."
            )
        return np.asarray(new[places])


@dataclass(frozen=True, kw_only=True, eq=False)
class PackedScan(Scan):
    """A scan whose voxels follow each other in one stream, x changing faster than y and z.

    Attributes:
        channel_axis: Where the channels stand among (z, y, x): 0 for volume after volume, and 3
            where the channels of a voxel lie side by side.
    """

    stream: Stream
    offset: int
    channel_axis: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        self.stream.check_capacity(self.offset, self.nbytes)

    @property
    def seeks_frames(self) -> bool:
        return self.channel_axis == 0 and self.stream.compression == "none"

    def read(self) -> Array:
        return self._unpack(self.stream.read(self.offset, self.nbytes))

    def read_frame(self, frame: int) -> Array:
        if self.channel_axis:
            return super().read_frame(frame)
        size, is_last = self.nbytes // self.channels, frame == self.channels - 1
        return self._unpack(self.stream.read(self.offset + frame * size, size, is_last=is_last))

    def _unpack(self, data: Array) -> Array:
        voxels = data.view(self.dtype)
        if not self.dtype.isnative:
            voxels = voxels.byteswap(inplace=True).view(self.dtype.newbyteorder("="))
        shape = list(self.shape[::-1])
        shape.insert(self.channel_axis, -1)
        return np.moveaxis(voxels.reshape(shape), self.channel_axis, 0)
