import numpy as np
import pytest
from pydicom import uid
from support.dicom import box, dataset, make_rtstruct, make_seg, make_series, save, write_series
from support.formats import (
    AFFINE,
    FILES,
    MASK,
    OBLIQUE,
    ORDERS,
    SCAN,
    Read,
    itk_values,
    needs_real_files,
    reordered,
    with_warnings,
    write_nifti,
)

from asyncslice import convert
from asyncslice.errors import ConversionError

OTHER = np.zeros_like(MASK)
OTHER[4:7, 3:5, [2, 4]] = 1
APART = OTHER * (1 - MASK)
GTV = [box(2, 5, 1, 4, z) for z in (1, 2)]


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("BINARY", {}),
        ("FRACTIONAL", {"transfer_syntax_uid": uid.RLELossless}),
        ("LABELMAP", {}),
    ],
)
def test_a_seg_is_placed_by_the_positions_of_its_frames(tmp_path, kind, options):
    series = write_series(tmp_path / "p1", affine=OBLIQUE)
    seg = make_seg(series, {"liver": MASK, "Milz": APART}, kind, **options)
    seg.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0].SpacingBetweenSlices = 1.25
    save(seg, tmp_path / "elsewhere/seg")
    read = Read(tmp_path)
    np.testing.assert_array_equal(read.values("label", "p1"), MASK + 2 * APART)
    assert read.classes == {1: "liver", 2: "Milz"}
    assert read.warnings == []


@pytest.mark.parametrize("kind", ["BINARY", "FRACTIONAL"])
def test_a_frame_must_name_its_segment_unless_there_is_only_one(tmp_path, kind):
    series = write_series(tmp_path / "p1")

    def read(masks):
        seg = make_seg(series, masks, kind)
        for group in (
            seg.SharedFunctionalGroupsSequence[0],
            seg.PerFrameFunctionalGroupsSequence[-1],
        ):
            group.pop("SegmentIdentificationSequence", None)
        save(seg, tmp_path / "p1/seg")
        return Read(tmp_path).values("label")

    np.testing.assert_array_equal(read({"liver": MASK}), MASK)
    with pytest.raises(ConversionError, match="seg .*does not say which segment it shows"):
        read({"liver": MASK, "Milz": APART})


@pytest.mark.parametrize("kind", ["SEG", "RTSTRUCT"])
def test_two_classes_of_one_number_are_refused(tmp_path, kind):
    series = write_series(tmp_path / "p1")
    if kind == "SEG":
        mask = make_seg(series, {"liver": MASK, "Milz": APART}, "LABELMAP")
        mask.SegmentSequence[-1].SegmentNumber = 1
    else:
        mask = make_rtstruct(series, {"GTV": GTV, "CTV": GTV[:1]})
        mask.StructureSetROISequence[1].ROINumber = 0
    save(mask, tmp_path / "p1/mask")
    with pytest.raises(ConversionError, match="mask .*have the same number"):
        Read(tmp_path).values("label")


@pytest.mark.parametrize(("dtype", "stray"), [("i1", -1), ("i1", -128), ("<u4", 2**32 - 1)])
def test_any_value_of_a_labelmap_that_is_no_segment_is_background(tmp_path, dtype, stray):
    seg = make_seg(write_series(tmp_path / "p1"), {"liver": MASK, "Milz": APART}, "LABELMAP")
    pixels = np.where(seg.pixel_array, seg.pixel_array, np.int64(stray)).astype(dtype)
    seg.BitsAllocated = seg.BitsStored = 8 * pixels.itemsize
    seg.PixelRepresentation, seg.PixelData = int(stray < 0), pixels.tobytes()
    save(seg, tmp_path / "p1/seg")
    np.testing.assert_array_equal(Read(tmp_path).values("label"), MASK + 2 * APART)


@pytest.mark.parametrize("keyword", ["PixelSpacing", "ImagePositionPatient"])
def test_a_seg_with_an_absurd_length_is_refused(tmp_path, keyword):
    seg = make_seg(write_series(tmp_path / "p1"), {"liver": MASK})
    next(element for element in seg.iterall() if element.keyword == keyword).value[0] = "1e308"
    save(seg, tmp_path / "p1/seg")
    with pytest.raises(ConversionError, match="seg has an invalid header"):
        Read(tmp_path)


def test_where_segments_overlap_the_smaller_wins(tmp_path):
    save(make_seg(write_series(tmp_path / "p1"), {"b": MASK, "a": OTHER}), tmp_path / "p1/seg")
    read = Read(tmp_path, known={"label": {"1": "a", "2": "b"}})
    np.testing.assert_array_equal(read.values("label"), np.where(OTHER, 1, 2 * MASK))
    assert "overlap in 1 voxels" in read.warnings[0]


