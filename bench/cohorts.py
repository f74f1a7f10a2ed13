"""The cohorts that scenarios read: one CT swept into many patients, or real scans as they are."""

import json
import time
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import ClassVar

import numpy as np

FIELDS = {"image": "images", "label": "labels"}
# The options of each store. Other Zarr readers are quickest where a chunk is a whole slice.
STORES = {
    **{name: {"compression": name} for name in ("lz4", "delta", "none")},
    "lz4-slices": {"compression": "lz4", "chunks": "slice"},
}
VARIED = "varied"
# Patients, their slices, and whether a slice is the scan's centre at every second voxel.
SIZES = {
    "ct512": (8, 120, False),
    "ct128": (8, 120, True),
    "many": (80, 120, False),
    "pair": (2, 120, False),
    "deep": (2, 1200, False),
    "tiny": (8, 5, True),
    "series": (1, 300, False),
    "files": (1, 300, True),
    "files-x10": (10, 300, True),
}


@dataclass(frozen=True)
class Cohort:
    """Patients with an int16 image and a uint8 label map, and the paths of their copies."""

    folder: Path
    patients: int
    patch: ClassVar[tuple[int, int, int]]

    @property
    def ids(self) -> list[str]:
        return [f"p{patient:03}" for patient in range(self.patients)]

    @cached_property
    def slices(self) -> list[tuple[int, int]]:
        """Every (patient, slice), in a dataset's order."""
        return [(p, z) for p in range(self.patients) for z in range(self.depth_of(p))]

    def depth_of(self, patient: int) -> int:
        raise NotImplementedError

    def sides(self, patient: int) -> tuple[int, ...]:
        """The shape of the peers' copies."""
        raise NotImplementedError

    def affine(self, patient: int) -> np.ndarray:
        raise NotImplementedError

    def volume(self, field: str, patient: int) -> np.ndarray:
        """The right answer, which comes from none of the copies."""
        raise NotImplementedError

    def originals(self, field: str) -> list[np.ndarray]:
        """The (Z, H, W) scans that the cohort is made from."""
        raise NotImplementedError

    def path(self, form: str, field: str, patient: int) -> Path:
        if form in STORES:
            return self.folder / form / f"p{patient:03}" / field / "0"
        return self.folder / form / FIELDS[field] / f"p{patient:03}.{form.partition('-')[0]}"

    def files(self, form: str) -> list[Path]:
        return [path for path in (self.folder / form).rglob("*") if path.is_file()]


