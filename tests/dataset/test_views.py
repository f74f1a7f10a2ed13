"""Several views of one window, and the steps that other tasks than segmentation need."""

from collections import Counter

import nibabel as nib
import numpy as np
import pytest
from scipy.stats import chisquare, kstest
from support import frozen, save_scan
from support.augment import AFFINES, SHAPE, from_source
from support.study import one_batch

from asyncslice import AsyncSliceLoader, SliceDataset, UsageError, View, augment, concat, convert
from asyncslice.augment import Brightness, Crop, Elastic, Flip, Noise, OneOf, Rotate, Translate

SIZES = [(6, 8, 8), (8, 8)]


@pytest.fixture(scope="module")
def scans(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("views"), np.random.default_rng(0)
    for name, affine in AFFINES.items():
        for field, scaling in (("mr", (2, -100)), ("ct", None)):
            save_scan(
                folder / "in" / name / f"{field}.nii",
                rng.integers(1, 999, SHAPE, "i2"),
                affine,
                scaling,
            )
        save_scan(folder / "in" / name / "label.nii", rng.integers(0, 3, SHAPE, "u1"), affine)
    fields = [f"{field}={{patient}}/{field}.nii" for field in ("mr", "ct", "label")]
    convert(folder / "in", folder / "s", field=fields, workers=0)
    return folder


@pytest.fixture
def dataset(scans):
    return SliceDataset(scans / "s")


def centres(view):
    middle = (np.array([1, *view["mr"].shape[2:]][-3:]) - 1) / 2
    return (view["affine"] @ [*middle[::-1], 1])[:, :3]


@pytest.mark.parametrize("size", SIZES)
def test_the_datasets_steps_are_shared_and_a_views_are_its_own(dataset, size):
    shared = (
        dataset.with_options(size=size)
        .per_patient(2)
        .augment(Crop(0.5), Rotate(30), Elastic(), Noise(1, 9))
    )
    views = shared.views(
        weak=View(), ct=View(fields=["ct"]), a=View(Noise(5, 9)), b=View(Noise(5, 9))
    )
    batch, plain = one_batch(views, seed=0), one_batch(shared, seed=0)
    assert list(batch) == ["weak", "ct", "a", "b", "patient", "slice"]
    assert frozen(batch["weak"]) == frozen({name: plain[name] for name in ("mr", "ct", "label")})
    assert frozen(batch["ct"]) == frozen({"ct": plain["ct"]})
    noises = [(batch[name]["mr"] - plain["mr"]).ravel() for name in "ab"]
    assert all(5 < noise.std() < 9 for noise in noises) and abs(np.corrcoef(noises)[0, 1]) < 0.15
    assert np.array_equal(batch["a"]["label"], plain["label"])


@pytest.mark.parametrize("size", SIZES)
def test_views_at_several_scales_share_their_centre_and_equal_scipy(dataset, scans, size):
    axes = len(size)
    crops = dataset.with_options(size=size, attributes=["affine"]).per_patient(2)
    views = crops.augment(Crop(), Rotate(20)).views(
        near=View(Flip()),
        small=View(size=(4,) * axes, normalize={"ct": (0, 1000)}),
        far=View(Rotate(40), size=(7,) * axes, spacing=(3,) * axes),
    )
    batch = one_batch(views, seed=0)
    for name, scale in (("near", 1), ("small", 1000), ("far", 1)):
        view = batch[name]
        np.testing.assert_allclose(centres(view), centres(batch["near"]), atol=1e-6)
        for patient, affine, image in zip(
            batch["patient"], view["affine"], view["ct"], strict=True
        ):
            shape = (1, *image.shape[1:])[-3:]
            expected, clear = from_source(scans / "in" / patient / "ct.nii", affine, shape, 1, None)
            np.testing.assert_allclose(
                image.reshape(shape)[clear] * scale, expected[clear], atol=0.2
            )


def test_views_of_a_point_need_no_size_in_the_dataset(dataset):
    points = dataset.at([{"patient": "flipped", "x": 5, "y": 6, "z": 7}], space="voxel")
    (sample,) = points.views(a=View(size=(4, 4, 4)), b=View(size=(7, 5, 6)))
    assert sample["a"]["ct"][0, 2, 2, 2] == sample["b"]["ct"][0, 3, 2, 3]
    assert np.array_equal(sample["a"]["ct"], sample["b"]["ct"][:, 1:5, :4, 1:5])


def test_a_chunk_is_read_once_for_all_views(dataset):
    def bytes_read(dataset):
        with AsyncSliceLoader(dataset.select([1]), num_workers=0, seed=0, output="numpy") as loader:
            assert len(list(loader)) == 1
            return loader.stats["bytes_read"]

    crops = dataset.with_options(size=(6, 8, 8)).per_patient().augment(Crop())
    views = crops.views(a=View(Noise()), b=View(Flip(1)), c=View(size=(2, 4, 4)))
    assert bytes_read(views) == bytes_read(crops)


@pytest.mark.parametrize("size", SIZES)
def test_workers_transforms_concat_and_a_resume_give_the_same_bytes(dataset, size):
    def epoch(dataset, state=None, workers=0):
        with AsyncSliceLoader(
            dataset, 3, True, num_workers=workers, seed=0, output="numpy"
        ) as loader:
            if state:
                loader.load_state_dict(state)
            return [
                ([frozen(batch[name]) for name in "ab"], loader.state_dict()) for batch in loader
            ]

    crops = dataset.with_options(size=size).per_patient(3).augment(Crop(above=900), Translate(2))
    views = crops.views(
        a=View(OneOf(Elastic(), Rotate(20)), augment.BiasField(fields="mr")),
        b=View(Elastic(), augment.Cutout(), spacing="median"),
    )
    whole = epoch(views)
    assert epoch(views, workers=2) == epoch(views.map(dict)) == epoch(concat([views])) == whole
    assert epoch(views, whole[1][1]) == whole[2:]
    assert views.preview(2).height > crops.preview(2).height


def test_a_step_changes_only_its_fields(dataset):
    typed = dataset.with_options(size=(8, 8), dtypes={"ct": "int16"}).per_patient()
    plain, noisy = one_batch(typed), one_batch(typed.augment(Noise(5, 9, fields=["mr"])))
    assert np.array_equal(noisy["ct"], plain["ct"]) and (noisy["mr"] != plain["mr"]).all()
    both = dataset.augment(Brightness(2, 2, fields="ct"), Brightness(3, 3))[0]
    assert np.array_equal(both["ct"], 6 * dataset[0]["ct"])
    assert np.array_equal(both["mr"], 3 * dataset[0]["mr"])


def test_one_of_takes_each_step_equally_often(dataset):
    steps = Brightness(2, 2), Brightness(3, 3, p=0.5), OneOf(Brightness(5, 5), Flip(1))
    voxels = dataset.with_options(size=(1, 2), fields=["ct"]).select([0] * 2400)
    drawn = one_batch(voxels.augment(OneOf(*steps, p=0.75)), seed=0)["ct"][:, 0, 0, 0]
    first, second = voxels[0]["ct"].ravel()
    shares = {first: 3, 2 * first: 2, 3 * first: 1, 5 * first: 1, second: 1}
    counts = Counter(drawn)
    assert counts.keys() == shares.keys()
    assert (
        chisquare([counts[key] for key in shares], [300 * n for n in shares.values()]).pvalue > 1e-3
    )


@pytest.mark.parametrize("size", SIZES)
def test_translate_shifts_by_millimetres(dataset, size):
    crops = dataset.with_options(size=size, attributes=["affine"]).per_patient().select([0] * 300)
    shifts = centres(one_batch(crops.augment(Translate(4)), seed=0)) - centres(one_batch(crops))
    for axis in range(len(size)):
        assert kstest(shifts[:, axis], "uniform", (-4, 8)).pvalue > 1e-3
    assert len(size) == 3 or abs(shifts[:, 2]).max() < 1e-9


@pytest.mark.parametrize(("above", "draws"), [(1800, 3000), (1892, 400)])
@pytest.mark.parametrize("size", [(1, 1, 1), (1, 1)])
def test_crop_above_draws_all_such_voxels_evenly(dataset, size, above, draws):
    options = {"size": size, "attributes": ["affine"], "normalize": "zscore"}
    voxels = dataset.filter(lambda record: record.patient == "flipped").with_options(**options)
    batch = one_batch(voxels.per_patient(draws).augment(Crop(above=above)), seed=0)
    mr = dataset.volume("flipped")["mr"]
    values = batch["mr"].ravel() * mr.std() + mr.mean()
    drawn = Counter(map(bytes, batch["affine"]))
    assert values.min() > above + 1 and len(drawn) == (mr > above).sum()
    assert chisquare(list(drawn.values())).pvalue > 1e-3


def test_crop_above_needs_no_labels(dataset):
    images = dataset.with_options(fields=["ct"], size=(1, 1)).select([3] * 50)
    assert one_batch(images.augment(Crop(above=900)))["ct"].min() > 900


@pytest.mark.parametrize("kind", ["store", "files", "function"])
def test_crop_above_takes_any_window_of_a_dark_patient_and_is_refused_if_all_are(tmp_path, kind):
    dark = np.arange(60, dtype=np.int16).reshape(3, 4, 5)
    volumes = {"a_dark": dark, "bright": dark + 100}
    for name, voxels in volumes.items():
        (tmp_path / "in").mkdir(exist_ok=True)
        nib.save(nib.Nifti1Image(voxels.T, np.eye(4)), tmp_path / "in" / f"{name}.nii")
    if kind == "store":
        convert(tmp_path / "in", tmp_path / "store", label="none", workers=0)
        dataset = SliceDataset(tmp_path / "store")
    elif kind == "files":
        dataset = SliceDataset.from_files(tmp_path / "in", label="none")
    else:
        slices = dict.fromkeys(volumes, 3)
        dataset = SliceDataset.from_function(lambda name: {"image": volumes[name]}, slices)
    voxels = dataset.with_options(size=(1, 1, 1), normalize=(0, 256)).per_patient(100)
    drawn = one_batch(voxels.augment(Crop(above=158)), seed=0)["image"].reshape(2, 100) * 256
    assert len(set(drawn[0])) > 30 and set(drawn[1]) == {159}
    with pytest.raises(UsageError, match="No voxel of 'image' .* above 159: the greatest is 159"):
        voxels.augment(Crop(above=159))


def test_what_makes_no_sense_is_refused_when_it_is_made(dataset):
    sized = dataset.with_options(size=(8, 8))
    for make, message in (
        (lambda: sized.views(), "named Views"),
        (lambda: sized.views(a=Flip()), "named Views"),
        (lambda: sized.views(slice=View()), "'slice' twice"),
        (lambda: sized.views(a=View()).views(b=View()), "views already"),
        (lambda: sized.map(dict).views(a=View()), "views before map"),
        (lambda: sized.views(a=View(Crop())), "cannot have a Crop"),
        (lambda: sized.views(a=View(size=(4, 4, 4))), "same number of axes"),
        (lambda: sized.views(a=View(fields=["pet"])), "no field 'pet'"),
        (lambda: sized.augment(Elastic()).views(a=View(Flip())), "Elastic deforms one window"),
        (lambda: sized.views(tile=View()).tiles(), "'tile' twice"),
        (lambda: dataset.views(a=View(), b=View(spacing=(2, 2))), "needs a size"),
        (lambda: View(pad=0), "no option 'pad'"),
        (lambda: View(print), "View takes steps"),
        (lambda: sized.augment(Noise(fields=["label"])), "no image field 'label'"),
        (lambda: OneOf(), "needs steps"),
        (lambda: OneOf(Crop(), Flip()), "Crop cannot"),
        (lambda: Crop(0.5, above=0), "Leave foreground"),
        (lambda: Translate(-1), "millimetres must be"),
        (lambda: concat({"a": sized.views(a=View()), "b": sized}), "differ in their views"),
    ):
        with pytest.raises(UsageError, match=message):
            make()