def test_a_fractional_seg_with_partial_values_is_refused(tmp_path):
    masks = {"liver": MASK * np.linspace(0, 1, 7, dtype="float32")[:, None, None]}
    save(make_seg(write_series(tmp_path / "p1"), masks, "FRACTIONAL"), tmp_path / "p1/seg")
    with pytest.raises(ConversionError, match="seg is a FRACTIONAL segmentation.*Threshold"):
        Read(tmp_path).values("label")


@pytest.mark.parametrize("level", [1 / 255, 0.5])
def test_a_fractional_seg_of_one_low_value_is_not_binary(tmp_path, level):
    masks = {"liver": MASK * np.float32(level)}
    save(make_seg(write_series(tmp_path / "p1"), masks, "FRACTIONAL"), tmp_path / "p1/seg")
    with pytest.raises(
        ConversionError, match=f"partial values, such as {round(level * 255)} of 255"
    ):
        Read(tmp_path).values("label")


@pytest.mark.parametrize("kind", ["BINARY", "LABELMAP"])
def test_a_deflated_seg_is_read(tmp_path, kind):
    seg = make_seg(write_series(tmp_path / "p1"), {"liver": MASK, "Milz": APART}, kind)
    seg.file_meta.TransferSyntaxUID = uid.DeflatedExplicitVRLittleEndian
    save(seg, tmp_path / "p1/seg")
    np.testing.assert_array_equal(Read(tmp_path).values("label"), MASK + 2 * APART)


LEFT, RIGHT = ("7771000", "Left"), ("G-A100", "Droite")


@pytest.mark.parametrize("holder", ["SegmentedPropertyType", "AnatomicRegion"])
@pytest.mark.parametrize(
    ("labels", "modifiers", "names"),
    [
        (["Kidney", "Kidney"], [LEFT, RIGHT], ["Kidney left", "Kidney right"]),
        (["Kidney", "Lung"], [LEFT, RIGHT], ["Kidney left", "Lung right"]),
        (["Kidney_L", "right lung"], [LEFT, RIGHT], ["Kidney_L", "right lung"]),
        (["Horn", "Horn"], [("1", "Anterior"), ("2", "Back")], ["Horn anterior", "Horn back"]),
    ],
)
def test_segments_that_differ_in_a_modifier_are_two_classes(
    tmp_path, holder, labels, modifiers, names
):
    seg = make_seg(write_series(tmp_path / "p1"), {"a": MASK, "b": APART})
    for item, label, (value, meaning) in zip(seg.SegmentSequence, labels, modifiers, strict=True):
        item.SegmentLabel = label
        ending = "CodeSequence" if holder == "SegmentedPropertyType" else "Sequence"
        modifier = {f"{holder}Modifier{ending}": [dataset(CodeValue=value, CodeMeaning=meaning)]}
        item.update({holder + ending: [dataset(CodeMeaning=label, **modifier)]})
    save(seg, tmp_path / "p1/seg")
    read = Read(tmp_path)
    assert read.classes == dict(enumerate(names, 1))
    np.testing.assert_array_equal(read.values("label"), MASK + 2 * APART)


def test_the_smaller_segment_wins_where_the_source_names_the_values(tmp_path):
    series = write_series(tmp_path / "imagesTr/c1_0000")
    save(make_seg(series, {"a": MASK, "b": np.ones_like(MASK)}), tmp_path / "labelsTr/c1.dcm")
    (tmp_path / "dataset.json").write_text('{"labels": {"background": 0, "gtv": 1, "body": 2}}')
    np.testing.assert_array_equal(Read(tmp_path).values("label"), 2 - MASK)


def write_mask(folder, kind, **elements):
    series = make_series(MASK.astype("int16"), **elements)
    if kind == "series":
        write_series(folder, series)
    elif kind == "SEG":
        save(make_seg(series, {"GTV": MASK}), folder / "mask.dcm")
    else:
        save(make_rtstruct(series, {"GTV": GTV}), folder / "mask.dcm")


@pytest.mark.parametrize("kind", ["SEG", "RTSTRUCT", "series"])
def test_the_mask_of_another_patient_is_refused_unless_trusted(tmp_path, kind):
    write_series(tmp_path / "scan")
    write_mask(tmp_path / "mask", kind, PatientID="somebody else")
    (tmp_path / "list.csv").write_text("id,image,label\np1,scan,mask\n")
    with pytest.raises(ConversionError, match="names another patient.*--trust-voxel-order"):
        Read(tmp_path / "list.csv")
    summary, _ = with_warnings(
        convert, tmp_path / "list.csv", tmp_path / "s", trust_voxel_order=True
    )
    assert summary.converted == ["p1"]


