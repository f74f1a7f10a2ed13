"""Naming classes, and the `classes` option."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from numbers import Integral
from typing import Any

from asyncslice.checks import listing, require_known, whole_number
from asyncslice.errors import UsageError
from asyncslice.sources.base import Source
from asyncslice.sources.mapped import MappedSource

ClassesOption = Mapping[Any, Any] | None


def label_field(source: Source, field: str | None = None) -> str:
    """The label field named, or else the source's first."""
    if not source.labels:
        raise UsageError(
            f"{source.name} has no label field, so no slice has foreground or classes. Convert it "
            "together with its label maps."
        )
    field = source.labels[0] if field is None else field
    require_known("label field", field, source.labels, source.name)
    return field


def class_values(source: Source, field: str, wanted: Iterable[Any] | int | str) -> list[int]:
    """The values that names, wildcards and values stand for, ascending."""
    keys = wanted if isinstance(wanted, Iterable) and not isinstance(wanted, str) else [wanted]
    return sorted({value for key in keys for value in _matches(source, field, key)})


def _matches(source: Source, field: str, key: Any) -> list[int]:
    if not isinstance(key, str):
        with suppress(UsageError):
            if abs(value := whole_number("class", key, None)) < 2**63:
                return [value]
        raise UsageError(f"A class is a name or a whole number, not {key!r}.")
    named = {int(value): name for value, name in source.class_names.get(field, {}).items()}
    found = [value for value, name in named.items() if name == key] or [
        value
        for value, name in named.items()
        if fnmatchcase(name, key) and value not in (0, source.ignore_values.get(field))
    ]
    if not found:
        known = f"its classes are {', '.join(map(repr, named.values()))}"
        raise UsageError(
            f"No class of {field!r} in {source.name} matches {key!r}: "
            f"{known if named else 'its classes have no names, so give their values'}."
        )
    return found


def map_classes(source: Source, option: ClassesOption) -> Source:
    """The source with its labels mapped: the first label field's, or those of each one named."""
    if option is None:
        return source
    if not isinstance(option, Mapping) or not option:
        raise UsageError(
            f"classes must map names or values to new values, as in {{'liver': 1}}, not {option!r}."
        )
    by_field = all(isinstance(one, Mapping) for one in option.values())
    wanted = {label_field(source, name): one for name, one in option.items()} if by_field else {}
    wanted = wanted or {label_field(source): option}
    tables = {name: _table(source, name, one) for name, one in wanted.items()}
    names = {name: _names(source, name, one) for name, one in wanted.items()}
    return MappedSource(source, tables, names)


def _table(source: Source, field: str, option: Mapping[Any, Any]) -> dict[int, int]:
    if field in source.one_hot:
        raise UsageError(
            f"{field!r} of {source.name} has a channel for each class, and classes= maps values. "
            "Pick its channels with dataset.map instead."
        )
    ignore, named = source.ignore_values.get(field), source.class_names.get(field, {}).values()
    # A name or a value is more to the point than a wildcard, and wins over one.
    exact: dict[int, Any] = {}
    loose: dict[int, Any] = {}
    for key, target in option.items():
        if not -(2**31) <= whole_number(f"classes[{key!r}]", target, None) < 2**31:
            raise UsageError(f"classes[{key!r}] must fit 32 bits, which {target} does not.")
        if target == ignore:
            raise UsageError(
                f"classes gives {key!r} the value {target}, which in {source.name} marks voxels "
                "that nobody annotated. Choose another."
            )
        if (ignore is not None and key == ignore) or (str(ignore), key) in source.class_names.get(
            field, {}
        ).items():
            raise UsageError(
                f"classes maps {key!r}, which in {source.name} marks voxels that nobody annotated "
                "and stays as it is. Leave it out, or change it in dataset.map."
            )
        keys = loose if isinstance(key, str) and key not in named else exact
        for value in _matches(source, field, key):
            if option[keys.setdefault(value, key)] != target:
                raise UsageError(
                    f"classes maps the value {value} twice, through {listing([keys[value], key])}. "
                    "Leave one out, or name that class itself."
                )
    table = {value: int(option[key]) for value, key in (loose | exact).items()}
    if table.get(0):
        raise UsageError("classes cannot give the background, 0, another value.")
    return table if ignore is None else table | {ignore: ignore}


def _names(source: Source, field: str, option: Mapping[Any, Any]) -> dict[str, str]:
    """A class is called after its keys, so that sites which are mapped alike agree."""
    old = source.class_names.get(field, {})
    parts: dict[int, list[str]] = {}
    for key, target in option.items():
        name = old.get(str(key)) if isinstance(key, Integral) else key
        if name and target:
            parts.setdefault(int(target), []).append(name)
    names = {value: "+".join(its_parts) for value, its_parts in parts.items()}
    for value in (0, source.ignore_values.get(field, 0)):
        if str(value) in old:
            names[value] = old[str(value)]
    return {str(value): names[value] for value in sorted(names)}
