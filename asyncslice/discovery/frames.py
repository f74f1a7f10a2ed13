"""Making a patient of each time frame."""

from asyncslice.checks import abridged
from asyncslice.discovery.cases import Case, Cohort
from asyncslice.errors import ConversionError, UsageError
from asyncslice.formats.frames import read_frame
from asyncslice.formats.readers import inspect
from asyncslice.formats.scan import Scan

# The number of a frame, "all", or None.
LabelFrame = int | str | None


def parse_frames(frames: str | None) -> str | None:
    """Return what time frames become: "patients", or None for channels."""
    if frames not in (None, "channels", "patients"):
        raise UsageError(f"frames is 'patients' or 'channels'; got {frames!r}.")
    return None if frames == "channels" else frames


def parse_label_frame(label_frame: LabelFrame, frames: str | None) -> LabelFrame:
    """Return the frame that 3D label maps belong to, as a number or "all"."""
    if label_frame is None:
        return None
    text = str(label_frame).strip().lower()
    if text != "all" and not (text.isdecimal() and len(text) < 10):
        raise UsageError(
            f"--label-frame is the number of a frame, counted from 0, or all; got {label_frame!r}."
        )
    if frames != "patients":
        raise UsageError("--label-frame needs --frames patients.")
    return text if text == "all" else int(text)


def frame_id(series: str, frame: int) -> str:
    """Return the id of the patient that a frame becomes."""
    return f"{series}_frame{frame:03}"


def series_id(case: Case) -> str:
    """Return the id of the time series that a patient is a frame of, or else its own."""
    return case.id if case.frame is None else case.id.rpartition("_frame")[0]


def split_frames(cohort: Cohort, label_frame: LabelFrame) -> None:
    """Make a patient of each frame, with the attributes `subject` and `frame`."""
    cases = []
    static_images: list[str] = []
    partly_drawn: list[str] = []
    for case in cohort.cases:
        if case.frame is not None:
            cases.append(case)
            continue
        try:
            scans = {
                name: list(source.scans or map(inspect, source.files))
                for name, source in case.fields.items()
            }
            count = _count_frames([scan for found in scans.values() for scan in found])
            labelled = {
                name: _labelled_frames(scans[name], count, label_frame)
                for name, source in case.fields.items()
                if source.is_label and len(cohort.labels) < len(cohort.fields)
            }
        except ConversionError as error:
            cohort.failures[case.id] = str(error)
            continue
        for name, found in scans.items():
            static = [str(scan.path) for scan in found if _frames(scan) < count]
            if name not in labelled:
                static_images += static
            elif not static and len(labelled[name]) < count:
                partly_drawn.append(case.id)
        for frame in range(count):
            fields = {
                name: source
                for name, source in case.fields.items()
                if name not in labelled or frame in labelled[name]
            }
            attributes = {"subject": case.id, **case.attributes, "frame": frame}
            cases.append(Case(frame_id(case.id, frame), fields, attributes, frame))
    if static_images:
        cohort.warnings.append(
            "These images have one frame, which every frame of their patient gets: "
            f"{abridged(static_images)}."
        )
    if partly_drawn:
        cohort.notes.append(
            f"The label maps of {abridged(partly_drawn)} are empty in some frames, which count as "
            "unlabelled. If those are truly background, pass --label-frame all."
        )
    cohort.cases = sorted(cases, key=lambda case: case.id)
    cohort.failures = dict(sorted(cohort.failures.items()))


def _frames(scan: Scan) -> int:
    # The layers of a segmentation are no time frames.
    return 1 if scan.is_segmentation else scan.channels


def _count_frames(scans: list[Scan]) -> int:
    series = {_frames(scan): scan.path for scan in scans if _frames(scan) > 1}
    if len(series) > 1:
        described = " and ".join(f"{file} has {frames}" for frames, file in series.items())
        raise ConversionError(
            f"Its files differ in their frames: {described}. Save them with the same frames."
        )
    return max(series, default=1)


def _labelled_frames(scans: list[Scan], count: int, label_frame: LabelFrame) -> set[int]:
    """Return the frames, of `count`, that the files of a label field were drawn on."""
    every = set(range(count))
    if count == 1 or label_frame == "all":
        return every
    static = next((scan for scan in scans if _frames(scan) == 1), None)
    if static is None:
        # Cardiac datasets label two frames of thirty, and leave the others empty.
        return set().union(*map(_filled_frames, scans)) or every
    if not isinstance(label_frame, int):
        raise ConversionError(
            f"The label map {static.path} has one frame, but its image has {count}. Pass "
            "--label-frame N for the frame that it was drawn on, counted from 0, or "
            "--label-frame all if nothing moves."
        )
    if label_frame >= count:
        raise ConversionError(
            f"--label-frame is {label_frame}, but its image has only the frames 0 to {count - 1}."
        )
    return {label_frame}


def _filled_frames(scan: Scan) -> set[int]:
    def is_empty(frame: int) -> bool:
        voxels = read_frame(scan, frame)
        ends = (float(end) * scan.slope + scan.intercept for end in (voxels.min(), voxels.max()))
        return all(abs(end) < 0.5 for end in ends)

    return {frame for frame in range(scan.channels) if not is_empty(frame)}
