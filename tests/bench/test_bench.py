"""The benchmark's command, on a tiny cohort."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the benchmark needs Linux")


def run_bench(scans, work, out):
    command = [sys.executable, "-m", "bench", scans, "--work", work, "--out", out]
    command += ["--scenarios", "uncompressed", "--peers", "copy", "--rounds", "1"]
    command += ["--seconds", "0.02"]
    return subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)


def test_it_reports_a_run_and_refuses_a_contender_with_one_wrong_voxel(scans, tmp_path):
    pytest.importorskip("torch")
    run = run_bench(scans, tmp_path / "work", tmp_path / "right")
    assert run.returncode == 0, run.stderr
    results = json.loads((tmp_path / "right/results.json").read_text())
    entries = results["scenarios"]["uncompressed"]["contenders"]
    assert list(entries) == ["asyncslice-none", "copy"]
    for entry in entries.values():
        assert entry["slices_checked"] == 7 + 9 + 6  # All of the first, middle and last patient.
        assert 0 < entry["loader_pss_mb"] < entry["pss_mb"]
        assert entry["title"] in (tmp_path / "right/results.md").read_text()
    ours, theirs = (entry["rounds"][0]["rate"] for entry in entries.values())
    measured = [target["value"] for target in results["targets"] if target["value"] is not None]
    assert measured == [pytest.approx(ours / theirs)]

    path = max((tmp_path / "work").glob("*/npy/labels/*.npy"))
    labels = np.load(path)
    labels[2, 3, 4] += 1
    np.save(path, labels)
    run = run_bench(scans, tmp_path / "work", tmp_path / "wrong")
    assert run.returncode == 1
    assert "copy fails the equality check" in run.stderr
    assert f"slice 2 of {path.stem} differs" in run.stderr
    assert not (tmp_path / "wrong").exists()
