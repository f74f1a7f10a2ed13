"""The options that shape a sample, checked once."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from typing import Any, Literal, TypedDict

import numpy as np

from asyncslice.augment import Crop, Step
from asyncslice.augment.intensity import IntensityStep
from asyncslice.checks import listing, names, require_known, whole_number
from asyncslice.dataset.classes import ClassesOption
from asyncslice.dataset.layout import (
    MAX_SAMPLE_VOXELS,
    Layout,
    MedianSpacing,
    Spacing,
    median_spacing,
    require_voxels,
)
from asyncslice.dataset.normalization import Rule, is_statistics, parse_rules
from asyncslice.dataset.step_checks import check_steps, crop_classes
from asyncslice.errors import UsageError
from asyncslice.grid import Array
from asyncslice.sources.base import Source

RESERVED = ("patient", "slice")
BUILT_IN = ("affine", "spacing")

NormalizeOption = str | Sequence[Any] | Mapping[str, Any] | None
SizeOption = Sequence[int] | Literal["max"] | None
SpacingOption = Sequence[float | None] | Literal["median"] | None
ResizeOption = Sequence[int] | int | None
PadOption = float | Mapping[str, float] | None


class RecipeOptions(TypedDict, total=False):
    """The options of `SliceDataset` that shape a sample."""

    fields: Iterable[str] | None
    context: int
    size: SizeOption
    spacing: SpacingOption
    resize: ResizeOption
    classes: ClassesOption
    normalize: NormalizeOption
    dtypes: Mapping[str, Any] | None
    pad: PadOption
    attributes: Iterable[str] | None


@dataclass(frozen=True)
class ByName:
    """An option given per field or channel, or once for all images."""

    named: dict[str, Any]
    images: Any = None

    def get(self, field: str, is_label: bool, channel: str | None = None) -> Any:
        of_field = self.named.get(field, None if is_label else self.images)
        return of_field if channel is None or is_label else self.named.get(channel, of_field)


@dataclass(frozen=True)
class Recipe:
    """How stored slices become samples.

    Attributes:
        fields: None where only loading can tell them.
        size: Two numbers for slices and three for patches; none keeps each slice's own.
        attributes: The patients' own. Those that are built in are in `geometry`.
        crop_classes: The values that a `Crop` centres on, unless those are all.
    """

    fields: tuple[str, ...] | None
    context: int
    size: tuple[int, ...]
    spacing: Spacing | None
    resize: tuple[int, int] | int | None
    normalize: ByName
    pad: ByName
    dtypes: dict[str, np.dtype[Any]]
    attributes: tuple[str, ...]
    geometry: tuple[str, ...]
    steps: tuple[Step, ...]
    crop_classes: list[int] | None

    @cached_property
    def crop(self) -> Crop | None:
        """The step that moves the window, if there is one."""
        return next((step for step in self.steps if isinstance(step, Crop)), None)

    @cached_property
    def intensity_steps(self) -> list[tuple[int, IntensityStep]]:
        """Each with its place among all steps."""
        return [(at, one) for at, one in enumerate(self.steps) if isinstance(one, IntensityStep)]

    def layout(self, source: Source, patient: int, shape: Sequence[int] | None = None) -> Layout:
        """Where a patient's samples lie. Give its stack's `shape` if the source has to load."""
        if shape is None:
            assert source.depths is not None and source.shapes is not None
            shape = [source.depths.item(patient), *source.shapes[patient].tolist()]
        return Layout(source, patient, shape, self.spacing, self.resize, self.size)

    def rules(self, source: Source, field: str, channel: int) -> tuple[Rule, ...] | None:
        """How a channel is normalised. Each rule makes a channel of the sample."""
        named = source.channel_names.get(field, ())
        name = named[channel] if channel < len(named) else None
        rules: tuple[Rule, ...] | None = self.normalize.get(field, field in source.labels, name)
        return rules

    def check_names(self, source: Source, fields: Iterable[str]) -> None:
        """Refuse options for fields that do not exist, and keys that a sample would hold twice."""
        fields, where = tuple(fields), source.name
        for name in (*self.pad.named, *self.dtypes):
            require_known("field", name, fields, where)
        images = [name for name in fields if name not in source.labels]
        channels = [one for name in images for one in source.channel_names.get(name, ())]
        kind = "field or channel" if channels else "field"
        for name in self.normalize.named:
            require_known(kind, name, (*fields, *channels), where)
        keys = [*(self.fields or fields), *self.attributes, *self.geometry, *RESERVED]
        if twice := {key for key in keys if keys.count(key) > 1}:
            raise UsageError(
                f"A sample from {where} would hold {listing(sorted(twice))} twice. Fields and "
                f"attributes need names of their own, other than {listing(RESERVED)}."
            )


def settle_options(source: Source, patients: Array, options: RecipeOptions) -> RecipeOptions:
    """Work out what depends on the dataset's `patients`, so that its parts will share it."""
    settled = options.copy()
    if (fields := settled.get("fields")) is not None:  # Either may be an iterator.
        settled["fields"] = names(fields)
    if (attributes := settled.get("attributes")) is not None:
        settled["attributes"] = names(attributes)
    if _is_word(settled.get("spacing"), "median"):
        settled["spacing"] = median_spacing(source, patients)
    if _is_word(settled.get("size"), "max"):
        if source.shapes is None:
            raise UsageError(
                f'size="max" needs every slice shape, which {source.name} tells only by loading. '
                "Give size=(height, width), or convert the scans to a store."
            )
        recipe = make_recipe(source, patients, {**settled, "size": None, "attributes": ()}, ())
        settled["size"] = slice_shapes(source, patients, recipe).max(axis=0, initial=1).tolist()
    return settled


