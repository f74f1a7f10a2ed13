"""Giving the classes that label files name the same values in every patient."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

from asyncslice.alignment.placement import open_scans
from asyncslice.checks import listing
from asyncslice.discovery.cases import Cohort, FieldSource
from asyncslice.errors import ConversionError
from asyncslice.formats.scan import Scan, Segment
from asyncslice.spelling import class_key, names_by_value

# By patient, the classes that its label files name.
Segments = dict[str, tuple[Segment, ...]]


def number_classes(cohort: Cohort, known: Mapping[str, Mapping[str, str]] = {}) -> Cohort:
    """Give the cohort the class names of its label files, and a value for each of their segments.

    A whole label map keeps its values, and lends them its names. Masks and segments go by name, in
    any spelling: they keep their files' values if all files agree, and are numbered otherwise.

    Args:
        known: The `class_names` of a store that is being updated. These keep their values.
    """
    for field in cohort.labels:
        fixed = names_by_value(known.get(field, {}))
        if any(case.fields[field].classes for case in cohort.cases if field in case.fields):
            cohort = _number_masks(cohort, field, fixed)
        else:
            cohort = _number_segments(cohort, field, fixed)
    return cohort


def namesakes(names: Iterable[str]) -> list[list[str]]:
    """Return the groups of names that differ only in spelling."""
    groups = defaultdict(list)
    for name in sorted(set(names)):
        groups[class_key(name)].append(name)
    return [group for group in groups.values() if len(group) > 1]


def _number_masks(cohort: Cohort, field: str, known: dict[int, str]) -> Cohort:
    """Renumber a mask per class, which discovery numbers without regard to spelling or a store."""
    masks = names_by_value(cohort.class_names[field])
    classes = {case.id: case.fields[field].classes for case in cohort.cases if field in case.fields}
    # Large cohorts have few distinct sets of masks.
    sets = Counter(classes.values())
    name_sets = Counter({tuple(masks[value] for value in own): sets[own] for own in sets})
    # A class that only failed patients have keeps its place.
    name_sets.update({(name,): 0 for name in masks.values()})
    spelled = _usual_spellings(name_sets, known.values())
    numbered = enumerate(sorted(set(spelled.values())), 1)
    values = _choose_values({Segment(name, value) for value, name in numbered}, known)
    renumbered = {own: tuple(values[spelled[masks[value]]] for value in own) for own in sets}
    classes = {patient: renumbered[own] for patient, own in classes.items()}
    return _with_classes(cohort, field, classes, {value: name for name, value in values.items()})


def _number_segments(cohort: Cohort, field: str, known: dict[int, str]) -> Cohort:
    """Number the segments of segmentations, and take the names that whole label maps carry."""
    given = names_by_value(cohort.class_names.get(field, {}))
    segmentations: Segments = {}
    maps: Segments = {}
    for case in cohort.cases:
        scans = _scans(case.fields.get(field))
        segments = tuple(segment for scan in scans for segment in scan.segments)
        if scans and all(scan.is_segmentation for scan in scans) and not _defers(scans, given):
            segmentations[case.id] = segments
        elif len(scans) == 1:
            maps[case.id] = () if given else segments
    tables = Counter([*segmentations.values(), *maps.values()])
    name_sets: Counter[tuple[str, ...]] = Counter()
    for table, count in tables.items():
        name_sets[tuple(segment.name for segment in table)] += count
    spelled = _usual_spellings(name_sets, [*known.values(), *given.values()])
    respelled = {
        table: tuple(Segment(spelled[segment.name], segment.value) for segment in table)
        for table in tables
    }
    segmentations = {patient: respelled[table] for patient, table in segmentations.items()}
    named_maps = {patient: respelled[table] for patient, table in maps.items() if table}
    disputes = _clashes(_distinct(named_maps))
    agreed = _distinct(named_maps).difference(*disputes)
    names = given or {segment.value: segment.name for segment in agreed}
    if disputes:
        warning = _dispute_warning(named_maps, disputes)
        cohort = replace(cohort, warnings=[*cohort.warnings, warning])
    values = _choose_values(_distinct(segmentations), known | names)
    if not names and (unnamed := sorted(maps.keys() - segmentations.keys())):
        _require_own_values(segmentations, values, unnamed[0])
    if not (given or disputes) and values.keys() - set(names.values()):
        # Nobody drew the other patients' segments in a map that does not name them.
        segmentations |= named_maps
        values |= {name: value for value, name in names.items()}
    classes = {
        patient: tuple(values[segment.name] for segment in table)
        for patient, table in segmentations.items()
    }
    names = names | {value: name for name, value in values.items()}
    return _with_classes(cohort, field, classes, names)


def _usual_spellings(name_sets: Counter[tuple[str, ...]], fixed: Collection[str]) -> dict[str, str]:
    """Map each name to its class's: a `fixed` spelling, or else the one that most patients use.

    Spellings that occur in one patient, or that are both fixed, are different classes.

    Args:
        name_sets: How many patients have each set of names.
    """
    uses: dict[str, Counter[str]] = defaultdict(Counter)
    apart = {class_key(group[0]) for group in namesakes(fixed)}
    for names, patients in name_sets.items():
        apart.update(class_key(group[0]) for group in namesakes(names))
        for name in set(names):
            uses[class_key(name)][name] += patients
    usual = {key: max(sorted(counts), key=counts.__getitem__) for key, counts in uses.items()}
    usual |= {class_key(name): name for name in fixed}
    return {
        name: name if key in apart else usual[key]
        for key, counts in uses.items()
        for name in counts
    }


def _scans(source: FieldSource | None) -> list[Scan]:
    if source is None:
        return []
    try:
        return list(open_scans(source))
    except ConversionError:
        return []  # It is reported with the patient's other faults.


def _defers(scans: list[Scan], given: dict[int, str]) -> bool:
    """Tell whether a file's values stand, since the source names them and its own names differ.

    So it is where an nnU-Net dataset was drawn in Slicer, as "Segment_1" and "Segment_2".
    """
    keys = set(map(class_key, given.values()))
    return (
        [scan.channels for scan in scans] == [1]
        and all(segment.value in given for segment in scans[0].segments)
        and not any(class_key(segment.name) in keys for segment in scans[0].segments)
    )


def _distinct(tables: Segments) -> set[Segment]:
    return {segment for table in set(tables.values()) for segment in table}


def _clashes(segments: set[Segment]) -> list[list[Segment]]:
    """Return the groups of classes that share a value but not a name, or the other way round."""
    groups: dict[int | str, list[Segment]] = defaultdict(list)
    for segment in sorted(segments, key=lambda segment: (segment.value, segment.name)):
        groups[segment.value].append(segment)
        groups[segment.name].append(segment)
    return [group for group in groups.values() if len(group) > 1]


def _dispute_warning(maps: Segments, disputes: list[list[Segment]]) -> str:
    def describe(segment: Segment) -> str:
        patient = next(patient for patient, table in maps.items() if segment in table)
        return f"{segment.value} is {segment.name!r} in {patient!r}"

    values = {segment.value for group in disputes for segment in group}
    return (
        "The label maps name their values differently: "
        f"{', but '.join(map(describe, disputes[0][:2]))}. They keep their values, and the "
        f"{len(values)} in dispute stay unnamed. To join them by name, convert each kind to a "
        "store of its own, and open those with classes=."
    )


def _choose_values(segments: set[Segment], fixed: dict[int, str]) -> dict[str, int]:
    """Keep the files' own values if nothing contradicts them; else take the next free ones."""
    if not _clashes(segments | {Segment(name, value) for value, name in fixed.items()}):
        return {segment.name: segment.value for segment in segments}
    values = {name: value for value, name in fixed.items()}
    new = sorted({segment.name for segment in segments} - values.keys())
    values |= {name: value for value, name in enumerate(new, max(fixed, default=0) + 1)}
    return {segment.name: values[segment.name] for segment in segments}


