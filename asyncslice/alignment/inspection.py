"""What a patient's headers tell, before any voxel is read."""

import math
from dataclasses import dataclass

import numpy as np

from asyncslice.alignment.options import ReadOptions
from asyncslice.alignment.orientation import (
    Orientation,
    align,
    forms_disagree,
    grid_mismatch,
    orient_grid,
    sliver_warning,
)
from asyncslice.discovery.cases import Case, FieldSource
from asyncslice.errors import ConversionError
from asyncslice.formats.nifti.scan import Scan, open_scan
from asyncslice.grid import Geometry


@dataclass(frozen=True)
class FieldInfo:
    """What `load_field` will return.

    Attributes:
        dtype: NumPy's name of the voxels' type. For a label map that is saved as floats or with
            scaling, headers can only promise int32; it loads as the smallest type that holds it.
        peak_bytes: A bound on the memory that loading takes.
    """

    channels: int
    dtype: str
    slope: float
    intercept: float
    peak_bytes: int


@dataclass(frozen=True)
class CaseInfo:
    """A patient whose files all lie on one grid.

    Attributes:
        warnings: By kind of doubt, a message about this patient.
    """

    geometry: Geometry
    fields: dict[str, FieldInfo]
    warnings: dict[str, str]


@dataclass(frozen=True)
class PlacedScan:
    """A file, and how to turn it onto the stored grid."""

    scan: Scan
    orientation: Orientation
    by_voxel_order: bool


def inspect_case(case: Case, options: ReadOptions) -> CaseInfo:
    """Check every header of a patient, and describe the grid and the fields."""
    image = open_scan(case.reference)
    geometry = orient_grid(image, options.orient)
    warnings = {}
    if not image.placed:
        warnings["no orientation"] = (
            f"{image.path} has neither an sform nor a qform. Its axes are taken as LAS, as nibabel "
            "takes them, so left and right may be swapped. --orient keep leaves them as they are."
        )
    for plane in options.planes:
        if message := sliver_warning(geometry, plane):
            warnings[f"{plane} slivers"] = message
    fields = {}
    for name, source in case.fields.items():
        placed = place_files(source, image, geometry, options)
        fields[name] = describe_field(source, [entry.scan for entry in placed], options)
        for entry in placed:
            if entry.by_voxel_order:
                message = f"{entry.scan.path} is paired with its image by voxel order alone."
                warnings.setdefault("voxel order", message)
            elif forms_disagree(entry.scan):
                message = f"The sform and qform of {entry.scan.path} disagree. The sform is used."
                warnings.setdefault("sform and qform", message)
    return CaseInfo(geometry, fields, warnings)


def place_files(
    source: FieldSource, image: Scan, geometry: Geometry, options: ReadOptions
) -> list[PlacedScan]:
    """Open a field's files, and refuse any that is not on the image's grid."""
    placed = []
    for scan in map(open_scan, source.files):
        orientation = align(scan, image, geometry)
        if orientation is None and not (options.trust_voxel_order and scan.shape == image.shape):
            raise grid_mismatch(scan, image)
        placed.append(PlacedScan(scan, orientation or geometry.orientation, orientation is None))
    return placed


def describe_field(source: FieldSource, scans: list[Scan], options: ReadOptions) -> FieldInfo:
    """The one type and scaling that serve all of a field's files."""
    channels, scaling = sum(scan.channels for scan in scans), (1.0, 0.0)
    scalings = {(scan.slope, scan.intercept) for scan in scans}
    dtype = np.result_type(*(scan.dtype for scan in scans))
    if source.classes:
        for scan in scans:
            if scan.channels > 1:
                raise ConversionError(
                    f"{scan.path} has {scan.channels} channels, but the mask of one class has one."
                )
        channels, dtype = 1, np.dtype(np.uint8 if max(source.classes) < 256 else np.int16)
    elif source.is_label:
        if dtype.kind == "f" or scalings != {scaling}:
            dtype = np.dtype(np.int32)
    elif len(scalings) == 1 and (options.nan is None or dtype.kind != "f"):
        # Floats are scaled before `nan` goes in, since no raw value may scale to exactly that.
        (scaling,) = scalings
    else:
        dtype = np.result_type(dtype, np.float32)
    size = channels * math.prod(scans[0].shape) * dtype.itemsize
    return FieldInfo(channels, dtype.name, *scaling, 2 * (size + max(s.nbytes for s in scans)))
