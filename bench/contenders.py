"""Who takes part, and the settings that are searched for each."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from bench import frameworks, limits, loaders, readers
from bench.job import Job

CORES = len(os.sched_getaffinity(0))
_WORKERS = tuple(dict.fromkeys((CORES, 0, CORES - 1, 2 * CORES)))
_OURS = ("asyncslice.loader.loader",)
_ZARR = {
    "workers": _WORKERS,
    "format": ("zarr-unsharded", "store"),
    "gather": (True, False),
    "torch threads": (1, None),
}


@dataclass(frozen=True)
class Contender:
    """
    Attributes:
        kind: Ours, a bound, or a peer on compressed or uncompressed data.
        build: Makes something with a length that yields an epoch's batches on each iteration.
        imports: Modules to import before the clock starts.
        choices: By setting, the values to search. The search starts from the first of each.
        bursts: It loads whole volumes now and then, so only whole epochs tell its rate.
        warm_up: The seconds it needs to reach its steady state, if more than others do.
        cohort: The cohort that it reads, if not its scenario's.
    """

    title: str
    kind: Literal["asyncslice", "bound", "compressed", "uncompressed"]
    build: Callable[[Job], Any]
    imports: tuple[str, ...]
    choices: dict[str, tuple[Any, ...]]
    bursts: bool = False
    warm_up: float = 0
    cohort: str | None = None


def _ours(title: str, form: str, **options: Any) -> Contender:
    build = loaders.asyncslice_store
    return Contender(title, "asyncslice", build, _OURS, {"format": (form,)}, **options)


def _over(reader: Callable[[Job], readers.Reader]) -> Callable[[Job], Any]:
    return partial(loaders.dataloader, reader)


CONTENDERS = {
    "asyncslice": _ours("asyncslice", "store"),
    "asyncslice-none": _ours("asyncslice, --compression none", "store-none"),
    "asyncslice-large": _ours("asyncslice, large cohort", "store", cohort="large"),
    "asyncslice-nifti": Contender(
        "asyncslice, from_nifti",
        "asyncslice",
        loaders.asyncslice_nifti,
        (*_OURS, "asyncslice.sources.files"),
        {"format": ("nii.gz",)},
        bursts=True,
    ),
    "asyncslice-function": Contender(
        "asyncslice", "asyncslice", loaders.asyncslice_function, _OURS, {}, bursts=True
    ),
    "limit": Contender(
        "Limit: pread, CRC and decode",
        "bound",
        limits.Decoding,
        ("numcodecs", "google_crc32c"),
        {"format": ("store",)},
    ),
    "copy": Contender(
        "Threads copying a memory map",
        "bound",
        limits.Copying,
        (),
        {"threads": (CORES, 2 * CORES, 4 * CORES), "format": ("npy",)},
    ),
    "blosc2": Contender(
        "DataLoader, Blosc2",
        "compressed",
        _over(readers.blosc2),
        ("blosc2",),
        {
            "workers": _WORKERS,
            "format": ("b2nd-lz4hc", "b2nd-lz4"),
            "mmap": (True, False),
            "torch threads": (None, 1),
            "threads": (1, CORES),
        },
    ),
    "tensorstore": Contender(
        "DataLoader, TensorStore",
        "compressed",
        _over(readers.tensorstore),
        ("tensorstore",),
        _ZARR | {"format": ("store", "zarr-unsharded"), "threads": (None, 1)},
    ),
    "zarrs": Contender(
        "DataLoader, zarrs",
        "compressed",
        _over(readers.zarrs),
        ("zarr", "zarrs"),
        _ZARR | {"threads": (1, None)},
    ),
    "zarr": Contender(
        "DataLoader, zarr-python",
        "compressed",
        _over(readers.zarr_python),
        ("zarr",),
        _ZARR | {"threads": (1, None)},
    ),
    "zarr-store": Contender(
        "DataLoader, zarr-python on asyncslice's store",
        "compressed",
        _over(readers.zarr_python),
        ("zarr",),
        _ZARR | {"format": ("store",), "threads": (1, None)},
    ),
    "nii.gz": Contender(
        "DataLoader, nibabel .nii.gz",
        "compressed",
        _over(readers.nibabel_gzip),
        ("nibabel", "indexed_gzip"),
        {"workers": (CORES, 0), "format": ("nii.gz",)},
        warm_up=6,  # Each worker inflates each file once, to index it.
    ),
    "nii": Contender(
        "DataLoader, nibabel .nii",
        "uncompressed",
        _over(readers.nibabel_plain),
        ("nibabel",),
        {"workers": _WORKERS, "format": ("nii",)},
    ),
    "npy": Contender(
        "DataLoader, .npy memory map",
        "uncompressed",
        _over(readers.npy),
        (),
        {"workers": _WORKERS, "format": ("npy",)},
    ),
    "monai": Contender(
        "MONAI CacheDataset",
        "uncompressed",
        frameworks.monai_cache,
        ("monai",),
        {"workers": (CORES, 0), "slices per volume": (4, 16), "format": ("npy",)},
    ),
    "torchio": Contender(
        "TorchIO Queue",
        "uncompressed",
        frameworks.torchio_queue,
        ("torchio",),
        {"workers": (0, CORES), "slices per volume": (32, 128), "format": ("npy",)},
        bursts=True,
    ),
    "last-volume": Contender(
        "DataLoader, one cached volume per worker",
        "compressed",
        loaders.last_volume_nifti,
        ("bench.formats",),
        {"workers": _WORKERS, "format": ("nii.gz",)},
        bursts=True,
    ),
    "last-volume-function": Contender(
        "DataLoader", "uncompressed", loaders.last_volume_function, (), {}, bursts=True
    ),
}
