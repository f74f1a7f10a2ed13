"""Listing the scans below a folder."""

import os
import re
import stat
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from asyncslice.errors import ConversionError
from asyncslice.formats.names import (
    extension,
    format_name,
    holds_dicom,
    is_scan,
    is_unreadable,
    is_zarr_image,
    read_start,
    stem,
)
from asyncslice.formats.readers import data_files, whole_dicom_files

DEPTH_LIMIT = 64
# Links may lead to a folder again. Beyond this many entries, and ten for each distinct one, they
# are going round.
REPEAT_LIMIT = 20_000
ARCHIVES = (".zip", ".7z", ".rar", ".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz", ".dcm.gz")
_SKIPPED = ("__MACOSX", "lost+found")
_DOCUMENT = re.compile(
    r".*\.(txt|md|rst|json|csv|tsv|xlsx|ya?ml|cfg|log|pdf|html|png|jpe?g|py|sh|bval|bvec)"
    r"|readme|licen[cs]e|changes",
    re.IGNORECASE,
)
# An unfinished download, a renamed copy, or a compression that no reader knows.
_ALMOST_A_SCAN = re.compile(
    r"\.(nii|nrrd|mha|mgz)(\.gz)?(\.(xz|zip|7z|part|crdownload|\d+)| ?\(\d+\)(\.gz)?| copy\.gz)$",
    re.IGNORECASE,
)


@dataclass
class Listing:
    """What lies below a folder. Paths are relative to `root`, and sorted.

    Attributes:
        scans: A pair is listed by its header, a wrapped scan by its wrapper, and a DICOM series or
            a Zarr image by its folder, which may be the root itself.
        dicom: The folders that hold DICOM, each with the names of its files.
        zarr_labels: The label maps inside the Zarr images.
        wrapped: By wrapper among `scans`, the scan in it.
        empty: The folders without scans.
        unreadable: What looks like a scan, but has no reader.
        archives: Packed files, which may hold scans.
        problems: Folders that cannot be listed, and broken links that may stand for one.
    """

    root: Path
    scans: list[Path] = field(default_factory=list)
    dicom: dict[Path, list[str]] = field(default_factory=dict)
    zarr_labels: list[Path] = field(default_factory=list)
    wrapped: dict[Path, Path] = field(default_factory=dict)
    empty: list[Path] = field(default_factory=list)
    unreadable: list[Path] = field(default_factory=list)
    archives: list[Path] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

    def require_complete(self) -> "Listing":
        """Return the listing, or raise if a part of the folder could not be listed."""
        if self.problems:
            more = f" There are {len(self.problems) - 1} more." if self.problems[1:] else ""
            raise ConversionError(self.problems[0] + more)
        return self

    def is_all_dicom(self) -> bool:
        """Tell whether there are scans, and all are DICOM."""
        others = (scan for scan in self.scans if scan not in self.dicom)
        return bool(self.scans) and all(map(self.is_dicom_file, others))

    def is_dicom_file(self, scan: Path) -> bool:
        """Tell whether a scan is one file of a DICOM folder."""
        return scan.parent in self.dicom and format_name(scan.name) in (None, "dicom")

    def dicom_files(self) -> list[Path]:
        """Return the files in the DICOM folders, relative to the root."""
        return [folder / name for folder, names in self.dicom.items() for name in names]


def walk(root: Path, depth: int | None = None) -> Listing:
    """List a folder, following links. With `depth`, only the scans that many folders down."""
    walker = _Walker(root, depth)
    walker.visit(Path(), ())
    listing = walker.listing
    if listing.dicom and not listing.is_all_dicom():
        split_dicom_folders(listing)
    listing.scans.sort(key=lambda path: path.parts)
    return listing


def split_dicom_folders(listing: Listing) -> None:
    """List by file the DICOM folders that hold whole scans, such as a SEG for each patient.

    A folder with one such file and nothing else, as in p1/SEG/1-1.dcm, has the telling name.
    """
    names = {stem(scan.name) for scan in listing.scans}
    crowded = {scan.parent for scan in listing.scans if scan not in listing.dicom}
    scans = []
    for scan in listing.scans:
        files = whole_dicom_files(listing.root / scan) if scan in listing.dicom else []
        if len(files) == 1 and scan.parts and scan not in crowded:
            files = files if stem(files[0].name) in names else []
        scans += sorted(scan / file.name for file in files) or [scan]
    listing.scans = scans


def unwrapped(path: Path) -> Path:
    """Return the file in a wrapper, or else the path itself.

    Some archivers unpack p1.nii.gz to a folder p1.nii, with the scan in it under its former name.
    """
    if extension(path.name) and os.path.isdir(path):  # noqa: PTH112 (this one never raises)
        scans = walk(path).scans
        if len(scans) == 1 and scans[0].parts:
            return unwrapped(path / scans[0])
    return path


def broken_link(path: Path) -> Path | None:
    """Return the path or parent of it that is a link to nothing, or leads in a loop."""
    links = filter(os.path.islink, (path, *path.parents))
    return next((link for link in links if not os.path.exists(link)), None)  # noqa: PTH110


def unusable(path: Path) -> str | None:
    """Say why a path is neither a file nor a folder, if so. A pipe would block for ever."""
    try:
        mode = path.stat().st_mode
    except ValueError:
        return f"{path} is not a valid path."
    except OSError as error:
        if link := broken_link(path):
            return (
                f"{link} is a link to a missing file or folder, {link.readlink()}. Mount or "
                "fetch that, or remove the broken link."
            )
        if isinstance(error, FileNotFoundError):
            return f"{path} does not exist."
        return f"{path} cannot be read: {error.strerror}."
    if not (stat.S_ISREG(mode) or stat.S_ISDIR(mode)):
        return f"{path} is a pipe, socket or device, not a file. Save its content to a file."
    return None


