"""Augmented slices, patches, tiles and volumes over the network equal those from the disk."""

import numpy as np
import pytest
from support import frozen

from asyncslice import AsyncSliceLoader, SliceDataset, StoreError, augment

STEPS = (*augment.nnunet(1), augment.Rotate(40), augment.Elastic(p=0.5))


def epoch(dataset, **options):
    options = {"shuffle": "exact", "seed": 1, "num_workers": 0, "output": "numpy", **options}
    with AsyncSliceLoader(dataset, 6, **options) as loader:
        return [frozen(batch) for batch in loader]


@pytest.mark.parametrize(
    "options",
    [{"size": (8, 8), "context": 1}, {"size": (3, 6, 6), "spacing": (2.7, 0.8, 1.3)}],
    ids=["2.5D", "3D"],
)
def test_augmented_batches_equal_the_local_ones(url, store, options, tmp_path):
    expected = epoch(SliceDataset(store, **options).augment(*STEPS))
    remote = SliceDataset(url, cache_dir=tmp_path / "cache", **options).augment(*STEPS)
    assert epoch(remote) == expected
    assert epoch(remote.map(dict), threads_per_worker=1) == expected
    assert epoch(remote, num_workers=1) == expected


def test_tiles_and_volumes_equal_the_local_ones(url, store):
    options = {"size": (4, 8, 8), "spacing": (1.5, 1.2, 1), "patients": ["b", "d"]}
    remote, local = SliceDataset(url, **options), SliceDataset(store, **options)
    assert epoch(remote.tiles()) == epoch(local.tiles())
    for patient in "bd":
        np.testing.assert_equal(remote.volume(patient), local.volume(patient))


def test_a_foreground_patch_fetches_each_slice_that_it_touches_once(url, server):
    dataset = SliceDataset(url, slices={"c": [4]}, size=(3, 4, 4)).augment(augment.Crop(1))
    np.random.seed(1)  # Near an edge, the window would move inward and off its voxel.
    assert dataset[0]["label"][0, 1, 2, 2]
    ranges = [(exchange.path, exchange.headers["range"]) for exchange in server.chunks()]
    assert len(ranges) == len(set(ranges)) == 2 * 3


def test_a_label_that_cannot_be_fetched_for_a_crop_names_its_sample(url, server):
    server.fault = lambda exchange: (
        exchange.is_chunk and "/c/label/" in exchange.path and exchange.refuse(403)
    )
    dataset = SliceDataset(url, slices={"a": [0, 2], "c": [4]}, fields=["image"], size=(4, 4))
    with pytest.raises(StoreError, match="patient 'c', slice 4"):
        epoch(dataset.augment(augment.Crop(1)))
