"""Argument checks that many public calls share."""

import difflib
import operator
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from asyncslice.errors import UsageError

_SHOWN = 8


def whole_number(name: str, value: Any, least: int | None = 0) -> int:
    """`value` as an int, which is at least `least`."""
    try:
        number = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        number = None
    if number is None or (least is not None and number < least):
        bound = "" if least is None else f" of at least {least}"
        raise UsageError(f"{name} must be a whole number{bound}, not {value!r}.")
    return number


def require_known(kind: str, name: Any, known: Collection[str], where: str) -> None:
    """Refuse a `name` that is not among `known`, and show those that are."""
    if name not in known:
        close = difflib.get_close_matches(str(name), list(known), 1)
        hint = f" Did you mean {close[0]!r}?" if close else ""
        raise UsageError(
            f"There is no {kind} {name!r} in {where}, which has {listing(known)}.{hint}"
        )


def abridged(items: Sequence[object], shown: int = 3) -> str:
    """The first few of `items`, and how many more there are."""
    more = f" and {len(items) - shown} more" if len(items) > shown else ""
    return ", ".join(map(str, items[:shown])) + more


def listing(items: Iterable[Any]) -> str:
    """The first few of `items`, each in quotes, for a message."""
    return abridged([repr(item) for item in items], _SHOWN) or "none"


def names(value: str | Iterable[str]) -> tuple[str, ...]:
    """One name or several, as a tuple without repeats."""
    return (value,) if isinstance(value, str) else tuple(dict.fromkeys(value))
