import json
import pickle
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
from support.conversion import SHAPE, canonical, catalog, command, record, save, save_all, slices
from support.discovery import build, paired

from asyncslice.conversion import convert
from asyncslice.discovery import discover
from asyncslice.errors import AsyncSliceWarning, ConversionError, UsageError

ignore_left_out = pytest.mark.filterwarnings("ignore:.*(left out|are missing|taken together)")

# Per layout and patient: the image's files in channel order, then "|" and the label map.
LAYOUTS = {
    "scans": {"a": "a.nii", "b.v2": "b.v2.nii.gz", "ct": "ct.nii"},
    "numbered scans": {"amos_0000": "amos_0000.nii", "amos_0001": "amos_0001.nii"},
    "scans in images": {"a": "images/a.nii", "b": "images/b.nii"},
    "images and labels": {
        "ct_10": "images/ct_10.nii.gz | labels/ct_10.nii",
        "ct_2": "images/ct_2.nii.gz | labels/ct_2.nii",
    },
    "masks with a suffix": {"a": "Images/a.nii | Masks/a_mask.nii"},
    "ground truth": {"a": "train_images/a_img.nii | ground_truth/a_gt.nii"},
    "btcv": {"0001": "img/img0001.nii | label/label0001.nii"},
    "nested": {"x/a": "images/x/a.nii | labels/x/a.nii", "y/a": "images/y/a.nii | labels/y/a.nii"},
    "wrapped": {"a": "download/set/images/a.nii | download/set/labels/a.nii"},
    "seg suffix": {"p1": "p1.nii | p1_seg.nii", "p10": "p10.nii | p10_seg.nii"},
    "mask suffix": {"p1": "p1.nii | p1-mask.nii.gz"},
    "label suffix": {"p1": "p1_image.nii | p1_label.nii"},
    "gt suffix": {"patient1_frame01": "patient1_frame01.nii | patient1_frame01_gt.nii"},
    "ct suffix": {"p1": "p1_ct.nii | p1_seg.nii", "p2": "p2_ct.nii | p2_seg.nii"},
    "ct or mr": {"p1": "p1_ct.nii | p1_seg.nii", "p2": "p2_mr.nii | p2_seg.nii"},
    "prefix": {"p1": "p1.nii | mask_p1.nii"},
    "lits": {"3": "volume-3.nii | segmentation-3.nii", "10": "volume-10.nii | segmentation-10.nii"},
    "lits in batches": {
        n: f"Batch_{batch}/volume-{n}.nii | Batch_{batch}/segmentation-{n}.nii"
        for n, batch in (("0", 1), ("1", 1), ("28", 2))
    },
    "lits in parts": {
        n: f"volume_pt{part}/volume-{n}.nii | segmentations/segmentation-{n}.nii"
        for n, part in (("0", 1), ("11", 2))
    },
    "msk suffix": {"p1": "p1.nii | p1_msk.nii"},
    "hecktor": {"C-1": "imagesTr/C-1__CT.nii imagesTr/C-1__PT.nii | labelsTr/C-1.nii"},
    "a label map in a subfolder": {p: f"{p}/ct.nii | {p}/label/{p}.nii" for p in ("p1", "p2")},
    "scans named by the scanner": {"p1": "p1/Abdomen_3.nii", "p2": "p2/Thorax_5.nii"},
    "flat modalities": {"b1": "b1_flair.nii b1_t1.nii | b1_seg.nii"},
    "decathlon": {"spleen_2": "imagesTr/spleen_2.nii.gz | labelsTr/spleen_2.nii.gz"},
    "amos": {
        "amos_0000": "imagesTr/amos_0000.nii | labelsTr/amos_0000.nii",
        "amos_0001": "imagesTr/amos_0001.nii | labelsTr/amos_0001.nii",
    },
    "nnunet": {
        "c_001": "imagesTr/c_001_0000.nii imagesTr/c_001_0001.nii | labelsTr/c_001.nii",
        "c_002": "imagesTr/c_002_0000.nii imagesTr/c_002_0001.nii | labelsTr/c_002.nii",
    },
    "nnunet, one channel": {"c_0001": "imagesTr/c_0001_0000.nii | labelsTr/c_0001.nii"},
    "brats": {
        p: f"{p}/{p}_flair.nii {p}/{p}_t1.nii {p}/{p}_t1ce.nii {p}/{p}_t2.nii | {p}/{p}_seg.nii"
        for p in ("BraTS_001", "BraTS_002")
    },
    "brats 2023, one patient": {"G-0": "G-0/G-0-t1c.nii G-0/G-0-t2f.nii | G-0/G-0-seg.nii"},
    "brats, unpacked into folders": {
        p: f"{p}/{p}-t1c.nii/{n}_t1ce.nii {p}/{p}-t2f.nii/{n}_flair.nii | {p}/{p}-seg.nii"
        for p, n in (("G-0", "00057"), ("G-1", "00012"))
    },
    "decathlon, unpacked into folders": {
        p: f"imagesTr/{p}.nii/{p}.nii | labelsTr/{p}.nii" for p in ("lung_1", "lung_3")
    },
    "a folder named like a scan, with several": {"p.nii": "p.nii/ct.nii | p.nii/seg.nii"},
    "brats by grade": {
        p: f"{g}/{p}/{p}_t1.nii {g}/{p}/{p}_t2.nii | {g}/{p}/{p}_seg.nii"
        for g, p in (("HGG", "B_1"), ("LGG", "B_2"))
    },
    "kits": {p: f"{p}/imaging.nii.gz | {p}/segmentation.nii.gz" for p in ("case_00", "case_01")},
    "folders without labels": {"ct_1": "ct_1/scan.nii", "ct_2": "ct_2/scan.nii"},
    "one patient's folder": {"source": "ct.nii | seg.nii"},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_are_paired_by_id(tmp_path, layout):
    expected = LAYOUTS[layout]
    source = save_all(tmp_path / "source", " ".join(expected.values()).replace("|", ""))
    first = next(iter(expected.values())).split()[0]
    save_all(source, f"__MACOSX/{first} .cache/{first}")
    (source / first).with_name("._" + Path(first).name).write_bytes(b"\0\5\26\7")
    (source / "README.txt").write_text("notes")

    cohort = convert(source, tmp_path / "store").cohort
    assert paired(cohort, source) == expected
    assert pickle.loads(pickle.dumps(cohort)) == cohort
    for patient, files in expected.items():
        for field, names in zip(("image", "label"), files.split("|"), strict=False):
            channels = np.concatenate([canonical(source / name) for name in names.split()])
            np.testing.assert_array_equal(slices(tmp_path / "store", patient, field), channels)


@pytest.mark.parametrize(
    ("description", "encoding"),
    [
        (
            {"modality": {"1": "ADC", "0": "T2"}, "labels": {"0": "background", "2": "Zoné"}},
            "utf-8",
        ),
        (
            {"channel_names": {"0": "T2", "1": "ADC"}, "labels": {"background": 0, "Zoné": 2}},
            "utf-16",
        ),
        (
            {
                "channel_names": ["T2", "ADC"],
                "labels": {"background": "0", "all": [1, 2], "Zoné": [2]},
            },
            "cp1252",
        ),
    ],
)
@ignore_left_out
def test_dataset_json_names_classes_and_channels(tmp_path, description, encoding):
    files = "imagesTr/a_0000.nii imagesTr/a_0001.nii labelsTr/a.nii"
    source = save_all(tmp_path / "my set", f"{files} imagesTs/t_0000.nii imagesTs/t_0001.nii")
    (source / "dataset.json").write_text(json.dumps(description, ensure_ascii=False), encoding)
    (note,) = convert(source, tmp_path / "store").cohort.warnings
    settings = catalog(tmp_path / "store").settings
    assert settings.class_names == {"label": {"0": "background", "2": "Zoné"}}
    assert settings.channel_names == {"image": ["T2", "ADC"]}

    assert "imagesTs was left out" in note
    tests = discover(shlex.split(note.partition("run: ")[2])[1])
    assert paired(tests, source) == {"t": "imagesTs/t_0000.nii imagesTs/t_0001.nii"}


def test_a_channel_that_only_dataset_json_knows_is_missed(tmp_path):
    save_all(tmp_path, "imagesTr/a_0000.nii labelsTr/a.nii")
    (tmp_path / "dataset.json").write_text('{"channel_names": {"0": "CT", "1": "PET"}}')
    with pytest.raises(ConversionError, match="expected a_0001"):
        discover(tmp_path)


def test_borrowed_channel_names_follow_the_order_of_the_patterns(tmp_path):
    save_all(tmp_path, "images/a.nii images/a_0000.nii images/a_0001.nii")
    (tmp_path / "dataset.json").write_text('{"channel_names": {"0": "CT", "1": "PET"}}')
    # The first pattern also matches the channels, in the order of their names.
    field = {
        "other": "images/{patient}",
        "image": ["images/{patient}_0001", "images/{patient}_0000"],
    }
    assert discover(tmp_path, field=field).channel_names["image"] == ["PET", "CT"]


def test_a_null_id_in_a_datalist_names_no_patient(tmp_path):
    entries = [{"id": "x", "image": "a.nii"}, {"id": None, "image": "b.nii"}]
    (save_all(tmp_path, "a.nii b.nii") / "list.json").write_text(json.dumps({"training": entries}))
    assert list(paired(discover(tmp_path / "list.json"), tmp_path)) == ["a", "b"]


def test_a_missing_path_in_a_datalist_names_the_guessed_encoding(tmp_path):
    (tmp_path / "list.json").write_text('{"training": [{"image": "Muñoz.nii"}]}', "cp1252")
    with pytest.raises(ConversionError, match="does not exist.*was read as .*save it as UTF-8"):
        discover(tmp_path / "list.json")


def test_a_bids_scan_beside_its_original_is_one_run(tmp_path):
    nifti = {patient: f"{patient}/anat/{patient}_T1w.nii" for patient in ("sub-1", "sub-2")}
    cohort = discover(build(tmp_path, " ".join([*nifti.values(), "sub-1/anat/sub-1_T1w.mgz"])))
    assert paired(cohort, tmp_path) == nifti
    assert "sub-1_T1w.mgz, since a NIfTI file" in cohort.warnings[0]


def test_a_partial_download_is_noted(tmp_path):
    save_all(tmp_path, "imagesTr/a.nii labelsTr/a.nii")
    (tmp_path / "dataset.json").write_text('{"numTraining": 41}')
    assert "announces 41 training cases, but labelsTr has 1" in discover(tmp_path).warnings[0]


@pytest.mark.parametrize("text", ["", "{", "[]", '{"labels": {"liver": 1.5}}', '{"labels": 3}'])
def test_a_broken_dataset_json_is_named(tmp_path, text):
    save_all(tmp_path, "imagesTr/a.nii labelsTr/a.nii")
    (tmp_path / "dataset.json").write_text(text)
    with pytest.raises(ConversionError, match=r"dataset\.json is not a valid"):
        discover(tmp_path)


def test_a_class_without_a_value_is_named(tmp_path):
    save_all(tmp_path, "imagesTr/a.nii labelsTr/a.nii")
    (tmp_path / "dataset.json").write_text('{"labels": {"background": 0, "liver": null}}')
    with pytest.raises(ConversionError, match="'liver' has None"):
        discover(tmp_path)


def write_masks(folder, **rows):
    save(folder / "ct.nii.gz")
    for name, row in rows.items():
        mask = np.zeros(SHAPE, np.uint8)
        mask[row] = 255 if name == "spleen" else 1
        save(folder / f"segmentations/{name}.nii.gz", mask)


@pytest.mark.parametrize(
    "field", [None, ["image={patient}/ct.nii.gz", "label={patient}/segmentations/{class}.nii.gz"]]
)
@ignore_left_out
def test_masks_merge_with_one_numbering_for_all_patients(tmp_path, field):
    write_masks(tmp_path / "in/s01", spleen=[0], aorta=[1], liver=[2, 3])
    write_masks(tmp_path / "in/s02", spleen=[4], liver=[])
    summary = convert(tmp_path / "in", tmp_path / "store", field=field)
    names = catalog(tmp_path / "store").settings.class_names
    assert names == {"label": {"1": "aorta", "2": "liver", "3": "spleen"}}
    assert (slices(tmp_path / "store", "s01", "label") == [3, 1, 2, 2, 0, 0]).all()
    assert (slices(tmp_path / "store", "s02", "label") == [0, 0, 0, 0, 3, 0]).all()
    assert "'s02' has none for 'aorta'" in summary.cohort.warnings[0]


def test_overlapping_masks_are_reported(tmp_path):
    write_masks(tmp_path / "in/s01", aorta=[1, 2], liver=[2, 3])
    with pytest.warns(AsyncSliceWarning, match="overlap in 20 voxels"):
        convert(tmp_path / "in", tmp_path / "store")
    assert (slices(tmp_path / "store", "s01", "label") == [0, 1, 2, 2, 0, 0]).all()


@ignore_left_out
def test_a_label_map_among_masks_is_not_flattened(tmp_path):
    save_all(tmp_path / "in", "s01/ct.nii s01/segmentations/all.nii")
    with pytest.raises(ConversionError, match=r"all\.nii should be the binary mask"):
        convert(tmp_path / "in", tmp_path / "store")


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ("images/a.nii labels/a.nii images/b.nii", r"'label' is missing \(expected labels/b.nii"),
        ("images/a.nii labels/a.nii labels/b.nii", r"'image' is missing \(expected images/b.nii"),
        ("a.nii a_seg.nii b.nii", r"expected b_seg.nii"),
        ("a.nii b.nii b.nii.gz", r"Duplicate id: .*b.nii and .*b.nii.gz"),
        ("a/ct.nii a/seg.nii b/ct.nii", "'label' is missing"),
        ("a/ct.nii a/masks/liver.nii b/ct.nii", "'label' is missing"),
        ("a/t1.nii a/t2.nii b/t1.nii", "a channel of its 'image' is missing .expected a t2 scan"),
        ("a/t1.nii b/t2.nii a/flair.nii a/t2.nii", "a channel of its 'image' is missing"),
        (
            "imagesTr/a_0000.nii imagesTr/a_0001.nii imagesTr/b_0000.nii "
            "labelsTr/a.nii labelsTr/b.nii",
            "expected imagesTr/b_0001.nii",
        ),
    ],
)
def test_incomplete_patients_are_reported(tmp_path, files, message):
    save_all(tmp_path, files)
    with pytest.raises(ConversionError, match=f"b: .*{message}"):
        discover(tmp_path)
    cohort = discover(tmp_path, skip_errors=True)
    assert ([case.id for case in cohort.cases], list(cohort.failures)) == (["a"], ["b"])


