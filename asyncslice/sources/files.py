"""NIfTI files as a source, found and read by the converter's own code."""

import warnings
import zlib
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import loky
import numpy as np

from asyncslice.alignment import ReadOptions, inspect_case, load_field
from asyncslice.discovery import Case, Cohort
from asyncslice.errors import AsyncSliceWarning, ConversionError
from asyncslice.grid import Geometry
from asyncslice.sources.base import ArrayStack, Source, Stack
from asyncslice.statistics import smallest_label_dtype
from asyncslice.store.records import Attribute


class FileSource(Source):
    """Reads all headers when it is made, and a patient's voxels when that is opened."""

    loads_volumes = True
    plane: str
    fields: tuple[str, ...]

    def __init__(self, cohort: Cohort, options: ReadOptions) -> None:
        self._cases = cohort.cases
        self._options = options
        with ThreadPoolExecutor(8) as pool:
            self._infos = list(pool.map(lambda case: inspect_case(case, options), self._cases))
        self.name = cohort.root
        self.patients = [case.id for case in self._cases]
        (self.plane,) = options.planes
        shapes = np.array([info.geometry.stack_shape(self.plane) for info in self._infos])
        self.depths, self.shapes = shapes[:, 0].copy(), shapes[:, 1:].copy()
        self.fields = tuple(cohort.fields)
        self.labels = tuple(cohort.labels)
        self.class_names = cohort.class_names
        self._check_channels()
        doubts = {kind: text for info in self._infos for kind, text in info.warnings.items()}
        for text in doubts.values():
            warnings.warn(text, AsyncSliceWarning, stacklevel=3)

    def open(self, patient: int, fields: Sequence[str] | None) -> dict[str, Stack]:
        geometry = self.geometry(patient)
        stacks: dict[str, Stack] = {}
        for name in fields or self.fields:
            volume = load_field(self._cases[patient], name, self._options)
            if volume.voxels.shape[:0:-1] != geometry.shape:
                raise ConversionError(
                    f"{self._cases[patient].reference} has changed since the dataset was made. "
                    "Make the dataset again."
                )
            stacks[name] = ArrayStack(
                geometry.stack(volume.voxels, self.plane),
                volume.slope,
                volume.intercept,
                geometry.is_flipped(self.plane),
            )
        return stacks

    def label_dtype(self, field: str) -> np.dtype[Any]:
        """Label maps that are saved in a wider type than uint8 have to be read to tell."""

        def extremes(case: Case) -> tuple[int, int]:
            voxels = load_field(case, field, self._options).voxels
            return int(voxels.min()), int(voxels.max())

        pairs = zip(self._cases, self._infos, strict=True)
        wide = [case for case, info in pairs if info.fields[field].dtype != "uint8"]
        with ThreadPoolExecutor(min(loky.cpu_count(), 4)) as pool:
            values = [0, *(value for pair in pool.map(extremes, wide) for value in pair)]
        return smallest_label_dtype(min(values), max(values))

    def digest(self, patient: int) -> int:
        files = [file for field in self._cases[patient].fields.values() for file in field.files]
        sizes = [Path(file).stat().st_size for file in files]
        return zlib.crc32(
            repr((sizes, self._options.orient)).encode() + self.geometry(patient).header
        )

    def attributes(self, patient: int) -> Mapping[str, Attribute]:
        return self._cases[patient].attributes

    def geometry(self, patient: int) -> Geometry:
        return self._infos[patient].geometry

    def _check_channels(self) -> None:
        for name in self.fields:
            having = {
                info.fields[name].channels: patient
                for patient, info in zip(self.patients, self._infos, strict=True)
            }
            if len(having) > 1:
                counts = " and ".join(
                    f"{count} in {patient!r}" for count, patient in having.items()
                )
                raise ConversionError(
                    f"The field {name!r} of {self.name} must have equally many channels in every "
                    f"patient, but has {counts}. Remove the odd patients."
                )
