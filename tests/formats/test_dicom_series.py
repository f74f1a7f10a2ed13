import os
import shutil
from pathlib import Path

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from pydicom import uid
from support.dicom import (
    at_heights,
    dataset,
    decimals,
    make_enhanced,
    make_series,
    save,
    write_series,
)
from support.formats import AFFINE, LPS, OBLIQUE, SCAN, Read, itk_values

from asyncslice.errors import ConversionError
from asyncslice.formats.dicom import decoding, instance
from asyncslice.formats.readers import inspect

SHIPPED = Path(pydicom.__file__).parent / "data" / "test_files"


def test_order_and_spacing_come_from_positions_as_in_simpleitk(tmp_path):
    write_series(tmp_path / "p1", affine=OBLIQUE, RescaleSlope=2, RescaleIntercept=-1024)
    read = Read(tmp_path)
    np.testing.assert_array_equal(read.values(), SCAN * 2 - 1024)
    np.testing.assert_allclose(read.affine(), OBLIQUE, atol=1e-5)
    assert read.infos["p1"].fields["image"].dtype == "int16"
    image = sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(tmp_path / "p1")))
    expected = sitk.GetArrayFromImage(sitk.DICOMOrient(image, "RAS")).T
    np.testing.assert_array_equal(read.values(), expected)
    assert read.warnings == []


def test_a_gantry_tilt_stays_in_the_affine(tmp_path):
    tilted = AFFINE.copy()
    tilted[1, 2] = 0.9
    write_series(tmp_path / "p1", affine=tilted)
    np.testing.assert_allclose(Read(tmp_path).affine(), tilted, atol=1e-5)


@pytest.mark.parametrize("enhanced", [False, True])
def test_slopes_may_differ_by_slice(tmp_path, enhanced):
    series, slopes = make_series(), [1, 0.25, 3.5, 0.001, 2]
    for image, slope in zip(series, slopes, strict=True):
        image.RescaleSlope = slope
    if enhanced:
        save(make_enhanced(series, [3, 0, 4, 2, 1]), tmp_path / "p1.dcm")
    else:
        write_series(tmp_path / "p1", series)
    read = Read(tmp_path)
    np.testing.assert_array_equal(read.values(patient="p1"), (SCAN * slopes).astype("float32"))
    np.testing.assert_allclose(read.affine(), AFFINE)


