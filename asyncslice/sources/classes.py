"""Naming classes, and the `classes` option."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from numbers import Integral
from typing import Any

from asyncslice.checks import as_tuple, listing, require_known, whole_number
from asyncslice.errors import UsageError
from asyncslice.sources.base import Source
from asyncslice.sources.labels import LabelField
from asyncslice.sources.mapped import MappedLabels
from asyncslice.spelling import class_key

# A side is a word of its own: "kidney_L", "Left lung", "lungRight" or "RKidney".
_WORDS = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[^\W\d_A-Z]+|\d+")
_LEFT = "l lt lft lh left links linke linker li gauche izquierdo izquierda sinister sinistra sin"
_RIGHT = "r rt rgt rh right rechts rechte rechter re droit droite derecho derecha dexter dextra dx"
_SIDES = dict.fromkeys(_LEFT.split(), "left") | dict.fromkeys(_RIGHT.split(), "right")


def label_field(source: Source, field: str | None = None) -> LabelField:
    """Return the label field named, or else the source's first."""
    if not source.labels:
        raise UsageError(
            f"{source.name} has no label field, so no slice has foreground or classes. Convert it "
            "together with its label maps."
        )
    field = next(iter(source.labels)) if field is None else field
    require_known("label field", field, source.labels, source.name)
    return source.labels[field]


def class_values(labels: LabelField, wanted: Iterable[Any] | int | str) -> list[int]:
    """Return the values that names, wildcards and values stand for, ascending."""
    return sorted({value for key in as_tuple(wanted) for value in _matches(labels, key)})


def _matches(labels: LabelField, key: Any) -> list[int]:
    if not isinstance(key, str):
        with suppress(UsageError):
            if abs(value := whole_number("class", key, None)) < 2**63:
                return [value]
        raise UsageError(f"A class is a name or a whole number, not {key!r}.")
    named = labels.class_names
    found = _named_exactly(named, key) or [
        value
        for value, name in named.items()
        if (fnmatchcase(name, key) or _matches_loosely(name, key))
        and value not in (0, labels.ignore)
    ]
    if not found:
        known = f"its classes are {', '.join(map(repr, named.values()))}"
        raise UsageError(
            f"No class of {labels.name!r} in {labels.where} matches {key!r}: "
            f"{known if named else 'its classes have no names, so give their values'}."
        )
    return found


def _named_exactly(named: Mapping[int, str], key: str) -> list[int]:
    """Return the values that have a name, as it is written or else in another spelling."""
    if found := [value for value, name in named.items() if name == key]:
        return found
    similar = {value: name for value, name in named.items() if class_key(name) == class_key(key)}
    if len(set(similar.values())) > 1:
        raise UsageError(f"{key!r} may be {listing(similar.values())}. Spell it as one of those.")
    return list(similar)


def _matches_loosely(name: str, wildcard: str) -> bool:
    """Match in any case and with any separators. "rib_*" still needs one, so is no "ribcage"."""
    name, wildcard = (re.sub(r"[\s_-]+", "_", text.casefold()) for text in (name, wildcard))
    return "[" not in wildcard and fnmatchcase(name, wildcard)


def find_regions(source: Source, option: Mapping[str, Any] | bool | None) -> dict[str, list[int]]:
    """Return the classes of each region of the first label field; with True, dataset.json's."""
    if not option:
        return {}
    labels = label_field(source)
    if not isinstance(option, Mapping):
        if not labels.regions:
            raise UsageError(
                f"regions=True takes the regions of dataset.json, but {source.name} has none. "
                "They are dropped by classes=, and by concat unless all sites have the same. A "
                "store from an earlier release gains them when it is converted again. Or give "
                "them, as in regions={'whole': [1, 2, 3]}."
            )
        return {name: list(values) for name, values in labels.regions.items()}
    regions = {name: class_values(labels, wanted) for name, wanted in option.items()}
    for name, values in regions.items():
        if {0, labels.ignore}.intersection(values) or not any(map(labels.has_class, values)):
            raise UsageError(
                f"The region {name!r} must hold classes of {labels.name!r}, which are "
                f"{listing(labels.classes)}, and not {option[name]!r}."
            )
    return regions


def class_groups(
    labels: LabelField, wanted: Iterable[Any] | None, regions: Mapping[str, list[int]]
) -> list[list[int]] | None:
    """Return the sets of classes that foreground is drawn from; None if each class is one."""
    if wanted is None:
        return list(regions.values()) or None
    keys = as_tuple(wanted)
    named = [key for key in keys if isinstance(key, str) and key in regions]
    values = class_values(labels, [key for key in keys if key not in named])
    return [regions[name] for name in named] + [[value] for value in values]


