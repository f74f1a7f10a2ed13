"""The option `series`, which says by modality, description or number what a field is made of."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from asyncslice.discovery.patterns import FieldPatterns, as_texts
from asyncslice.errors import UsageError
from asyncslice.formats.dicom.series import ANNOTATIONS, Series

_FORM = re.compile(r"(?:([^=]*)=)?([^@#]*)(?:@([^#]+))?(?:#(.+))?", re.DOTALL)
_SYNONYMS = {"PET": "PT", "MRI": "MR"}


@dataclass(frozen=True)
class Selector:
    """One value of --series: `NAME=SERIES@IMAGE#SEGMENTS`. The last two parts are for masks.

    Attributes:
        series: A modality, a description, MODALITY:DESCRIPTION or a series number.
        drawn_on: The same, for the series that a SEG or RTSTRUCT refers to.
        segments: The names of the segments to keep.
    """

    field: str
    series: str
    drawn_on: str = ""
    segments: str = ""

    @property
    def needs_annotation(self) -> bool:
        """Whether only a SEG or an RTSTRUCT can match."""
        kind = self.series.partition(":")[0].upper()
        return bool(self.drawn_on or self.segments) or kind in ANNOTATIONS or self.field == "label"

    def __str__(self) -> str:
        parts = [self.drawn_on and f"@{self.drawn_on}", self.segments and f"#{self.segments}"]
        return "--series " + shlex.quote("".join([f"{self.field}={self.series}", *parts]))


def parse_selectors(series: FieldPatterns | None) -> list[Selector]:
    """Check selectors given in any of the accepted forms. One without a name is for `image`."""
    selectors = []
    for text in dict.fromkeys(as_texts(series)):
        match = _FORM.fullmatch(text)
        field, *parts = (part.strip() for part in match.groups("")) if match else ("",)
        if not any(parts) or (match and match[1] is not None and not field):
            raise UsageError(
                f"The series {text!r} is not NAME=TEXT, as in image=CT, t1='MR:*mprage*' or "
                "label=RTSTRUCT."
            )
        selector = Selector(field, *parts)
        default = "label" if selector.needs_annotation else "image"
        selectors.append(Selector(field or default, *parts))
    return selectors


def matching(text: str, candidates: Sequence[Series]) -> list[Series]:
    """The series that a selector's text stands for. An empty text stands for all."""
    return [series for series in candidates if not text or _matches(text, series)]


def is_like(pattern: str, name: str) -> bool:
    """Match with `*` and `?` in any case. Brackets are common in descriptions, and mean nothing."""
    return fnmatchcase(name.casefold(), pattern.casefold().replace("[", "[[]"))


def simplest_text(series: Series, among: Sequence[Series]) -> str | None:
    """A selector's text that matches this series and no other."""
    first = series.first
    description = re.sub(r"[@#*]|[^ -~\xa1-\U0010ffff]", "?", first.description)
    texts = (first.modality, description, f"{first.modality}:{description}", first.number)
    return next((text for text in texts if text and matching(text, among) == [series]), None)


def _matches(text: str, series: Series) -> bool:
    first = series.first
    modality, _, description = text.partition(":")
    if _SYNONYMS.get(modality.upper(), modality.upper()) == first.modality.upper():
        return is_like(description or "*", first.description)
    if text.isdecimal() and text.lstrip("0") == first.number.lstrip("0") and first.number:
        return True
    return is_like(text, first.description)
