"""Giving the classes that label files name the same values in every patient."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace

from asyncslice.alignment.placement import open_scans
from asyncslice.checks import listing
from asyncslice.discovery.cases import Cohort, FieldSource
from asyncslice.errors import ConversionError
from asyncslice.formats.scan import Scan, Segment


def number_classes(cohort: Cohort, known: Mapping[str, Mapping[str, str]] = {}) -> Cohort:
    """The cohort with the class names of its label files, and a value for each of their segments.

    A label map keeps its values, and lends them its names. The segments of a segmentation go by
    name: they keep their files' values if all files agree on those, and are numbered otherwise.

    Args:
        known: The `class_names` of a store that is being updated. These keep their values.
    """
    for name in cohort.labels:
        fixed = {int(value): text for value, text in known.get(name, {}).items()}
        is_merged = any(case.fields[name].classes for case in cohort.cases if name in case.fields)
        cohort = (_renumber_masks if is_merged else _number_segments)(cohort, name, fixed)
    return cohort


def _renumber_masks(cohort: Cohort, field: str, known: dict[int, str]) -> Cohort:
    """Discovery numbers a mask per class in the order of the names, without regard to a store."""
    masks = [Segment(name, int(value)) for value, name in cohort.class_names[field].items()]
    values = _values(masks, known)
    new = {mask.value: values[mask.name] for mask in masks}
    classes = {
        case.id: tuple(new[value] for value in case.fields[field].classes)
        for case in cohort.cases
        if field in case.fields
    }
    return _with_classes(cohort, field, classes, {value: name for name, value in values.items()})


def _with_classes(
    cohort: Cohort, field: str, classes: dict[str, tuple[int, ...]], names: dict[int, str]
) -> Cohort:
    cases = [
        replace(case, fields={**case.fields, field: replace(case.fields[field], classes=own)})
        if (own := classes.get(case.id))
        else case
        for case in cohort.cases
    ]
    named = {field: {str(value): names[value] for value in sorted(names)}} if names else {}
    return replace(cohort, cases=cases, class_names=cohort.class_names | named)


def _number_segments(cohort: Cohort, field: str, known: dict[int, str]) -> Cohort:
    given = {int(value): name for value, name in cohort.class_names.get(field, {}).items()}
    maps: dict[str, Scan] = {}
    segmented: dict[str, list[Segment]] = {}
    for case in cohort.cases:
        scans = _scans(case.fields.get(field))
        segments = [segment for scan in scans for segment in scan.segments]
        if scans and all(scan.is_segmentation for scan in scans) and not _defers(scans, given):
            segmented[case.id] = segments
        elif len(scans) == 1:
            maps[case.id] = scans[0]
    names, warnings = (given, []) if given else _agreed_names(maps)
    values = _values([one for some in segmented.values() for one in some], known | names)
    warnings += _doubts(segmented, values, [] if names else list(maps))
    classes = {
        patient: tuple(values[one.name] for one in some) for patient, some in segmented.items()
    }
    names = names | {value: name for name, value in values.items()}
    cohort = _with_classes(cohort, field, classes, names)
    return replace(cohort, warnings=cohort.warnings + warnings)


def _scans(source: FieldSource | None) -> list[Scan]:
    if source is None:
        return []
    try:
        return list(open_scans(source))
    except ConversionError:
        return []  # It is reported with the patient's other faults.


def _defers(scans: list[Scan], given: dict[int, str]) -> bool:
    """Whether a file's values stand, since the source names them and the file's own names differ.

    So it is where an nnU-Net dataset was drawn in Slicer, as "Segment_1" and "Segment_2".
    """
    return (
        [scan.channels for scan in scans] == [1]
        and all(one.value in given for one in scans[0].segments)
        and not any(one.name in given.values() for one in scans[0].segments)
    )


def _agreed_names(maps: dict[str, Scan]) -> tuple[dict[int, str], list[str]]:
    """The names on which label maps agree, and a warning if there are others."""
    tables = {scan.segments: patient for patient, scan in reversed(maps.items())}
    owners = {(one.value, one.name): patient for table, patient in tables.items() for one in table}
    clashes = _clashes(owners)
    disputed = {pair for clash in clashes for pair in clash}
    names = {value: name for value, name in owners if (value, name) not in disputed}
    if not clashes:
        return names, []
    example = ", but ".join(
        f"{value} is {name!r} in {owners[value, name]!r}" for value, name in clashes[0][:2]
    )
    return names, [
        f"The label maps name their values differently: {example}. They keep their values, and "
        f"the {len({value for value, _ in disputed})} in dispute stay unnamed. To join them by "
        "name, convert each kind to a store of its own, and open those with classes=."
    ]


def _clashes(pairs: Iterable[tuple[int, str]]) -> list[list[tuple[int, str]]]:
    """The (value, name) pairs that share their value, or their name, with another."""
    groups: dict[int | str, list[tuple[int, str]]] = defaultdict(list)
    for pair in sorted(set(pairs)):
        for key in pair:
            groups[key].append(pair)
    return [group for group in groups.values() if len(group) > 1]


def _values(segments: list[Segment], fixed: dict[int, str]) -> dict[str, int]:
    """The files' own values if nothing contradicts them; else the next free ones, by name."""
    own = {(one.value, one.name) for one in segments}
    if not _clashes(own | fixed.items()):
        return {name: value for value, name in own}
    values = {name: value for value, name in fixed.items()}
    new = sorted({one.name for one in segments} - values.keys())
    values |= {name: value for value, name in enumerate(new, max(fixed, default=0) + 1)}
    return {one.name: values[one.name] for one in segments}


def _doubts(
    segmented: dict[str, list[Segment]], values: dict[str, int], unnamed: list[str]
) -> list[str]:
    warnings = []
    lacking = {
        patient: absent
        for patient, segments in segmented.items()
        if (absent := values.keys() - {one.name for one in segments})
    }
    if lacking:
        patient, absent = next(iter(lacking.items()))
        warnings.append(
            f"Segments are missing for {len(lacking)} of the patients: {patient!r} has none for "
            f"{listing(sorted(absent))}. Such classes count as absent from the scan."
        )
    spellings = defaultdict(list)
    for name in sorted(values):
        spellings["".join(filter(str.isalnum, name.casefold()))].append(name)
    if alike := [names for names in spellings.values() if len(names) > 1]:
        warnings.append(
            f"The names {listing(alike[0])} are different classes. To merge them, give them one "
            "value with classes=."
        )
    if unnamed and any(
        values[one.name] != one.value for some in segmented.values() for one in some
    ):
        warnings.append(
            f"Segments are numbered by name, but the label map of {unnamed[0]!r} names no classes "
            "and keeps its values. Check with `asyncslice info` that they mean the same."
        )
    return warnings
