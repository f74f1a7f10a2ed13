"""Which series are one patient's, and what to call that patient without the use of a tag."""

import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path

from asyncslice.discovery.names import is_role, is_split_name
from asyncslice.formats.dicom.series import ANNOTATIONS, Series
from asyncslice.formats.names import stem

Parts = tuple[str, ...]
# A shorter PatientID, such as "1", occurs in folders' names by chance.
_SHORTEST_RECORD_NUMBER = 4
_VISIT = re.compile(
    r"(?:ses(?:sion)?|visit|study|exam|tp|time[-_ ]?point|baseline|follow[-_ ]?up|pre|post|day|week"
    r"|month|year)(?:[-_ ]?(?:\d+|op|treatment))?"
    r"|(?:19|20)\d\d(?:[-_.]?[01]\d[-_.]?[0-3]\d(?:\D.*)?)?|\d\d-\d\d-(?:19|20)\d\d.*",
    re.IGNORECASE,
)


@dataclass(eq=False)
class Patient:
    """The series of one person, or of one of a person's studies.

    Attributes:
        drawn_on: For each SEG and RTSTRUCT, the series that it refers to, if that is there.
    """

    series: list[Series] = field(default_factory=list)
    drawn_on: dict[Series, Series] = field(default_factory=dict)

    def of_kind(self, *kinds: str) -> list[Series]:
        """The patient's series of these kinds."""
        return [series for series in self.series if series.kind in kinds]

    def studies(self) -> list["Patient"]:
        """A patient for each study. An annotation goes with its image."""
        studies: dict[str, Patient] = defaultdict(lambda: Patient([], self.drawn_on))
        for series in self.series:
            studies[self.drawn_on.get(series, series).first.study].series.append(series)
        return list(studies.values())


def group_patients(root: Path, found: Sequence[Series]) -> list[Patient]:
    """Group by PatientID; where that is blank or a placeholder, by study and folder."""
    # An id of zeros is no placeholder where others count on from it.
    widths = {len(series.first.person) for series in found if series.first.person.isdecimal()}
    owners: dict[Series, object] = {
        series: series.first.patient
        for series in found
        if series.first.person
        or (series.first.patient.isdecimal() and len(series.first.patient) in widths)
    }
    owners |= _anonymous_owners(root, [series for series in found if series not in owners])
    images: dict[str, list[Series]] = defaultdict(list)
    for series in found:
        if series.kind == "image":
            uids = {uid for file in series.instances for uid in (file.series, file.uid)}
            for uid in (uids | {f"space {series.first.space}"}) - {"", "space "}:
                images[uid].append(series)
    patients: dict[object, Patient] = defaultdict(Patient)
    for series in found:
        image = _referred_image(series, images, owners) if series.kind in ANNOTATIONS else None
        patient = patients[owners[image or series]]
        patient.series.append(series)
        if image:
            patient.drawn_on[series] = image
    return list(patients.values())


def name_patients(root: Path, patients: Sequence[Patient]) -> list[str]:
    """Ids from the source's own names: for each, the topmost folder that holds nobody else."""
    places = [_places(root, patient) for patient in patients]
    prefixes = _own_prefixes(places)
    names = [
        _name(root, patient, own, prefix)
        for patient, own, prefix in zip(patients, places, prefixes, strict=True)
    ]
    counts = Counter(names)
    names = [
        "_".join(prefix) if counts[name] > 1 and prefix else name
        for name, prefix in zip(names, prefixes, strict=True)
    ]
    return _made_unique(names, patients)


def name_visits(root: Path, subjects: Sequence[str], visits: Sequence[Patient]) -> list[str]:
    """Ids for people's studies: the person's id and, if there are several, the study's folder."""
    counts = Counter(subjects)
    ids = []
    for subject, visit, own in zip(subjects, visits, name_patients(root, visits), strict=True):
        ending = own.removeprefix(subject + "_")
        known = visit.series[0].first.person
        if len(known) >= _SHORTEST_RECORD_NUMBER and known not in subject:
            ending = re.sub(rf"[-_. ]*{re.escape(known)}", "", ending).strip("-_. ")
        is_whole = counts[subject] == 1 or own == subject or not ending
        ids.append(subject if is_whole else f"{subject}_{ending}")
    return _made_unique(ids, visits)


def _made_unique(names: Sequence[str], patients: Sequence[Patient]) -> list[str]:
    counts = Counter(names)
    return [
        name if name and counts[name] == 1 else f"{name or 'study'}-{_digest(patient)}"
        for name, patient in zip(names, patients, strict=True)
    ]


