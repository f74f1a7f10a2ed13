"""Refusing a folder, with the patterns that would most likely read it."""

import re
import shlex
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from asyncslice.errors import ConversionError
from asyncslice.nifti.names import (
    extension,
    is_label_name,
    split_last_word,
    stem,
    without_image_role,
    without_label_role,
)

_MOST_PATTERNS = 6
# The places where a path may hold its patient's id.
_ID_GUESSES: list[Callable[[Path], str]] = [
    lambda path: stem(path.parts[0]),
    lambda path: stem(path.name),
    lambda path: without_image_role(without_label_role(stem(path.name))),
    lambda path: split_last_word(stem(path.name))[0],
    lambda path: re.sub(r"(?<=.)_\d{4}$", "", stem(path.name)),
    lambda path: path.parent.name or stem(path.name),
]
# A running number. Those of t1 and of nnU-Net's _0000 belong to a role, not to an id.
_RUNNING_NUMBER = re.compile(r"(?<![tT\d])(?!000\d)\d")


def ambiguous(root: Path, files: list[Path], reason: str) -> ConversionError:
    """The error for a folder that could be read in several ways."""
    guesses = [_common_patterns(files, guess) for guess in _ID_GUESSES]
    patterns = sorted(min(guesses, key=lambda guess: _implausibility(guess, len(files))))
    arguments = []
    labels: list[str] = []
    for pattern in patterns[:_MOST_PATTERNS]:
        name = "image"
        if is_label_name(pattern):
            name = f"label{len(labels) + 1}" if labels else "label"
            labels.append(name)
        arguments.append(f"--field {shlex.quote(f'{name}={pattern}')}")
    if len(labels) > 1:
        arguments += [f"--label {name}" for name in labels]
    advice = "In a pattern, {class} merges a binary mask per class."
    if all(len(path.parts) == 1 for path in files):
        advice = "To take each file as a patient, pass --field 'image={patient}'."
    return ConversionError(
        f"The layout of {root} is ambiguous: {reason}. Convert one of its folders, or say which "
        f"files make a patient with patterns relative to it, for example:\n"
        f"  {' '.join(arguments)}\n"
        f"A name given again adds a channel, and the name label makes a label map. {advice} Check "
        "the pairing with --dry-run."
    )


def _common_patterns(files: list[Path], guess: Callable[[Path], str]) -> dict[str, set[str]]:
    """The patterns that most patients have a file for, each with those patients' ids."""
    found = defaultdict(set)
    for path in files:
        patient = guess(path)
        pattern = _as_pattern(stem(path.as_posix()), patient) + extension(path.name)
        found[pattern].add(patient)
    # Folders that share no patient, such as train and test, are parts of one field.
    siblings = defaultdict(list)
    for pattern in found:
        folder, _, rest = pattern.partition("/")
        if rest and "{patient}" not in folder:
            siblings[rest].append(pattern)
    for rest, patterns in siblings.items():
        ids = [patient for pattern in patterns for patient in found[pattern]]
        if len(patterns) > 1 and len(set(ids)) == len(ids):
            found[f"*/{rest}"] = set().union(*map(found.pop, patterns))
    most = max(map(len, found.values()))
    return {pattern: ids for pattern, ids in found.items() if len(ids) > most / 2}


def _as_pattern(path: str, patient: str) -> str:
    """The path with a placeholder wherever the id stands as a whole word or number."""
    edge = "[0-9]" if patient.isdigit() else r"[^\W_]"
    pieces = path.split(patient)
    pattern = pieces[0]
    for piece in pieces[1:]:
        is_part = re.search(edge, pattern[-1:] + piece[:1])
        pattern += (patient if is_part else "{patient}") + piece
    return pattern


def _implausibility(patterns: dict[str, set[str]], files: int) -> tuple[bool, bool, bool, int]:
    """The best guess covers most files, has the numbers in its ids, and pairs something."""
    complete = set.intersection(*patterns.values())
    return (
        len(complete) * len(patterns) <= files / 2,
        any(_RUNNING_NUMBER.search(stem(pattern)) for pattern in patterns),
        len(patterns) == 1,
        len(patterns),
    )
