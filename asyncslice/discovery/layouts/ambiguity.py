"""Refusing a folder, with the patterns that would most likely read it."""

import re
import shlex
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from asyncslice.discovery.names import (
    is_label_name,
    is_role,
    split_last_word,
    without_image_role,
    without_label_role,
)
from asyncslice.errors import ConversionError
from asyncslice.formats.nifti.names import extension, stem

_MOST_PATTERNS = 6
# The places where a path may hold its patient's id.
_ID_GUESSES: list[Callable[[Path], str]] = [
    lambda path: stem(path.parts[0]),
    lambda path: stem(path.name),
    lambda path: without_image_role(without_label_role(stem(path.name))),
    lambda path: split_last_word(stem(path.name))[0],
    lambda path: re.sub(r"(?<=.)_\d{4}$", "", stem(path.name)),
    lambda path: path.parent.name or stem(path.name),
    lambda path: stem(path.name).partition("_")[0] or path.name,
    lambda path: max(re.findall(r"\d+", stem(path.name)), key=len, default=stem(path.name)),
]
# A running number. Those of t1, of nnU-Net's _0000 and of a BIDS session are not ids.
_RUNNING_NUMBER = re.compile(r"(?<![tT\d])(?<!ses-)(?!(?<=_)000\d$)\d")


class AmbiguityError(Exception):
    """Says why a folder could be read in several ways."""


def refusal(source: Path, wrapper: Path, files: list[Path], reason: str) -> ConversionError:
    """The error for an ambiguous source, whose `files` all lie in its subfolder `wrapper`."""
    guesses = [_common_patterns(files, guess) for guess in _ID_GUESSES]
    patterns = sorted(min(guesses, key=lambda guess: _implausibility(guess, len(files))))
    arguments = []
    labels: list[str] = []
    for pattern in patterns[:_MOST_PATTERNS]:
        name = "image"
        if is_label_name(pattern):
            name = f"label{len(labels) + 1}" if labels else "label"
            labels.append(name)
        arguments.append(f"--field {shlex.quote(f'{name}={(wrapper / pattern).as_posix()}')}")
    if len(labels) > 1:
        arguments += [f"--label {name}" for name in labels]
    advice = "In a pattern, {class} merges a binary mask per class."
    if all(len(path.parts) == 1 for path in files):
        each = f"image={(wrapper / '{patient}').as_posix()}"
        advice = f"To take each file as a patient, pass --field {shlex.quote(each)}."
    return ConversionError(
        f"The layout of {source} is ambiguous: {reason}. Convert one of its folders, or say which "
        f"files make a patient with patterns relative to it, for example:\n"
        f"  {' '.join(arguments)}\n"
        f"A name given again adds a channel, and the name label makes a label map. {advice} Check "
        "the pairing with --dry-run."
    )


def _common_patterns(files: list[Path], guess: Callable[[Path], str]) -> dict[str, set[str]]:
    """The patterns that most patients have a file for, each with those patients' ids."""
    found: dict[str, set[str]] = defaultdict(set)
    for path in files:
        patient = guess(path)
        pattern = _as_pattern(stem(path.as_posix()), patient) + extension(path.name)
        found[pattern].add(patient)
    for depth in range(max(len(path.parts) for path in files) - 1):
        _merge_siblings(found, depth)
    most = max(map(len, found.values()))
    return {pattern: ids for pattern, ids in found.items() if len(ids) > most / 2}


def _merge_siblings(found: dict[str, set[str]], depth: int) -> None:
    """Folders that share no patient, such as train and test, are parts of one field."""
    siblings = defaultdict(list)
    for pattern in found:
        parts = pattern.split("/")
        if depth < len(parts) - 1 and "{patient}" not in parts[depth]:
            siblings["/".join([*parts[:depth], "*", *parts[depth + 1 :]])].append(pattern)
    for merged, patterns in siblings.items():
        ids = [patient for pattern in patterns for patient in found[pattern]]
        if len(patterns) > 1 and len(set(ids)) == len(ids):
            found[merged] = set().union(*map(found.pop, patterns))


def _as_pattern(path: str, patient: str) -> str:
    """The path with a placeholder wherever the id stands as a whole word or number."""
    edge = "[0-9]" if patient.isdigit() else r"[^\W_]"
    pieces = path.split(patient)
    pattern = pieces[0]
    for piece in pieces[1:]:
        is_part = re.search(edge, pattern[-1:] + piece[:1])
        pattern += (patient if is_part else "{patient}") + piece
    return pattern


def _implausibility(patterns: dict[str, set[str]], files: int) -> tuple[int, ...]:
    """The best guess tells ids from roles, has the numbers in its ids, and pairs most files."""
    complete = set.intersection(*patterns.values())
    paired = len(complete) * len(patterns)
    numbered = any(_RUNNING_NUMBER.search(stem(pattern)) for pattern in patterns)
    return (
        any(is_role(name) or is_label_name(name) for name in set().union(*patterns.values())),
        len(complete) == 1 and numbered,
        all(map(is_label_name, patterns)),
        paired <= files / 2,
        numbered,
        len(patterns) == 1,
        -paired,
        len(patterns),
        sum("*" in pattern for pattern in patterns),
    )
