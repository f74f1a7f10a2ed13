"""How each contender's copy of a cohort is written."""

import dataclasses
import shutil
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from bench.cohorts import FIELDS, STORES, Cohort


def prepare(cohort: Cohort, form: str) -> None:
    """Write a copy, unless it is there."""
    if not is_prepared(cohort, form):
        print(f"Writing {cohort.folder.name} as {form}", flush=True)
        shutil.rmtree(cohort.folder / form, ignore_errors=True)
        cohort.folder.mkdir(exist_ok=True)
        _WRITERS[form](cohort, form)
        (cohort.folder / f"{form}.done").touch()


def is_prepared(cohort: Cohort, form: str) -> bool:
    return (cohort.folder / f"{form}.done").exists()


def forget_stores(data: Path) -> None:
    for form in (*STORES, "catalog"):
        for done in data.glob(f"*/{form}.done"):
            done.unlink()


def _each(
    write: Callable[[Cohort, int, np.ndarray, Path], None],
    cohort: Cohort,
    form: str,
    padded: bool = True,
) -> None:
    for field in FIELDS:
        (cohort.folder / form / FIELDS[field]).mkdir(parents=True)
        for patient in range(cohort.patients):
            volume = cohort.volume(field, patient)
            if padded:
                volume = _padded(volume, cohort.sides(patient))
            write(cohort, patient, volume, cohort.path(form, field, patient))


def _padded(volume: np.ndarray, sides: tuple[int, ...]) -> np.ndarray:
    after = np.subtract(sides, volume.shape)
    return np.pad(volume, [(0, more) for more in after], constant_values=volume.min())


def _nifti(cohort: Cohort, patient: int, volume: np.ndarray, path: Path) -> None:
    import nibabel as nib

    nib.save(nib.Nifti1Image(volume.T, cohort.affine(patient), dtype=volume.dtype), path)


def _zarr(cohort: Cohort, patient: int, volume: np.ndarray, path: Path) -> None:
    """The lz4 store's codec, but a file per slice: no shard index to read, and no checksum."""
    import zarr

    codec = zarr.codecs.BloscCodec(cname="lz4", clevel=9, shuffle="shuffle")
    zarr.create_array(path, data=volume, chunks=(1, *volume.shape[1:]), compressors=codec)


def _blosc2(patches: bool, cohort: Cohort, patient: int, volume: np.ndarray, path: Path) -> None:
    """As nnU-Net saves a case: LZ4HC, blocks of 128 KiB, and shuffled if that is smaller."""
    import blosc2

    _, height, width = volume.shape
    if patches:
        from nnunetv2.training.dataloading.nnunet_dataset import comp_blosc2_params

        blocks, chunks = comp_blosc2_params((1, *volume.shape), cohort.patch)
        layout = {"chunks": tuple(map(int, chunks[1:])), "blocks": tuple(map(int, blocks[1:]))}
    else:  # Its blocks are tiles. Bands of whole rows are copied out more quickly.
        rows = min(height, 128 * 1024 // (width * volume.itemsize))
        layout = {"chunks": (1, height, width), "blocks": (1, rows, width)}
    choices = [
        {"codec": blosc2.Codec.LZ4HC, "clevel": 5, "filters": [choice]}
        for choice in (blosc2.Filter.NOFILTER, blosc2.Filter.SHUFFLE)
    ]
    slab = volume[len(volume) // 2 :][: layout["blocks"][0]]
    best = min(
        choices, key=lambda cparams: blosc2.asarray(slab, cparams=cparams, **layout).schunk.cbytes
    )
    blosc2.asarray(volume, urlpath=str(path), cparams=best, **layout)


def _store(cohort: Cohort, form: str) -> None:
    import asyncslice

    with tempfile.TemporaryDirectory(dir=cohort.folder.parent) as folder:
        scratch = dataclasses.replace(cohort, folder=Path(folder))
        _each(_nifti, scratch, "nii", padded=False)
        asyncslice.convert(scratch.folder / "nii", cohort.folder / form, **STORES[form])


def _catalog(cohort: Cohort, form: str) -> None:
    """A real catalog of 10,000 patients of 200 slices, who all share one patient's files."""
    from asyncslice.store.catalog import CATALOG_KEY, encode_catalog
    from asyncslice.store.store import locate, open_store

    single = dataclasses.replace(cohort, patients=1, depth=200)
    _store(single, "none")
    store = (cohort.folder / "none").rename(cohort.folder / form)
    catalog = open_store(locate(store)).catalog
    record = catalog.record(0)
    records = [dataclasses.replace(record, id=f"p{number:05}") for number in range(10_000)]
    (store / CATALOG_KEY).write_bytes(encode_catalog(catalog.settings, records))


def _dicom(cohort: Cohort, form: str) -> None:
    """A classic CT series per patient, a file per slice, uncompressed and with its axes as RAS."""
    from pydicom import Dataset, uid

    x, y, step = cohort.spacing
    for patient, name in enumerate(cohort.ids):
        (folder := cohort.folder / form / name).mkdir(parents=True)
        file = Dataset()
        file.SOPClassUID, file.Modality, file.PatientID = uid.CTImageStorage, "CT", name
        for tag in ("StudyInstanceUID", "SeriesInstanceUID", "FrameOfReferenceUID"):
            setattr(file, tag, uid.generate_uid())
        file.ImageOrientationPatient, file.PixelSpacing = [-1, 0, 0, 0, -1, 0], [y, x]
        file.RescaleSlope, file.RescaleIntercept = 1, 0
        for z in range(cohort.depth):
            file.set_pixel_data(cohort.slice("image", patient, z), "MONOCHROME2", 16)
            file.ImagePositionPatient, file.InstanceNumber = [0, 0, round(z * step, 4)], z + 1
            file.save_as(folder / f"{z:04}.dcm", enforce_file_format=True)


_WRITERS: dict[str, Callable[[Cohort, str], None]] = {
    **dict.fromkeys(STORES, _store),
    "nii": partial(_each, _nifti),
    "nii.gz": partial(_each, _nifti),
    "npy": partial(_each, lambda cohort, patient, volume, path: np.save(path, volume)),
    "zarr": partial(_each, _zarr),
    "b2nd": partial(_each, partial(_blosc2, False)),
    "b2nd-3d": partial(_each, partial(_blosc2, True)),
    "dicom": _dicom,
    "catalog": _catalog,
}
