"""Converting one patient, which is all that a worker does."""

import uuid
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from nibabel.nifti1 import Nifti1Header
from nibabel.nifti2 import Nifti2Header

from asyncslice.alignment import Volume, load_field, unlabelled_volume
from asyncslice.conversion.counting import describe_labels, describe_unlabelled, label_statistics
from asyncslice.conversion.narrowing import narrowed
from asyncslice.conversion.patient_warnings import recorded_warnings, without_paths
from asyncslice.conversion.planning import Job, label_conflict
from asyncslice.errors import ConversionError
from asyncslice.formats.nifti.header import parse_header
from asyncslice.grid import Geometry
from asyncslice.statistics import ChannelStatistics, channel_statistics, enclosing_box, nonzero_box
from asyncslice.store.catalog import GROUP_KEY, StoreSettings
from asyncslice.store.naming import folder_names
from asyncslice.store.receipt import Receipt, encode_receipt, meanings
from asyncslice.store.records import FieldRecord, LabelRecord, PatientRecord, digest_of
from asyncslice.store.writer import Image, write_image


@dataclass(frozen=True)
class StoreTarget:
    """What a worker needs to know of the store.

    Attributes:
        staging: The folder to write into.
        channels: How many each field has.
        source_ignores: The ignore values that the source itself declares, and so may hold.
    """

    staging: Path
    settings: StoreSettings
    channels: dict[str, int]
    source_ignores: dict[str, int]


@dataclass(frozen=True)
class Converted:
    """A patient whose folder is complete, but not yet in the store."""

    staged: Path
    record: PatientRecord
    warnings: dict[str, str]


def convert_patient(job: Job, target: StoreTarget) -> Converted:
    """Write a patient's folder for staging, holding one field in memory at a time."""
    # A cluster may run a job twice at once, when it takes a worker for lost.
    root = target.staging / uuid.uuid4().hex
    root.mkdir()
    (root / job.folder).mkdir()
    case, geometry, settings = job.case, job.info.geometry, target.settings
    fields, labels, boxes = {}, {}, []
    annotated: dict[str, tuple[int, ...]] = {}
    warnings = {
        f"lost {name}": f"Its {name!r} has gone from the source, so it counts as unlabelled."
        for name in job.lost
    }
    for name, folder in folder_names(settings.fields, dots=False).items():
        source = case.fields.get(name)
        if source is None:
            volume = unlabelled_volume(
                geometry, target.channels.get(name, 1), settings.ignore_values[name]
            )
            labels[name] = describe_unlabelled(volume.voxels, geometry, settings.planes)
            annotated[name] = ()
        else:
            volume = _load(job, name)
            warnings |= _voxel_warnings(job, name, volume)
            if source.is_label:
                labels[name] = describe_labels(
                    volume.voxels, geometry, settings.planes, source.files[0]
                )
                if conflict := label_conflict(name, labels[name], settings, target.source_ignores):
                    raise ConversionError(conflict)
            else:
                boxes.append(nonzero_box(volume.voxels, volume.slope, volume.intercept))
            if source.classes:
                annotated[name] = tuple(sorted(set(source.classes)))
        fields[name] = _write_field(
            job, name, volume, labels.get(name), root, f"{job.folder}/{folder}"
        )
        del volume
    record = PatientRecord(
        id=case.id,
        geometry=geometry,
        fields=fields,
        labels=labels,
        attributes=case.attributes,
        sources=job.sources,
        annotated=annotated,
        instance_numbers=job.info.instance_numbers,
        nonzero_box=enclosing_box(boxes, geometry.shape[::-1]),
        warnings=without_paths(warnings, case, settings.class_names),
        digest=digest_of(fields) if job.digest is None else job.digest,
    )
    receipt = Receipt(record, job.options.per_patient(), meanings(settings))
    (root / job.folder / GROUP_KEY).write_bytes(encode_receipt(receipt))
    return Converted(
        root / job.folder, record, recorded_warnings(record, case, job.options.nan) | warnings
    )


def _load(job: Job, name: str) -> Volume:
    volume = load_field(job.case, name, job.options.reading())
    if (volume.geometry, len(volume.voxels)) != (job.info.geometry, job.info.fields[name].channels):
        raise ConversionError(
            f"{job.case.fields[name].files[0]} changed during the conversion. Run it again."
        )
    return replace(volume, voxels=narrowed(volume.voxels))


def _write_field(
    job: Job, name: str, volume: Volume, label: LabelRecord | None, root: Path, key: str
) -> FieldRecord:
    geometry, options = job.info.geometry, job.options
    statistics: tuple[ChannelStatistics, ...]
    if label and len(volume.voxels) == 1:
        statistics = (label_statistics(label, geometry),)
    else:
        statistics = channel_statistics(
            volume.voxels, volume.slope, volume.intercept, volume.padding
        )
    header = _stored_header(geometry, volume, bool(label))
    image = Image(name, volume.voxels, geometry, header, options.compression, options.chunks)
    shards = {
        plane: write_image(root, f"{key}.{plane}" if number else key, image, plane)
        for number, plane in enumerate(options.planes)
    }
    return FieldRecord(
        volume.voxels.dtype.name, volume.slope, volume.intercept, statistics, shards, volume.unit
    )


def _stored_header(geometry: Geometry, volume: Volume, is_label: bool) -> bytes:
    """Make the NIfTI header of the voxels as stored. NIfTI-Zarr has channels in axis five."""
    source: Any = parse_header(geometry.header)
    is_nifti2 = len(geometry.header) > 348 or max(volume.voxels.shape) > 32767
    header: Any = (Nifti2Header if is_nifti2 else Nifti1Header)(endianness="<")  # type: ignore[no-untyped-call]
    channels = len(volume.voxels)
    header.set_data_shape(geometry.shape + ((1, channels) if channels > 1 else ()))
    header.set_data_dtype(volume.voxels.dtype)
    header.set_slope_inter(volume.slope, volume.intercept)
    header.set_intent("label" if is_label else "none")
    header.set_xyzt_units("mm")
    header["pixdim"][1:4] = geometry.spacing
    code = int(source["sform_code"] or source["qform_code"]) or "aligned"
    header.set_sform(np.array(geometry.affine), code)
    return bytes(header.binaryblock)


def _voxel_warnings(job: Job, name: str, volume: Volume) -> dict[str, str]:
    warnings = dict(volume.warnings)
    if volume.replaced:
        warnings["replaced"] = (
            f"The field {name!r} ({job.case.fields[name].files[0]}) had {volume.replaced:,} NaN or "
            f"infinite voxels, now {job.options.nan:g}."
        )
    return warnings