def test_colours_become_channels(tmp_path):
    voxels = np.stack([SCAN, SCAN // 2, SCAN // 3], axis=-1).astype("uint8")
    write_series(tmp_path / "p1", voxels=voxels)
    np.testing.assert_array_equal(Read(tmp_path).values(), voxels)


@pytest.mark.parametrize(
    "name",
    [
        *("CT_small", "MR_small", "MR_small_RLE", "MR_small_bigendian", "MR_small_implicit"),
        *("MR_small_jp2klossless", "MR_small_jpeg_ls_lossless", "MR_small_padded", "693_J2KI"),
    ],
)
def test_pydicoms_own_files_equal_simpleitk(name):
    path = SHIPPED / f"{name}.dcm"
    np.testing.assert_array_equal(Read(path).values(), itk_values(path))


def test_jpeg_2000_whose_sign_needs_correcting_equals_pydicom():
    path = SHIPPED / "J2K_pixelrep_mismatch.dcm"
    np.testing.assert_array_equal(inspect(path).read()[0, 0], pydicom.dcmread(path).pixel_array)


def test_a_decoder_that_dies_costs_only_its_series(monkeypatch):
    monkeypatch.setattr(
        decoding, "_PROGRAM", "import os, sys; sys.stdin.buffer.read(); os._exit(6)"
    )
    with pytest.raises(ConversionError, match=r"ls_lossless\.dcm ended its decoder with status 6"):
        inspect(SHIPPED / "MR_small_jpeg_ls_lossless.dcm").read()


def test_one_slice_of_a_series_gets_a_warning(tmp_path):
    read = Read(write_series(tmp_path)[2].path)
    np.testing.assert_array_equal(read.values(), SCAN[:, :, 2:3])
    assert "is one slice of a series" in read.warnings[0]


def test_a_dose_has_its_planes_and_its_scaling():
    read, dose = (
        Read(SHIPPED / "rtdose.dcm", orient="keep"),
        pydicom.dcmread(SHIPPED / "rtdose.dcm"),
    )
    np.testing.assert_allclose(read.values(), dose.pixel_array.T * float(dose.DoseGridScaling))
    np.testing.assert_allclose(np.diag(read.affine()), [-10, -10, 5, 1])


@pytest.mark.parametrize("form", ["deflated", "no preamble", "unused bits"])
def test_unusual_encodings(tmp_path, form):
    for number, image in enumerate(make_series()):
        path = tmp_path / f"{number}"
        if form == "deflated":
            image.file_meta.TransferSyntaxUID = uid.DeflatedExplicitVRLittleEndian
        if form == "unused bits":
            image.PixelData = (image.pixel_array & 0x0FFF | 0x5000).tobytes()
            image.BitsStored, image.HighBit = 12, 11
        if form == "no preamble":
            del image.file_meta
            image.save_as(path, implicit_vr=True, little_endian=True)
        else:
            save(image, path)
    np.testing.assert_array_equal(Read(tmp_path).values(), SCAN)


def test_blank_uids_group_by_folder(tmp_path):
    for number in (1, 2):
        series = make_series(SCAN + number)
        for image in series:
            image.SeriesInstanceUID = image.StudyInstanceUID = image.PatientID = ""
        write_series(tmp_path / f"p{number}", series)
    read = Read(tmp_path)
    for number in (1, 2):
        np.testing.assert_array_equal(read.values(patient=f"p{number}"), SCAN + number)


def changed(**elements):
    series = make_series()
    series[2].update(elements)
    return series


def with_a_smaller_slice():
    series = make_series()
    series[2].set_pixel_data(np.zeros((3, 3), "int16"), "MONOCHROME2", 16)
    return series


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: at_heights(0, 2, 4, 12, 14), "missing 3 of 8 slices.* 8 mm.*over 3 steps"),
        (lambda: at_heights(0, 2, 2, 4), "repeated slices: 4 lie at 3 positions.*Remove"),
        (lambda: at_heights(0, 2, 4, 0, 2), "repeated slices: 5 lie at 3 positions"),
        (
            lambda: changed(ImageOrientationPatient=[1, 0, 0, 0, 0, -1]),
            "mixes orientations.*degrees",
        ),
        (lambda: changed(PixelSpacing=[3, 3]), "mixes pixel sizes.* 2 x 1.5 and 3 x 3 mm"),
        (lambda: changed(ImagePositionPatient=[10, -11, 8]), "shifted sideways.* by 2 pixels"),
        (with_a_smaller_slice, "mixes slices of 3 x 3 and 7 x 6 pixels"),
        (lambda: make_series(ImageType=["M", "MOSAIC"]), "Siemens mosaic.* 7 x 6 pixels.*dcm2niix"),
        (lambda: make_series(ImageOrientationPatient=[0] * 6), "invalid header .the orientation"),
        (lambda: make_series(ModalityLUTSequence=[dataset()]), "lookup table"),
        (lambda: changed(ImagePositionPatient=[]), "IM000. has no position, unlike the rest"),
    ],
)
def test_an_irregular_series_is_refused_and_costs_nobody_else(tmp_path, make, message):
    write_series(tmp_path / "bad", make())
    write_series(tmp_path / "good", PatientID="other")
    read = Read(tmp_path, skip_errors=True)
    assert list(read.cases) == ["good"]
    with pytest.raises(ConversionError, match=f"bad: .*{message}"):
        raise ConversionError(f"bad: {read.cohort.failures['bad']}")


def add_picture(series, **elements):
    size = elements.pop("size", SCAN.shape[:2])
    marks = {
        "SeriesInstanceUID": series[0].SeriesInstanceUID,
        "ImageType": ["DERIVED", "SECONDARY"],
    }
    (picture,) = make_series(np.ones((*size, 1), "int16"), **marks | elements)
    return picture


@pytest.mark.parametrize(
    "elements",
    [
        {"ImageOrientationPatient": [1, 0, 0, 0, 0, -1]},
        {
            "ImageOrientationPatient": [0, 1, 0, 0, 0, -1],
            "ImageType": ["ORIGINAL", "PRIMARY", "OTHER"],
        },
        {"ImageOrientationPatient": []},
        {"size": (9, 9)},
        {},
    ],
    ids=["turned", "original", "unplaced", "larger", "on a slice"],
)
def test_a_picture_among_the_slices_is_left_out_with_a_note(tmp_path, elements):
    series = write_series(tmp_path / "p1")
    save(add_picture(series, **elements), tmp_path / "p1/0")
    read = Read(tmp_path)
    np.testing.assert_array_equal(read.values(), SCAN)
    assert "as reference pictures among the slices: p1/0" in " ".join(read.cohort.notes)
    assert read.warnings == []
    read = Read(tmp_path, field="image={patient}")
    np.testing.assert_array_equal(read.values(), SCAN)
    assert "A reference picture" in read.warnings[0]


def test_a_retouched_slice_is_no_picture(tmp_path):
    series = make_series()
    series[-1].ImageType = ["DERIVED", "SECONDARY"]
    write_series(tmp_path / "p1", series)
    np.testing.assert_array_equal(Read(tmp_path).values(), SCAN)


