"""The package works when installed outside the checkout."""

import os
import shutil
import subprocess
import sys

import pytest
from support import ROOT, run_script


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_an_installed_copy_converts_and_loads(route, scans, tmp_path):
    project, site = tmp_path / "project", tmp_path / "site"
    no_caches = shutil.ignore_patterns("__pycache__", "*.so")
    shutil.copytree(ROOT / "asyncslice", project / "asyncslice", ignore=no_caches)
    for name in ("pyproject.toml", "setup.py", "MANIFEST.in", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, project)
    pip = [sys.executable, "-m", "pip"]
    offline = ["--no-deps", "--no-build-isolation", "--no-index", "--no-cache-dir"]
    if route == "wheel":
        run(*pip, "wheel", *offline, "--wheel-dir", tmp_path, project)
        (source,) = tmp_path.glob("*.whl")
    else:
        git = ["git", "-C", project, "-c", "user.name=test", "-c", "user.email=test@example.org"]
        for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Test"]):
            run(*git, *step)
        source = f"git+{project.as_uri()}"
    run(*pip, "install", *offline, "--target", site, source)
    shutil.rmtree(project)

    options = {"cwd": tmp_path, "env": {**os.environ, "PYTHONPATH": str(site)}}
    run(site / "bin" / "asyncslice-convert", scans, "s.zarr", **options)
    code = """
        import asyncslice

        dataset = asyncslice.SliceDataset("s.zarr").map(lambda _: asyncslice.__file__)
        loader = asyncslice.AsyncSliceLoader(dataset, 26, num_workers=1, output="numpy")
        print(*next(iter(loader)), sep="\\n")
    """
    expected = [str(site / "asyncslice" / "__init__.py")] * 26
    assert run_script(tmp_path, code, **options).splitlines() == expected
    assert (site / "asyncslice" / "py.typed").exists()
