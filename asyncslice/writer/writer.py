"""The public writer."""

import os
import threading
import warnings
import weakref
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import numpy as np

from asyncslice.checks import listing, require_known
from asyncslice.dataset.dataset import SliceDataset
from asyncslice.errors import AsyncSliceWarning, UsageError
from asyncslice.order.epoch import group_by
from asyncslice.writer.files import file_names, is_prediction, save_volume
from asyncslice.writer.rows import Row, split_rows
from asyncslice.writer.volume import PartialVolume

_INCOMPLETE = "incomplete"
_PATIENTS_SHOWN = 5
_INT64 = np.iinfo(np.int64)


class VolumeWriter:
    """Gathers predictions for slices, in any order, into one NIfTI file per patient.

    It undoes the dataset's padding, cropping and reorientation, but not its transforms. A patient
    is saved, and leaves memory, once all of the dataset's slices of it have come. Of a slice that
    comes twice, the first prediction counts. Threads may share a writer.

    Args:
        dataset: The dataset that the batches come from.
        folder: Where `<patient>.nii.gz` go. It is made if need be.
        fill: The value of margins that `size` cropped away, and of slices that the dataset lacks.
        overwrite: Replace any file in the way. By default only earlier predictions are replaced.

    Example:
        >>> with VolumeWriter(dataset, "predictions") as writer:
        ...     for batch in AsyncSliceLoader(dataset, batch_size=16):
        ...         writer.write(batch, model(batch["image"]).argmax(1))
    """

    def __init__(
        self,
        dataset: SliceDataset,
        folder: str | os.PathLike[str],
        *,
        fill: float = 0,
        overwrite: bool = False,
    ) -> None:
        if not isinstance(dataset, SliceDataset):
            raise UsageError(
                f"VolumeWriter needs a SliceDataset, such as loader.dataset, not a "
                f"{type(dataset).__name__}."
            )
        if not isinstance(fill, int | float | np.integer | np.floating):
            raise UsageError(f"fill must be a number, not {fill!r}.")
        self.dataset = dataset
        self.folder = _local_folder(folder)
        self._fill = float(fill)
        source, index = dataset.source, dataset.index
        if len(index):
            source.geometry(index.patients.item(0))  # Refuse now a source that has none.
        self._numbers = {source.patients[one]: one for one in np.unique(index.patients).tolist()}
        self._wanted = {
            patient: index.slices[group]
            for patient, group in zip(self._numbers, group_by(index.patients), strict=True)
        }
        # Named among all of the source's patients, so that every shard agrees on the names.
        self._names = file_names(source.patients)
        self._unfinished: dict[str, PartialVolume] = {}
        self._written: dict[str, Path] = {}
        self._kind: str | None = None
        self._closed = False
        self._lock = threading.Lock()
        self._prepare_folder(overwrite)
        self._warn_if_dropped = weakref.finalize(self, _warn_unclosed, self._unfinished)

    @property
    def written(self) -> dict[str, Path]:
        """The files of the patients that are complete so far."""
        return dict(self._written)

    def path(self, patient: str) -> Path:
        """Where a patient's file goes."""
        require_known("patient", patient, self._numbers, "the writer's dataset")
        return self.folder / self._names[patient]

    def write(self, batch: Mapping[str, Any], predictions: Any) -> list[Path]:
        """Take the predictions for a batch or a sample, and return the files that they complete.

        Args:
            predictions: A tensor or an array, (B, H, W) or (B, C, H, W); without B for a sample.
                Integers and booleans are label maps. A refused batch changes nothing.
        """
        rows = split_rows(batch, predictions)
        with self._lock:
            if self._closed:
                raise UsageError("The writer is closed. Make a new one for each pass.")
            kind = self._kind
            for row in rows:
                self._check_place(row)
                kind = self._check_values(row, kind)
            self._kind = kind
            for row in rows:
                if row.patient not in self._written:
                    self._volume(row).place(row.slice, row.values)
            return self._save_complete()

    def close(self) -> None:
        """Raise `UsageError` if slices are missing, after saving the rest under `incomplete/`."""
        with self._lock:
            if self._closed:
                return
            self._save_complete()  # Any that a full disk, say, held up.
            for patient, volume in self._unfinished.items():
                save_volume(self._incomplete_path(patient), volume.voxels, volume.geometry.header)
            report = self._describe_missing()
            self._closed = True
            self._unfinished.clear()
            self._warn_if_dropped.detach()
        if report:
            raise UsageError(report)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, in_flight: BaseException | None, traceback: object) -> None:
        try:
            self.close()
        except Exception as error:
            if in_flight is None:
                raise
            in_flight.add_note(f"On closing the VolumeWriter: {error}")

    def _prepare_folder(self, overwrite: bool) -> None:
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UsageError(f"Cannot make {self.folder}: {error}. Choose another.") from error
        if overwrite:
            return
        for patient in self._numbers:
            for path in (self.path(patient), self._incomplete_path(patient)):
                if path.exists() and not is_prediction(path):
                    raise UsageError(
                        f"{path} exists and is not an earlier prediction, so it may be a scan or "
                        "its label map. Choose another folder, or pass overwrite=True."
                    )

    def _check_place(self, row: Row) -> None:
        require_known("patient", row.patient, self._numbers, "the writer's dataset")
        what = f"slice {row.slice} of patient {row.patient!r}"
        if row.slice not in self._wanted[row.patient]:
            raise UsageError(f"The writer's dataset lacks {what}. Give it the loader's dataset.")
        shapes = self.dataset.source.shapes
        assert shapes is not None  # A source with geometry knows its shapes.
        size = self.dataset.recipe.size or tuple(shapes[self._numbers[row.patient]].tolist())
        if row.values.shape[1:] != size:
            raise UsageError(
                f"The prediction for {what} has height and width {row.values.shape[1:]}, but the "
                f"dataset's slice has {size}. Put channels first, and undo any resizing that a "
                "transform or the model did."
            )

    def _check_values(self, row: Row, earlier: str | None) -> str:
        """Describe a prediction, which must be of the same kind as those before it."""
        is_label = row.values.dtype.kind != "f"
        kind = f"{'integers' if is_label else 'floats'} in {len(row.values)} channel(s)"
        if earlier not in (None, kind):
            raise UsageError(
                f"These predictions are {kind}, but earlier ones were {earlier}. Use one writer, "
                "with a folder of its own, for each kind."
            )
        if is_label and not (self._fill.is_integer() and _INT64.min <= self._fill <= _INT64.max):
            raise UsageError(f"fill={self._fill:g} cannot be a label. Give a whole number.")
        if row.values.dtype == np.uint64 and row.values.max() > _INT64.max:
            raise UsageError(f"The label {row.values.max()} does not fit int64. Renumber them.")
        return kind

    def _volume(self, row: Row) -> PartialVolume:
        if row.patient not in self._unfinished:
            source = self.dataset.source
            geometry = source.geometry(self._numbers[row.patient])
            self._unfinished[row.patient] = PartialVolume(
                geometry, str(source.plane), self._wanted[row.patient], row.values, self._fill
            )
        return self._unfinished[row.patient]

    def _save_complete(self) -> list[Path]:
        complete = {name: one for name, one in self._unfinished.items() if not one.missing}
        for patient, volume in complete.items():
            save_volume(self.path(patient), volume.voxels, volume.geometry.header)
            self._written[patient] = self.path(patient)
            del self._unfinished[patient]
            with suppress(OSError):  # What an earlier run left of this patient is now obsolete.
                self._incomplete_path(patient).unlink()
                (self.folder / _INCOMPLETE).rmdir()
        return [self._written[patient] for patient in complete]

    def _incomplete_path(self, patient: str) -> Path:
        return self.folder / _INCOMPLETE / self._names[patient]

    def _describe_missing(self) -> str | None:
        patients = [patient for patient in self._numbers if patient not in self._written]
        if not patients:
            return None
        lines = [f"Slices are missing for {len(patients)} of {len(self._numbers)} patients:"]
        for patient in patients[:_PATIENTS_SHOWN]:
            volume = self._unfinished.get(patient)
            missing = f"slices {listing(sorted(volume.missing))}" if volume else "all slices"
            lines.append(f"    {patient!r}: {missing}")
        if len(patients) > _PATIENTS_SHOWN:
            lines.append(f"    and {len(patients) - _PATIENTS_SHOWN} more")
        if self._unfinished:
            lines.append(f"What did arrive of them is saved in {self.folder / _INCOMPLETE}.")
        lines.append(
            "A whole pass is needed, without drop_last or a sampler that skips slices. On several "
            'ranks, use dataset.shard(n, i, by="patient") and a loader with world_size=1.'
        )
        return "\n".join(lines)


def _local_folder(folder: Any) -> Path:
    if not isinstance(folder, str | os.PathLike) or "://" in str(folder):
        raise UsageError(f"folder must be a path on this machine, not {folder!r}.")
    return Path(folder).expanduser().absolute()


def _warn_unclosed(unfinished: Mapping[str, PartialVolume]) -> None:
    if unfinished:
        warnings.warn(
            f"A VolumeWriter was never closed, and its unfinished patients {listing(unfinished)} "
            "are lost. Use it in a `with` block.",
            AsyncSliceWarning,
            stacklevel=1,
        )
