"""foreground_statistics, against NumPy on nibabel's volumes."""

import json
import tracemalloc

import numpy as np
import pytest
from support import nibabel_slices, save_scan
from support.study import Site, one_batch

from asyncslice import SliceDataset, UsageError, View, augment, concat, convert
from asyncslice.dataset.foreground_statistics import Histogram


def figures(patients):
    """Those of a sample that takes equally many voxels from each patient."""
    patients = [np.ravel(values).astype(np.float64) for values in patients]
    values = np.concatenate(patients)
    weights = np.concatenate([np.full(len(own), 1 / len(own)) for own in patients])
    mean = np.average(values, weights=weights)
    std = np.average((values - mean) ** 2, weights=weights) ** 0.5
    count, order = max(map(len, patients)), np.argsort(values)
    ends = np.rint(np.cumsum(weights[order]) * count).astype(int)
    low, high = np.percentile(values[order].repeat(np.diff(ends, prepend=0)), (0.5, 99.5))
    return {"low": low, "high": high, "mean": mean, "std": std}


def exactly(values):
    return pytest.approx(figures(values), rel=1e-12)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    labels, depths = {"liver": 1, "spleen": 2, "ignore": 3}, {"a": 5, "b": 4, "u": 2}
    return Site(tmp_path_factory.mktemp("ct") / "site", labels, depths, unlabelled=["u"])


@pytest.fixture(params=["store", "files"])
def either(request, site):
    if request.param == "store":
        return SliceDataset(site.store)
    return SliceDataset.from_files(site.folder, allow_unlabelled=True)


def voxels(site, patient, classes, slices=slice(None)):
    return site.image(patient)[slices][np.isin(site.label(patient)[slices], classes)]


def test_only_the_datasets_own_labelled_voxels_count(site, either):
    whole = either.foreground_statistics()
    assert whole == {"image": exactly([voxels(site, one, (1, 2)) for one in "ab"])}
    some = either.with_options(classes={"spleen": 200}, fields=["image"]).select([5, 2, 2, 1, 9])
    expected = exactly([voxels(site, "a", 2, [2]), voxels(site, "b", 2, [0])])
    assert some.foreground_statistics() == {"image": expected}
    shaped = either.with_options(normalize="zscore", spacing=(2, 2), size=(4, 4), context=1)
    assert shaped.augment(augment.Noise(p=1)).map(print).foreground_statistics() == whole
    assert either.with_options(size=(4, 4, 4)).tiles(0).foreground_statistics() == whole


def test_the_value_normalises_after_a_json_round_trip(site, either):
    saved = json.dumps(either.foreground_statistics())
    low, high, mean, std = figures([voxels(site, one, (1, 2)) for one in "ab"]).values()
    image = one_batch(either.with_options(normalize=json.loads(saved)))["image"]
    expected = (np.concatenate([site.image(one) for one in "abu"]).clip(low, high) - mean) / std
    np.testing.assert_allclose(image, expected, atol=1e-6)
    assert len(saved) < 150


def test_each_channel_has_its_figures_over_all_sites(tmp_path):
    sites = {
        "a": Site(tmp_path / "a", {"liver": 1, "ignore": 2}, {"p": 3}, channels=("CT", "PET")),
        "b": Site(tmp_path / "b", {"liver": 1, "spleen": 2}, {"p": 3}, channels=("CT", "PET")),
    }
    study = concat({name: SliceDataset(site.store) for name, site in sites.items()})
    found = study.foreground_statistics()
    image = study.with_options(normalize=json.loads(json.dumps(found)))[0]["image"]
    masks = {"a": sites["a"].label("p") == 1, "b": sites["b"].label("p") > 0}
    for channel in range(2):
        values = [sites[name].image("p", channel)[mask] for name, mask in masks.items()]
        assert {name: each[channel] for name, each in found["image"].items()} == exactly(values)
        low, high, mean, std = figures(values).values()
        expected = (sites["a"].image("p", channel)[0, 0].clip(low, high) - mean) / std
        np.testing.assert_allclose(image[channel], expected, atol=1e-6)


