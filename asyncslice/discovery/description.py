"""What a dataset.json says about classes and channels."""

import os
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from asyncslice.discovery.cases import Cohort
from asyncslice.discovery.table import clean
from asyncslice.discovery.text import read_json
from asyncslice.errors import ConversionError
from asyncslice.formats.names import stem

DESCRIPTION_NAME = "dataset.json"


@dataclass(frozen=True)
class Description:
    """A dataset.json of the Decathlon or of nnU-Net, or a MONAI datalist.

    Attributes:
        entries: All that the file holds, by key in lower case.
        classes: Names by value, keyed by the value as text.
        regions: For nnU-Net's region-based training, the values of each region.
    """

    path: Path
    entries: dict[str, Any] = field(default_factory=dict)
    classes: dict[str, str] = field(default_factory=dict)
    channels: list[str] = field(default_factory=list)
    regions: dict[str, list[int]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def apply_names(cohort: Cohort, description: Description) -> None:
    """Name the classes of `label` and the channels of `image`, as the source's own file does."""
    if "label" in cohort.labels:
        _name_classes(cohort, "label", description)
    if description.channels and "image" in cohort.fields:
        cohort.channel_names.setdefault("image", description.channels)


def borrow_names(cohort: Cohort) -> None:
    """Take names from a dataset.json beside files that were paired without it."""
    try:
        description = read_description(Path(cohort.root, DESCRIPTION_NAME))
    except ConversionError as error:
        cohort.warnings.append(f"Classes and channels are left without names. {error}")
        return
    cohort.notes += description.notes
    # A field that is merged from masks has its names already.
    plain = [name for name in cohort.labels if name not in cohort.class_names]
    by_number = {f"_{number:04}": text for number, text in enumerate(description.channels)}
    for name in cohort.fields:
        files = next((case.fields[name].files for case in cohort.cases if name in case.fields), ())
        folder = Path(files[0]).parent.name.lower() if files else ""
        if name in plain and (len(plain) == 1 or name == "label" or folder.startswith("labels")):
            _name_classes(cohort, name, description)
        elif by_number and name not in cohort.labels and folder.startswith("images"):
            # The patterns may take nnU-Net's channels in any order, and into any fields.
            names = [by_number.get(stem(file)[-5:], "") for file in files]
            if all(names) or len(files) == 1:
                cohort.channel_names.setdefault(name, names if all(names) else description.channels)


def _name_classes(cohort: Cohort, name: str, description: Description) -> None:
    """Give a label field its class names, and nnU-Net's ignore class and regions."""
    if description.classes:
        cohort.class_names[name] = description.classes
    for value, text in description.classes.items():
        if text.lower() == "ignore":
            cohort.ignore_values[name] = int(value)
    if not description.regions:
        return
    cohort.regions[name] = description.regions
    if (order := description.entries.get("regions_class_order")) is not None:
        with suppress(ValueError):
            if isinstance(order, list) and len(order) == len(description.regions):
                cohort.regions_class_order[name] = [_whole("order", value) for value in order]
                return
        cohort.warnings.append(
            f"The regions_class_order of {description.path} is left out. It needs a class value "
            f"for each of the {len(description.regions)} regions."
        )


def read_description(path: Path) -> Description:
    """Read a dataset.json. A file that does not exist gives an empty description."""
    if not os.path.lexists(path):
        return Description(path)
    notes: list[str] = []
    try:
        content = read_json(path, notes)
        if isinstance(content, list) and content:
            content = {"training": content}
        if not isinstance(content, dict):
            raise ValueError("it holds no JSON object")
        entries = {clean(key).lower(): value for key, value in content.items()}
        channels = entries.get("channel_names") or entries.get("modality") or {}
        numbered = _by_number([channels] if isinstance(channels, str) else channels)
        classes = _by_number(entries.get("labels") or {})
        regions = _regions(entries.get("labels"))
    except ValueError as error:
        raise ConversionError(
            f"{path} is not a valid description of the dataset ({error}). It should hold JSON such "
            'as {"labels": {"background": 0, "liver": 1}, "channel_names": {"0": "CT"}}. Correct '
            "it, or remove it to convert without names."
        ) from error
    return Description(path, entries, classes, list(numbered.values()), regions, notes)


def _by_number(names: Any) -> dict[str, str]:
    """Return names by value, from {"1": "liver"}, nnU-Net's {"liver": 1} or a list."""
    if isinstance(names, list):
        names = {str(number): name for number, name in enumerate(names)}
    if not isinstance(names, dict):
        raise ValueError(f"{names!r:.40} is not a set of names")
    if all(
        clean(key).lstrip("-").isdigit() and isinstance(text, str) for key, text in names.items()
    ):
        found = {int(clean(key)): name for key, name in names.items()}
    else:
        # A region of several values is not a class: no voxel of the label map has it as its value.
        lone = {name: values[0] for name, values in _as_lists(names).items() if len(values) == 1}
        found = {_whole(name, value): name for name, value in lone.items()}
    return {str(value): clean(found[value]) or str(value) for value in sorted(found)}


def _regions(labels: Any) -> dict[str, list[int]]:
    """Return nnU-Net's regions. Once a label has several values, every label is a region."""
    members = _as_lists(labels) if isinstance(labels, dict) else {}
    if all(len(values) < 2 for values in members.values()):
        return {}
    regions = {
        clean(name): [_whole(name, value) for value in values] for name, values in members.items()
    }
    return {
        name: values for name, values in regions.items() if any(values) and name.lower() != "ignore"
    }


def _as_lists(labels: dict[str, Any]) -> dict[str, list[Any]]:
    return {name: value if isinstance(value, list) else [value] for name, value in labels.items()}


def _whole(name: str, value: Any) -> int:
    with suppress(ValueError, TypeError, OverflowError):
        number = float(clean(value) if isinstance(value, str) else value)
        if number.is_integer():
            return int(number)
    raise ValueError(f"{name!r} has {value!r:.40}, but a name goes with a whole number")
