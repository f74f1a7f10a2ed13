"""The public dataset."""

import copy
import operator
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, Self, Unpack

from asyncslice.augment import Step
from asyncslice.checks import names, require_known, whole_number
from asyncslice.dataset.draws import fresh_key
from asyncslice.dataset.foreground_statistics import Figures, foreground_statistics
from asyncslice.dataset.options import (
    ARGUMENTS,
    NormalizeOption,
    OptionArguments,
    Options,
    SizeOption,
    SpacingOption,
    View,
)
from asyncslice.dataset.patient import OpenPatients
from asyncslice.dataset.planner import plan_batch
from asyncslice.dataset.points import point_windows
from asyncslice.dataset.recipe import Recipe
from asyncslice.dataset.sample_info import SampleInfo, Transform, apply_transforms
from asyncslice.dataset.selection import Selection
from asyncslice.dataset.tiles import tile_windows
from asyncslice.dataset.windows import Windows, patient_windows, slice_windows, trimmed_windows
from asyncslice.errors import UsageError
from asyncslice.grid import Array
from asyncslice.read.execution import warn_without_kernel
from asyncslice.sources.base import Source
from asyncslice.sources.classes import class_values, label_field, map_classes
from asyncslice.sources.function import FunctionSource, Load
from asyncslice.sources.runner import Runner
from asyncslice.sources.stored import StoreSource
from asyncslice.sources.unannotated import mark_unannotated
from asyncslice.store.once import in_background
from asyncslice.store.store import Location, locate, open_store

if TYPE_CHECKING:
    from PIL.Image import Image

    from asyncslice.discovery import FieldPatterns

Slices = Mapping[Any, Iterable[int] | int]


class SampleOptions(OptionArguments, total=False):
    """The options of `SliceDataset` that hold for every source."""

    patients: Iterable[str] | None
    transform: Transform | None


