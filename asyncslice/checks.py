"""Argument checks that many public calls share."""

import difflib
import operator
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np

from asyncslice.errors import UsageError
from asyncslice.grid import Array

_SHOWN = 8


def whole_number(name: str, value: Any, least: int | None = 0) -> int:
    """Return `value` as an int, and refuse one below `least`."""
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


def one_of(name: str, choices: Collection[str], value: Any) -> str:
    """Return `value`, and refuse one that is none of the words that an argument takes."""
    if not (isinstance(value, str) and value in choices):
        raise UsageError(f"{name} must be one of {listing(choices)}, not {value!r}.")
    return value


def abridged(items: Sequence[object], shown: int = 3) -> str:
    """The first few of `items`, and how many more there are."""
    more = f" and {len(items) - shown} more" if len(items) > shown else ""
    return ", ".join(map(str, items[:shown])) + more


def counted(number: int, noun: str) -> str:
    """A number with its noun, such as "1 patient" or "1,200 slices"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def listing(items: Iterable[Any]) -> str:
    """The first few of `items`, each in quotes, for a message."""
    return abridged([repr(item) for item in items], _SHOWN) or "none"


def names(value: str | Iterable[str]) -> tuple[str, ...]:
    """Return one name or several as a tuple without repeats."""
    return (value,) if isinstance(value, str) else tuple(dict.fromkeys(value))


def as_tuple(value: Any) -> tuple[Any, ...]:
    """Return one value or several as a tuple. Text is one value."""
    value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
    return tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)


def integer_array(values: Any, what: str) -> Array:
    """Return any flat iterable of integers as an int64 array."""
    try:
        array = np.asarray(values if hasattr(values, "__array__") else list(values))
    except (TypeError, ValueError):
        array = np.asarray(None)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise UsageError(f"{what} must be a list of whole numbers, not {values!r:.80}.")
    return array.astype(np.int64)


def sample_indices(values: Any, count: int, what: str) -> Array:
    """Return indices into `count` samples. As in a list, negative ones count from the end."""
    indices = integer_array(values, what)
    outside = indices[(indices < -count) | (indices >= count)]
    if outside.size:
        raise IndexError(f"{what} has index {outside[0]}, but the dataset has {count} slices.")
    return indices % max(count, 1)
