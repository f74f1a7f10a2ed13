import re
import shlex

import nibabel as nib
import numpy as np
import pytest
from pydicom import uid
from support.dicom import PERSON, box, make_rtstruct, save, write_series
from support.formats import FILES, MASK, SCAN, Read, needs_real_files, with_warnings, write_nifti

from asyncslice import SliceDataset, convert
from asyncslice.discovery import discover
from asyncslice.errors import ConversionError, UsageError
from asyncslice.store.store import locate, open_store

SARCOMA = FILES / "sarcoma"


def write_study(folder):
    """Three series in one folder. Each one's voxels tell which it is."""
    kinds = [("CT", "Abdomen [5 mm]"), ("MR", "t1_vibe"), ("MR", "t2 haste")]
    return [
        write_series(
            folder,
            prefix=f"S{n}",
            voxels=SCAN + n,
            Modality=kind,
            SeriesDescription=text,
            SeriesNumber=n,
        )
        for n, (kind, text) in enumerate(kinds, 1)
    ]


@pytest.mark.parametrize(
    ("selector", "number"),
    [("CT", 1), ("image=ct", 1), ("abdomen [5 mm]", 1), ("T1*", 2), ("MR:*haste", 3), ("3", 3)],
)
def test_a_series_is_chosen_by_modality_description_or_number(tmp_path, selector, number):
    write_study(tmp_path / "p1")
    np.testing.assert_array_equal(Read(tmp_path, series=selector).values(), SCAN + number)


def test_series_become_named_fields_and_channels(tmp_path):
    write_study(tmp_path / "p1")
    read = Read(tmp_path, series={"ct": "CT", "mr": ["t2*", "t1*"]})
    np.testing.assert_array_equal(read.values("ct"), SCAN + 1)
    np.testing.assert_array_equal(read.values("mr"), np.stack([SCAN + 3, SCAN + 2], axis=-1))
    assert read.cohort.channel_names == {"ct": ["CT"], "mr": ["t2*", "t1*"]}
    assert read.cohort.listing[0] == "p1: CT series 1 'Abdomen [5 mm]', 7 x 6 x 5 in p1 -> ct"


def test_several_series_are_listed_with_an_option_that_works(tmp_path):
    annotated = write_study(tmp_path / "p1")[2]
    save(make_rtstruct(annotated, {"GTV": [box(2, 5, 1, 4, 1)]}), tmp_path / "p1/RS")
    with pytest.raises(ConversionError, match="(?s)3 image series.*t2 haste.*Abdomen") as refusal:
        discover(tmp_path)
    _, selector = shlex.split(re.search(r"--series .*(?=:\n)", str(refusal.value))[0])
    read = Read(tmp_path, series=selector)
    np.testing.assert_array_equal(read.values(), SCAN + 3)
    assert read.classes == {1: "GTV"}


@pytest.mark.parametrize(
    ("series", "error", "message"),
    [
        ("MR", ConversionError, "image=MR matches 2 image series. Make the selector narrower"),
        ("PET", ConversionError, "(?s)matches none of its image series.*t1_vibe"),
        (["CT", "SEG"], ConversionError, "label=SEG matches no SEG or RTSTRUCT"),
        (["CT", "image=SEG"], UsageError, "both images and segments"),
        ("image=", UsageError, "not NAME=TEXT"),
        ("=CT", UsageError, "not NAME=TEXT"),
    ],
)
def test_selectors_that_do_not_fit_are_refused(tmp_path, series, error, message):
    write_study(tmp_path / "p1")
    with pytest.raises(error, match=message):
        discover(tmp_path, series=series)


def test_scouts_and_reports_are_left_out_with_a_note(tmp_path):
    series = write_series(tmp_path / "p1")
    across = {"voxels": SCAN[:, :, :1], "ImageOrientationPatient": [1, 0, 0, 0, 0, -1]}
    inside = {"SeriesInstanceUID": series[0].SeriesInstanceUID, "ImageType": ["X", "LOCALIZER"]}
    write_series(tmp_path / "p1", prefix="A", **across, **inside)
    write_series(tmp_path / "p1", prefix="B", **across, SeriesDescription="AAHead_Scout")
    report = make_rtstruct(series, {})
    report.update({"Modality": "SR", "SOPClassUID": uid.BasicTextSRStorage})
    save(report, tmp_path / "p1/report")
    (tmp_path / "p1/LOCKFILE").touch()
    read = Read(tmp_path)
    np.testing.assert_array_equal(read.values(), SCAN)
    notes = " ".join(read.cohort.notes)
    assert "2 DICOM series, as scouts" in notes and "as reports or plans: p1/report" in notes
    assert read.warnings == []


