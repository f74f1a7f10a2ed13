"""The options that shape a dataset's samples, as one value."""

import dataclasses
import math
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any, Literal, Self, TypedDict

import numpy as np

from asyncslice.augment import Step
from asyncslice.augment.step import require_steps
from asyncslice.checks import as_tuple, names, one_of, require_known, whole_number
from asyncslice.dataset.layout import MAX_SAMPLE_VOXELS, MedianSpacing, require_voxels
from asyncslice.dataset.normalization import is_statistics, parse_rules
from asyncslice.dataset.sample_info import Transform
from asyncslice.errors import UsageError

NormalizeOption = str | Sequence[Any] | Mapping[Any, Any] | None
SizeOption = Sequence[int] | Literal["max"] | None
SpacingOption = Sequence[float | None] | Literal["median"] | None


class ViewArguments(TypedDict, total=False):
    """The options in which the views of a sample may differ."""

    fields: Iterable[str] | None
    size: SizeOption
    spacing: SpacingOption
    normalize: NormalizeOption


class OptionArguments(ViewArguments, total=False):
    """The options as users give them. `SliceDataset` says what each means."""

    context: int
    resize: Sequence[int] | int | None
    classes: Mapping[Any, Any] | None
    unannotated: Literal["ignore", "background"] | None
    regions: Mapping[str, Any] | bool | None
    trim: Literal["nonzero"] | None
    interpolation: Mapping[str, str] | None
    thick_slices: Literal["nearest"] | None
    extent: Literal["keep"] | None
    dtypes: Mapping[str, Any] | None
    pad: float | Mapping[str, float] | None
    attributes: Iterable[str] | None


class LargestSize(tuple[int, ...]):
    """The size that "max" came to, which `concat` works out again."""


@dataclass(frozen=True)
class ByName:
    """An option that is given by field or channel, or once for all images."""

    named: dict[Any, Any] = dataclasses.field(default_factory=dict)
    images: Any = None
    given: Any = dataclasses.field(default=None, compare=False)

    def get(self, field: str, is_label: bool, *channel_keys: Any) -> Any:
        """Return the value for the first of `channel_keys` that has one, or for the field."""
        keys = [key for key in (*channel_keys, field) if key in self.named]
        if keys:
            return self.named[keys[0]]
        return None if is_label else self.images

    def __repr__(self) -> str:
        return repr(self.given)


def _fields(fields: Any) -> tuple[str, ...]:
    if not (chosen := names(fields)):
        raise UsageError("fields is empty. Name at least one, or leave it out to get all.")
    return chosen


def _size(size: Any) -> Any:
    if isinstance(size, str) and size == "max":
        return size
    if _length(size) not in (2, 3):
        raise UsageError(
            f'size must be (height, width), (depth, height, width) or "max", not {size!r}.'
        )
    return _sides("size", size)


def _resize(resize: Any) -> Any:
    if _length(resize) in (2, 3):
        return _sides("resize", resize)
    if _length(resize) is not None:
        raise UsageError(
            f"resize must be (height, width), (depth, height, width) or one number, not {resize!r}."
        )
    return _sides("resize", [whole_number("resize", resize, 1)] * 2)[0]


def _sides(option: str, sides: Sequence[Any]) -> tuple[int, ...]:
    axes = ("depth", "height", "width")[-len(sides) :]
    checked = tuple(
        whole_number(f"{option}'s {axis}", side, 1) for axis, side in zip(axes, sides, strict=True)
    )
    require_voxels(f"{option}={checked}", checked, MAX_SAMPLE_VOXELS)
    return checked


def _spacing(spacing: Any) -> Any:
    if isinstance(spacing, str) and spacing == "median":
        return spacing
    if _length(spacing) not in (2, 3) or not all(
        side is None or (isinstance(side, Real) and 0 < float(side) < math.inf) for side in spacing
    ):
        raise UsageError(
            'spacing must be (height, width), (depth, height, width) or "median", in millimetres '
            f"above 0 or None to keep an axis, not {spacing!r}."
        )
    return (None, *(side and float(side) for side in spacing))[-3:]


def _by_name(parse: Callable[[Any], Any], option: Any) -> ByName:
    if isinstance(option, Mapping) and not is_statistics(option):
        named = {name: None if value is None else parse(value) for name, value in option.items()}
        return ByName(named, None, option)
    return ByName({}, parse(option), option)


def _pad_value(value: Any) -> float:
    if not isinstance(value, Real):
        raise UsageError(f"pad must be a number, or a mapping of numbers by field, not {value!r}.")
    return float(value)


def _dtypes(dtypes: Any) -> dict[str, np.dtype[Any]] | None:
    if not isinstance(dtypes, Mapping):
        raise UsageError(
            f"dtypes must map fields to types, as in {{'image': 'int16'}}: {dtypes!r}."
        )
    return {field: _dtype(field, value) for field, value in dtypes.items()} or None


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


def _classes(classes: Any) -> dict[Any, Any]:
    if not isinstance(classes, Mapping) or not classes:
        raise UsageError(
            "classes must map names or values to new values, as in {'liver': 1}, not "
            f"{classes!r}."
        )
    return dict(classes)