@pytest.mark.parametrize(
    "files",
    [
        "{p}/early.nii {p}/late.nii",
        "t1/{p}.nii t2/{p}.nii",
        "early/{p}.nii late/{p}.nii",
        "images/{p}.nii labels/{p}.nii masks/{p}.nii",
        "{p}.nii {p}_seg.nii {p}_mask.nii",
        "{p}_t1.nii {p}_t2.nii",
        "{p}_0000.nii {p}_0001.nii",
        "{p}/ct.nii {p}/liver_mask.nii {p}/tumor_mask.nii",
        "{p}/anat/{p}_T1w.nii {p}/anat/{p}_T2w.nii",
        "{p}.nii masks/{p}.nii",
        "{p}.nii {p}_liver.nii",
        "{p}_early.nii {p}_late.nii",
        "{p}/anat/{p}_T1w.nii",
        "{group}/images/{p}.nii {group}/labels/{p}.nii",
        "volumes_{group}/volume-{p}.nii segmentations/segmentation-{p}.nii",
        "{group}/{p}.nii",
        "studies/{group}/{p}.nii masks/{p}_mask.nii",
        "{group}/{p}.nii {group}/{p}_seg.nii",
        "download/{p}/early.nii download/{p}/late.nii",
        "download/{p}_t1.nii download/{p}_t2.nii",
        "{p}/anat/{p}_T1w.nii {p}/{p}_lesion.nii",
        "{p}/imaging.nii {p}/rater1_seg.nii {p}/rater2_seg.nii",
        "{p}/anat/{p}_T1w.nii {p}/anat/{p}_FLAIR.nii derivatives/{p}/anat/{p}_mask.nii",
        "rawdata/{p}/ses-0001/{p}_ses-0001_dwi.nii derivatives/{p}/ses-0001/{p}_ses-0001_msk.nii",
    ],
)
def test_an_ambiguous_folder_is_refused_with_patterns_that_read_it(tmp_path, files):
    source = save_all(tmp_path / "in", files.format(p="p1", group="train"))
    save_all(source, files.format(p="p2", group="test"))
    refusal = command("convert", source, tmp_path / "store")
    assert refusal.status == 1
    assert "ambiguous" in refusal.err
    suggestion = shlex.split(re.search(r"^  (--field .*)$", refusal.err, re.MULTILINE)[1])
    assert command("convert", source, tmp_path / "store", *suggestion).status == 0
    assert catalog(tmp_path / "store").patients == ["p1", "p2"]
    fields = catalog(tmp_path / "store").record(0).fields.values()
    assert sum(len(field.statistics) for field in fields) == len(files.split())