def test_a_volume_that_is_not_chosen_gets_a_warning(tmp_path):
    write_study(tmp_path / "p1")
    (warning,) = discover(tmp_path, series="CT").warnings
    assert "Left out 2 DICOM series, as not chosen" in warning and "t2 haste" in warning


def test_images_without_positions_get_a_warning(tmp_path):
    write_series(tmp_path / "p1")
    write_series(tmp_path / "p3", PatientID="3", Modality="DX", ImageOrientationPatient=[])
    read = Read(tmp_path)
    assert list(read.cases) == ["p1"]
    assert "without a position in the patient: p3" in read.warnings[0]


def test_modalities_mix_only_on_request(tmp_path):
    for number, modality in enumerate(["CT", "MR", "MR"]):
        write_series(tmp_path / f"p{number}", PatientID=f"id{number}", Modality=modality)
    with pytest.raises(ConversionError, match=r"p0: Its image is CT.* is MR.*'image=\*'"):
        discover(tmp_path)
    assert list(Read(tmp_path, skip_errors=True).cases) == ["p1", "p2"]
    assert list(Read(tmp_path, series="image=*").cases) == ["p0", "p1", "p2"]


@pytest.mark.parametrize(
    ("folders", "ids"),
    [
        (["a/study/3", "b/study/3"], ["a", "b"]),
        (["export/DICOM/a/x", "export/DICOM/b/x"], ["a", "b"]),
        (["leeds/1", "leeds/2", "malmo/1", "malmo/3"], ["2", "3", "leeds_1", "malmo_1"]),
        (["train/0", "train/1", "test/2/CT"], ["0", "1", "2"]),
        (["a/CT"], ["a"]),
        (["CT"], ["source"]),
        (["."], ["source"]),
    ],
)
def test_ids_are_folder_names(tmp_path, folders, ids):
    for number, folder in enumerate(folders):
        write_series(
            tmp_path / "source" / folder,
            voxels=SCAN[:, :, :2],
            PatientID=str(number) if "test/2/CT" in folders else f"id{number}",
        )
    assert [case.id for case in discover(tmp_path / "source").cases] == ids


def test_no_identifying_tag_enters_the_store(tmp_path):
    series = write_series(tmp_path / "in", prefix="A", SeriesDescription="for Dr Fenwick")
    write_series(tmp_path / "in", prefix="B", PatientID="MRN1112223")
    contours = make_rtstruct(series, {"GTV": [box(2, 5, 1, 4, 1)]})
    save(contours, tmp_path / f"in/RS.{contours.SOPInstanceUID}.dcm")
    summary = convert(tmp_path / "in", tmp_path / "s", allow_unlabelled=True, compression="none")
    assert [
        re.fullmatch(r"study-[0-9a-f]{10}", name) is not None for name in summary.converted
    ] == [True] * 2
    assert "hash where patients share a folder" in " ".join(summary.notes)
    stored = [f"{path} {path.read_bytes()}" for path in tmp_path.glob("s/**/*") if path.is_file()]
    stored += map(repr, open_store(locate(tmp_path / "s")).catalog)
    secrets = [text for text in PERSON.values() if len(text) > 1]
    for secret in [*secrets, "Marigold", "Fenwick", uid.PYDICOM_ROOT_UID]:
        assert secret not in " ".join(stored)


def test_studies_with_the_same_kind_of_series_are_patients_of_one_subject(tmp_path):
    for number, folder in enumerate(["p1/2019", "p1/2021"]):
        series = write_series(
            tmp_path / folder, voxels=SCAN + number, StudyInstanceUID=f"1.{number}"
        )
        save(make_rtstruct(series, {"GTV": [box(2, 5, 1, 4, number)]}), tmp_path / f"rs/{number}")
    read = Read(tmp_path)
    assert {name: case.attributes for name, case in read.cases.items()} == {
        "p1_2019": {"subject": "p1"},
        "p1_2021": {"subject": "p1"},
    }
    np.testing.assert_array_equal(read.values(patient="p1_2021"), SCAN + 1)
    assert read.values("label", "p1_2021").sum(axis=(0, 1)).tolist() == [0, 9, 0, 0, 0]
    assert "by the attribute 'subject'" in read.cohort.notes[0]