def _anonymous_owners(root: Path, found: Sequence[Series]) -> dict[Series, object]:
    """A person for each study, but one for the studies in folders such as p1/2019 and p1/2021."""
    by_uid: dict[object, list[Series]] = defaultdict(list)
    for series in found:
        by_uid[series.first.study or series.first.path.parent].append(series)
    depth = len(_common_folders(_image_folders(found)))
    studies: list[Patient] = []
    for group in by_uid.values():
        # A study that has a folder to itself is one person's, whatever its series are called.
        own = _common_folders(_image_folders(group))[depth:]
        is_personal = not all(map(_is_grouping, own))
        studies += map(Patient, [group] if is_personal else _split_shared_study(group))
    owners: dict[Series, object] = {series: study for study in studies for series in study.series}
    imaged = [study for study in studies if study.of_kind("image")]
    places = [_places(root, study) for study in imaged]
    everybody = _common_folders(place for own in places for place in own)
    siblings: dict[Parts, dict[Patient, str]] = defaultdict(dict)
    for study, prefix in zip(imaged, _own_prefixes(places), strict=True):
        if prefix and len(prefix) > len(everybody) + 1:
            siblings[prefix[:-1]][study] = prefix[-1]
    for parent, names in siblings.items():
        # Beside 1850 and 2150, folders called 1999 and 2000 are people, and not years.
        numbers = [name for name in names.values() if name.isdecimal()]
        is_numbered = not all(map(_VISIT.fullmatch, numbers))
        for study, name in names.items():
            if _is_visit(name, parent[-1]) and not (is_numbered and name in numbers):
                owners |= dict.fromkeys(study.series, parent)
    return owners


def _image_folders(found: Iterable[Series]) -> list[Parts]:
    return [series.first.path.parent.parts for series in found if series.kind == "image"]


def _is_visit(name: str, parent: str) -> bool:
    return bool(_VISIT.fullmatch(name) or is_role(name)) and not _is_grouping(parent)


def _is_grouping(name: str) -> bool:
    """Whether a folder is named for a part of the dataset, as "train" is, and not for a person."""
    return is_split_name(name) and not re.search(r"\d", name)


def _split_shared_study(group: list[Series]) -> list[list[Series]]:
    """Tell apart the folders to which an anonymiser has given one study UID.

    No study has two series of the same number and description, whereas two people's do.
    """
    depth = len(_common_folders(_image_folders(group)))
    folders: dict[Parts, list[Series]] = defaultdict(list)
    for series in group:
        folders[series.first.path.parent.parts[: depth + 1]].append(series)
    kinds = [
        {str(series) for series in part if series.kind == "image"} for part in folders.values()
    ]
    if sum(map(len, kinds)) == len(set().union(*kinds)):
        return [group]
    return [person for part in folders.values() for person in _split_shared_study(part)]


def _common_folders(paths: Iterable[Parts]) -> Parts:
    """The folders with which all paths begin."""
    levels = (set(names) for names in zip(*paths, strict=False))
    return tuple(names.pop() for names in takewhile(lambda names: len(names) == 1, levels))


def _referred_image(
    annotation: Series, images: dict[str, list[Series]], owners: dict[Series, object]
) -> Series | None:
    """The image that a mask's UIDs name or, if those are broken, the only one in its space."""
    named = {series for uid in annotation.first.drawn_on for series in images.get(uid, ())}
    candidates = named or set(images.get(f"space {annotation.first.space}", ()))
    if len(candidates) > 1:
        candidates = {series for series in candidates if owners[series] == owners[annotation]}
    return candidates.pop() if len(candidates) == 1 else None


def _places(root: Path, patient: Patient) -> set[Parts]:
    """The folders of a patient's images, or the one file that holds all of a series."""
    places = set()
    for series in patient.of_kind("image") or patient.series:
        if len(series.instances) == 1:
            *folders, name = series.first.path.relative_to(root).parts
            places.add((*folders, stem(name)))
        else:
            parents = {file.path.parent for file in series.instances}
            places |= {folder.relative_to(root).parts for folder in parents}
    return places


def _own_prefixes(places: Sequence[set[Parts]]) -> list[Parts | None]:
    """For each patient's places, the topmost folder that holds nobody else's, if there is one."""
    sharers = Counter(
        prefix
        for own in places
        for prefix in {parts[:end] for parts in own for end in range(len(parts) + 1)}
    )
    found = []
    for parts in map(min, places):
        own = [parts[:end] for end in range(len(parts) + 1) if sharers[parts[:end]] == 1]
        # The only patient in a folder "test" is not called that.
        named = (prefix for prefix in own if not (prefix and _is_grouping(prefix[-1])))
        found.append(next(named, own[0] if own else None))
    return found


def _name(root: Path, patient: Patient, places: set[Parts], prefix: Parts | None) -> str:
    if prefix is None:
        return ""
    if prefix:
        return prefix[-1]
    # The source's only patient is named after its top folder, or else after the source.
    top = next(iter(_common_folders(places)), "")
    is_telling = top and not is_role(top) and top.upper() != "DICOM"
    return top if is_telling and root.name != patient.series[0].first.patient else root.name


def _digest(patient: Patient) -> str:
    """A hash of UIDs. A hash of a short PatientID alone could be reversed by trying them all."""
    firsts = [series.first for series in patient.of_kind("image") or patient.series]
    uid = min(first.study or first.series or str(first.path) for first in firsts)
    who = patient.series[0].first.patient
    return hashlib.sha256(f"{uid} {who}".encode(errors="replace")).hexdigest()[:10]
