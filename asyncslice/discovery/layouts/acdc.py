"""ACDC: a folder per person, with a cine series and its two annotated frames."""

import re
from pathlib import Path

from asyncslice.discovery.cases import Pairing
from asyncslice.discovery.layouts.flat import note_groups, note_left_out, pair_by_name
from asyncslice.formats.nifti.names import stem

_FRAME, _LABEL, _SERIES = r"_frame\d+", r"_frame\d+_gt", "_4d"


def is_acdc(files: list[Path]) -> bool:
    """Whether there are frames, and nothing but them, their label maps and their series."""
    known = _named(files, f"{_FRAME}|{_LABEL}|{_SERIES}")
    return len(known) == len(files) and bool(_named(files, _FRAME))


def pair_acdc(root: Path, files: list[Path]) -> Pairing:
    """Each frame is a patient, and its attribute `subject` names the person."""
    pairing = Pairing(root, "ACDC, with a patient per frame")
    frames = _named(files, _FRAME)
    pairing.attributes = {name: {"subject": path.parent.name} for path, name in frames.items()}
    pairing.notes.append(
        "Each frame is a patient. To keep a person's frames together, split the dataset with "
        'group_by="subject".'
    )
    note_groups(pairing, [path.parent for path in files])
    note_left_out(pairing, list(_named(files, _SERIES)))
    return pair_by_name(pairing, frames, _named(files, _LABEL))


def _named(files: list[Path], ending: str) -> dict[Path, str]:
    """The files whose name is their folder's and then this ending."""
    return {
        path: stem(path.name)
        for path in files
        if re.fullmatch(f"{re.escape(path.parent.name)}(?:{ending})", stem(path.name))
    }