@pytest.mark.parametrize(
    ("files", "ids"),
    [
        ("{p}/imaging.nii | {p}/MAJ_seg.nii | {p}/OR_seg.nii", "case_00000 case_00001"),
        ("data/PANCREAS_{p}.nii | TCIA_labels-02-05-2017/label{p}.nii", "0001 0002"),
    ],
)
def test_suggested_patterns_never_stack_patients_or_take_labels_for_images(tmp_path, files, ids):
    expected = {patient: files.format(p=patient) for patient in ids.split()}
    save_all(tmp_path, " ".join(expected.values()).replace("|", ""))
    with pytest.raises(ConversionError, match="ambiguous") as refusal:
        discover(tmp_path)
    patterns = re.findall(r"--field '(.*?)'", str(refusal.value))
    assert (
        paired(
            discover(
                tmp_path, field=patterns, label=re.findall(r"'(label\d?)=", str(refusal.value))
            ),
            tmp_path,
        )
        == expected
    )


@pytest.mark.parametrize("pattern", ["{patient}_t1.nii", "{patient}_t1", "{patient}_t1.nii/*.nii"])
def test_a_pattern_or_a_manifest_may_name_a_wrapped_scan_or_its_folder(tmp_path, pattern):
    expected = {"a": "a_t1.nii/57.nii", "b": "b_t1.nii/12.nii"}
    save_all(tmp_path, " ".join(expected.values()) + " a_t2.nii/58.nii")
    assert paired(discover(tmp_path, field=f"image={pattern}"), tmp_path) == expected
    (tmp_path / "cases.csv").write_text("id,image\na,a_t1.nii\nb,b_t1.nii/12.nii\n")
    assert paired(discover(tmp_path / "cases.csv"), tmp_path) == expected


