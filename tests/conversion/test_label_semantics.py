"""What counts as a class: the ignore value, missing maps, one-hot channels, many instances."""

import json
import tracemalloc

import numpy as np
import pytest
from support.conversion import (
    SHAPE,
    catalog,
    classes,
    command,
    noise,
    record,
    save,
    save_pairs,
    slices,
)

from asyncslice import AsyncSliceWarning, ConversionError, SliceDataset, convert
from asyncslice.store.counts import ClassCounts


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def source(tmp_path):
    """p0 and p1 have label maps, and u has none."""
    save(tmp_path / "in/images/u.nii.gz", noise())
    return save_pairs(tmp_path / "in", count=2)


def classes_by_slice(store, **options):
    found = []
    SliceDataset(store, **options).filter(lambda record: found.append(record.classes))
    return found


def info(store):
    return json.loads(command("info", store, "--json").out)


def save_labelled(root, **labels):
    for patient, label in labels.items():
        save(root / f"images/{patient}.nii", noise(label.shape[:3]))
        save(root / f"labels/{patient}.nii", label)
    return root


def test_counts_equal_those_of_a_dense_table():
    rng = np.random.default_rng(0)
    table = rng.integers(0, 9, (7, 6)) * (rng.random((7, 6)) < 0.4)
    table[3] = [0, 0, 0, 0, 0, 50]
    rows, columns = (part[::-1] for part in table.nonzero())
    counts = ClassCounts.from_entries(rows, columns, table[rows, columns], 7)
    changed = counts.ignoring(5, 50).flipped()
    changed = changed.relabelled(np.array([0, 2, 2, 0, 1])[changed.classes])
    expected = np.stack([0 * table[:, 0], table[:, 4], table[:, 1] + table[:, 2]], 1)[::-1]
    for index, row in enumerate(expected):
        assert [*map(list, changed.of(index))] == [list(row.nonzero()[0]), list(row[row > 0])]
    chosen = np.array([6, 0, 0, 3, 2])
    np.testing.assert_array_equal(changed.pairs(chosen), expected[chosen].nonzero())
    assert np.flatnonzero(changed.ignored).tolist() == [3]


def test_memory_follows_the_counts_that_are_not_zero(tmp_path, store):
    label = np.arange(1, 20_001, dtype=np.int16).reshape(8, 5, 500)
    convert(save_labelled(tmp_path / "in", a=label), store)
    opened = catalog(store)
    tracemalloc.start()
    counts = opened.class_counts(opened.record(0), "label", "axial")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20_000 * 500 * 4 / 6
    assert counts.of(499)[0].tolist() == sorted(label[..., 499].flat)


def test_an_unlabelled_patient_holds_the_ignore_value(source, store):
    with pytest.raises(ConversionError, match="--allow-unlabelled"):
        convert(source, store)
    listing = command("convert", source, store, "--allow-unlabelled", "--dry-run").out
    assert "label  (unlabelled)" in listing
    result = command(
        "convert", source, store, "--allow-unlabelled", "--plane", "axial", "--plane", "sagittal"
    )
    assert (result.status, "ignore value of 'label' is 255" in result.out) == (0, True)
    opened = catalog(store)
    assert opened.settings.ignore_values == {"label": 255}
    assert [patient.labelled for patient in opened] == [True, True, False]
    for plane in ("axial", "sagittal"):
        assert (slices(store, "u", "label", plane) == 255).all()
        counts = opened.class_counts(opened.record(2), "label", plane)
        assert (counts.present, counts.ignored.all()) == ((), True)
    assert command("verify", store, "--sources").status == 0
    assert (
        convert(source, store, allow_unlabelled=True, plane=["axial", "sagittal"]).converted == []
    )


def test_info_tells_who_and_what_was_annotated(tmp_path, store):
    source = tmp_path / "in"
    for patient, organs in {"a": ["liver", "spleen"], "b": ["liver"], "c": []}.items():
        save(source / patient / "ct.nii", noise())
        for row, organ in enumerate(organs):
            save(
                source / patient / f"segmentations/{organ}.nii",
                np.uint8(np.indices(SHAPE)[0] == row),
            )
    assert command("convert", source, store, "--allow-unlabelled").status == 0
    described = info(store)
    assert [patient["annotated"]["label"] for patient in described["patients"]] == [[1, 2], [1], []]
    assert [(row["name"], row["annotated"]) for row in described["classes"]["label"]] == [
        ("liver", 2),
        ("spleen", 1),
    ]
    text = command("info", store).out
    assert "Labels   none for 1 patient: c" in text
    assert "ignore value 255" in text
    assert [line.split()[-1] for line in text.splitlines()[-2:]] == ["spleen", "everything"]


def test_the_ignore_value_is_no_class_and_stays_over_reruns(source, store):
    save(source / "labels/p1.nii.gz", np.full(SHAPE, 255, np.uint8))
    convert(source, store, allow_unlabelled=True)
    ignore = catalog(store).settings.ignore_values["label"]
    assert ignore not in (0, 1, 2, 3, 255)
    save(source / "labels/p1.nii.gz", classes())
    save(source / "images/v.nii.gz", noise())
    (store / "catalog.jsonl").unlink()
    assert convert(source, store, allow_unlabelled=True).converted == ["p1", "v"]
    assert (slices(store, "v", "label") == ignore).all()

    save(source / "labels/v.nii.gz", np.full(SHAPE, ignore, np.int16))
    with pytest.raises(ConversionError, match=f"v: .*class {ignore}.*ignore value.*--overwrite"):
        convert(source, store, allow_unlabelled=True)
    convert(source, store, allow_unlabelled=True, overwrite=True)
    assert catalog(store).settings.ignore_values["label"] != ignore