def slice_shapes(source: Source, patients: Array, recipe: Recipe) -> Array:
    """The height and width of each of some patients' samples. The source must know its shapes."""
    assert source.shapes is not None
    if recipe.size:
        return np.broadcast_to(recipe.size[-2:], (len(patients), 2))
    if not (recipe.spacing or recipe.resize):
        return source.shapes[patients]
    sizes = [recipe.layout(source, patient).size[1:] for patient in patients.tolist()]
    return np.array(sizes, np.int64).reshape(-1, 2)


def make_recipe(
    source: Source,
    patients: Array,
    options: RecipeOptions,
    steps: tuple[Step, ...],
    columns: Collection[str] = (),
) -> Recipe:
    """Check a dataset's settled options, given its distinct `patients` and its slice `columns`."""
    dtypes, size = options.get("dtypes"), _size(options.get("size"))
    if not isinstance(dtypes, Mapping | None):
        raise UsageError(
            f"dtypes must map fields to types, as in {{'image': 'int16'}}: {dtypes!r}."
        )
    check_steps(source, steps, size)
    wanted = names(options.get("attributes") or ())
    attributes, geometry = _attributes(source, patients, wanted, columns)
    recipe = Recipe(
        fields=_fields(source, options.get("fields")),
        context=whole_number("context", options.get("context", 0)),
        size=size,
        spacing=_spacing(options.get("spacing"), size),
        resize=_resize(options.get("resize")),
        normalize=_by_name(options.get("normalize"), parse_rules),
        pad=_by_name(options.get("pad"), _pad_value),
        dtypes={name: _dtype(name, value) for name, value in (dtypes or {}).items()},
        attributes=attributes,
        geometry=geometry,
        steps=steps,
        crop_classes=crop_classes(source, steps),
    )
    _check_together(source, recipe)
    if len(patients) and geometry:
        source.geometry(patients.item(0))  # Refuse now a source that has none.
    if recipe.spacing or (recipe.resize and source.shapes is not None):
        for patient in patients.tolist():
            source.geometry(patient) if source.shapes is None else recipe.layout(source, patient)
    for name in recipe.fields or ():
        if name in source.labels and name not in recipe.dtypes:
            known = source.label_dtype(name)
            if known is not None:
                recipe.dtypes[name] = known
    return recipe


def _check_together(source: Source, recipe: Recipe) -> None:
    if source.fields is not None:
        recipe.check_names(source, source.fields)
    if labels := [name for name in source.labels if recipe.normalize.named.get(name)]:
        raise UsageError(f"{listing(labels)} is a label map, which cannot be normalised.")
    if recipe.spacing and recipe.resize:
        raise UsageError("spacing and resize both set the voxel size. Give only one of them.")
    if recipe.context and len(recipe.size) == 3:
        raise UsageError("context is for slices. A 3D size has its neighbours already.")
    if recipe.context:
        stacked = (2 * recipe.context + 1, *recipe.size)
        require_voxels(f"A sample with context={recipe.context}", stacked, MAX_SAMPLE_VOXELS)
    for name, dtype in recipe.dtypes.items():
        is_image = name not in source.labels and name in (recipe.fields or [name])
        if recipe.intensity_steps and is_image and dtype.kind != "f":
            raise UsageError(
                f"{recipe.intensity_steps[0][1]!r} gives values that do not fit {dtype}. Give "
                f"{name!r} a floating type in dtypes."
            )


