"""Several datasets as one, against nibabel's view of each."""

import pickle

import nibabel as nib
import numpy as np
import pytest
from support import frozen, ids
from support.study import ORGANS, Site, one_batch, pairs

from asyncslice import (
    AsyncSliceLoader,
    AsyncSliceWarning,
    ForegroundSampler,
    SliceDataset,
    UsageError,
    VolumeWriter,
    augment,
    concat,
    convert,
)

TABLES = {"a": {1: 1, 2: 2, 3: 3}, "b": {6: 1, 1: 2, 2: 3, 300: 3}}


@pytest.fixture(scope="module")
def sites(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sites")
    first = {"liver": 1, "spleen": 2, "kidney_both": 3}
    second = {"spleen": 1, "kidney_left": 2, "liver": 6, "kidney_right": 300}
    return {
        "a": Site(folder / "a", first, {"p0": 4, "p1": 3, "p2": 2}, unlabelled=["p2"]),
        "b": Site(folder / "b", second, {"p0": 3, "p1": 5}, spacing=2.0),
    }


@pytest.fixture
def parts(sites):
    return {name: SliceDataset(site.store, classes=ORGANS) for name, site in sites.items()}


def check_against_files(batch, sites):
    for row, (patient, index) in enumerate(ids(batch)):
        name, patient = patient.split("/")
        assert np.array_equal(batch["image"][row], sites[name].image(patient)[index])
        assert np.array_equal(
            batch["label"][row], sites[name].label(patient, TABLES[name], 255)[index]
        )


def test_parts_keep_their_classes_selection_and_order(sites, parts):
    parts = {"b": parts["b"].select([7, 0, 7, 3]), "a": parts["a"].shuffle(1)}
    study = concat(parts).with_options(attributes=["dataset", "labelled"])
    batch = one_batch(study, num_workers=1)
    assert ids(batch) == [
        (f"{name}/{patient}", index) for name in "ba" for patient, index in pairs(parts[name])
    ]
    check_against_files(batch, sites)
    assert batch["dataset"] == study.attribute_values("dataset") == ["b"] * 4 + ["a"] * 9
    assert batch["labelled"].tolist() == [one != "a/p2" for one in batch["patient"]]
    assert study.class_names == {0: "background", 1: "liver", 2: "spleen", 3: "kidney_*"}
    assert np.array_equal(pickle.loads(pickle.dumps(study))[0]["label"], batch["label"][0])


def test_unconverted_files_join_each_other(sites):
    study = concat(
        {
            name: SliceDataset.from_files(site.folder, classes=ORGANS, allow_unlabelled=True)
            for name, site in sites.items()
        }
    )
    check_against_files(one_batch(study, shuffle=True), sites)


def test_functions_join_each_other():
    def load(key):
        return {"image": np.full((2, 3, 3), key), "label": np.full((2, 3, 3), key, np.uint8)}

    first = SliceDataset.from_function(load, {1: 2}, classes={1: 5})
    batch = one_batch(first + SliceDataset.from_function(load, {2: [1]}))
    assert ids(batch) == [("1", 0), ("1", 1), ("2", 1)]
    assert batch["label"][:, 0, 0, 0].tolist() == [5, 5, 2]


def test_a_list_keeps_ids_and_equals_the_whole_that_was_split(parts):
    whole = parts["a"].with_options(spacing="median", size="max")
    joined = whole.select(range(4)) + whole.select([]) + whole.select(range(4, 9))
    assert frozen(one_batch(joined)) == frozen(one_batch(whole))
    assert joined.windows.fingerprint(joined.source) == whole.windows.fingerprint(whole.source)
    assert len(concat([whole.select([])])) == 0


def test_nested_names_and_classes_compose(sites, parts):
    study = concat({"all": concat(parts)}).with_options(classes={"kidney_*": 1})
    assert study.patients[-1] == "all/b/p1" and set(study.attribute_values("dataset")) == {"all"}
    assert np.array_equal(study[-1]["label"], sites["b"].label("p1", {2: 1, 300: 1})[4])
    assert (study[8]["label"] == 255).all()


def test_planes_of_one_store_join(sites, tmp_path):
    convert(sites["b"].folder, tmp_path / "b.zarr", plane=["axial", "coronal"], workers=0)
    options = {"spacing": (3, 3), "size": (8, 8), "attributes": ["affine"]}
    planes = {
        one: SliceDataset(tmp_path / "b.zarr", plane=one, **options) for one in ("axial", "coronal")
    }
    batch, batches = one_batch(concat(planes)), list(map(one_batch, planes.values()))
    for key in ("image", "label", "affine"):
        assert np.array_equal(batch[key], np.concatenate([one[key] for one in batches]))


@pytest.mark.parametrize("source", ["store", "files"])
@pytest.mark.parametrize(
    ("first", "second", "ignore", "dtype"),
    [
        ({"liver": 1, "ignore": 2}, {"liver": 1}, 2, "uint8"),
        ({"liver": 1, "ignore": 2}, {"liver": 1, "ignore": 9}, 2, "uint8"),
        ({"liver": 1, "ignore": 2}, {"liver": 1, "spleen": 2}, 255, "uint8"),
        ({"liver": 1, "ignore": 2}, {"liver": 1, "spleen": 2, "ignore": 3}, 3, "uint8"),
        ({"liver": 1, "ignore": 255}, {"lung": 255, "rib": 300}, 254, "int16"),
    ],
)
def test_no_sites_class_becomes_anothers_ignore_value(
    tmp_path, source, first, second, ignore, dtype
):
    sites = {
        "a": Site(tmp_path / "a", first, {"p": 2}),
        "b": Site(tmp_path / "b", second, {"p": 2}),
    }
    open_site = {
        "store": lambda site: SliceDataset(site.store),
        "files": lambda site: SliceDataset.from_files(site.folder),
    }[source]
    study = concat({name: open_site(site) for name, site in sites.items()})
    study = study.with_options(unannotated="background")
    batch = one_batch(study)
    assert (study.ignore_value, study.class_names[ignore]) == (ignore, "ignore")
    assert batch["label"].dtype == dtype
    records = []
    study.filter(records.append)
    for row, site in zip((0, 2), sites.values(), strict=True):
        table = {one: ignore if name == "ignore" else one for name, one in site.labels.items()}
        expected = site.label("p", table)[0]
        assert np.array_equal(batch["label"][row], expected)
        assert set(records[row].annotated) == set(table.values()) - {ignore}
        if source == "store":
            assert records[row].foreground == ((expected != 0) & (expected != ignore)).sum()


def test_a_class_without_a_name_keeps_its_value_from_the_ignore_value(sites):
    other = SliceDataset(sites["b"].store, classes={77: 255, "liver": 1})
    study = concat({"a": SliceDataset(sites["a"].store), "b": other}).with_options(size=(12, 12))
    assert study.ignore_value == 254 and (study[8]["label"] == 254).all()


def test_sites_may_call_a_class_differently_once_both_are_mapped(sites):
    first = SliceDataset(sites["a"].store, classes={"kidney_both": 1})
    second = SliceDataset(sites["b"].store, classes={"kidney_left": 1, "kidney_right": 1})
    assert concat({"a": first, "b": second}).class_names[1] == "kidney_both"


def test_median_and_max_are_worked_out_again_from_all_parts(parts):
    options = {"spacing": "median", "size": "max"}
    separately = concat({name: one.with_options(**options) for name, one in parts.items()})
    batch = one_batch(separately)
    assert batch["image"].shape[2:] == (20, 24)
    assert frozen(batch) == frozen(one_batch(concat(parts).with_options(**options)))


def double(sample):
    return sample | {"image": sample["image"] * 2}


@pytest.mark.parametrize(
    "change",
    [
        lambda one: one.map(double),
        lambda one: one.with_options(size=(8, 8)).augment(augment.Crop(1.0), augment.Flip()),
        lambda one: one.with_options(size=(2, 8, 8), spacing=(2, 1, 1)).tiles(),
        lambda one: one.with_options(normalize=[(0, 9)], context=1, dtypes={"label": "int64"}),
    ],
)
def test_what_all_parts_share_is_kept_and_the_rest_refused(parts, change):
    before = concat({name: change(one) for name, one in parts.items()})
    assert frozen(one_batch(before, seed=0)) == frozen(one_batch(change(concat(parts)), seed=0))
    with pytest.raises(UsageError, match=r"'a' has .*'b' has .*Join them first"):
        concat({"a": change(parts["a"]), "b": parts["b"]})


def test_refusals_show_both_values_and_the_remedy(sites, parts, tmp_path):
    a, b = parts.values()
    raw = {name: SliceDataset(site.store) for name, site in sites.items()}
    files = SliceDataset.from_files(sites["b"].folder)
    liver = [
        raw[name].with_options(classes={"liver": value}) for name, value in (("a", 1), ("b", 2))
    ]
    two = SliceDataset(Site(tmp_path / "x", {"liver": 1}, {"x": 1}, channels=("T1", "T2")).store)
    turned = SliceDataset(Site(tmp_path / "y", {"liver": 1}, {"y": 1}, channels=("T2", "T1")).store)
    for datasets, message in [
        ([a, b], r"a\.zarr.*b\.zarr.*'p0', 'p1'.*concat\(\{"),
        (raw, r"class 1 .*'a' has 'liver', and 'b' has 'spleen'.*classes="),
        (dict(zip("ab", liver, strict=True)), r"'liver': 'a' has 1, and 'b' has 2.*classes="),
        (
            {"a": a, "b": b.with_options(fields=["image"])},
            r"'image', 'label'.*\['image'\].*fields=",
        ),
        ({"a": a, "b": files}, "a store.*unconverted files.*asyncslice-convert"),
        ({"a": a, "b": b.with_options(normalize="zscore")}, "None.*'zscore'.*with_options"),
        ({"a": a, "b": two}, "channels of 'image': 'a' has 1, and 'b' has 2"),
        ([two, turned], r"\['T1', 'T2'\].*\['T2', 'T1'\]"),
        ([], "at least one"),
        (a, "dict or a list"),
        (["a.zarr"], "not a str"),
        ({1: a}, "name must be some text"),
    ]:
        with pytest.raises(UsageError, match=message):
            concat(datasets)


def test_labels_that_are_not_read_need_not_agree(sites):
    study = concat({name: SliceDataset(one.store, fields=["image"]) for name, one in sites.items()})
    assert np.array_equal(study[-1]["image"], sites["b"].image("p1")[4])
    with pytest.raises(UsageError, match="no field 'label'"):
        study.with_options(fields=["label"])


def test_differing_channel_names_are_dropped_with_a_warning(parts, tmp_path):
    other = SliceDataset(Site(tmp_path / "x", {"liver": 1}, {"x": 1}, channels=("MR",)).store)
    with pytest.warns(AsyncSliceWarning, match="'CT'.*'MR'") as caught:
        study = parts["a"] + other
    assert caught[0].filename == __file__
    with pytest.raises(UsageError, match="no field 'CT'"):
        study.with_options(normalize={"CT": (0, 1)})


def test_torchs_concat_dataset_is_pointed_here(parts):
    joined = pytest.importorskip("torch").utils.data.ConcatDataset(parts.values())
    for use in (SliceDataset, AsyncSliceLoader):
        with pytest.raises(UsageError, match=r"asyncslice\.concat"):
            use(joined)


def test_attributes_and_slice_columns_that_a_part_lacks_are_none(sites, parts, tmp_path):
    (tmp_path / "ages.csv").write_text("patient,age,dataset\np0,50,old\np1,60,old\n")
    (tmp_path / "slices.csv").write_text("patient,slice,grade\np1,2,3\np0,0,1\n")
    convert(sites["b"].folder, tmp_path / "b.zarr", attributes=tmp_path / "ages.csv", workers=0)
    first = parts["a"].with_slice_table(tmp_path / "slices.csv").with_options(attributes=["grade"])
    second = SliceDataset(tmp_path / "b.zarr", classes=ORGANS, attributes=["age"]).select([0, 3])
    with pytest.warns(AsyncSliceWarning, match="'b' has an attribute 'dataset'.*'old'"):
        batch = one_batch(concat({"a": first, "b": second}))
    assert (batch["grade"], batch["age"]) == ([1, 3, None, None], [None, None, 50, 60])


def test_ranks_samplers_and_saved_states_work_across_parts(sites, parts):
    def loader(study, rank):
        sampler = ForegroundSampler(study, 0.5, num_samples=16, seed=1, rank=rank, world_size=2)
        return AsyncSliceLoader(study, 2, sampler=sampler, num_workers=0, output="numpy")

    seen = set()
    for rank in range(2):
        with loader(concat(parts), rank) as first, loader(concat(parts), rank) as second:
            batches = iter(first)
            head = next(batches)
            second.load_state_dict(state := first.state_dict())
            rest = list(batches)
            assert list(map(frozen, second)) == list(map(frozen, rest)) and len(rest) == 3
        for batch in (head, *rest):
            check_against_files(batch, sites)
            assert np.isin(batch["label"], (1, 2, 3)).any(axis=(1, 2, 3)).sum() == 1
            seen |= {patient[0] for patient in batch["patient"]}
    assert seen == {"a", "b"}
    with loader(concat(dict(reversed(parts.items()))), 1) as other, pytest.raises(UsageError):
        other.load_state_dict(state)


def test_predictions_go_back_onto_each_sites_grid(sites, parts, tmp_path):
    study = concat(parts).with_options(spacing=(1, 1), size=(20, 24))
    with VolumeWriter(study, tmp_path) as writer:
        writer.write(batch := one_batch(study), batch["label"])
    assert len(list(tmp_path.rglob("*.nii.gz"))) == 5
    written = nib.load(max(tmp_path.rglob("*.nii.gz")))
    source = nib.load(sites["b"].folder / "labelsTr" / "p1.nii.gz")
    assert np.array_equal(written.affine, source.affine)
    expected = np.vectorize(lambda one: TABLES["b"].get(one, 0))(source.get_fdata())
    assert np.array_equal(written.get_fdata(), expected)
