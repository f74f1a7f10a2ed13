import nibabel as nib
import numpy as np
import pytest
from support import REAL, needs_real_scans
from support.discovery import (
    attributes,
    build,
    discover_with,
    image,
    mask,
    paired,
    suggested,
    write,
)

from asyncslice.discovery import discover
from asyncslice.discovery.content import Content, ContentClassifier
from asyncslice.errors import ConversionError

IDS = [("p1", "p2", "p10"), ("alice", "bob"), ("Case_1",)]


@pytest.mark.parametrize("ids", IDS, ids=lambda ids: ids[0])
@pytest.mark.parametrize(
    "files",
    [
        "{p}/Images/{p}.nii | {p}/Contours/{p}.nii",
        "{p}/ct.nii | {p}/ROI/{p}.nii",
        "CT/{p}.nii | ROI/{p}.nii",
        "early/{p}.nii | tumour/{p}.nii",
        "{p}.nii | {p}_manual.nii",
        "{p}.nii | {p}_gtv.nii.gz",
        "{p}_T1w.nii | {p}_dseg.nii",
        "{p}.nii | {p}-Segmentation-label.nii",
        "{p}_t1.nii | {p}_manual_t1.nii",
        "{p}.nii | lesion_{p}.nii",
        "{p}/{p}_ct.nii | {p}/{p}_kidney.nii",
    ],
)
def test_a_label_map_is_known_by_its_voxels(tmp_path, files, ids):
    cohort = discover(build(tmp_path, files, ids))
    assert paired(cohort, tmp_path) == {patient: files.format(p=patient) for patient in ids}
    assert cohort.labels == ["label"]


@pytest.mark.parametrize(
    ("files", "classes"),
    [
        ("{p}/ct.nii | {p}/liver.nii {p}/spleen.nii", ["liver", "spleen"]),
        ("{p}/ct.nii | {p}/Contours/heart.nii {p}/Contours/lung_left.nii", ["heart", "lung_left"]),
        ("{p}.nii | {p}_gtv.nii {p}_ptv.nii", ["gtv", "ptv"]),
        ("{p}/ct.nii | {p}/liver_mask.nii {p}/lung_mask.nii", ["liver", "lung"]),
        ("{p}/early.nii {p}/late.nii | {p}/outline.nii", []),
        ("images/{p}.nii | labels/{p}/heart.nii labels/{p}/liver.nii", ["heart", "liver"]),
        ("scans/{p}.nii | heart/{p}.nii liver/{p}.nii", ["heart", "liver"]),
    ],
)
def test_suggestions_keep_masks_out_of_the_image_and_organs_out_of_the_ids(
    tmp_path, files, classes
):
    with pytest.raises(ConversionError, match="ambiguous") as refusal:
        discover(build(tmp_path, files, ["p1", "p2"]))
    assert "each file as a patient" not in str(refusal.value)
    cohort = discover_with(tmp_path, suggested(refusal.value))
    assert paired(cohort, tmp_path) == {p: files.format(p=p) for p in ("p1", "p2")}
    assert list(cohort.class_names.get("label", {}).values()) == classes
    assert cohort.warnings == []


@pytest.mark.parametrize(
    "files",
    [
        "{p}/{s}/ct.nii | {p}/{s}/seg.nii",
        "{p}/{s}/ct.nii",
        "{p}/{s}/{p}_{s}_t1.nii {p}/{s}/{p}_{s}_t2.nii | {p}/{s}/{p}_{s}_manual.nii",
    ],
)
@pytest.mark.parametrize(
    "sessions",
    [
        {"p1": ["ses1", "ses2"], "p2": ["ses1"], "p3": ["ses1"]},
        {"p1": ["2019-03-01", "2020-04-02"], "p2": ["2018-01-09"]},
        {"ann": ["pre", "post"], "bob": ["pre", "post"]},
    ],
    ids=["numbers", "dates", "words"],
)
def test_suggestions_keep_every_session(tmp_path, files, sessions):
    expected = {f"{p}_{s}": files.format(p=p, s=s) for p in sessions for s in sessions[p]}
    for text in expected.values():
        build(tmp_path, text)
    with pytest.raises(ConversionError, match="ambiguous") as refusal:
        discover(tmp_path)
    cohort = discover_with(tmp_path, suggested(refusal.value))
    assert paired(cohort, tmp_path) == expected
    assert {entry["subject"] for entry in attributes(cohort).values()} == sessions.keys()


def test_suggestions_take_no_site_for_a_patient(tmp_path):
    files = "{p}/imaging.nii | {p}/segmentation.nii"
    build(tmp_path, files, ["leeds/p1", "leeds/p2", "malmo/p3"])
    with pytest.raises(ConversionError, match="ambiguous") as refusal:
        discover(tmp_path)
    assert list(attributes(discover_with(tmp_path, suggested(refusal.value)))) == ["p1", "p2", "p3"]


@pytest.mark.parametrize("prefix", ["", "{p}_"])
def test_an_id_is_not_cut_out_of_a_class_name(tmp_path, prefix):
    masks = " ".join(f"{{p}}/masks/{prefix}{name}.nii" for name in ("aorta", "rib_1"))
    cohort = discover(build(tmp_path, "{p}/ct.nii | " + masks, ["a", "1", "2"]))
    assert cohort.class_names == {"label": {"1": "aorta", "2": "rib_1"}}


