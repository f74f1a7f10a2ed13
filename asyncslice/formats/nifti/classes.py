"""The class names that TotalSegmentator and Connectome Workbench put in a header extension."""

import struct
from functools import lru_cache
from xml.etree import ElementTree

from asyncslice.formats.scan import Segment

_TABLE = b"<LabelTable"


def embedded_classes(extensions: bytes, byte_order: str) -> tuple[Segment, ...]:
    """The classes in the bytes that follow a header. Extensions of other kinds are passed over."""
    position = 4
    while extensions[:1] != b"\0" and position + 8 <= len(extensions):
        (size,) = struct.unpack_from(f"{byte_order}i", extensions, position)
        content = extensions[position + 8 : position + size]
        if _TABLE in content:
            return _parse_table(content)
        position += max(size, 16)
    return ()


@lru_cache(maxsize=8)
def _parse_table(content: bytes) -> tuple[Segment, ...]:
    # The table alone is parsed, so that no document type can define entities.
    table = content[content.index(_TABLE) :].partition(b"</LabelTable>")
    try:
        labels = ElementTree.fromstring(table[0] + table[1]).iter("Label")
        names = {int(label.attrib["Key"]): (label.text or "").strip() for label in labels}
    except (ElementTree.ParseError, KeyError, ValueError):
        return ()
    return tuple(Segment(name, value) for value, name in names.items() if value and name)
