#!/usr/bin/env python3
"""Build a benchmark cohort of any size from one CT and its label map.

    python bench/cohort.py CT LABELS OUT [--patients 8] [--slices 120] [--size 128]

A patient's scan sweeps up and down through the real slices, and each sweep is moved by a different
in-plane offset. So slices differ, yet compress as real CT does. It is no use for training.
"""

import argparse
from pathlib import Path

import nibabel as nib
import numpy as np


def shrink(scan: nib.Nifti1Image, size: int) -> nib.Nifti1Image:
    """The centre of each slice, at every second voxel where the scan is wide enough."""
    if size > min(scan.shape[:2]):
        raise SystemExit(f"--size {size} exceeds the scan's slices of {scan.shape[:2]}.")
    step = 2 if 2 * size <= min(scan.shape[:2]) else 1
    x, y = ((side - step * size) // 2 for side in scan.shape[:2])
    return scan.slicer[x : x + step * size : step, y : y + step * size : step]


def sweep(real: np.ndarray, patient: int, slices: int) -> np.ndarray:
    volume = np.empty((*real.shape[:2], slices), real.dtype, order="F")
    for z in range(slices):
        lap, position = divmod(z, real.shape[2])
        volume[..., z] = np.roll(
            real[..., ~position if lap % 2 else position], (lap, patient), (0, 1)
        )
    return volume


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("ct", type=Path)
    parser.add_argument("labels", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--patients", type=int, default=8)
    parser.add_argument("--slices", type=int, default=120, help="per patient")
    parser.add_argument("--size", type=int, help="the side of a slice; by default the scan's own")
    options = parser.parse_args()
    ct, labels = (nib.as_closest_canonical(nib.load(path)) for path in (options.ct, options.labels))
    if ct.ndim != 3 or ct.shape != labels.shape:
        parser.error(f"Both files must be 3D and on one grid, not {ct.shape} and {labels.shape}.")
    if options.out.exists() and any(options.out.iterdir()):
        parser.error(f"{options.out} is not empty. Choose a new folder.")
    for folder, scan in {"images": ct, "labels": labels}.items():
        scan = shrink(scan, options.size) if options.size else scan
        real = np.asfortranarray(scan.dataobj)
        (options.out / folder).mkdir(parents=True)
        for patient in range(options.patients):
            volume = sweep(real, patient, options.slices)
            path = options.out / folder / f"p{patient:03}.nii.gz"
            nib.save(nib.Nifti1Image(volume, scan.affine, dtype=volume.dtype), path)


if __name__ == "__main__":
    main()
