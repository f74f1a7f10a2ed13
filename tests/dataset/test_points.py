"""`at`: windows round the points of a table, against nibabel's affines."""

import nibabel as nib
import numpy as np
import pytest
from support import frozen, save_scan
from support.augment import AFFINES, SHAPE
from support.study import one_batch

from asyncslice import (
    AsyncSliceLoader,
    AsyncSliceWarning,
    MixSampler,
    SliceDataset,
    UsageError,
    augment,
    concat,
    convert,
)

VOXELS = [(0, 0, 0), (20, 16, 12), (7, 3, 9), (11, 15, 2)]
IMAGE = np.arange(1, np.prod(SHAPE) + 1, dtype="i2").reshape(SHAPE)
LUNA = {"patient": "seriesUID", "x": "coordx", "y": "coordY", "z": "coordZ"}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    folder = tmp_path_factory.mktemp("points")
    for name, affine in AFFINES.items():
        save_scan(folder / "in" / f"{name}.nii", IMAGE, affine)
    convert(folder / "in", folder / "s", plane=["axial", "sagittal"], workers=0)
    return folder / "s"


def rows(space, prefix=""):
    """Points up to 0.4 voxels from the centres of VOXELS."""
    found = []
    for voxel in VOXELS:
        for name, affine in AFFINES.items():
            point = np.add(voxel, (0.4, -0.4, 0.3))
            if space != "voxel":
                point = nib.affines.apply_affine(affine, point)
                point *= (-1, -1, 1) if space == "lps" else 1
            row = dict(zip("xyz", point.tolist(), strict=True))
            found.append({"patient": prefix + name, **row, "value": int(IMAGE[voxel])})
    return found


