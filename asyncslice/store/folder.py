"""Changing a store so that no crash and no second converter can corrupt it.

Only the holder of the lock changes what readers see, and only by renaming. Workers write into a
staging folder of that one run, so a worker that outlives its converter can do no harm.
"""

import filecmp
import os
import shutil
import uuid
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from filelock import FileLock, Timeout

from asyncslice.errors import ConversionError
from asyncslice.store.catalog import CATALOG_KEY, FORMAT_VERSION, GROUP_KEY
from asyncslice.store.receipt import Receipt, encode_receipt, read_receipt
from asyncslice.store.recovery import read_existing, read_marker
from asyncslice.store.storage import read_regular
from asyncslice.store.writer import encode_group

_LOCK = ".lock"
_STAGING = ".staging-"


class StoreFolder:
    """A store on this machine, as the converter sees it. Leaving the `with` block unlocks it."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.staging = root / f"{_STAGING}{uuid.uuid4().hex}"
        self._lock = FileLock(root / _LOCK, timeout=0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._lock.is_locked:
            try:
                # Jobs that still run fail at their next file once their folder has gone.
                with suppress(OSError):
                    self.staging.rename(f"{self.staging}-ended")
                self._remove_staging()
            finally:
                self._lock.release(force=True)

    def is_store(self) -> bool:
        """Whether the folder is a store, finished or not. Raises if it holds anything else."""
        if not self.root.exists():
            return False
        if self.root.is_dir():
            names = [entry.name for entry in self.root.iterdir()]
            if all(name in (_LOCK, ".DS_Store") or name.startswith(_STAGING) for name in names):
                return False
            if read_marker(self.root) or read_existing(self.root):
                return True
        raise ConversionError(
            f"{self.root} exists and is not an asyncslice store, so it is left untouched. Choose "
            "a new or empty folder."
        )

    def lock(self) -> None:
        """Become the only converter of this store, and clear away what earlier ones left."""
        if self._lock.is_locked:
            return
        self.root.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire()
        except Timeout:
            raise self.busy() from None
        self._remove_staging()
        self.staging.mkdir()

    def busy(self) -> ConversionError:
        """The error for the second of two converters."""
        return ConversionError(
            f"Another converter is writing to {self.root}. Wait for it to end, then run this "
            "command again."
        )

    def patient_folders(self, excluding: set[str]) -> list[str]:
        """The names of the folders that hold a converted patient."""
        names = {entry.name for entry in self.root.iterdir()} - excluding
        return sorted(name for name in names if read_receipt(self.root / name))

    def mark(self, marker: dict[str, Any]) -> None:
        """Make the folder a store, and note how it is converted."""
        self._replace(
            GROUP_KEY, encode_group({"asyncslice": {"version": FORMAT_VERSION, **marker}})
        )

    def update_receipt(self, receipt: Receipt) -> None:
        """Replace the receipt of a patient whose voxels stay as they are."""
        self._replace(f"{receipt.record.folder}/{GROUP_KEY}", encode_receipt(receipt))

    def withdraw_catalog(self) -> None:
        """Make the store unfinished. This must come before any change to its patients."""
        (self.root / CATALOG_KEY).unlink(missing_ok=True)

    def stage(self, pieces: Iterable[bytes]) -> Path:
        """Write a file that readers do not see yet."""
        staged = self.staging / uuid.uuid4().hex
        with staged.open("wb") as file:
            file.writelines(pieces)
            file.flush()
            os.fsync(file.fileno())
        return staged

    def publish(self, catalog: Path) -> None:
        """Make the store whole, with a catalog from `stage`."""
        target = self.root / CATALOG_KEY
        if not (target.is_file() and filecmp.cmp(catalog, target, shallow=False)):
            catalog.replace(target)

    def install(self, staged: Path) -> None:
        """Move a finished patient's folder into the store, in place of any of the same name."""
        self.remove(staged.name)
        staged.rename(self.root / staged.name)

    def remove(self, name: str) -> None:
        """Delete a patient's folder, in one step as far as others can see."""
        discarded = self.staging / uuid.uuid4().hex
        with suppress(FileNotFoundError):
            (self.root / name).rename(discarded)
        _remove_folder(discarded)

    def _replace(self, key: str, data: bytes) -> None:
        with suppress(OSError):
            if read_regular(self.root / key, len(data)) == data:
                return
        self.stage([data]).replace(self.root / key)

    def _remove_staging(self) -> None:
        for folder in self.root.glob(f"{_STAGING}*"):
            _remove_folder(folder)


def _remove_folder(path: Path) -> None:
    if path.is_dir():  # rmtree would open a pipe, and wait for a writer.
        shutil.rmtree(path, ignore_errors=True)
