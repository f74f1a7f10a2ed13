"""Choosing each patient's series for the fields, and accounting for all others."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from asyncslice.checks import abridged, listing
from asyncslice.discovery.dicom.patients import Patient, group_patients, name_patients, name_visits
from asyncslice.discovery.dicom.selectors import (
    Selector,
    is_like,
    matching,
    parse_selectors,
    simplest_text,
)
from asyncslice.discovery.pairing import Pairing
from asyncslice.discovery.patterns import FieldPatterns
from asyncslice.errors import ConversionError, Lines, UsageError
from asyncslice.formats.dicom.series import ANNOTATIONS, Series, find_series
from asyncslice.formats.scan import Scan

_ONLY_IMAGE = Selector("image", "")
_ONLY_LABEL = Selector("label", "")
_NO_LABEL = Selector("label", "none")
_IDS_NOTE = (
    "Patient ids are the names of the source's folders or files, or a hash where patients share a "
    "folder. No DICOM tag that identifies a person is stored."
)
_LISTED_SERIES = 12


def choose_series(root: Path, files: Sequence[Path], wanted: FieldPatterns | None) -> Pairing:
    """Pair the series in `files` as --series says, or else in the only way that there is."""
    selectors = parse_selectors(wanted)
    found = find_series(files)
    if not found:
        raise ConversionError(f"{root} holds no DICOM file. --series chooses among DICOM series.")
    chooser = _Chooser(root, found, selectors)
    people = [
        patient
        for patient in group_patients(root, found)
        if patient.of_kind("image", "dose", *ANNOTATIONS)
    ]
    if not people:
        what = abridged([f"{series.path} ({_why_unused(series)})" for series in found])
        raise ConversionError(f"{root} holds no DICOM series that is a volume, but {what}.")
    visits = [chooser.visits(person) for person in people]
    names = name_patients(root, people)
    subjects = [name for name, own in zip(names, visits, strict=True) for _ in own]
    patients = [visit for own in visits for visit in own]
    ids = name_visits(root, subjects, patients)
    for name, subject, patient in zip(ids, subjects, patients, strict=True):
        chooser.choose(name, patient)
        if len(patients) > len(people):
            chooser.pairing.attributes[name] = {"subject": subject}
    if repeated := [subject for subject, count in Counter(subjects).items() if count > 1]:
        chooser.pairing.notes.append(
            f"Some people have the same kind of series in several studies ({abridged(repeated)}), "
            "so each study is a patient. Splits keep them together by the attribute 'subject'."
        )
    return chooser.finish()


class _Chooser:
    def __init__(self, root: Path, found: list[Series], selectors: list[Selector]) -> None:
        self.pairing = Pairing(root, "DICOM series")
        self._found = found
        self._wants_label = _NO_LABEL not in selectors
        selectors = [selector for selector in selectors if selector != _NO_LABEL]
        self._labels = [selector for selector in selectors if _is_for_labels(selector, found)]
        images = [selector for selector in selectors if selector not in self._labels]
        self._images = images or [_ONLY_IMAGE]
        image_fields = {selector.field for selector in self._images}
        if both := image_fields & {selector.field for selector in self._labels}:
            raise UsageError(f"--series gives the field {min(both)!r} both images and segments.")
        if self._wants_label and not self._labels and "label" not in image_fields:
            self._labels = [_ONLY_LABEL]
        for selector in self._images:
            self.pairing.expect(selector.field, "an image series")
        self._uses: dict[Series, list[str]] = defaultdict(list)
        self._owners: dict[Series, str] = {}
        self._drawn_on: dict[Series, Series] = {}
        self._failed: set[Series] = set()

    def visits(self, person: Patient) -> list[Patient]:
        """The person as one patient, or as one per study if a kind of series comes in several."""
        for selector in self._images:
            found = self._candidates(selector, person)
            studies = {(series.first.modality, series.first.study) for series in found}
            if len(studies) > len({modality for modality, _ in studies}):
                return [
                    study for study in person.studies() if self._candidates(self._images[0], study)
                ]
        return [person]

    def choose(self, name: str, patient: Patient) -> None:
        """Give a patient its fields, or a failure."""
        self._owners |= dict.fromkeys(patient.series, name)
        self._drawn_on |= patient.drawn_on
        try:
            images = [self._image(selector, patient) for selector in self._images]
            scans = {series: series.scan() for series in images}
            fields: dict[str, list[tuple[Series, Scan]]] = defaultdict(list)
            for selector, series in zip(self._images, images, strict=True):
                fields[selector.field].append((series, scans[series]))
            for field in dict.fromkeys(selector.field for selector in self._labels):
                fields[field] = self._annotations(field, patient, scans)
        except ConversionError as error:
            self.pairing.failures[name] = str(error)
            self._failed.update(patient.series)
            return
        for field, parts in fields.items():
            if parts:
                self.pairing.add_scans(name, field, [scan for _, scan in parts])
            for series, scan in parts:
                self._uses[series].append(field)
                if scan.is_segmentation:
                    self.pairing.labels.add(field)

    def finish(self) -> Pairing:
        """Complete the pairing, so that every series is used, refused or named as left out."""
        pairing = self.pairing
        if self._images == [_ONLY_IMAGE]:
            self._refuse_odd_modalities()
        else:
            for selector in self._images:
                pairing.channel_names.setdefault(selector.field, []).append(selector.series)
        for selector in self._labels:
            if selector.field in pairing.labels:
                pairing.expect(selector.field, "a SEG or RTSTRUCT that refers to it")
            elif selector != _ONLY_LABEL and not pairing.failures:
                present = [series for series in self._found if series.kind in ANNOTATIONS]
                raise ConversionError(
                    f"{selector} matches no SEG or RTSTRUCT of {pairing.root}, which has "
                    f"{listing(dict.fromkeys(map(_with_segments, present)))}."
                )
        pairing.notes.append(_IDS_NOTE)
        for series in sorted(self._found, key=lambda series: self._owners.get(series, "")):
            use = ", ".join(self._uses.get(series, ())) or "left out"
            use = "refused" if series in self._failed else use
            where = series.path.relative_to(pairing.root)
            owner = self._owners.get(series, "-")
            pairing.listing.append(f"{owner}: {_with_size(series)} in {where} -> {use}")
        self._account()
        return pairing

    def _candidates(self, selector: Selector, patient: Patient) -> list[Series]:
        if selector == _ONLY_IMAGE:
            return patient.of_kind("image")
        return matching(selector.series, patient.of_kind("image", "dose"))

    def _image(self, selector: Selector, patient: Patient) -> Series:
        found = self._candidates(selector, patient)
        if len(found) == 1:
            return found[0]
        if found:
            annotated = set(patient.drawn_on.values())
            found.sort(key=lambda series: series not in annotated)
            raise _several(selector, found, patient.of_kind("image", "dose"))
        if selector == _ONLY_IMAGE:
            problem = "It has no image series. Add that, or remove the patient. It has"
        else:
            problem = f"{selector} matches none of its image series. It has"
        raise ConversionError(_with_lines(f"{problem}:", patient.series))

    def _annotations(
        self, field: str, patient: Patient, images: dict[Series, Scan]
    ) -> list[tuple[Series, Scan]]:
        patterns: dict[Series, list[str]] = defaultdict(list)
        for selector in self._labels:
            if selector.field == field:
                for series in _find_annotations(selector, patient, list(images)):
                    patterns[series].append(selector.segments or "*")
        parts = []
        for series, wanted in patterns.items():
            scan = series.scan()
            kept = [
                part for part in scan.segments if any(is_like(text, part.name) for text in wanted)
            ]
            if kept:
                image = patient.drawn_on.get(series, next(iter(images)))
                grid = images.get(image) or image.scan()
                parts.append((series, replace(scan, segments=tuple(kept)).drawn_on([grid])))
        return parts

    def _account(self) -> None:
        pairing = self.pairing
        groups = defaultdict(list)
        for series in self._found:
            if series not in self._uses and series not in self._failed:
                groups[_why_unused(series)].append(series)
        for why, group in groups.items():
            names = abridged(
                [f"{series.path.relative_to(pairing.root)} ({series})" for series in group]
            )
            text = f"Left out {len(group)} DICOM series, {why}: {names}."
            kind, tags = group[0].kind, group[0].first
            is_mask = kind in ANNOTATIONS
            if kind == "unknown" and tags.problem:
                pairing.warnings.append(f"{text} {tags.problem}")
            elif kind == "unplaced":
                pairing.warnings.append(text)
            elif is_mask and self._labels == [_ONLY_LABEL]:
                image = self._drawn_on.get(group[0])
                drawn_on = "" if image is None else image.first.modality
                example = Selector("label", tags.modality, drawn_on)
                pairing.warnings.append(f"{text} To take such a mask, pass {example}.")
            elif kind in ("scout", "picture", "report") or (is_mask and not self._wants_label):
                pairing.notes.append(text)
            else:
                pairing.warnings.append(f"{text} --series NAME=TEXT takes in any series.")

    def _refuse_odd_modalities(self) -> None:
        """Fail the patients whose image, which no selector chose, is not of the usual modality."""
        images = [series for series, uses in self._uses.items() if "image" in uses]
        counts = Counter(sorted(filter(None, (series.first.modality for series in images))))
        usual = max(counts, key=counts.__getitem__, default="")
        for series in images:
            if series.first.modality not in (usual, ""):
                self.pairing.failures[self._owners[series]] = (
                    f"Its image is {series.first.modality}, but other patients' is {usual}. Take "
                    f"one kind, as with {Selector('image', usual)} --skip-errors, or mix them on "
                    f"purpose with {Selector('image', '*')}."
                )
                self._failed.add(series)


def _is_for_labels(selector: Selector, found: list[Series]) -> bool:
    kinds = {series.kind for series in matching(selector.series, found)}
    has_images, has_masks = bool(kinds & {"image", "dose"}), bool(kinds & {*ANNOTATIONS})
    if not selector.needs_annotation:
        return has_masks and not has_images
    # A label map may also be saved as an ordinary series.
    is_plain = selector.field == "label" and not (selector.drawn_on or selector.segments)
    return has_masks or not (is_plain and has_images)


def _find_annotations(selector: Selector, patient: Patient, images: list[Series]) -> list[Series]:
    """The matching masks that lie on the first of the chosen images that has any."""
    found = matching(selector.series, patient.of_kind(*ANNOTATIONS))
    if selector.drawn_on:
        bases = matching(selector.drawn_on, patient.of_kind("image"))
        return [series for series in found if patient.drawn_on.get(series) in bases]
    groups = [
        [series for series in found if patient.drawn_on.get(series) is image] for image in images
    ]
    # One that cannot be read may well be the patient's label map.
    damaged = [
        series for series in found if series.first.problem and series not in patient.drawn_on
    ]
    if selector != _ONLY_LABEL:
        return damaged + next(filter(None, groups), found)
    found = damaged + next(filter(None, groups), [])
    if len(found) > 1:
        raise _several(selector, found, patient.of_kind(*ANNOTATIONS))
    return found


def _several(selector: Selector, found: list[Series], among: list[Series]) -> ConversionError:
    texts = [text for series in found if (text := simplest_text(series, among))]
    example = texts and replace(selector, series=texts[0])
    if not example:
        remedy = "Nothing tells them apart, so move all but one out of the source"
    elif selector.series:
        remedy = f"Make the selector narrower, as in {example.series!r}"
    else:
        remedy = f"Choose one, as with {example}"
    if selector == _ONLY_LABEL:
        remedy += f", or merge them with {Selector('label', '*')}"
    what = "SEG and RTSTRUCT files" if selector == _ONLY_LABEL else "image series"
    start = f"{selector} matches" if selector.series else "It has"
    return ConversionError(_with_lines(f"{start} {len(found)} {what}. {remedy}:", found))


def _with_lines(heading: str, found: list[Series]) -> Lines:
    lines = [f"{_with_size(series)} in {series.path}" for series in found]
    if len(lines) > _LISTED_SERIES:
        lines[_LISTED_SERIES:] = [f"... and {len(lines) - _LISTED_SERIES} more."]
    return Lines.of(heading, *(f"    {line}" for line in lines))


def _with_size(series: Series) -> str:
    pixels = series.first.pixels
    if pixels is None or series.kind in ANNOTATIONS:
        return str(series)
    frames = sum(len(file.frames) for file in series.instances)
    return f"{series}, {pixels.layout.columns} x {pixels.layout.rows} x {frames}"


def _with_segments(series: Series) -> str:
    try:
        return f"{series}: {', '.join(segment.name for segment in series.scan().segments)}"
    except ConversionError:
        return str(series)


def _why_unused(series: Series) -> str:
    reasons = {
        "scout": "as scouts",
        "picture": "as reference pictures among the slices",
        "report": "as reports or plans",
        "unplaced": "as images without a position in the patient",
        "unknown": "as unreadable",
        "SEG": "as masks that were not chosen",
        "RTSTRUCT": "as masks that were not chosen",
    }
    return reasons.get(series.kind, "as not chosen")
