"""A dataset's options, checked against its source and worked out."""

from collections.abc import Collection
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from asyncslice.augment import Crop, Elastic
from asyncslice.augment.intensity import IntensityStep
from asyncslice.checks import listing, require_known
from asyncslice.dataset.layout import (
    MAX_SAMPLE_VOXELS,
    Grid,
    Layout,
    median_spacing,
    require_voxels,
)
from asyncslice.dataset.normalization import ZSCORE_NONZERO, ClippedZScore, Rule
from asyncslice.dataset.options import LargestSize, Options, View
from asyncslice.dataset.steps import (
    NumberedStep,
    check_steps,
    foreground_classes,
    number_steps,
    require_voxel_above,
)
from asyncslice.dataset.windows import Windows
from asyncslice.errors import UsageError
from asyncslice.grid import Array
from asyncslice.sources.base import Source
from asyncslice.sources.classes import find_regions, label_field, tells_sides_apart
from asyncslice.sources.nonzero import find_nonzero

RESERVED = ("patient", "slice")
BUILT_IN = ("affine", "spacing")
INSTANCE_NUMBER = "instance_number"


class Recipe:
    """How a window becomes a sample, or one view of it.

    Args:
        shared: For a view, the dataset's own steps.
        view_number: For a view, its place among the views, from 1.

    Attributes:
        options: With "median" and "max" worked out, so that the dataset's parts share them.
        fields: None where only loading can tell them.
        size: Two numbers for slices and three for patches; none keeps each slice's own.
        attributes: Those that are no arrays. The others, which are built in, are in `geometry`.
        regions: The classes of each channel of the first label field; empty without regions.
        crop_classes: The sets of classes that a `Crop` draws from; None for each class.
        views: By name, the recipes that are delivered in place of this one.
        is_plain: Whether a sample is no more than its slice's central window.
    """

    def __init__(
        self,
        source: Source,
        windows: Windows,
        options: Options,
        shared: tuple[NumberedStep, ...] = (),
        view_number: int = 0,
    ) -> None:
        patients = windows.distinct_patients
        self.options = options = _settled(source, patients, options)
        self.views: dict[str, Recipe] = {}
        self.fields = options.fields or source.fields
        self.grid = _grid(options)
        if options.views and not self.grid.size:  # The first view's stands for the dataset's.
            self.grid = _grid(_view_options(options, options.views[0][1]))
        self.size, self.spacing = self.grid.size, self.grid.spacing
        self.axes = max(len(self.size), 2)
        self.regions = find_regions(source, options.regions)
        is_sided = partial(tells_sides_apart, source, self.regions)
        self.steps = shared + number_steps(options.steps, self.size, view_number, is_sided)
        self.intensity_steps = [s for s in self.steps if isinstance(s.step, IntensityStep)]
        self.crop = next((step for step in options.steps if isinstance(step, Crop)), None)
        self.crop_classes = foreground_classes(source, self.crop, self.regions)
        self.attributes, self.geometry = _attributes(source, windows, options.attributes)
        self.dtypes = dict(options.dtypes or {})
        self._reserved = RESERVED if windows.tiles is None else (*RESERVED, "tile")
        self._check(source, windows)
        for name in self.fields or ():
            is_open = name in source.labels and name not in self.dtypes
            if is_open and (known := source.labels[name].dtype()) is not None:
                self.dtypes[name] = known
        for number, (name, view) in enumerate(options.views, 1):
            recipe = Recipe(source, windows, _view_options(options, view), self.steps, number)
            self._check_view(name, recipe)
            self.views[name] = recipe
        is_central = windows.coordinates is None and self.axes == 2
        self.is_plain = is_central and not (self.steps or self.geometry or self.views)
        self.is_random = any(view.steps for view in self.delivered.values())
        self.may_leave_patient = bool(self.steps or view_number) or windows.points is not None

    @property
    def delivered(self) -> dict[tuple[str, ...], "Recipe"]:
        """The recipes whose fields a sample holds, by the keys that lead to them."""
        return {(name,): view for name, view in self.views.items()} or {(): self}

    def region_order(self, source: Source) -> list[int]:
        """Return dataset.json's class for each of the `regions`, if those are dataset.json's."""
        labels = label_field(source)
        is_same = [*map(set, labels.regions.values())] == [*map(set, self.regions.values())]
        return list(labels.regions_class_order) if is_same else []

    def layout(self, source: Source, patient: int) -> Layout:
        """Return a patient's grids. The source must know shapes."""
        return Layout(source, patient, self.grid)

    def volume_shape(self, layout: Layout) -> Array:
        """Return a whole patient's shape: resampled, and square if `resize` asks for that."""
        resize, shape = self.options.resize, layout.resampled
        return np.array([shape[0], resize, resize]) if isinstance(resize, int) else shape

    def rules(self, source: Source, field: str, channel: int) -> tuple[Rule, ...] | None:
        """Return how a channel is normalised. Each rule makes a channel of the sample."""
        is_label = field in source.labels
        keys = () if is_label else (*source.channel_names.get(field, ())[channel:][:1], channel)
        rules: tuple[Rule, ...] | None = self.options.normalize.get(field, is_label, *keys)
        return rules

    def check_names(self, source: Source, fields: Collection[str]) -> None:
        """Refuse options for fields or channels that do not exist, and keys that come twice."""
        where, options = source.name, self.options
        by_field = options.pad.named | options.interpolation.named | self.dtypes
        for name in (*(self.fields or ()), *by_field):
            require_known("field", name, fields, where)
        images = [name for name in fields if name not in source.labels]
        for numbered in self.intensity_steps:
            for name in numbered.fields or ():
                require_known("image field", name, images, where)
        channels: list[Any] = [c for name in images for c in source.channel_names.get(name, ())]
        kind = "field or channel" if channels else "field"
        for name in options.normalize.named:
            if type(name) is not int:
                require_known(kind, name, (*fields, *channels), where)
            elif name < 0 or all(0 < source.channels.get(f, 0) <= name for f in images):
                raise UsageError(f"normalize names channel {name}, which no image of {where} has.")
        arrays = [name for name, _ in options.views] or [*(self.fields or fields), *self.geometry]
        keys = [*arrays, *self.attributes, *self._reserved]
        if twice := {key for key in keys if keys.count(key) > 1}:
            raise UsageError(
                f"A sample from {where} would hold {listing(sorted(twice))} twice. Fields, views "
                f"and attributes need names of their own, other than {listing(self._reserved)}."
            )

    def check_channels(self, source: Source, field: str, count: int) -> None:
        """Refuse options that do not fit a field's number of channels."""
        by_value = {
            "regions": bool(self.regions) and field == label_field(source).name,
            '"linear" interpolation': self.options.interpolation.named.get(field) == "linear",
        }
        for option, is_given in by_value.items():
            if is_given and count > 1 and field in source.labels:
                raise UsageError(
                    f"{option} needs a label map with one value for each voxel, but {field!r} has "
                    f"{count} channels. Leave it out, or save the classes in one channel."
                )
        for channel in range(count) if field in (self.fields or [field]) else ():
            for rule in self.rules(source, field, channel) or ():
                if isinstance(rule, ClippedZScore) and len(rule.mean) not in (1, count):
                    raise UsageError(
                        f"normalize has statistics of {len(rule.mean)} channels, but {field!r} of "
                        f"{source.name} has {count}. Compute them on data with the same channels."
                    )

    def check_readable(self, windows: Windows) -> None:
        """Refuse what is complete only after a further call, which may come in either order."""
        resize = self.options.resize
        covers_patients = windows.selection is not None or windows.tiles is not None
        if isinstance(resize, tuple) and len(resize) == 3 and not covers_patients:
            raise UsageError(
                f"resize={resize} stretches a whole patient, but the dataset holds "
                f"{windows.noun}. Use dataset.per_patient(), or resize=(height, width)."
            )
        if windows.points is not None and not self.size:
            raise UsageError("at needs the windows' size: use with_options(size=...).")

    def _check(self, source: Source, windows: Windows) -> None:
        options, patients = self.options, windows.distinct_patients.tolist()
        check_steps(source, [numbered.step for numbered in self.steps], self.size)
        if source.fields is not None:
            self.check_names(source, source.fields)
        given = [options.normalize.images, *options.normalize.named.values()]
        rules = [rule for own in given for rule in own or ()]
        # Counting a store's channels would add a third to the time that opening it takes.
        if self.regions or options.interpolation.named or ClippedZScore in map(type, rules):
            for name, count in source.channels.items():
                self.check_channels(source, name, count)
        if labels := [name for name in source.labels if options.normalize.named.get(name)]:
            raise UsageError(f"{listing(labels)} is a label map, which cannot be normalised.")
        if labels := [n for n in source.labels if options.interpolation.named.get(n) == "area"]:
            raise UsageError(f'{listing(labels)} is a label map: use "nearest" or "linear" for it.')
        if options.context and self.axes == 3:
            raise UsageError("context is for slices. A 3D size has its neighbours already.")
        stacked = (2 * options.context + 1, *self.size)
        require_voxels(f"A sample with context={options.context}", stacked, MAX_SAMPLE_VOXELS)
        for name, dtype in self.dtypes.items():
            is_read = name in (self.fields or [name]) and not options.views
            if is_read and dtype.kind != "f" and (steps := self.steps_on(source, name)):
                raise UsageError(
                    f"{steps[0].step!r} gives values that do not fit {dtype}. Give {name!r} a "
                    "floating type in dtypes."
                )
        if self.crop and windows.coordinates is not None:
            method = "at" if windows.tiles is None else "tiles"
            raise UsageError(
                f"Crop and {method} both choose the window. Use only one of them; Translate "
                "shifts a window."
            )
        if self.crop and self.crop.above is not None:
            require_voxel_above(source, self.crop, self.fields)
        if ZSCORE_NONZERO in rules and not source.loads_volumes:
            for patient in patients:
                find_nonzero(source, patient)  # Now, so that the workers need not each find it.
        if patients and (self.geometry or self.spacing):
            source.geometry(patients[0])  # Refuse now a source that has none.
        if source.shapes is not None and (self.spacing or options.resize):
            for patient in patients:
                self.layout(source, patient)

    def steps_on(self, source: Source, field: str) -> list[NumberedStep]:
        """Return the intensity steps that change a field."""
        steps = [] if field in source.labels else self.intensity_steps
        return [s for s in steps if field in (s.fields or [field])]

    def _check_view(self, name: str, view: "Recipe") -> None:
        if view.crop:
            raise UsageError(
                f"Views share their centre, so {name!r} cannot have a Crop. Give it to the "
                "dataset's augment, and shift a view with Translate."
            )
        if view.axes != self.axes or bool(view.size) != bool(self.size):
            raise UsageError(
                f"The view {name!r} has the size {view.size or None}, but the dataset's window has "
                f"{self.size or None}. Give all a size, with the same number of axes."
            )
        if view.spacing != self.spacing and not view.size:
            raise UsageError(f"The view {name!r} has a spacing of its own, so it needs a size.")
        moves = any(not isinstance(s.step, IntensityStep) for s in view.steps[len(self.steps) :])
        differs = moves or view.grid != self.grid
        if differs and any(isinstance(numbered.step, Elastic) for numbered in self.steps):
            raise UsageError(
                f"Elastic deforms one window, but the view {name!r} has a grid or spatial steps of "
                "its own. Give Elastic to single views."
            )


