"""The Medical Segmentation Decathlon and nnU-Net: imagesTr, labelsTr and dataset.json."""

import json
import re
import shlex
from pathlib import Path
from typing import Any

from asyncslice.discovery.cases import Pairing
from asyncslice.discovery.layouts.flat import (
    Reading,
    names_in,
    note_left_out,
    numbered_channel,
    pair_by_name,
    whole_name,
)
from asyncslice.discovery.names import list_scans
from asyncslice.discovery.table import decode_unicode
from asyncslice.errors import ConversionError

_LAYOUT = "Medical Segmentation Decathlon or nnU-Net"
_SPLIT = re.compile("images(tr|ts|val?)", re.IGNORECASE)


def is_split_folder(name: str) -> bool:
    """Whether a name is imagesTr, imagesTs or, as in AMOS, imagesVa."""
    return _SPLIT.fullmatch(name) is not None


def pair_decathlon(root: Path, files: list[Path]) -> Pairing:
    """Pair the training set."""
    folders = {path.parts[0].lower(): path.parts[0] for path in files}
    pairing = Pairing(root, _LAYOUT)
    splits = sorted(filter(is_split_folder, folders))
    for name in splits:
        if name != "imagestr":
            kind = "test" if name == "imagests" else "validation"
            pairing.notes.append(
                f"{folders[name]} was left out, since it is the {kind} set. To convert it too, "
                f"run: asyncslice-convert {shlex.quote(str(root / folders[name]))} {kind}.zarr"
            )
    known = {*splits, *map(_labels_folder, splits)}
    note_left_out(pairing, [path for path in files if path.parts[0].lower() not in known])
    labels = names_in(folders.get("labelstr", ""), files)
    return _pair(pairing, names_in(folders["imagestr"], files), labels, training=True)


def pair_split(folder: Path, files: list[Path]) -> Pairing:
    """Pair the one folder of images that the user pointed at."""
    pairing = Pairing(folder.parent, _LAYOUT)
    images = names_in(folder.name, [folder.name / path for path in files])
    sibling = folder.with_name(_labels_folder(folder.name))
    found = [sibling.name / path for path in list_scans(sibling)] if sibling.is_dir() else []
    if found and folder.name.lower() == "imagestr":
        pairing.notes.append(f"{sibling.name} was left out. To have it, convert {folder.parent}.")
        found = []
    return _pair(pairing, images, names_in(sibling.name, found), training=False)


def _labels_folder(images: str) -> str:
    return "labels" + images[len("images") :]


def _pair(
    pairing: Pairing, images: dict[Path, str], labels: dict[Path, str], training: bool
) -> Pairing:
    class_names, channel_names, announced = _read_description(pairing.root / "dataset.json")
    if training and labels and announced.isdigit() and int(announced) != len(labels):
        pairing.notes.append(
            f"dataset.json announces {announced} training cases, but labelsTr has {len(labels)}. "
            "The download may be incomplete."
        )
    if class_names:
        pairing.class_names["label"] = class_names
    if channel_names:
        pairing.channel_names["image"] = channel_names
    reading = _choose_reading(set(images.values()), set(labels.values()), len(channel_names))
    declared = [f"{number:04}" for number in range(len(channel_names))]
    channels = declared if reading is numbered_channel else None
    return pair_by_name(pairing, images, labels, reading, channels)


def _choose_reading(images: set[str], labels: set[str], channels: int) -> Reading | None:
    """Whether a closing _0001 is a channel, as in nnU-Net, or part of the id, as in AMOS."""
    split = [numbered_channel(name) for name in images]
    ids, numbers = {patient for patient, _ in split}, {number for _, number in split}
    if labels:
        return numbered_channel if len(ids & labels) > len(images & labels) else None
    plausible = len(ids) > 1 or len(numbers) <= max(channels, 1)
    return numbered_channel if "0000" in numbers and plausible else whole_name


def _read_description(path: Path) -> tuple[dict[str, str], list[str], str]:
    """The names of the classes and of the channels, and the number of training cases."""
    if not path.is_file():
        return {}, [], ""
    try:
        data = path.read_bytes()
        description = json.loads(decode_unicode(data) or data.decode("cp1252"))
        entries = {key.strip().lower(): value for key, value in description.items()}
        channels = entries.get("channel_names") or entries.get("modality") or {}
        numbered = _by_number([channels] if isinstance(channels, str) else channels)
        classes = _by_number(entries.get("labels") or {})
        return classes, list(numbered.values()), str(entries.get("numtraining"))
    except (OSError, ValueError, TypeError, AttributeError) as error:
        raise ConversionError(
            f"{path} is not a valid description of the dataset ({error}). It should hold JSON such "
            'as {"labels": {"background": 0, "liver": 1}, "channel_names": {"0": "CT"}}. Correct '
            "it, or remove it to convert without names."
        ) from error


def _by_number(names: Any) -> dict[str, str]:
    """Names by value, from {"1": "liver"}, nnU-Net's {"liver": 1} or a list."""
    if isinstance(names, list):
        names = dict(enumerate(names))
    if all(
        str(key).strip().lstrip("-").isdigit() and isinstance(name, str)
        for key, name in names.items()
    ):
        found = {int(key): name for key, name in names.items()}
    else:
        regions = {
            name: value if isinstance(value, list) else [value] for name, value in names.items()
        }
        # A region of several values is not a class: no voxel of the label map has it as its value.
        found = {_whole(values[0]): name for name, values in regions.items() if len(values) == 1}
    return {str(value): found[value].strip() for value in sorted(found)}


def _whole(value: Any) -> int:
    if not float(value).is_integer():
        raise ValueError(f"{value!r} is not a whole number")
    return int(float(value))
