"""Layouts in which a file's name holds the patient's id."""

from collections import Counter, defaultdict
from collections.abc import Callable
from itertools import product
from pathlib import Path

from asyncslice.discovery.layouts.folder import AmbiguityError
from asyncslice.discovery.names import (
    SplitName,
    is_label_name,
    is_split_name,
    split_channel_number,
    split_last_word,
    split_modality,
    stem_with_role,
    without_image_role,
    without_label_role,
)
from asyncslice.discovery.pairing import Pairing
from asyncslice.formats.names import extension, stem

# Splits a name into a patient's id and a channel, which is empty if there is only one.
NameSplitter = Callable[[str], SplitName]
_SPLITTERS: list[NameSplitter] = [
    SplitName,
    split_channel_number,
    split_modality,
    lambda name: SplitName(without_image_role(name)),
]


def pair_flat_files(root: Path, files: list[Path]) -> Pairing:
    """Pair one folder of scans, among which label maps have a role in their names."""
    names = {path: stem_with_role(path.name) for path in files}
    labels = {path: name for path, name in names.items() if without_label_role(name) != name}
    images = {path: name for path, name in names.items() if path not in labels}
    if labels and images:
        ids = [without_label_role(name) for name in set(labels.values())]
        if len(set(ids)) < len(ids):
            raise AmbiguityError("a patient has more than one label map")
        return pair_by_name(
            Pairing(root, "scans and label maps, told apart by name"), images, labels
        )
    if len(set(map(is_label_name, names.values()))) > 1:
        raise AmbiguityError("some names suggest label maps, but not whose they are")
    if _look_like_channels(set(names.values())):
        raise AmbiguityError("its files could be patients, or parts of fewer patients")
    return pair_by_name(Pairing(root, "a folder of scans"), names, {})


def names_in(folder: str, files: list[Path]) -> dict[Path, str]:
    """Return the files below a folder, with their paths from there and without extension."""
    return {
        path: stem_with_role("/".join(path.parts[1:])) for path in files if path.parts[0] == folder
    }


def mark_groups(pairing: Pairing, folders: dict[str, Path]) -> None:
    """Tell patients' groups apart, which may be train and test. `folders` are by patient."""
    groups = sorted({folder.parent.as_posix() for folder in folders.values()})
    if len(groups) > 1:
        for patient, folder in folders.items():
            pairing.attributes.setdefault(patient, {})["group"] = folder.parent.as_posix()
        (pairing.warnings if any(map(is_split_name, groups)) else pairing.notes).append(
            f"The patients of all of {', '.join(groups[:6])} are taken together. To keep them "
            "apart, filter by the attribute `group`, or convert each of those folders by itself."
        )


def pair_by_name(
    pairing: Pairing, images: dict[Path, str], labels: dict[Path, str], numbered: int | None = None
) -> Pairing:
    """Pair images with label maps, splitting their names in the way that pairs the most.

    Args:
        numbered: Where names are known to end in nnU-Net's channels, how many are declared.
    """

    def count_pairs(split: NameSplitter, label_id: Callable[[str], str]) -> int:
        ids = set(map(label_id, labels.values()))
        return len([name for name in images.values() if split(name).patient in ids])

    label_ids: list[Callable[[str], str]] = [str, without_label_role]
    choices = product(_SPLITTERS if numbered is None else [split_channel_number], label_ids)
    split_name, label_id = max(choices, key=lambda choice: count_pairs(*choice))
    parsed = {path: split_name(name) for path, name in images.items()}
    declared = {f"{number:04}" for number in range(numbered or 0)}
    channels = sorted({channel for _, channel in parsed.values()} | declared)
    examples = {channel: _hint(path, patient) for path, (patient, channel) in parsed.items()}
    # A file whose name lacks the channel that all others have must not add one for everybody.
    for channel in [channel for channel in channels if channel] or [""]:
        pairing.expect("image", examples.get(channel, f"{{patient}}_{channel}"), channel)
    for path, (patient, channel) in parsed.items():
        if not channel and len(channels) > 1:
            pairing.failures[patient] = (
                f"The name of {pairing.root / path} tells no channel, unlike the other images'. "
                "Rename or remove it."
            )
        pairing.add(patient, "image", path, channel)
    if split_name is split_modality and len(channels) > 1:
        pairing.channel_names["image"] = [channel for channel in channels if channel]
    for path, name in labels.items():
        pairing.expect("label", _hint(path, label_id(name)))
        pairing.add(label_id(name), "label", path)
    return pairing


def _hint(path: Path, patient: str) -> str:
    before, found, after = stem(path.as_posix()).rpartition(patient or path.name)
    return f"{before}{{patient}}{after if found else ''}{extension(path.name)}"


def _look_like_channels(names: set[str]) -> bool:
    modalities = Counter(
        patient for patient, kind in map(split_modality, names) if patient and kind
    )
    numbers, words = _endings(names, split_channel_number), _endings(names, split_last_word)
    numbered = len(numbers) > 1 and all({"0000", "0001"} <= found for found in numbers)
    # Such as p1, p1_liver, p2 and p2_liver: most files come in sets that end in the same words.
    worded = any(
        len(found) > 1 and count > 1 and count * len(found) > len(names) / 2
        for found, count in Counter(words).items()
    )
    return numbered or worded or max(modalities.values(), default=0) > 1


def _endings(names: set[str], splitter: NameSplitter) -> list[frozenset[str]]:
    """Return, for each id, the suffixes that it occurs with."""
    endings = defaultdict(set)
    for patient, ending in map(splitter, names):
        endings[patient].add(ending)
    return [frozenset(found) for found in endings.values()]
