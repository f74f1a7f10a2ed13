"""Listing NIfTI files, and what their names tell."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from asyncslice.errors import ConversionError
from asyncslice.formats.nifti.names import extension, pair_files

_OTHER_FORMATS = (".nrrd", ".nhdr", ".mha", ".mhd", ".mgz", ".mnc", ".dcm")
_SEPARATORS = "-_. "
_LABEL_WORDS = (
    r"(?:segmentation|segm?|ma?sk|label|labelmap|lbl|gt|ground[-_ ]?truth|truth|annotation)s?"
)
_IMAGE_WORDS = r"(?:image|imaging|img|volume|vol|scan|data|raw|orig|ct|mri?)s?"
_MODALITY_WORDS = (
    r"t1(?:w|n|c|ce|gd)?|t2(?:w|f|star)?|flair|pd|dwi|adc|hbv|swi|ct|cta|ctres|pet|pt|suv"
)


def is_other_format(name: str) -> bool:
    """Whether a name is that of a scan in a format other than NIfTI."""
    return name.lower().endswith(_OTHER_FORMATS)


def is_label_name(name: str) -> bool:
    """Whether one of a name's words says that it is a label map."""
    return _has_word(name, _LABEL_WORDS)


def is_image_name(name: str) -> bool:
    """Whether one of a name's words says that it is an image, and none that it is a label map."""
    return _has_word(name, _IMAGE_WORDS) and not is_label_name(name)


def is_role(name: str) -> bool:
    """Whether a name, such as "ct" or "seg", says only what a file is and not whose."""
    words = f"{_LABEL_WORDS}|{_IMAGE_WORDS}|{_MODALITY_WORDS}"
    return re.fullmatch(words, name, re.IGNORECASE) is not None


def without_label_role(name: str) -> str:
    """The id in "p1_seg" or "segmentation-3"; any other name as it is."""
    return _without_role(name, _LABEL_WORDS)


def without_image_role(name: str) -> str:
    """The id in "p1_img" or "volume-3"; any other name as it is."""
    return _without_role(name, _IMAGE_WORDS)


def split_modality(name: str) -> tuple[str, str]:
    """("p1", "t2") for "p1_T2". The modality is empty if the name ends with none."""
    match = re.fullmatch(rf"(?:(.*?)[{_SEPARATORS}]+)?({_MODALITY_WORDS})", name, re.IGNORECASE)
    return (match[1] or "", match[2].lower()) if match else (name, "")


def split_last_word(name: str) -> tuple[str, str]:
    """("p1", "liver") for "p1_liver". The word is empty if the name ends with none."""
    match = re.fullmatch(r"(.+)[-_]([^\W\d_][^\W_]*)", name)
    return (match[1], match[2]) if match else (name, "")


def without_id(name: str, patient: str) -> str:
    """What remains of a name without the patient's id."""
    return name.removeprefix(patient).removesuffix(patient).strip(_SEPARATORS)


def list_scans(root: Path) -> list[Path]:
    """Every scan below a folder, relative to it and sorted.

    A pair is listed by its .hdr, and a wrapped scan by its folder, whose name is the telling one.
    """
    return sorted(path.relative_to(root) for path in _walk(root, frozenset()))


def unwrapped(path: Path) -> Path:
    """The file in a wrapper, or else the path itself.

    Some archivers unpack p1.nii.gz to a folder p1.nii, with the scan in it under its former name.
    """
    if extension(path.name) and os.path.isdir(path):  # noqa: PTH112 (this one never raises)
        scans = list_scans(path)
        if len(scans) == 1:
            return unwrapped(path / scans[0])
    return path


def _walk(folder: Path, ancestors: frozenset[Path]) -> Iterator[Path]:
    real = folder.resolve()
    # Links are followed, since datasets are often assembled from them, but not in a circle.
    if real in ancestors or (ancestors and (folder / "zarr.json").exists()):
        return
    try:
        with os.scandir(folder) as entries:
            visible = [
                (entry.name, entry.is_dir())
                for entry in entries
                if not entry.name.startswith(".") and entry.name not in ("__MACOSX", "lost+found")
            ]
    except OSError as error:
        raise ConversionError(f"Cannot list the folder {folder}: {error.strerror}.") from error
    for name, is_folder in visible:
        path = folder / name
        if is_folder:
            scans = list(_walk(path, ancestors | {real}))
            yield from [path] if extension(name) and len(scans) == 1 else scans
        elif extension(name):
            header, _ = pair_files(path)
            if header == path or not header.exists():
                yield path


def _has_word(name: str, words: str) -> bool:
    return re.search(rf"(?<![a-z])(?:{words})(?:tr)?(?![a-z])", name, re.IGNORECASE) is not None


def _without_role(name: str, words: str) -> str:
    suffix = rf"(.+?)(?:[{_SEPARATORS}]+|(?<=\d))(?:{words})"
    prefix = rf"(?:{words})(?:[{_SEPARATORS}]+|(?=\d))(.+)"
    match = re.fullmatch(suffix, name, re.IGNORECASE) or re.fullmatch(prefix, name, re.IGNORECASE)
    return match[1] if match else name