@dataclass(frozen=True)
class Swept(Cohort):
    """Patients who sweep up and down through one CT, each sweep shifted in its plane.

    So slices differ, yet compress as real CT does. They are of no use for training.
    """

    depth: int
    small: bool
    patch = (96, 96, 96)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.real("image").shape[1:]

    @property
    def spacing(self) -> list[float]:
        """In millimetres along x, y and z."""
        x, y, z = json.loads((self.folder.parent / "spacing.json").read_text())
        return [2 * x, 2 * y, z] if self.small else [x, y, z]

    def real(self, field: str) -> np.ndarray:
        voxels = _load(self.folder.parent / f"{field}.npy")
        height, width = (side // 4 for side in voxels.shape[1:])
        return voxels[:, height : 3 * height : 2, width : 3 * width : 2] if self.small else voxels

    def slice(self, field: str, patient: int, z: int) -> np.ndarray:
        real = self.real(field)
        sweep, position = divmod(z, len(real))
        return np.roll(real[~position if sweep % 2 else position], (patient, sweep), (0, 1))

    def depth_of(self, patient: int) -> int:
        return self.depth

    def sides(self, patient: int) -> tuple[int, ...]:
        return self.depth, *self.shape

    def affine(self, patient: int) -> np.ndarray:
        return np.diag([*self.spacing, 1])

    def volume(self, field: str, patient: int) -> np.ndarray:
        return np.stack([self.slice(field, patient, z) for z in range(self.depth)])

    def originals(self, field: str) -> list[np.ndarray]:
        return [self.real(field)]


@dataclass(frozen=True)
class Varied(Cohort):
    """Real scans, each with its own shape and spacing.

    The peers' copies are padded to `least` beforehand, so that only asyncslice pads as it reads.
    """

    shapes: tuple[tuple[int, int, int], ...]
    spacings: tuple[tuple[float, float, float], ...]
    data: Path
    patch = (32, 96, 96)
    least = (32, 128, 128)

    def depth_of(self, patient: int) -> int:
        return self.shapes[patient][0]

    def sides(self, patient: int) -> tuple[int, ...]:
        return tuple(map(max, self.shapes[patient], self.least))

    def affine(self, patient: int) -> np.ndarray:
        return np.diag([*self.spacings[patient], 1])

    def volume(self, field: str, patient: int) -> np.ndarray:
        return _load(self.data / f"{field}-{patient}.npy")

    def originals(self, field: str) -> list[np.ndarray]:
        return [self.volume(field, patient) for patient in range(self.patients)]


def open_cohort(data: Path, name: str) -> Cohort:
    if name != VARIED:
        return Swept(data / name, *SIZES[name])
    scans = json.loads((data / "scans" / "scans.json").read_text())
    shapes, spacings = (tuple(map(tuple, column)) for column in zip(*scans, strict=True))
    return Varied(data / name, len(scans), shapes, spacings, data / "scans")


def keep_scan(data: Path, ct: Path, labels: Path) -> None:
    """Start a data folder with the CT that its swept cohorts are made from."""
    volumes, spacing = _read_pair(ct, labels)
    if data.exists() and any(data.iterdir()):
        raise SystemExit(f"{data} is not empty. Leave out --scan, or choose another --data.")
    data.mkdir(parents=True, exist_ok=True)
    for field, volume in zip(FIELDS, volumes, strict=True):
        np.save(data / f"{field}.npy", volume)
    (data / "spacing.json").write_text(json.dumps(spacing))


def keep_varied(data: Path, pairs: list[tuple[Path, Path]]) -> None:
    """Add the scans of the varied cohort to a data folder."""
    if has_varied(data):
        raise SystemExit(
            f"{data} has its varied scans. Leave out --varied, or choose another --data."
        )
    (folder := data / "scans").mkdir(exist_ok=True)
    scans, used = [], 0
    for patient, pair in enumerate(pairs):
        (image, label), spacing = _read_pair(*pair)
        # Each scan's classes get values of their own, so the check knows whose tissue they mark.
        classes = np.union1d(label, [0])
        if (last := used + len(classes) - 1) > 255:
            raise SystemExit(f"The scans up to {pair[1]} have over 255 classes in all. Give fewer.")
        label = np.where(label, np.searchsorted(classes, label) + used, 0).astype(np.uint8)
        for field, volume in zip(FIELDS, (image, label), strict=True):
            np.save(folder / f"{field}-{patient}.npy", volume)
        scans.append((image.shape, spacing))
        used = last
    (folder / "scans.json").write_text(json.dumps(scans))


def has_varied(data: Path) -> bool:
    return (data / "scans" / "scans.json").exists()


def slow_load(volumes: dict[str, np.ndarray], patient: str) -> dict[str, np.ndarray]:
    """A stand-in for loading a patient from a slow disk."""
    time.sleep(0.04)
    return {field: stack[int(patient[1:])] for field, stack in volumes.items()}


def _read_pair(image: Path, labels: Path) -> tuple[list[np.ndarray], list[float]]:
    """Return both NIfTI files' (Z, H, W) voxels, and the image's spacing along x, y and z."""
    import nibabel as nib

    scans = [nib.as_closest_canonical(nib.load(path)) for path in (image, labels)]
    if scans[0].ndim != 3 or scans[0].shape != scans[1].shape:
        raise SystemExit(f"{image} needs one 3D grid, not {scans[0].shape} and {scans[1].shape}.")
    volumes = []
    for path, scan, dtype in zip((image, labels), scans, ("int16", "uint8"), strict=True):
        voxels = np.asarray(scan.dataobj).T
        volumes.append(voxels.astype(dtype, order="C"))
        if not np.array_equal(volumes[-1], voxels):
            raise SystemExit(f"{path} has values that {dtype} cannot hold. Choose another scan.")
    return volumes, scans[0].header["pixdim"][1:4].tolist()


_load = cache(np.load)
