"""Refusing a folder, with patterns that have been tried on it."""

import re
import shlex
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from asyncslice.checks import abridged
from asyncslice.discovery.accounting import left_out
from asyncslice.discovery.content import Content, ContentClassifier
from asyncslice.discovery.layouts.folder import Folder
from asyncslice.discovery.layouts.guesses import Groups, common_patterns, ranked_guesses
from asyncslice.discovery.names import (
    common_start,
    is_label_name,
    is_role,
    may_be_label_name,
    without_image_role,
    without_label_role,
)
from asyncslice.discovery.pairing import Pairing
from asyncslice.discovery.patterns import Pattern, match_patterns
from asyncslice.discovery.walk import unwrapped
from asyncslice.errors import ConversionError, Lines
from asyncslice.formats.names import extension

_MOST_PATTERNS = 8
_MOST_GROUPS = 200
_RATER = re.compile(r"rater|reader|expert|annotator|observer|aggregated", re.IGNORECASE)
# Which verdict counts where the files of one pattern get several.
_PRECEDENCE = (
    *(Content.IMAGE, Content.GRADED, Content.LABELS),
    *(Content.MASK, Content.UNCLEAR, Content.EMPTY),
)


@dataclass(frozen=True)
class Suggestion:
    """Patterns, and what comes of them.

    Attributes:
        is_certain: Whether they take every scan, as one image and one label map by its voxels.
    """

    arguments: list[str]
    pairing: Pairing
    left_out: list[Path]
    incomplete: list[str]
    has_labels: bool
    is_certain: bool


def suggest(folder: Folder) -> Suggestion | None:
    """Find the most plausible patterns that mix up no roles."""
    for groups in ranked_guesses(folder.files):
        if len(groups) > _MOST_GROUPS:
            groups = common_patterns(groups)
        if len(groups) <= _MOST_GROUPS and (found := _try(folder, groups)):
            return found
    return None


def refusal(folder: Folder, reason: str, suggestion: Suggestion | None) -> ConversionError:
    """Make the error for an ambiguous source."""
    lines = [
        f"The layout of {folder.listing.root} is ambiguous: {reason}. Convert one of its folders, "
        "or say which files make a patient"
    ]
    advice = ["A name given again adds a channel, and the name label makes a label map."]
    if suggestion is None:
        lines[0] += " in a CSV manifest, or with patterns such as image={patient}/ct.nii.gz."
        advice = []
    else:
        lines[0] += " with patterns relative to it, for example:"
        lines.append(f"  {shlex.join(suggestion.arguments)}")
        if suggestion.left_out:
            advice.append(f"These patterns leave out {abridged(suggestion.left_out)}.")
        if suggestion.incomplete:
            advice.append(f"They find incomplete patients: {abridged(suggestion.incomplete)}.")
    seen = folder.classifier.verdicts()
    if Content.GRADED in seen:
        other = suggest(replace(folder, classifier=ContentClassifier(Content.LABELS)))
        if other and not (suggestion and suggestion.arguments == other.arguments):
            lines.append("Or, if the scans whose values rise step by step are label maps:")
            lines.append(f"  {shlex.join(other.arguments)}")
    has_masks = any(content.is_label for content in seen) or any(
        is_label_name(path.name) for path in folder.files
    )
    is_flat = all(len(path.parts) == 1 for path in folder.files)
    if is_flat and not has_masks and not (suggestion and suggestion.has_labels):
        each = shlex.quote(f"image={(folder.wrapper / '{patient}').as_posix()}")
        advice.append(f"To take each file as a patient, pass --field {each}.")
    return ConversionError(Lines.of(*lines, " ".join([*advice, "Check with --dry-run."])))


