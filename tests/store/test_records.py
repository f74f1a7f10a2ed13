"""What the catalog tells of a patient without a voxel being read."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from support.conversion import CHECKOUT, noise, save

from asyncslice import SliceDataset, convert
from asyncslice.store.counts import ClassCounts
from asyncslice.store.packing import pack_numbers, unpack_numbers

TURNED = np.array([[0, -1, 0, 0], [0, 0, 1, 0], [-1, 0, 0, 0], [0, 0, 0, 1]])
PLANES = ["axial", "coronal", "sagittal"]


@pytest.mark.parametrize("numbers", [[], [0], [2**32 - 1, 0, 2**31, 2**31 - 1, 7, 7, 300, 44]])
def test_numbers_survive_packing(numbers):
    text = pack_numbers(np.array(numbers, np.int64))
    assert unpack_numbers(text, len(numbers)).tolist() == numbers


@pytest.mark.parametrize("seed", range(12))
def test_runs_answer_as_a_dense_table_does(seed):
    rng = np.random.default_rng(seed)
    table = rng.integers(1, 10**6, (40, 9)) * (rng.random((40, 9)) < seed / 11)
    table[:, 0] = 0
    slices, classes = table.nonzero()
    counts = ClassCounts.from_entries(slices, classes, table[slices, classes], 40)
    counts = replace(counts, run_voxels=pack_numbers(counts.run_voxels))
    for found, expected in (counts, table), (counts.flipped(), table[::-1]):
        np.testing.assert_array_equal([found.slices, found.classes], expected.nonzero())
        np.testing.assert_array_equal(found.voxels, expected[expected > 0])
        np.testing.assert_array_equal(found.holds_any(), expected.any(axis=1))
        np.testing.assert_array_equal(found.holds_any([2, 7, 99]), expected[:, [2, 7]].any(axis=1))
        some = np.array([39, 3, 0, 3])
        assert found.present_in(some) == np.flatnonzero(expected[some].any(axis=0)).tolist()
        np.testing.assert_array_equal(found.totals(), expected.sum(axis=0)[list(found.present)])


def test_the_nonzero_box_spans_all_images_in_every_plane(tmp_path):
    first, second = np.zeros((2, 9, 8, 7), "int16")
    first[2:4, 1:3, 3:5], second[6, 2, 1] = 5, -1
    for name, voxels in {
        "t1": first,
        "t2": second,
        "seg": noise(first.shape, "uint8", high=2),
    }.items():
        save(tmp_path / f"in/a/{name}.nii", voxels, TURNED)
    field = {name: f"{{patient}}/{name}.nii" for name in ("t1", "t2", "seg")}
    convert(tmp_path / "in", tmp_path / "store", field=field, label="seg", plane=PLANES)
    for plane in PLANES:
        dataset = SliceDataset(tmp_path / "store", plane=plane)
        volume = dataset.volume("a")
        places = np.argwhere((volume["t1"][0] != 0) | (volume["t2"][0] != 0))
        expected = np.column_stack([places.min(axis=0), places.max(axis=0) + 1])
        np.testing.assert_array_equal(dataset.source.facts(0).nonzero_box, expected)


@pytest.mark.parametrize(
    ("name", "values", "masks"),
    [("v1", {0, 1, 2}, {None: 2}), ("v2", {0, 1, 200, 255}, {None: 1, (): 1})],
)
def test_older_stores_tell_their_label_values_and_masks(name, values, masks):
    source = SliceDataset(CHECKOUT / f"tests/fixtures/{name}.zarr").source
    labels = source.labels["label"]
    assert (labels.values(), labels.mask_sets()) == (values, Counter(masks))
    assert source.facts(0).nonzero_box is None
