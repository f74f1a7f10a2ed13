"""JSON files that list their cases: MONAI's datalists, and nnU-Net's key `dataset`."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from asyncslice.checks import abridged
from asyncslice.discovery.cases import Attributes
from asyncslice.discovery.description import Description, read_description
from asyncslice.discovery.listed_paths import add_listed, is_left_out, locate, names_scans
from asyncslice.discovery.names import (
    common_start,
    is_role,
    is_split_name,
    split_modality,
    without_image_role,
)
from asyncslice.discovery.pairing import Pairing
from asyncslice.discovery.table import ID_COLUMNS, clean
from asyncslice.errors import ConversionError
from asyncslice.formats.names import stem


@dataclass(frozen=True)
class _Entry:
    """One item of a section, by key in lower case."""

    section: str
    number: int
    values: dict[str, Any]

    def paths(self, key: str) -> list[str]:
        value = self.values.get(key)
        texts = value if isinstance(value, list) else [value]
        return [clean(text) for text in texts if isinstance(text, str) and clean(text)]


def read_datalist(path: Path) -> Pairing:
    """Pair the cases that a JSON file lists, in either form."""
    description = read_description(path)
    return pair_dataset_key(description) or _pair_sections(description)


def has_sections(description: Description) -> bool:
    """Tell whether the description is a datalist."""
    return bool(_entries(description))


def pair_dataset_key(description: Description) -> Pairing | None:
    """Pair the cases under nnU-Net's key `dataset`, which stands in for imagesTr and labelsTr."""
    cases = description.entries.get("dataset")
    if not isinstance(cases, dict) or not any(isinstance(case, dict) for case in cases.values()):
        return None
    entries = []
    for number, case in enumerate(cases.values(), 1):
        values = _lower_keys(case) if isinstance(case, dict) else {}
        listed = _Entry("dataset", number, {"image": values.pop("images", None), **values})
        expanded = {
            key: list(map(os.path.expandvars, listed.paths(key))) for key in ("image", "label")
        }
        entries.append(_Entry("dataset", number, listed.values | expanded))
    pairing = Pairing(
        description.path.parent, f"the nnU-Net cases in {description.path.name}", description
    )
    fields = _fields(pairing, description, entries)
    _add_entries(pairing, description, fields, list(zip(map(clean, cases), entries, strict=True)))
    return pairing


def _pair_sections(description: Description) -> Pairing:
    """Pair the entries of all sections. Each has its section, its fold and so on as attributes."""
    pairing = Pairing(description.path.parent, "a MONAI datalist", description)
    entries = _entries(description)
    fields = _fields(pairing, description, entries)
    image = "image" if "image" in fields else fields[0]
    distinct: dict[object, _Entry] = {}
    repeated = []
    for entry in entries:
        images = tuple(locate(pairing.root, text) for text in entry.paths(image))
        first = distinct.setdefault(images or (entry.section, entry.number), entry)
        if first is not entry:
            repeated.append(f"{entry.paths(image)[0]} ({first.section}, {entry.section})")
    if repeated:
        pairing.warnings.append(
            f"{description.path} lists images again: {abridged(repeated)}. Only the first entry "
            "counts."
        )
    entries = list(distinct.values())
    cases = list(zip(_choose_ids(entries, image), entries, strict=True))
    _add_entries(pairing, description, fields, cases)
    for patient, entry in cases:
        pairing.attributes[patient].setdefault("section", entry.section)
        # Where several entries name one `patient`, that key gives no ids but the person.
        if (person := entry.values.get("patient")) is not None and str(person) != patient:
            pairing.attributes[patient].setdefault("subject", str(person))
    return pairing


def fold_attributes(description: Description) -> dict[Path, Attributes]:
    """Return each image's section and fold, if a description divides its cases so."""
    entries = [entry for entry in _entries(description) if entry.paths("label")]
    has_folds = any("fold" in entry.values for entry in entries)
    if not has_folds and len({entry.section for entry in entries}) < 2:
        return {}
    return {
        locate(description.path.parent, text): {"section": entry.section}
        | _scalars(entry, ["fold"] if has_folds else [])
        for entry in reversed(entries)
        for text in entry.paths("image")[:1]
    }


