"""Converting one patient, which is all that a worker does."""

import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from nibabel.nifti1 import Nifti1Header
from nibabel.nifti2 import Nifti2Header

from asyncslice.alignment import Volume, load_field
from asyncslice.conversion.counting import describe_labels
from asyncslice.conversion.planning import Job
from asyncslice.errors import ConversionError
from asyncslice.formats.nifti.header import parse_header
from asyncslice.grid import Geometry
from asyncslice.statistics import channel_statistics
from asyncslice.store.naming import folder_names
from asyncslice.store.receipt import Receipt, write_receipt
from asyncslice.store.records import FieldRecord, PatientRecord
from asyncslice.store.writer import Image, write_image

_SPACE_UNITS = {1: "meter", 3: "micrometer"}


@dataclass(frozen=True)
class Converted:
    """A patient whose folder is complete, but not yet in the store."""

    staged: Path
    record: PatientRecord
    warnings: dict[str, str]


def convert_patient(job: Job, staging: Path) -> Converted:
    """Write a patient's folder below `staging`, holding one field in memory at a time."""
    # A cluster may run a job twice at once, when it takes a worker for lost.
    root = staging / uuid.uuid4().hex
    root.mkdir()
    (root / job.folder).mkdir()
    fields, labels = {}, {}
    warnings: dict[str, str] = {}
    for name, folder in folder_names(job.case.fields, dots=False).items():
        volume = load_field(job.case, name, job.options.reading())
        if volume.voxels.shape != (job.info.fields[name].channels, *job.info.geometry.shape[::-1]):
            raise ConversionError(
                f"{job.case.fields[name].files[0]} changed during the conversion. Run it again."
            )
        if job.case.fields[name].is_label:
            labels[name] = describe_labels(
                volume.voxels, job.info.geometry, job.options.planes, job.case.fields[name].files[0]
            )
        fields[name] = _write_field(job, name, volume, root, f"{job.folder}/{folder}")
        warnings |= _voxel_warnings(job, name, volume, fields[name])
        del volume
    annotated = {name: source.classes for name, source in job.case.fields.items() if source.classes}
    record = PatientRecord(
        job.case.id, job.info.geometry, fields, labels, {}, job.sources, bool(labels), annotated
    )
    write_receipt(root / job.folder, Receipt(record, job.options.per_patient()))
    return Converted(root / job.folder, record, warnings)


def _write_field(job: Job, name: str, volume: Volume, root: Path, key: str) -> FieldRecord:
    geometry = job.info.geometry
    header = _stored_header(geometry, volume, job.case.fields[name].is_label)
    unit = _SPACE_UNITS.get(int(header["xyzt_units"]), "millimeter")
    image = Image(name, volume.voxels, geometry, header.binaryblock, unit)
    shards = {
        plane: write_image(
            root, f"{key}.{plane}" if number else key, image, plane, job.options.compression
        )
        for number, plane in enumerate(job.options.planes)
    }
    statistics = channel_statistics(volume.voxels, volume.slope, volume.intercept)
    return FieldRecord(volume.voxels.dtype.name, volume.slope, volume.intercept, statistics, shards)


def _stored_header(geometry: Geometry, volume: Volume, is_label: bool) -> Any:
    """The NIfTI header of the voxels as they are stored. NIfTI-Zarr has channels in axis five."""
    source: Any = parse_header(geometry.header)
    is_nifti2 = len(geometry.header) > 348 or max(volume.voxels.shape) > 32767
    header: Any = (Nifti2Header if is_nifti2 else Nifti1Header)(endianness="<")  # type: ignore[no-untyped-call]
    channels = len(volume.voxels)
    header.set_data_shape(geometry.shape + ((1, channels) if channels > 1 else ()))
    header.set_data_dtype(volume.voxels.dtype)
    header.set_slope_inter(volume.slope, volume.intercept)
    header.set_intent("label" if is_label else "none")
    header["xyzt_units"] = source["xyzt_units"] & 7
    header["pixdim"][1:4] = geometry.spacing
    code = int(source["sform_code"] or source["qform_code"]) or "aligned"
    header.set_sform(np.array(geometry.affine), code)
    return header


def _voxel_warnings(job: Job, name: str, volume: Volume, record: FieldRecord) -> dict[str, str]:
    warnings = {}
    where = f"The field {name!r} ({job.case.fields[name].files[0]})"
    if nonfinite := sum(channel.nonfinite for channel in record.statistics):
        warnings["not finite"] = (
            f"{where} has {nonfinite:,} NaN or infinite voxels. They are stored as they are and "
            "left out of the statistics; --nan VALUE replaces them."
        )
    if volume.replaced:
        warnings["replaced"] = (
            f"{where} had {volume.replaced:,} NaN or infinite voxels, now {job.options.nan:g}."
        )
    if volume.overlap:
        warnings["overlap"] = (
            f"The masks of {name!r} overlap in {volume.overlap:,} voxels. Each goes to the class "
            "with the highest value."
        )
    return warnings