def tells_sides_apart(source: Source, regions: Mapping[str, Sequence[int]]) -> bool:
    """Return whether the left and the right of some structure are different classes or regions."""
    for labels in source.labels.values():
        named: list[tuple[str, tuple[int, ...]]]
        named = [(name, (value,)) for name, value in labels.original_classes()]
        for sets in (regions, labels.regions):
            named += [(name, tuple(sorted(values))) for name, values in sets.items()]
        sides: dict[tuple[str, str], set[tuple[int, ...]]] = {}
        for name, values in named:
            for structure_and_side in _sides(name):
                sides.setdefault(structure_and_side, set()).add(values)
        for (structure, side), own in sides.items():
            right = sides.get((structure, "right"))
            if side == "left" and right and len(own | right) > 1:
                return True
    return False


def _sides(name: str) -> Iterator[tuple[str, str]]:
    """Yield each way to read a name as a structure and its side."""
    words = [word.casefold() for word in _WORDS.findall(name)]
    for place, word in enumerate(words):
        if word in _SIDES:
            yield "".join(words[:place] + words[place + 1 :]), _SIDES[word]
    for side in ("left", "right"):
        if side in (joined := "".join(words)):
            yield joined.replace(side, "", 1), side


def map_classes(source: Source, option: Mapping[Any, Any] | None) -> Source:
    """Return the source with its labels mapped: the first label field's, or each named one's."""
    if option is None:
        return source
    is_by_field = all(isinstance(mapping, Mapping) for mapping in option.values())
    mapped = {}
    for field, mapping in option.items() if is_by_field else [(None, option)]:
        labels = label_field(source, field)
        table, names = _table(labels, mapping), _names(labels, mapping)
        mapped[labels.name] = MappedLabels(labels, table, names)
    return source.with_labels(mapped)


def _table(labels: LabelField, option: Mapping[Any, Any]) -> dict[int, int]:
    field, where, ignore = labels.name, labels.where, labels.ignore
    if labels.one_hot:
        raise UsageError(
            f"{field!r} of {where} has a channel for each class, and classes= maps values. "
            "Pick its channels with dataset.map instead."
        )
    # A name or a value is more to the point than a wildcard, and wins over one.
    exact: dict[int, Any] = {}
    loose: dict[int, Any] = {}
    for key, target in option.items():
        if not -(2**31) <= whole_number(f"classes[{key!r}]", target, None) < 2**31:
            raise UsageError(f"classes[{key!r}] must fit 32 bits, which {target} does not.")
        if target == ignore:
            raise UsageError(
                f"classes gives {key!r} the value {target}, which in {where} marks voxels "
                "that nobody annotated. Choose another."
            )
        values = _matches(labels, key)
        if ignore in values:
            raise UsageError(
                f"classes maps {key!r}, which in {where} marks voxels that nobody annotated "
                "and stays as it is. Leave it out, or change it in dataset.map."
            )
        keys = (
            loose if isinstance(key, str) and not _named_exactly(labels.class_names, key) else exact
        )
        for value in values:
            if option[keys.setdefault(value, key)] != target:
                raise UsageError(
                    f"classes maps the value {value} twice, through {listing([keys[value], key])}. "
                    "Leave one out, or name that class itself."
                )
    table = {value: int(option[key]) for value, key in (loose | exact).items()}
    if table.get(0):
        raise UsageError("classes cannot give the background, 0, another value.")
    if not any(value and labels.has_class(value) for value in table):
        raise UsageError(
            f"classes maps {listing(option)}, but {field!r} of {where} has no such class, so "
            f"all labels would be 0. Its classes are {listing(labels.classes)}."
        )
    return table if ignore is None else table | {ignore: ignore}


def _names(labels: LabelField, option: Mapping[Any, Any]) -> dict[int, str]:
    """Return the new classes' names: their keys, so that sites which are mapped alike agree."""
    old = labels.class_names
    parts: dict[int, list[str]] = {}
    for key, target in option.items():
        name = old.get(int(key)) if isinstance(key, Integral) else key
        if name and target:
            parts.setdefault(int(target), []).append(name)
    names = {value: "+".join(its_parts) for value, its_parts in parts.items()}
    names |= {value: name for value, name in old.items() if value in (0, labels.ignore)}
    return dict(sorted(names.items()))