def write_people(root, folders, **elements):
    """A series in each folder, with a study of its own unless `elements` say otherwise."""
    for number, folder in enumerate(folders):
        own = {"StudyInstanceUID": f"1.{number}", "FrameOfReferenceUID": f"2.{number}"} | elements
        series = write_series(root / folder, voxels=SCAN[:, :, :2] + number, **own)
        save(make_rtstruct(series, {"GTV": [box(0, number + 1, 0, 1, 1)]}), root / folder / "RS")


SHARED_UIDS = {"StudyInstanceUID": "1.2", "SeriesInstanceUID": "1.3", "FrameOfReferenceUID": "1.4"}


@pytest.mark.parametrize(
    "elements",
    [{"PatientID": name} for name in ("Anonymous", "ANON", "unknown", "0000", "No ID", "")]
    + [{"PatientID": "anonymized", "StudyInstanceUID": "1.2"}, {"PatientID": "", **SHARED_UIDS}],
    ids=str,
)
def test_folders_that_share_a_placeholder_id_are_separate_people(tmp_path, elements):
    write_people(tmp_path, ["benign/a", "benign/b", "malignant/c", "malignant/d"], **elements)
    read = Read(tmp_path)
    assert [(case.id, case.attributes) for case in read.cases.values()] == [
        (id, {}) for id in "abcd"
    ]
    for number, name in enumerate("abcd"):
        np.testing.assert_array_equal(read.values(patient=name), SCAN[:, :, :2] + number)
        assert read.values("label", name).sum() == number + 1


def test_an_id_of_zeros_among_numbers_is_a_person(tmp_path):
    write_people(tmp_path, ["a/x", "a/y"], PatientID="000")
    write_people(tmp_path, ["b"], PatientID="001")
    assert [case.attributes["subject"] for case in discover(tmp_path).cases] == ["a", "a", "b"]


def test_an_anonymous_study_in_its_own_folder_is_one_person(tmp_path):
    for number in (1, 2):
        for folder, description in {"s1": "mprage", "s2": "dwi", "s3": "dwi"}.items():
            elements = {"PatientID": "", "StudyInstanceUID": f"1.{number}", "SeriesNumber": ""}
            write_series(
                tmp_path / f"p{number}/{folder}", SeriesDescription=description, **elements
            )
    assert [case.id for case in discover(tmp_path, series="image=mprage").cases] == ["p1", "p2"]


def test_numbered_people_are_not_taken_for_years(tmp_path):
    write_people(tmp_path, ["leeds/1850", "leeds/1999", "leeds/2000", "york/2150"], PatientID="")
    assert [(case.id, case.attributes) for case in discover(tmp_path).cases] == [
        (name, {}) for name in ("1850", "1999", "2000", "york")
    ]


def test_an_anonymous_persons_series_and_visits_stay_together(tmp_path):
    write_people(tmp_path / "visits", ["a/2019", "a/2021", "b/2019"], PatientID="Anonymous")
    subjects = {case.id: case.attributes["subject"] for case in discover(tmp_path / "visits").cases}
    assert subjects == {"a_2019": "a", "a_2021": "a", "b": "b"}
    for modality in ("CT", "MR"):
        write_series(tmp_path / "only" / modality, PatientID="Anonymous", Modality=modality)
    assert list(Read(tmp_path / "only", series=["ct=CT", "mr=MR"]).cases) == ["only"]


@pytest.mark.parametrize(
    ("folders", "ids"),
    [
        (["case1/{}/CT"], ["case1"]),
        (["case1/{}/CT", "case2/DICOM/{}"], ["case1", "case2"]),
        (["case1/{}_2019", "case1/{}_2021", "case2/{}"], ["case1_2019", "case1_2021", "case2"]),
        (
            [f"case{n}/{{}}/{year}" for n in (1, 2) for year in (2019, 2021)],
            ["case1_2019", "case1_2021", "case2_2019", "case2_2021"],
        ),
    ],
)
def test_an_inner_folder_that_bears_the_patient_id_is_in_no_id(tmp_path, folders, ids):
    for number, folder in enumerate(folders):
        known = f"555012{folder[4]}"
        elements = {"PatientID": known, "StudyInstanceUID": f"1.{number}"}
        write_series(tmp_path / folder.format(known), voxels=SCAN[:, :, :2], **elements)
    assert [case.id for case in discover(tmp_path).cases] == ids


