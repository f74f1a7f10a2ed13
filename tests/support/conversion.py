"""Writing scans with nibabel, and reading stores back, for the converter's tests."""

import contextlib
import io
import json
from dataclasses import dataclass
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from google_crc32c import value as crc32c

from asyncslice.cli import main
from asyncslice.store.store import locate, open_store

CHECKOUT = Path(__file__).resolve().parents[2]
REAL = CHECKOUT.parent / "shared" / "data" / "real"
needs_real_scans = pytest.mark.skipif(not REAL.is_dir(), reason=f"the real scans are not at {REAL}")
SHAPE = (6, 5, 4)
AFFINE = np.array([[1.5, 0, 0, -7], [0, 2, 0, 11], [0, 0, 2.5, 3], [0, 0, 0, 1]])


def noise(shape=SHAPE, dtype="int16", seed=0, high=100):
    return np.random.default_rng(seed).integers(0, high, shape).astype(dtype)


def classes(shape=SHAPE, seed=0):
    return noise(shape, "uint8", seed, high=4)


def save(path, voxels=None, affine=AFFINE, kind=nib.Nifti1Image):
    """Write a scan. By default its voxels follow from its name, so that no two are equal."""
    if voxels is None:
        voxels = classes(seed=list("/".join(path.parts[-2:]).encode()))
    path.parent.mkdir(parents=True, exist_ok=True)
    nib.save(kind(voxels, affine, dtype=voxels.dtype), path)
    return path


def save_all(root, names):
    for name in names.split():
        save(root / name)
    return root


def save_pairs(root, count=3, shape=SHAPE):
    for number in range(count):
        save(root / f"images/p{number}.nii.gz", noise(shape, seed=number))
        save(root / f"labels/p{number}.nii.gz", classes(shape, seed=number))
    return root


def edit_header(path, **values):
    """Set fields of an uncompressed NIfTI-1 file, which nibabel would correct while saving."""
    data = path.read_bytes()
    header = nib.Nifti1Header(data[:348], check=False)
    for name, value in values.items():
        header[name] = value
    path.write_bytes(header.binaryblock + data[348:])
    return path


def canonical(path):
    """nibabel's values of a file, as (c, z, y, x) in RAS."""
    values = nib.as_closest_canonical(nib.load(path, mmap=False)).get_fdata()
    return values.reshape(*values.shape[:3], -1).T


def catalog(store):
    return open_store(locate(store)).catalog


def write_catalog(store, change):
    """Let `change` edit the catalog's parsed lines, and give the result a right checksum."""
    *lines, _ = map(json.loads, (store / "catalog.jsonl").read_bytes().splitlines())
    change(lines)
    body = "".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines).encode()
    (store / "catalog.jsonl").write_bytes(body + b'{"crc32c":"%08x"}\n' % crc32c(body))


def record(store, patient=None):
    found = catalog(store)
    return found.record(0 if patient is None else found.patients.index(patient))


def slices(store, patient=None, field="image", plane=None):
    """A field's scaled (c, slices, height, width) values, read as the loader reads them."""
    opened, entry = open_store(locate(store)), record(store, patient)
    plane = plane or opened.catalog.settings.planes[0]
    stored, reader = entry.fields[field], opened.reader(entry, field, plane)
    voxels = np.stack([reader.read(position) for position in range(reader.shape[1])], axis=1)
    return voxels.astype(np.float64) * stored.slope + stored.intercept


def assert_holds_pairs(store, source):
    ids = sorted(path.name.removesuffix(".nii.gz") for path in (source / "images").iterdir())
    assert catalog(store).patients == ids
    for patient in ids:
        for field in ("image", "label"):
            expected = canonical(source / f"{field}s/{patient}.nii.gz")
            np.testing.assert_array_equal(slices(store, patient, field), expected)


def snapshot(folder):
    """Every file's content, to show that nothing was touched."""
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@dataclass
class Result:
    status: int
    out: str
    err: str


def command(*arguments):
    """Run `asyncslice` in this process."""
    out, err = io.StringIO(), io.StringIO()
    with (
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
        pytest.raises(SystemExit) as ending,
    ):
        main([str(argument) for argument in arguments])
    return Result(ending.value.code, out.getvalue(), err.getvalue())