def _try(folder: Folder, groups: Groups) -> Suggestion | None:
    listing, wrapper = folder.listing, folder.wrapper
    contents = _classify_groups(folder, groups)
    if contents is None:
        return None
    labels = {text: files for text, files in groups.items() if _is_label(text, contents[text])}
    images = common_patterns({text: files for text, files in groups.items() if text not in labels})
    labels = _without_orphans(labels, groups.keys() - labels.keys() - images.keys(), groups)
    is_certain = len(images) == len(labels) == 1 and contents[min(labels)].may_be_label
    labels = _merge_masks(labels, contents)
    if len(labels) > _MOST_PATTERNS:
        labels = common_patterns(labels)
    if not images or max(len(images), len(labels)) > _MOST_PATTERNS:
        return None
    names = [f"label{number}" if number > 1 else "label" for number in range(1, len(labels) + 1)]
    fields = [("image", text) for text in images] + list(zip(names, labels, strict=True))
    patterns = [
        Pattern(name, (wrapper / _with_extension(text, (images | labels)[text])).as_posix())
        for name, text in fields
    ]
    try:
        pairing = match_patterns(listing.root, patterns, {listing.root: listing})
    except ConversionError:
        return None
    # A loose pattern can match more than the files that it was made from.
    intended = {unwrapped(folder.root / path) for files in images.values() for path in files}
    cohort = pairing.finish(names, allow_unlabelled=True)
    if not cohort.cases or not intended.issuperset(pairing.files("image")):
        return None
    if labels and all(case.fields.keys() == {"image"} for case in cohort.cases):
        return None
    arguments = [word for pattern in patterns for word in ("--field", str(pattern))]
    if len(names) > 1:
        arguments += [word for name in names for word in ("--label", name)]
    if any(len(case.fields) < len(cohort.fields) for case in cohort.cases):
        arguments.append("--allow-unlabelled")
    missed = left_out(pairing, listing)
    is_certain &= not (missed or cohort.failures or re.search(r"\{session|\*", "".join(images)))
    return Suggestion(arguments, pairing, missed, list(cohort.failures), bool(labels), is_certain)


def _classify_groups(folder: Folder, groups: Groups) -> dict[str, Content] | None:
    """Classify each pattern's files. Return None if one has both images and label maps."""
    contents: dict[str, Content] = {}
    for text, files in groups.items():
        # A hundred organs need not all be read.
        if list(contents.values()).count(Content.MASK) >= _MOST_PATTERNS and may_be_label_name(
            text
        ):
            contents[text] = Content.MASK
            continue
        found = set(folder.classifier.sample([folder.root / path for path in files]).values())
        if any(content.is_label for content in found) and found & {Content.IMAGE, Content.UNCLEAR}:
            return None
        contents[text] = min(found, key=_PRECEDENCE.index)
    return contents


def _is_label(pattern: str, content: Content) -> bool:
    if content.is_label or content is Content.EMPTY or is_label_name(pattern):
        return True
    return content is not Content.IMAGE and may_be_label_name(pattern)


def _without_orphans(labels: Groups, unused: set[str], groups: Groups) -> Groups:
    """Drop a rare CT_mask if its CT_image is `unused`, since it was drawn on no other image."""
    common, names = common_patterns(groups), unused | set(map(without_image_role, unused))
    return {
        text: files
        for text, files in labels.items()
        if text in common or without_label_role(text) not in names
    }


def _merge_masks(labels: Groups, contents: dict[str, Content]) -> Groups:
    """Join the patterns of binary masks under {class}, unless they are several readers'."""
    masks = [text for text in labels if contents[text] in (Content.MASK, Content.EMPTY)]
    if len(masks) < 2 or any(map(_RATER.search, masks)):
        return labels
    head = re.sub(r"[^-_./ }]*$", "", common_start(masks))
    rests = [text.removeprefix(head)[::-1] for text in masks]
    tail = re.sub(r"^[^-_./ {]*", "", common_start(rests)[::-1])
    classes = [text.removeprefix(head).removesuffix(tail) for text in masks]
    if not all(re.fullmatch(r"[^/{}*]+", name) and not is_role(name) for name in classes):
        return labels
    merged = {path: patient for text in masks for path, patient in labels[text].items()}
    others = {text: files for text, files in labels.items() if text not in masks}
    return {f"{head}{{class}}{tail}": merged, **others}


def _with_extension(pattern: str, files: Iterable[Path]) -> str:
    """Return the pattern with its files' extension, or with none if they differ."""
    endings = {extension(path.name) for path in files}
    if len(endings) > 1:
        return pattern
    ending = endings.pop()
    return (pattern.removesuffix(".seg") if ".seg." in ending.lower() else pattern) + ending
