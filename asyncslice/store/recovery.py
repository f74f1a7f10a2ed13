"""What a folder says of the store in it, however much of that is lost.

The catalog knows most. Without it the root's zarr.json still has the options and what values and
channels mean, and without both the patients' receipts have enough to go on.
"""

import json
from bisect import bisect_left
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from asyncslice.errors import ConversionError, StoreError
from asyncslice.store.catalog import (
    CATALOG_KEY,
    FORMAT_VERSION,
    GROUP_KEY,
    MAX_LINE_BYTES,
    Catalog,
    StoreSettings,
)
from asyncslice.store.encoding import from_json
from asyncslice.store.packing import MALFORMED
from asyncslice.store.receipt import read_receipt, read_receipts
from asyncslice.store.records import Attribute, PatientRecord
from asyncslice.store.storage import LocalStorage, read_regular
from asyncslice.store.store import open_store
from asyncslice.store.writer import image_files


@dataclass(frozen=True)
class Existing:
    """The store that a rerun finds in its folder.

    Attributes:
        settings: If only receipts are left, its `conversion` has no source and only their options.
        channels: How many each field has.
        catalog: None unless the store is whole.
    """

    root: Path
    settings: StoreSettings
    channels: dict[str, int]
    catalog: Catalog | None = None

    def attributes(self) -> dict[str, dict[str, Attribute]]:
        """Every patient's attributes, by id. Older stores have them in the catalog alone."""
        records = self.catalog or (receipt.record for receipt in read_receipts(self.root))
        return {record.id: record.attributes for record in records}

    def listed(self, patient: str) -> PatientRecord | None:
        """The catalog's record of a patient, which outlives the patient's folder."""
        if self.catalog is None:
            return None
        number = bisect_left(self.catalog.patients, patient)
        is_listed = patient in self.catalog.patients[number : number + 1]
        return self.catalog.record(number) if is_listed else None

    def has_all_files(self, record: PatientRecord) -> bool:
        """Whether each of a patient's files is there, and each shard has its recorded size."""
        try:
            return all(
                (self.root / shard.key).stat().st_size == shard.size
                and all((self.root / key).stat().st_size for key in image_files(shard))
                for shard in record.shards
            )
        except OSError:
            return False


def read_marker(root: Path) -> dict[str, Any] | None:
    """The attribute that marks a store's root, if it is sound. A newer format is refused."""
    with suppress(OSError, *MALFORMED):
        marker = _read_group(root)["attributes"]["asyncslice"]
        if marker["version"] > FORMAT_VERSION:
            raise ConversionError(
                f"{root} has store format version {marker['version']}, which is newer than this "
                "release. Upgrade asyncslice, or convert to another folder."
            )
        return {
            "conversion": dict(marker["conversion"]),
            "meanings": dict(marker.get("meanings", {})),
        }
    return None


def read_existing(root: Path) -> Existing | None:
    """The store in a folder, or None if no patient has been converted into it."""
    marker = read_marker(root)
    with suppress(StoreError):
        catalog = open_store(LocalStorage(root)).catalog
        return Existing(root, catalog.settings, _channels(catalog.record(0)), catalog)
    receipts = read_receipts(root) if marker or _has_lost_its_root(root) else iter(())
    if (first := next(receipts, None)) is None:
        return None
    if marker is None:
        marker = {"conversion": {"options": first.options}, "meanings": first.meanings}
        for receipt in receipts:
            _add_meanings(marker["meanings"], receipt.meanings)
    settings = {
        "planes": first.options["planes"],
        "compression": first.options["compression"],
        "fields": list(first.record.fields),
        "labels": list(first.record.labels),
        "conversion": marker["conversion"],
    }
    settings |= marker["meanings"]
    return Existing(root, from_json(StoreSettings, settings), _channels(first.record))


def _has_lost_its_root(root: Path) -> bool:
    """Tell a damaged store from a folder of the user's, into which a patient was copied."""
    with suppress(OSError, ValueError, RecursionError):
        _read_group(root)
        return False
    names = {entry.name for entry in root.iterdir() if not entry.name.startswith(".")}
    own = {GROUP_KEY, CATALOG_KEY}
    return own <= names or all(read_receipt(root / name) for name in names - own)


def _read_group(root: Path) -> Any:
    return json.loads(read_regular(root / GROUP_KEY, MAX_LINE_BYTES))


def _add_meanings(known: dict[str, Any], more: dict[str, Any]) -> None:
    """Merge a receipt's label settings into `known`. Reruns only ever add to them."""
    for key, value in more.items():
        if isinstance(known.setdefault(key, value), dict):
            _add_meanings(known[key], value)


def _channels(record: PatientRecord) -> dict[str, int]:
    return {name: len(entry.statistics) for name, entry in record.fields.items()}
