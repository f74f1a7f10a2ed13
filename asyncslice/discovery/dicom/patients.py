"""Which series are one patient's, and what to call that patient without the use of a tag."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from asyncslice.discovery.names import is_role
from asyncslice.formats.dicom.series import ANNOTATIONS, Series
from asyncslice.formats.names import stem

Parts = tuple[str, ...]


@dataclass(eq=False)
class Patient:
    """The series of one person, or of one of a person's studies.

    Attributes:
        drawn_on: For each SEG and RTSTRUCT, the series that it refers to, if that is there.
    """

    series: list[Series] = field(default_factory=list)
    drawn_on: dict[Series, Series] = field(default_factory=dict)

    def of_kind(self, *kinds: str) -> list[Series]:
        """Its series of these kinds."""
        return [series for series in self.series if series.kind in kinds]

    def studies(self) -> list["Patient"]:
        """A patient for each study. An annotation goes with its image."""
        studies: dict[str, Patient] = defaultdict(lambda: Patient([], self.drawn_on))
        for series in self.series:
            studies[self.drawn_on.get(series, series).first.study].series.append(series)
        return list(studies.values())


def group_patients(found: Sequence[Series]) -> list[Patient]:
    """Group by PatientID; where that is blank, by study, and failing that by folder."""
    owners = {series: _person(series) for series in found}
    images: dict[str, list[Series]] = defaultdict(list)
    for series in found:
        if series.kind == "image":
            uids = {uid for one in series.instances for uid in (one.series, one.uid)}
            for uid in (uids | {f"space {series.first.space}"}) - {"", "space "}:
                images[uid].append(series)
    drawn_on = {}
    for series in found:
        if series.kind in ANNOTATIONS and (image := _referred_image(series, images, owners)):
            drawn_on[series], owners[series] = image, owners[image]
    patients: dict[object, Patient] = defaultdict(Patient)
    for series in found:
        patient = patients[owners[series]]
        patient.series.append(series)
        if series in drawn_on:
            patient.drawn_on[series] = drawn_on[series]
    return list(patients.values())


def name_patients(root: Path, patients: Sequence[Patient]) -> list[str]:
    """Ids from the source's own names: for each, the topmost folder that holds nobody else."""
    places = [_places(root, patient) for patient in patients]
    sharers = Counter(
        prefix
        for some in places
        for prefix in {parts[:end] for parts in some for end in range(len(parts) + 1)}
    )
    own = [_own_prefix(some, sharers) for some in places]
    names = [
        _name(root, patient, some, prefix)
        for patient, some, prefix in zip(patients, places, own, strict=True)
    ]
    counts = Counter(names)
    names = [
        "_".join(prefix) if counts[name] > 1 and prefix else name
        for name, prefix in zip(names, own, strict=True)
    ]
    counts = Counter(names)
    return [
        name if name and counts[name] == 1 else f"{name or 'study'}-{_digest(patient)}"
        for name, patient in zip(names, patients, strict=True)
    ]


def _person(series: Series) -> object:
    first = series.first
    return ("id", first.patient) if first.patient else first.study or first.path.parent


def _referred_image(
    annotation: Series, images: dict[str, list[Series]], owners: dict[Series, object]
) -> Series | None:
    """By UID; or, where an anonymiser has broken those, the only image in the same space."""
    named = {series for uid in annotation.first.drawn_on for series in images.get(uid, ())}
    candidates = named or set(images.get(f"space {annotation.first.space}", ()))
    if len(candidates) > 1:
        candidates = {series for series in candidates if owners[series] == owners[annotation]}
    return candidates.pop() if len(candidates) == 1 else None


def _places(root: Path, patient: Patient) -> set[Parts]:
    """Where its images are: a series' folders, or the one file that holds all of its slices."""
    places = set()
    for series in patient.of_kind("image") or patient.series:
        if len(series.instances) == 1:
            *folders, name = series.first.path.relative_to(root).parts
            places.add((*folders, stem(name)))
        else:
            parents = {one.path.parent for one in series.instances}
            places |= {folder.relative_to(root).parts for folder in parents}
    return places


def _own_prefix(places: set[Parts], sharers: Counter[Parts]) -> Parts | None:
    parts = min(places)
    prefixes = (parts[:end] for end in range(len(parts) + 1))
    return next((prefix for prefix in prefixes if sharers[prefix] == 1), None)


def _name(root: Path, patient: Patient, places: set[Parts], prefix: Parts | None) -> str:
    if prefix is None:
        return ""
    # Where one of its own folders bears the PatientID, that is the one that stands for it.
    if (known := patient.series[0].first.patient) in min(places)[max(len(prefix) - 1, 0) :]:
        return known
    if prefix:
        return prefix[-1]
    tops = {parts[:1] for parts in places}
    top = "".join(tops.pop()) if len(tops) == 1 else ""
    is_telling = top and not is_role(top) and top.upper() != "DICOM" and root.name != known
    return top if is_telling else root.name


def _digest(patient: Patient) -> str:
    """Of UIDs, since a short PatientID could be found again by trying them all."""
    images = patient.of_kind("image") or patient.series
    uid = min(one.first.study or one.first.series or str(one.first.path) for one in images)
    who = patient.series[0].first.patient
    return hashlib.sha256(f"{uid} {who}".encode(errors="replace")).hexdigest()[:10]
