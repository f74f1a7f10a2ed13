"""A dataset's augmentation steps: their numbering, and whether the dataset can honour them."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from asyncslice.augment import Crop, Elastic, Flip, OneOf, Scale, Step
from asyncslice.augment.spatial import MAX_ZOOM
from asyncslice.augment.step import require_steps
from asyncslice.checks import require_known
from asyncslice.errors import UsageError
from asyncslice.sources.base import Source
from asyncslice.sources.classes import class_groups, label_field


class Condition(NamedTuple):
    """A step of a `OneOf` happens if the first draw under `number` is from `low` up to `high`."""

    number: int
    low: float
    high: float


class NumberedStep(NamedTuple):
    """A step that is no `OneOf`, with the number from which its draws follow.

    Attributes:
        size: That of the window for which the step was given, which "auto" goes by.
    """

    step: Step
    number: int
    size: tuple[int, ...]
    conditions: tuple[Condition, ...] = ()

    @property
    def fields(self) -> Sequence[str] | None:
        """The fields that an intensity step is limited to, if it is."""
        return getattr(self.step, "fields", None)


def number_steps(
    steps: Sequence[Step], size: tuple[int, ...], view_number: int, is_sided: Callable[[], bool]
) -> tuple[NumberedStep, ...]:
    """Return the steps in order, with those inside each `OneOf` in its place.

    Args:
        is_sided: Tells whether the labels tell left from right.
    """

    def unfold(
        step: Step, number: int, conditions: tuple[Condition, ...]
    ) -> Iterator[NumberedStep]:
        if isinstance(step, Flip) and step.keep_sides and is_sided():
            step = replace(step, p=0)
        if not isinstance(step, OneOf):
            yield NumberedStep(step, number, size, conditions)
            return
        share = step.p / len(step.steps)
        for place, choice in enumerate(step.steps):
            chosen = Condition(number, share * place, share * (place + 1))
            yield from unfold(choice, ((number + 1) * 65537 + place) % 2**62, (*conditions, chosen))

    require_steps(steps, "augment")
    first = view_number << 40
    return tuple(leaf for number, s in enumerate(steps, first) for leaf in unfold(s, number, ()))


def check_steps(source: Source, steps: Sequence[Step], size: tuple[int, ...]) -> None:
    """Refuse steps that do not fit the source, the sample's size or each other."""
    for kind in (Crop, Elastic):
        if sum(isinstance(step, kind) for step in steps) > 1:
            raise UsageError(f"A dataset takes one {kind.__name__}. Leave the others out.")
    for step in steps:
        if isinstance(step, Flip):
            step.mirrored(max(len(size), 2))
        if isinstance(step, Crop) and not size:
            raise UsageError("Crop needs the window's size: use with_options(size=...) first.")
        if isinstance(step, Crop) and (step.foreground or step.annotated) and not source.labels:
            raise UsageError(f"{source.name} has no labels to centre on. Use foreground=0.")
    if math.prod(step.low for step in steps if isinstance(step, Scale)) < 1 / MAX_ZOOM:
        raise UsageError(
            f"The Scale steps together may shrink by over {MAX_ZOOM} times. Raise their low ends."
        )


def foreground_classes(
    source: Source, crop: Crop | None, regions: dict[str, list[int]]
) -> list[list[int]] | None:
    """Return the sets of classes that a `Crop` draws from; None if each class is one."""
    if crop is None or (not source.labels and crop.classes is None):
        return None
    labels = label_field(source)
    groups = class_groups(labels, crop.classes, regions)
    for value, *_ in [group for group in groups or () if group not in regions.values()]:
        if value in (0, labels.ignore):
            raise UsageError(f"{crop!r}: {value} is not a foreground class. Leave it out.")
        # A source that loads its volumes could tell only by loading them all.
        if not source.loads_volumes and not labels.has_class(value):
            raise UsageError(f"{crop!r}: {labels.name!r} of {source.name} has no class {value}.")
    return groups


def searched_field(source: Source, crop: Crop, fields: Iterable[str]) -> str:
    """Return the field in which a `Crop` looks for its voxels, in a sample with some fields."""
    if crop.above is None:
        return label_field(source).name
    images = (name for name in (*fields, *(source.fields or ())) if name not in source.labels)
    return next(images, "image")


def require_voxel_above(source: Source, crop: Crop, fields: tuple[str, ...] | None) -> None:
    """Refuse a threshold that no patient exceeds. Usually the first one does."""
    assert crop.above is not None
    greatest, name = -math.inf, searched_field(source, crop, fields or ())
    require_known("image field", name, source.fields or [name], source.name)
    for patient in range(len(source.patients)):
        stacks = source.stacks(patient, fields and [name])
        name = searched_field(source, crop, stacks)
        require_known("image field", name, stacks, source.name)
        if (greatest := max(greatest, stacks[name].statistics[0].max)) > crop.above:
            return
    raise UsageError(
        f"No voxel of {name!r} in {source.name} is above {crop.above:g}: the greatest is "
        f"{greatest:g}. Give Crop a lower value, on the image's scale before normalize."
    )
