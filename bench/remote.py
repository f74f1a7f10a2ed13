"""Time asyncslice against torch's DataLoader over zarr-python, on a store behind a slow server.

    python -m bench.remote STORE [--latency 30] [--workers 2] [--rounds 5] [--json results.json]

All read one URL, shuffled, in stored dtypes, with equally many persistent workers and no cache.
An untimed first epoch starts the workers and compares every value with the store on disk. Its
bytes, metadata and indexes included, are set against those of the chunks that were asked for. The
slices are a random half of the store at most, so that fetching their neighbours would show.

The usual dataset makes one request at a time. Its rate does not depend on the epoch's length, so
its epochs are one batch per worker, to save minutes.
"""

import argparse
import json
import os
import random
import statistics
import time
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import zarr
from torch.utils.data import DataLoader

from asyncslice import AsyncSliceError, AsyncSliceLoader, SliceDataset
from asyncslice.store.store import locate, open_store
from bench.remote_peers import GatheredZarrSlices, Item, ZarrSlices
from bench.remote_server import counts, serving

OURS = "asyncslice"
USUAL = "DataLoader, zarr-python"
GATHERED = "DataLoader, zarr-python, each batch gathered with asyncio"
TARGET_SPEED, TARGET_BYTES = 15, 1.1
Batches = Iterable[dict[str, Any]]


class OnDisk:
    """The store as zarr-python and its shard indexes tell it. The catalog only names the files."""

    def __init__(self, root: Path) -> None:
        catalog = open_store(locate(root)).catalog
        plane = catalog.settings.planes[0]
        self.keys: dict[str, dict[str, str]] = {}
        self.dtypes: dict[str, str] = {}
        self.items: list[Item] = []
        self.sizes: dict[str, np.ndarray] = {}
        self.arrays: dict[str, zarr.Array] = {}
        for record in catalog:
            depth, flipped = (
                record.geometry.stack_shape(plane)[0],
                record.geometry.is_flipped(plane),
            )
            self.items += [(record.id, k, depth - 1 - k if flipped else k) for k in range(depth)]
            self.keys[record.id] = {}
            for name, field in record.fields.items():
                if (field.slope, field.intercept) != (1, 0):
                    raise SystemExit(f"{record.id} is scaled, and the peers read stored values.")
                shard = field.shards[plane].key
                key = self.keys[record.id][name] = shard.rpartition("/c/")[0]
                self.dtypes[name] = field.dtype
                self.arrays[key] = zarr.open_array(root / key, mode="r")
                start = (root / shard).stat().st_size - 16 * depth - 4
                self.sizes[key] = np.fromfile(root / shard, "<u8", 2 * depth, offset=start)[1::2]

    def needed_bytes(self, items: list[Item]) -> int:
        return sum(
            int(self.sizes[key][position])
            for patient, _, position in items
            for key in self.keys[patient].values()
        )

    def check(self, name: str, batches: Batches, items: list[Item]) -> None:
        """Insist on each slice once, with the stored values and type."""
        left = {(patient, index): position for patient, index, position in items}
        for batch in batches:
            for row, patient in enumerate(batch["patient"]):
                position = left.pop((patient, int(batch["slice"][row])))
                for field, key in self.keys[patient].items():
                    got, want = batch[field][row].numpy(), self.arrays[key][..., position, :, :]
                    if got.dtype != want.dtype or not np.array_equal(got.squeeze(), want.squeeze()):
                        raise SystemExit(f"{name} gave a wrong {field} for {patient}.")
        if left:
            raise SystemExit(f"{name} left out {len(left)} slices.")


def build(name: str, url: str, disk: OnDisk, items: list[Item], **settings: Any) -> Any:
    if name == OURS:
        slices: dict[str, list[int]] = {}
        for patient, index, _ in items:
            slices.setdefault(patient, []).append(index)
        dataset = SliceDataset(url, slices=slices, dtypes=disk.dtypes)
        return AsyncSliceLoader(dataset, shuffle=True, **settings)
    keys = {patient: disk.keys[patient] for patient, _, _ in items}
    peer = (ZarrSlices if name == USUAL else GatheredZarrSlices)(url, keys, items)
    return DataLoader(
        peer, shuffle=True, persistent_workers=True, multiprocessing_context="spawn", **settings
    )


