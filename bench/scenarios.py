"""Every contender and every scenario. To add one, add an entry."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from bench import dali, measure, other_tasks, ours, pipelines, tasks, writing
from bench.bare_kernel import bare_kernel
from bench.cohorts import VARIED, Swept, Varied
from bench.engines import FEW_THREADS, PROCESSES, THREADS, WORKERS, peer
from bench.job import CORES, SOFT_TISSUE, Contender, Job, Scenario, Work

_BEST = [*WORKERS, *THREADS]
# For peers that are slow to try. One whose samples cost much never gains from a single core.
_FEWER = [*WORKERS, *FEW_THREADS]
_PARALLEL = [*PROCESSES, *FEW_THREADS]
_BATCHGENERATORS = ("batchgeneratorsv2.transforms.spatial.spatial",)


def _ours(title: str, form: str | None, build: Callable = ours.stored, **fixed: Any) -> Contender:
    fixed |= {"form": form} if form else {}
    choices = {name: [value] for name, value in fixed.items()}
    return Contender(title, "ours", build, choices)


def _peer(
    title: str,
    forms: str,
    engines: list[tuple[str, int]] = _BEST,
    pipeline: Callable[[Job], Any] = pipelines.plain,
    needs: tuple[str, ...] = (),
    **choices: list[Any],
) -> Contender:
    kind = "uncompressed" if {"npy", "nii"} & set(forms.split()) else "compressed"
    needs += ("blosc2",) if "b2nd" in forms else ()
    needs += ("nnunetv2",) if "b2nd-3d" in forms else ()  # Its rule gives the layout.
    choices |= {"engine": engines} | ({"form": forms.split()} if forms else {})
    return Contender(title, kind, partial(peer, pipeline), choices, needs)


def _zarr(title: str, reader: str) -> Contender:
    return _peer(title, "zarr lz4-slices", _FEWER, needs=(reader,), reader=[reader])


def _augmenting(title: str, pipeline: Callable, needs: tuple[str, ...], compressed: str) -> dict:
    """A library on a memory map, and the same on Blosc2."""
    name = pipeline.__name__
    return {
        name: _peer(f"{title}, memory map", "npy", _PARALLEL, pipeline, needs),
        f"{name}-blosc2": _peer(f"{title}, Blosc2", compressed, _PARALLEL, pipeline, needs),
    }


OURS = {"lz4": _ours("asyncslice, lz4", "lz4"), "delta": _ours("asyncslice, delta", "delta")}
KERNEL = {"kernel": Contender("bare kernel, lz4", "bound", bare_kernel, {"form": ["lz4"]})}
MONAI = {"monai": _peer("MONAI CacheDataset", "npy", _FEWER, pipelines.monai, ("monai",))}
LOADERS = {
    "blosc2": _peer("Blosc2, DataLoader", "b2nd", WORKERS),
    "blosc2-threads": _peer("Blosc2, threads", "b2nd", THREADS),
    "npy": _peer("`.npy` memory map", "npy"),
}
FRAMEWORKS = {
    "spdl": _peer(
        "SPDL, memory map", "npy", [("SPDL", CORES), ("SPDL", 2 * CORES)], needs=("spdl",)
    ),
    "grain": _peer(
        "Grain, memory map", "npy", [("Grain", CORES), ("Grain processes", CORES)], needs=("grain",)
    ),
}
OTHER_STORAGE = {
    "nii": _peer("`.nii` memory map", "nii"),
    "tensorstore": _zarr("TensorStore", "tensorstore"),
    "zarrs": _zarr("zarrs", "zarrs"),
    "zarr": _zarr("zarr-python", "zarr"),
}
OPENCV = _augmenting("OpenCV", pipelines.opencv, (), "b2nd")
AFFINE = OPENCV | {
    "albumentations": _peer(
        "Albumentations, memory map",
        "npy",
        _PARALLEL,
        pipelines.albumentations,
        ("albumentations",),
    )
}
RECIPE = partial(_augmenting, "batchgeneratorsv2", pipelines.batchgenerators, _BATCHGENERATORS)
DALI = {
    "dali": Contender(
        "DALI on the CPU, memory map",
        "uncompressed",
        dali.Patches,
        {"form": ["npy"], "batches_at_once": [1, 4]},
        ("nvidia.dali",),
    )
}
PATCH_FILES = {"blosc2-3d": _peer("Blosc2", "b2nd-3d"), "npy": LOADERS["npy"]}
TORCHIO = {"torchio": _peer("TorchIO Queue", "npy", _FEWER, pipelines.torchio, ("torchio",))}


def _medrs(pipeline: Callable, needs: tuple[str, ...] = ()) -> dict[str, Contender]:
    needs += ("medrs",)
    return {"medrs": _peer("medrs", "nii", _PARALLEL, pipeline, needs, reader=["medrs"])}


def _task(title: str, build: Callable, form: str, *needs: str, **fixed: Any) -> Contender:
    kind = "compressed" if build is tasks.convert_plainly else "ours"
    needs += ("nibabel", "zarr")  # Imports are timed for nobody.
    return replace(_ours(title, form, build, **fixed), kind=kind, needs=needs)


def _read_once(workers: int, batch: int) -> Scenario:
    contenders = {
        "ours": _ours("asyncslice", None, ours.slow_function, num_workers=workers),
        "torch": _peer("DataLoader", "", [("DataLoader", workers)], reader=["last-volume"]),
    }
    title, work = f"40 ms loads, {workers} workers, batch {batch}", replace(IN_TURN, batch=batch)
    work = replace(work, cohort="tiny")
    return Scenario("read-once", title, work, contenders, measure.whole_epochs, 0.5, 3)


def _steady(group: str, title: str, work: Work, contenders: dict, length: float = 1) -> Scenario:
    return Scenario(group, title, work, contenders, measure.steady, length)


def _once(group: str, title: str, cohort: str, contenders: dict[str, Contender]) -> Scenario:
    return Scenario(group, title, Work(cohort), contenders, measure.once, rounds=5)


WINDOWED = Work(window=SOFT_TISSUE)
ROTATED = replace(WINDOWED, augment="affine")
PATCHES = replace(WINDOWED, batch=2, size=Swept.patch, passes=10)
IN_TURN = Work(shuffle=False, passes=1)
_COUNTS = sorted({2**power for power in range(CORES.bit_length())} | {CORES})
_convert = partial(_task, build=tasks.convert, form="nii.gz")

SCENARIOS = {
    "window": _steady(
        "loading", "float32 and a window", WINDOWED, OURS | KERNEL | LOADERS | FRAMEWORKS | MONAI
    ),
    "stored": _steady(
        "loading",
        "stored types",
        Work(),
        OURS | KERNEL | LOADERS | FRAMEWORKS | MONAI | OTHER_STORAGE,
    ),
    "small": _steady(
        "loading", "CT-128, batch 32", Work("ct128", 32), OURS | KERNEL | LOADERS | FRAMEWORKS
    ),
    "affine": _steady("augmentation", "rotate and scale", ROTATED, OURS | AFFINE | MONAI),
    "affine-crop": _steady(
        "augmentation",
        "rotate, scale, crop",
        replace(ROTATED, size=(256, 256)),
        OURS | AFFINE | MONAI,
    ),
    "nnunet": _steady(
        "augmentation",
        "nnU-Net's recipe",
        replace(WINDOWED, augment="nnunet"),
        OURS | RECIPE("b2nd"),
        length=1.5,
    ),
    "patch-nnunet": _steady(
        "patches",
        "96³, nnU-Net's recipe",
        replace(PATCHES, augment="nnunet"),
        OURS
        | RECIPE("b2nd-3d")
        | MONAI
        | TORCHIO
        | DALI
        | _medrs(pipelines.batchgenerators, _BATCHGENERATORS),
        length=2,
    ),
    "patch-crop": _steady(
        "patches",
        "96³, plain crops",
        PATCHES,
        OURS | PATCH_FILES | MONAI | TORCHIO | DALI | _medrs(pipelines.plain),
    ),
    "patch-affine": _steady(
        "patches",
        "96³, rotate and scale",
        replace(PATCHES, augment="affine"),
        OURS | RECIPE("b2nd-3d") | MONAI | DALI,
        2,
    ),
    "patch-cold": Scenario(
        "reading",
        "96³ crops, cold cache",
        replace(PATCHES, cold=True, samples=128),
        OURS | PATCH_FILES,
        measure.cold_rate,
        rounds=5,
    ),
    "patch-remote": Scenario(
        "reading", "96³ crops, HTTP, 30 ms a request", PATCHES, OURS, measure.remote, 3, rounds=3
    ),
    "waiting": _steady(
        "training", "rotate and scale, 20 ms step", replace(ROTATED, step="sleep"), OURS | OPENCV
    ),
    "gpu": _steady(
        "training",
        "rotate and scale, U-Net on CUDA",
        replace(ROTATED, step="unet"),
        OURS | OPENCV,
        2,
    ),
    "gpu-copy": _steady(
        "training", "rotate and scale, onto CUDA", replace(ROTATED, step="copy"), OURS | OPENCV
    ),
    "python": _steady(
        "training",
        "a pure-Python transform",
        Work(augment="python"),
        OURS | {"npy": _peer("`.npy` memory map", "npy", WORKERS)},
    ),
    "scaling": Scenario(
        "training",
        "rotate and scale, by workers",
        ROTATED,
        {
            f"workers-{n}": _ours(f"`num_workers={n}`", "lz4", num_workers=n, threads_per_worker=1)
            for n in _COUNTS
        }
        | {"opencv": OPENCV["opencv"]},
        measure.scaling,
    ),
    "cold": Scenario(
        "training",
        "cold first epoch, with start-up",
        Work(cold=True, passes=1),
        OURS | {"blosc2": _peer("Blosc2", "b2nd"), "npy": LOADERS["npy"]},
        measure.first_epoch,
        rounds=5,
    ),
    "remote": Scenario(
        "training",
        "HTTP, 30 ms a request",
        Work(),
        {
            **OURS,
            "zarr": _peer(
                "zarr-python, reads gathered",
                "lz4-slices",
                [("DataLoader", CORES), ("DataLoader", 4 * CORES)],
                needs=("zarr", "obstore"),
                reader=["zarr"],
            ),
        },
        measure.remote,
        length=2,
        rounds=5,
    ),
    "study": _steady(
        "growth",
        "float32 and a window",
        WINDOWED,
        {
            "lz4": _ours("8 patients", "lz4"),
            "classes": _ours("with `classes=`", "lz4", ours.mapped_classes),
            "concat": _ours("`concat` of 8", "lz4", ours.concatenated),
            "many": _ours("80 patients", "lz4", cohort="many"),
        },
        length=2,
    ),
    "depth": _steady(
        "growth",
        "96³, nnU-Net's recipe",
        replace(PATCHES, augment="nnunet"),
        {
            "pair": _ours("120 slices deep", "lz4", cohort="pair"),
            "deep": _ours("1,200 slices deep", "lz4", cohort="deep"),
        },
    ),
    "opening": _once(
        "growth",
        "opening stores",
        "many",
        {f"stores-{n}": _task(f"{n}", tasks.open_stores, "lz4", stores=n) for n in (1, 10)},
    ),
    "catalog": _once(
        "growth",
        "2 million slices",
        "tiny",
        {
            "open": _task("opening", tasks.open_stores, "catalog", stores=1),
            "exact": _task("first shuffled batch", tasks.plan_epoch, "catalog", shuffle="exact"),
        },
    ),
    "discovery": _once(
        "growth",
        "finding DICOM series",
        "files",
        {
            "files": _task("300 files", tasks.discover, "dicom", "pydicom"),
            "more": _task("3,000 files", tasks.discover, "dicom", "pydicom", cohort="files-x10"),
        },
    ),
    "convert": _once(
        "conversion",
        "CT-512 from `.nii.gz`",
        "ct512",
        {
            "lz4": _convert("asyncslice, lz4", compression="lz4"),
            "delta": _convert("asyncslice, delta", compression="delta"),
        },
    ),
    "convert-one-core": _once(
        "conversion",
        "the same on one core",
        "ct512",
        {
            "lz4": _convert("asyncslice, lz4", compression="lz4", cores=1),
            "delta": _convert("asyncslice, delta", compression="delta", cores=1),
            "plain": _task("nibabel and zarr", tasks.convert_plainly, "nii.gz", cores=1),
        },
    ),
    "dicom": _once(
        "conversion",
        "300 DICOM slices",
        "series",
        {
            "lz4": _task("asyncslice, lz4", tasks.convert, "dicom", "pydicom", compression="lz4"),
            "plain": _task("SimpleITK and zarr", tasks.convert_plainly, "dicom", "SimpleITK"),
        },
    ),
    "read-once-4x1": _read_once(workers=4, batch=1),
    "read-once-8x5": _read_once(workers=8, batch=5),
    "unconverted": Scenario(
        "read-once",
        "CT-512's `.nii.gz`",
        IN_TURN,
        {
            "ours": _ours("asyncslice", "nii.gz", ours.unconverted),
            "torch": _peer("DataLoader", "nii.gz", WORKERS, reader=["last-volume"]),
        },
        measure.whole_epochs,
        rounds=3,
    ),
    "mixing": Scenario(
        "mixing",
        "shuffling",
        Work(),
        {
            f"window-{n}": _ours(f"window of {n}" if n else "exact", None, tasks.mixing, window=n)
            for n in (2, 4, 8, 16, 32, 0)
        },
        measure.untimed,
        rounds=1,
    ),
}


def _varied(name: str, title: str, size: tuple[int, ...], batch: int) -> Scenario:
    """A headline scenario on real scans. Their shapes differ, so every sample is a crop."""
    like = SCENARIOS[name]
    # One window must leave both CT and MR unclipped.
    work = replace(like.work, cohort=VARIED, window=(-1000, 1600), size=size, batch=batch)
    # SPDL and Grain only run the memory map's code, and the bare kernel makes no crops.
    left_out = KERNEL | FRAMEWORKS
    contenders = {key: each for key, each in like.contenders.items() if key not in left_out}
    group = "varied-patches" if len(size) == 3 else "varied-slices"
    return replace(like, group=group, title=title, work=work, contenders=contenders)


_varied_patch = partial(_varied, size=Varied.patch, batch=2)
_varied_slice = partial(_varied, size=Varied.least[1:], batch=32)
SCENARIOS |= {
    "varied-patch-nnunet": _varied_patch("patch-nnunet", "patches, nnU-Net's recipe"),
    "varied-patch-crop": _varied_patch("patch-crop", "patches, plain crops"),
    "varied-patch-affine": _varied_patch("patch-affine", "patches, rotate and scale"),
    "varied-window": _varied_slice("window", "slices, plain crops"),
    "varied-affine": _varied_slice("affine-crop", "slices, rotate and scale"),
    "varied-nnunet": _varied_slice("nnunet", "slices, nnU-Net's recipe"),
}
SCENARIOS |= other_tasks.SCENARIOS | writing.SCENARIOS