@pytest.mark.parametrize("plane", ["axial", "sagittal"])
@pytest.mark.parametrize("size", [(4, 5, 6), (5, 6)])
@pytest.mark.parametrize("space", ["ras", "lps", "voxel"])
def test_the_voxel_that_holds_a_point_is_at_the_centre(store, space, size, plane):
    dataset = SliceDataset(store, plane=plane, pad=-5).at(rows(space), space=space)
    batch = one_batch(dataset.with_options(size=size, attributes=["value"]))
    centres = batch["image"][:, 0, *(side // 2 for side in size)]
    assert centres.tolist() == batch["value"].tolist() == [row["value"] for row in rows(space)]
    assert batch["patient"] == list(AFFINES) * 4
    assert (batch["image"][:8].reshape(8, -1) == -5).any(axis=1).all()  # Padded, and not moved.
    for name, index, value in zip(batch["patient"], batch["slice"], centres, strict=True):
        assert value in SliceDataset(store, plane=plane, slices={name: [index]})[0]["image"]


def test_so_it_is_on_a_resampled_grid(store):
    options = {"size": (4, 4, 5), "spacing": (0.7, 2, 1.3), "attributes": ["affine"]}
    batch = one_batch(SliceDataset(store, **options).at(rows("ras")[8:], space="ras"))
    for row, affine in zip(rows("ras")[8:], batch["affine"], strict=True):
        voxel = nib.affines.apply_affine(np.linalg.inv(affine), [row[axis] for axis in "xyz"])
        assert np.rint(voxel).tolist() == [2, 2, 2]


def test_a_candidates_file_is_read_as_it_is(store, tmp_path):
    lines = ["seriesuid,coordX,coordY,coordZ,class"]
    for number, row in enumerate(rows("lps") * 5 + [rows("lps")[0] | {"patient": "lost"}] * 2):
        lines.append(f"{row['patient']},{row['x']},{row['y']},{row['z']},{int(number < 4)}")
    (tmp_path / "candidates.csv").write_text("\n".join(lines))
    dataset = SliceDataset(store, size=(3, 3, 3))
    with pytest.warns(AsyncSliceWarning, match="2 of the 82 rows .* 1 unknown patients: 'lost'"):
        candidates = dataset.at(tmp_path / "candidates.csv", space="lps", columns=LUNA)
    train, test = candidates.with_options(attributes=["class"]).split((0.5, 0.5))
    assert (len(train), len(test)) == (40, 40) and not {*train.patients} & {*test.patients}
    assert len(candidates.filter(lambda record: record["class"])) == 4
    sampler = MixSampler(train, "class", {0: 1, 1: 1})
    with AsyncSliceLoader(train, 8, sampler=sampler, num_workers=0, output="numpy") as loader:
        assert [batch["class"].sum() for batch in loader] == [4] * 5


def test_rows_of_patients_that_a_split_left_out_are_no_cause_for_a_warning(store):
    assert len(SliceDataset(store, patients=["oblique"]).at(rows("ras"), space="ras")) == 4


def test_a_split_follows_the_tables_subject(store):
    subjects = dict(zip(AFFINES, "abab", strict=True))
    table = [row | {"subject": subjects[row["patient"]]} for row in rows("ras")]
    for seed in range(4):
        for part in SliceDataset(store).at(table, space="ras").split((0.5, 0.5), seed):
            assert len(set(part.attribute_values("subject"))) == 1


def test_workers_concat_and_a_resume_give_the_same_bytes(store):
    def epoch(dataset, state=None, workers=0):
        dataset = dataset.augment(augment.Rotate(30), augment.Translate(2), augment.Noise())
        with AsyncSliceLoader(
            dataset, 3, True, num_workers=workers, seed=0, output="numpy"
        ) as loader:
            if state:
                loader.load_state_dict(state)
            return [(frozen(batch), loader.state_dict()) for batch in loader]

    site = SliceDataset(store, size=(3, 4, 5), attributes=["affine"])
    joined = concat({"a": site}).at(rows("ras", "a/"), space="ras")
    whole = epoch(joined)
    assert epoch(concat({"a": site.at(rows("ras"), space="ras")}), workers=2) == whole
    assert epoch(joined, whole[2][1]) == whole[3:]
    moved = [
        row | {"x": row["x"] + 1} if row["value"] == IMAGE[7, 3, 9] else row
        for row in rows("voxel", "a/")
    ]
    with pytest.raises(UsageError, match="Cannot resume"):
        epoch(concat({"a": site}).at(moved, space="voxel"), whole[2][1])
    assert joined.preview(2).width > 0


def test_bad_tables_are_refused(store):
    dataset, point = SliceDataset(store, size=(3, 3)), rows("ras")[0]
    for make, message in (
        (lambda: dataset.at(rows("lps"), space="ras"), 'outside their scans.*with space="lps"'),
        (lambda: dataset.at([point | {"x": 1e9}], space="ras"), "in row 0. No other space"),
        (lambda: dataset.at([point, point | {"y": None}], space="ras"), "row 1, has None as its y"),
        (lambda: dataset.at([point | {"z": "1,5"}], space="ras"), "has '1,5' as its z"),
        (lambda: dataset.at([point | {"z": 10**400}], space="ras"), "0 as its z"),
        (lambda: dataset.at([point | {"patient": "?"}], space="ras"), "1 unknown patients"),
        (lambda: dataset.at([point], space="world"), "space must be"),
        (lambda: dataset.at([point], space="ras", columns={"x": "u"}), "no column 'u' for x"),
        (lambda: dataset.at([point], space="ras", columns={"id": "u"}), "no key 'id'"),
        (lambda: dataset.at([point | {"box": [1]}], space="ras"), "'box' must hold"),
        (lambda: dataset.at(point, space="ras"), "a dict for each point"),
        (lambda: dataset.at([point], space="ras").augment(augment.Crop()), "Crop and at"),
        (lambda: dataset.at([point], space="ras").tiles(), "holds points already"),
        (lambda: AsyncSliceLoader(SliceDataset(store).at([point], space="ras")), "windows' size"),
    ):
        with pytest.raises(UsageError, match=message):
            make()
