"""Pairing files by patterns such as `image={patient}/ct.nii.gz`."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from asyncslice.discovery.cases import Pairing
from asyncslice.discovery.names import list_scans, unwrapped
from asyncslice.errors import ConversionError, UsageError
from asyncslice.formats.nifti.names import extension, stem

FieldPatterns = str | Sequence[str] | Mapping[str, str | Sequence[str]]
_WILDCARD = re.compile(r"(\{patient\}|\{class\}|\*\*/|\*|\?)")
_GLOBS = {"**/": "(?:[^/]+/)*", "*": "[^/]*", "?": "[^/]"}
_EXAMPLE = "--field 'image={patient}/ct.nii.gz'"


@dataclass(frozen=True)
class Pattern:
    """Where the files of one channel, or the masks of one field, lie below the source."""

    field: str
    text: str

    def __str__(self) -> str:
        return f"{self.field}={self.text}"


def parse_patterns(patterns: FieldPatterns | None) -> list[Pattern]:
    """Check patterns given in any of the accepted forms."""
    if isinstance(patterns, Mapping):
        texts = [f"{name}={text}" for name, value in patterns.items() for text in _listed(value)]
    else:
        texts = _listed(patterns or [])
    parsed = []
    for text in texts:
        name, _, path = (part.strip() for part in text.partition("="))
        unknown = set(re.findall(r"\{[^{}]*\}", path)) - {"{patient}", "{class}"}
        if not name or "{patient}" not in path or unknown:
            raise UsageError(
                f"The field {text!r} is not NAME=PATTERN with {{patient}} for the id, as in "
                f"{_EXAMPLE}. The only other placeholder is {{class}}."
            )
        parsed.append(Pattern(name, path.replace("\\", "/")))
    counts = Counter(pattern.field for pattern in parsed)
    for pattern in parsed:
        if "{class}" in pattern.text and counts[pattern.field] > 1:
            raise UsageError(f"The field {pattern.field!r} merges masks, so give it one pattern.")
    return parsed


def match_patterns(root: Path, patterns: list[Pattern]) -> Pairing:
    """Give each file to the most specific of the patterns that match it."""
    pairing = Pairing(root, "--field patterns")
    listings: dict[Path, dict[Path, list[str]]] = {}
    claims: dict[Path, list[tuple[int, re.Match[str]]]] = defaultdict(list)
    for number, pattern in enumerate(patterns):
        # A pattern without an extension matches them all, and `.*` or `.nii*` means the same.
        folder, rest = _split_fixed(root, re.sub(r"\.(nii)?\*$", "", pattern.text))
        if folder not in listings:
            listings[folder] = _names_of_scans(folder) if folder.is_dir() else {}
        regex, spelled = _compile(rest), str if extension(rest) else stem
        matches = {
            path: match
            for path, names in listings[folder].items()
            if (match := next(filter(None, map(regex.fullmatch, map(spelled, names))), None))
        }
        if not matches:
            examples = ", ".join(path.as_posix() for path in list_scans(root)[:4]) or "no scans"
            raise ConversionError(
                f"--field {pattern} matches no NIfTI file. Patterns are relative to {root}, which "
                f"holds: {examples}."
            )
        for path, match in matches.items():
            claims[folder / path].append((number, match))
        pairing.expect(pattern.field, pattern.text, "" if "{class}" in rest else str(number))

    for path, rivals in claims.items():
        # `{patient}.nii` also matches p1_seg.nii, which is meant for `{patient}_seg.nii`.
        best = max(_specificity(patterns[number]) for number, _ in rivals)
        for number, match in rivals:
            pattern = patterns[number]
            if _specificity(pattern) < best:
                continue
            if "class" in match.groupdict():
                pairing.add_mask(match["patient"], pattern.field, path, match["class"])
            else:
                pairing.add(match["patient"], pattern.field, path, str(number))
    return pairing


def _names_of_scans(folder: Path) -> dict[Path, list[str]]:
    """What a pattern may call each scan: a wrapped one goes by its folder, or else by its file."""
    names = {}
    for path in list_scans(folder):
        file = unwrapped(folder / path).relative_to(folder)
        names[path] = [one.as_posix() for one in dict.fromkeys([path, file])]
    return names


def _listed(value: str | Sequence[str]) -> list[str]:
    return [value] if isinstance(value, str) else list(value)


def _specificity(pattern: Pattern) -> int:
    return len(_WILDCARD.sub("", stem(pattern.text)))


def _split_fixed(root: Path, text: str) -> tuple[Path, str]:
    """The folder that a pattern starts in, which may lie outside the source, and the rest."""
    parts = PurePosixPath(text).parts
    first = next(index for index, part in enumerate(parts) if _WILDCARD.search(part))
    return root.joinpath(*parts[:first]), "/".join(parts[first:])


def _compile(text: str) -> re.Pattern[str]:
    pieces, seen = [], set()
    for piece in _WILDCARD.split(stem(text)):
        if piece in ("{patient}", "{class}"):
            name = piece.strip("{}")
            pieces.append(f"(?P={name})" if name in seen else f"(?P<{name}>[^/]+)")
            seen.add(name)
        else:
            pieces.append(_GLOBS.get(piece, re.escape(piece)))
    # A pair is listed by its header, whichever half the pattern names.
    ending = re.escape(extension(text).lower()).replace("img", "(?:img|hdr)")
    return re.compile("".join(pieces) + f"(?i:{ending})")