def _attributes(
    source: Source, patients: Array, wanted: tuple[str, ...], columns: Collection[str]
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Those that the patients or slices have, and those that are built in."""
    known = source.attributes_with_labelled(patients.item(0)) if wanted and len(patients) else {}
    own = [*known, *columns]
    geometry = tuple(name for name in wanted if name in BUILT_IN and name not in own)
    attributes = tuple(name for name in wanted if name not in geometry)
    for name in attributes if len(patients) else ():
        require_known("attribute", name, own, source.name)
    return attributes, geometry


def _fields(source: Source, fields: str | Iterable[str] | None) -> tuple[str, ...] | None:
    if fields is None:
        return source.fields
    chosen = names(fields)
    if not chosen:
        raise UsageError("fields is empty. Name at least one, or leave it out to get all.")
    if source.fields is not None:
        for name in chosen:
            require_known("field", name, source.fields, source.name)
    return chosen


def _size(size: Any) -> tuple[int, ...]:
    if size is None:
        return ()
    if _length(size) not in (2, 3):
        raise UsageError(
            f'size must be (height, width), (depth, height, width) or "max", not {size!r}.'
        )
    return _sides("size", size)


def _resize(resize: Any) -> Any:
    if resize is None:
        return None
    if _length(resize) == 2:
        return _sides("resize", resize)
    if _length(resize) is not None:
        raise UsageError(f"resize must be (height, width) or one number, not {resize!r}.")
    return _sides("resize", [whole_number("resize", resize, 1)] * 2)[0]


def _sides(option: str, sides: Sequence[Any]) -> tuple[int, ...]:
    axes = ("depth", "height", "width")[-len(sides) :]
    checked = tuple(
        whole_number(f"{option}'s {axis}", side, 1) for axis, side in zip(axes, sides, strict=True)
    )
    require_voxels(f"{option}={checked}", checked, MAX_SAMPLE_VOXELS)
    return checked


def _spacing(spacing: Any, size: tuple[int, ...]) -> Spacing | None:
    if spacing is None:
        return None
    if isinstance(spacing, MedianSpacing):
        return spacing if len(size) == 3 else (None, *spacing[1:])
    if _length(spacing) not in (2, 3) or not all(
        one is None or (isinstance(one, Real) and 0 < float(one) < math.inf) for one in spacing
    ):
        raise UsageError(
            'spacing must be (height, width), (depth, height, width) or "median", in millimetres '
            f"above 0 or None to keep an axis, not {spacing!r}."
        )
    depth, height, width = [None, *(one and float(one) for one in spacing)][-3:]
    if depth and len(size) != 3:
        raise UsageError(
            f"spacing={spacing!r} resamples depth, but a sample is one of the source's slices. "
            "Give spacing=(height, width), or size=(depth, height, width) for patches."
        )
    return depth, height, width


def _by_name(option: Any, check: Any) -> ByName:
    if isinstance(option, Mapping) and not is_statistics(option):
        return ByName({name: None if one is None else check(one) for name, one in option.items()})
    return ByName({}, None if option is None else check(option))


def _pad_value(value: Any) -> float:
    if not isinstance(value, Real):
        raise UsageError(f"pad must be a number, or a mapping of numbers by field, not {value!r}.")
    return float(value)


def _dtype(field: str, value: Any) -> np.dtype[Any]:
    name = str(value).removeprefix("torch.") if type(value).__module__ == "torch" else value
    try:
        dtype = None if name is None else np.dtype(name)
    except TypeError:
        dtype = None
    if dtype is None or dtype.kind not in "iuf" or dtype.itemsize > 8:
        raise UsageError(
            f"dtypes[{field!r}] must be a NumPy integer or floating type, such as 'int16' or "
            f"'float32', not {value!r}."
        )
    return dtype.newbyteorder("=")


def _length(value: Any) -> int | None:
    is_array = isinstance(value, np.ndarray) and value.ndim > 0
    return len(value) if is_array or isinstance(value, tuple | list) else None


def _is_word(value: Any, word: str) -> bool:
    return isinstance(value, str) and value == word
