"""The workloads, and who runs each."""

from dataclasses import dataclass

from bench.job import Workload


@dataclass(frozen=True)
class Scenario:
    title: str
    workload: Workload
    contenders: tuple[str, ...]
    cohort: str = "main"
    counts_loads: bool = False


_COMPRESSED = ("blosc2", "tensorstore", "zarrs", "zarr")
_UNCOMPRESSED = ("nii", "npy", "monai", "torchio")
_QUICKEST = ("blosc2", "tensorstore", "npy")

SCENARIOS = {
    "stored": Scenario(
        "Stored dtypes",
        Workload(),
        ("asyncslice", "limit", *_COMPRESSED, "zarr-store", "nii.gz", *_UNCOMPRESSED, "copy"),
    ),
    "window": Scenario(
        "float32 and a CT window",
        Workload(window=(-160, 240)),
        ("asyncslice", *_COMPRESSED, "npy"),
    ),
    "small": Scenario(
        "Small slices",
        Workload(batch_size=32),
        ("asyncslice", "limit", *_COMPRESSED, "npy"),
        cohort="small",
    ),
    "uncompressed": Scenario("No compression", Workload(), ("asyncslice-none", "npy", "copy")),
    "cold": Scenario(
        "Cold cache",
        Workload(cold=True),
        ("asyncslice", "asyncslice-none", *_COMPRESSED, "npy", "copy"),
    ),
    "transform": Scenario(
        "A 1 ms Python transform, shuffled",
        Workload(transform_seconds=0.001),
        ("asyncslice", *_QUICKEST),
    ),
    "transform-unshuffled": Scenario(
        "A 1 ms Python transform, unshuffled",
        Workload(transform_seconds=0.001, shuffle=False),
        ("asyncslice", *_QUICKEST),
    ),
    "step": Scenario(
        "A training step of 20 ms", Workload(step_seconds=0.02), ("asyncslice", "blosc2", "npy")
    ),
    "large": Scenario("More patients", Workload(), ("asyncslice", "asyncslice-large")),
    "nifti": Scenario(
        "Unconverted .nii.gz, unshuffled",
        Workload(shuffle=False),
        ("asyncslice-nifti", "last-volume"),
        counts_loads=True,
    ),
}
