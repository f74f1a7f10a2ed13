"""What the names of files and folders tell."""

import os
import re
from typing import NamedTuple

from asyncslice.formats.names import extension

_SEPARATORS = "-_. "
_LABEL_WORDS = (
    r"(?:segmentation|segm?|ma?sk|label|labelmap|lbl|gt|ground[-_ ]?truth|truth|annotation)s?"
)
_LIKELY_LABEL_WORDS = r"(?:contour|roi|voi|manual|[gcp]tv|dseg|(?:rt)?struct|delineation)s?"
_SPLIT_WORDS = r"(?:train(?:ing)?|test(?:ing)?|val(?:id(?:ation)?)?)(?:data|set)?"
_IMAGE_WORDS = r"(?:image|imaging|img|volume|vol|scan|data|raw|orig|ct|mri?)s?"
_MODALITY_WORDS = (
    r"t1(?:w|n|c|ce|gd)?|t2(?:w|f|star)?|flair|pd|dwi|adc|hbv|swi|ct|cta|ctres|pet|pt|suv"
)
# A word that says when a scan was taken.
SESSION = re.compile(
    r"(?<![^\W_])(?:ses-[^\W_]+|baseline|follow-?up\d*|(?:19|20)\d\d-?[01]\d-?[0-3]\d"
    r"|(?:ses|session|visit|tp|timepoint|time|week|month|year|day|fu)[-_]?\d+)(?![^\W_])",
    re.IGNORECASE,
)
# A word for a group of patients.
SITE = re.compile(r"(site|cent(er|re)|hospital|vendor|cohort|batch|fold)(?![a-z])", re.I)
# The name of a copy that dcm2niix has resliced, with that of its original as the group.
RESLICED = re.compile(r"(.+?)(?:_(?:Tilt|Eq|Crop))+(?:_\d+)(?:_(?:Tilt|Eq|Crop)_\d+)*")


class SplitName(NamedTuple):
    """A file's name as a patient's id and a suffix, such as a channel, which may be empty."""

    patient: str
    suffix: str = ""


def stem_with_role(name: str) -> str:
    """Return a name without its extension, but with the role in "p1.seg.nrrd"."""
    ending = extension(name)
    return name.removesuffix(ending) + (".seg" if ending.lower().startswith(".seg.") else "")


def is_split_name(name: str) -> bool:
    """Tell whether a name has a word for a part of a dataset, such as "training"."""
    return _has_word(name, _SPLIT_WORDS)


def may_be_label_name(name: str) -> bool:
    """Tell whether a name has a word that label maps often have, and images sometimes."""
    return _has_word(name, f"{_LABEL_WORDS}|{_LIKELY_LABEL_WORDS}")


def is_label_name(name: str) -> bool:
    """Tell whether one of a name's words says that it is a label map."""
    return _has_word(name, _LABEL_WORDS)


def is_image_name(name: str) -> bool:
    """Tell whether a name's words say that it is an image, and none that it is a label map."""
    return _has_word(name, _IMAGE_WORDS) and not is_label_name(name)


def is_role(name: str) -> bool:
    """Tell whether a name, such as "ct" or "seg", says only what a file is and not whose."""
    words = f"{_LABEL_WORDS}|{_IMAGE_WORDS}|{_MODALITY_WORDS}"
    return re.fullmatch(words, name, re.IGNORECASE) is not None


def without_label_role(name: str) -> str:
    """Return the id in "p1_seg", "p1-Segmentation-label" or "mask-3"; any other name as it is."""
    return _without_role(name, rf"{_LABEL_WORDS}(?:[{_SEPARATORS}]+{_LABEL_WORDS})*")


def without_image_role(name: str) -> str:
    """Return the id in "p1_img" or "volume-3"; any other name as it is."""
    return _without_role(name, _IMAGE_WORDS)


def split_modality(name: str) -> SplitName:
    """Split "p1_T2" into "p1" and "t2". The suffix is empty if it is no modality."""
    match = re.fullmatch(rf"(?:(.*?)[{_SEPARATORS}]+)?({_MODALITY_WORDS})", name, re.IGNORECASE)
    return SplitName(match[1] or "", match[2].lower()) if match else SplitName(name)


def split_channel_number(name: str) -> SplitName:
    """Split nnU-Net's "case_7_0001" into "case_7" and "0001"."""
    match = re.fullmatch(r"(.+)_(\d{4})", name)
    return SplitName(match[1], match[2]) if match else SplitName(name)


def split_last_word(name: str) -> SplitName:
    """Split "p1_liver" into "p1" and "liver". The suffix is empty if it is no word."""
    match = re.fullmatch(r"(.+)[-_]([^\W\d_][^\W_]*)", name)
    return SplitName(match[1], match[2]) if match else SplitName(name)


def without_id(name: str, patient: str) -> str:
    """Remove a patient's id from a name, if it stands there as a whole word or number."""
    if name.startswith(patient) and _is_boundary(name, len(patient)):
        name = name.removeprefix(patient)
    elif name.endswith(patient) and _is_boundary(name, len(name) - len(patient)):
        name = name.removesuffix(patient)
    return name.strip(_SEPARATORS)


def common_start(names: list[str]) -> str:
    """Return the text that all names begin with."""
    return os.path.commonprefix(names)  # noqa: RUF071 (these are no paths)


def base_names(names: set[str]) -> dict[str, str]:
    """Map each name that extends another by some words to that other: p1_gtv to p1."""
    bases = {}
    for name in names:
        cuts = [match.start() for match in re.finditer(f"[{_SEPARATORS}]", name)]
        parts = [name[:cut] for cut in cuts] + [name[cut + 1 :] for cut in cuts]
        if base := next((part for part in parts if part in names), None):
            bases[name] = base
    return bases


def _is_boundary(name: str, position: int) -> bool:
    pair = name[max(position - 1, 0) : position + 1]
    if len(pair) < 2 or position == 0 or (pair[0].islower() and pair[1].isupper()):
        return True
    return not (pair.isalpha() or pair.isdigit())


def _has_word(name: str, words: str) -> bool:
    return re.search(rf"(?<![a-z])(?:{words})(?:tr)?(?![a-z])", name, re.IGNORECASE) is not None


def _without_role(name: str, words: str) -> str:
    suffix = rf"(.+?)(?:[{_SEPARATORS}]+|(?<=\d))(?:{words})"
    prefix = rf"(?:{words})(?:[{_SEPARATORS}]+|(?=\d))(.+)"
    match = re.fullmatch(suffix, name, re.IGNORECASE) or re.fullmatch(prefix, name, re.IGNORECASE)
    return match[1] if match else name
