"""Choosing the reader for a path. A format's library is imported when its first file comes."""

import importlib
import os
from pathlib import Path
from types import ModuleType

from asyncslice.errors import ConversionError
from asyncslice.formats.names import format_name, holds_dicom, is_dicom, is_zarr_image, pair_files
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
    try:
        kind = _format(path)
        if kind in ("nifti", "mgh"):
            files = list(pair_files(path))
        elif kind in ("nrrd", "metaimage"):
            files = [path, import_reader(kind, path).read_header(path).data_path]
        elif kind == "dicom":
            files = import_reader(_MODULES[kind], path).data_files(path)
        else:
            files = inspect(path).files
    except ConversionError:
        return [path]  # `inspect` will report the cause.
    return list(dict.fromkeys(files))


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
    if os.path.isdir(path):  # noqa: PTH112 (os.path's never raises)
        return "zarr" if kind == "zarr" else _folder_format(path)
    # Some scanners name their DICOM files .img.
    if kind is None or (path.suffix.lower() == ".img" and not pair_files(path).header.exists()):
        return "dicom" if is_dicom(path) else "nifti"
    return kind


def _folder_format(path: Path) -> str:
    try:
        names = [entry.name for entry in path.iterdir()]
    except OSError as error:
        raise ConversionError(f"{path} cannot be listed: {error.strerror}.") from error
    if is_zarr_image(path, names):
        return "zarr"
    if holds_dicom(path, names) or "dicom" in map(format_name, names):
        return "dicom"
    raise ConversionError(f"{path} is a folder, but neither a DICOM series nor a Zarr image.")
