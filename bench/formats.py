"""A cohort in each contender's format, written once into the work folder."""

import hashlib
import json
import shutil
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path

import nibabel as nib
import numpy as np

import asyncslice
from asyncslice.discovery import Case, discover
from bench.job import FOLDERS, Cohort

# Every other format, and the equality check's answers, come from this one.
SCANS = "nii.gz"


def open_cohort(source: Path, work: Path) -> Cohort:
    """The benchmark's own copy of a source. A changed source gets a new folder."""
    cases = [_first_files(case) for case in discover(source).cases]
    paths = [path for case in cases for path in case.values()]
    stamps = [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in paths]
    name = source.resolve().name
    folder = work.resolve() / f"{name}-{hashlib.sha256(repr(stamps).encode()).hexdigest()[:8]}"
    if not (folder / "cohort.json").exists():
        print(f"Copying {source} to {folder}", flush=True)
        shutil.rmtree(folder, ignore_errors=True)
        _copy_scans(cases, Cohort(name, folder, {}, (0, 0), {}))
    saved = json.loads((folder / "cohort.json").read_text())
    return Cohort(name, folder, saved["depths"], tuple(saved["shape"]), saved["dtypes"])


def prepare(cohort: Cohort, form: str) -> None:
    done = cohort.folder / f"{form}.done"
    if form != SCANS and not done.exists():
        print(f"Writing {cohort.name} as {form}", flush=True)
        shutil.rmtree(cohort.folder / form, ignore_errors=True)
        _WRITERS[form](cohort, form)
        done.touch()


def read_scan(cohort: Cohort, patient: str, name: str) -> np.ndarray:
    """A (Z, H, W) volume, as nibabel reads it."""
    return np.asanyarray(nib.load(cohort.path(SCANS, patient, name)).dataobj).T


def _first_files(case: Case) -> dict[str, Path]:
    labels = [source.files[0] for source in case.fields.values() if source.is_label]
    return {
        name: Path(path) for name, path in zip(FOLDERS, [case.reference, *labels], strict=False)
    }


def _copy_scans(cases: list[dict[str, Path]], cohort: Cohort) -> None:
    """Keep the patients of the commonest slice shape and types: peers can only stack those."""
    depths, kinds = {}, {}
    for number, case in enumerate(cases):
        patient = f"p{number:04}"
        scans = {
            name: _copy_scan(path, cohort.path(SCANS, patient, name)) for name, path in case.items()
        }
        width, height, depths[patient] = scans["image"].shape
        dtypes = tuple((name, scan.get_data_dtype().name) for name, scan in scans.items())
        kinds[patient] = (height, width), dtypes
    shape, dtypes = commonest = Counter(kinds.values()).most_common(1)[0][0]
    for patient, case in zip(kinds, cases, strict=True):
        if kinds[patient] != commonest:
            print(f"Leaving out {case['image']}: it has {kinds[patient]}, most have {commonest}.")
            del depths[patient]
            for name in case:
                cohort.path(SCANS, patient, name).unlink()
    description = {"depths": depths, "shape": shape, "dtypes": dict(dtypes)}
    (cohort.folder / "cohort.json").write_text(json.dumps(description))


def _copy_scan(source: Path, target: Path) -> nib.Nifti1Image:
    """Copy as 3D, RAS and unscaled, so that no peer has to turn or scale voxels as it reads."""
    target.parent.mkdir(parents=True, exist_ok=True)
    scan = nib.load(source)
    dtype, scaled = scan.get_data_dtype(), (scan.dataobj.slope, scan.dataobj.inter) != (1, 0)
    plain = scan.ndim == 3 and nib.aff2axcodes(scan.affine) == tuple("RAS") and not scaled
    if plain and dtype.isnative and source.name.endswith(".nii.gz"):
        shutil.copyfile(source, target)
    else:
        scan = nib.as_closest_canonical(scan)
        voxels = np.asanyarray(scan.dataobj).reshape(*scan.shape[:3], -1)[..., 0]
        if scaled:
            dtype = np.dtype("i2" if np.array_equal(voxels, voxels.astype("i2")) else "f4")
        voxels = voxels.astype(dtype.newbyteorder("="))
        nib.save(nib.Nifti1Image(voxels, scan.affine, dtype=voxels.dtype), target)
    return nib.load(target)


def _write_store(compression: str, cohort: Cohort, form: str) -> None:
    asyncslice.convert(cohort.folder / SCANS, cohort.folder / form, compression=compression)


def _write_each(write: Callable[[np.ndarray, Path], None], cohort: Cohort, form: str) -> None:
    for patient in cohort.depths:
        for name in cohort.dtypes:
            path = cohort.path(form, patient, name)
            path.parent.mkdir(parents=True, exist_ok=True)
            write(np.ascontiguousarray(read_scan(cohort, patient, name)), path)


def _write_nii(volume: np.ndarray, path: Path) -> None:
    nib.save(nib.Nifti1Image(volume.T, np.eye(4), dtype=volume.dtype), path)


def _write_zarr(volume: np.ndarray, path: Path) -> None:
    """The store's codec, but a file per slice: no shard index to read, and no checksum."""
    import zarr

    codec = zarr.codecs.BloscCodec(cname="lz4", clevel=9, shuffle="shuffle")
    zarr.create_array(path, data=volume, chunks=(1, *volume.shape[1:]), compressors=codec)


def _write_blosc2(codec: str, level: int, volume: np.ndarray, path: Path) -> None:
    """As nnU-Net does for 2D: a chunk per slice, blocks up to 128 KiB, the filter that is smaller.

    Its blocks are tiles. These are bands of whole rows, which Blosc2 copies out more quickly.
    """
    import blosc2

    _, height, width = volume.shape
    rows = max(min(height, 128 * 1024 // (width * volume.itemsize)), 1)
    layout = {"chunks": (1, height, width), "blocks": (1, rows, width)}
    choices = [
        {"codec": blosc2.Codec[codec], "clevel": level, "filters": [one]}
        for one in (blosc2.Filter.NOFILTER, blosc2.Filter.SHUFFLE)
    ]
    middle = volume[len(volume) // 2][np.newaxis]
    best = min(choices, key=lambda one: blosc2.asarray(middle, cparams=one, **layout).schunk.cbytes)
    blosc2.asarray(volume, urlpath=str(path), cparams=best, **layout)


_WRITERS: dict[str, Callable[[Cohort, str], None]] = {
    "store": partial(_write_store, "lz4"),
    "store-none": partial(_write_store, "none"),
    "nii": partial(_write_each, _write_nii),
    "npy": partial(_write_each, lambda volume, path: np.save(path, volume)),
    "zarr-unsharded": partial(_write_each, _write_zarr),
    "b2nd-lz4hc": partial(_write_each, partial(_write_blosc2, "LZ4HC", 5)),
    "b2nd-lz4": partial(_write_each, partial(_write_blosc2, "LZ4", 9)),
}