def measure(options: argparse.Namespace) -> dict[str, dict[str, Any]]:
    disk = OnDisk(options.store)
    items = random.Random(0).sample(disk.items, min(options.slices, -(-len(disk.items) // 2)))
    epochs = {OURS: items, USUAL: items[: options.workers * options.batch_size], GATHERED: items}
    settings = {"batch_size": options.batch_size, "num_workers": options.workers}
    loaders, results = {}, {}
    with ExitStack() as stack:
        url = stack.enter_context(serving(options.store, options.latency / 1000))
        for name, wanted in epochs.items():
            before = counts(url)
            loaders[name] = build(name, url, disk, wanted, **settings)
            if name == OURS:
                stack.enter_context(loaders[name])
            disk.check(name, loaders[name], wanted)
            spent = {key: value - before[key] for key, value in counts(url).items()}
            results[name] = {
                "slices": len(wanted),
                "requests_per_slice": spent["requests"] / len(wanted),
                "fetched_over_needed": spent["bytes"] / disk.needed_bytes(wanted),
                "rates": [],
            }
        for turn in range(options.rounds):
            for name in np.roll(list(loaders), turn).tolist():
                start = time.perf_counter()
                slices = sum(len(batch["patient"]) for batch in loaders[name])
                results[name]["rates"].append(slices / (time.perf_counter() - start))
    return results


def report(options: argparse.Namespace, results: dict[str, dict[str, Any]]) -> None:
    medians = {name: statistics.median(result["rates"]) for name, result in results.items()}
    print(
        f"{options.store.name}, {options.latency:g} ms a request, batch {options.batch_size}, "
        f"{options.workers} workers, {options.rounds} rounds, zarr {zarr.__version__}, "
        f"{os.cpu_count()} cores shared with the server\n\n"
        "| loader | slices an epoch | slices/s, median | least-most | asyncslice is "
        "| requests a slice | fetched / needed |\n|---|---|---|---|---|---|---|"
    )
    for name, result in results.items():
        print(
            f"| {name} | {result['slices']} | {medians[name]:,.1f} "
            f"| {min(result['rates']):,.1f}-{max(result['rates']):,.1f} "
            f"| {medians[OURS] / medians[name]:.1f}x | {result['requests_per_slice']:.2f} "
            f"| {result['fetched_over_needed']:.3f} |"
        )
    print("\nAll values equal the store's.")
    verdict = {True: "met", False: "missed"}
    for peer in (USUAL, GATHERED):
        speed = medians[OURS] / medians[peer]
        print(f"At least {TARGET_SPEED}x {peer}: {verdict[speed >= TARGET_SPEED]}, {speed:.1f}x.")
    waste = results[OURS]["fetched_over_needed"]
    print(f"At most {TARGET_BYTES}x the bytes: {verdict[waste <= TARGET_BYTES]}, {waste:.3f}x.")


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m bench.remote", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("store", type=Path, help="a store whose slices all have one shape")
    parser.add_argument("--latency", type=float, default=30, help="milliseconds a request")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--slices", type=int, default=480, help="the most in an epoch")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--json", type=Path, help="gets every figure")
    options = parser.parse_args()
    if min(options.workers, options.batch_size, options.slices, options.rounds) < 1:
        parser.error("--workers, --batch-size, --slices and --rounds must be at least 1")
    try:
        results = measure(options)
    except AsyncSliceError as error:
        raise SystemExit(str(error)) from None
    report(options, results)
    if options.json:
        document = {"options": vars(options), "results": results}
        options.json.write_text(json.dumps(document, indent=2, default=str) + "\n")


if __name__ == "__main__":
    main()
