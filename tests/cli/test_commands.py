import json
import re
import shutil
import threading

import nibabel as nib
import numpy as np
import pytest
from PIL import Image
from support.conversion import (
    catalog,
    classes,
    command,
    noise,
    record,
    save,
    save_all,
    save_pairs,
    snapshot,
)

from asyncslice.cli.synthetic import CLASS_NAMES, write_cohort
from asyncslice.conversion import convert
from asyncslice.drawing.montage import class_colour
from asyncslice.read import kernel_name
from asyncslice.store.shard import ShardReader
from asyncslice.store.storage import LocalStorage


@pytest.fixture
def source(tmp_path):
    return save_pairs(tmp_path / "in")


@pytest.fixture
def store(source, tmp_path):
    return convert(source, tmp_path / "store", plane=["axial", "coronal"]).store


def test_convert_prints_progress_and_a_summary(source, tmp_path):
    result = command("convert", source, tmp_path / "store")
    assert result.status == 0
    assert "3/3 patients" in result.err
    assert re.search(
        r"3 patients \(3 converted\), 12 slices, .*B \(.* times the source\), in .* s", result.out
    )


def test_a_dry_run_prints_the_pairing_and_problems_and_writes_nothing(tmp_path):
    source = save_all(tmp_path / "in", "a/t1.nii a/t2.nii a/seg.nii b/t1.nii b/t2.nii")
    before = snapshot(tmp_path)
    result = command("convert", source, tmp_path / "store", "--dry-run")
    assert result.status == 1
    assert "Layout: a folder per patient" in result.out
    assert "a\n  image  a/t1.nii, a/t2.nii\n  label  a/seg.nii\n" in result.out
    assert re.search("Failed: b: .*'label' is missing", result.err)
    assert snapshot(tmp_path) == before
    assert not (tmp_path / "store").exists()


def test_statuses_tell_failure_from_skipping_and_misuse(source, tmp_path):
    (source / "labels/p1.nii.gz").write_bytes(b"")
    for flags, status in ([], 1), (["--plane", "up"], 2), (["--what"], 2), (["--skip-errors"], 3):
        assert command("convert", source, tmp_path / "store", *flags).status == status
    assert catalog(tmp_path / "store").patients == ["p0", "p2"]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("gone", "does not exist"),
        ("", "holds no scans"),
        ("a.zip", "archive"),
        ("a.xlsx", "as CSV"),
    ],
)
def test_a_source_that_is_no_dataset_is_explained(tmp_path, name, message):
    (tmp_path / "a.zip").touch()
    (tmp_path / "a.xlsx").touch()
    result = command("convert", tmp_path / name, tmp_path / "store")
    assert result.status == 1
    assert message in result.err


@pytest.mark.parametrize("name", ["info", "preview", "verify"])
def test_commands_explain_a_missing_store(tmp_path, name):
    result = command(name, tmp_path / "gone")
    assert (result.status, "no asyncslice store" in result.err) == (1, True)
    assert command(name, tmp_path, "--storage-option", "secret").status == 2


def test_info_describes_the_store(store):
    description = json.loads(command("info", store, "--json").out)
    assert description["slices"] == {"axial": 12, "coronal": 15}
    assert description["bytes"] == sum(p.stat().st_size for p in store.glob("*/*/0/c/0/0/0"))
    first = description["patients"][0]
    assert (first["id"], first["shape"], first["spacing"]) == ("p0", [6, 5, 4], [1.5, 2, 2.5])
    voxels = [sum(int((classes(seed=n) == value).sum()) for n in range(3)) for value in (1, 2, 3)]
    assert [row["voxels"] for row in description["classes"]["label"]] == voxels

    text = command("info", store).out
    for part in ("3 patients", "12 axial slices", "6 x 5 x 4", "1.5 x 2 x 2.5", str(voxels[2])):
        assert part in text


