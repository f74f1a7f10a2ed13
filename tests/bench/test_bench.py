"""The benchmark: its command on a tiny scan, its checks, and its tables."""

import json
import os
import subprocess
import sys
from contextlib import nullcontext
from dataclasses import replace

import nibabel as nib
import numpy as np
import pytest
from support import ROOT, save_scan

if sys.platform != "linux":
    pytest.skip("the benchmark needs Linux", allow_module_level=True)
pytest.importorskip("cv2")
sys.path.append(str(ROOT))

from asyncslice import SliceDataset
from bench import check, cohorts, copies, pipelines, report
from bench.job import Job, Work
from bench.scenarios import ROTATED, SCENARIOS

WITHOUT_GPU = os.environ | {"CUDA_VISIBLE_DEVICES": ""}


@pytest.fixture
def data(tmp_path):
    """A data folder for a noisy scan with two organs, which lie off its centre."""
    label = np.zeros((48, 48, 3), np.uint8)
    label[8:22, 12:36], label[26:34, 10:20] = 2, 9
    noise = np.random.default_rng(0).integers(-40, 40, label.shape)
    save_scan(tmp_path / "ct.nii", (np.where(label, 150, -100) + noise).astype(np.int16))
    save_scan(tmp_path / "labels.nii", label)
    cohorts.keep_scan(tmp_path / "data", tmp_path / "ct.nii", tmp_path / "labels.nii")
    return tmp_path / "data"


def test_the_command_measures_skips_and_refuses_one_wrong_voxel(data):
    pytest.importorskip("torch")
    cohort = cohorts.open_cohort(data, "ct512")
    copies.prepare(cohort, "nii")
    patient, z = divmod(int(Job(Work(), cohort, {}, 0).order()[20]), cohort.depth)
    labels = np.memmap(cohort.path("nii", "label", patient), np.uint8, "r+", 352)
    labels[z * 48 * 48 + 5] += 1
    labels.flush()

    command = [sys.executable, "-m", "bench", "stored", "gpu", "--only", "lz4", "npy", "nii"]
    command += ["--data", data, "--rounds", "2", "--seconds", "0.02"]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, env=WITHOUT_GPU)
    assert (run.returncode, run.stderr) == (1, "A contender failed in: stored\n")
    results = json.loads((data / "results.json").read_text())["scenarios"]
    ours, npy, nii = results["stored"]["contenders"].values()
    assert len(ours["rounds"]) == len(npy["rounds"]) == 2
    assert all(one["worker_mb"] > 0 and one["batch_cpu_us"] > 0 for one in ours["rounds"])
    assert f"Slice {z} of p{patient:03} differs" in nii["failed"]
    assert "no CUDA device" in results["gpu"]["contenders"]["lz4"]["skipped"]
    (tuning,) = json.loads((data / "tuning.json").read_text()).values()
    engines = SCENARIOS["stored"].contenders["npy"].choices["engine"]
    assert tuple(npy["settings"]["engine"]) == engines[np.argmax(tuning)]


def test_varied_scans_keep_their_voxels_and_only_the_peers_copies_are_padded(data, tmp_path):
    rng, pairs = np.random.default_rng(0), []
    for name, shape in (("small", (20, 30, 4)), ("wide", (140, 10, 33))):
        pairs.append((tmp_path / f"{name}.nii", tmp_path / f"{name}-labels.nii"))
        save_scan(pairs[-1][0], rng.integers(-900, 900, shape).astype(np.float32))
        save_scan(pairs[-1][1], rng.choice(np.uint8([0, 5]), shape))
    cohorts.keep_varied(data, pairs)
    cohort = cohorts.open_cohort(data, "varied")
    for form in ("npy", "lz4"):
        copies.prepare(cohort, form)
    dataset = SliceDataset(cohort.folder / "lz4")
    assert len(dataset) == len(cohort.slices) == 37
    for patient, padded_shape in enumerate([(32, 128, 128), (33, 128, 140)]):
        image, label = (nib.as_closest_canonical(nib.load(f)).get_fdata().T for f in pairs[patient])
        stored, copy = dataset.volume(cohort.ids[patient]), cohort.path("npy", "image", patient)
        assert np.array_equal(stored["image"][0], image)
        assert np.array_equal(stored["label"][0], label / 5 * (patient + 1))
        assert np.load(copy).shape == padded_shape
        assert np.array_equal(np.load(copy)[tuple(map(slice, image.shape))], image)


def test_a_scan_of_fractions_is_refused_rather_than_rounded(data, tmp_path):
    save_scan(tmp_path / "pet.nii", np.full((48, 48, 3), 0.5, np.float32))
    with pytest.raises(SystemExit, match="pet.nii has values that int16 cannot hold"):
        cohorts.keep_varied(data, [(tmp_path / "pet.nii", tmp_path / "labels.nii")])


def blurred(label):
    return ((label.astype(int) + np.roll(label, 1, -1)) // 2).astype(np.uint8)


@pytest.mark.parametrize(
    ("pipeline", "spoil", "complaint"),
    [
        (pipelines.opencv, np.asarray, None),
        (pipelines.plain, np.asarray, "changes 0% of the samples"),
        (pipelines.opencv, np.flip, "off their classes' mean"),
        (pipelines.opencv, blurred, "gained a class"),
        (pipelines.opencv, np.int16, "'int16'"),
    ],
)
def test_augmenting_peers_must_do_the_work(data, pipeline, spoil, complaint):
    work = replace(ROTATED, size=(40, 40))
    job = Job(work, cohorts.open_cohort(data, "pair"), {"form": "npy"}, 0)
    copies.prepare(job.cohort, "npy")
    pairs = list(pipeline(job)([(1, z) for z in range(check.SAMPLES)]))
    images, labels = (np.stack(field)[:, np.newaxis] for field in zip(*pairs, strict=True))
    with pytest.raises(check.Mismatch, match=complaint) if complaint else nullcontext():
        check.check(job, iter([{"image": images, "label": spoil(labels)}]))


def test_the_manual_gets_ratios_of_like_rounds_against_the_fastest_peer(tmp_path):
    def entry(title, kind, *rates):
        rounds = [{"rate": rate, "batch_cpu_us": 80, "worker_mb": 30} for rate in rates]
        return {"title": title, "kind": kind, "rounds": rounds, "disk_mb": 200}

    contenders = {
        "lz4": entry("ours", "ours", 3000, 8000, 5000),
        "slow": entry("slow", "compressed", 100, 100, 100),
        "fast": entry("fast", "compressed", 1000, 2000, 2500),
        "absent": {"title": "absent", "kind": "uncompressed", "skipped": "not installed"},
    }
    results = {
        "machine": {"cpu": "CPU", "cores": 2, "memory_gb": 8, "versions": {}},
        "scenarios": {
            "stored": {"title": "stored", "batch": 16, "steal": 0.01, "contenders": contenders}
        },
    }
    page = tmp_path / "performance.md"
    page.write_text((ROOT / "docs" / "performance.md").read_text())
    report.fill(page, results)
    lines = page.read_text().splitlines()
    assert "|stored|3.0x (2.0-4.0)||||" in lines
    assert "|slow|100 (50.0x)|" in lines
    assert "|stored|30|80|200,000|" in lines
    assert "Not measured." in lines

    contenders["absent"]["failed"] = "It fails the check."
    with pytest.raises(SystemExit, match="failed in stored"):
        report.fill(page, results)