def _entries(description: Description) -> list[_Entry]:
    entries = []
    for section, items in description.entries.items():
        if not isinstance(items, list):
            continue
        # The Decathlon lists its test images as bare paths.
        found = [
            _Entry(
                section, number, _lower_keys(item) if isinstance(item, dict) else {"image": item}
            )
            for number, item in enumerate(items, 1)
        ]
        has_images = any(isinstance(item, dict) for item in items) and any(
            "image" in entry.values for entry in found
        )
        if has_images or is_split_name(section):
            entries += found
    return entries


def _lower_keys(values: dict[str, Any]) -> dict[str, Any]:
    return {clean(key).lower(): value for key, value in values.items()}


def _fields(pairing: Pairing, description: Description, entries: list[_Entry]) -> list[str]:
    """Return the keys that hold paths of scans."""
    texts: dict[str, list[str]] = {}
    for entry in entries:
        for key in entry.values:
            texts.setdefault(key, []).extend(entry.paths(key))
    fields = []
    for key, found in texts.items():
        if key not in ID_COLUMNS and names_scans(pairing.root, found):
            fields.append(key)
        elif is_left_out(pairing, key, found, f"key {key!r} of {description.path}"):
            for entry in entries:
                entry.values.pop(key, None)
    if not fields:
        raise ConversionError(
            f"{description.path} lists no scans that can be read. A datalist looks like "
            '{"training": [{"image": "a.nii.gz", "label": "a_seg.nii.gz"}]}.'
        )
    return fields


def _add_entries(
    pairing: Pairing, description: Description, fields: list[str], cases: list[tuple[str, _Entry]]
) -> None:
    keys = dict.fromkeys(key for _, entry in cases for key in entry.values)
    others = [key for key in keys if key not in fields and key not in ID_COLUMNS[:2]]
    for patient, entry in cases:
        pairing.attributes[patient] = _scalars(entry, others)
        for name in fields:
            where = f"{description.path}, entry {entry.number} of {entry.section!r}, key {name!r}"
            add_listed(pairing, patient, name, entry.paths(name), where)


def _scalars(entry: _Entry, keys: list[str]) -> Attributes:
    values = {key: entry.values.get(key) for key in keys}
    # NaN is the one value that differs from itself.
    return {
        key: value if value == value else None
        for key, value in values.items()
        if not isinstance(value, list | dict)
    }


def _choose_ids(entries: list[_Entry], image: str) -> list[str]:
    """Take ids from the first place that tells all entries apart: a key, name or folder."""
    paths = [
        [PurePosixPath(text.replace("\\", "/")) for text in entry.paths(image)]
        or [PurePosixPath(f"{entry.section}_{entry.number}")]
        for entry in entries
    ]
    given = ([entry.values.get(key) for entry in entries] for key in ID_COLUMNS)
    choices = [list(map(str, ids)) for ids in given if None not in ids]
    readers: list[Callable[[list[PurePosixPath]], str]] = [
        _common_name,
        lambda files: files[0].parent.name,
        lambda files: stem(files[0].as_posix()).strip("/"),
    ]
    choices += [list(map(reader, paths)) for reader in readers]
    for ids in choices:
        if all(ids) and len(set(ids)) == len(ids) and not any(map(is_role, ids)):
            return ids
    return choices[-1]


def _common_name(files: list[PurePosixPath]) -> str:
    """Return the name of one file, or what the names of several channels begin with."""
    names = [stem(file.name) for file in files]
    if len(set(names)) == 1:
        return names[0]
    bases = {without_image_role(split_modality(name).patient) for name in names}
    if len(bases) == 1:
        return bases.pop()
    common = common_start(names)
    return common[: max(*map(common.rfind, "-_."), 0)]
