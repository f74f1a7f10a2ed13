"""Unconverted scans as a source, found and read by the converter's own code."""

import zlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Any

import loky
import numpy as np

from asyncslice.alignment import (
    CaseInfo,
    ReadOptions,
    Volume,
    field_files,
    group_warnings,
    inspect_case,
    load_field,
    number_classes,
    unlabelled_volume,
)
from asyncslice.alignment.mixed_units import check_units
from asyncslice.discovery import Case, Cohort
from asyncslice.errors import ConversionError, warn
from asyncslice.formats.names import format_name
from asyncslice.grid import Geometry
from asyncslice.sources.base import PatientFacts, Source
from asyncslice.sources.function import LoadedLabels
from asyncslice.sources.labels import Masks, label_dtype
from asyncslice.sources.slices import count_classes
from asyncslice.sources.stack import ArrayStack, Stack
from asyncslice.spelling import names_by_value
from asyncslice.statistics import ignore_value, value_counts
from asyncslice.store.counts import ClassCounts


class FileSource(Source):
    """Unconverted scans. Headers are read at once, and a patient's voxels when it is opened."""

    loads_volumes = True
    plane: str
    fields: tuple[str, ...]

    def __init__(self, cohort: Cohort, options: ReadOptions) -> None:
        cohort = number_classes(cohort)
        super().__init__(cohort.root, cohort.root, [case.id for case in cohort.cases])
        self.cases, self._options = cohort.cases, options
        with ThreadPoolExecutor(8) as pool:
            self._infos = list(pool.map(lambda case: inspect_case(case, options), self.cases))
        (self.plane,) = options.planes
        shapes = np.array([info.geometry.stack_shape(self.plane) for info in self._infos])
        self.depths, self.shapes = shapes[:, 0].copy(), shapes[:, 1:].copy()
        self.channel_names = cohort.channel_names
        check_units(zip(self.patients, self._infos, strict=True), options.suv)
        self.fields = tuple(cohort.fields)
        self.channels = {name: self._count_channels(name) for name in cohort.fields}
        self.labels = {name: FileLabels(name, self, cohort) for name in cohort.labels}
        doubts = {
            patient: info.warnings for patient, info in zip(self.patients, self._infos, strict=True)
        }
        for text in (*cohort.warnings, *group_warnings(doubts)):
            warn(text)

    def facts(self, patient: int) -> PatientFacts:
        case, info = self.cases[patient], self._infos[patient]
        labelled = any(name in case.fields for name in self.labels)
        numbers = info.instance_numbers if info.geometry.is_native(self.plane) else None
        return PatientFacts(labelled, case.attributes, info.geometry, numbers)

    def stacks(self, patient: int, fields: Sequence[str] | None) -> dict[str, Stack]:
        geometry = self.geometry(patient)
        stacks: dict[str, Stack] = {}
        for name in fields or self.fields:
            volume = self._load(patient, name)
            stacks[name] = ArrayStack(
                geometry.stack(volume.voxels, self.plane),
                volume.slope,
                volume.intercept,
                geometry.is_flipped(self.plane),
                padding=volume.padding,
            )
        return stacks

    def digest(self, patient: int) -> int:
        sizes = [
            sum(path.stat().st_size for path in _sized_files(file, parts))
            for source in self.cases[patient].fields.values()
            for file, parts in zip(source.files, field_files(source), strict=True)
        ]
        return zlib.crc32(
            repr((sizes, self._options.orient)).encode() + self.geometry(patient).header
        )

    def label_values(self, field: str, skipped_type: str | None = None) -> frozenset[int]:
        """Read a label field's maps side by side, and return the values in them."""

        def read(case: Case) -> set[int]:
            slices = load_field(case, field, self._options).voxels.swapaxes(0, 1)
            return {value for pixels in slices for value in value_counts(pixels)[0].tolist()}

        cases = [
            case for case, info in self._having(field) if info.fields[field].dtype != skipped_type
        ]
        with ThreadPoolExecutor(min(loky.cpu_count(), 4)) as pool:
            return frozenset().union(*pool.map(read, cases))

    def _load(self, patient: int, name: str) -> Volume:
        case, geometry = self.cases[patient], self.geometry(patient)
        if name not in case.fields:
            return unlabelled_volume(geometry, self.channels[name], self.labels[name].ignore or 0)
        volume = load_field(case, name, self._options)
        changed = case.reference if _grid(volume.geometry) != _grid(geometry) else None
        if changed or len(volume.voxels) != self.channels[name]:
            raise ConversionError(
                f"{changed or case.fields[name].files[0]} has changed since the dataset was made. "
                "Make the dataset again."
            )
        for text in volume.warnings.values():
            warn(f"{case.id}: {text}")
        return volume

    def _having(self, field: str) -> list[tuple[Case, CaseInfo]]:
        return [
            pair for pair in zip(self.cases, self._infos, strict=True) if field in pair[0].fields
        ]

    def _count_channels(self, field: str) -> int:
        having = {info.fields[field].channels: case.id for case, info in self._having(field)}
        if len(having) > 1:
            counts = " and ".join(f"{count} in {patient!r}" for count, patient in having.items())
            raise ConversionError(
                f"The field {field!r} of {self.name} must have equally many channels in every "
                f"patient, but has {counts}. Remove the odd patients."
            )
        return next(iter(having), 1)


class FileLabels(LoadedLabels):
    """A label field of unconverted scans. Patients that lack it hold only the ignore value."""

    _source: FileSource

    def __init__(self, name: str, source: FileSource, cohort: Cohort) -> None:
        super().__init__(
            name,
            source,
            class_names=names_by_value(cohort.class_names.get(name, {})),
            ignore=cohort.ignore_values.get(name),
            regions=cohort.regions.get(name, {}),
            regions_class_order=cohort.regions_class_order.get(name, ()),
        )
        if self.ignore is None and () in self.mask_sets():
            values = source.label_values(name)
            self.ignore = ignore_value({*values, *self.class_names})
            self._values = values | {self.ignore}

    def dtype(self) -> np.dtype[Any]:
        return label_dtype({self.ignore or 0, *(self._values or self._wide_values)})

    @cached_property
    def _wide_values(self) -> frozenset[int]:
        """The values in the maps that are not saved as uint8, which have to be read to tell."""
        return self._source.label_values(self.name, skipped_type="uint8")

    def counts(self, patient: int) -> ClassCounts:
        return count_classes(self._stack(patient), self.ignore)

    def annotated(self, patient: int) -> Masks:
        files = self._source.cases[patient].fields.get(self.name)
        return () if files is None else tuple(sorted(set(files.classes))) or None


def _sized_files(file: str, parts: Sequence[Path]) -> Sequence[Path]:
    """Saved states know a NIfTI pair by the file that names it, and other scans by all parts."""
    return [Path(file)] if format_name(file) == "nifti" else parts


def _grid(geometry: Geometry) -> tuple[object, ...]:
    return geometry.shape, geometry.affine, geometry.orientation