def test_a_patient_without_contours_needs_allow_unlabelled(tmp_path):
    save(
        make_rtstruct(write_series(tmp_path / "p1"), {"GTV": [box(2, 5, 1, 4, 1)]}),
        tmp_path / "p1/RS",
    )
    write_series(tmp_path / "p2", PatientID="2")
    with pytest.raises(ConversionError, match="p2: .*'label' is missing.*--allow-unlabelled"):
        discover(tmp_path)
    assert list(Read(tmp_path, allow_unlabelled=True).cases["p2"].fields) == ["image"]
    assert Read(tmp_path, series="label=none").cohort.fields == ["image"]


def test_a_series_folder_is_a_scan_in_any_layout(tmp_path):
    for name in "ab":
        write_series(tmp_path / "images" / name)
        write_nifti(tmp_path / f"labels/{name}.nii.gz", MASK)
    (tmp_path / "list.csv").write_text(
        "id,image,label\na,images/a,labels/a.nii.gz\nb,images/b,labels/b.nii.gz\n"
    )
    patterns = {"image": "images/{patient}", "label": "labels/{patient}"}
    for read in Read(tmp_path), Read(tmp_path / "list.csv"), Read(tmp_path, field=patterns):
        np.testing.assert_array_equal(read.values(patient="b"), SCAN)
        np.testing.assert_array_equal(read.values("label", "b"), MASK)
        assert read.warnings == []
    write_series(tmp_path / "images/a", prefix="MR", Modality="MR")
    with pytest.raises(ConversionError, match="images/a holds 2 series"):
        Read(tmp_path)


def test_a_rerun_sees_any_slice_change(tmp_path):
    series = write_series(tmp_path / "in/p1")
    write_series(tmp_path / "in/p2", PatientID="2")
    convert(tmp_path / "in", tmp_path / "s")
    assert convert(tmp_path / "in", tmp_path / "s").converted == []
    series[3].PixelData = bytes(len(series[3].PixelData))
    save(series[3], series[3].path)
    assert convert(tmp_path / "in", tmp_path / "s").converted == ["p1"]
    assert not np.asarray(SliceDataset(tmp_path / "s")[3]["image"]).any()


def sarcoma_nifti(name):
    return nib.as_closest_canonical(nib.load(SARCOMA / f"nifti/STS_002/{name}.nii.gz"))


@needs_real_files
@pytest.mark.parametrize(("modality", "name"), [("CT", "CT"), ("MR", "MR_T1"), ("PET", "PET")])
def test_the_sarcoma_series_and_masks_equal_their_nifti_files(modality, name):
    read = Read(SARCOMA / "dicom", series=modality)
    image = sarcoma_nifti(f"{name}_image")
    np.testing.assert_allclose(read.affine("STS_002"), image.affine, atol=1e-3)
    np.testing.assert_allclose(read.values(), image.get_fdata(), rtol=1e-6)
    np.testing.assert_array_equal(read.values("label"), sarcoma_nifti(f"{name}_mask").get_fdata())
    assert read.classes == {1: f"GTV_Mass_{name}"}


@needs_real_files
def test_the_sarcoma_patient_converts_into_one_store_on_the_cts_grid(tmp_path):
    from nibabel.processing import resample_from_to

    series = ["ct=CT", "mr=MR", "pet=PT", "label=@CT", "mr_mask=@MR", "pet_mask=@PT"]
    with pytest.raises(ConversionError, match="(?s)is not on the grid of.*--resample"):
        convert(SARCOMA / "dicom", tmp_path / "s", series=series)
    _, warned = with_warnings(
        convert, SARCOMA / "dicom", tmp_path / "s", series=series, resample=True
    )
    assert re.fullmatch(r".*MR_T1/image and .*CT/image overlap by only 3.%.*", warned)
    dataset, ct = SliceDataset(tmp_path / "s"), sarcoma_nifti("CT_image")
    stored = {name: np.stack([sample[name][0] for sample in dataset]).T for name in dataset.fields}
    np.testing.assert_array_equal(stored["ct"], ct.get_fdata())
    for field, name, order in [
        *(("mr", "MR_T1_image", 1), ("pet", "PET_image", 1)),
        *(("label", "CT_mask", 0), ("mr_mask", "MR_T1_mask", 0), ("pet_mask", "PET_mask", 0)),
    ]:
        source = sarcoma_nifti(name)
        source = nib.Nifti1Image(source.get_fdata(), source.affine)
        expected = resample_from_to(source, ct, order, cval=np.nan).get_fdata()
        inside = np.isfinite(expected)
        tolerance = 1e-3 * order * expected[inside].max()
        assert (np.abs(stored[field] - expected)[inside] > tolerance).mean() < 1e-4, field
