"""A patient's own copy of its record, from which a lost catalog is rebuilt."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from google_crc32c import value as crc32c

from asyncslice.store.catalog import GROUP_KEY, MAX_LINE_BYTES, StoreSettings
from asyncslice.store.encoding import decode_record, encode_record
from asyncslice.store.packing import MALFORMED
from asyncslice.store.records import PatientRecord
from asyncslice.store.storage import read_regular
from asyncslice.store.writer import encode_group

_ATTRIBUTE = "asyncslice_patient"
_MEANINGS = (
    "class_names",
    "channel_names",
    "ignore_values",
    "one_hot",
    "regions",
    "regions_class_order",
)


@dataclass(frozen=True)
class Receipt:
    """What a patient's folder records about its own conversion.

    Attributes:
        options: The JSON description of the options that made it.
        meanings: What its values and channels stood for, as `meanings` gives it.
    """

    record: PatientRecord
    options: dict[str, Any]
    meanings: dict[str, Any]


def meanings(settings: StoreSettings) -> dict[str, Any]:
    """The settings that say what values and channels stand for, and must outlive the catalog."""
    return {name: value for name in _MEANINGS if (value := getattr(settings, name))}


def encode_receipt(receipt: Receipt) -> bytes:
    """The zarr.json of a patient's folder: a group with the receipt in its attributes."""
    content = {
        "record": json.loads(encode_record(receipt.record)),
        "options": receipt.options,
        "meanings": receipt.meanings,
    }
    return encode_group({_ATTRIBUTE: {**content, "crc32c": _checksum(content)}})


def read_receipt(folder: Path) -> Receipt | None:
    """The receipt in a folder, or None if it has no sound one."""
    try:
        return decode_receipt(read_regular(folder / GROUP_KEY, MAX_LINE_BYTES))
    except OSError:
        return None


def read_receipts(root: Path) -> Iterator[Receipt]:
    """The receipts of a store's patients, but not those in a user's copies of a folder.

    The newest comes first, since an interrupted --overwrite leaves old patients beside new.
    """
    for folder in sorted(root.iterdir(), key=lambda entry: -entry.lstat().st_mtime_ns):
        if (receipt := read_receipt(folder)) and receipt.record.folder == folder.name:
            yield receipt


def decode_receipt(group: bytes) -> Receipt | None:
    """The receipt in the content of a zarr.json, or None if it has no sound one."""
    try:
        content = json.loads(group)["attributes"][_ATTRIBUTE]
        if content.pop("crc32c") != _checksum(content):
            return None
        record = decode_record(content["record"])
        return Receipt(record, content["options"], content.get("meanings", {}))
    except MALFORMED:
        return None


def _checksum(content: dict[str, Any]) -> int:
    return int(crc32c(json.dumps(content).encode()))
