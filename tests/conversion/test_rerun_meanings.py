"""A rerun never changes what a field, a channel or a class value means, or loses one unasked."""

import json
import os
import shutil

import numpy as np
import pytest
from support.conversion import (
    SHAPE,
    catalog,
    classes,
    command,
    noise,
    save,
    save_all,
    save_pairs,
    slices,
    snapshot,
)

from asyncslice import AsyncSliceWarning, ConversionError, SliceDataset, convert

ORGANS = {"aorta": 0, "liver": 1, "spleen": 2, "stomach": 3}
# A grid of 1 mm over the extent of the usual one.
FINE = [[1, 0, 0, -7.25], [0, 1, 0, 10.5], [0, 0, 1, 2.25], [0, 0, 0, 1]]


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store"


def save_organs(root, patient, *organs):
    save(root / patient / "ct.nii.gz", noise())
    for organ in organs:
        mask = np.zeros(SHAPE, np.uint8)
        mask[ORGANS[organ]] = 1
        save(root / patient / "segmentations" / f"{organ}.nii.gz", mask)
    return root


def save_nnunet(root, **description):
    for case in "ab":
        save(root / f"imagesTr/{case}_0000.nii.gz", noise())
        save(root / f"imagesTr/{case}_0001.nii.gz", noise(seed=1))
        save(root / f"labelsTr/{case}.nii.gz", classes())
    describe(root, **description)
    return root


def describe(root, channels=("CT", "PET"), labels=("background", "liver", "spleen", "tumour")):
    content = {
        "channel_names": dict(enumerate(channels)),
        "labels": {name: value for value, name in enumerate(labels)},
    }
    (root / "dataset.json").write_text(json.dumps(content))


def assert_needs_overwrite(source, store, message):
    before = snapshot(store)
    for dry_run in (True, False):
        with pytest.raises(ConversionError, match=f"{message}.*--overwrite"):
            convert(source, store, dry_run=dry_run)
    assert snapshot(store) == before


@pytest.mark.filterwarnings("ignore:.*[Mm]asks")
@pytest.mark.parametrize("lost", [[], ["catalog.jsonl"], ["catalog.jsonl", "zarr.json"]])
def test_classes_keep_their_values_whatever_the_store_has_lost(tmp_path, store, lost):
    source = save_organs(tmp_path / "in", "s0", "stomach")
    save_organs(source, "s1", "stomach")
    convert(source, store)
    convert(save_organs(source, "s2", "liver", "stomach"), store)
    for name in lost:
        (store / name).write_bytes(b"")
    summary = convert(save_organs(source, "s3", "aorta", "liver"), store)
    assert summary.converted == ["s3"]
    assert SliceDataset(store).class_names == {1: "stomach", 2: "liver", 3: "aorta"}
    assert slices(store, "s3", "label")[0, 0, 0].tolist() == [3, 2, 0, 0, 0, 0]
    assert command("verify", store, "--sources").status == 0


def test_a_lost_class_needs_overwrite(tmp_path, store):
    source = save_organs(tmp_path / "in", "s0", "liver", "spleen")
    convert(save_organs(source, "s1", "liver", "spleen"), store)
    for path in source.rglob("liver.nii.gz"):
        path.unlink()
    assert_needs_overwrite(source, store, "class 'liver'")
    convert(source, store, overwrite=True)
    assert SliceDataset(store).class_names == {1: "spleen"}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"labels": ["background", "spleen", "liver", "tumour"]}, "'liver' as value 1.*'spleen'"),
        ({"labels": ["background", "liver", "spleen"]}, "class 'tumour'"),
        ({"channels": ["PET", "CT"]}, r"\(CT, PET\).*\(PET, CT\)"),
    ],
)
def test_a_description_that_changes_a_meaning_needs_overwrite(tmp_path, store, change, message):
    source = save_nnunet(tmp_path / "in")
    convert(source, store)
    describe(source, **change)
    assert_needs_overwrite(source, store, message)