def test_verify_lists_all_damage(store):
    assert "3 patients, 54 chunks" in command("verify", store).out
    flipped = store / record(store, "p0").fields["image"].shards["coronal"].key
    data = bytearray(flipped.read_bytes())
    data[len(data) // 2] ^= 1
    flipped.write_bytes(data)
    (store / "p1/image.coronal/0/zarr.json").write_text("{")
    (store / "p1/label/0/c/0/0/0").unlink()
    shutil.copy(store / "p0/image/0/c/0/0/0", store / "p2/image/0/c/0/0/0")
    receipt = store / "p2/zarr.json"
    receipt.write_text(receipt.read_text().replace("int16", "int32"))
    result = command("verify", store)
    assert result.status == 1
    assert "p2/zarr.json: the patient's record fails its checksum" in result.err
    assert re.findall(r"Failed: p\d: (p\d/[a-z.]+)/", result.err) == [
        "p0/image.coronal",
        "p1/image.coronal",
        "p1/label",
        "p2/image",
    ]


def test_verify_compares_with_the_sources(source, store, tmp_path):
    assert "equal to the source" in command("verify", store, "--sources").out
    voxels = noise(seed=1)
    voxels[1, 2, 3] += 1
    save(source / "images/p1.nii.gz", voxels)
    (source / "labels/p2.nii.gz").unlink()
    save_all(source, "images/new.nii labels/new.nii")
    moved = source.rename(tmp_path / "moved")
    assert command("verify", store).status == 0
    assert "--source PATH" in command("verify", store, "--sources").err
    result = command("verify", store, "--source", moved)
    assert result.status == 1
    assert "p1: 'image' differs from the source in 1 of its 4 axial slices" in result.err
    assert set(re.findall(r"Failed: (\w+):", result.err)) == {"new", "p1", "p2"}


@pytest.mark.parametrize("orient", ["RAS", "LPI", "SLA"])
@pytest.mark.parametrize(("plane", "aspect"), [("axial", 1), ("coronal", 2), ("sagittal", 2)])
def test_a_preview_is_upright_and_in_proportion(tmp_path, orient, plane, aspect):
    # A block of 40 x 40 x 20 mm, labelled where it is to the right, anterior and superior.
    label = np.zeros((40, 20, 10), np.uint8)
    label[20:, 10:, 5:] = 1
    save(tmp_path / "in/a.nii", np.ones_like(label), np.diag([1, 2, 2, 1]))
    save(tmp_path / "in/a_seg.nii", label, np.diag([1, 2, 2, 1]))
    convert(tmp_path / "in", tmp_path / "store", orient=orient, plane=plane)
    arguments = "--output", tmp_path / "a.png", "--slices", 1, "--window", 0, 1
    assert command("preview", tmp_path / "store", *arguments).status == 0

    with Image.open(tmp_path / "a.png") as image:
        pixels = np.asarray(image)
    tint = (0.7 * 255 + 0.3 * np.array(class_colour(1))).round()

    def box(colour):
        found = (pixels == colour).all(-1)
        rows, columns = (np.flatnonzero(found.sum(axis) > 40) for axis in (1, 0))
        return np.array([rows[0], columns[0], rows[-1], columns[-1]])

    top, left, bottom, right = box(255)
    assert (right - left) / (bottom - top) == pytest.approx(aspect, rel=0.03)
    upper_left = [top, left, (top + bottom) / 2, (left + right) / 2]
    np.testing.assert_allclose(box(tint), upper_left, atol=3)


@pytest.mark.filterwarnings("ignore::asyncslice.errors.AsyncSliceWarning")
@pytest.mark.parametrize("value", [0, np.nan, np.inf])
def test_a_blank_scan_without_labels_previews(tmp_path, value):
    convert(save(tmp_path / "a.nii", np.full((5, 5), value, np.float32)), tmp_path / "store")
    assert command("preview", tmp_path / "store", "-o", tmp_path / "a.png").status == 0
    assert command("info", tmp_path / "store").status == 0
    with Image.open(tmp_path / "a.png") as image:
        assert image.getpixel((100, 100)) == (0, 0, 0)


@pytest.mark.parametrize(
    "flags", ["--plane sagittal", "--patient p9", "--field x", "--channel 1", "--window 5 1"]
)
def test_preview_explains_what_it_cannot_show(store, tmp_path, flags):
    result = command("preview", store, "-o", tmp_path / "a.png", *flags.split())
    assert (result.status, flags.split()[0] in result.err) == (2, True)


def test_the_synthetic_cohort_is_seeded_and_no_threshold_finds_an_organ(tmp_path):
    folders = [write_cohort(tmp_path / n, 3, (48, 48, 24), seed=n == "c") for n in "abc"]
    first, same, other = (sorted(snapshot(folder).values()) for folder in folders)
    assert first == same != other
    depths = set()
    for path in (folders[0] / "images").iterdir():
        image, label = (
            np.asarray(nib.load(folders[0] / kind / path.name).dataobj)
            for kind in ("images", "labels")
        )
        depths.add(image.shape[2])
        assert (image.dtype, set(np.unique(label))) == (np.int16, {0, *CLASS_NAMES})
        assert not label[..., [0, -1]].any()
        for value in CLASS_NAMES:
            above, organ = image[..., None] > np.arange(0, 300, 10), (label == value)[..., None]
            dice = 2 * (above & organ).sum((0, 1, 2)) / (above.sum((0, 1, 2)) + organ.sum())
            assert dice.max() < 0.75
    assert len(depths) > 1


def test_the_demo_converts_and_runs_both_loops(tmp_path, monkeypatch):
    pytest.importorskip("torch", reason="the demo delivers tensors")
    monkeypatch.setattr("asyncslice.cli.demo._EPOCHS", 2)
    result = command("demo", tmp_path)
    assert result.status == 0
    slices = int(catalog(tmp_path / "scans.zarr").shapes["axial"][:, 0].sum())
    for loop in ("for", "async for"):
        assert re.search(rf"^{loop}: +{2 * slices:,} slices .* slices/s$", result.out, re.MULTILINE)


def test_the_demo_leaves_a_users_scans_alone(tmp_path):
    before = snapshot(save_all(tmp_path, "scans/images/patient_000.nii.gz"))
    assert command("demo", tmp_path).status == 1
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("options", [[], ["--sources"]])
def test_verify_overlaps_the_reads_of_a_slow_store(tmp_path, monkeypatch, options):
    store = convert(save(tmp_path / "a.nii", noise((6, 5, 4))), tmp_path / "one").store
    together, read = threading.Barrier(4, timeout=20), ShardReader.read

    def read_together(*arguments):
        together.wait()
        return read(*arguments)

    monkeypatch.setattr(LocalStorage, "latency_bound", True)
    monkeypatch.setattr(ShardReader, "read", read_together)
    assert "1 patient, 4 chunks" in command("verify", store, *options).out
    monkeypatch.setattr(ShardReader, "read", read)
    save(tmp_path / "a.nii", noise((6, 5, 4)) + np.int16([0, 1, 0, 1]))
    assert "in 2 of its 4 axial slices" in command("verify", store, "--sources").err


@pytest.mark.parametrize("words", [["--version"], ["convert", "--version"]])
def test_the_version_names_the_kernel(words):
    result = command(*words)
    assert result.status == 0
    assert re.fullmatch(rf"asyncslice \d\S+ \(kernel: {kernel_name()}\)\n", result.out)
