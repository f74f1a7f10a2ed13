"""Reading one field of one patient onto the stored grid."""

from dataclasses import dataclass

import numpy as np

from asyncslice.alignment.inspection import FieldInfo, PlacedScan, describe_field, place_files
from asyncslice.alignment.labels import integer_labels, paint_mask, scaled
from asyncslice.alignment.options import ReadOptions
from asyncslice.alignment.orientation import orient_grid, reorient
from asyncslice.discovery.cases import Case
from asyncslice.errors import ConversionError
from asyncslice.formats.nifti.scan import open_scan
from asyncslice.grid import Array


@dataclass(frozen=True)
class Volume:
    """One field of one patient. A value is `voxels * slope + intercept`.

    Attributes:
        voxels: (c, z, y, x) on the stored grid. Often a flipped or transposed view.
        replaced: How many voxels were NaN or infinite before the option `nan` replaced them.
        overlap: How many times a class's mask covered a voxel of an earlier class.
    """

    voxels: Array
    slope: float = 1.0
    intercept: float = 0.0
    replaced: int = 0
    overlap: int = 0


def load_field(case: Case, name: str, options: ReadOptions) -> Volume:
    """Read a field's files, aligned with the patient's image and oriented."""
    source = case.fields[name]
    image = open_scan(case.reference)
    geometry = orient_grid(image, options.orient)
    files = place_files(source, image, geometry, options)
    info = describe_field(source, [file.scan for file in files], options)
    shape = (info.channels, *geometry.shape[::-1])
    try:
        if source.classes:
            return _merge_masks(files, source.classes, np.zeros(shape, info.dtype), name, options)
        if source.is_label:
            return _load_labels(files, name, options)
        return _load_image(files, info, shape, options)
    except MemoryError as error:
        raise ConversionError(
            f"{files[0].scan.path} does not fit in memory: loading it takes up to "
            f"{info.peak_bytes / 2**30:.1f} GiB. Use fewer workers, or a larger machine."
        ) from error


def _load_image(
    files: list[PlacedScan], info: FieldInfo, shape: tuple[int, ...], options: ReadOptions
) -> Volume:
    def is_as_stored(file: PlacedScan) -> bool:
        return (file.scan.slope, file.scan.intercept) == (info.slope, info.intercept)

    if len(files) == 1 and is_as_stored(files[0]):
        voxels = reorient(files[0].scan.read(), files[0].orientation)
    else:
        voxels, first = np.empty(shape, info.dtype), 0
        for file in files:
            part = reorient(file.scan.read(), file.orientation)
            for channel, z in np.ndindex(part.shape[:2]):
                raw = part[channel, z]
                with np.errstate(over="ignore", invalid="ignore"):
                    voxels[first + channel, z] = (
                        raw if is_as_stored(file) else scaled(raw, file.scan)
                    )
            first += len(part)
    replaced = 0
    if options.nan is not None and voxels.dtype.kind == "f":
        for index in np.ndindex(voxels.shape[:2]):
            nonfinite = ~np.isfinite(voxels[index])
            replaced += int(np.count_nonzero(nonfinite))
            voxels[index][nonfinite] = options.nan
    return Volume(voxels, info.slope, info.intercept, replaced)


def _load_labels(files: list[PlacedScan], name: str, options: ReadOptions) -> Volume:
    parts = [_read_labels(file, name, options) for file in files]
    if len(parts) == 1:
        return parts[0]
    voxels = np.concatenate([part.voxels for part in parts])
    return Volume(voxels, replaced=sum(part.replaced for part in parts))


def _merge_masks(
    files: list[PlacedScan], values: tuple[int, ...], voxels: Array, name: str, options: ReadOptions
) -> Volume:
    replaced = overlap = 0
    for file, value in zip(files, values, strict=True):
        mask = _read_labels(file, name, options)
        replaced += mask.replaced
        overlap += paint_mask(voxels, mask.voxels, value, file.scan)
    return Volume(voxels, replaced=replaced, overlap=overlap)


def _read_labels(file: PlacedScan, name: str, options: ReadOptions) -> Volume:
    labels, replaced = integer_labels(file.scan.read(), file.scan, name, options.nan)
    return Volume(reorient(labels, file.orientation), replaced=replaced)
