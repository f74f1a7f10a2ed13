"""Pairing files by patterns such as `image={patient}/ct.nii.gz`."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from asyncslice.checks import abridged, as_tuple
from asyncslice.discovery.columns import typed_column
from asyncslice.discovery.names import stem_with_role
from asyncslice.discovery.pairing import Pairing
from asyncslice.discovery.walk import Listing, split_dicom_folders, unusable, walk
from asyncslice.errors import ConversionError, UsageError
from asyncslice.formats.names import extension, format_name, stem

FieldPatterns = str | Sequence[str] | Mapping[str, str | Sequence[str]]
_WILDCARD = re.compile(r"(\{\w+\}|\*\*/|\*|\?)")
_GLOBS = {"**/": "(?:[^/]+/)*", "*": "[^/]*", "?": "[^/]"}
_EXAMPLE = "--field 'image={patient}/ct.nii.gz'"
SESSIONS_NOTE = "Each session is a patient. Splits keep a person's together, by its `subject`."


@dataclass(frozen=True)
class Pattern:
    """Where the files of one channel, or the masks of one field, lie below the source."""

    field: str
    text: str

    def __str__(self) -> str:
        return f"{self.field}={self.text}"


@dataclass(frozen=True)
class _Match:
    """A file, the position of the pattern that takes it, and what the placeholders stand for."""

    path: Path
    pattern: int
    captures: dict[str, str]


def as_texts(values: FieldPatterns | None) -> list[str]:
    """Return an option as the command line repeats it. A mapping gives NAME=VALUE texts."""
    if isinstance(values, Mapping):
        return [f"{name}={text}" for name, value in values.items() for text in as_tuple(value)]
    return list(as_tuple(values or ()))


def parse_patterns(patterns: FieldPatterns | None) -> list[Pattern]:
    """Check patterns given in any of the accepted forms."""
    parsed = []
    for text in as_texts(patterns):
        name, _, path = (part.strip() for part in text.partition("="))
        placeholders = re.findall(r"\{([^{}]*)\}", path)
        if (
            not name
            or "patient" not in placeholders
            or not all(map(str.isidentifier, placeholders))
        ):
            raise UsageError(
                f"The field {text!r} is not NAME=PATTERN with {{patient}} for the id, as in "
                f"{_EXAMPLE}. Any other placeholder is one word, such as {{class}} or {{site}}."
            )
        parsed.append(Pattern(name, path.replace("\\", "/")))
    counts = Counter(pattern.field for pattern in parsed)
    for pattern in parsed:
        if "{class}" in pattern.text and counts[pattern.field] > 1:
            raise UsageError(f"The field {pattern.field!r} merges masks, so give it one pattern.")
    return parsed


def match_patterns(root: Path, patterns: list[Pattern], listings: dict[Path, Listing]) -> Pairing:
    """Give each file to the most specific of the patterns that match it.

    Args:
        listings: By folder, what is known to lie in it. The folders that are walked are added.
    """
    pairing = Pairing(root, "--field patterns")
    claims: dict[Path, list[_Match]] = defaultdict(list)
    for number, pattern in enumerate(patterns):
        # A pattern without an extension matches them all, and `.*` or `.nii*` means the same.
        path = PurePosixPath(re.sub(r"\.(nii)?\*$", "", pattern.text))
        # The folder in which the pattern starts may lie outside the source.
        start = next(parent for parent in path.parents if not _WILDCARD.search(str(parent)))
        folder, rest = root / start, str(path.relative_to(start))
        if folder not in listings:
            listings[folder] = _walk_start(folder)
        found = _find(listings[folder], rest)
        if not found:
            held = walk(root)
            raise ConversionError(
                f"--field {pattern} matches no scan that can be read. Patterns are relative to "
                f"{root}, which holds: {abridged(held.scans + held.unreadable) or 'no scans'}."
            )
        for scan, captures in found.items():
            claims[folder / scan].append(_Match(folder / scan, number, captures))
        pairing.expect(pattern.field, pattern.text, "" if "{class}" in rest else str(number))
    # `{patient}.nii` also matches p1_seg.nii, which is meant for `{patient}_seg.nii`.
    specificity = [len(_WILDCARD.sub("", stem_with_role(pattern.text))) for pattern in patterns]
    matches = []
    for rivals in claims.values():
        best = max(specificity[match.pattern] for match in rivals)
        matches += [match for match in rivals if specificity[match.pattern] == best]
    _add_matches(pairing, patterns, matches)
    return pairing


def _walk_start(folder: Path) -> Listing:
    problem = unusable(folder)
    if problem and not problem.endswith("does not exist."):
        raise ConversionError(problem)
    listing = walk(folder).require_complete() if folder.is_dir() else Listing(folder)
    if listing.is_all_dicom():
        split_dicom_folders(listing)
    return listing


def _find(listing: Listing, text: str) -> dict[Path, dict[str, str]]:
    """Return the scans that a pattern matches, each with its captures."""
    regex, ending = _compile(stem(text)), extension(text).lower()
    # A pair is listed by its header, whichever half the pattern names.
    endings = (ending, ending.replace(".img", ".hdr"))
    is_dicom = format_name(text) == "dicom"
    found = {}
    scans = listing.scans + listing.zarr_labels if "/labels/" in text else listing.scans
    for path in listing.dicom_files() if is_dicom else scans:
        # A wrapped scan goes by its folder, or else by its file.
        names = [own.as_posix() for own in (path, listing.wrapped.get(path)) if own and own.parts]
        if ending:
            names = [stem(name) for name in names if extension(name).lower() in endings]
        else:
            names = [spelled(name) for name in names for spelled in (stem, stem_with_role)]
        if match := next(filter(None, map(regex.fullmatch, names)), None):
            found[path] = match.groupdict()
    return _as_series(found) if is_dicom else found


def _as_series(found: dict[Path, dict[str, str]]) -> dict[Path, dict[str, str]]:
    """Join the files of one folder and patient, as in `{patient}/CT/*.dcm`, into a series."""
    keys = {path: (path.parent, *captures.values()) for path, captures in found.items()}
    counts = Counter(keys.values())
    return {path.parent if counts[key] > 1 else path: found[path] for path, key in keys.items()}


def _add_matches(pairing: Pairing, patterns: list[Pattern], matches: list[_Match]) -> None:
    """Give patients their matched files. If anyone has several sessions, each is a patient."""
    sessions: dict[str, set[str]] = defaultdict(set)
    for match in matches:
        if "session" in match.captures:
            sessions[match.captures["patient"]].add(match.captures["session"])
    by_session = any(len(found) > 1 for found in sessions.values())
    captured: dict[str, dict[str, str]] = defaultdict(dict)
    for match in matches:
        captures, name = dict(match.captures), patterns[match.pattern].field
        subject, class_name = captures.pop("patient"), captures.pop("class", None)
        patients = [subject]
        if by_session and subject in sessions:
            # A pattern without {session} gives its file to each of the subject's sessions.
            own = [captures["session"]] if "session" in captures else sorted(sessions[subject])
            patients = [f"{subject}_{session}" for session in own]
        for patient in patients:
            if class_name is None:
                pairing.add(patient, name, match.path, str(match.pattern))
            else:
                pairing.add_mask(patient, name, match.path, class_name)
            if by_session:
                pairing.attributes[patient] = {"subject": subject}
            for key, text in captures.items():
                if (other := captured[key].setdefault(patient, text)) != text:
                    pairing.failures[patient] = (
                        f"Its files give {{{key}}} as both {other!r} and {text!r} ({match.path}). "
                        "Use * for a part that may differ, or {session} to make a patient of each."
                    )
    for key, texts in captured.items():
        for patient, value in zip(texts, typed_column(list(texts.values())), strict=True):
            pairing.attributes.setdefault(patient, {})[key] = value
    if by_session:
        pairing.notes.append(SESSIONS_NOTE)


def _compile(text: str) -> re.Pattern[str]:
    pieces, seen = [], set()
    for number, piece in enumerate(_WILDCARD.split(text)):
        name = piece[1:-1]
        if number % 2 == 0:
            pieces.append(re.escape(piece))
        elif piece in _GLOBS:
            pieces.append(_GLOBS[piece])
        elif name in seen:
            pieces.append(f"(?P={name})")
        else:
            # In `{site}_{patient}`, leeds_case_01 is case_01 of leeds.
            pieces.append(f"(?P<{name}>[^/]+{'' if name in ('patient', 'class') else '?'})")
            seen.add(name)
    return re.compile("".join(pieces))