class SliceDataset(Selection):
    """The slices or 3D patches of a store, as a picklable map-style dataset.

    A sample is a dict with a (C, H, W) array per field, `patient` and `slice`, the index in the
    source file. Methods that return datasets leave this one as it is.

    Args:
        store: The path or URL of a converted store.
        slices: The slices to hold, by patient, in this order. By default all, by id and index.
        patients: The patients to hold.
        fields: The fields to read.
        plane: One of the stored planes; by default the first.
        context: Neighbours on each side to stack as channels of the image fields.
        size: (height, width) to crop or pad to about the centre, or "max" for the largest slice.
            (depth, height, width) gives (C, D, H, W) patches, each centred on its slice.
        spacing: The voxel size in millimetres to resample to, or "median". None keeps an axis.
        resize: (height, width) to stretch slices to; n, to scale and pad them to n x n; or, after
            `per_patient`, (depth, height, width) to stretch the whole patient to.
        classes: New label values by name, wildcard or value. All others become 0.
        unannotated: What the unlabelled voxels of a patient that lacks some class's mask are:
            "ignore", the default, or "background".
        regions: Sets of classes by name, each a binary label channel; True for dataset.json's.
        trim: "nonzero" makes each patient the box round the voxels at which an image is not 0.
        interpolation: By field, "linear" or "nearest", or for an image "area". Labels default to
            "nearest"; with "linear" the class with the greatest interpolated share wins.
        thick_slices: "nearest" does not interpolate when it resamples an axis whose voxels are
            over three times as long as the shortest, as in nnU-Net.
        extent: "keep" rounds `spacing`, for each patient, so that whole voxels fill it exactly, as
            in nnU-Net. An axis whose length then stays the same is not interpolated.
        normalize: "zscore", "zscore_nonzero", "minmax", "percentile", a (low, high) window, a list
            of windows to get as channels, what `foreground_statistics` returned, or those by field,
            or by a channel's name or number.
        dtypes: Types by field. Images default to float32, labels to the smallest that fits.
        transform: A function from a sample to a sample.
        storage_options: Credentials and settings for a URL.
        pad: The delivered value of padding, for images or by field. By default the volume's
            minimum for images and 0 for labels.
        attributes: What to put into each sample: attributes, "labelled", "affine" or "spacing".
        cache_dir: For a URL, a folder that keeps fetched chunks.
        cache_size: The most bytes that `cache_dir` may hold.

    Example:
        >>> dataset = SliceDataset("scans.zarr", size=(256, 256), normalize=(-160, 240))
        >>> train, test = dataset.split((0.8, 0.2), seed=0)
    """

    def __init__(
        self,
        store: Location | Source,
        *,
        slices: Slices | None = None,
        patients: Iterable[str] | None = None,
        fields: Iterable[str] | None = None,
        plane: str | None = None,
        context: int = 0,
        size: SizeOption = None,
        normalize: NormalizeOption = None,
        dtypes: Mapping[str, Any] | None = None,
        transform: Transform | None = None,
        storage_options: Mapping[str, Any] | None = None,
        pad: float | Mapping[str, float] | None = None,
        attributes: Iterable[str] | None = None,
        cache_dir: Location | None = None,
        cache_size: int | None = None,
        spacing: SpacingOption = None,
        resize: Sequence[int] | int | None = None,
        classes: Mapping[Any, Any] | None = None,
        unannotated: Literal["ignore", "background"] | None = None,
        regions: Mapping[str, Any] | bool | None = None,
        trim: Literal["nonzero"] | None = None,
        interpolation: Mapping[str, str] | None = None,
        thick_slices: Literal["nearest"] | None = None,
        extent: Literal["keep"] | None = None,
    ) -> None:
        given = locals()
        options = Options().changed({name: given[name] for name in ARGUMENTS})
        if transform is not None:
            options = replace(options, transforms=(_checked(transform),))
        if isinstance(store, str | os.PathLike):
            storage = locate(store, storage_options, cache_dir, cache_size)
            store = StoreSource(open_store(storage), plane)
        elif not isinstance(store, Source):
            raise UsageError(
                f"Expected the path or URL of a store, not a {type(store).__name__}. To join "
                "datasets, use asyncslice.concat([a, b]) in place of torch's ConcatDataset; in "
                "place of Subset and random_split, use dataset.select and dataset.split. For data "
                "that your own code loads, use SliceDataset.from_function."
            )
        warn_without_kernel()
        self._unmapped = store
        self._configure(slice_windows(store, slices, patients), options)

    def _configure(self, windows: Windows, options: Options) -> None:
        self._mapped = map_classes(self._unmapped, options.classes)
        self.source = mark_unannotated(self._mapped, options.unannotated)
        windows = trimmed_windows(self.source, windows) if options.trim else windows
        self.recipe = Recipe(self.source, windows, options)
        self.options, self.windows = self.recipe.options, windows
        self._open = OpenPatients(self.source, self.recipe)
        if not self.source.loads_volumes and (options.dtypes or options.pad.given is not None):
            for patient in windows.distinct_patients.tolist():
                self._open.open_anew(patient)  # Refuses a lossy cast now, not in mid-epoch.

    def _with(self, windows: Windows, options: Options) -> Self:
        changed = copy.copy(self)
        changed._configure(windows, options)
        return changed

    @classmethod
    async def aopen(
        cls,
        store: Location,
        *,
        slices: Slices | None = None,
        plane: str | None = None,
        storage_options: Mapping[str, Any] | None = None,
        cache_dir: Location | None = None,
        cache_size: int | None = None,
        **options: Unpack[SampleOptions],
    ) -> Self:
        """Open a store without blocking the event loop."""
        import asyncio  # Workers import this module, and have no use for asyncio.

        def find() -> Source:
            storage = locate(store, storage_options, cache_dir, cache_size)
            return StoreSource(open_store(storage), plane)

        opening = in_background(lambda: cls(find(), slices=slices, **options))
        return await asyncio.wrap_future(opening)

    @classmethod
    def from_files(
        cls,
        source: Location,
        *,
        slices: Slices | None = None,
        plane: str | None = None,
        orient: str = "RAS",
        field: "FieldPatterns | None" = None,
        label: str | Sequence[str] | None = None,
        nan: float | None = None,
        trust_voxel_order: bool = False,
        resample: bool = False,
        allow_unlabelled: bool = False,
        frames: str | None = None,
        series: "FieldPatterns | None" = None,
        attribute_table: Location | None = None,
        suv: bool = False,
        label_frame: int | Literal["all"] | None = None,
        **options: Unpack[SampleOptions],
    ) -> Self:
        """Read scans of any format as they are, a whole volume at a time.

        The arguments mean what they do to the converter, and the samples are those that its store
        would give. `attribute_table` is the converter's `attributes`.
        """
        from asyncslice.alignment import ReadOptions
        from asyncslice.discovery import discover
        from asyncslice.sources.files import FileSource

        reading = ReadOptions(
            (plane or "axial",), orient, nan, trust_voxel_order, resample, suv=suv
        )
        cohort = discover(
            source,
            field=field,
            label=label,
            allow_unlabelled=allow_unlabelled,
            attributes=attribute_table,
            frames=frames,
            series=series,
            label_frame=label_frame,
        )
        return cls(FileSource(cohort, reading), slices=slices, **options)

    @classmethod
    def from_function(
        cls,
        load: Load,
        slices: Slices,
        *,
        labels: str | Iterable[str] | None = None,
        **options: Unpack[SampleOptions],
    ) -> Self:
        """Slice the volumes that your own function loads.

        Args:
            load: A plain or `async def` function from a key of `slices` to a dict with a
                (Z, H, W) or (C, Z, H, W) array per field.
            slices: By patient, the indices along Z, or their number to take all.
            labels: The fields that are label maps; by default "label", if there is one.
        """
        keys = list(slices) if isinstance(slices, Mapping) else []
        source = FunctionSource(load, keys, None if labels is None else names(labels))
        return cls(source, slices=slices, **options)

    @property
    def fields(self) -> tuple[str, ...] | None:
        """The fields of a sample; None if only loading can tell."""
        return self.recipe.fields

    @property
    def class_names(self) -> dict[int, str]:
        """The first label field's names by value, where the source had them."""
        return dict(label_field(self.source).class_names) if self.source.labels else {}

    @property
    def ignore_value(self) -> int | None:
        """The first label field's value for voxels that nobody annotated, if it has one."""
        return label_field(self.source).ignore if self.source.labels else None

    @property
    def channel_names(self) -> dict[str, list[str]]:
        """The names of each field's stored channels, where the source had them."""
        named = self.source.channel_names
        return {name: list(named[name]) for name in self.fields or () if named.get(name)}

    @property
    def regions(self) -> dict[str, list[int]]:
        """The classes in each channel of the first label field, by name; empty without regions."""
        return dict(self.recipe.regions)

    def class_values(self, classes: Iterable[Any], field: str | None = None) -> list[int]:
        """Return the label values that some names, wildcards and values stand for."""
        return class_values(label_field(self.source, field), classes)

    def patient_shapes(self) -> Array | None:
        """Return the height and width of each patient's samples; None if only loading can tell."""
        if self.source.shapes is None and not self.recipe.size:
            return None
        return self.recipe.grid.slice_shapes(self.source, self.windows.distinct_patients)

    def __getitem__(self, index: int) -> Any:
        row = operator.index(index)
        if not -len(self) <= row < len(self):
            raise IndexError(f"There is no index {row} in a dataset of {len(self)} slices.")
        self.recipe.check_readable(self.windows)
        patient, runner = self._open.get(self.windows.patients.item(row)), Runner()
        keys = fresh_key() if self.recipe.is_random else None
        plan = plan_batch(self.recipe, self.windows, [row % len(self)], [patient], keys, runner)
        info = SampleInfo(0, None, lambda field: self._open.volumes(patient).get(field))
        return apply_transforms(self.options.transforms, plan.read_samples(runner)[0], info)

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __add__(self, other: "SliceDataset") -> "SliceDataset":
        """`concat([self, other])`."""
        from asyncslice.dataset.concat import concat  # It imports this module.

        return concat([self, other])

    def __repr__(self) -> str:
        held = f"{len(self)} {self.windows.noun} of {len(self.patients)} patients"
        parts = [f"{held} from {self.source.name}"]
        parts += [f"plane={self.source.plane!r}"] if self.source.plane else []
        transforms = [getattr(fn, "__name__", type(fn).__name__) for fn in self.options.transforms]
        shown: dict[str, Any] = {"fields": self.fields and list(self.fields)}
        shown["transforms"] = transforms or ()
        return f"SliceDataset({', '.join(parts + replace(self.options, **shown).describe())})"

    def with_options(self, **options: Unpack[OptionArguments]) -> Self:
        """Return the same samples, with some of the options that shape them changed."""
        changed = self._with(self.windows, self.options.changed(options))
        if self.options.trim and not changed.options.trim:
            raise UsageError("trim has left slices out. Use the dataset as it was before trim.")
        if self.windows.tiles is not None and changed.recipe.grid != self.recipe.grid:
            raise UsageError(
                "Tiles depend on size, spacing, resize and trim. Set them before tiles()."
            )
        return changed

    def augment(self, *steps: Step) -> Self:
        """Add steps from `asyncslice.augment`. They run inside the read, before any transform."""
        self._require_no_transforms("augment")
        return self._with(self.windows, replace(self.options, steps=(*self.options.steps, *steps)))

    def views(self, **views: View) -> Self:
        """Deliver each window in several views, with the fields of each under `sample[name]`.

        The dataset's steps are drawn once for all views, and a view's own steps for it alone.

        Example:
            >>> pairs = crops.views(a=View(augment.Rotate(30)), b=View(augment.Noise()))
        """
        self._require_no_transforms("views")
        if self.options.views:
            raise UsageError("The dataset has views already. Name all of them in one call.")
        if not views or not all(isinstance(view, View) for view in views.values()):
            raise UsageError(f"views takes named Views, as in views(a=View()), not {views!r:.80}.")
        return self._with(self.windows, replace(self.options, views=tuple(views.items())))

    def _require_no_transforms(self, method: str) -> None:
        if self.options.transforms:
            raise UsageError(
                f"The built-in steps run before any transform, so call {method} before map, and "
                "use map in place of transform=."
            )

    def per_patient(self, repeats: int = 1) -> Self:
        """Return `repeats` samples of each patient, whatever its depth.

        The window is the patient's central one, and in 2D its middle selected slice. `Crop` then
        draws among all of the patient's windows. `slice` is that of the window's centre.

        Example:
            >>> patches = dataset.with_options(size=(96, 96, 96)).per_patient(repeats=4)
            >>> patches = patches.augment(*augment.nnunet())
        """
        windows = patient_windows(self.source, self.windows, whole_number("repeats", repeats, 1))
        return self._with(windows, self.options)

    def tiles(self, overlap: float = 0.5) -> Self:
        """Return windows of `size` that cover each slice or, in 3D, each patient.

        Samples gain `tile`: where the window begins on the resampled grid, by axis of `size`.
        """
        windows = tile_windows(self.source, self.windows, self.recipe, overlap)
        return self._with(windows, self.options)

    def at(
        self,
        table: Location | Iterable[Mapping[str, Any]],
        *,
        space: Literal["ras", "lps", "voxel"],
        columns: Mapping[str, str] | None = None,
    ) -> Self:
        """Return a window of `size` round each point that a CSV file or a list of dicts names.

        The voxel that holds the point is at index `size // 2`. The table's other columns are there
        for `filter`, `attributes` and `MixSampler`.

        Args:
            space: "ras" or "lps" millimetres, or "voxel" for the source file's indices.
            columns: The table's names for "patient", "x", "y" and "z", where they differ.

        Example:
            >>> nodules = dataset.with_options(size=(32, 32, 32)).at("nodules.csv", space="lps")
        """
        windows = point_windows(self.source, self.windows, table, space, columns)
        return self._with(windows, self.options)

    def volume(self, patient: str) -> dict[str, Array]:
        """Return a patient's whole (C, D, H, W) fields, in the stored orientation.

        Spacing, resizing, classes and normalisation apply. `size`, steps and transforms do not.
        """
        require_known("patient", patient, self.patients, "the dataset")
        return self._open.get(self.source.patients.index(patient)).volumes()

    def preview(self, n: int = 8) -> "Image":
        """Return a picture of `n` samples as the model gets them, with their labels."""
        from asyncslice.dataset.preview import draw_samples  # Workers have no use for PIL.

        shown = self if self.options.unannotated else self.with_options(unannotated="ignore")
        return draw_samples(shown, shown._open, n)

    def foreground_statistics(self) -> dict[str, Figures]:
        """Return by image field the `low`, `high`, `mean` and `std` of the labelled voxels here.

        As `normalize`, they clip to the 0.5th and 99.5th percentile and then z-score, as nnU-Net
        does for CT. Patients weigh equally, each with its stored values on its own grid.
        Percentiles are exact up to a million distinct values, and within 0.05% beyond.

        Example:
            >>> ct = train.foreground_statistics()
            >>> train, test = train.with_options(normalize=ct), test.with_options(normalize=ct)
        """
        return foreground_statistics(self._mapped, self.windows, self.recipe)

    def map(self, fn: Transform) -> Self:
        """Apply `fn` to each sample as it is read, after the transforms so far."""
        mapped = copy.copy(self)
        mapped.options = replace(self.options, transforms=(*self.options.transforms, _checked(fn)))
        return mapped


def _checked(transform: Transform) -> Transform:
    if not callable(transform):
        raise UsageError(
            f"A transform must be a function of a sample, not a {type(transform).__name__}. To "
            "chain several, call dataset.map once for each."
        )
    return transform
