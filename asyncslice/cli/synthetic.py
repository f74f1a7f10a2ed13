"""A small made-up CT cohort, for the demo, the docs and tests."""

import json
import os
from pathlib import Path

import numpy as np
from nibabel.nifti1 import Nifti1Image

from asyncslice.errors import UsageError
from asyncslice.grid import Array

CLASS_NAMES = {1: "liver", 2: "kidney", 3: "spleen"}
_SIDED_NAMES = ("liver", "kidney_left", "spleen", "kidney_right")
# Class, centre and radii in a body that spans -1 to 1 along R, A and S, and the mean in HU. The
# organs' values overlap, and the bowel loops (class 0) mimic them, so no threshold finds an organ:
# it takes place, size and shape.
_STRUCTURES = [
    (0, (-0.10, 0.40, -0.30), (0.11, 0.09, 0.45), 110),
    (0, (-0.36, 0.30, -0.20), (0.09, 0.10, 0.45), 165),
    (1, (0.36, 0.14, 0.15), (0.34, 0.34, 0.60), 110),
    (4, (0.34, -0.36, -0.25), (0.14, 0.15, 0.45), 175),
    (2, (-0.30, -0.36, -0.25), (0.14, 0.15, 0.45), 175),
    (3, (-0.55, -0.06, 0.25), (0.16, 0.23, 0.45), 125),
    (0, (0.00, -0.42, 0.00), (0.11, 0.11, 9.00), 550),
]
_AIR, _FAT, _SOFT_TISSUE, _NOISE = -1000, -90, 35, 25
_FIELD_OF_VIEW = (360.0, 360.0, 200.0)
_MOST_ZOOM = 1.4


def write_cohort(
    folder: str | os.PathLike[str],
    patients: int = 8,
    shape: tuple[int, int, int] = (128, 128, 40),
    seed: int = 0,
    *,
    mixed_spacing: bool = False,
    values: tuple[int, ...] = (1, 2, 3),
    names: bool = False,
) -> Path:
    """Write int16 scans to `images/` and uint8 label maps to `labels/`, and return the folder.

    The ids are patient_000, patient_001 and so on. The classes are those of `CLASS_NAMES`. The
    first and last slices of a scan hold no organ.

    Args:
        shape: (x, y, z). Scans have between three quarters of z and z slices. The field of view is
            fixed, so this sets the spacing.
        mixed_spacing: Give each scan a voxel size of its own, with up to 1.4 times more or fewer
            voxels along each axis.
        values: What the label maps call the liver, kidneys and spleen. A fourth value gives the
            right kidney a class of its own.
        names: Also write the classes' names, to dataset.json.
    """
    if len(values) not in (3, 4) or not all(0 <= value <= 255 for value in values):
        raise UsageError(f"values must be three or four labels from 0 to 255, not {values!r}.")
    folder = Path(folder)
    for number in range(patients):
        rng = np.random.default_rng([seed, number])
        factors = _MOST_ZOOM ** rng.uniform(-1, 1, 2)[[0, 0, 1]] if mixed_spacing else 1
        x, y, z = np.rint(np.multiply(shape, factors)).astype(int).tolist()
        depth = int(rng.integers(-(-3 * z // 4), z, endpoint=True))
        image, label = _make_scan((x, y, depth), rng)
        volumes = image, np.array([0, *values, values[1]], np.uint8)[label]
        affine = np.diag([*np.divide(_FIELD_OF_VIEW, (x, y, z)), 1])
        for name, voxels in zip(("images", "labels"), volumes, strict=True):
            (folder / name).mkdir(parents=True, exist_ok=True)
            scan = Nifti1Image(voxels, affine)  # type: ignore[no-untyped-call]
            scan.to_filename(folder / name / f"patient_{number:03}.nii.gz")
    if names:
        organs = _SIDED_NAMES if len(values) == 4 else CLASS_NAMES.values()
        labels = {"background": 0, **dict(zip(organs, values, strict=True))}
        (folder / "dataset.json").write_text(json.dumps({"labels": labels}))
    return folder


def _make_scan(shape: tuple[int, int, int], rng: np.random.Generator) -> tuple[Array, Array]:
    x, y, z = np.ix_(*(np.linspace(-1, 1, size, dtype=np.float32) for size in shape))
    # Each patient has a size, and a gentle warp that makes the ellipsoids irregular.
    scale, phases = rng.uniform(0.9, 1.05), rng.uniform(0, 2 * np.pi, 2)
    x, y = (
        x / scale + 0.03 * np.sin(5 * y + 2 * z + phases[0]),
        y / scale + 0.03 * np.sin(5 * x - 2 * z + phases[1]),
    )
    body = (x / 0.9) ** 2 + (y / 0.7) ** 2
    image = np.select([body < 0.8, body < 1], [_SOFT_TISSUE, _FAT], _AIR).astype(np.float32)
    label = np.zeros(shape, np.uint8)
    for value, centre, radii, mean in _STRUCTURES:
        middle, reach = rng.normal(centre, 0.025), np.multiply(radii, rng.uniform(0.85, 1.1, 3))
        distance = sum(
            ((axis - m) / r) ** 2 for axis, m, r in zip((x, y, z), middle, reach, strict=True)
        )
        inside = (distance < 1) & (body < 0.9)
        image[inside] = mean + rng.normal(0, 8)
        label[inside] = value
    image += rng.standard_normal(shape, np.float32) * np.where(body < 1, _NOISE, 3)
    return image.round().astype(np.int16), label
