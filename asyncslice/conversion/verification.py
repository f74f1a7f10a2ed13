"""Checking a store against its checksums, and against the scans it came from."""

import json
import os
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from asyncslice.conversion.options import Options
from asyncslice.conversion.progress import progress_bar
from asyncslice.errors import ConversionError, StoreError
from asyncslice.geometry import Array
from asyncslice.nifti import Case, ReadOptions, discover, inspect_case, load_field
from asyncslice.store.receipt import decode_receipt
from asyncslice.store.records import PatientRecord
from asyncslice.store.store import GROUP_KEY, Store
from asyncslice.store.writer import image_files

_LOCAL_THREADS, _REMOTE_THREADS = 4, 32


@dataclass(frozen=True)
class Verification:
    """What was checked, and what is wrong.

    Attributes:
        chunks: How many chunks were read and found sound.
        damage: One message per file that cannot be read.
        differences: One message per patient or field that is not as in the source.
    """

    chunks: int
    damage: list[str]
    differences: list[str]


def verify(
    store: Store, source: str | os.PathLike[str] | None = None, progress: bool = False
) -> Verification:
    """Read and decode every chunk. Given a source, also compare every voxel with it."""
    catalog = store.catalog
    cases: dict[str, Case] = {}
    reading, differences = ReadOptions(), []
    if source is not None:
        options = Options(**catalog.settings.conversion["options"])
        cohort = discover(source, field=options.field, label=options.label, skip_errors=True)
        cases, reading = {case.id: case for case in cohort.cases}, options.reading()
        stored = set(catalog.patients)
        for patient in sorted(stored - cases.keys()):
            problem = cohort.failures.get(patient, "it is no longer in the source.")
            differences.append(f"{patient}: {problem}")
        for patient in sorted((cases.keys() | cohort.failures.keys()) - stored):
            differences.append(f"{patient}: it is in the source, but not in the store.")

    def check(patient: int) -> Verification:
        record = catalog.record(patient)
        return _verify_patient(store, record, cases.get(record.id), reading, requests)

    threads = _REMOTE_THREADS if store.storage.latency_bound else _LOCAL_THREADS
    # Where a read is mostly waiting, the slices of one shard are requested together too.
    requests = ThreadPoolExecutor(threads) if store.storage.latency_bound else None
    # A comparison holds whole volumes, so it takes one patient at a time.
    pool = ThreadPoolExecutor(1 if cases else threads)
    chunks, damage = 0, []
    try:
        with progress_bar("Verifying", len(catalog), progress) as advance:
            for result in pool.map(check, range(len(catalog))):
                chunks += result.chunks
                damage += result.damage
                differences += result.differences
                advance()
    finally:
        if requests:
            requests.shutdown(wait=False, cancel_futures=True)
        pool.shutdown(cancel_futures=True)
    return Verification(chunks, damage, differences)


def _verify_patient(
    store: Store,
    record: PatientRecord,
    case: Case | None,
    reading: ReadOptions,
    requests: Executor | None,
) -> Verification:
    chunks, damage, differences = 0, _check_metadata(store, record), []
    for name, field in record.fields.items():
        voxels = None
        if case is not None:
            try:
                voxels = _source_voxels(record, case, name, reading)
            except ConversionError as error:
                differences.append(f"{record.id}: {error}")
        for plane, shard in field.shards.items():
            try:
                unequal = _read_shard(store, record, name, plane, voxels, requests)
            except StoreError as error:
                # The cause is the bare problem, without the advice to run this very check.
                damage.append(_describe(record, shard.key, error.__cause__ or error))
                continue
            chunks += len(shard.checksums)
            if unequal:
                differences.append(
                    f"{record.id}: {name!r} differs from the source in {unequal} of its "
                    f"{len(shard.checksums)} {plane} slices."
                )
    return Verification(chunks, damage, differences)


def _check_metadata(store: Store, record: PatientRecord) -> list[str]:
    """Look at the files that the loader does without, but a rerun and other tools need."""
    receipt = f"{record.folder}/{GROUP_KEY}"
    damage = []
    for key in [receipt, *(key for shard in record.shards for key in image_files(shard))]:
        try:
            data = store.storage.read(key)
            if key.endswith(GROUP_KEY):
                json.loads(data)
            if key == receipt and decode_receipt(data) is None:
                raise ValueError("the patient's record fails its checksum")
        except (OSError, ValueError) as error:
            damage.append(_describe(record, key, error))
    return damage


def _describe(record: PatientRecord, key: str, error: BaseException) -> str:
    problem = "the file is missing" if isinstance(error, FileNotFoundError) else error
    return f"{record.id}: {key}: {problem}"


def _source_voxels(record: PatientRecord, case: Case, name: str, reading: ReadOptions) -> Array:
    if name not in case.fields:
        raise ConversionError(f"the source has no field {name!r}.")
    geometry, field = inspect_case(case, reading).geometry, record.fields[name]
    if geometry.shape != record.geometry.shape or not np.allclose(
        geometry.affine, record.geometry.affine
    ):
        raise ConversionError(f"{name!r} lies on another grid in the source.")
    volume = load_field(case, name, reading)
    if (volume.slope, volume.intercept) != (field.slope, field.intercept):
        raise ConversionError(f"{name!r} has another slope or intercept in the source.")
    return volume.voxels


def _read_shard(
    store: Store,
    record: PatientRecord,
    name: str,
    plane: str,
    voxels: Array | None,
    requests: Executor | None,
) -> int:
    """Decode every slice, and count those that differ from `voxels`."""
    field = record.fields[name]
    count, height, width = record.geometry.stack_shape(plane)
    expected = None if voxels is None else record.geometry.stack(voxels, plane)
    reader = store.reader(record, name, plane)

    def differs(position: int) -> bool:
        pixels = np.empty((len(field.statistics), height, width), field.dtype)
        reader.read(position, pixels)
        return expected is not None and not np.array_equal(
            pixels, expected[:, position], equal_nan=True
        )

    return sum((requests.map if requests else map)(differs, range(count)))