@pytest.mark.parametrize(
    "elements",
    [
        {"FrameOfReferenceUID": "1.2"},
        {"PatientID": ""},
        {"PatientID": "Anonymous"},
        {"PatientID": "renamed", "FrameOfReferenceUID": ""},
    ],
)
def test_a_mask_whose_ids_are_blank_or_broken_is_taken(tmp_path, elements):
    write_series(tmp_path / "scan")
    write_mask(tmp_path / "mask", "RTSTRUCT", **elements)
    (tmp_path / "list.csv").write_text("id,image,label\np1,scan,mask\n")
    np.testing.assert_array_equal(Read(tmp_path / "list.csv").values("label"), MASK)


def test_several_masks_of_one_series_are_chosen_or_merged(tmp_path):
    series = write_series(tmp_path / "p1")
    save(make_seg(series, {"spleen": APART}), tmp_path / "p1/seg")
    save(make_rtstruct(series, {"GTV": GTV}), tmp_path / "p1/rs")
    with pytest.raises(ConversionError, match=r"2 SEG and RTSTRUCT.*label=RTSTRUCT.*'label=\*'"):
        Read(tmp_path)
    np.testing.assert_array_equal(Read(tmp_path, series="label=RTSTRUCT").values("label"), MASK)
    read = Read(tmp_path, series="label=*")
    np.testing.assert_array_equal(read.values("label"), MASK + 2 * APART)
    assert read.classes == {1: "GTV", 2: "spleen"}


def test_contours_keep_their_holes_and_names(tmp_path):
    regions = {
        "Hülle": [box(0, 5, 0, 5, 3), box(1, 4, 1, 4, 3), box(2, 3, 2, 3, 3)],
        "marker": [np.array([[1, 1, 1]])],
        "empty": [],
        "GTV": GTV,
    }
    series = write_series(tmp_path / "p1", affine=OBLIQUE)
    save(make_rtstruct(series, regions, OBLIQUE), tmp_path / "p1/rs")
    expected = 2 * MASK
    expected[:5, :5, 3], expected[1:4, 1:4, 3], expected[2, 2, 3] = 1, 0, 1
    read = Read(tmp_path)
    np.testing.assert_array_equal(read.values("label"), expected)
    assert read.classes == {1: "Hülle", 2: "GTV"}


def test_nested_regions_can_go_to_fields_of_their_own(tmp_path):
    regions = {"GTV": GTV, "Body": [box(0, 7, 0, 6, z) for z in range(5)]}
    save(make_rtstruct(write_series(tmp_path / "p1"), regions), tmp_path / "p1/rs")
    read = Read(tmp_path)
    np.testing.assert_array_equal(read.values("label"), 2 - MASK)
    read = Read(tmp_path, series=["label=#gtv*", "body=#Body"])
    np.testing.assert_array_equal(read.values("label"), MASK)
    assert read.values("body").all() and read.warnings == []
    assert read.classes == {1: "GTV"}


@pytest.mark.parametrize("order", ORDERS[::7], ids=range(7))
def test_annotations_fit_an_image_of_another_format_in_any_voxel_order(tmp_path, order):
    series = make_series()
    write_nifti(tmp_path / "p1/ct.nii", *reordered(SCAN, AFFINE, order))
    save(make_rtstruct(series, {"GTV": GTV}), tmp_path / "p1/rs.dcm")
    save(make_seg(series, {"spleen": OTHER}), tmp_path / "p1/seg.dcm")
    (tmp_path / "list.csv").write_text("id,image,label,mask\np1,p1/ct.nii,p1/rs.dcm,p1/seg.dcm\n")
    read = Read(tmp_path / "list.csv")
    np.testing.assert_array_equal(read.values("label"), MASK)
    np.testing.assert_array_equal(read.values("mask"), OTHER)


def test_a_broken_reference_falls_back_on_the_frame_of_reference(tmp_path):
    write_series(tmp_path / "p1")
    save(make_rtstruct(make_series(), {"GTV": GTV}), tmp_path / "p1/rs")
    read = Read(tmp_path)
    np.testing.assert_array_equal(read.values("label"), MASK)
    assert "refers to another series" in read.warnings[0]


def test_a_mask_of_an_absent_series_is_left_out_with_a_warning(tmp_path):
    write_series(tmp_path / "p1")
    save(make_rtstruct(make_series(FrameOfReferenceUID="1.2"), {"GTV": GTV}), tmp_path / "p1/rs")
    read = Read(tmp_path)
    assert read.cohort.fields == ["image"]
    assert "as masks that were not chosen: p1/rs" in read.warnings[0]
    assert read.warnings[0].endswith("--series label=RTSTRUCT.")
    np.testing.assert_array_equal(Read(tmp_path, series="label=RTSTRUCT").values("label"), MASK)


