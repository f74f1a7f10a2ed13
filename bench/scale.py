"""Opening and planning at 10,000 patients and 2 million slices: `python -m bench.scale`.

The catalog is real, but all its patients share one tiny scan's files.
"""

import dataclasses
import statistics
import tempfile
import time
from pathlib import Path

import nibabel as nib
import numpy as np

from asyncslice import AsyncSliceLoader, SliceDataset, convert
from asyncslice.store.catalog import CATALOG_KEY, encode_catalog
from asyncslice.store.store import locate, open_store

PATIENTS, DEPTH, ROUNDS = 10_000, 200, 5


def write_store(folder: Path) -> Path:
    voxels = np.random.default_rng(0).integers(0, 4, (8, 8, DEPTH), dtype=np.int16)
    for name in ("p.nii", "p_seg.nii"):
        nib.save(nib.Nifti1Image(voxels, np.eye(4)), folder / name)
    store = folder / "many.zarr"
    convert(folder, store)
    catalog = open_store(locate(store)).catalog
    record = catalog.record(0)
    records = [dataclasses.replace(record, id=f"p{number:05}") for number in range(PATIENTS)]
    (store / CATALOG_KEY).write_bytes(encode_catalog(catalog.settings, records))
    return store


def measure(store: Path, shuffle: str) -> tuple[float, float]:
    """Seconds to open, and then to the first batch: planning, with no process to start."""
    started = time.perf_counter()
    dataset = SliceDataset(store)
    opened = time.perf_counter()
    with AsyncSliceLoader(dataset, 16, shuffle, num_workers=0, output="numpy") as loader:
        next(iter(loader))
        return opened - started, time.perf_counter() - opened


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        store = write_store(Path(folder))
        for shuffle in ("exact", "window"):
            rounds = [measure(store, shuffle) for _ in range(ROUNDS)]
            opening, planning = map(statistics.median, zip(*rounds, strict=True))
            print(f"{shuffle}: {opening:.2f} s to open, {planning:.2f} s more to the first batch")


if __name__ == "__main__":
    main()
