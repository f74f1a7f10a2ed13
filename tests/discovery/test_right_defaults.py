"""Sources from which a careless pairing would make wrong channels, labels or splits."""

import json
import re
import shlex

import nibabel
import numpy as np
import pytest
from support import REAL, needs_real_scans
from support.dicom import write_series
from support.discovery import attributes, build, discover_with, paired, write

from asyncslice import ConversionError
from asyncslice.discovery import discover
from asyncslice.discovery.content import Content, ContentClassifier

X, Y, Z = np.indices((40, 40, 8))
CT = np.random.default_rng(0).integers(-1000, 1000, X.shape).astype("int16")
DISTANCE = np.hypot(X - 20, Y - 18)


def uptake(peak=14, width=12):
    return np.rint(peak * np.exp(-((DISTANCE / width) ** 2))).astype("int16")


def subjects(cohort):
    return [case.attributes.get("subject") for case in cohort.cases]


@pytest.mark.parametrize(
    ("voxels", "content"),
    [
        (uptake(), Content.GRADED),
        (uptake(7, 16), Content.GRADED),
        (uptake(12, 14) + uptake(9, 3), Content.GRADED),
        (uptake(4), Content.LABELS),
        # Vertebrae in a row, organs in a body, and a parcellation.
        ((abs(X - 20) < 3) * (Y // 3), Content.LABELS),
        (np.where((X % 10 < 4) & (Y % 10 < 4), X // 10 * 4 + Y // 10 + 2, X < 38), Content.LABELS),
        (np.where((X % 5 == 2) & (Y == 20), X // 5 + 2, (X > 0) & (X < 39)), Content.LABELS),
        (np.random.default_rng(0).permutation(25)[X // 8 * 5 + Y // 8], Content.LABELS),
    ],
)
def test_values_that_rise_step_by_step_are_no_sign_of_classes(tmp_path, voxels, content):
    assert (
        ContentClassifier().classify(write(tmp_path / "a.nii", voxels.astype("int16"))) is content
    )


@needs_real_scans
@pytest.mark.parametrize("patient", ["STS_015", "STS_019", "STS_040", "STS_045"])
def test_a_real_pet_with_a_steep_lesion_is_no_label_map(tmp_path, patient):
    suv = nibabel.load(REAL.parent / f"studies/sarcoma/{patient}/PET_image.nii.gz").get_fdata()
    path = write(tmp_path / "a.nii", np.rint(suv).astype("int16"))
    assert ContentClassifier().classify(path) is Content.GRADED


@pytest.mark.parametrize("name", ["{p}/pet.nii", "{p}/extra.nii", "{p}_b.nii", "second/{p}.nii"])
def test_a_graded_scan_is_refused_with_a_command_for_each_reading(tmp_path, name):
    first = {"{p}_b.nii": "{p}_a.nii", "second/{p}.nii": "first/{p}.nii"}.get(name, "{p}/ct.nii")
    for patient in ("p1", "p2"):
        write(tmp_path / first.format(p=patient), CT)
        write(tmp_path / name.format(p=patient), uptake())
    with pytest.raises(ConversionError, match="step by step") as refusal:
        discover(tmp_path)
    commands = re.findall(r"^  (--field .*)$", str(refusal.value), re.MULTILINE)
    as_image, as_label = (discover_with(tmp_path, shlex.split(words)) for words in commands)
    assert (as_image.fields, len(as_image.cases[0].fields["image"].files)) == (["image"], 2)
    assert as_label.labels == ["label"]
    assert discover(tmp_path, known_roles={"image": False, "label": True}).labels == ["label"]


def test_a_graded_field_needs_a_telling_name_or_the_option(tmp_path):
    write(tmp_path / "p1/ct.nii", CT)
    write(tmp_path / "p1/x.nii", uptake())
    for name, labels in {"pet": [], "seg": ["seg"], "roi": ["roi"]}.items():
        assert (
            discover(tmp_path, field={"ct": "{patient}/ct", name: "{patient}/x"}).labels == labels
        )
    with pytest.raises(ConversionError, match="--label none if it is an image, or --label dose"):
        discover(tmp_path, field={"ct": "{patient}/ct", "dose": "{patient}/x"})


@pytest.mark.parametrize("entity", ["ce-gad", "part-phase", "trc-psma", "acq-fast_ce-gad"])
def test_bids_scans_of_another_contrast_are_no_part_of_a_channel(tmp_path, entity):
    build(tmp_path, "sub-1/anat/sub-1_T1w.nii sub-2/anat/sub-2_part-mag_T1w.nii")
    cohort = discover(build(tmp_path, f"sub-3/anat/sub-3_{entity}_T1w.nii"))
    assert list(paired(cohort, tmp_path)) == ["sub-1", "sub-2"]
    assert f"sub-3_{entity}_T1w" in cohort.warnings[0]


def test_a_bids_channel_is_named_with_its_contrast_agent(tmp_path):
    build(tmp_path, "{p}/anat/{p}_ce-gad_T1w.nii {p}/anat/{p}_FLAIR.nii", ["sub-1", "sub-2"])
    assert discover(tmp_path).channel_names == {"image": ["FLAIR", "ce-gad_T1w"]}


@pytest.mark.parametrize(
    ("ids", "people"),
    [
        ("patient1_frame01 patient1_frame12 patient2_frame01", "patient1 patient1 patient2"),
        ("A7_ED A7_ES B3_ED", "A7 A7 B3"),
        ("sub-1_ses-a_T1w sub-1_ses-b_T1w sub-2_ses-a_T1w", "sub-1 sub-1 sub-2"),
        ("BraTS-GLI-00001-000 BraTS-GLI-00001-001 x", "BraTS-GLI-00001 BraTS-GLI-00001 x"),
        ("ann_baseline ann_followup bob_baseline", "ann ann bob"),
        ("day1_m1 day1_m2 day2_m1", "m1 m2 m1"),
        ("p1_20240131 p1_20240301 p2_20240131", "p1 p1 p2"),
        ("a a_Tilt_1 b", "a a b"),
        ("p1_t1 p1_t2 p2_t1", "p1 p1 p2"),
        ("leeds_20240131 leeds_20240201 york_20240131", None),
        ("site1_20240131 site1_20240201 site2_20240131", None),
        ("site1_p1_20240131 site1_p1_20240201 x", "site1_p1 site1_p1 x"),
        ("p1_baseline p2_baseline p3_baseline", None),
        ("case_1 case_2 case_3", None),
    ],
)
def test_ids_that_name_one_person_share_a_subject(tmp_path, ids, people):
    cohort = discover(build(tmp_path, "{p}.nii", ids.split()), field="image={patient}.nii")
    assert subjects(cohort) == (people.split() if people else [None] * 3)


@pytest.mark.parametrize(
    ("text", "people"),
    [
        ("id,image,patient_id\nx,1.nii,7\ny,2.nii,7\nz,3.nii,\n", ["7", "7", "z"]),
        ("id,image,rater\nx,1.nii,A\ny,1.nii,B\nz,3.nii,A\n", ["x", "x", "z"]),
        ("id,image,subject\nx_tp1,1.nii,A\nx_tp2,2.nii,B\nz,3.nii,A\n", ["A", "B", "A"]),
        (
            "id,image,subject\nx_tp1,1.nii,x_tp1\nx_tp2,2.nii,x_tp2\nz,3.nii,z\n",
            ["x_tp1", "x_tp2", "z"],
        ),
        (
            "id,image\na,1.nii\nb_tp1,2.nii\nc_tp1,1.nii\nc_tp2,2.nii\nz,3.nii\n",
            ["a", "a", "a", "a", "z"],
        ),
    ],
)
def test_rows_of_one_person_share_a_subject(tmp_path, text, people):
    (build(tmp_path, "1.nii 2.nii 3.nii") / "list.csv").write_text(text)
    assert subjects(discover(tmp_path / "list.csv")) == people


def test_a_rerun_keeps_a_stores_splits_until_its_patients_change(tmp_path):
    ids = ["p1_tp1", "p1_tp2", "p2_tp1"]
    build(tmp_path, "{p}.nii", ids)

    def rerun(known):
        return discover(tmp_path, field="image={patient}.nii", known_attributes=known)

    older = rerun({patient: {} for patient in ids})
    assert subjects(older) == [None] * 3
    assert "seem to be one person" in older.warnings[0]
    given = rerun(
        {patient: {"subject": person} for patient, person in zip(ids, "AAB", strict=True)}
    )
    assert (subjects(given), given.warnings) == (["A", "A", "B"], [])
    assert subjects(rerun({"p1_tp1": {}, "p2_tp1": {}})) == ["p1", "p1", "p2"]


def test_a_datalists_repeated_patient_is_the_subject(tmp_path):
    entries = [{"image": f"s{number}.nii", "patient": number // 2} for number in range(3)]
    (build(tmp_path, "s0.nii s1.nii s2.nii") / "list.json").write_text(json.dumps(entries))
    assert subjects(discover(tmp_path / "list.json")) == ["0", "0", "1"]


def test_the_frames_of_two_visits_are_one_person(tmp_path):
    for name in ("p1_visit1", "p1_visit2", "p2_visit1"):
        write(tmp_path / f"{name}.nii", np.stack([CT, CT], -1))
    cohort = discover(tmp_path, field="image={patient}.nii", frames="patients")
    assert subjects(cohort) == ["p1"] * 4 + ["p2"] * 2
    assert attributes(cohort)["p1_visit2_frame001"]["frame"] == 1


@pytest.mark.parametrize(
    ("files", "names"),
    [
        ("{p}/{p}_t2.nii {p}/{p}_FLAIR.nii", ["t2", "FLAIR"]),
        ("pre/{p}.nii post/{p}.nii", ["pre", "post"]),
        ("{p}/t1.nii {p}/t1_ce.nii", ["t1", "t1_ce"]),
        ("{p}_0000.nii {p}_0001.nii", None),
    ],
)
def test_channels_are_named_however_the_files_were_paired(tmp_path, files, names):
    build(tmp_path, files, ["p1", "p2"])
    patterns = {"image": files.format(p="{patient}").split()}
    rows = [",".join([patient, *files.format(p=patient).split()]) for patient in ("p1", "p2")]
    (tmp_path / "list.csv").write_text("\n".join(["id,image,image", *rows]))
    for cohort in discover(tmp_path, field=patterns), discover(tmp_path / "list.csv"):
        assert cohort.channel_names.get("image") == names


def test_one_patients_file_names_are_no_channel_names(tmp_path):
    build(tmp_path, "mrn4711.nii other.nii")
    (tmp_path / "list.csv").write_text("id,image,image\na,mrn4711.nii,other.nii")
    assert discover(tmp_path / "list.csv").channel_names == {}


@pytest.mark.parametrize("is_dicom", [False, True])
def test_archives_are_named(tmp_path, is_dicom):
    write_series(tmp_path / "a") if is_dicom else build(tmp_path, "a/ct.nii")
    for name in ("b.ZIP", "a/more.tar.gz"):
        (tmp_path / name).write_bytes(b"packed")
    (warning,) = discover(tmp_path).warnings
    assert re.search(r"2 archives.*b\.ZIP, a/more\.tar\.gz", warning)