def test_a_mask_of_another_series_is_taken_as_the_warning_says(tmp_path):
    write_series(tmp_path / "p1/ct")
    save(make_seg(write_series(tmp_path / "p1/mr", Modality="MR"), {"GTV": MASK}), tmp_path / "seg")
    images, masks = Read(tmp_path, series="CT").warnings
    assert "as not chosen: p1/mr" in images and masks.endswith("--series label=SEG@MR.")
    read = Read(tmp_path, series=["CT", "label=SEG@MR"])
    np.testing.assert_array_equal(read.values("label"), MASK)
    assert read.warnings == [images]


def test_a_mask_among_the_slices_that_a_pattern_passes_over_is_named(tmp_path):
    save(make_rtstruct(write_series(tmp_path / "p1"), {"GTV": GTV}), tmp_path / "p1/rs.dcm")
    assert "p1/rs.dcm is left out" in Read(tmp_path, field="image={patient}").warnings[-1]
    read = Read(tmp_path, field=["image={patient}", "label={patient}/rs.dcm"])
    np.testing.assert_array_equal(read.values("label"), MASK)
    assert read.warnings == []


@pytest.mark.parametrize(
    ("regions", "message"),
    [
        ({"GTV": [box(2, 5, 1, 4, 1.5)]}, "do not lie on the slices.* 0.5 slices off"),
        ({"GTV": [box(2, 5, 1, 4, 9)]}, "All contours of .* lie outside"),
        ({"marker": [np.ones((1, 3))]}, "without any closed contour"),
    ],
)
def test_contours_that_make_no_mask_are_refused(tmp_path, regions, message):
    save(make_rtstruct(write_series(tmp_path / "p1"), regions), tmp_path / "p1/rs")
    with pytest.raises(ConversionError, match=message):
        Read(tmp_path)


def test_contours_beyond_the_series_are_counted(tmp_path):
    regions = {"GTV": [*GTV, box(2, 5, 1, 4, 5), box(2, 5, 1, 4, -1)]}
    save(make_rtstruct(write_series(tmp_path / "p1"), regions), tmp_path / "p1/rs")
    read = Read(tmp_path)
    np.testing.assert_array_equal(read.values("label"), MASK)
    assert "2 of the 4 contours" in read.warnings[0]


@pytest.mark.parametrize("kind", ["SEG", "RTSTRUCT", "undefined lengths"])
def test_a_truncated_mask_never_passes_in_silence(tmp_path, kind):
    series = write_series(tmp_path / "p1", voxels=SCAN[:, :, :3])
    made = make_rtstruct(series, {"GTV": GTV, "more": GTV})
    if kind == "SEG":
        made = make_seg(series, {"GTV": MASK[:, :, :3]})
    for element in made.iterall() if kind == "undefined lengths" else ():
        element.is_undefined_length = element.VR == "SQ"
    path = save(made, tmp_path / "p1/mask.dcm")
    data = path.read_bytes()
    for size in range(0, len(data) - 2, len(data) // 25):
        path.write_bytes(data[:size])
        with pytest.raises(ConversionError, match=r"p1: .*mask\.dcm"):
            Read(tmp_path)


@needs_real_files
@pytest.mark.parametrize(
    ("selector", "answers"),
    [("Liver*", ["liver_seg"]), ("Segmentation", [f"partial_overlaps-{n}" for n in (1, 2, 3)])],
)
def test_the_real_seg_files_equal_their_nrrd_answers(selector, answers):
    folder = FILES / "dicom_seg"
    read = Read(folder, series=f"label={selector}")
    layers = [itk_values(folder / f"{name}.nrrd") for name in answers]
    masks = {value: np.equal(layers, value).any(axis=0) for value in read.classes}
    smallest_first = sorted(masks, key=lambda value: masks[value].sum())
    expected = np.select([masks[value] for value in smallest_first], smallest_first)
    np.testing.assert_array_equal(read.values("label"), expected)
    for value, name in read.classes.items():
        alone = Read(folder, series=f"label={selector}#{name}").values("label")
        np.testing.assert_array_equal(alone != 0, np.any(np.equal(layers, value), axis=0))


@pytest.mark.parametrize(
    ("labels", "names"),
    [(["Tumour", "Node"], ["Tumour", "Node"]), (["Node", "Node"], ["Node left", "Node right"])],
)
def test_the_side_of_a_lesions_region_only_tells_namesakes_apart(tmp_path, labels, names):
    seg = make_seg(write_series(tmp_path / "p1"), {"a": MASK, "b": APART})
    for item, label, side in zip(seg.SegmentSequence, labels, ["Left", "Right"], strict=True):
        item.SegmentLabel = label
        item.AnatomicRegionSequence = [
            dataset(CodeMeaning="Lung", AnatomicRegionModifierSequence=[dataset(CodeMeaning=side)])
        ]
    save(seg, tmp_path / "p1/seg")
    assert Read(tmp_path).classes == dict(enumerate(names, 1))