def test_a_description_may_name_more_classes(tmp_path, store):
    source = save_nnunet(tmp_path / "in", labels=["background", "liver"])
    convert(source, store)
    describe(source)
    assert convert(source, store).converted == []
    assert SliceDataset(store).class_names[3] == "tumour"


@pytest.mark.parametrize("new", [None, "dwi"])
def test_a_lost_or_replaced_modality_needs_overwrite(tmp_path, store, new):
    source = tmp_path / "in"
    for patient in "ab":
        for name in ("flair", "t1", "t2"):
            save(source / f"{patient}/{patient}_{name}.nii", noise())
    convert(source, store)
    for path in list(source.rglob("*_t1.nii")):
        path.rename(str(path).replace("_t1.", f"_{new}.")) if new else path.unlink()
    assert_needs_overwrite(source, store, r"channels of 'image' \(flair, t1, t2\)")


def test_a_lost_channel_without_a_name_needs_overwrite(tmp_path, store):
    path = save(tmp_path / "a.nii", noise((*SHAPE, 3)))
    convert(path, store)
    save(path, noise((*SHAPE, 2)))
    assert_needs_overwrite(path, store, r"channels of 'image' \(3\) than the source \(2\)")


def test_a_field_keeps_its_role(tmp_path, store):
    save(tmp_path / "in/a.nii", noise())
    save(tmp_path / "in/m.nii", classes())
    (table := tmp_path / "in/list.csv").write_text("id,image,mask\na,a.nii,m.nii\n")
    convert(table, store, label="none")
    with pytest.warns(AsyncSliceWarning, match="'mask' stays an image"):
        assert convert(table, store).converted == []
    with pytest.raises(ConversionError, match="--overwrite"):
        convert(table, store, label="mask")
    assert catalog(store).settings.labels == []


@pytest.mark.parametrize("broken", ["labels", "labels/p1.nii.gz", "images/p1.nii.gz"])
def test_a_link_that_has_broken_since_the_last_run_is_refused(tmp_path, store, broken):
    source = save_pairs(tmp_path / "in")
    disk = (source / broken).rename(tmp_path / "disk")
    (source / broken).symlink_to(disk)
    convert(source, store, allow_unlabelled=True)
    before = snapshot(store)
    disk.rename(tmp_path / "unmounted")
    with pytest.raises(ConversionError, match=f"{broken}.* link"):
        convert(source, store, allow_unlabelled=True)
    assert snapshot(store) == before


def test_an_unreadable_source_is_not_blamed_on_the_store(tmp_path, store, monkeypatch):
    def refuse(source, **_):
        raise PermissionError(13, "Permission denied", os.fspath(source))

    monkeypatch.setattr("asyncslice.conversion.options.discover", refuse)
    with pytest.raises(ConversionError, match=r"^Cannot read the source .*Permission denied"):
        convert(save_pairs(tmp_path / "in"), store)


def test_a_dry_run_tells_of_patients_that_would_be_dropped(tmp_path, store):
    source = save_pairs(tmp_path / "in")
    convert(source, store)
    for path in source.glob("*/p1.nii.gz"):
        path.unlink()
    for dry_run in (True, False):
        with pytest.warns(AsyncSliceWarning, match="Gone from the source.*: p1"):
            convert(source, store, dry_run=dry_run)
    assert convert(source, store).warnings == []


