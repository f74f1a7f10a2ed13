"""AsyncSliceTrainer's loader beside nnU-Net's own, with the same plans and a worker per core.

    python -m bench.nnunet_speed FOLDER --scan CT LABELS   # write and plan six CTs, once
    python -m bench.nnunet_speed FOLDER --dataset RAW      # or plan a dataset in nnU-Net's layout
    python -m bench.nnunet_speed FOLDER start              # from planning's end to the first batch
    python -m bench.nnunet_speed FOLDER rate               # training batches a second

The CTs have 120 slices made from the one scan, at mixed spacings. Imports are not timed, apart
from those of each side's workers. The loaders take turns, in an order that reverses each round, and
a round begins by using up what was loaded ahead.
"""

import argparse
import os
import shutil
import statistics
import time
from contextlib import redirect_stdout
from pathlib import Path

import nibabel as nib
import numpy as np

from bench import cohorts
from bench.job import CORES
from bench.nnunet_common import (
    LOADERS,
    describe,
    make_trainer,
    plan,
    preprocess,
    trainer_class,
    use_folder,
)

CTS = "Dataset001_CT"
# In millimetres, within and across the slices.
SPACINGS = [(0.7, 2.5), (0.76, 3), (0.82, 2), (0.88, 2.5), (0.94, 3), (0.98, 2)]
ROUNDS, SECONDS, LOADED_AHEAD = 6, 4, 8 + 2 * CORES


def prepare(folder: Path, ct: Path, labels: Path) -> None:
    cohorts.keep_scan(folder, ct, labels)
    cohort, raw = cohorts.open_cohort(folder, "ct512"), folder / "raw" / CTS
    values = np.unique(cohort.real("label"))
    for field, name in {"image": "imagesTr/p{}_0000", "label": "labelsTr/p{}"}.items():
        (raw / name).parent.mkdir(parents=True)
        for patient, (side, step) in enumerate(SPACINGS):
            voxels = cohort.volume(field, patient)
            if field == "label":  # nnU-Net wants consecutive classes.
                voxels = np.searchsorted(values, voxels).astype(np.uint8)
            scan = nib.Nifti1Image(voxels.T, np.diag([side, side, step, 1]))
            nib.save(scan, raw / f"{name.format(patient)}.nii.gz")
    describe(raw, "CT", {f"class {value}": value for value in range(1, len(values))})
    plan(CTS)


def link(folder: Path, dataset: Path) -> None:
    (folder / "raw").mkdir(parents=True)
    (folder / "raw" / dataset.name).symlink_to(dataset)
    plan(dataset.name)


def dataset_name(folder: Path) -> str:
    (raw,) = (folder / "raw").iterdir()
    return raw.name


def first_batch(folder: Path, loader: str):
    trainer = make_trainer(trainer_class(loader), folder, dataset_name(folder), "all")
    trainer.initialize()
    training, validation = trainer.get_dataloaders()
    batch = next(training)
    next(validation)
    stop(validation)
    return training, batch


def stop(batches) -> None:
    (batches.close if hasattr(batches, "close") else batches._finish)()


def start(folder: Path) -> list[str]:
    preprocessed, seconds, lines = folder / "preprocessed" / dataset_name(folder), {}, []
    for path in [*preprocessed.glob("*/")]:
        shutil.rmtree(path)
    for loader in LOADERS:
        trainer_class(loader)
        shutil.rmtree(preprocessed / "gt_segmentations", ignore_errors=True)
        began = time.perf_counter()
        if loader == "nnU-Net":
            preprocess(dataset_name(folder), CORES)
        batches, _ = first_batch(folder, loader)
        seconds[loader] = time.perf_counter() - began
        stop(batches)
        files = preprocessed.glob("*_3d_fullres/*" if loader == "nnU-Net" else "*.zarr/**/*")
        size = sum(path.stat().st_size for path in files if path.is_file())
        lines.append(f"{loader}: {seconds[loader]:.1f} s, {size / 1e6:.0f} MB")
    return [*lines, f"{seconds['nnU-Net'] / seconds['asyncslice']:.1f} times sooner"]


def rate(folder: Path) -> list[str]:
    loaders, firsts = zip(*(first_batch(folder, loader) for loader in LOADERS), strict=True)
    theirs, ours = ([(t.shape, t.dtype) for t in (b["data"], *b["target"])] for b in firsts)
    if ours != theirs:
        raise SystemExit(f"The batches differ: {ours} and {theirs}.")
    rates = {loader: [] for loader in LOADERS}
    turns = list(zip(LOADERS, loaders, strict=True))
    for _ in range(ROUNDS):
        for loader, batches in turns:
            rates[loader].append(batches_a_second(batches))
            time.sleep(1.5)  # Until it has loaded ahead, and rests.
        turns.reverse()
    for batches in loaders:
        stop(batches)
    ratios = np.divide(rates["asyncslice"], rates["nnU-Net"])
    return [
        f"batches of {tuple(ours[0][0])}, with {len(ours) - 1} targets",
        *(f"{loader}: {statistics.median(own):.1f} a second" for loader, own in rates.items()),
        f"{np.median(ratios):.1f} times as many ({ratios.min():.1f} to {ratios.max():.1f})",
    ]


def batches_a_second(batches) -> float:
    for _ in range(LOADED_AHEAD):
        next(batches)
    began, count = time.perf_counter(), 0
    while time.perf_counter() - began < SECONDS:
        next(batches)
        count += 1
    return count / (time.perf_counter() - began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("step", nargs="?", choices=("start", "rate"))
    parser.add_argument("--scan", nargs=2, type=Path, metavar=("CT", "LABELS"))
    parser.add_argument("--dataset", type=Path, metavar="RAW")
    options = parser.parse_args()
    use_folder(options.folder)
    # Training on a GPU, nnUNetv2_train also gives torch one thread.
    os.environ.update(nnUNet_n_proc_DA=str(CORES), OMP_NUM_THREADS="1")
    if options.scan:
        prepare(options.folder, *options.scan)
    if options.dataset:
        link(options.folder, options.dataset.resolve())
    if options.step:
        with (options.folder / "log.txt").open("a") as log, redirect_stdout(log):
            lines = {"start": start, "rate": rate}[options.step](options.folder)
        print(*lines, sep="\n")


if __name__ == "__main__":
    main()
