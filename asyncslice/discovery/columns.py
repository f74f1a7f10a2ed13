"""Giving a column of a table its type."""

import re
from collections.abc import Iterable, Sequence
from decimal import Decimal
from itertools import chain, filterfalse

Cell = str | int | float | bool | None
# How R, pandas and spreadsheets write a missing number.
_MISSING = ("", "na", "n/a", "nan", "#n/a", "null")
# Spreadsheets write these two in the user's language.
_BOOLEANS = dict.fromkeys(("true", "wahr", "vrai", "verdadero"), True) | dict.fromkeys(
    ("false", "falsch", "faux", "falso"), False
)
# Chinese and Japanese keyboards type digits and signs in full width.
_NARROW = {ord(sign) + 0xFEE0: sign for sign in "0123456789.,+-"} | {0x2212: "-"}
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")
# Without a point, an exponent needs its sign: 12e3 is more likely a code than a number.
_FLOAT = re.compile(
    r"-?((0|[1-9][0-9]*)?\.[0-9]+(e[-+]?[0-9]{1,3})?|(0|[1-9][0-9]*)(e[-+][0-9]{1,3})?)", re.I
)
# Up to 15 digits always survive as a float.
_SHORT_DECIMAL = re.compile(r"-?(?=.{1,15}$)(?:0|[1-9][0-9]*)(?:\.[0-9]+)?")
_GROUPED = re.compile(r"-?[1-9][0-9]{0,2}([,. '][0-9]{3})+")
_DOUBTFUL_COMMA = re.compile(r"-?[1-9][0-9]{0,2},[0-9]{3}")
_DOUBTFUL_POINT = re.compile(r"-?[1-9][0-9]{0,2}\.[0-9]{3}")
_DECIMAL_COMMA = re.compile(r"-?[0-9.]+,([0-9]{1,2}|[0-9]{4,})")


def typed_column(cells: list[str]) -> Sequence[Cell]:
    """Read cells as booleans or numbers if none loses by it, or else as text. Empty is None."""
    # Coordinates all differ, so a large table has no time to look at each one closely.
    unusual = filterfalse(_SHORT_DECIMAL.fullmatch, cells)
    if any("." in cell for cell in cells) and all(map(_is_float, unusual)):
        return list(map(float, cells))
    distinct = list(set(cells))
    values = dict(zip(distinct, _typed(distinct), strict=True))
    return list(map(values.__getitem__, cells))


def _typed(cells: list[str]) -> Sequence[Cell]:
    numbers = ["" if cell.lower() in _MISSING else cell.translate(_NARROW) for cell in cells]
    filled = [number for number in numbers if number]
    if filled and all(cell.lower() in _BOOLEANS for cell in filled):
        return [_BOOLEANS.get(cell.lower()) for cell in numbers]
    if filled and all(map(_INTEGER.fullmatch, filled)):
        return [int(number) if number else None for number in numbers]
    # 1,234 is read only where another cell shows what a comma means.
    plain = [number for number in filled if not _DOUBTFUL_COMMA.fullmatch(number)]
    marks = [mark for mark in ".," if any(mark in number for number in plain)]
    if filled and not marks and len(plain) == len(filled):
        marks = ["."]
    for mark in marks:
        floats = {number: _to_float(number, mark) for number in filled}
        if None not in floats.values():
            return [floats.get(number) for number in numbers]
    return [cell or None for cell in cells]


def stray_text(cells: Sequence[Cell]) -> str | None:
    """Return the first cell that keeps a column of mostly numbers or booleans from being those."""
    texts = [cell for cell in cells if isinstance(cell, str) and cell.lower() not in _MISSING]
    odd = {text for text in set(texts) if not text.isdigit() and typed_column([text]) == [text]}
    strays = [text for text in texts if text in odd]
    return strays[0] if 0 < len(strays) <= len(texts) / 2 else None


def doubtful_point(cells: list[str], table: Iterable[str]) -> str | None:
    """Return a cell such as 1.234, if it may be a thousand since the `table` has decimal commas."""
    marked = (cell for cell in cells if "." in cell or "," in cell)
    first = next(marked, "")
    is_doubtful = all(map(_DOUBTFUL_POINT.fullmatch, chain([first], marked)))
    return first if is_doubtful and any(map(_DECIMAL_COMMA.fullmatch, table)) else None


def _to_float(text: str, decimal_mark: str) -> float | None:
    whole, mark, fraction = text.partition(decimal_mark)
    if _GROUPED.fullmatch(whole):
        whole = re.sub("[,. ']", "", whole)
    elif "." in whole:
        return None
    text = f"{whole}.{fraction}" if mark else whole
    return float(text) if _is_float(text) else None


def _is_float(text: str) -> bool:
    """Tell whether a text is a number that a float holds without loss."""
    if not _FLOAT.fullmatch(text):
        return False
    number = float(text)
    if text == repr(number) or (exact := Decimal(text)) == Decimal(repr(number)):
        return True
    # NumPy and C write more digits than a float needs. Those are no loss if they are the float's.
    digits = len(exact.as_tuple().digits)
    return "." in text and exact == Decimal(f"{number:.{digits - 1}e}")
