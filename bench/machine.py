"""Asking Linux about processes, the page cache and the hardware."""

import ctypes
import mmap
import os
import platform
from collections.abc import Iterable
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
import psutil

_PACKAGES = "asyncslice torch numpy numcodecs nibabel indexed_gzip zarr zarrs tensorstore blosc2"
_libc = ctypes.CDLL(None, use_errno=True)


def tree(pid: int) -> list[psutil.Process]:
    """A process and its descendants; nothing once it has gone."""
    with suppress(psutil.NoSuchProcess):
        root = psutil.Process(pid)
        return [root, *root.children(recursive=True)]
    return []


def usage(pid: int) -> tuple[float, float]:
    """A tree's CPU seconds and MB asked of the disk so far, children that have ended included."""
    seconds = read = 0.0
    for process in tree(pid):
        with suppress(psutil.NoSuchProcess, psutil.AccessDenied):
            seconds += sum(process.cpu_times()[:4])
            read += process.io_counters().read_bytes / 1e6
    return seconds, read


def pss_mb(pid: int) -> float:
    total = 0
    for process in tree(pid):
        with suppress(psutil.NoSuchProcess, psutil.AccessDenied):  # Denied while it exits.
            total += process.memory_full_info().pss
    return total / 1e6


def largest_child(pid: int) -> dict[str, Any]:
    """The private memory of the largest descendant, and whether any has loaded torch."""
    sizes, torch = [], False
    for process in tree(pid)[1:]:
        with suppress(psutil.NoSuchProcess):
            # Batches that only this worker has touched so far count as its private memory.
            sizes.append(process.memory_full_info().uss / 1e6)
            torch |= any("libtorch" in one.path for one in process.memory_maps())
    return {"worker_private_mb": max(sizes), "worker_has_torch": torch} if sizes else {}


def cached_share(files: Iterable[Path]) -> float:
    """The share of the files' pages that are in the page cache, by mincore."""
    cached = pages = 0
    for path in files:
        if size := path.stat().st_size:
            flags = np.zeros(-(-size // mmap.PAGESIZE), np.uint8)
            mapping = np.memmap(path, mode="r")
            address, out = ctypes.c_void_p(mapping.ctypes.data), ctypes.c_void_p(flags.ctypes.data)
            if _libc.mincore(address, ctypes.c_size_t(size), out):
                raise OSError(ctypes.get_errno(), "mincore failed", str(path))
            cached, pages = cached + np.count_nonzero(flags & 1), pages + len(flags)
    return cached / pages if pages else 1


def make_cold(files: list[Path]) -> None:
    for path in files:
        with path.open("rb") as file:
            os.fdatasync(file)  # Dirty pages would stay.
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    if (share := cached_share(files)) > 0.001:
        raise SystemExit(
            f"{share:.0%} of {os.path.commonpath(files)} is still cached after eviction. Put the "
            "work folder on a disk, not in tmpfs, and end other programs that map its files."
        )


def make_warm(files: list[Path]) -> None:
    for path in files:
        if cached_share([path]) < 1:
            path.read_bytes()


def describe() -> dict[str, Any]:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    models = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    versions = {"Python": platform.python_version()}
    for package in [*_PACKAGES.split(), "monai", "torchio"]:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return {
        "cpu": models[0] if models else platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "memory_gb": round(psutil.virtual_memory().total / 1e9),
        "system": f"{platform.system()} {platform.release()}",
        "versions": versions,
    }
