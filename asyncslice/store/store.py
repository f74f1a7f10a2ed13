"""Opening a store."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from asyncslice.errors import StoreError, UsageError
from asyncslice.store.catalog import CATALOG_KEY, GROUP_KEY, Catalog, passes_checksum
from asyncslice.store.records import PatientRecord
from asyncslice.store.remote.address import Address, parse_location
from asyncslice.store.shard import ShardReader
from asyncslice.store.storage import LocalStorage, Storage

Location = str | os.PathLike[str]


@dataclass(frozen=True)
class Store:
    """A store's bytes and its catalog."""

    storage: Storage
    catalog: Catalog

    def reader(self, record: PatientRecord, field: str, plane: str) -> ShardReader:
        """A reader of one patient's slices. It touches no file until the first read."""
        arguments = self.storage, record, field, plane, self.catalog.settings.compression
        if self.storage.cache is None:
            return ShardReader(*arguments)
        from asyncslice.store.remote.cached_shard import CachedShardReader

        return CachedShardReader(*arguments)


def locate(
    location: Location,
    storage_options: Mapping[str, Any] | None = None,
    cache_dir: Location | None = None,
    cache_size: int | None = None,
) -> Storage:
    """The storage behind a path or URL."""
    place = parse_location(os.fspath(location))
    if isinstance(place, Address):
        # Imported here, so that the workers of a local store start sooner.
        from asyncslice.store.remote.cache import open_cache
        from asyncslice.store.remote.storage import RemoteStorage

        return RemoteStorage(place, storage_options or {}, open_cache(cache_dir, cache_size))
    if storage_options or cache_dir is not None or cache_size is not None:
        raise UsageError(
            f"storage_options, cache_dir and cache_size are for remote stores, but {place} is a "
            "path on this machine. Leave them out, or give a URL such as s3://bucket/scans.zarr."
        )
    return LocalStorage(place)


def open_store(storage: Storage) -> Store:
    """Read the catalog, which is the only read that opening takes."""
    try:
        data = storage.read(CATALOG_KEY, passes_checksum)
    except OSError as error:
        raise _explain(storage, error) from error
    return Store(storage, Catalog(data, storage.location))


def _explain(storage: Storage, error: OSError) -> StoreError:
    location = storage.location
    if not isinstance(error, FileNotFoundError | NotADirectoryError):
        return StoreError(f"Cannot read the catalog of {location}: {error}.")
    with suppress(OSError):
        if b'"asyncslice"' in storage.read(GROUP_KEY):
            return StoreError(f"{location} has no {CATALOG_KEY}: {storage.unfinished}.")
    return StoreError(
        f"There is no asyncslice store at {location} ({CATALOG_KEY} not found). Check the path. "
        "To make a store, run `asyncslice-convert SOURCE STORE`; to read scans as they are, "
        "use SliceDataset.from_files(SOURCE)."
    )