@ignore_left_out
def test_acdc_gives_a_patient_per_frame(tmp_path):
    source, expected = tmp_path / "database", {}
    for folder, frames in (("training/patient001", "01 12"), ("testing/patient101", "01 14")):
        person = Path(folder).name
        save(source / folder / f"{person}_4d.nii.gz")
        for name in (f"{person}_frame{frame}" for frame in frames.split()):
            expected[name] = f"{folder}/{name}.nii.gz | {folder}/{name}_gt.nii.gz"
    save_all(source, " ".join(expected.values()).replace("|", ""))
    summary = convert(source, tmp_path / "store")
    assert paired(summary.cohort, source) == expected
    attributes = record(tmp_path / "store", "patient101_frame14").attributes
    assert attributes == {"subject": "patient101", "group": "testing"}
    assert "`subject`" in summary.cohort.notes[0]
    assert re.search("all of testing, training.*Left out.*_4d", str(summary.cohort.warnings))
    assert paired(discover(source / "training"), source) == dict(list(expected.items())[:2])


def test_the_validation_set_of_amos_comes_with_its_labels(tmp_path):
    expected = {"amos_0008": "imagesVa/amos_0008.nii | labelsVa/amos_0008.nii"}
    save_all(tmp_path, "imagesTr/amos_0001.nii labelsTr/amos_0001.nii")
    save_all(tmp_path, expected["amos_0008"].replace("|", ""))
    (tmp_path / "dataset.json").write_text('{"labels": {"1": "spleen"}, "numTraining": 1}')
    (note,) = discover(tmp_path).warnings
    validation = discover(shlex.split(note.partition("run: ")[2])[1])
    assert paired(validation, tmp_path) == expected
    assert validation.class_names == {"label": {"1": "spleen"}}
    assert "labelsTr was left out" in discover(tmp_path / "imagesTr").warnings[0]


