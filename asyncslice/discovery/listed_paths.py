"""The paths that a manifest or a JSON file lists."""

import os
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath

from asyncslice.discovery.names import is_role, may_be_label_name
from asyncslice.discovery.pairing import Pairing
from asyncslice.discovery.walk import unusable, unwrapped
from asyncslice.formats.names import extension, is_scan, is_unreadable

_PROBED = 20
_FILE_NAME = re.compile(r"[^/\\]\.[a-z][a-z0-9]{1,4}$", re.IGNORECASE)


def locate(folder: Path, text: str) -> Path:
    """Find a listed path, which is relative to the list's `folder` and may have either slash."""
    text = text.replace("\\", "/")
    if text.startswith("~/"):
        return Path(text).expanduser()
    # Files that came from a Mac spell accents as separate characters.
    spellings = [folder / text]
    if not text.isascii():
        spellings.append(folder / unicodedata.normalize("NFD", text))
    return next(filter(os.path.lexists, spellings), spellings[0])


def names_scans(folder: Path, texts: Sequence[str]) -> bool:
    """Tell whether some texts are paths of scans. Those of DICOM series have no extension."""
    if any(extension(text.rstrip("/\\")) for text in texts):
        return True
    paths = (locate(folder, text) for text in texts[:_PROBED] if text.strip("./\\"))
    return any(not unusable(path) and is_scan(path) for path in paths)


def is_left_out(pairing: Pairing, name: str, texts: Sequence[str], what: str) -> bool:
    """Tell whether a column or key lists scans that have no reader, and warn if so."""
    is_field = is_role(name) or may_be_label_name(name)
    for text in texts:
        if is_unreadable(text) or (is_field and _FILE_NAME.search(text)):
            pairing.warnings.append(
                f"The {what} is left out, since files such as {text} are in a format that cannot "
                "be read. To have it as a field, convert them to NIfTI."
            )
            pairing.accounted.update(pairing.root / text for text in texts)
            return True
    return False


def add_listed(pairing: Pairing, patient: str, name: str, texts: list[str], where: str) -> None:
    """Give a patient a field's files, which are listed at `where`. An empty text is a gap."""
    for channel, text in enumerate(texts or [""]):
        pairing.expect(name, "another path in the list", str(channel))
        if not text:
            pairing.leave_empty(patient, name, f"{where}: the path is missing.")
            continue
        path = unwrapped(locate(pairing.root, text))
        if problem := _problem(path, text, pairing.notes):
            pairing.accounted.add(path)
            pairing.failures[patient] = f"{where}: {problem}"
        else:
            pairing.add(patient, name, path, str(channel))


def _problem(path: Path, text: str, notes: list[str]) -> str | None:
    """Say why a listed path is no scan, if so. The list's `notes` name a guessed encoding."""
    problem = unusable(path)
    if problem and PureWindowsPath(text).drive:
        return f"{text} does not exist on this machine. Make the paths relative to the list."
    if problem and problem.endswith("does not exist."):
        hints = [] if text.isascii() else notes
        return " ".join([problem, "Paths are relative to the list's folder.", *hints])
    if not problem and not extension(path.name):
        if is_unreadable(path.name):
            return f"{path} is in a format that cannot be read. Convert it to NIfTI."
        if path.is_dir() and not is_scan(path):
            return f"{path} is a folder, but neither a DICOM series nor a Zarr image."
    return problem
