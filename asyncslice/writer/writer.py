"""The public writer."""

import os
import threading
import warnings
import weakref
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import numpy as np

from asyncslice.checks import listing, require_known
from asyncslice.dataset.dataset import SliceDataset
from asyncslice.errors import AsyncSliceWarning, Lines, UsageError
from asyncslice.sources.base import Source
from asyncslice.store.naming import file_stems
from asyncslice.writer.files import file_names, is_prediction, save_volume
from asyncslice.writer.rows import Row, split_rows
from asyncslice.writer.volume import FileVolume, PartialVolume
from asyncslice.writer.windows import Windows

_INCOMPLETE = "incomplete"
_PATIENTS_SHOWN = 5
_INT64 = np.iinfo(np.int64)


class VolumeWriter:
    """Gathers predictions for slices or tiles, in any order, into one NIfTI file per patient.

    It undoes the dataset's spacing, resizing, padding, cropping and reorientation, but not its
    transforms: labels by nearest neighbour and floats linearly. Where tiles overlap, floats are
    blended with Gaussian weights, and labels come from the tile whose centre is nearest. A patient
    is saved, and leaves memory, once all of the dataset's samples of it have come. Of a sample that
    comes twice, the first prediction counts. Threads may share a writer.

    Args:
        dataset: The dataset that the batches come from. It must not be augmented.
        folder: Where `<patient>.nii.gz` go. It is made if need be.
        fill: The value of margins that `size` cropped away, and of slices that the dataset lacks.
        overwrite: Replace any file in the way. By default only earlier predictions are replaced.
        argmax: Take a channel per class, and save the number of the greatest on the source's grid.

    Example:
        >>> with VolumeWriter(dataset, "predictions", argmax=True) as writer:
        ...     for batch in AsyncSliceLoader(dataset, batch_size=16):
        ...         writer.write(batch, model(batch["image"]))
    """

    def __init__(
        self,
        dataset: SliceDataset,
        folder: str | os.PathLike[str],
        *,
        fill: float = 0,
        overwrite: bool = False,
        argmax: bool = False,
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
        self._argmax = bool(argmax)
        self._windows = Windows(dataset)
        self._numbers = self._windows.numbers
        # Named among all of the source's patients, so that every shard agrees on the names.
        self._names = _relative_paths(dataset.source)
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
            predictions: A tensor or an array, (B, H, W) or (B, C, H, W), with D before H for 3D
                tiles; without B for a sample. Integers and booleans are label maps, unless
                `argmax` is set. A refused batch changes nothing.
        """
        rows = split_rows(batch, predictions, self._windows)
        self._check_tiling(batch)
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
                    self._volume(row).place(row.key, row.values)
            return self._save_complete()

    def close(self) -> None:
        """Raise `UsageError` if samples are missing, after saving the rest under `incomplete/`."""
        with self._lock:
            if self._closed:
                return
            self._save_complete()  # Any that a full disk, say, held up.
            for patient, volume in self._unfinished.items():
                volume.flush()
                _save(self._incomplete_path(patient), volume)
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

    def _check_tiling(self, batch: Mapping[str, Any]) -> None:
        recipe = self.dataset.recipe
        expected = self._windows.tiled or "tile" in (*(recipe.fields or ()), *recipe.attributes)
        if "tile" in batch and recipe.size and not expected:
            raise UsageError(
                "The batch holds tiles, but the writer's dataset is not tiled. Give it the "
                "loader's dataset."
            )

    def _check_place(self, row: Row) -> None:
        windows = self._windows
        require_known("patient", row.patient, self._numbers, "the writer's dataset")
        what = f"{windows.describe(row.key)} of patient {row.patient!r}"
        volume = self._unfinished.get(row.patient)
        awaited = volume is not None and row.key in volume.missing
        if not (awaited or (windows.keys[row.patient] == row.key).all(axis=1).any()):
            raise UsageError(f"The writer's dataset lacks {what}. Give it the loader's dataset.")
        layout = volume.layout if volume else windows.layout(row.patient)
        found, size = row.values.shape[-windows.axes :], layout.size.tolist()[-windows.axes :]
        if list(found) != size:
            sides = "depth, height and width" if windows.axes == 3 else "height and width"
            raise UsageError(
                f"The prediction for {what} has {sides} {found}, but the dataset's {windows.noun} "
                f"has {tuple(size)}. Put channels first, and undo any resizing that a transform "
                "or the model did."
            )

    def _check_values(self, row: Row, earlier: str | None) -> str:
        """Describe a prediction, which must be of the same kind as those before it."""
        if self._argmax and len(row.values) == 1:
            raise UsageError(
                "argmax=True needs a channel for each class, but the prediction has one. Pass the "
                "model's whole output, or leave argmax out for label maps and single channels."
            )
        is_float = row.values.dtype.kind == "f"
        is_label = self._argmax or not is_float
        kind = f"{'floats' if is_float else 'integers'} in {len(row.values)} channel(s)"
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
            channels = 1 if self._argmax else len(row.values)
            is_label = self._argmax or row.values.dtype.kind != "f"
            file = FileVolume(geometry, str(source.plane), channels, is_label, self._fill)
            volume = PartialVolume(self._windows, row.patient, file, self._argmax)
            self._unfinished[row.patient] = volume
        return self._unfinished[row.patient]

    def _save_complete(self) -> list[Path]:
        complete = {name: one for name, one in self._unfinished.items() if not one.missing}
        for patient, volume in complete.items():
            _save(self.path(patient), volume)
            self._written[patient] = self.path(patient)
            del self._unfinished[patient]
            with suppress(OSError):  # What an earlier run left of this patient is now obsolete.
                self._incomplete_path(patient).unlink()
                for parent in self._names[patient].parents:
                    (self.folder / _INCOMPLETE / parent).rmdir()
        return [self._written[patient] for patient in complete]

    def _incomplete_path(self, patient: str) -> Path:
        return self.folder / _INCOMPLETE / self._names[patient]

    def _describe_missing(self) -> str | None:
        patients = [patient for patient in self._numbers if patient not in self._written]
        if not patients:
            return None
        windows, counts = self._windows, f"{len(patients)} of {len(self._numbers)}"
        lines = [f"{windows.noun.capitalize()}s are missing for {counts} patients:"]
        for patient in patients[:_PATIENTS_SHOWN]:
            volume = self._unfinished.get(patient)
            missing = windows.describe_all(volume.missing) if volume else f"all {windows.noun}s"
            lines.append(f"    {patient!r}: {missing}")
        if len(patients) > _PATIENTS_SHOWN:
            lines.append(f"    and {len(patients) - _PATIENTS_SHOWN} more")
        if self._unfinished:
            lines.append(f"What did arrive of them is saved in {self.folder / _INCOMPLETE}.")
        lines.append(
            "A whole pass is needed, without drop_last or a sampler that skips samples. On several "
            'ranks, use dataset.shard(n, i, by="patient") and a loader with world_size=1.'
        )
        return Lines.of(*lines)


def _relative_paths(source: Source) -> dict[str, Path]:
    """Each patient's file, in a folder for its site if the source is a named concat."""
    sites: dict[tuple[str, ...], dict[str, str]] = defaultdict(dict)
    for number, patient in enumerate(source.patients):
        *site, own = source.id_parts(number)
        sites[tuple(site)][own] = patient
    folders = file_stems({name for site in sites for name in site})
    return {
        patients[own]: Path(*(folders[name] for name in site), file)
        for site, patients in sites.items()
        for own, file in file_names(list(patients)).items()
    }


def _save(path: Path, volume: PartialVolume) -> None:
    save_volume(path, volume.file.voxels, volume.file.geometry.header)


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