def test_merged_groups_of_patients_are_mentioned(tmp_path):
    save_all(tmp_path, "train/p1/p1_t1.nii test/p2/p2_t1.nii")
    assert "all of test, train" in discover(tmp_path).warnings[0]


def test_a_clone_of_kits_without_its_images_is_named_as_such(tmp_path):
    save_all(tmp_path, "data/case_00000/segmentation.nii data/case_00001/segmentation.nii")
    with pytest.raises(ConversionError, match=r"only label maps\. Fetch the images"):
        discover(tmp_path)


def test_patterns_add_channels_in_order_and_prefer_the_specific_match(tmp_path):
    source = save_all(tmp_path / "in", "a.nii a_roi.nii x/y/a/a+pet.nii.gz")
    save_all(tmp_path, "dose/a.hdr")
    field = {
        "image": ["**/{patient}/{patient}+p?t.*", "{patient}.nii"],
        "roi": "{patient}_roi",
        "dose": "../dose/{patient}.img",
    }
    cohort = discover(source, field=field, label="roi")
    assert paired(cohort, source) == {"a": "x/y/a/a+pet.nii.gz a.nii | ../dose/a.hdr | a_roi.nii"}
    assert cohort.labels == ["roi"]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"field": "image=a.nii"}, UsageError, "{patient}"),
        ({"field": "{patient}.nii"}, UsageError, "NAME=PATTERN"),
        ({"field": "image={patient}_{}.nii"}, UsageError, "placeholder"),
        ({"field": "slice={patient}.nii"}, UsageError, "rename"),
        ({"field": "image=x/{patient}.nii"}, ConversionError, "matches no scan.*a.nii"),
        ({"label": "mask"}, UsageError, "the fields are only image"),
    ],
)
def test_wrong_patterns_are_explained(tmp_path, arguments, error, message):
    with pytest.raises(error, match=message):
        discover(save_all(tmp_path, "a.nii"), **arguments)


def test_links_are_followed_but_not_in_circles(tmp_path):
    save_all(tmp_path, "elsewhere/a.nii in/labels/a.nii")
    (tmp_path / "in/images").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "in/labels/again").symlink_to(tmp_path / "in")
    assert paired(discover(tmp_path / "in"), tmp_path / "in") == {
        "a": "images/a.nii | labels/a.nii"
    }


def test_files_that_belong_to_no_field_are_mentioned(tmp_path):
    save_all(tmp_path, "c1/imaging.nii c1/segmentation.nii c1/instances/kidney_1.nii")
    assert "c1/instances/kidney_1.nii" in discover(tmp_path).warnings[0]
