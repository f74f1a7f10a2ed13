"""Which files make up which patient."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from asyncslice.checks import counted
from asyncslice.errors import ConversionError, Lines
from asyncslice.formats.scan import Scan

Attribute = str | int | float | bool | None
Attributes = dict[str, Attribute]
_LISTED_FAILURES = 20


@dataclass(frozen=True)
class FieldSource:
    """The files of one field of one patient.

    Attributes:
        files: Absolute paths. Their channels are stacked in this order.
        classes: If not empty, the value of each file's binary mask, or of each of the files'
            segments. Together they make one label map.
        scans: The files, where discovery had to inspect them anyway.
    """

    files: tuple[str, ...]
    is_label: bool = False
    classes: tuple[int, ...] = ()
    scans: tuple[Scan, ...] = field(default=(), compare=False, repr=False)


@dataclass(frozen=True)
class Case:
    """One patient: named fields on one grid.

    Attributes:
        fields: An unlabelled patient or time frame lacks its label fields.
        frame: If set, a file with several time frames gives only this one, counted from 0. A file
            with one frame is taken whole.
    """

    id: str
    fields: dict[str, FieldSource]
    attributes: Attributes = field(default_factory=dict)
    frame: int | None = None

    @property
    def reference(self) -> str:
        """The file whose grid all others must share: the first image."""
        return min(self.fields.values(), key=lambda source: source.is_label).files[0]


@dataclass
class Cohort:
    """What a source holds. Each step of discovery adds to it.

    Attributes:
        root: The folder that the source's paths are relative to.
        layout: In words, how the files were paired.
        cases: The complete patients, in the order of their ids.
        class_names: By label field, the name of each value, keyed by the value as text.
        channel_names: By field, where the source names them.
        failures: By patient id, why that patient is not among the cases.
        notes: Remarks that change nothing about the data.
        warnings: What was left out or assumed, and what to do about it.
        ignore_values: By label field, the value that the source gives to unannotated voxels.
        regions: By label field, the classes of each region of dataset.json, in its order.
        regions_class_order: By label field, the class that each region is saved as.
        listing: Lines that show a dry run what there is to choose from, such as DICOM series.
    """

    root: str
    layout: str
    fields: list[str]
    labels: list[str]
    cases: list[Case]
    class_names: dict[str, dict[str, str]]
    channel_names: dict[str, list[str]]
    failures: dict[str, str]
    notes: list[str]
    warnings: list[str] = field(default_factory=list)
    ignore_values: dict[str, int] = field(default_factory=dict)
    regions: dict[str, dict[str, list[int]]] = field(default_factory=dict)
    regions_class_order: dict[str, list[int]] = field(default_factory=dict)
    listing: list[str] = field(default_factory=list)


def failure_error(failures: Mapping[str, str], remedy: str = "") -> ConversionError:
    """Make one error that lists the patients that cannot be read."""
    lines: list[str] = [
        Lines.headed(f"  {patient}", problem) for patient, problem in sorted(failures.items())
    ]
    if len(lines) > _LISTED_FAILURES:
        lines[_LISTED_FAILURES:] = [f"  ... and {len(lines) - _LISTED_FAILURES} more."]
    count = counted(len(failures), "patient")
    return ConversionError(Lines.of(f"{count} cannot be read:", *lines, *filter(None, [remedy])))
