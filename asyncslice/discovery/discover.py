"""From a SOURCE to its patients."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from asyncslice.discovery.accounting import (
    look_around,
    warn_of_copies,
    warn_of_left_out,
    warn_of_unlisted,
)
from asyncslice.discovery.attributes import complete_attributes, join_own_tables, join_table
from asyncslice.discovery.cases import Attributes, Cohort, failure_error
from asyncslice.discovery.channels import name_channels
from asyncslice.discovery.datalist import has_sections, read_datalist
from asyncslice.discovery.description import (
    DESCRIPTION_NAME,
    apply_names,
    borrow_names,
    read_description,
)
from asyncslice.discovery.frames import LabelFrame, parse_frames, parse_label_frame, split_frames
from asyncslice.discovery.layouts.detection import detect_layout
from asyncslice.discovery.manifest import read_manifest
from asyncslice.discovery.pairing import Pairing
from asyncslice.discovery.patterns import FieldPatterns, Pattern, match_patterns, parse_patterns
from asyncslice.discovery.roles import choose_labels
from asyncslice.discovery.subjects import infer_subjects
from asyncslice.discovery.walk import ARCHIVES, Listing, unusable, walk
from asyncslice.errors import ConversionError, Lines, UsageError
from asyncslice.formats.names import extension, is_unreadable, stem
from asyncslice.formats.readers import import_reader

_TABLES = (".csv", ".tsv", ".tab", ".txt", ".xlsx", ".xls", ".ods", ".numbers")


def discover(
    source: str | os.PathLike[str],
    *,
    field: FieldPatterns | None = None,
    label: str | Sequence[str] | None = None,
    allow_unlabelled: bool = False,
    attributes: str | os.PathLike[str] | None = None,
    frames: str | None = None,
    label_frame: LabelFrame = None,
    series: FieldPatterns | None = None,
    skip_errors: bool = False,
    known_roles: Mapping[str, bool] | None = None,
    known_attributes: Mapping[str, Attributes] | None = None,
) -> Cohort:
    """Pair the files of a source by patient id. A few scans may be read, to tell their roles.

    The arguments mean what they do to `convert`, except for these.

    Args:
        skip_errors: List incomplete patients in `Cohort.failures`, and do not raise.
        known_roles: By field, whether an existing store has it as a label map. Only `label`
            overrules this.
        known_attributes: By patient, those in an existing store. They stay unless given anew.
    """
    path = absolute(source)
    patterns = parse_patterns(field)
    frames = parse_frames(frames)
    label_frame = parse_label_frame(label_frame, frames)
    if problem := unusable(path):
        hint = " Check the path." if problem.endswith("does not exist.") else ""
        raise ConversionError(f"The source {problem}{hint}")
    if patterns and not path.is_dir():
        raise UsageError(f"--field patterns apply to a folder, but {path} is a file.")
    if series and (patterns or not path.is_dir()):
        raise UsageError(
            "--series applies to a folder of DICOM files that is read without --field."
        )
    roles = known_roles or {}
    if path.name.lower() == DESCRIPTION_NAME and _describes_its_folder(path, allow_unlabelled):
        path = path.parent
    if patterns:
        pairing = _read_patterns(path, patterns)
    elif path.is_dir():
        pairing = _read_folder(path, series, frames == "patients", roles)
    else:
        pairing = _read_file(path)
    labels = choose_labels(pairing, parse_labels(label), roles)
    warn_of_copies(pairing)
    cohort = pairing.finish(labels, allow_unlabelled)
    if pairing.description:
        apply_names(cohort, pairing.description)
    elif path.is_dir():
        borrow_names(cohort)
    if frames == "patients":
        split_frames(cohort, label_frame)
    table = absolute(attributes) if attributes else None
    if path.is_dir():
        join_own_tables(cohort, [path, pairing.root], table)
    if table is not None:
        join_table(cohort, table)
    infer_subjects(cohort, known_attributes or {})
    complete_attributes(cohort, known_attributes or {})
    name_channels(cohort, patterns)
    if cohort.failures and not (skip_errors and cohort.cases):
        remedy = (
            f"The source was read as: {cohort.layout}. If that is wrong, describe it with --field "
            "NAME=PATTERN."
        )
        # A DICOM patient's failure lists its series, and how to choose among them.
        was_detected = path.is_dir() and not patterns and not cohort.listing
        raise failure_error(cohort.failures, remedy if was_detected else "")
    return cohort


def absolute(path: str | os.PathLike[str]) -> Path:
    """Make a path absolute. A link keeps its name, which may be an id."""
    if not os.fspath(path):
        # Most likely a shell variable that is not set.
        raise UsageError("SOURCE or STORE is empty. For the current folder, pass '.'.")
    # Path.expanduser raises for a name that only begins with a tilde.
    path = Path(os.path.expanduser(path)).absolute()  # noqa: PTH111
    return path.resolve() if path.name == ".." else path.parent.resolve() / path.name


def parse_labels(label: str | Sequence[str] | None) -> list[str] | None:
    """Return the names of the label fields, or None for the default."""
    if label is None:
        return None
    return sorted({label} - {"none"} if isinstance(label, str) else set(label) - {"none"})


def _describes_its_folder(path: Path, allow_unlabelled: bool) -> bool:
    """Tell whether a dataset.json stands for its folder, and not for the datalist in it.

    The Decathlon's lists its test images, which only `allow_unlabelled` could take.
    """
    if not has_sections(read_description(path)):
        return True
    return not allow_unlabelled and (path.parent / "imagesTr").is_dir()


def _read_patterns(root: Path, patterns: list[Pattern]) -> Pairing:
    listings: dict[Path, Listing] = {}
    pairing = match_patterns(root, patterns, listings)
    remedy = "No --field pattern matches them."
    if root not in listings:
        look_around(pairing, root, remedy)
    for folder, listing in listings.items():
        if folder == root or ".." in folder.parts or not folder.is_relative_to(root):
            warn_of_left_out(pairing, listing, remedy)
    return pairing


def _read_folder(
    root: Path, series: FieldPatterns | None, by_frame: bool, known_roles: Mapping[str, bool]
) -> Pairing:
    listing = walk(root).require_complete()
    if listing.scans == [Path()] and not listing.dicom:
        return _read_scan(root)
    if series or listing.is_all_dicom():
        return _read_series(listing, series)
    try:
        pairing = detect_layout(listing, by_frame, known_roles)
    except ConversionError as error:
        if not listing.dicom:
            raise
        remedy = "To read the DICOM alone, pass --series image=CT."
        raise ConversionError(Lines.of(str(error), remedy)) from None
    warn_of_left_out(pairing, listing, "--field NAME=PATTERN takes in any scan.")
    return pairing


def _read_series(listing: Listing, series: FieldPatterns | None) -> Pairing:
    root = listing.root
    import_reader("dicom.series", root)  # Without pydicom, this says what to install.
    from asyncslice.discovery.dicom.choice import choose_series

    pairing = choose_series(root, [root / file for file in listing.dicom_files()], series)
    pairing.accounted |= {root / path for path in [*listing.dicom, *listing.dicom_files()]}
    warn_of_left_out(pairing, listing, "They are not DICOM. A CSV manifest can pair any formats.")
    return pairing


def _read_file(path: Path) -> Pairing:
    name = path.name.lower()
    if name.endswith((*_TABLES, ".json")):
        pairing = read_datalist(path) if name.endswith(".json") else read_manifest(path)
        warn_of_unlisted(pairing, path)
        return pairing
    if name.endswith(ARCHIVES):
        raise ConversionError(f"{path} is an archive. Unpack it, and convert the folder.")
    if is_unreadable(name):
        raise ConversionError(f"{path} is in a format that cannot be read. Convert it to NIfTI.")
    return _read_scan(path)


def _read_scan(path: Path) -> Pairing:
    pairing = Pairing(path.parent, "a single scan")
    pairing.expect("image", path.name)
    pairing.add(stem(path.name) if extension(path.name) else path.stem, "image", path)
    return pairing