def test_a_class_of_a_partly_labelled_patient_is_not_taken_as_the_ignore_value(tmp_path, store):
    source = save_labelled(tmp_path / "in", a=classes(), b=np.full(SHAPE, 255, np.uint8))
    save(source / "lesions/a.nii", classes())
    field = {name: f"{name}s/{{patient}}.nii" for name in ("image", "label", "lesion")}
    convert(source, store, field=field, label=["label", "lesion"], allow_unlabelled=True)
    ignore = catalog(store).settings.ignore_values
    assert ignore["label"] != ignore["lesion"] == 255
    assert (record(store, "b").labelled, record(store, "b").annotated) == (True, {"lesion": ()})


def test_a_label_map_that_comes_or_goes_is_noticed(source, store):
    convert(source, store, allow_unlabelled=True)
    (source / "labels/p1.nii.gz").rename(source / "labels/u.nii.gz")
    assert command("verify", store, "--sources").err.count("Failed:") == 2
    with pytest.warns(AsyncSliceWarning, match="p1: Its 'label' has gone"):
        assert convert(source, store, allow_unlabelled=True).converted == ["p1", "u"]
    assert [patient.labelled for patient in catalog(store)] == [True, False, True]


def test_the_flag_alone_converts_nobody(tmp_path, store):
    source = save_pairs(tmp_path / "in")
    convert(source, store)
    assert convert(source, store, allow_unlabelled=True).converted == []
    assert catalog(store).settings.ignore_values == {"label": 255}


def test_nnunets_ignore_class_is_no_class_and_fills_missing_maps(tmp_path, store):
    source, label = tmp_path / "in", np.full(SHAPE, 2, np.uint8)
    label[0, 0, 1], label[0, 0, 2] = 1, 0
    save(source / "imagesTr/a_0000.nii", noise())
    save(source / "labelsTr/a.nii", label)
    convert(source, store)
    assert classes_by_slice(store) == [(2,), (1, 2), (2,), (2,)]

    names = {"background": 0, "lesion": 1, "ignore": 2}
    (source / "dataset.json").write_text(json.dumps({"labels": names}))
    with pytest.warns(AsyncSliceWarning, match="value 2 of 'label' as `ignore`"):
        assert convert(source, store).converted == []
    assert classes_by_slice(store) == [(), (1,), (), ()]
    counts = SliceDataset(store).source.labels["label"].counts(0)
    assert counts.ignored.tolist() == [True, False, False, True]
    assert [row["value"] for row in info(store)["classes"]["label"]] == [1]

    save(source / "imagesTr/b_0000.nii", noise())
    convert(source, store, allow_unlabelled=True)
    assert (slices(store, "b", "label") == 2).all()


def two_organs():
    label = np.zeros(SHAPE, np.uint8)
    label[2:4, 2, 1:3], label[1, 1, 2] = 1, 2
    return label


@pytest.mark.parametrize(("order", "background"), [([0, 1, 2], 0), ([1, 2, 0], 2), ([1, 2], None)])
def test_one_hot_channels_are_classes_and_their_background_is_none(
    tmp_path, store, order, background
):
    masks = np.uint8(two_organs()[..., None] == order)
    source = save_labelled(tmp_path / "in", a=masks, b=np.uint8(np.zeros((*SHAPE, 1)) == order))
    save(source / "images/u.nii", noise())
    convert(source, store, plane=["axial", "sagittal"], allow_unlabelled=True)
    assert catalog(store).settings.one_hot == {"label": background}
    assert classes_by_slice(store) == [(), (1,), (1, 2), ()] + [()] * 8
    assert classes_by_slice(store, plane="sagittal")[:6] == [(), (2,), (1,), (1,), (), ()]
    assert [row["voxels"] for row in info(store)["classes"]["label"]] == [4, 1]
    assert slices(store, "u", "label").shape[0] == len(order)


def test_channels_of_several_values_are_counted_by_value(tmp_path, store):
    raters = np.stack([two_organs()] * 2, -1)
    convert(save_labelled(tmp_path / "in", a=raters, b=np.uint8(raters == 1)), store)
    assert classes_by_slice(store) == [(), (1,), (1, 2), (), (), (1,), (1,), ()]


def test_a_one_hot_store_refuses_a_map_of_several_values(tmp_path, store):
    raters = np.stack([two_organs()] * 2, -1)
    convert(save_labelled(tmp_path / "in", a=np.uint8(raters == [1, 2])), store)
    with pytest.raises(ConversionError, match="b: .*one-hot.*--overwrite"):
        convert(save_labelled(tmp_path / "in", b=raters), store)


def test_a_rerun_counts_the_channels_of_a_store_that_has_not(tmp_path, store, monkeypatch):
    source = save_labelled(tmp_path / "in", a=np.uint8(two_organs()[..., None] == [0, 1, 2]))
    with monkeypatch.context() as patch:
        patch.setattr("asyncslice.conversion.counting.may_be_one_hot", lambda *_: False)
        convert(source, store)
    assert classes_by_slice(store) == [(1,)] * 4
    with pytest.warns(AsyncSliceWarning, match="channels of 'label' now count as its classes"):
        assert convert(source, store).converted == ["a"]
    assert classes_by_slice(store) == [(), (1,), (1, 2), ()]
    assert convert(source, store).warnings == []