def _require_own_values(segmentations: Segments, values: dict[str, int], unnamed: str) -> None:
    """Refuse to renumber segments beside a label map whose values can only be guessed at."""
    for patient, table in segmentations.items():
        for segment in table:
            if values[segment.name] != segment.value:
                raise ConversionError(
                    f"The label files number their classes differently, so {segment.name!r} of "
                    f"{patient!r} would become {values[segment.name]}. But the label map of "
                    f"{unnamed!r} names no classes, so nothing tells what its values are. Name "
                    'them in a dataset.json in the source, as in {"labels": {"liver": 1}}.'
                )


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
    return replace(
        cohort,
        cases=cases,
        class_names=cohort.class_names | named,
        warnings=cohort.warnings + _class_warnings(classes, names),
    )


def _class_warnings(classes: dict[str, tuple[int, ...]], names: dict[int, str]) -> list[str]:
    warnings = []
    drawn = set().union(*set(classes.values()))
    if lacking := [patient for patient, own in classes.items() if drawn.difference(own)]:
        absent = sorted(names[value] for value in drawn.difference(classes[lacking[0]]))
        warnings.append(
            f"Masks are missing for {len(lacking)} of the patients: {lacking[0]!r} has none for "
            f"{listing(absent)}. What such a patient leaves unlabelled reads as the ignore value. "
            'If a missing mask means an absent structure, open it with unannotated="background".'
        )
    if alike := namesakes(names[value] for value in drawn):
        warnings.append(
            f"The names {listing(alike[0])} stay different classes, since one patient has both or "
            "the store has them so. To merge them, give them one value with classes=."
        )
    return warnings
