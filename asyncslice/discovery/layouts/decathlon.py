"""The Medical Segmentation Decathlon and nnU-Net: imagesTr, labelsTr and dataset.json."""

import re
import shlex
from pathlib import Path

from asyncslice.checks import abridged
from asyncslice.discovery.datalist import fold_attributes, pair_dataset_key
from asyncslice.discovery.description import DESCRIPTION_NAME, Description, read_description
from asyncslice.discovery.layouts.flat import names_in, pair_by_name
from asyncslice.discovery.names import split_channel_number
from asyncslice.discovery.pairing import Pairing
from asyncslice.discovery.walk import unwrapped, walk
from asyncslice.errors import ConversionError

# AMOS also has imagesVa.
_SPLIT = re.compile("images(tr|ts|val?)", re.IGNORECASE)


def pair_listed_cases(root: Path) -> Pairing | None:
    """Pair the cases that a dataset.json lists under nnU-Net's key `dataset`, if any."""
    try:
        description = read_description(root / DESCRIPTION_NAME)
    except ConversionError:
        return None  # Whoever needs the file's names will report this.
    return pair_dataset_key(description)


def pair_decathlon(root: Path, files: list[Path]) -> Pairing | None:
    """Pair the training set, if there is an imagesTr."""
    if not any(len(path.parts) > 1 and path.parts[0].lower() == "imagestr" for path in files):
        return None
    folders = {path.parts[0].lower(): path.parts[0] for path in files}
    labels = names_in(folders.get("labelstr", ""), files)
    pairing = _pair(root, names_in(folders["imagestr"], files), labels, training=True)
    for name in sorted(filter(_SPLIT.fullmatch, folders.keys() - {"imagestr"})):
        kind = "test" if name == "imagests" else "validation"
        scans = [path for path in files if path.parts[0].lower() in (name, _labels_folder(name))]
        pairing.accounted.update(unwrapped(root / path) for path in scans)
        pairing.warnings.append(
            f"{folders[name]} was left out, since it is the {kind} set ({abridged(scans)}). To "
            f"convert it too, run: asyncslice-convert {shlex.quote(str(root / folders[name]))} "
            f"{kind}.zarr"
        )
    return pairing


def pair_split(folder: Path, files: list[Path]) -> Pairing | None:
    """Pair a folder such as imagesTs, if the user pointed at one, with the labels beside it."""
    if not _SPLIT.fullmatch(folder.name) or any(len(path.parts) > 1 for path in files):
        return None
    sibling = folder.with_name(_labels_folder(folder.name))
    found = (
        walk(sibling).require_complete().scans if sibling.is_dir() or sibling.is_symlink() else []
    )
    is_left_out = found and folder.name.lower() == "imagestr"
    images = names_in(folder.name, [folder.name / path for path in files])
    labels = {} if is_left_out else names_in(sibling.name, [sibling.name / path for path in found])
    pairing = _pair(folder.parent, images, labels, training=False)
    if is_left_out:
        pairing.warnings.append(
            f"{sibling.name} was left out. To have it, convert {folder.parent}."
        )
    return pairing


def _labels_folder(images: str) -> str:
    return "labels" + images[len("images") :]


def _pair(root: Path, images: dict[Path, str], labels: dict[Path, str], training: bool) -> Pairing:
    description = read_description(root / DESCRIPTION_NAME)
    pairing = Pairing(root, "Medical Segmentation Decathlon or nnU-Net", description)
    images, labels = _with_ending(description, images), _with_ending(description, labels)
    announced = str(description.entries.get("numtraining"))
    if training and labels and announced.isdecimal() and announced.lstrip("0") != str(len(labels)):
        pairing.warnings.append(
            f"dataset.json announces {announced} training cases, but labelsTr has {len(labels)}. "
            "The download may be incomplete."
        )
    count = len(description.channels)
    is_numbered = _ends_in_channels(set(images.values()), set(labels.values()), count)
    pair_by_name(pairing, images, labels, count if is_numbered else None)
    if folds := fold_attributes(description):
        blank = dict.fromkeys(next(iter(folds.values())))
        for patient in pairing.patients:
            found = (folds[path] for path in pairing.files("image", patient) if path in folds)
            pairing.attributes[patient] = dict(next(found, blank))
    return pairing


def _with_ending(description: Description, names: dict[Path, str]) -> dict[Path, str]:
    """Keep the files with nnU-Net's `file_ending`, or all if they were saved anew without it."""
    ending = str(description.entries.get("file_ending") or "").strip().lower()
    return {
        path: name for path, name in names.items() if path.name.lower().endswith(ending)
    } or names


def _ends_in_channels(images: set[str], labels: set[str], channels: int) -> bool:
    """Decide whether a closing _0001 is a channel, as in nnU-Net, or the id's, as in AMOS."""
    split = [split_channel_number(name) for name in images]
    ids, numbers = {patient for patient, _ in split}, {number for _, number in split}
    if labels:
        return len(ids & labels) > len(images & labels)
    return "0000" in numbers and (len(ids) > 1 or len(numbers) <= max(channels, 1))