def _regions(regions: Any) -> Any:
    if isinstance(regions, bool):
        return regions or None
    if not isinstance(regions, Mapping) or not regions:
        raise UsageError(
            "regions must be True, or map names to classes, as in {'whole': [1, 2]}, not "
            f"{regions!r}."
        )
    # In an ordered form, since the order is that of the channels.
    return OrderedDict((name, _as_list(classes)) for name, classes in regions.items())


def _as_list(classes: Any) -> list[Any]:
    keys = [key.item() if isinstance(key, np.generic) else key for key in as_tuple(classes)]
    return sorted(keys, key=str)


def _length(value: Any) -> int | None:
    is_array = isinstance(value, np.ndarray) and value.ndim > 0
    return len(value) if is_array or isinstance(value, tuple | list) else None


def _option(
    parse: Callable[[Any], Any] | None, default: Any = None, *, method: str = "", saved: bool = True
) -> Any:
    """Declare a field of `Options`.

    Args:
        parse: Checks a user's value and returns its one form; None if `method` sets the field.
        saved: Whether a loader's state is refused under another value. An option that changes
            only what a sample holds, and not which are drawn, may differ on a resume.
    """
    metadata = {"parse": parse, "method": method, "saved": saved}
    return dataclasses.field(default=default, metadata=metadata)


@dataclass(frozen=True)
class Options:
    """A dataset's options, each parsed but not yet checked against its source.

    `with_options`, `concat`, `repr` and the saved state walk the fields. So a new option must be
    the same in joined datasets and on a resume, unless it is declared otherwise.
    """

    fields: tuple[str, ...] | None = _option(_fields, saved=False)
    context: int = _option(partial(whole_number, "context"), 0, saved=False)
    size: Any = _option(_size, (), saved=False)
    spacing: Any = _option(_spacing, saved=False)
    resize: tuple[int, ...] | int | None = _option(_resize, saved=False)
    classes: dict[Any, Any] | None = _option(_classes, saved=False)
    unannotated: str | None = _option(
        partial(one_of, "unannotated", ("ignore", "background")), saved=False
    )
    regions: Any = _option(_regions)
    trim: str | None = _option(partial(one_of, "trim", ("nonzero",)))
    interpolation: ByName = _option(
        partial(_by_name, partial(one_of, "interpolation", ("linear", "nearest", "area"))),
        ByName(),
        saved=False,
    )
    thick_slices: str | None = _option(partial(one_of, "thick_slices", ("nearest",)), saved=False)
    extent: str | None = _option(partial(one_of, "extent", ("keep",)), saved=False)
    normalize: ByName = _option(partial(_by_name, parse_rules), ByName(), saved=False)
    pad: ByName = _option(partial(_by_name, _pad_value), ByName(), saved=False)
    dtypes: dict[str, np.dtype[Any]] | None = _option(_dtypes, saved=False)
    attributes: tuple[str, ...] = _option(names, (), saved=False)
    steps: tuple[Step, ...] = _option(None, (), method="augment", saved=False)
    views: "tuple[tuple[str, View], ...]" = _option(None, (), method="views", saved=False)
    transforms: tuple[Transform, ...] = _option(None, (), method="map", saved=False)

    def changed(self, arguments: Mapping[str, Any]) -> Self:
        """Return these options with some of a user's. None restores an option's default."""
        changes: dict[str, Any] = {}
        for name, value in arguments.items():
            require_known("option", name, ARGUMENTS, "with_options")
            field = ARGUMENTS[name]
            changes[name] = field.default if value is None else field.metadata["parse"](value)
        return dataclasses.replace(self, **changes)

    def describe(self, *, saved_only: bool = False) -> list[str]:
        """Return `name=value` for each option that differs from its default."""
        values = {field: getattr(self, field.name) for field in dataclasses.fields(self)}
        return [
            f"{field.name}={dict(value) if isinstance(value, dict) else value!r}"
            for field, value in values.items()
            if value != field.default and (field.metadata["saved"] or not saved_only)
        ]

    @property
    def has_median_spacing(self) -> bool:
        """Whether `spacing` was worked out from the dataset's patients."""
        return isinstance(self.spacing, MedianSpacing)


ARGUMENTS = {field.name: field for field in dataclasses.fields(Options) if field.metadata["parse"]}


@dataclass(frozen=True, init=False)
class View:
    """One rendering of a sample, for `SliceDataset.views`: its own steps and options.

    Example:
        >>> dataset.views(weak=View(), strong=View(augment.Noise(), augment.Cutout()))
    """

    steps: tuple[Step, ...]
    options: dict[str, Any]

    def __init__(self, *steps: Step, **options: Any) -> None:
        for name in options:
            require_known("option", name, ViewArguments.__annotations__, "View")
        require_steps(steps, "View")
        parsed = Options().changed(options)
        object.__setattr__(self, "steps", steps)
        object.__setattr__(self, "options", {name: getattr(parsed, name) for name in options})

    def settled(self, options: Options) -> "View":
        """Return this view with the values that its options have in `options`."""
        view = View(*self.steps)
        view.options.update({name: getattr(options, name) for name in self.options})
        return view
