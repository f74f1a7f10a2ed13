"""One DICOM file, or a folder of one series, as a pattern or a manifest names it."""

import os
from bisect import bisect
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

from asyncslice.checks import listing
from asyncslice.errors import ConversionError
from asyncslice.formats.dicom.instance import Instance, read_instance
from asyncslice.formats.dicom.series import ANNOTATIONS, Series, dicom_files, find_series
from asyncslice.formats.names import format_name
from asyncslice.formats.scan import Scan
from asyncslice.formats.stream import Stamp, file_stamp

_NEIGHBOURS = 3


def inspect(path: Path) -> Scan:
    """Read the headers of a file, or of a folder's images, or failing those of its one mask."""
    if not path.is_dir():
        return _inspect_file(path)
    found = find_series(_entries(path), _read_once)
    if not found:
        raise ConversionError(f"{path} holds no DICOM file.")
    chosen = (
        [series for series in found if series.kind in ("image", "unknown")]
        or [series for series in found if series.kind in ANNOTATIONS]
        or found
    )
    for series in chosen:
        if series.kind == "unknown":
            series.scan()
    if len(chosen) > 1:
        raise ConversionError(
            f"{path} holds {len(chosen)} series: {listing(map(str, chosen))}. Put each into a "
            "folder of its own, or convert the DICOM files alone and choose with --series."
        )
    masks = (series.path for series in found if series.kind in ANNOTATIONS and series not in chosen)
    scan = replace(chosen[0].scan(path), attached=tuple(masks))
    if any(series.kind == "picture" for series in found):
        scan.warnings["picture"] = f"A reference picture among the slices of {path} is left out."
    return scan


def data_files(path: Path) -> list[Path]:
    """A folder's DICOM files, or the one file."""
    return dicom_files(_entries(path)) if path.is_dir() else [path]


def whole_files(folder: Path) -> list[Path]:
    """The SEG, RTSTRUCT and multi-frame files of a folder that has no single slices."""
    files = []
    for path in dicom_files(_entries(folder)):
        instance = _read_once(path)
        if instance.kind == "image" and len(instance.frames) == 1:
            return []
        if instance.kind in (*ANNOTATIONS, "image", "dose", "unknown"):
            files.append(path)
    return files


def _inspect_file(path: Path) -> Scan:
    if path.name.upper() == "DICOMDIR":
        raise ConversionError(f"{path} is only an index. Name its folder instead.")
    instance = _read_once(path)
    scan = Series([instance]).scan()
    if instance.kind == "image" and len(instance.frames) == 1 and _has_neighbour(instance):
        scan.warnings["one slice"] = (
            f"{path} is one slice of a series, and is read alone. For the volume, name its folder."
        )
    return scan


def _has_neighbour(instance: Instance) -> bool:
    """Whether a file with a name near its own is another slice of its series."""
    folder = instance.path.parent
    files = _sorted_entries(folder, file_stamp(folder))
    place = bisect(files, instance.path)
    others = map(_read_once, files[max(place - _NEIGHBOURS, 0) : place + _NEIGHBOURS])
    return any(
        other.series == instance.series
        and [frame.position for frame in other.frames] not in ([], [instance.frames[0].position])
        for other in others
    )


@lru_cache(maxsize=8)
def _sorted_entries(folder: Path, stamp: Stamp) -> list[Path]:
    return sorted(_entries(folder))


def _entries(folder: Path) -> list[Path]:
    try:
        with os.scandir(folder) as entries:
            return [
                folder / entry.name
                for entry in entries
                if entry.name[0] != "." and format_name(entry.name) in (None, "dicom")
                if not entry.is_dir()
            ]
    except OSError as error:
        raise ConversionError(f"{folder} cannot be listed: {error.strerror}.") from error


def _read_once(path: Path) -> Instance:
    """A file's header, cached because a patient's first image is inspected for each field."""
    return _read_cached(path, file_stamp(path))


@lru_cache(maxsize=8192)
def _read_cached(path: Path, stamp: Stamp) -> Instance:
    return read_instance(path)
