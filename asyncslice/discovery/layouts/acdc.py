"""ACDC: a folder per person, with a cine series and its two annotated frames."""

import re
from pathlib import Path

from asyncslice.discovery.frames import frame_id
from asyncslice.discovery.layouts.flat import mark_groups, pair_by_name
from asyncslice.discovery.pairing import Pairing
from asyncslice.errors import ConversionError
from asyncslice.formats.names import stem
from asyncslice.formats.readers import inspect

_FRAME, _LABEL, _SERIES = r"_frame\d+", r"_frame\d+_gt", "_4d"


def pair_acdc(root: Path, files: list[Path], by_frame: bool) -> Pairing | None:
    """Make a patient of each annotated frame, or `by_frame` of each frame of the series."""
    frames = _named(files, _FRAME)
    if not frames or len(_named(files, f"{_FRAME}|{_LABEL}|{_SERIES}")) < len(files):
        return None
    pairing = Pairing(root, "ACDC, with a patient per frame")
    if by_frame and _named(files, _SERIES):
        folders = _add_series(pairing, files)
    else:
        pair_by_name(pairing, frames, _named(files, _LABEL))
        folders = {name: path.parent for path, name in frames.items()}
    for patient, folder in folders.items():
        pairing.attributes.setdefault(patient, {})["subject"] = folder.name
    pairing.notes.append(
        "Each frame is a patient. Splits keep a person's together, by its `subject`."
    )
    mark_groups(pairing, folders)
    return pairing


def _add_series(pairing: Pairing, files: list[Path]) -> dict[str, Path]:
    """Give the annotated frames their label maps, and return each patient's folder."""
    folders = {}
    pairing.expect("image", "the _4d series")
    for path, name in _named(files, _SERIES).items():
        try:
            count = inspect(pairing.root / path).channels
        except ConversionError as error:
            pairing.failures[name] = str(error)
            continue
        for frame in range(count):
            patient = frame_id(name, frame)
            pairing.add(patient, "image", path)
            pairing.frames[patient] = frame
            pairing.attributes[patient] = {"frame": frame}
            folders[patient] = path.parent
    for path, name in _named(files, _LABEL).items():
        # ACDC counts its frames from 1.
        frame = int(name.removesuffix("_gt").rpartition("_frame")[2]) - 1
        pairing.expect("label", "a _gt file for this frame")
        pairing.add(frame_id(path.parent.name + _SERIES, frame), "label", path)
    # These are copies of frames of the series.
    held = set(folders.values())
    copies = (path for path in _named(files, _FRAME) if path.parent in held)
    pairing.accounted.update(pairing.root / path for path in copies)
    return folders


def _named(files: list[Path], ending: str) -> dict[Path, str]:
    """Return the files whose name is their folder's and then this ending."""
    return {
        path: stem(path.name)
        for path in files
        if re.fullmatch(f"{re.escape(path.parent.name)}(?:{ending})", stem(path.name))
    }