class _Entries(NamedTuple):
    files: list[str]
    folders: list[str]


class _Walker:
    """Fills a listing folder by folder, within the limits on depth and on links."""

    def __init__(self, root: Path, depth: int | None) -> None:
        self.listing = Listing(root)
        self._depth = depth
        self._seen: set[tuple[int, int]] = set()
        self._repeats_left = REPEAT_LIMIT

    def visit(self, relative: Path, ancestors: tuple[tuple[int, int], ...]) -> None:
        listing, folder = self.listing, self.listing.root / relative
        try:
            status = folder.stat()
            identity = (status.st_dev, status.st_ino or hash(folder.resolve()))
            if identity in ancestors:
                return
            with os.scandir(folder) as found:
                entries = sorted(found, key=lambda entry: entry.name)
        except OSError as error:
            listing.problems.append(
                f"The source's folder {folder} cannot be listed: {error.strerror}. Get access to "
                "it, or move it out of the source."
            )
            return
        self._check_limits(folder, identity, len(ancestors), len(entries))
        names = [entry.name for entry in entries]
        if is_zarr_image(folder, names):
            listing.scans.append(relative)
            inside = (folder / "labels").glob("[!.]*/") if "labels" in names else ()
            listing.zarr_labels += [relative / "labels" / path.name for path in inside]
            return
        zarr = _zarr_node(folder, names)
        if zarr == "array":
            listing.unreadable.append(relative)
        if zarr:
            return
        files, folders = self._sort_entries(entries)
        if holds_dicom(folder, files):
            listing.scans.append(relative)
            listing.dicom[relative] = [
                name for name in files if format_name(name) in (None, "dicom")
            ]
        # A folder below the last level is opened only to see whether it is itself a scan.
        if self._depth is not None and len(ancestors) > self._depth:
            return
        self._list_files(relative, files)
        for name in folders:
            before = len(listing.scans)
            self.visit(relative / name, (*ancestors, identity))
            if len(listing.scans) == before:
                listing.empty.append(relative / name)
            elif extension(name) and len(listing.scans) == before + 1:
                inner = listing.scans[-1]
                listing.wrapped[relative / name] = listing.wrapped.get(inner, inner)
                listing.scans[-1] = relative / name

    def _check_limits(self, folder: Path, identity: tuple[int, int], depth: int, size: int) -> None:
        if depth > DEPTH_LIMIT:
            top = folder.parents[DEPTH_LIMIT - 1]
            raise ConversionError(
                f"{top} holds folders deeper than the limit of {DEPTH_LIMIT} levels. Move it out "
                "of the source."
            )
        self._repeats_left += -(size + 1) if identity in self._seen else 10 * (size + 1)
        self._seen.add(identity)
        if self._repeats_left < 0:
            raise ConversionError(
                f"The folders of {self.listing.root} link to each other, so that the same files "
                f"come up over and over, as in {folder}. Remove those links."
            )

    def _sort_entries(self, entries: list[os.DirEntry[str]]) -> _Entries:
        """Part files from folders. A bad file with a scan's name counts, and fails when used."""
        files, folders = [], []
        for entry in entries:
            if entry.name.startswith(".") or entry.name in _SKIPPED:
                continue
            try:
                is_folder, is_file = entry.is_dir(), entry.is_file()
            except OSError:
                is_folder = is_file = False
            if is_folder:
                folders.append(entry.name)
            elif is_file or format_name(entry.name) not in (None, "dicom"):
                files.append(entry.name)
            elif not (os.path.exists(entry.path) or _DOCUMENT.fullmatch(entry.name)):  # noqa: PTH110
                self.listing.problems.append(unusable(Path(entry.path)) or entry.path)
        return _Entries(files, folders)

    def _list_files(self, relative: Path, names: list[str]) -> None:
        listing, folder = self.listing, self.listing.root / relative
        headers = [name for name in names if name.lower().endswith((".mhd", ".nhdr"))]
        # Voxels in a .raw file are no scan by their name, but those in an .img would pass for one.
        detached = set()
        if any(name.lower().endswith(".img") for name in names):
            usable = (folder / header for header in headers if not unusable(folder / header))
            detached = {file.name for header in usable for file in data_files(header)}
        for name in names:
            kind, lower = format_name(name), name.lower()
            if kind is None:
                orphan = not headers and lower.endswith((".raw", ".zraw", ".raw.gz"))
                if orphan or is_unreadable(name) or _ALMOST_A_SCAN.search(name):
                    listing.unreadable.append(relative / name)
                elif lower.endswith(ARCHIVES):
                    listing.archives.append(relative / name)
            elif kind == "dicom":
                if relative not in listing.dicom:
                    listing.unreadable.append(relative / name)
            elif ".img" not in lower or (name not in detached and is_scan(folder / name)):
                listing.scans.append(relative / name)


def _zarr_node(folder: Path, names: list[str]) -> str | None:
    """Return "store" for a converted store and "array" for a Zarr array, which hold no scans."""
    if ".zarray" in names:
        return "array"
    if "zarr.json" not in names:
        return None
    start = read_start(folder / "zarr.json", 2**16)
    if "catalog.jsonl" in names or b'"asyncslice"' in start or not start:
        return "store"
    return "array" if b'"chunk_grid"' in start else None
