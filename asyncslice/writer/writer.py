"""The public writer."""

import os
import threading
import weakref
from collections import defaultdict
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, Self

from asyncslice.checks import listing, require_known
from asyncslice.dataset.dataset import SliceDataset
from asyncslice.errors import Lines, UsageError, warn
from asyncslice.writer.blending import window_weights
from asyncslice.writer.budget import make_room
from asyncslice.writer.devices import is_float
from asyncslice.writer.files import FileVolume
from asyncslice.writer.folder import Folder
from asyncslice.writer.labels import Labelling
from asyncslice.writer.rows import Row, split_rows, volume_row
from asyncslice.writer.volume import PartialVolume
from asyncslice.writer.windows import Cover, DatasetWindows, Key

_PATIENTS_SHOWN = 5


class VolumeWriter:
    """Gathers predictions for slices, tiles or whole volumes into one NIfTI file per patient.

    It undoes the dataset's spacing, resizing, trimming, padding and reorientation, but not its
    transforms: labels by nearest neighbour and floats linearly. Where tiles overlap, floats are
    blended with Gaussian weights, and labels come from the tile whose centre is nearest. Tensors
    are blended on the device that they come on. A patient is saved, and leaves memory, once all of
    the dataset's samples of it have come, in any order. Of a sample that comes twice, the first
    prediction counts. Threads may share a writer.

    Args:
        dataset: The dataset that the batches come from. It must not be augmented.
        folder: Where `<patient>.nii.gz` go. It is made if need be.
        fill: The value of voxels that no sample shows; by default 0. Without it, `write` refuses
            a `size` that cuts voxels off.
        overwrite: Replace files that are in the way. By default they are refused.
        argmax: Take a channel per class, and save the number of the greatest on the source's grid.
        threshold: Take one channel, or one for each of the dataset's regions, and save the class
            of the last whose score is greater. Use 0 for logits and 0.5 for probabilities.
        values: Label values to save in place of the model's, as in {1: 6}. Others are kept.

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
        fill: float | None = None,
        overwrite: bool = False,
        argmax: bool = False,
        threshold: float | None = None,
        values: Mapping[int, int] | None = None,
    ) -> None:
        if not isinstance(dataset, SliceDataset):
            raise UsageError(
                f"VolumeWriter needs a SliceDataset, such as loader.dataset, not a "
                f"{type(dataset).__name__}."
            )
        self.dataset = dataset
        self._windows = DatasetWindows(dataset)
        self._numbers = self._windows.numbers
        self._labelling = Labelling(dataset, argmax, threshold, values, 0 if fill is None else fill)
        self._folder = Folder(folder, dataset.source, self._numbers, overwrite)
        self.folder = self._folder.root
        self._may_crop, self._is_cover_checked = fill is not None, False
        self._weights = cache(window_weights)
        self._unfinished: dict[str, PartialVolume] = {}
        self._written: dict[str, Path] = {}
        self._kind: str | None = None
        self._is_closed = self._is_reported = False
        # Reentrant, so that `close` still gets it if an interrupt kept `write` from releasing it.
        self._lock = threading.RLock()
        self._warn_if_dropped = weakref.finalize(self, _warn_unclosed, self._unfinished)

    @property
    def written(self) -> dict[str, Path]:
        """The files of the patients that are complete so far."""
        return dict(self._written)

    def path(self, patient: str) -> Path:
        """Return where a patient's file goes."""
        self._require_patient(patient)
        return self._folder.path(patient)

    def write(self, batch: Mapping[str, Any], predictions: Any) -> list[Path]:
        """Take the predictions for a batch or a sample, and return the files that they complete.

        A refused batch changes nothing.

        Args:
            predictions: A tensor or an array, (B, H, W) or (B, C, H, W), with D before H for 3D
                samples; without B for a sample. Integers and booleans are label maps, unless
                `argmax` or `threshold` is set.
        """
        if not self._is_cover_checked:  # Not sooner, since `write_volume` needs no cover.
            self._windows.require_cover(self._may_crop)
            self._is_cover_checked = True
        rows = split_rows(batch, predictions, self._windows)
        self._check_tiling(batch)
        with self._lock:
            patients = dict.fromkeys(row.patient for row in rows)
            covers = {patient: self._cover(patient) for patient in patients}
            for row in rows:
                self._check_place(row, covers[row.patient])
            return self._take(rows, covers)

    def write_volume(self, patient: str, array: Any) -> Path:
        """Save a patient's whole prediction, and return its file.

        Args:
            array: A tensor or an array on the grid of `dataset.volume(patient)`: (D, H, W),
                (C, D, H, W), or (1, C, D, H, W) as MONAI's inferers return it.

        Example:
            >>> image = torch.from_numpy(dataset.volume(patient)["image"])
            >>> writer.write_volume(patient, inferer(image[None], model))
        """
        self._require_patient(patient)
        cover = self._windows.whole_volume(patient)
        row = volume_row(patient, array, cover.size)
        with self._lock:
            if patient in self._written or patient in self._unfinished:
                raise UsageError(
                    f"The writer has predictions for patient {patient!r} already. To combine "
                    "several, average them first and write the mean."
                )
            self._take([row], {patient: cover})
            return self._written[patient]

    def close(self) -> None:
        """Raise `UsageError` if samples are missing, after saving the rest under `incomplete/`."""
        with self._lock:
            self._warn_if_dropped.detach()
            self._is_closed = True
            if self._is_reported:
                return
            self._save_complete()  # Any that a full disk, say, held up.
            missing = {patient: volume.missing for patient, volume in self._unfinished.items()}
            folders = {self._save_incomplete(patient) for patient in missing}
            self._is_reported = True
        if len(self._written) < len(self._numbers):
            raise UsageError(self._describe_missing(missing, folders))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, in_flight: BaseException | None, traceback: object) -> None:
        try:
            self.close()
        except Exception as error:
            if in_flight is None:
                raise
            in_flight.add_note(f"On closing the VolumeWriter: {error}")

    def _require_patient(self, patient: str) -> None:
        require_known("patient", patient, self._numbers, "the writer's dataset")

    def _cover(self, patient: str) -> Cover:
        self._require_patient(patient)
        volume = self._unfinished.get(patient)
        return volume.cover if volume and volume.missing else self._windows.cover(patient)

    def _check_tiling(self, batch: Mapping[str, Any]) -> None:
        recipe = self.dataset.recipe
        expected = self._windows.tiled or "tile" in (*(recipe.fields or ()), *recipe.attributes)
        if "tile" in batch and recipe.size and not expected:
            raise UsageError(
                "The batch holds tiles, but the writer's dataset is not tiled. Give it the "
                "loader's dataset."
            )

    def _check_place(self, row: Row, cover: Cover) -> None:
        axes, what = self._windows.axes, self._describe(row)
        if row.key not in cover.starts:
            raise UsageError(f"The writer's dataset lacks {what}. Give it the loader's dataset.")
        found, size = tuple(row.values.shape[-axes:]), cover.size[-axes:]
        if found != size:
            sides = "depth, height and width" if axes == 3 else "height and width"
            raise UsageError(
                f"The prediction for {what} has {sides} {found}, but the dataset's "
                f"{self._windows.noun} has {size}. Put channels first, and undo any resizing that "
                "a transform or the model did."
            )

    def _describe(self, row: Row) -> str:
        patient = f"patient {row.patient!r}"
        return f"{self._windows.describe(row.key)} of {patient}" if row.key else patient

    def _take(self, rows: list[Row], covers: Mapping[str, Cover]) -> list[Path]:
        """Check the values of some rows and the memory for them, and only then put them in."""
        if self._is_closed:
            raise UsageError("The writer is closed. Make a new one for each pass.")
        kind, checked = self._kind, []
        for row in rows:
            values = self._labelling.checked(row.values, self._describe(row))
            kind = _same_kind(row, kind)
            if row.patient not in self._written:
                checked.append(row._replace(values=values))
        volumes: dict[str, PartialVolume] = {}
        keys: dict[str, list[Key]] = defaultdict(list)
        for row in checked:
            keys[row.patient].append(row.key)
            if row.patient not in volumes:
                known = self._unfinished.get(row.patient)
                volumes[row.patient] = known or self._new_volume(row, covers[row.patient])
        make_room(volumes, keys, len(self._unfinished.keys() | volumes))
        self._kind = kind
        for patient, key, values in checked:
            # Out of reach while it changes, so that whatever interrupts this, it is never saved.
            self._unfinished.pop(patient, None)
            volumes[patient].place(key, values)
            self._unfinished[patient] = volumes[patient]
        return self._save_complete()

    def _new_volume(self, row: Row, cover: Cover) -> PartialVolume:
        source, labelling = self.dataset.source, self._labelling
        geometry = source.geometry(self._numbers[row.patient])
        channels = 1 if labelling.takes_scores else len(row.values)
        is_label = labelling.gives_labels(row.values)
        file = FileVolume(geometry, str(source.plane), channels, is_label, labelling.fill)
        thick_axis = cover.layout.thick_axis() if self.dataset.options.thick_slices else None
        return PartialVolume(cover, file, labelling, thick_axis, self._weights, row.values)

    def _save_complete(self) -> list[Path]:
        """Save every complete patient that can be, and then raise the first failure."""
        saved, failures = [], []
        for patient in [name for name, volume in self._unfinished.items() if not volume.missing]:
            try:
                self._folder.save(patient, self._unfinished[patient].file)
            except (OSError, UsageError) as error:
                failures.append(error)
                continue
            self._written[patient] = self._folder.path(patient)
            del self._unfinished[patient]
            saved.append(self._written[patient])
        if failures:
            raise failures[0]
        return saved

    def _save_incomplete(self, patient: str) -> Path:
        volume = self._unfinished.pop(patient)
        volume.flush()
        return self._folder.save_incomplete(patient, volume.file)

    def _describe_missing(self, missing: Mapping[str, set[Key]], folders: set[Path]) -> str:
        patients = [patient for patient in self._numbers if patient not in self._written]
        windows, counts = self._windows, f"{len(patients)} of {len(self._numbers)}"
        lines = [f"{windows.noun.capitalize()}s are missing for {counts} patients:"]
        for patient in patients[:_PATIENTS_SHOWN]:
            keys = missing.get(patient)
            which = windows.describe_all(keys) if keys else f"all {windows.noun}s"
            lines.append(f"    {patient!r}: {which}")
        if len(patients) > _PATIENTS_SHOWN:
            lines.append(f"    and {len(patients) - _PATIENTS_SHOWN} more")
        if folders:
            places = " and ".join(map(str, sorted(folders)))
            lines.append(f"What did arrive of them is saved in {places}.")
        if stale := [patient for patient in self._folder.earlier if patient not in self._written]:
            lines.append(f"The files of {listing(stale)} are still those of an earlier run.")
        lines.append(
            "A whole pass is needed, without drop_last or a sampler that skips samples. On several "
            'ranks, use dataset.shard(n, i, by="patient") and a loader with world_size=1.'
        )
        return Lines.of(*lines)


def _same_kind(row: Row, earlier: str | None) -> str:
    """Return a description of a prediction, which must be that of those before it."""
    kind = f"{'floats' if is_float(row.values) else 'integers'} in {len(row.values)} channel(s)"
    if earlier not in (None, kind):
        raise UsageError(
            f"These predictions are {kind}, but earlier ones were {earlier}. Use one writer, "
            "with a folder of its own, for each kind."
        )
    return kind


def _warn_unclosed(unfinished: Mapping[str, PartialVolume]) -> None:
    if unfinished:
        warn(
            f"A VolumeWriter was never closed, and its unfinished patients {listing(unfinished)} "
            "are lost. Use it in a `with` block."
        )
