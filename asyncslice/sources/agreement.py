"""What several sources must agree on to be read as one. They come by what messages call them."""

from collections import Counter
from collections.abc import Mapping, Sequence

from asyncslice.errors import UsageError, warn
from asyncslice.sources.base import Source
from asyncslice.sources.labels import LabelField
from asyncslice.spelling import class_key
from asyncslice.statistics import ignore_value

Sources = Mapping[str, Source]


def require_same(what: str, values: Mapping[str, object], remedy: str) -> None:
    """Refuse values that differ, and show two of them with their owners."""
    (first, expected), *others = values.items()
    for title, value in others:
        if value != expected:
            raise UsageError(
                f"Cannot join datasets that differ in {what}: {first} has {expected}, and {title} "
                f"has {value}. {remedy}"
            )


def check_kinds(sources: Sources) -> None:
    """A loader either reads single slices or loads whole volumes, and orders them to suit."""

    def kind(source: Source) -> str:
        if not source.loads_volumes:
            return "a store"
        return "a loading function" if source.fields is None else "unconverted files"

    remedy = "Convert the scans with asyncslice-convert, and join the stores."
    require_same(
        "their kind of source", {title: kind(own) for title, own in sources.items()}, remedy
    )


def check_field(sources: Sources, field: str) -> None:
    """Refuse a field that differs in kind or, where that is known, in its number of channels."""

    def kind(labels: LabelField | None) -> str:
        if labels is None or not labels.one_hot:
            return "a label map" if labels else "an image"
        background = labels.one_hot.index(0) if 0 in labels.one_hot else None
        return f"a channel for each class, with the background in channel {background}"

    require_same(
        f"what {field!r} is",
        {title: kind(source.labels.get(field)) for title, source in sources.items()},
        "Convert them with the same --label, from masks that are saved in the same form.",
    )
    require_same(
        f"the number of channels of {field!r}",
        {title: source.channels.get(field) for title, source in sources.items()},
        "Convert each with --field for the channels that all have.",
    )


def shared_channel_names(sources: Sources, field: str, is_wanted: bool) -> Sequence[str]:
    """Return the channels' names, or none if they differ, lest a rule catch the wrong one."""
    named = {title: source.channel_names.get(field, ()) for title, source in sources.items()}
    named = {title: list(names) for title, names in named.items() if names}
    spellings = {tuple(name.casefold() for name in names) for names in named.values()}
    if len(spellings) <= 1:
        return next(iter(named.values()), [])
    places = {pair for names in spellings for pair in enumerate(names)}
    if len({name for _, name in places}) < len(places):
        remedy = "Convert each with one --field a channel, in the same order."
        require_same(f"the order of the channels of {field!r}", named, remedy)
    if is_wanted:
        shown = " and ".join(f"{names} in {title}" for title, names in named.items())
        warn(f"The channels of {field!r} are {shown}. They are joined by position, without names.")
    return []


def shared_ignore_value(parts: Sequence[LabelField]) -> int | None:
    """Return the first ignore value that is a class in no source, or a new one, or None."""
    candidates = dict.fromkeys(part.ignore for part in parts if part.ignore is not None)
    for value in candidates:
        others = (part for part in parts if part.ignore != value)
        if not any(value in part.class_names or part.may_hold(value) for part in others):
            return value
    taken = (value for part in parts for value in (*part.values(), *part.classes))
    return ignore_value(taken) if candidates else None


def shared_class_names(parts: Mapping[str, LabelField], ignore: int | None) -> dict[int, str]:
    """Return each value's first name. Names and values must pair up, unless `classes=` chose.

    Args:
        ignore: The value that takes the place of each source's own ignore value.
    """
    remedy = (
        "Open each with classes=, as in SliceDataset(path, classes={'liver': 1, 'spleen': 2}), so "
        "that a class has the same value in all."
    )
    unnamed = "Unnamed classes go by their values, as in classes={1: 1, 2: 2}."
    names: dict[int, dict[str, str]] = {}
    values: dict[str, dict[str, int]] = {}
    unchecked: dict[int, str] = {}
    for title, part in parts.items():
        spellings = _spelling_keys(part)
        for value, name in part.class_names.items():
            if ignore is not None and value == part.ignore:
                unchecked.setdefault(ignore, name)
            elif value == 0:
                unchecked.setdefault(value, name)
            else:
                names.setdefault(value, {})[title] = name
                values.setdefault(spellings.get(name, name), {}).setdefault(title, value)
    for value, by_title in names.items():
        what = f"the class {value} of {part.name!r}"
        shown = {title: repr(name) for title, name in by_title.items()}
        chosen = all(parts[title].is_mapped for title in by_title)
        if not chosen and len({*map(class_key, by_title.values())}) > 1:
            require_same(what, shown, remedy)
        for title, part in parts.items():
            if title not in by_title and not part.is_mapped and part.has_class(value):
                require_same(what, shown | {title: "no name"}, f"{remedy} {unnamed}")
    for name, its_values in values.items():
        require_same(f"the value of the class {name!r}", its_values, remedy)
    shared = unchecked | {value: next(iter(by_title.values())) for value, by_title in names.items()}
    return dict(sorted(shared.items()))


def _spelling_keys(labels: LabelField) -> dict[str, str]:
    """Return each class name's `class_key`, unless the source tells two of its spellings apart."""
    keys = {name: class_key(name) for name in labels.class_names.values()}
    counts = Counter(keys.values())
    return {name: key for name, key in keys.items() if counts[key] == 1}
