"""Guessing which part of each path is a patient's id, and which patterns follow from that."""

import re
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from asyncslice.discovery.names import (
    SESSION,
    SITE,
    base_names,
    is_label_name,
    is_role,
    is_split_name,
    may_be_label_name,
    split_channel_number,
    split_last_word,
    split_modality,
    stem_with_role,
    without_image_role,
    without_label_role,
)
from asyncslice.formats.names import stem

# By pattern without its extension, the files that it stands for and each one's patient.
Groups = dict[str, dict[Path, str]]

# A running number. Those of t1, of nnU-Net's _0000 and of a BIDS session are not ids.
_RUNNING_NUMBER = re.compile(r"(?<![tT\d])(?<!ses-)(?!(?<=_)000\d$)\d")
_BIDS_FOLDERS = ("anat", "dwi", "func", "fmap", "perf")


class _Implausibility(NamedTuple):
    """What speaks against a guess, the weightiest first. The least is the best."""

    one_patient_with_numbered_files: bool
    pairs_few_files: bool
    numbers_outside_ids: bool
    single_pattern: bool
    unpaired_files: int
    patterns: int
    wildcards: int


def ranked_guesses(files: list[Path]) -> list[Groups]:
    """Return ways to sort files into patterns, the most plausible first."""
    names = {path: stem_with_role(path.name) for path in files}
    bases = base_names(set(names.values()))
    guesses: list[Callable[[Path], str]] = [
        lambda path: stem(path.parts[0]),
        lambda path: names[path],
        lambda path: without_image_role(without_label_role(names[path])),
        lambda path: split_last_word(names[path]).patient,
        lambda path: split_channel_number(names[path]).patient,
        lambda path: path.parent.name or names[path],
        lambda path: names[path].partition("_")[0] or path.name,
        lambda path: bases.get(names[path], names[path]),
        lambda path: re.sub(r"(?<=\d)[-_ ].*", "", names[path]),
        lambda path: max(re.findall(r"\d+", names[path]), key=len, default=names[path]),
        lambda path: stem(path.parts[:2][-1]),
    ]
    if _are_groups(files):
        del guesses[0]
    scored: list[tuple[_Implausibility, Groups]] = []
    for guess in guesses:
        ids = {path: guess(path) for path in files}
        if not all(map(_may_be_id, set(ids.values()))):
            continue
        patterns = {path: _as_pattern(stem_with_role(path.as_posix()), ids[path]) for path in files}
        if not all("{patient}" in pattern for pattern in patterns.values()):
            continue
        variants = [_group(patterns, ids)]
        by_session = _group({path: _mark_session(text) for path, text in patterns.items()}, ids)
        if len(by_session) < len(variants[0]):
            variants.insert(0, by_session)
        score = min(_implausibility(groups, len(files)) for groups in variants)
        scored += [(score, new) for new in variants if all(new != seen for _, seen in scored)]
    return [groups for _, groups in sorted(scored, key=lambda entry: entry[0])]


def common_patterns(groups: Groups) -> Groups:
    """Return the patterns that most patients have a file for."""
    counts = {pattern: len(set(files.values())) for pattern, files in groups.items()}
    most = max(counts.values(), default=0)
    return {pattern: groups[pattern] for pattern, count in counts.items() if count > most / 2}


def _may_be_id(name: str) -> bool:
    """Tell whether a name may be a patient's id, and not a role or a session."""
    if is_role(name) or is_label_name(name) or SESSION.fullmatch(name):
        return False
    return name[-1:].isdigit() or not may_be_label_name(name)


def _are_groups(files: list[Path]) -> bool:
    """Tell whether the top folders are sites: so named, or plain words over numbered ids."""
    pairs = {path.parts[:2] for path in files}
    if all(SITE.match(pair[0]) or is_split_name(pair[0]) for pair in pairs):
        return all(len(path.parts) > 1 for path in files)
    inner = [pair[-1] for pair in pairs]
    return (
        all(len(path.parts) > 2 for path in files)
        and len(set(inner)) == len(inner)
        and not any(re.search(r"\d", pair[0]) for pair in pairs)
        and all(re.search(r"\d", name) and not SESSION.search(name) for name in inner)
    )


def _group(patterns: dict[Path, str], ids: dict[Path, str]) -> Groups:
    groups: Groups = defaultdict(dict)
    for path, pattern in patterns.items():
        groups[pattern][path] = ids[path]
    for depth in range(max(len(path.parts) for path in ids) - 1):
        _merge_siblings(groups, depth)
    return dict(sorted(groups.items()))


def _merge_siblings(groups: Groups, depth: int) -> None:
    """Merge the patterns of folders that share no patient, such as train and test."""
    siblings = defaultdict(list)
    for pattern in groups:
        parts = pattern.split("/")
        if depth < len(parts) - 1 and "{" not in parts[depth]:
            siblings["/".join([*parts[:depth], "*", *parts[depth + 1 :]])].append(pattern)
    for merged, patterns in siblings.items():
        ids = [patient for pattern in patterns for patient in set(groups[pattern].values())]
        if len(patterns) > 1 and len(set(ids)) == len(ids):
            groups[merged] = {
                path: patient
                for pattern in patterns
                for path, patient in groups.pop(pattern).items()
            }


def _as_pattern(path: str, patient: str) -> str:
    """Put a placeholder in a path wherever the id stands as a whole word or number."""
    edge = "[0-9]" if patient.isdigit() else r"[^\W_]"
    pieces = path.split(patient) if patient else [path]
    pattern = pieces[0]
    for piece in pieces[1:]:
        is_part = re.search(edge, pattern[-1:] + piece[:1])
        pattern += (patient if is_part else "{patient}") + piece
    return pattern


def _mark_session(pattern: str) -> str:
    """Put {session} for a word that names one, or for a patient's subfolder without a role."""
    if match := SESSION.search(pattern):
        return pattern.replace(match.group(), "{session}")
    match = re.search(r"\{patient\}/([^/{]+)/", pattern)
    if not match:
        return pattern
    name = match[1]
    if (
        is_role(name)
        or split_modality(name).suffix
        or may_be_label_name(name)
        or name in _BIDS_FOLDERS
    ):
        return pattern
    tail = re.sub(
        rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", "{session}", pattern[match.start(1) :]
    )
    return pattern[: match.start(1)] + tail


def _implausibility(groups: Groups, files: int) -> _Implausibility:
    """Score a guess. The best has the running numbers in its ids, and pairs most files."""
    patterns = common_patterns(groups)
    complete = set.intersection(*(set(found.values()) for found in patterns.values()))
    owners = (patient for found in patterns.values() for patient in found.values())
    paired = len([patient for patient in owners if patient in complete])
    numbered = any(_RUNNING_NUMBER.search(pattern) for pattern in patterns)
    return _Implausibility(
        one_patient_with_numbered_files=len(complete) == 1 and numbered,
        pairs_few_files=paired <= files / 2,
        numbers_outside_ids=numbered,
        single_pattern=len(patterns) == 1,
        unpaired_files=files - paired,
        patterns=len(patterns),
        wildcards="".join(patterns).count("*"),
    )
