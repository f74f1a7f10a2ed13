"""Naming the channels of a field after the words that tell its files apart."""

import re
from collections.abc import Sequence

from asyncslice.discovery.cases import Case, Cohort
from asyncslice.discovery.names import is_role
from asyncslice.discovery.patterns import Pattern
from asyncslice.errors import ConversionError
from asyncslice.formats.names import stem
from asyncslice.formats.readers import inspect


def name_channels(cohort: Cohort, patterns: Sequence[Pattern]) -> None:
    """Name the channels that the source leaves without names, where each is a file of its own."""
    for field in cohort.fields:
        cases = [case for case in cohort.cases if field in case.fields]
        if field in cohort.channel_names or not cases or not _has_file_per_channel(cases[0], field):
            continue
        if patterns:
            texts = [pattern.text for pattern in patterns if pattern.field == field]
            names = _telling_words([re.sub(r"\{\w+\}", "", text) for text in texts])
        else:
            names = _agreed_words({case.fields[field].files for case in cases})
        if names:
            cohort.channel_names[field] = list(names)


def _has_file_per_channel(case: Case, field: str) -> bool:
    source = case.fields[field]
    if len(source.files) < 2 or source.classes or source.scans:
        return False
    try:
        return case.frame is not None or all(inspect(file).channels == 1 for file in source.files)
    except ConversionError:
        return False


def _agreed_words(file_sets: set[tuple[str, ...]]) -> tuple[str, ...]:
    names, *others = set(map(_telling_words, file_sets))
    # The words in one patient's file names may be a record number, which no store should hold.
    is_general = len(file_sets) > 1 or all(map(is_role, names))
    return names if is_general and not others else ()


def _telling_words(paths: Sequence[str]) -> tuple[str, ...]:
    """Return ("t1", "flair") for p1/p1_t1.nii and p1/p1_flair.nii, or () if no words tell."""
    words = [re.findall(r"[^\W_]+", stem(path)) for path in paths]
    shared = set.intersection(*map(set, words))
    # Beside t1_ce, the t1 that both have is the other's whole name.
    shared -= {own[-1] for own in words if own and shared.issuperset(own)}
    names = ["_".join(word for word in dict.fromkeys(own) if word not in shared) for own in words]
    is_telling = all(names) and len(set(names)) == len(names) and not "".join(names).isdigit()
    return tuple(names) if is_telling else ()
