"""Warning of the scans that a conversion leaves out, or takes twice."""

import os
from functools import cache
from pathlib import Path

from asyncslice.checks import abridged, counted
from asyncslice.discovery.names import RESLICED
from asyncslice.discovery.pairing import Pairing
from asyncslice.discovery.walk import Listing, unwrapped, walk
from asyncslice.errors import ConversionError
from asyncslice.formats.names import format_name, pair_files, stem

# Scans outside a list's own folder are compared with what lies this near to them.
_NEARBY = 2


def left_out(pairing: Pairing, listing: Listing) -> list[Path]:
    """The scans of a listing that are neither in use nor already named in a warning."""
    used = {os.path.normpath(path) for path in pairing.accounted}
    # A DICOM folder is in use if one of its files is.
    files = map(Path, used if listing.dicom else ())
    holders = {
        str(file.parent)
        for file in files
        if format_name(file.name) in (None, "dicom") and file.is_file()
    }

    def is_used(scan: Path) -> bool:
        path = os.path.normpath(listing.root / scan)
        if path in used or (scan in listing.dicom and path in holders):
            return True
        # A list may name the other half of a pair, or the scan in a wrapper.
        return not used.isdisjoint(map(str, pair_files(unwrapped(Path(path)))))

    return [scan for scan in listing.scans if not is_used(scan)]


def warn_of_left_out(pairing: Pairing, listing: Listing, remedy: str) -> None:
    """Count and name whatever looks like a scan and is not in use."""
    root = listing.root
    unreadable = [path for path in listing.unreadable if root / path not in pairing.accounted]
    to_nifti = "To use such a scan, convert it to NIfTI."
    for paths, noun, why, advice in (
        (left_out(pairing, listing), "scan", "", remedy),
        (unreadable, "file", " in a format that cannot be read", to_nifti),
        (listing.archives, "archive", "", "Unpack those that hold scans."),
    ):
        if paths:
            pairing.warnings.append(
                f"Left out {counted(len(paths), noun)} of {root}{why}: {abridged(paths)}. {advice}"
            )
    pairing.warnings += [f"Scans may be out of sight. {text}" for text in listing.problems[:1]]


def warn_of_unlisted(pairing: Pairing, list_file: Path) -> None:
    """Count the scans that lie about as the listed ones do, but that no row or entry names."""
    folders = {Path(os.path.normpath(path.parent)) for path in pairing.accounted}
    inside = {folder for folder in folders if folder.is_relative_to(list_file.parent)}
    outside = folders - inside
    groups = {list_file.parent: inside}
    if len({folder.anchor for folder in outside}) == 1:
        top = Path(os.path.commonpath(list(outside)))
        is_near = top != top.parent and _depth(top, outside) <= _NEARBY
        if is_near and not list_file.parent.is_relative_to(top):
            groups[top], outside = outside, set()
    groups |= {folder: {folder} for folder in sorted(outside)}
    for top, below in groups.items():
        if below and top.is_dir():
            look_around(pairing, top, f"{list_file.name} does not list them.", _depth(top, below))


def look_around(pairing: Pairing, folder: Path, remedy: str, depth: int | None = None) -> None:
    """Warn of the scans in a folder that the conversion itself has no need to walk."""
    try:
        warn_of_left_out(pairing, walk(folder, depth), remedy)
    except ConversionError as error:
        pairing.warnings.append(f"The scans that are left out cannot be counted. {error}")


def warn_of_copies(pairing: Pairing) -> None:
    """Name the images that repeat another: resliced by dcm2niix, or reached through a link."""
    real = cache(Path.resolve)
    resliced, linked = [], []
    for name in pairing.fields:
        files = sorted(set(pairing.files(name)), key=str)
        stems = {(path.parent, stem(path.name)) for path in files}
        first: dict[tuple[Path, str], Path] = {}
        for path in files:
            match = RESLICED.fullmatch(stem(path.name))
            if match and (path.parent, match[1]) in stems:
                resliced.append(path.name)
            if first.setdefault((real(path.parent), path.name), path) != path:
                linked.append(path)
    if resliced:
        pairing.warnings.append(
            f"These look like dcm2niix's resliced copies of other scans: {abridged(resliced)}. "
            "Each is a patient of its own. Keep one file of each scan."
        )
    if linked:
        pairing.warnings.append(
            f"These scans are taken twice, since a link leads to their folder: {abridged(linked)}. "
            "Remove the link."
        )


def _depth(top: Path, folders: set[Path]) -> int:
    return max(len(folder.parts) for folder in folders) - len(top.parts)
