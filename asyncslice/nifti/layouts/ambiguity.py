"""Refusing a folder, with the patterns that would most likely read it."""

import re
import shlex
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from asyncslice.errors import ConversionError
from asyncslice.nifti.names import (
    extension,
    is_label_name,
    stem,
    without_image_role,
    without_label_role,
)

_MOST_PATTERNS = 6
# The places where a path may hold its patient's id.
_ID_GUESSES: list[Callable[[Path], str]] = [
    lambda path: path.parts[0] if len(path.parts) > 1 else stem(path.name),
    lambda path: stem(path.name),
    lambda path: without_image_role(without_label_role(stem(path.name))),
    lambda path: re.sub(r"(?<=.)[-_][^-_]*$", "", stem(path.name)),
    lambda path: path.parent.name or stem(path.name),
]


def ambiguous(root: Path, files: list[Path], reason: str) -> ConversionError:
    """The error for a folder that could be read in several ways."""
    guesses = [_templates(files, guess) for guess in _ID_GUESSES]
    # The best guess explains the folder with few patterns, yet pairs something.
    templates = min(
        guesses, key=lambda found: (len(found) == 1, not _has_numbered_ids(found), len(found))
    )
    arguments = []
    labels: list[str] = []
    for template in sorted(dict(templates.most_common(_MOST_PATTERNS))):
        name = "image"
        if is_label_name(template):
            name = f"label{len(labels) + 1}" if labels else "label"
            labels.append(name)
        arguments.append(f"--field {shlex.quote(f'{name}={template}')}")
    if len(labels) > 1:
        arguments += [f"--label {name}" for name in labels]
    alone = ""
    if all(len(path.parts) == 1 for path in files):
        alone = " To take each file as a patient, pass --field 'image={patient}'."
    return ConversionError(
        f"The layout of {root} is ambiguous: {reason}. Convert one of its folders, or say which "
        f"files make a patient with patterns relative to it, for example:\n"
        f"  {' '.join(arguments)}\n"
        f"A name given again adds a channel.{alone} Check the pairing with --dry-run."
    )


def _templates(files: list[Path], guess: Callable[[Path], str]) -> Counter[str]:
    def template(path: Path) -> str:
        whole_id = rf"(?<![^\W_]){re.escape(guess(path))}(?![^\W_])"
        return re.sub(whole_id, "{patient}", stem(path.as_posix())) + extension(path.name)

    return Counter(map(template, files))


def _has_numbered_ids(templates: Counter[str]) -> bool:
    """Whether the ids took in the running numbers, but not those of t1 or _0000."""
    return not any(re.search(r"(?<![tT\d])(?!000\d)\d", stem(template)) for template in templates)
