"""The options that shape a sample, checked once."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, Literal

import numpy as np

from asyncslice.checks import listing, names, require_known, whole_number
from asyncslice.errors import UsageError
from asyncslice.grid import Array
from asyncslice.sources.base import Source

METHODS = ("zscore", "minmax", "percentile")
RESERVED = ("patient", "slice")

Normalization = str | tuple[float, float]
NormalizeOption = str | Sequence[float] | Mapping[str, str | Sequence[float] | None] | None
SizeOption = Sequence[int] | Literal["max"] | None
PadOption = float | Mapping[str, float] | None


@dataclass(frozen=True)
class ByField:
    """An option given per field, or once for all images."""

    named: dict[str, Any]
    images: Any = None

    def get(self, field: str, is_label: bool) -> Any:
        return self.named.get(field, None if is_label else self.images)


@dataclass(frozen=True)
class Recipe:
    """How stored slices become samples. `fields` is None where only loading can tell them."""

    fields: tuple[str, ...] | None
    context: int
    size: tuple[int, int] | None
    normalize: ByField
    pad: ByField
    dtypes: dict[str, np.dtype[Any]]
    attributes: tuple[str, ...]

    def check_names(self, fields: Iterable[str], where: str) -> None:
        """Refuse options for fields that do not exist, and keys that a sample would hold twice."""
        fields = tuple(fields)
        for name in (*self.normalize.named, *self.pad.named, *self.dtypes):
            require_known("field", name, fields, where)
        keys = [*fields, *self.attributes, *RESERVED]
        if twice := {key for key in keys if keys.count(key) > 1}:
            raise UsageError(
                f"A sample from {where} would hold {listing(sorted(twice))} twice. Fields and "
                f"attributes need names of their own, other than {listing(RESERVED)}."
            )


def make_recipe(
    source: Source,
    patients: Array,
    *,
    fields: str | Iterable[str] | None,
    context: int,
    size: SizeOption,
    normalize: NormalizeOption,
    pad: PadOption,
    dtypes: Mapping[str, Any] | None,
    attributes: str | Iterable[str] | None,
) -> Recipe:
    """Check a dataset's options. `patients` are the distinct ones that it holds."""
    if not isinstance(dtypes, Mapping | None):
        raise UsageError(
            f"dtypes must map fields to types, as in {{'image': 'int16'}}: {dtypes!r}."
        )
    recipe = Recipe(
        fields=_fields(source, fields),
        context=whole_number("context", context),
        size=_size(source, patients, size),
        normalize=_by_field(normalize, _normalization),
        pad=_by_field(pad, _pad_value),
        dtypes={name: _dtype(name, value) for name, value in (dtypes or {}).items()},
        attributes=names(attributes or ()),
    )
    if source.fields is not None:
        recipe.check_names(source.fields, source.name)
    if labels := [name for name in source.labels if recipe.normalize.named.get(name)]:
        raise UsageError(f"{listing(labels)} is a label map, which cannot be normalised.")
    if len(patients):
        for name in recipe.attributes:
            require_known("attribute", name, source.attributes(int(patients[0])), source.name)
    for name in recipe.fields or ():
        if name in source.labels and name not in recipe.dtypes:
            known = source.label_dtype(name)
            if known is not None:
                recipe.dtypes[name] = known
    return recipe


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


def _size(source: Source, patients: Array, size: SizeOption) -> tuple[int, int] | None:
    if size is None:
        return None
    if isinstance(size, str) and size == "max":
        if source.shapes is None:
            raise UsageError(
                f'size="max" needs every slice shape, which {source.name} tells only by loading. '
                "Give size=(height, width), or convert the scans to a store."
            )
        height, width = source.shapes[patients].max(axis=0, initial=1).tolist()
        return height, width
    if not _is_pair(size):
        raise UsageError(f'size must be (height, width) or "max", not {size!r}.')
    return whole_number("size's height", size[0], 1), whole_number("size's width", size[1], 1)


def _by_field(option: Any, check: Any) -> ByField:
    if isinstance(option, Mapping):
        return ByField({name: None if one is None else check(one) for name, one in option.items()})
    return ByField({}, None if option is None else check(option))


def _normalization(value: Any) -> Normalization:
    if isinstance(value, str) and value in METHODS:
        return value
    if _is_pair(value) and all(isinstance(end, Real) and math.isfinite(end) for end in value):
        low, high = map(float, value)
        if low < high:
            return low, high
    raise UsageError(
        f"normalize must be one of {listing(METHODS)}, a (low, high) window with low < high, or a "
        f"mapping of those by field, not {value!r}."
    )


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


def _is_pair(value: Any) -> bool:
    return isinstance(value, tuple | list | np.ndarray) and len(value) == 2
