"""The class names of a SEG's segments, which their labels alone may not tell apart."""

import re
from collections import Counter, defaultdict

from pydicom.dataset import Dataset

from asyncslice.formats.dicom.elements import code, items, text
from asyncslice.formats.scan import Segment
from asyncslice.spelling import class_key

# By code value, in SNOMED CT and in the retired SNOMED RT.
_SIDES = {"7771000": "left", "G-A101": "left", "24028007": "right", "G-A100": "right"}
_SIDE_IN_LABEL = re.compile(r"(?i:left|right|(?<![a-z])[lr]t?(?![a-z]))|(?<=[a-z])[LR](?![a-z])")
_TYPE = "SegmentedPropertyTypeCodeSequence"
_TYPE_MODIFIERS = (
    (_TYPE, "SegmentedPropertyTypeModifierCodeSequence"),
    ("SegmentedPropertyTypeModifierCodeSequence",),
)
_REGION_MODIFIERS = (
    ("AnatomicRegionSequence", "AnatomicRegionModifierSequence"),
    ("PrimaryAnatomicStructureSequence", "PrimaryAnatomicStructureModifierSequence"),
)


def read_segments(dataset: Dataset) -> tuple[Segment, ...]:
    """A SEG's segments. Those of one name that are coded differently add their codes' meanings."""
    # A LABELMAP describes its background too, under the value with which it is padded.
    background = dataset.get("PixelPaddingValue") or 0
    found = [item for item in items(dataset, "SegmentSequence") if item.SegmentNumber != background]
    if len({item.SegmentNumber for item in found}) < len(found):
        raise ValueError("two segments have the same number")
    uses = Counter(map(_label, found))
    names = [_label_with_side(item, uses[_label(item)] > 1) for item in found]
    meanings = [_meanings(item) for item in found]
    namesakes = defaultdict(list)
    for name, own in zip(names, meanings, strict=True):
        namesakes[name].append(set(own))
    shared = {name: set.intersection(*codings) for name, codings in namesakes.items()}
    return tuple(
        Segment(
            " ".join([name, *(word for word in own if word not in shared[name])]),
            item.SegmentNumber,
        )
        for item, name, own in zip(found, names, meanings, strict=True)
    )


def _label(item: Dataset) -> str:
    return text(item, "SegmentLabel") or f"Segment {item.SegmentNumber}"


def _label_with_side(item: Dataset, has_namesake: bool) -> str:
    """Add a structure's own side, even to a lone segment: the next patient may have the other.

    The side of the region that it lies in is not its own, so a lone lesion stays "Lesion".
    """
    label = _label(item)
    modifiers = [entry for path in _TYPE_MODIFIERS for entry in items(item, *path)]
    for sequence, modifier_sequence in _REGION_MODIFIERS:
        for region in items(item, sequence):
            if has_namesake or class_key(text(region, "CodeMeaning")) == class_key(label):
                modifiers += items(region, modifier_sequence)
    sides = {
        _SIDES.get(code(modifier, "CodeValue"), text(modifier, "CodeMeaning").lower())
        for modifier in modifiers
    } & {"left", "right"}
    return (
        f"{label} {sides.pop()}" if len(sides) == 1 and not _SIDE_IN_LABEL.search(label) else label
    )


def _meanings(item: Dataset) -> list[str]:
    paths = ((_TYPE,), *_TYPE_MODIFIERS, *_REGION_MODIFIERS)
    codes = [entry for path in paths for entry in items(item, *path)]
    return list(dict.fromkeys(text(entry, "CodeMeaning").lower() for entry in codes))
