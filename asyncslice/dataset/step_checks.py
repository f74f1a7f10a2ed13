"""Whether a dataset can honour its augmentation steps."""

import math
from collections.abc import Sequence

from asyncslice.augment import Crop, Elastic, Flip, Scale, Step
from asyncslice.augment.spatial import MAX_ZOOM
from asyncslice.dataset.classes import class_values, label_field
from asyncslice.errors import UsageError
from asyncslice.sources.base import Source


def check_steps(source: Source, steps: Sequence[Step], size: tuple[int, ...]) -> None:
    """Refuse steps that do not fit the source, the sample's size or each other."""
    for step in steps:
        if not isinstance(step, Step) or type(step) is Step:
            raise UsageError(
                f"augment takes steps from asyncslice.augment, such as Flip(), not {step!r:.80}. "
                "Unpack a list of them with *, and pass a function of your own to dataset.map."
            )
        if isinstance(step, Crop | Elastic) and sum(type(one) is type(step) for one in steps) > 1:
            raise UsageError(f"A dataset takes one {type(step).__name__}. Leave the others out.")
        if isinstance(step, Flip):
            step.mirrored(max(len(size), 2))
        if isinstance(step, Crop) and not size:
            raise UsageError("Crop needs the window's size: use with_options(size=...) first.")
        if isinstance(step, Crop) and step.foreground and not source.labels:
            raise UsageError(f"{source.name} has no labels to centre on. Use foreground=0.")
    if math.prod(step.low for step in steps if isinstance(step, Scale)) < 1 / MAX_ZOOM:
        raise UsageError(
            f"The Scale steps together may shrink by over {MAX_ZOOM} times. Raise their low ends."
        )


def crop_classes(source: Source, steps: Sequence[Step]) -> list[int] | None:
    """The values that the `Crop` centres on, unless those are all."""
    crop = next((step for step in steps if isinstance(step, Crop)), None)
    if crop is None or crop.classes is None:
        return None
    field = label_field(source)
    values = class_values(source, field, crop.classes)
    for value in values:
        if value in (0, source.ignore_values.get(field)):
            raise UsageError(f"{crop!r}: {value} is not a foreground class. Leave it out.")
        # A source that loads its volumes could tell only by loading them all.
        if not source.loads_volumes and not _has_class(source, field, value):
            raise UsageError(f"{crop!r}: {field!r} of {source.name} has no class {value}.")
    return values


def _has_class(source: Source, field: str, value: int) -> bool:
    if value in source.classes(field):
        return True
    return field not in source.one_hot and source.may_hold(field, value)
