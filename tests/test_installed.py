"""The package works when installed outside the checkout."""

import os
import shutil
import subprocess
import sys
import zlib

import numpy as np
import pytest
from support import ROOT, run_script

from asyncslice import SliceDataset
from asyncslice.read import kernel_name

BUILD_FILES = (
    "pyproject.toml",
    "setup.py",
    "MANIFEST.in",
    "README.md",
    "CHANGELOG.md",
    ".gitignore",
    "Makefile",
)


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("route", ["wheel", "git", "no compiler"])
def test_an_installed_copy_converts_and_loads(route, scans, store, tmp_path, monkeypatch):
    project, site = tmp_path / "project", tmp_path / "site"
    no_caches = shutil.ignore_patterns("__pycache__", "*.so")
    shutil.copytree(ROOT / "asyncslice", project / "asyncslice", ignore=no_caches)
    for name in BUILD_FILES:
        shutil.copy(ROOT / name, project)
    pip = [sys.executable, "-m", "pip"]
    offline = ["--no-deps", "--no-build-isolation", "--no-index", "--no-cache-dir"]
    if route == "wheel":
        pytest.importorskip("auditwheel")
        environment = [f"VENV={sys.prefix}", f"--assume-old={sys.prefix}/requirements"]
        run("make", "-C", project, "wheel", *environment)
        assert len([*project.glob("dist/*.tar.gz")]) == 1
        (source,) = project.glob("dist/*-cp311-abi3-manylinux*.whl")
        monkeypatch.setenv("CC", str(tmp_path / "absent"))
    elif route == "no compiler":
        source = project
        monkeypatch.setenv("CC", str(tmp_path / "absent"))
    else:
        git = ["git", "-C", project, "-c", "user.name=test", "-c", "user.email=test@example.org"]
        for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Test"]):
            run(*git, *step)
        source = f"git+{project.as_uri()}"
    run(*pip, "install", *offline, "--target", site, source)
    shutil.rmtree(project)

    options = {"cwd": tmp_path, "env": {**os.environ, "PYTHONPATH": str(site)}}
    has_kernel = route != "no compiler"
    assert len([*site.glob("asyncslice/read/_kernel*.so")]) == has_kernel
    assert (site / "asyncslice" / "py.typed").exists()
    run(site / "bin" / "asyncslice-convert", scans, "s.zarr", "--compression", "delta", **options)
    code = """
        import warnings, zlib
        import asyncslice, zarr
        from asyncslice.read import kernel_name

        with warnings.catch_warnings(record=True, action="always") as caught:
            datasets = [asyncslice.SliceDataset("s.zarr") for _ in range(2)]
        dataset = datasets[0].map(lambda sample: {**sample, "file": asyncslice.__file__})
        (batch,) = asyncslice.AsyncSliceLoader(dataset, 26, num_workers=1, output="numpy")
        assert (zarr.open_array("s.zarr/a/image/0")[:] == batch["image"][:7, 0]).all()
        print(*set(batch["file"]), zlib.crc32(batch["image"]), kernel_name())
        print([str(one.message)[:40] for one in caught])
    """
    images = np.stack([sample["image"] for sample in SliceDataset(store)])
    kernel = kernel_name() if has_kernel else "reference"
    assert run_script(tmp_path, code, **options).splitlines() == [
        f"{site / 'asyncslice' / '__init__.py'} {zlib.crc32(images)} {kernel}",
        "[]" if has_kernel else "['The C kernel of asyncslice was not built']",
    ]
