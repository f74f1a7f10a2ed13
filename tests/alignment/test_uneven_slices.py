import numpy as np
import pytest
import SimpleITK as sitk
from scipy.interpolate import interp1d
from support.dicom import at_heights, box, make_rtstruct, make_seg, save, write_series
from support.formats import AFFINE, ORDERS, Read, reordered, write_nifti, write_segments

from asyncslice.errors import ConversionError

HEIGHTS = [0, 2, 4, 6, 8, 13.5, 16, 19]
EVEN = np.arange(0, 19, 2)
VOXELS = np.random.default_rng(0).integers(-1000, 1000, (7, 6, 8)).astype("int16")
LABELS = np.zeros(VOXELS.shape, "uint8")
for z in (1, 4, 5, 7):
    LABELS[1 : z // 2 + 2, 2:4, z] = 1
EVEN_LABELS = interp1d(HEIGHTS, LABELS, "nearest")(EVEN)
# Voxel indices in the plane, and millimetres across it.
IN_MILLIMETRES = np.vstack([AFFINE[:2], np.eye(4)[2:]])


@pytest.mark.parametrize(
    ("step", "digits", "elements"),
    [(0.625, 2, {}), (0.35, 1, {}), (0.25, 1, {}), (3.27, 0, {"SpacingBetweenSlices": 3.27})],
)
def test_rounded_positions_are_even_and_their_masks_fit(tmp_path, step, digits, elements):
    heights = np.round(np.arange(24) * step - 7.04, digits)
    voxels, labels = np.tile(VOXELS, 3), np.tile(LABELS, 3)
    series = write_series(tmp_path / "p1", at_heights(*heights, voxels=voxels, **elements))
    save(make_seg(series, {"GTV": labels}), tmp_path / "p1/seg")
    contours = [box(1, 3, 2, 4, height) for height in heights]
    save(make_rtstruct(series, {"rod": contours}, IN_MILLIMETRES), tmp_path / "p1/rs")
    read = Read(tmp_path, series=["label=SEG", "rod=RTSTRUCT"])
    assert read.affine()[2, 2] == pytest.approx(step, abs=10**-digits / 23)
    np.testing.assert_array_equal(read.values(), voxels)
    np.testing.assert_array_equal(read.values("label"), labels)
    assert read.values("rod").sum(axis=(0, 1)).tolist() == [4] * 24
    assert read.warnings == []


@pytest.mark.parametrize(
    ("heights", "message"),
    [
        ((0, 2, 4, 10, 12), "missing 2 of 7 slices: they are 2 mm apart.* 6 mm"),
        ((0, 1, 2, 4, 5, 6), "missing 1 of 7 slices"),
        ((0, 0.2, 0.4, 0.8, 1, 1.2), "missing 1 of 7 slices"),
        ((0, 2, 4, 7, 10), "unevenly spaced.* from 2 to 3 mm"),
        ((*range(6), 7, 9, 11), "unevenly spaced.* from 1 to 2 mm"),
    ],
)
def test_gaps_and_uneven_steps_are_refused_by_default(tmp_path, heights, message):
    write_series(tmp_path / "p1", at_heights(*heights))
    with pytest.raises(ConversionError, match=f"{message}.*--resample"):
        Read(tmp_path)


def test_a_gap_of_over_three_steps_is_always_refused(tmp_path):
    write_series(tmp_path / "p1", at_heights(0, 2, 4, 10.5, 12.5))
    with pytest.raises(ConversionError, match="6.5 mm between.*over 3 steps"):
        Read(tmp_path, resample=True)


def test_resampling_interpolates_as_scipy_does_and_tells_the_gaps(tmp_path):
    write_series(tmp_path / "p1", at_heights(*HEIGHTS, voxels=VOXELS, RescaleIntercept=-24))
    read = Read(tmp_path, resample=True)
    np.testing.assert_allclose(read.values(), interp1d(HEIGHTS, VOXELS - 24)(EVEN), atol=1e-3)
    np.testing.assert_allclose(read.affine()[2], [0, 0, 2, 0])
    assert "steps of 2 to 5.5 mm between its 8 slices" in read.warnings[0]
    assert read.infos["p1"].instance_numbers == (1, 2, 3, 4, 5, None, None, 6, 7, 8)


def write_mask(folder, kind, series):
    if kind == "SEG":
        return save(make_seg(series, {"GTV": LABELS}), folder / "mask.dcm")
    if kind == "RTSTRUCT":
        contours = [box(1, z // 2 + 2, 2, 4, HEIGHTS[z]) for z in (1, 4, 5, 7)]
        return save(make_rtstruct(series, {"GTV": contours}, IN_MILLIMETRES), folder / "mask.dcm")
    if kind == "series":
        write_series(folder / "mask", at_heights(*HEIGHTS, voxels=LABELS))
        return folder / "mask"
    if kind == "turned":
        return write_nifti(folder / "mask.nii", *reordered(LABELS, IN_MILLIMETRES, ORDERS[29]))
    mask = sitk.GetImageFromArray(LABELS.T)
    mask.CopyInformation(sitk.ReadImage([str(image.path) for image in series]))
    sitk.WriteImage(mask, folder / "mask.nrrd")
    return folder / "mask.nrrd"


@pytest.mark.parametrize("kind", ["SEG", "RTSTRUCT", "series", "ITK", "turned"])
def test_masks_take_the_nearest_slice_that_they_were_drawn_on(tmp_path, kind):
    series = write_series(tmp_path / "scan", at_heights(*HEIGHTS, voxels=VOXELS))
    mask = write_mask(tmp_path, kind, series)
    (tmp_path / "list.csv").write_text(f"id,image,label\np1,scan,{mask.name}\n")
    read = Read(tmp_path / "list.csv", resample=True)
    np.testing.assert_array_equal(read.values("label"), EVEN_LABELS)


def test_a_contour_on_a_lost_slice_is_kept(tmp_path):
    series = write_series(tmp_path / "p1", at_heights(0, 2, 4, 8, 10))
    contours = [box(0, count, 0, 1, height) for count, height in enumerate([4, 6, 8], 1)]
    save(make_rtstruct(series, {"GTV": contours}, IN_MILLIMETRES), tmp_path / "p1/rs")
    labels = Read(tmp_path, resample=True).values("label")
    assert labels.sum(axis=(0, 1)).tolist() == [0, 0, 1, 2, 3, 0]


def test_an_uneven_series_and_its_mask_come_onto_another_grid(tmp_path):
    write_series(tmp_path / "p1/mr", at_heights(4, 8, 12, voxels=VOXELS[:, :, :3], Modality="MR"))
    write_mask(
        tmp_path / "p1",
        "SEG",
        write_series(tmp_path / "p1/ct", at_heights(*HEIGHTS, voxels=VOXELS)),
    )
    read = Read(tmp_path, resample=True, series=["mr=MR", "ct=CT", "label=@CT"])
    np.testing.assert_allclose(read.values("ct"), interp1d(HEIGHTS, VOXELS)([4, 8, 12]), atol=0.01)
    np.testing.assert_array_equal(read.values("label"), EVEN_LABELS[:, :, [2, 4, 6]])


@pytest.mark.parametrize("order", [None, *ORDERS[5::8]])
def test_overlapping_segments_take_the_nearest_slice(tmp_path, order):
    series = write_series(tmp_path / "scan", at_heights(*HEIGHTS, voxels=VOXELS))
    body = np.ones_like(LABELS)
    if order is None:
        mask = save(make_seg(series, {"GTV": LABELS, "Skin": body}), tmp_path / "mask.dcm")
    else:
        layers, affine = reordered(np.stack([LABELS, body], -1), IN_MILLIMETRES, order)
        segments = {"GTV": (0, 1), "Skin": (1, 1)}
        mask = write_segments(tmp_path / "mask.seg.nrrd", layers, segments, affine)
    (tmp_path / "list.csv").write_text(f"id,image,label\np1,scan,{mask.name}\n")
    read = Read(tmp_path / "list.csv", resample=True)
    np.testing.assert_array_equal(read.values("label"), 2 - EVEN_LABELS)


def test_a_mask_with_frames_is_not_taken_from_an_earlier_reading(tmp_path):
    for time in range(3):
        volume = at_heights(*HEIGHTS, voxels=VOXELS, TemporalPositionIdentifier=time + 1)
        for image in volume:
            image.SeriesInstanceUID, image.StudyInstanceUID = "1.2.3", "1.2.4"
        write_series(tmp_path / "scan", volume, prefix=f"T{time}")
    frames = np.stack([LABELS, 0 * LABELS, 2 * LABELS], -1)
    write_nifti(tmp_path / "mask.nii.gz", frames, IN_MILLIMETRES)
    (tmp_path / "list.csv").write_text("id,image,label\np1,scan,mask.nii.gz\n")
    for _ in range(2):
        read = Read(tmp_path / "list.csv", resample=True, frames="patients")
        for frame, value in ((0, 1), (2, 2)):
            labels = read.values("label", f"p1_frame00{frame}")
            np.testing.assert_array_equal(labels, value * EVEN_LABELS)
