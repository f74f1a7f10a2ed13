"""Reading one field of one patient onto the stored grid."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from asyncslice.alignment.inspection import describe_field, has_mask_per_class
from asyncslice.alignment.labels import integer_labels, mask_slices, scaled
from asyncslice.alignment.options import ReadOptions
from asyncslice.alignment.orientation import reorient
from asyncslice.alignment.overlaps import MaskMerger
from asyncslice.alignment.placement import CaseGrid, PlacedScan
from asyncslice.alignment.resampling import loss_warnings, resample_image, resample_labels
from asyncslice.checks import listing
from asyncslice.discovery.cases import Case
from asyncslice.errors import ConversionError
from asyncslice.formats.frames import read_frame
from asyncslice.formats.scan import Padding, Scan
from asyncslice.grid import Array, Geometry
from asyncslice.statistics import background_channel, smallest_label_dtype


@dataclass(frozen=True)
class Volume:
    """One field of one patient. A value is `voxels * slope + intercept`.

    Attributes:
        voxels: (c, z, y, x) on the stored grid. Often a flipped or transposed view.
        geometry: That grid, as the files gave it while they were read.
        replaced: How many voxels were NaN or infinite before the option `nan` replaced them.
        warnings: By kind, what merging or resampling lost.
        unit: As in `FieldInfo`.
        padding: For each channel of an image, the range of `voxels` that is no part of the scan,
            or None. Such voxels are kept, but count in no statistic.
    """

    voxels: Array
    geometry: Geometry
    slope: float = 1.0
    intercept: float = 0.0
    replaced: int = 0
    warnings: dict[str, str] = field(default_factory=dict)
    unit: str | None = None
    padding: tuple[Padding | None, ...] = ()


def load_field(case: Case, name: str, options: ReadOptions) -> Volume:
    """Read a field's files, aligned with the patient's image and oriented."""
    return _FieldLoader(case, name, options).load()


def unlabelled_volume(geometry: Geometry, channels: int, value: int) -> Volume:
    """Make a read-only label map that is all `value`, and takes no memory."""
    voxel = np.array(value, smallest_label_dtype(min(value, 0), value))
    return Volume(np.broadcast_to(voxel, (channels, *geometry.shape[::-1])), geometry)


class _FieldLoader:
    """Reads one field, and keeps count of what its files needed."""

    def __init__(self, case: Case, name: str, options: ReadOptions) -> None:
        grid = CaseGrid(case, options)
        self._name, self._source, self._frame = name, case.fields[name], case.frame
        self._nan = options.nan
        self._geometry, self._files = grid.geometry, grid.place_field(name)
        self._info = describe_field(self._source, self._files, grid.geometry, case.frame, options)
        self._shape = (self._info.channels, *grid.geometry.shape[::-1])
        self._replaced = 0
        self._padding: list[Padding | None] = []
        self._warnings: dict[str, str] = {}

    def load(self) -> Volume:
        info = self._info
        try:
            if self._source.classes:
                voxels = self._merged_classes()
            elif self._source.is_label:
                parts = [self._onto_grid(self._labels(file.scan), file) for file in self._files]
                voxels = parts[0] if len(parts) == 1 else np.concatenate(parts)
            else:
                voxels = self._image()
        except MemoryError as error:
            raise ConversionError(
                f"{self._files[0].scan.path} does not fit in memory: loading it takes up to "
                f"{info.peak_bytes / 2**30:.1f} GiB. Free some memory, or use a larger machine."
            ) from error
        return Volume(
            voxels,
            self._geometry,
            info.slope,
            info.intercept,
            self._replaced,
            self._warnings,
            info.unit,
            tuple(self._padding),
        )

    def _read(self, scan: Scan) -> Array:
        if scan.is_segmentation and scan.channels == 1 and len(scan.segments) > 1:
            return self._own_values(scan)
        if self._frame is None or scan.channels == 1 or scan.is_segmentation:
            return scan.read()
        return read_frame(scan, self._frame)

    def _own_values(self, scan: Scan) -> Array:
        """A segmentation as one label map in which its segments keep their values."""
        merger = MaskMerger()
        labels = np.zeros((1, *scan.shape[::-1]), scan.dtype.newbyteorder("="))
        merger.add(labels[0], scan.read_segments([segment.value for segment in scan.segments]))
        self._paint(merger, {segment.value: segment.name for segment in scan.segments})
        return labels

    def _image(self) -> Array:
        if len(self._files) == 1:
            return self._image_part(self._files[0])
        voxels, first = np.empty(self._shape, self._info.dtype), 0
        for file in self._files:
            part = self._image_part(file)
            voxels[first : first + len(part)] = part
            first += len(part)
        return voxels

    def _image_part(self, file: PlacedScan) -> Array:
        scan, info = file.scan, self._info
        voxels = raw = self._read(scan)
        padding, is_resampled = scan.padding, file.method == "resampled"
        if is_resampled or (scan.slope, scan.intercept) != (info.slope, info.intercept):
            dtype = np.dtype(np.float32 if is_resampled else info.dtype)
            voxels = raw if raw.dtype == dtype else np.empty(raw.shape, dtype)
            with np.errstate(over="ignore", invalid="ignore"):
                for index in np.ndindex(raw.shape[:2]):
                    voxels[index] = scaled(raw[index], scan)
            if padding:
                least, greatest = sorted(scaled(np.array(padding), scan).astype(dtype).tolist())
                padding = least, greatest
        del raw
        self._padding += [padding] * len(voxels)
        if self._nan is not None and voxels.dtype.kind == "f":
            for index in np.ndindex(voxels.shape[:2]):
                nonfinite = ~np.isfinite(voxels[index])
                self._replaced += int(np.count_nonzero(nonfinite))
                voxels[index][nonfinite] = self._nan
        if is_resampled:
            return resample_image(voxels, scan, self._geometry, padding)
        return reorient(voxels, file.orientation)

    def _labels(self, scan: Scan) -> Array:
        labels, replaced = integer_labels(self._read(scan), scan, self._name, self._nan)
        self._replaced += replaced
        return labels

    def _merged_classes(self) -> Array:
        """One label map from binary masks or from segments, which each have a value."""
        voxels, values = np.zeros(self._shape, self._info.dtype), iter(self._source.classes)
        merger, names = MaskMerger(), {}
        for file in self._files:
            scan = file.scan
            if has_mask_per_class(self._source):
                value = next(values)
                names[value] = scan.segments[0].name if scan.is_segmentation else scan.path.name
                pieces = mask_slices(self._labels(scan)[0], value, scan)
            else:
                own = [next(values) for _ in scan.segments]
                names.update(zip(own, (segment.name for segment in scan.segments), strict=True))
                pieces = scan.read_segments(own)
            if file.method == "resampled":
                self._add_resampled(merger, voxels[0], file, pieces, names)
            else:
                merger.add(_in_file_order(voxels, file)[0], pieces)
        self._paint(merger, names)
        return voxels

    def _add_resampled(
        self,
        merger: MaskMerger,
        voxels: Array,
        file: PlacedScan,
        pieces: Iterable[tuple[int, Array]],
        names: dict[int, str],
    ) -> None:
        """Merge a file's masks on its own grid, so that it is resampled once for all of them."""
        own, labels = MaskMerger(), np.zeros((1, *file.scan.shape[::-1]), voxels.dtype)
        own.add(labels[0], pieces)
        self._paint(own, names)
        # A mask is as large as it was drawn, and not as what the file's other masks left of it.
        ratio = abs(np.linalg.det(file.scan.affine) / np.linalg.det(self._geometry.affine))
        sizes = merger.sizes.copy()
        sizes.update({value: round(size * ratio) for value, size in own.sizes.items()})
        merger.add(voxels, enumerate(self._onto_grid(labels, file, names)[0]))
        merger.sizes = sizes

    def _paint(self, merger: MaskMerger, names: dict[int, str]) -> None:
        merger.paint()
        overlap = (
            f"The masks of {self._name!r} overlap in {merger.overlap:,} voxels. Each goes to the "
            "smaller mask."
        )
        if merger.hidden:
            hidden = listing(names[value] for value in merger.hidden)
            self._warnings["hidden classes"] = (
                f"{overlap} Nothing is left of {hidden}: give such a mask its own field."
            )
        elif merger.overlap:
            self._warnings["overlap"] = overlap

    def _onto_grid(
        self, labels: Array, file: PlacedScan, names: dict[int, str] | None = None
    ) -> Array:
        if file.method in ("exact", "voxel order"):
            return reorient(labels, file.orientation)
        if file.method == "padded":
            voxels = np.zeros((len(labels), *self._shape[1:]), labels.dtype)
            _in_file_order(voxels, file)[...] = labels
        else:
            voxels = resample_labels(labels, file.scan, self._geometry)
            names = names or {segment.value: segment.name for segment in file.scan.segments}
            self._warnings |= loss_warnings(labels, voxels, file.scan, self._geometry, names)
        if (background := background_channel(labels)) is not None:
            voxels[background][~voxels.any(axis=0)] = labels[background].max()
        return voxels


def _in_file_order(voxels: Array, file: PlacedScan) -> Array:
    """View the stored voxels that a file covers, in that file's voxel order."""
    window = [slice(None)] * 4
    for (axis, _), size in zip(file.orientation, file.scan.shape, strict=True):
        window[3 - axis] = slice(file.corner[axis], file.corner[axis] + size)
    turned = np.moveaxis(voxels[*window], [3 - axis for axis, _ in file.orientation], [3, 2, 1])
    x, y, z = (sign for _, sign in file.orientation)
    return turned[:, ::z, ::y, ::x]