def test_scaled_and_float_scans_with_one_hot_labels(tmp_path):
    rng, values = np.random.default_rng(0), []
    for name, dtype, scaling in (("a", "i2", (0.37, -9)), ("b", "u1", (-2, 5)), ("c", "f4", None)):
        image, mask = rng.uniform(0, 250, (9, 8, 4)).astype(dtype), rng.random((9, 8, 4)) < 0.3
        if dtype == "f4":
            image[::2, 0] = np.nan
        paths = [tmp_path / "in" / folder / f"{name}.nii.gz" for folder in ("images", "labels")]
        save_scan(paths[0], image, scaling=scaling)
        save_scan(paths[1], np.stack([~mask, mask], -1).astype(np.uint8))
        inside = nibabel_slices(paths[0])[nibabel_slices(paths[1])[:, 1:] > 0]
        values.append(inside[np.isfinite(inside)])
    with pytest.warns(match="NaN"):
        convert(tmp_path / "in", tmp_path / "out.zarr", workers=0)
    assert SliceDataset(tmp_path / "out.zarr").foreground_statistics() == {"image": exactly(values)}


def test_a_large_organ_does_not_outweigh_a_small_one():
    rng = np.random.default_rng(0)
    images = {"large": rng.normal(100, 5, (50, 20, 20)), "small": rng.normal(0, 5, (1, 20, 20))}
    load = lambda name: {"ct": images[name], "label": np.ones(images[name].shape, bool)}  # noqa: E731
    found = SliceDataset.from_function(load, {"large": 50, "small": 1}).foreground_statistics()
    even = np.concatenate([images["large"], images["small"].repeat(50, axis=0)])
    low, high = np.percentile(even, (0.5, 99.5))
    expected = {"low": low, "high": high, "mean": even.mean(), "std": even.std()}
    assert found == {"ct": pytest.approx(expected, rel=1e-12)}


def test_a_function_is_a_source_too():
    image = np.arange(24.0).reshape(2, 3, 4)
    dataset = SliceDataset.from_function(lambda _: {"ct": image, "label": image % 3 > 0}, {"p": 2})
    assert dataset.foreground_statistics() == {"ct": exactly([image[image % 3 > 0]])}
    with pytest.raises(UsageError, match="no label field 'label'"):
        SliceDataset.from_function(lambda _: {"ct": image}, {"p": 2}).foreground_statistics()


def test_statistics_of_other_channels_are_refused_as_soon_as_that_can_be_known(either):
    five = {"low": [0] * 5, "high": [9] * 5, "mean": [4] * 5, "std": [2] * 5}
    image = either.fields[0]
    for make in (
        lambda: either.with_options(normalize=five),
        lambda: either.with_options(normalize={image: ["zscore", five]}),
        lambda: either.views(a=View(normalize=five)),
    ):
        with pytest.raises(UsageError, match=f"statistics of 5 channels, but '{image}' of"):
            make()
    assert len(either.with_options(normalize=five, fields=["label"])[0]["label"]) == 1
    load = lambda _: {"ct": np.ones((2, 1, 3, 3))}  # noqa: E731
    unloaded = SliceDataset.from_function(load, {"p": 1}, normalize=five)
    with pytest.raises(UsageError, match="5 channels, but 'ct' of .* has 2"):
        unloaded[0]


def test_many_distinct_values_take_bounded_memory(monkeypatch):
    monkeypatch.setattr("asyncslice.dataset.foreground_statistics._MAX_DISTINCT", 2**14)
    blocks = np.random.default_rng(0).normal(50, 200, (200, 5000))
    histogram = Histogram()
    tracemalloc.start()
    for block in blocks:
        histogram.add(block, 1, 0)
    found, (_, peak) = histogram.figures(), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    expected = figures([blocks])
    assert found == pytest.approx(expected, rel=5e-4) and peak < blocks.nbytes / 2
    assert [found["mean"], found["std"]] == pytest.approx(
        [expected["mean"], expected["std"]], 1e-12
    )


def test_without_foreground_or_images_it_says_so(either):
    with pytest.raises(UsageError, match="no labelled voxel"):
        either.select([1, 9]).foreground_statistics()
    with pytest.raises(UsageError, match="only label maps"):
        either.with_options(fields=["label"]).foreground_statistics()
