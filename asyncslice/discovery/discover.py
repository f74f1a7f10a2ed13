"""From a SOURCE to its patients."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from asyncslice.discovery.cases import Cohort, Pairing, failure_error
from asyncslice.discovery.layouts.detection import detect_layout
from asyncslice.discovery.manifest import read_manifest
from asyncslice.discovery.patterns import FieldPatterns, match_patterns, parse_patterns
from asyncslice.errors import ConversionError, UsageError
from asyncslice.formats.nifti.names import extension, stem

_TABLES = (".csv", ".tsv", ".tab", ".txt")
_WORKBOOKS = (".xlsx", ".xls", ".ods", ".numbers")
_ARCHIVES = (".zip", ".tar", ".tgz", ".tar.gz", ".7z")


def discover(
    source: str | os.PathLike[str],
    *,
    field: FieldPatterns | None = None,
    label: str | Sequence[str] | None = None,
    allow_unlabelled: bool = False,
    attributes: str | os.PathLike[str] | None = None,
    frames: str | None = None,
    series: str | Sequence[str] | Mapping[str, str] | None = None,
    skip_errors: bool = False,
    known_roles: Mapping[str, bool] | None = None,
    known_classes: Mapping[str, Mapping[str, str]] | None = None,
) -> Cohort:
    """Pair the files of a source by patient id. No scan is opened.

    Args:
        source: A NIfTI file, a folder or a CSV manifest.
        field: Patterns that replace the detection of a folder's layout, as "NAME=PATTERN" texts
            or as a mapping from each name to one pattern or to one per channel.
        label: The fields that are label maps; "none" or an empty list for no field. By default,
            the field `label` if there is one.
        allow_unlabelled: Keep the patients that have no file for a label field.
        attributes: A table whose columns are joined to the patients by id.
        frames: "patients" makes each time frame of a 4D file a patient.
        series: Which DICOM series to take, where a patient has several.
        skip_errors: List incomplete patients in `Cohort.failures`, and do not raise.
        known_roles: By field, whether an existing store has it as a label map. Only `label`
            overrules this.
        known_classes: An existing store's `class_names`. Merged masks keep these values, and new
            classes take the values after them.
    """
    path = absolute(source)
    patterns = parse_patterns(field)
    if not path.exists():
        raise ConversionError(f"The source {path} does not exist. Check the path.")
    if path.is_dir():
        pairing = match_patterns(path, patterns) if patterns else detect_layout(path)
    elif patterns:
        raise UsageError(f"--field patterns apply to a folder, but {path} is a file.")
    else:
        pairing = _read_file(path)
    cohort = pairing.finish(
        parse_labels(label), allow_unlabelled, known_roles or {}, known_classes or {}
    )
    if cohort.failures and not (skip_errors and cohort.cases):
        remedy = f"The source was read as: {cohort.layout}. If that is wrong, describe it with "
        raise failure_error(
            cohort.failures, remedy + "--field NAME=PATTERN." if path.is_dir() else ""
        )
    return cohort


def absolute(path: str | os.PathLike[str]) -> Path:
    """A path that holds in any working directory. A link keeps its name, which may be an id."""
    if not os.fspath(path):
        # Most likely a shell variable that is not set.
        raise UsageError("SOURCE or STORE is empty. For the current folder, pass '.'.")
    # Path.expanduser raises for a name that only begins with a tilde.
    path = Path(os.path.expanduser(path)).absolute()  # noqa: PTH111
    return path.resolve() if path.name == ".." else path.parent.resolve() / path.name


def parse_labels(label: str | Sequence[str] | None) -> list[str] | None:
    """The names of the label fields, or None for the default."""
    if label is None:
        return None
    return sorted({label} - {"none"} if isinstance(label, str) else set(label) - {"none"})


def _read_file(path: Path) -> Pairing:
    name = path.name.lower()
    if name.endswith(_TABLES):
        return read_manifest(path)
    if name == "dataset.json":
        return detect_layout(path.parent)
    if name.endswith(_WORKBOOKS):
        raise ConversionError(f"{path} is a workbook. Save its sheet as CSV, and convert that.")
    if name.endswith(_ARCHIVES):
        raise ConversionError(f"{path} is an archive. Unpack it, and convert the folder.")
    pairing = Pairing(path.parent, "a single scan")
    pairing.expect("image", path.name)
    pairing.add(stem(path.name) if extension(name) else path.stem, "image", path)
    return pairing
