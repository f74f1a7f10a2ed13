"""Reading a file's elements with pydicom.

Numbers and codes are taken from the raw bytes: pydicom's own conversion takes longer than parsing
the file, and complains of the anonymised values that real exports have.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import IO, Any

from pydicom.dataelem import RawDataElement
from pydicom.dataset import Dataset
from pydicom.filereader import read_partial
from pydicom.tag import BaseTag, Tag

UNDEFINED_LENGTH = 0xFFFFFFFF
PIXEL_KEYWORDS = {
    0x7FE00008: "FloatPixelData",
    0x7FE00009: "DoubleFloatPixelData",
    0x7FE00010: "PixelData",
}
_tag = cache(Tag)


@dataclass(frozen=True)
class PixelElement:
    """Where a file's pixels are."""

    tag: int
    vr: str | None
    offset: int
    length: int


def read_elements(file: IO[bytes], last: int | None = None) -> tuple[Any, PixelElement | None]:
    """The elements before the pixels, or those up to the tag `last`; and where the pixels are."""
    found: list[tuple[int, str | None, int]] = []

    def is_end(tag: BaseTag, vr: str | None, length: int) -> bool:
        number = int(tag)
        if number in PIXEL_KEYWORDS:
            found.append((number, vr, length))
        return bool(found) or (last is not None and number > last)

    file.seek(0)
    dataset = read_partial(file, is_end, force=True)  # type: ignore[arg-type]
    if not found:
        return dataset, None
    tag, vr, length = found[-1]
    return dataset, PixelElement(tag, vr, file.tell() + (8 if vr is None else 12), length)


def is_cut_short(dataset: Dataset) -> bool:
    """Whether the file ended within the last element, which pydicom passes over in silence."""
    last = dataset.get_item(max(dataset.keys()), keep_deferred=True) if len(dataset) else None
    return (
        isinstance(last, RawDataElement)
        and last.length != UNDEFINED_LENGTH
        and len(last.value or b"") < last.length
    )


def code(dataset: Dataset, keyword: str) -> str:
    """An element of ASCII text, such as a UID; empty if it is absent."""
    element = dataset.get_item(_tag(keyword), keep_deferred=True)
    value = None if element is None else element.value
    if isinstance(value, bytes):
        return value.decode("latin-1").strip(" \0")
    if isinstance(value, Sequence) and not isinstance(value, str):
        return "\\".join(map(str, value))
    return "" if value is None else str(value)


def numbers(dataset: Dataset, keyword: str) -> tuple[float, ...]:
    """An element of numbers that are written as text; empty if it is absent."""
    text = code(dataset, keyword)
    return tuple(map(float, text.split("\\"))) if text else ()


def text(dataset: Dataset, keyword: str) -> str:
    """An element in the file's own character set."""
    return str(dataset.get(keyword) or "").strip()


def items(dataset: Dataset, *keywords: str) -> list[Dataset]:
    """The items of a sequence, or of sequences within its items, and so on."""
    found = [dataset]
    for tag in map(_tag, keywords):
        found = [item for parent in found if tag in parent for item in parent[tag].value or ()]
    return found
