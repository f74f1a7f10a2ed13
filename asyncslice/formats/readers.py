"""Choosing the reader for a path. A format's library is imported when its first file comes."""

import importlib
import os
from pathlib import Path
from types import ModuleType

from asyncslice.errors import ConversionError
from asyncslice.formats.names import format_name, is_dicom, is_zarr_image
from asyncslice.formats.nifti.names import pair_files
from asyncslice.formats.scan import Scan

_MODULES = {
    "nifti": "nifti.scan",
    "nrrd": "nrrd",
    "metaimage": "metaimage",
    "mgh": "mgh",
    "zarr": "ome_zarr",
    "dicom": "dicom.reader",
}
_EXTRAS = {"pydicom": ("DICOM", "dicom"), "SimpleITK": ("MetaImage", "itk")}


def inspect(path: str | os.PathLike[str]) -> Scan:
    """Read a scan's headers, and refuse at once whatever cannot be a whole volume of numbers."""
    path = Path(path)
    scan: Scan = import_reader(_MODULES[_format(path)], path).inspect(path)
    return scan


def data_files(path: str | os.PathLike[str]) -> list[Path]:
    """Every file that holds a part of a scan, as far as can be told."""
    path = Path(path)
    kind = _format(path)
    if kind == "nifti":
        return list(dict.fromkeys(pair_files(path)))
    try:
        files: list[Path] = import_reader(_MODULES[kind], path).data_files(path)
    except ConversionError:
        return [path]  # `inspect` will report the cause.
    return files


def whole_dicom_files(folder: Path) -> list[Path]:
    """A folder's DICOM files if each is a scan by itself, as a SEG is; none if any is a slice."""
    try:
        files: list[Path] = import_reader(_MODULES["dicom"], folder).whole_files(folder)
    except ConversionError:
        return []  # `inspect` will report the cause.
    return files


def import_reader(module: str, path: Path) -> ModuleType:
    """A module of this package, or an error that says what to install for reading `path`."""
    try:
        return importlib.import_module(f"asyncslice.formats.{module}")
    except ModuleNotFoundError as error:
        library = (error.name or "").partition(".")[0]
        if library not in _EXTRAS:
            raise
        kind, extra = _EXTRAS[library]
        raise ConversionError(
            f"{path} is {kind}, which needs {library}. In your clone of asyncslice, run: "
            f'pip install ".[{extra}]"'
        ) from None


def _format(path: Path) -> str:
    kind = format_name(path.name)
    if os.path.isdir(path):  # noqa: PTH112 (this one never raises)
        is_zarr = kind == "zarr" or is_zarr_image(path, os.listdir(path))  # noqa: PTH208
        return "zarr" if is_zarr else "dicom"
    # Some scanners name their DICOM files .img.
    if kind is None or (path.suffix.lower() == ".img" and not pair_files(path)[0].exists()):
        return "dicom" if is_dicom(path) else "nifti"
    return kind
