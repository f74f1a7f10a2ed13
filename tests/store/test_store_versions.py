"""Stores move between releases: old ones are kept as they are, and new ones say what they need."""

import json
import os
import shutil
from functools import reduce
from operator import getitem, setitem

import nibabel as nib
import numpy as np
import pytest
from support import frozen, ids, run_script
from support.conversion import (
    CHECKOUT,
    catalog,
    command,
    edit_header,
    record,
    save,
    save_pairs,
    write_catalog,
)

from asyncslice import AsyncSliceLoader, SliceDataset, StoreError, convert
from asyncslice.store.receipt import read_receipt

FIXTURE = CHECKOUT / "tests/fixtures/v1.zarr"


def restore_sources(folder):
    """The files that the version 1 fixture was made from, with their times."""
    x, y, z = np.indices((8, 10, 4))
    image = np.int16(100 * z + 10 * x + y)
    upside_down = np.diag([1, 1, -1, 1])
    save(folder / "p1.nii", image, np.eye(4))
    save(folder / "p1_seg.nii", np.uint8(x < z), np.eye(4))
    edit_header(save(folder / "p2.nii", image + 1000, upside_down), scl_slope=0.5, scl_inter=-100)
    save(folder / "p2_seg.nii", np.uint8(2 * (x < z)), upside_down)
    for patient in catalog(FIXTURE):
        for file in (file for field in patient.sources.values() for file in field["files"]):
            os.utime(folder / file["path"], ns=(0, file["mtime_ns"]))
    rows = "id,image,label,age\np1,p1.nii,p1_seg.nii,61\np2,p2.nii,p2_seg.nii,47\n"
    (folder / "m.csv").write_text(rows)
    return folder / "m.csv"


def parsed(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.parametrize("lost", [[], ["catalog.jsonl"], ["catalog.jsonl", "zarr.json"]])
def test_a_rerun_converts_no_patient_of_a_version_1_store(tmp_path, lost):
    store, source = shutil.copytree(FIXTURE, tmp_path / "store"), restore_sources(tmp_path / "in")
    for name in lost:
        (store / name).write_bytes(b"")
    assert convert(source, store, plane=["axial", "coronal"]).unchanged == ["p1", "p2"]
    assert catalog(store).digests.tolist() == parsed(FIXTURE / "catalog.jsonl")[0]["digests"]
    assert command("verify", store, "--sources").status == 0


def test_an_older_store_is_repaired_and_extended_and_its_states_still_fit(tmp_path):
    store, source = shutil.copytree(FIXTURE, tmp_path / "store"), restore_sources(tmp_path / "in")
    before = list(map(frozen, SliceDataset(store)))
    shutil.rmtree(store / "p2")
    source.write_text(source.read_text() + "p3,p1.nii,p1_seg.nii,50\n")
    state = json.loads((FIXTURE.parent / "v1-states.json").read_text())["exact"]
    planes = ["axial", "coronal"]
    for plane, converted in (planes, ["p2", "p3"]), ([*planes, "sagittal"], ["p1", "p2", "p3"]):
        assert convert(source, store, plane=plane).converted == converted
        dataset = SliceDataset(store, patients=["p1", "p2"])
        assert list(map(frozen, dataset)) == before
        with AsyncSliceLoader(dataset, 2, "exact", num_workers=0, output="numpy") as loader:
            loader.load_state_dict(state)
            assert ids(next(iter(loader))) == [("p2", 1), ("p2", 3)]
        assert command("verify", store, "--sources").status == 0


@pytest.mark.parametrize("kind", [nib.Nifti1Image, nib.Nifti2Image])
def test_a_header_loses_its_text_and_nothing_else(tmp_path, kind):
    scan = kind(np.ones((3, 4, 5), "int16"), np.diag([1, 2, 3, 1]))
    nib.save(scan, tmp_path / "plain.nii")
    for name, (dtype, _) in scan.header.structarr.dtype.fields.items():
        if dtype.kind == "S" and name not in ("magic", "regular"):
            scan.header[name] = b"x" * dtype.itemsize
    nib.save(scan, tmp_path / "a.nii")
    store = convert(tmp_path / "a.nii", tmp_path / "store").store
    plain = (tmp_path / "plain.nii").read_bytes()[: scan.header.sizeof_hdr]
    assert (
        record(store).geometry.header == read_receipt(store / "a").record.geometry.header == plain
    )


def add_unknown_keys(lines):
    head, patient = lines[:2]
    image, label = patient["fields"]["image"], patient["labels"]["label"]
    conversion = head["settings"]["conversion"]
    levels = [head, head["settings"], conversion, conversion["options"], patient]
    levels += [patient["geometry"], image, image["statistics"][0], image["shards"]["axial"], label]
    for level in levels:
        level["from_a_later_release"] = {"a": [1]}


def test_keys_that_are_not_known_are_ignored_at_every_level(tmp_path):
    source = save_pairs(tmp_path / "in")
    store = convert(source, tmp_path / "store").store
    before = command("info", store, "--json").out
    write_catalog(store, add_unknown_keys)
    assert command("info", store, "--json").out == before
    assert command("verify", store, "--sources").status == 0
    assert convert(source, store).converted == []


@pytest.mark.parametrize(
    ("path", "value"),
    [
        ((0, "settings", "class_names", "label"), True),
        ((0, "settings", "conversion"), []),
        ((1, "geometry", "affine", 0), [1, 0]),
        ((1, "geometry", "affine", 1, 2), ""),
        ((1, "geometry", "affine", 2, 2), 0),
        ((1, "geometry", "orientation", 2), []),
        ((1, "fields", "image", "statistics", 0, "std"), None),
    ],
)
def test_a_wrong_value_behind_a_right_checksum_is_damage(tmp_path, path, value):
    store = shutil.copytree(FIXTURE.with_name("v3.zarr"), tmp_path / "store")
    write_catalog(store, lambda lines: setitem(reduce(getitem, path[:-1], lines), path[-1], value))
    with pytest.raises(StoreError, match="catalog of .* is damaged.*malformed"):
        SliceDataset(store)[0]


def test_a_later_version_is_refused_by_name(tmp_path):
    store = shutil.copytree(FIXTURE, tmp_path / "store")
    write_catalog(store, lambda lines: lines[0].update(asyncslice=4))
    with pytest.raises(StoreError, match="format version 4.*up to version 3"):
        SliceDataset(store)


def test_reading_a_store_imports_no_zarr(tmp_path):
    program = """
        import sys, asyncslice, asyncslice.cli

        asyncslice.SliceDataset(sys.argv[1])[0]
        print("zarr" in sys.modules)
    """
    assert run_script(tmp_path, program, FIXTURE) == "False\n"
