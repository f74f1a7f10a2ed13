"""Sorting DICOM files into series."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

from asyncslice.errors import ConversionError
from asyncslice.formats.dicom.instance import Instance, Kind, read_instance
from asyncslice.formats.dicom.rtstruct import inspect_rtstruct
from asyncslice.formats.dicom.seg import inspect_seg
from asyncslice.formats.dicom.stack import stack_series
from asyncslice.formats.names import format_name, is_dicom
from asyncslice.formats.scan import Scan

ANNOTATIONS = ("SEG", "RTSTRUCT")


@dataclass(eq=False)
class Series:
    """The files of one kind with one series UID. Each SEG, RTSTRUCT and dose stands alone.

    Attributes:
        damaged: Files that cannot be read, and belong or may belong to it.
    """

    instances: list[Instance]
    damaged: list[Instance] = field(default_factory=list)

    @property
    def first(self) -> Instance:
        """The file that speaks for all."""
        return self.instances[0]

    @property
    def kind(self) -> Kind:
        """What its files are."""
        return self.first.kind

    @property
    def path(self) -> Path:
        """Its one file, or else the folder of its files."""
        if len(self.instances) == 1:
            return self.first.path
        return Path(os.path.commonpath({one.path.parent for one in self.instances}))

    def __str__(self) -> str:
        first = self.first
        words = [first.modality, first.number and f"series {first.number}"]
        return (
            " ".join(filter(None, [*words, first.description and repr(first.description)]))
            or "series"
        )

    def scan(self, path: Path | None = None) -> Scan:
        """Its volume or its segments, under the name `path`."""
        if problems := [one.problem for one in (*self.instances, *self.damaged) if one.problem]:
            more = f" {len(problems) - 1} more of its files cannot be read." if problems[1:] else ""
            raise ConversionError(problems[0] + more)
        if self.kind == "SEG":
            return inspect_seg(self.first)
        if self.kind == "RTSTRUCT":
            return inspect_rtstruct(self.first)
        if self.kind == "image" and (odd := [one for one in self.instances if not one.frames]):
            raise ConversionError(
                f"{odd[0].path} has no position, unlike the rest of its series. Export the series "
                "again, or move that file out of the source."
            )
        if not all(one.frames for one in self.instances):
            what = "is a report" if self.kind == "report" else "has no position in the patient"
            raise ConversionError(f"{self.path} ({self}) {what}, so it is no volume. Leave it out.")
        return stack_series(path or self.path, f"{self.path} ({self})", self.instances)


def find_series(
    files: Iterable[Path], read: Callable[[Path], Instance] = read_instance
) -> list[Series]:
    """Read each header once. Files that are not DICOM are passed over."""
    groups: dict[object, Series] = {}
    doubtful = []
    for instance in map(read, dicom_files(files)):
        if instance.kind == "unplaced" or (
            instance.problem and instance.kind in ("image", "unknown")
        ):
            doubtful.append(instance)
        else:
            groups.setdefault(_key(instance), Series([])).instances.append(instance)
    folders: dict[Path, list[Series]] = defaultdict(list)
    for series in groups.values():
        for folder in {one.path.parent for one in series.instances if one.kind == "image"}:
            folders[folder].append(series)
    for instance in doubtful:
        # A file that ends before it names its series may be the last slice of the one beside it.
        beside = folders[instance.path.parent]
        key = _key(replace(instance, kind="image"))
        if key in groups:
            groups[key].instances.append(instance)
        elif instance.problem and len(beside) == 1 and not instance.space:
            beside[0].damaged.append(instance)
        else:
            groups.setdefault(_key(instance), Series([])).instances.append(instance)
    return list(groups.values())


def dicom_files(files: Iterable[Path]) -> list[Path]:
    """The files that are DICOM, or that are named like it and so may be what is left of it."""
    content = {path: is_dicom(path) for path in sorted(files) if path.name.upper() != "DICOMDIR"}
    usual = {_name_pattern(path) for path, found in content.items() if found}
    return [
        path
        for path, found in content.items()
        if found or format_name(path.name) == "dicom" or _name_pattern(path) in usual
    ]


def _name_pattern(path: Path) -> str:
    return os.path.join(path.parent, re.sub(r"\d+", "0", path.name))  # noqa: PTH118


def _key(instance: Instance) -> object:
    if instance.kind in (*ANNOTATIONS, "dose", "unknown"):
        return instance.path
    # Anonymisers blank some UIDs, and give others one value for everybody.
    series = instance.series or (instance.path.parent, instance.number, instance.description)
    return instance.kind, instance.patient, instance.study, series
