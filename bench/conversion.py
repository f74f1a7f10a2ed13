#!/usr/bin/env python3
"""Time the converter against a plain nibabel and zarr script, and compare sizes on disk.

    python bench/conversion.py COHORT [--rounds 5] [--json results.json]

COHORT has images/ and labels/ with equal file names. Every run is a fresh process, the contenders
take turns, and imports are timed apart from the work. The plain script writes the same arrays with
the same codecs, but computes no statistics, class counts or catalog.
"""

import argparse
import json
import os
import platform
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

FOLDERS = {"image": "images", "label": "labels"}
PLAIN = "nibabel and zarr, one core"
Converter = Callable[[Path, Path], object]


def scans(cohort: Path) -> dict[str, Path]:
    """Each file, by the key of its array in a store."""
    return {
        f"{path.name.partition('.nii')[0]}/{field}/0": path
        for field, folder in FOLDERS.items()
        for path in sorted((cohort / folder).glob("[!.]*.nii*"))
    }


def plain_script() -> Converter:
    import nibabel
    import numpy as np
    import zarr
    from zarr.codecs import BloscCodec, Crc32cCodec

    def convert(cohort: Path, store: Path) -> None:
        for key, path in scans(cohort).items():
            voxels = np.asanyarray(nibabel.as_closest_canonical(nibabel.load(path)).dataobj).T
            array = zarr.create_array(
                store / key,
                shape=voxels.shape,
                dtype=voxels.dtype,
                shards=voxels.shape,
                chunks=(1, *voxels.shape[1:]),
                compressors=[BloscCodec(cname="lz4", clevel=9, shuffle="shuffle"), Crc32cCodec()],
                # Spares zarr its search for blank chunks, which the converter writes as well.
                config={"write_empty_chunks": True},
            )
            array[:] = voxels

    return convert


def converter(workers: int | None) -> Converter:
    from asyncslice.conversion import convert

    return partial(convert, workers=workers)


# By name: whether it is held to one core, and the function that imports it.
CONTENDERS: dict[str, tuple[bool, Callable[[], Converter]]] = {
    PLAIN: (True, plain_script),
    "asyncslice, one worker on one core": (True, partial(converter, 1)),
    "asyncslice, default workers": (False, partial(converter, None)),
}


def run_contender(name: str, cohort: Path, store: Path) -> dict[str, float]:
    one_core, load = CONTENDERS[name]
    if one_core and hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    launched = time.perf_counter()
    convert = load()
    started, cpu_started = time.perf_counter(), time.process_time()
    convert(cohort, store)
    return {
        "seconds": time.perf_counter() - started,
        "cpu_seconds": time.process_time() - cpu_started,
        "import_seconds": started - launched,
    }


def run_in_fresh_process(name: str, cohort: Path, store: Path) -> dict[str, float]:
    shutil.rmtree(store, ignore_errors=True)
    if hasattr(os, "sync"):
        os.sync()  # Or one contender would wait for the writes of the one before.
    command = [sys.executable, __file__, cohort, "--contender", name, "--scratch", store]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def check_equal(cohort: Path, stores: list[Path]) -> None:
    import numpy as np
    import zarr

    for key in scans(cohort):
        first, *others = (zarr.open_array(store / key, mode="r")[:] for store in stores)
        if not all(np.array_equal(first, other, equal_nan=True) for other in others):
            raise SystemExit(
                f"The contenders disagree on {key}, so their times cannot be compared."
            )


def measure(cohort: Path, rounds: int, scratch: Path) -> dict[str, dict[str, float]]:
    names = list(CONTENDERS)
    stores = {name: scratch / f"{number}.zarr" for number, name in enumerate(names)}
    # An untimed round warms the file cache, and gives the stores to compare.
    for name in names:
        run_in_fresh_process(name, cohort, stores[name])
    check_equal(cohort, list(stores.values()))
    runs = {name: [] for name in names}
    for turn in range(rounds):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            runs[name].append(run_in_fresh_process(name, cohort, stores[name]))

    source_size = sum(path.stat().st_size for path in scans(cohort).values())
    results = {}
    for name, timings in runs.items():
        size = sum(path.stat().st_size for path in stores[name].rglob("*") if path.is_file())
        results[name] = {
            **{key: statistics.median(run[key] for run in timings) for key in timings[0]},
            "least_seconds": min(run["seconds"] for run in timings),
            "most_seconds": max(run["seconds"] for run in timings),
            "bytes": size,
            "size_ratio": size / source_size,
        }
    for result in results.values():
        result["speedup"] = results[PLAIN]["seconds"] / result["seconds"]
    return results


def print_table(results: dict[str, dict[str, float]]) -> None:
    print("| converter | seconds (range) | speed-up | CPU s | imports s | MB | size / source |")
    print("|---|---|---|---|---|---|---|")
    row = (
        "| {name} | {seconds:.2f} ({least_seconds:.2f}-{most_seconds:.2f}) | {speedup:.2f} "
        "| {cpu_seconds:.2f} | {import_seconds:.2f} | {megabytes:.1f} | {size_ratio:.3f} |"
    )
    for name, result in results.items():
        print(row.format(name=name, megabytes=result["bytes"] / 1e6, **result))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cohort", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    parser.add_argument("--scratch", type=Path, help="a folder on the disk to write to")
    parser.add_argument("--contender", choices=CONTENDERS, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.contender:
        print(json.dumps(run_contender(args.contender, args.cohort, args.scratch)))
        return
    if not scans(args.cohort) or args.rounds < 1:
        parser.error("COHORT needs NIfTI files in images/, and --rounds at least 1")
    with tempfile.TemporaryDirectory(dir=args.scratch) as scratch:
        results = measure(args.cohort, args.rounds, Path(scratch))
    machine = f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}"
    print(f"{args.cohort}: medians of {args.rounds} rounds, warm cache; {machine}\n")
    print_table(results)
    if args.json:
        args.json.write_text(json.dumps({"machine": machine, "results": results}, indent=2))


if __name__ == "__main__":
    main()
