"""Making a patient of each time frame."""

from dataclasses import replace

from asyncslice.checks import abridged
from asyncslice.discovery.cases import Case, Cohort
from asyncslice.errors import ConversionError
from asyncslice.formats.readers import inspect


def frame_id(series: str, frame: int) -> str:
    """The id of the patient that a frame becomes."""
    return f"{series}_frame{frame:03}"


def split_frames(cohort: Cohort) -> Cohort:
    """A patient for each frame, with the attributes `subject` and `frame`."""
    cases, failures, static = [], dict(cohort.failures), []
    for case in cohort.cases:
        if case.frame is not None:
            cases.append(case)
            continue
        try:
            counts = _count_frames(case)
        except ConversionError as error:
            failures[case.id] = str(error)
            continue
        count = max(counts.values())
        static += [file for file, frames in counts.items() if frames < count]
        for frame in range(count):
            attributes = {"subject": case.id, **case.attributes, "frame": frame}
            cases.append(Case(frame_id(case.id, frame), case.fields, attributes, frame))
    warnings = list(cohort.warnings)
    if static:
        warnings.append(
            "These files have one frame, which every frame of their patient gets: "
            f"{abridged(static)}. A label map that was drawn on one frame is wrong for the others "
            "if the anatomy moves."
        )
    cases.sort(key=lambda case: case.id)
    return replace(cohort, cases=cases, failures=dict(sorted(failures.items())), warnings=warnings)


def _count_frames(case: Case) -> dict[str, int]:
    scans = [
        scan
        for source in case.fields.values()
        for scan in source.scans or map(inspect, source.files)
    ]
    # The layers of a segmentation are no time frames.
    counts = {str(scan.path): 1 if scan.is_segmentation else scan.channels for scan in scans}
    series = {frames: file for file, frames in counts.items() if frames > 1}
    if len(series) > 1:
        described = " and ".join(f"{file} has {frames}" for frames, file in series.items())
        raise ConversionError(
            f"Its files differ in their frames: {described}. Save them with the same frames."
        )
    return counts