@pytest.mark.parametrize("others", [[], ["StudyInstanceUID", "FrameOfReferenceUID"]])
def test_slices_with_uids_of_their_own_are_one_series(tmp_path, others):
    for number, description in enumerate(["plain", "contrast"]):
        series = make_series(SCAN + number, SeriesDescription=description)
        for image in series:
            image.update({name: uid.generate_uid() for name in ["SeriesInstanceUID", *others]})
        write_series(tmp_path / "p1", series, prefix=description)
    np.testing.assert_array_equal(Read(tmp_path, series="contrast").values(), SCAN + 1)
    series[0].path.write_bytes(series[0].path.read_bytes()[:-9])
    with pytest.raises(ConversionError, match="is truncated"):
        Read(tmp_path, series="contrast")


def test_single_slices_of_different_people_stay_apart(tmp_path):
    for number in range(3):
        (image,) = make_series(SCAN[:, :, :1], PatientID="", StudyInstanceUID=f"1.{number}")
        save(image, tmp_path / f"p{number}.dcm")
    assert list(Read(tmp_path).cases) == ["p0", "p1", "p2"]


def test_single_slices_at_one_place_are_not_joined_into_channels(tmp_path):
    for number in range(3):
        (image,) = make_series(SCAN[:, :, :1] + number, PatientID="Anonymous")
        image.InstanceNumber = number
        save(image, tmp_path / f"p{number}.dcm")
    with pytest.raises(ConversionError, match="3 image series"):
        Read(tmp_path)


def test_a_second_copy_of_a_series_is_not_taken_for_a_second_volume(tmp_path):
    write_series(tmp_path / "p1/a")
    shutil.copytree(tmp_path / "p1/a", tmp_path / "p1/b")
    with pytest.raises(ConversionError, match="repeated slices: 10 lie at 5 positions"):
        Read(tmp_path)


@pytest.mark.parametrize("compressed", [False, True])
def test_a_last_slice_that_is_cut_anywhere_fails_its_series(tmp_path, compressed):
    series = make_series(SCAN[:, :, :3])
    if compressed:
        series[-1].compress(uid.RLELossless)
    path = write_series(tmp_path / "p1", series)[-1].path
    data = path.read_bytes()
    for size in [*range(0, len(data), 13), len(data) - 1]:
        path.write_bytes(data[:size])
        with pytest.raises(ConversionError, match=f"p1: {path} is "):
            Read(tmp_path)


def test_an_encoding_without_a_decoder_is_named(tmp_path):
    (image,) = make_series(SCAN[:, :, :1])
    image.compress(uid.RLELossless)
    image.file_meta.TransferSyntaxUID = uid.MPEG4HP41
    with pytest.raises(ConversionError, match="a.dcm is encoded as MPEG-4.*no decoder.*gdcmconv"):
        inspect(save(image, tmp_path / "a.dcm"))


def test_a_header_that_claims_too_much_is_refused(tmp_path):
    (image,) = make_series(SCAN[:, :, :1])
    image.Rows = image.Columns = 60000
    with pytest.raises(ConversionError, match="header claims 7,200,000,000 bytes"):
        inspect(save(image, tmp_path / "a.dcm"))


def test_each_header_is_parsed_once(tmp_path, monkeypatch):
    write_series(tmp_path / "p1")
    parsed, parse = [], instance.read_elements
    monkeypatch.setattr(instance, "read_elements", lambda file: parsed.append(1) or parse(file))
    np.testing.assert_array_equal(Read(tmp_path).values(), SCAN)
    assert len(parsed) == SCAN.shape[2]
    read = Read(tmp_path, field={"image": "{patient}", "again": "{patient}"}, label="none")
    np.testing.assert_array_equal(read.values(), SCAN)
    assert len(parsed) == 2 * SCAN.shape[2]


def test_a_slice_that_moves_after_its_header_was_read_is_noticed(tmp_path):
    image = write_series(tmp_path / "p1")[1]
    read = Read(tmp_path)
    image.ImageComments = "A longer header moves the pixels."
    save(image, image.path)
    np.testing.assert_array_equal(read.values(), SCAN)
    image.ImagePositionPatient = decimals((LPS @ AFFINE @ [0, 0, 9, 1])[:3])
    os.utime(save(image, image.path), ns=(0, 0))
    with pytest.raises(ConversionError, match="has changed since its header was read"):
        read.values()


def test_a_slice_that_is_inverted_after_its_header_was_read_is_noticed(tmp_path):
    image = write_series(tmp_path / "p1", Modality="MR")[1]
    read = Read(tmp_path)
    image.PhotometricInterpretation = "MONOCHROME1"
    os.utime(save(image, image.path), ns=(0, 0))
    with pytest.raises(ConversionError, match="has changed since its header was read"):
        read.values()
