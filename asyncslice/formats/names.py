"""Telling scans from other files, without any format's library."""

import os
import re
import struct
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import NamedTuple

_EXTENSION = re.compile(
    r"\.(?:(?P<zarr>(?:ome\.|nii\.)?zarr)"
    r"|(?P<nifti>(?:nii|hdr|img)(?:\.gz|\.bz2|\.zst)?)"
    r"|(?P<nrrd>(?:seg\.)?(?:nrrd|nhdr))"
    r"|(?P<metaimage>mh[ad])"
    r"|(?P<mgh>mgz|mgh(?:\.gz)?)"
    r"|(?P<dicom>dcm|dicom|ima))$",
    re.IGNORECASE,
)
_UNREADABLE = (
    *(".mnc", ".mnc.gz", ".par", ".rec", ".brik", ".brik.gz", ".head", ".gipl", ".gipl.gz"),
    *(".mif", ".mif.gz", ".vtk", ".vti", ".mrc", ".tif", ".tiff", ".h5", ".hdf5", ".npy", ".npz"),
    *(".mat", ".b2nd"),
)
_ZARR_METADATA = {"zarr.json", ".zgroup", ".zarray"}
_STORE_CATALOG = "catalog.jsonl"
# An export's folder may begin with an index, a viewer or a few notes.
_SNIFFED = 8


class Pair(NamedTuple):
    """The files that hold a NIfTI scan's header and its voxels."""

    header: Path
    voxels: Path


def extension(name: str) -> str:
    """A name's extension, such as ".nii.gz", if it is that of a scan; else an empty string."""
    match = _EXTENSION.search(name)
    return match.group() if match else ""


def stem(name: str) -> str:
    """A name without its `extension`."""
    return _EXTENSION.sub("", name)


def format_name(name: str) -> str | None:
    """The format that a name's extension stands for."""
    match = _EXTENSION.search(name)
    return match.lastgroup if match else None


def is_unreadable(name: str) -> bool:
    """Whether a name is that of a scan in a format that has no reader."""
    return name.lower().endswith(_UNREADABLE)


def pair_files(path: Path) -> Pair:
    """A scan's .hdr and .img files, or its single file twice."""
    kind = extension(path.name)[:4].lower()
    return Pair(
        _sibling(path, ".hdr") if kind == ".img" else path,
        _sibling(path, ".img") if kind == ".hdr" else path,
    )


def is_scan(path: Path) -> bool:
    """Whether `inspect` takes a path. The .img of a pair is left to its .hdr."""
    if os.path.isdir(path):  # noqa: PTH112 (os.path's never raises)
        try:
            names = os.listdir(path)  # noqa: PTH208
        except OSError:
            return False
        return is_zarr_image(path, names) or holds_dicom(path, names)
    if format_name(path.name) == "nifti":
        header = pair_files(path).header
        return header == path or not header.exists()
    return bool(extension(path.name)) or is_dicom(path)


def is_zarr_image(path: Path, names: Iterable[str]) -> bool:
    """Whether a folder with these entries is one image in Zarr, and not a converted store."""
    metadata = _ZARR_METADATA.intersection(names)
    if not metadata or (path / _STORE_CATALOG).exists():
        return False
    start = read_start(path / ("zarr.json" if "zarr.json" in metadata else ".zattrs"), 1 << 20)
    return b'"multiscales"' in start or b'"bioformats2raw.layout"' in start


def is_dicom(path: Path) -> bool:
    """Whether a file's content is DICOM."""
    start = read_start(path, 132)
    if start[128:] == b"DICM":
        return True
    if len(start) < 132:
        return False
    # Without the preamble, a file begins with one of the first elements of group 2 or 8.
    group, element, length = struct.unpack_from("<HHI", start)
    is_element = length <= 256 or start[4:6] in (b"UL", b"OB", b"CS", b"DA", b"TM", b"UI")
    return group in (2, 8) and element <= 0x20 and is_element


def holds_dicom(folder: Path, names: Iterable[str]) -> bool:
    """Whether a folder with these entries directly holds DICOM files."""
    candidates = (
        folder / name
        for name in sorted(names, key=lambda name: (format_name(name) != "dicom", name))
        if format_name(name) in (None, "dicom") and name[0] != "." and name.upper() != "DICOMDIR"
    )
    return any(map(is_dicom, islice(filter(os.path.isfile, candidates), _SNIFFED)))


def _sibling(path: Path, kind: str) -> Path:
    compression = extension(path.name)[4:]
    endings = [kind + compression, kind, kind + ".gz"]
    candidates = [
        path.with_name(stem(path.name) + ending) for ending in [*endings, *map(str.upper, endings)]
    ]
    return next(filter(Path.exists, candidates), candidates[0])


def read_start(path: Path, size: int) -> bytes:
    """A file's first bytes, or none if it cannot be read. Its reader will say why."""
    try:
        if path.is_file():
            with path.open("rb", buffering=0) as file:
                return file.read(size)
    except OSError:
        pass
    return b""
