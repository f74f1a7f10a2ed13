"""Sorting DICOM files into series."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

from asyncslice.errors import ConversionError
from asyncslice.formats.dicom.instance import Instance, Kind, read_instance
from asyncslice.formats.dicom.pictures import find_pictures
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
        """The file whose tags stand for the series."""
        return self.instances[0]

    @property
    def kind(self) -> Kind:
        """The kind of its files."""
        return self.first.kind

    @property
    def path(self) -> Path:
        """The series' only file, or else the folder of its files."""
        if len(self.instances) == 1:
            return self.first.path
        return Path(os.path.commonpath({file.path.parent for file in self.instances}))

    def __str__(self) -> str:
        first = self.first
        number = first.number and f"series {first.number}"
        words = [first.modality, number, first.description and repr(first.description)]
        return " ".join(filter(None, words)) or "series"

    def scan(self, path: Path | None = None) -> Scan:
        """The series as a volume or as segments, under the name `path`."""
        if problems := [file.problem for file in (*self.instances, *self.damaged) if file.problem]:
            more = f" {len(problems) - 1} more of its files cannot be read." if problems[1:] else ""
            raise ConversionError(problems[0] + more)
        if self.kind == "SEG":
            return inspect_seg(self.first)
        if self.kind == "RTSTRUCT":
            return inspect_rtstruct(self.first)
        if self.kind == "image" and (odd := [file for file in self.instances if not file.frames]):
            raise ConversionError(
                f"{odd[0].path} has no position, unlike the rest of its series. Export the series "
                "again, or move that file out of the source."
            )
        if not all(file.frames for file in self.instances):
            what = "is a report" if self.kind == "report" else "has no position in the patient"
            raise ConversionError(f"{self.path} ({self}) {what}, so it is no volume. Leave it out.")
        return stack_series(path or self.path, f"{self.path} ({self})", self.instances)


def find_series(
    files: Iterable[Path], read: Callable[[Path], Instance] = read_instance
) -> list[Series]:
    """Sort files into series, reading each header once. Other files than DICOM are skipped."""
    groups: dict[object, Series] = {}
    doubtful = []
    for instance in map(read, dicom_files(files)):
        is_damaged_slice = instance.problem and instance.kind in ("image", "unknown")
        if is_damaged_slice or instance.kind == "unplaced":
            doubtful.append(instance)
        else:
            groups.setdefault(_key(instance), Series([])).instances.append(instance)
    _join_single_slices(groups)
    folders: dict[Path, list[Series]] = defaultdict(list)
    for series in groups.values():
        for folder in {file.path.parent for file in series.instances if file.kind == "image"}:
            folders[folder].append(series)
    for instance in doubtful:
        key = _key(replace(instance, kind="image"))
        if key in groups:
            groups[key].instances.append(instance)
        elif instance.problem and (owner := _likely_owner(instance, folders[instance.path.parent])):
            owner.damaged.append(instance)
        else:
            groups.setdefault(_key(instance), Series([])).instances.append(instance)
    people = (part for series in groups.values() for part in _split_people(series))
    return [part for series in people for part in _split_pictures(series)]


def _likely_owner(damaged: Instance, beside: list[Series]) -> Series | None:
    """The series in its folder of which a damaged file may be a slice, though no UID says so."""
    if len(beside) == 1 and not damaged.space:  # It ends before it names its series.
        return beside[0]
    joined = (series for series in beside if series.first.series != series.instances[-1].series)
    return next(
        (series for series in joined if series.first.description == damaged.description), None
    )


def _join_single_slices(groups: dict[object, Series]) -> None:
    """Join the slices to which an anonymiser has given a series UID each."""
    singles: dict[object, list[object]] = defaultdict(list)
    for key, series in groups.items():
        first = series.first
        if first.kind == "image" and len(series.instances) == len(first.frames) == 1:
            singles[first.path.parent, first.patient, first.modality, first.description].append(key)
    for keys in singles.values():
        by_number: dict[object, list[object]] = defaultdict(list)
        for key in keys:
            by_number[groups[key].first.study, groups[key].first.number].append(key)
        # Where even studies or numbers differ from file to file, only a regular stack is proof.
        is_all_new = len(by_number) == len(keys) > 2
        is_stack = is_all_new and _is_regular_stack([groups[key].first for key in keys])
        for first_key, *other_keys in [keys] if is_stack else by_number.values():
            position = groups[first_key].first.frames[0].position
            # Images at one and the same place may as well be different people's.
            if any(groups[key].first.frames[0].position != position for key in other_keys):
                groups[first_key].instances += [groups.pop(key).first for key in other_keys]


def _is_regular_stack(instances: list[Instance]) -> bool:
    try:
        scan = stack_series(instances[0].path, "", instances)
    except ConversionError:
        return False
    return scan.shape[2] == len(instances) and scan.uneven is None


def _split_people(series: Series) -> list[Series]:
    """A series for each folder, where an anonymiser has given everybody the same id and UIDs."""
    folders: dict[Path, list[Instance]] = defaultdict(list)
    for instance in series.instances:
        folders[instance.path.parent].append(instance)
    if len(folders) == 1 or series.first.person:
        return [series]
    numbers = [{file.instance_number for file in files} for files in folders.values()]
    is_counted_through = sum(map(len, numbers)) == len(set().union(*numbers))
    uids = [file.uid for file in series.instances if file.uid]
    if is_counted_through or 1 < len(set(uids)) < len(uids):  # One series, or copies of one.
        return [series]
    return [
        Series(files, [file for file in series.damaged if file.path.parent == folder])
        for folder, files in folders.items()
    ]


def _split_pictures(series: Series) -> list[Series]:
    pictures = find_pictures(series.instances) if series.kind == "image" else []
    if not pictures:
        return [series]
    paths = {picture.path for picture in pictures}
    return [
        Series([file for file in series.instances if file.path not in paths], series.damaged),
        Series([replace(picture, kind="picture") for picture in pictures]),
    ]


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