def _view_options(options: Options, view: View) -> Options:
    return replace(options, **view.options, steps=view.steps, views=())


def _settled(source: Source, patients: Array, options: Options) -> Options:
    """Return the options with "median" and "max" worked out for some patients."""
    if options.spacing == "median":
        options = replace(options, spacing=median_spacing(source, patients))
    if options.size == "max":
        if source.shapes is None:
            raise UsageError(
                f'size="max" needs every slice shape, which {source.name} tells only by loading. '
                "Give size=(height, width), or convert the scans to a store."
            )
        shapes = _grid(replace(options, size=())).slice_shapes(source, patients)
        largest = shapes.max(axis=0, initial=1)
        options = replace(options, size=LargestSize(largest.tolist()))
    views = [
        (name, view.settled(_settled(source, patients, _view_options(options, view))))
        for name, view in options.views
    ]
    return replace(options, views=tuple(views))


def _grid(options: Options) -> Grid:
    size, spacing, resize = options.size, options.spacing, options.resize
    if spacing and resize:
        raise UsageError("spacing and resize both set the voxel size. Give only one of them.")
    if isinstance(resize, tuple) and len(resize) == 3:
        if len(size) == 2:
            raise UsageError(f"resize={resize} gives 3D samples, but size={size} is a slice's.")
        size = size or resize
    if spacing and len(size) != 3:
        if spacing[0] and not (options.has_median_spacing or (options.views and not size)):
            raise UsageError(
                f"spacing={spacing!r} resamples depth, but a sample is one of the source's slices. "
                "Give spacing=(height, width), or size=(depth, height, width) for patches."
            )
        spacing = (None, *spacing[1:])
    return Grid(size, spacing, resize, options.trim, options.extent)


def _attributes(
    source: Source, windows: Windows, wanted: Collection[str]
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Split the attribute names that samples request into plain values and built-in arrays."""
    known = [*windows.columns]
    if wanted and len(windows):
        known += source.facts(windows.patients.item(0)).attributes_with_labelled
        patients = windows.distinct_patients.tolist() if INSTANCE_NUMBER in wanted else []
        if any(source.facts(patient).instance_numbers for patient in patients):
            known.append(INSTANCE_NUMBER)
    geometry = tuple(name for name in wanted if name in BUILT_IN and name not in known)
    attributes = tuple(name for name in wanted if name not in geometry)
    for name in attributes if len(windows) else ():
        require_known("attribute", name, known, source.name)
    return attributes, geometry
