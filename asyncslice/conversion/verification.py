"""Checking a store against its checksums, and against the scans it came from."""

import json
import os
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass, field, replace

import numpy as np

from asyncslice.alignment import ReadOptions, inspect_case, load_field
from asyncslice.conversion.execution import progress_bar
from asyncslice.conversion.fingerprint import has_earlier_rules
from asyncslice.conversion.options import Options
from asyncslice.discovery import Case
from asyncslice.errors import ConversionError, Lines, StoreError
from asyncslice.grid import Array
from asyncslice.store.catalog import GROUP_KEY
from asyncslice.store.encoding import from_json
from asyncslice.store.receipt import decode_receipt
from asyncslice.store.records import PatientRecord
from asyncslice.store.shard import ShardReader
from asyncslice.store.store import Store
from asyncslice.store.writer import image_files

_LOCAL_THREADS, _REMOTE_THREADS = 4, 32
_EARLIER_RULES = (
    " An earlier release converted it, which read overlapping masks and some DICOM by other rules."
    " --overwrite converts it anew."
)


@dataclass
class Verification:
    """What was checked, and what is wrong.

    Attributes:
        chunks: How many chunks were read and found sound.
        damage: One message per file that is missing or not as it was written.
        unread: One message per file that could not be fetched, and so may well be sound.
        differences: One message per patient or field that is not as in the source.
    """

    chunks: int = 0
    damage: list[str] = field(default_factory=list)
    unread: list[str] = field(default_factory=list)
    differences: list[str] = field(default_factory=list)

    def add(self, other: "Verification") -> None:
        self.chunks += other.chunks
        self.damage += other.damage
        self.unread += other.unread
        self.differences += other.differences

    def fail(self, owner: str, key: str, error: BaseException) -> None:
        """Note a file that did not pass."""
        if isinstance(error, FileNotFoundError):
            self.damage.append(f"{owner}: {key}: the file is missing")
        else:
            kind = self.unread if isinstance(error, OSError) else self.damage
            kind.append(f"{owner}: {key}: {error}")


def verify(
    store: Store, source: str | os.PathLike[str] | None = None, progress: bool = False
) -> Verification:
    """Read and decode every chunk. Given a source, also compare every voxel with it."""
    catalog = store.catalog
    cases: dict[str, Case] = {}
    reading, total = ReadOptions(), Verification()
    if source is not None:
        options = from_json(Options, catalog.settings.conversion["options"])
        # The table of attributes need not be where it was, and has no bearing on voxels.
        options = replace(options, attributes=None)
        if options.frames and has_earlier_rules(catalog.record(0).sources):
            options = replace(options, label_frame="all")  # As those rules had it.
        cohort = options.find_cohort(source, catalog.settings, {})
        cases, reading = {case.id: case for case in cohort.cases}, options.reading()
        stored = set(catalog.patients)
        for patient in sorted(stored - cases.keys()):
            problem = cohort.failures.get(patient, "it is no longer in the source.")
            total.differences.append(Lines.headed(patient, problem))
        for patient in sorted((cases.keys() | cohort.failures.keys()) - stored):
            total.differences.append(f"{patient}: it is in the source, but not in the store.")

    def check(patient: int) -> Verification:
        record = catalog.record(patient)
        return _verify_patient(store, record, cases.get(record.id), reading, requests)

    threads = _REMOTE_THREADS if store.storage.latency_bound else _LOCAL_THREADS
    # Where a read is mostly waiting, the slices of one shard are requested together too.
    requests = ThreadPoolExecutor(threads) if store.storage.latency_bound else None
    # A comparison holds whole volumes, so it takes one patient at a time.
    pool = ThreadPoolExecutor(1 if cases else threads)
    total.add(_check_files(store, "the root", [GROUP_KEY]))
    try:
        with progress_bar("Verifying", len(catalog), progress) as advance:
            for result in pool.map(check, range(len(catalog))):
                total.add(result)
                advance()
    finally:
        if requests:
            requests.shutdown(wait=False, cancel_futures=True)
        pool.shutdown(cancel_futures=True)
    return total


def _verify_patient(
    store: Store,
    record: PatientRecord,
    case: Case | None,
    reading: ReadOptions,
    requests: Executor | None,
) -> Verification:
    receipt = f"{record.folder}/{GROUP_KEY}"
    keys = [receipt, *(key for shard in record.shards for key in image_files(shard))]
    result = _check_files(store, record.id, keys, receipt)
    for name, entry in record.fields.items():
        voxels = None
        if case is not None and (name in case.fields or record.has_map(name)):
            try:
                voxels = _source_voxels(record, case, name, reading)
            except ConversionError as error:
                result.differences.append(Lines.headed(record.id, str(error)))
        for plane, shard in entry.shards.items():
            if name in record.labels:
                store.catalog.class_counts(record, name, plane)  # It refuses malformed ones.
            reader = store.reader(record, name, plane)
            expected = None if voxels is None else record.geometry.stack(voxels, plane)
            try:
                unequal = _read_shard(reader, expected, requests)
            except StoreError as error:
                # The cause is the bare problem, without the advice to run this very check.
                result.fail(record.id, shard.key, error.__cause__ or error)
                continue
            result.chunks += reader.chunk_count
            if unequal:
                result.differences.append(
                    f"{record.id}: {name!r} differs from the source in {unequal} of its "
                    f"{reader.shape[1]} {plane} slices."
                    + (_EARLIER_RULES if has_earlier_rules(record.sources) else "")
                )
    return result


def _check_files(store: Store, owner: str, keys: list[str], receipt: str = "") -> Verification:
    """Look at files that the loader does without, but a rerun and other tools need."""
    result = Verification()
    for key in keys:
        try:
            data = store.storage.read(key)
            if key.endswith(GROUP_KEY):
                json.loads(data)
            if key == receipt and decode_receipt(data) is None:
                raise ValueError("the patient's record fails its checksum")
        except (OSError, ValueError, RecursionError) as error:
            result.fail(owner, key, error)
    return result


def _source_voxels(record: PatientRecord, case: Case, name: str, reading: ReadOptions) -> Array:
    if name not in case.fields:
        raise ConversionError(f"the source has no field {name!r}.")
    geometry, entry = inspect_case(case, reading).geometry, record.fields[name]
    if geometry.shape != record.geometry.shape or not np.allclose(
        geometry.affine, record.geometry.affine
    ):
        raise ConversionError(f"{name!r} lies on another grid in the source.")
    volume = load_field(case, name, reading)
    if (volume.slope, volume.intercept) != (entry.slope, entry.intercept):
        raise ConversionError(f"{name!r} has another slope or intercept in the source.")
    if len(volume.voxels) != len(entry.statistics):
        raise ConversionError(f"{name!r} has another number of channels in the source.")
    return volume.voxels


def _read_shard(reader: ShardReader, expected: Array | None, requests: Executor | None) -> int:
    """Decode every slice, and count those that differ from the `expected` stack."""

    def differs(position: int) -> bool:
        pixels = reader.read(position)
        return expected is not None and not np.array_equal(
            pixels, expected[:, position], equal_nan=True
        )

    return sum((requests.map if requests else map)(differs, range(reader.shape[1])))