def test_a_suggestion_says_what_it_leaves_out(tmp_path):
    build(tmp_path, "{p}/early.nii {p}/late.nii", ["p1", "p2", "p3"])
    with pytest.raises(ConversionError, match="These patterns leave out p2/extra.nii"):
        discover(build(tmp_path, "p2/extra.nii"))


@pytest.mark.parametrize("ending", ["_image", ""])
def test_a_suggestion_leaves_out_the_mask_of_an_image_that_it_leaves_out(tmp_path, ending):
    files, ids = f"{{p}}/PET{ending}.nii | {{p}}/PET_mask.nii", ["p1", "p2", "p3", "p4", "p5"]
    build(tmp_path, files, ids)
    build(tmp_path, f"p1/CT{ending}.nii p1/dose.nii | p1/CT_mask.nii")
    with pytest.raises(ConversionError, match="leave out .*p1/CT_mask.nii") as refusal:
        discover(tmp_path)
    cohort = discover_with(tmp_path, suggested(refusal.value))
    assert paired(cohort, tmp_path) == {patient: files.format(p=patient) for patient in ids}


def test_a_copy_that_is_left_out_is_named_where_voxels_tell_the_roles(tmp_path):
    build(tmp_path, "CT/{p}.nii | ROI/{p}.nii", ["p1", "p2"])
    cohort = discover(build(tmp_path, "| ROI/p1.mgz"))
    assert paired(cohort, tmp_path)["p1"] == "CT/p1.nii | ROI/p1.nii"
    assert any("ROI/p1.mgz, since a NIfTI file" in text for text in cohort.warnings)


def test_one_mask_among_many_scans_is_no_patient(tmp_path):
    build(tmp_path, "{p}.nii", ["ann", "bob", "cy", "dee", "eve", "flo", "gus"])
    build(tmp_path, "| eve_tumour.nii")
    with pytest.raises(ConversionError, match="--allow-unlabelled"):
        discover(tmp_path)
    assert paired(discover(tmp_path, allow_unlabelled=True), tmp_path)["eve"] == (
        "eve.nii | eve_tumour.nii"
    )
    kept = discover(tmp_path, known_roles={"image": False})
    assert (len(kept.cases), kept.labels) == (8, [])
    assert "eve_tumour.nii looks like a label map" in kept.warnings[0]


def test_the_organs_of_one_patient_are_no_patients(tmp_path):
    source = build(tmp_path / "s7", "ct.nii | liver.nii spleen.nii")
    cohort = discover(source)
    assert paired(cohort, source) == {"s7": "ct.nii | liver.nii spleen.nii"}
    assert cohort.class_names == {"label": {"1": "liver", "2": "spleen"}}
    (source / "ct.nii").unlink()
    assert "look like binary masks" in discover(source).warnings[0]


@pytest.mark.parametrize("column", ["mask", "seg", "gt", "labels", "tumour", "roi"])
def test_a_column_of_label_maps_is_a_label_field(tmp_path, column):
    build(tmp_path, "a.nii | m.nii")
    (tmp_path / "list.csv").write_text(f"id,image,{column}\na,a.nii,m.nii\n")
    assert discover(tmp_path / "list.csv").labels == [column]
    assert discover(tmp_path / "list.csv", label="none").labels == []
    assert discover(tmp_path / "list.csv", known_roles={"image": False, column: False}).labels == []


def test_a_probability_map_stays_an_image_whatever_its_name(tmp_path):
    write(build(tmp_path, "a.nii") / "m.nii", mask() * np.float32(0.7))
    (tmp_path / "list.csv").write_text("id,image,mask\na,a.nii,m.nii\n")
    cohort = discover(tmp_path / "list.csv")
    assert cohort.labels == []
    assert "--label mask" in cohort.warnings[0]


@pytest.mark.parametrize(
    ("voxels", "content"),
    [
        (image(), Content.IMAGE),
        (np.abs(image()) * mask(), Content.IMAGE),
        (mask(255), Content.MASK),
        (mask(1, 0) + mask(7, 6).astype("float32"), Content.LABELS),
        (np.eye(12, 10, dtype="uint8")[..., None], Content.MASK),
        (mask(0), Content.EMPTY),
    ],
    ids=["image", "stripped image", "mask", "floats", "thin", "empty"],
)
def test_what_voxels_look_like(tmp_path, voxels, content):
    assert ContentClassifier().classify(write(tmp_path / "a.nii", voxels)) is content


@needs_real_scans
def test_real_scans_and_label_maps_are_told_apart(tmp_path):
    paths = [*REAL.glob("*/*.nii.gz"), *REAL.parent.glob("formats/sarcoma/nifti/*/*.nii.gz")]
    for path in paths:
        is_label = path.parent.name == "labels" or "mask" in path.name
        nib.save(nib.load(path), tmp_path / "plain.nii")
        for copy in (path, tmp_path / "plain.nii"):
            content = ContentClassifier().classify(copy)
            assert content.is_label if is_label else content is Content.IMAGE, path
    assert len(paths) == 12