@pytest.mark.filterwarnings("ignore:Gone from", "ignore:The channels of")
@pytest.mark.parametrize(
    ("staying", "returning", "message"),
    [
        (classes(), classes() * 85, "the class 255, which is the store's ignore value"),
        (np.uint8(classes()[..., None] == [1, 2]), classes((*SHAPE, 2)), "the store's is one-hot"),
    ],
)
def test_a_patient_that_returns_must_fit_what_the_store_has_become(
    tmp_path, store, staying, returning, message
):
    source = tmp_path / "in"
    for patient, label in ("a", staying), ("b", returning):
        save(source / f"{patient}/ct.nii", noise())
        save(source / f"{patient}/seg.nii", label)
    options = {"field": ["image={patient}/ct.nii", "label={patient}/seg.nii"]}
    convert(source, store, **options)
    away = (source / "b").rename(tmp_path / "away")
    convert(source, store, allow_unlabelled=True, **options)
    away.rename(source / "b")
    with pytest.raises(ConversionError, match=f"b: .*{message}.*--overwrite"):
        convert(source, store, allow_unlabelled=True, **options)
    assert catalog(store).patients == ["a"]


def test_a_table_of_attributes_is_added_without_converting(tmp_path, store):
    source = save_pairs(tmp_path / "in", count=2)
    convert(source, store)
    (table := tmp_path / "sites.csv").write_text("id,site\np0,Leeds\np1,Lund\n")
    result = command("convert", source, store, "--attributes", table)
    assert (result.status, "2 unchanged" in result.out) == (0, True)
    assert SliceDataset(store, attributes=["site"])[-1]["site"] == "Lund"
    table.unlink()
    assert command("verify", store, "--sources").status == 0
    assert convert(source, store).converted == []
    assert SliceDataset(store, attributes=["site"])[-1]["site"] == "Lund"


def test_resampling_may_be_added_but_not_dropped(tmp_path, store):
    source = save_pairs(tmp_path / "in", count=2)
    save(source / "labels/p1.nii.gz", np.ones((9, 10, 10), np.uint8), np.array(FINE))
    refused = command("convert", source, store, "--skip-errors")
    assert (refused.status, "--resample" in refused.err) == (3, True)
    assert "(1 converted, 1 unchanged)" in command("convert", source, store, "--resample").out
    assert slices(store, "p1", "label").all()
    assert command("verify", store, "--sources").status == 0
    with pytest.raises(ConversionError, match="stored: --plane axial --resample"):
        convert(source, store)


def test_time_frames_are_patients_on_a_rerun_and_in_verify(tmp_path, store):
    voxels = noise((*SHAPE, 3))
    path = save(tmp_path / "in/cine.nii", voxels)
    assert command("convert", path.parent, store, "--frames", "patients").status == 0
    summary = convert(path.parent, store, frames="patients")
    assert (len(summary.unchanged), summary.source_bytes) == (3, path.stat().st_size)
    np.testing.assert_array_equal(slices(store, summary.unchanged[2])[0], voxels[..., 2].T)
    assert command("verify", store, "--sources").status == 0
    with pytest.raises(ConversionError, match="stored: .*--frames patients"):
        convert(path.parent, store)


@pytest.mark.parametrize("content", [b"", None])
def test_a_store_without_its_root_files_is_repaired(tmp_path, store, content):
    source = save_pairs(tmp_path / "in")
    convert(source, store, orient="LPS")
    before = snapshot(store)
    for path in store / "zarr.json", store / "catalog.jsonl":
        path.unlink() if content is None else path.write_bytes(content)
    with pytest.raises(ConversionError, match="stored: .*--orient LPS"):
        convert(source, store)
    with pytest.raises(ConversionError, match="has none of the files"):
        convert(save_pairs(tmp_path / "other", shape=(3, 3, 3)), store, orient="LPS")
    assert convert(source, store, orient="LPS").converted == []
    assert snapshot(store) == before


def test_a_users_folder_with_a_copied_patient_is_no_store(tmp_path, store):
    source = save_pairs(tmp_path / "in")
    convert(source, store)
    mine = save_all(tmp_path / "mine", "p1/only-copy.nii")
    shutil.copytree(store / "p0", mine / "p0")
    with pytest.raises(ConversionError, match="not an asyncslice store"):
        convert(source, mine, overwrite=True)
