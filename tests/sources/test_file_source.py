import numpy as np
import pytest
from support.dicom import box, make_rtstruct, save, write_series
from support.formats import (
    AFFINE,
    MASK,
    ORDERS,
    SCAN,
    Read,
    reordered,
    shifted,
    volume_of,
    write_nifti,
)

from asyncslice import SliceDataset, convert
from asyncslice.errors import AsyncSliceWarning, ConversionError
from asyncslice.formats import frames
from asyncslice.formats.stream import Stream

FRAMES = np.stack([SCAN + frame for frame in range(4)], axis=-1)


def assert_same_samples(source, store, **options):
    convert(source, store, **options)
    files, stored = SliceDataset.from_files(source, **options), SliceDataset(store)
    assert (files.ignore_value, files.class_names) == (stored.ignore_value, stored.class_names)
    for one, other in zip(files, stored, strict=True):
        for key in other:
            np.testing.assert_array_equal(one[key], other[key], strict=True)
    return files


@pytest.mark.parametrize(("value", "ignored"), [(1, 255), (255, 254), (300, 255)])
def test_an_unlabelled_patient_reads_as_the_ignore_value(tmp_path, value, ignored):
    for name in "ab":
        write_nifti(tmp_path / f"in/images/{name}.nii")
    write_nifti(tmp_path / "in/labels/a.nii", MASK * np.int32(value))
    dataset = assert_same_samples(tmp_path / "in", tmp_path / "s", allow_unlabelled=True)
    assert dataset.ignore_value == ignored
    assert (volume_of(dataset, "label", "b") == ignored).all()
    assert [dataset.source.facts(patient).labelled for patient in (0, 1)] == [True, False]
    assert [dataset.source.labels["label"].annotated(patient) for patient in (0, 1)] == [None, ()]


def test_wide_label_maps_are_read_once_for_all_datasets_that_follow(tmp_path):
    write_nifti(tmp_path / "in/images/a.nii")
    label = write_nifti(tmp_path / "in/labels/a.nii", MASK * np.int32(300))
    dataset = SliceDataset.from_files(tmp_path / "in")
    moved = label.rename(tmp_path / "away.nii")
    sized = dataset.with_options(size=(4, 4)).per_patient()
    moved.rename(label)
    assert sized[0]["label"].dtype == np.int16


def test_series_and_resampling_give_the_samples_of_a_store(tmp_path):
    write_series(tmp_path / "in/p1/ct")
    other = shifted(AFFINE, 0.3, 0.2, 0)
    pet = write_series(tmp_path / "in/p1/pet", affine=other, Modality="PT", RescaleSlope=0.1)
    save(
        make_rtstruct(pet, {"GTV": [box(2, 5, 1, 4, z) for z in (1, 2)]}, other),
        tmp_path / "in/p1/rs",
    )
    dataset = assert_same_samples(
        tmp_path / "in", tmp_path / "s", series=["CT", "PT"], resample=True
    )
    np.testing.assert_array_equal(volume_of(dataset, "label"), MASK)


@pytest.mark.parametrize(
    ("name", "held", "passes"),
    [("a.nii", 2**30, 1), ("a.nii.gz", 2**30, 1), ("a.nii.gz", 100, 2.5)],
)
def test_time_frames_do_not_unpack_the_file_once_each(tmp_path, monkeypatch, name, held, passes):
    read = Read(write_nifti(tmp_path / name, FRAMES), frames="patients")
    unpacked, original = [], Stream.read

    def counting(stream, offset, size, **options):
        unpacked.append(size + (offset - 352) * (stream.compression != "none"))
        return original(stream, offset, size, **options)

    monkeypatch.setattr(Stream, "read", counting)
    monkeypatch.setattr(frames, "_HELD_BYTES", held)
    before = set(frames._held)
    for frame in (2, 0, 3, 1):
        np.testing.assert_array_equal(read.values(patient=f"a_frame00{frame}"), SCAN + frame)
    assert sum(unpacked) == passes * FRAMES.nbytes
    assert set(frames._held) <= before


def test_frames_give_the_samples_of_a_store(tmp_path):
    write_nifti(tmp_path / "in/a.nii.gz", FRAMES)
    write_nifti(tmp_path / "in/a_seg.nii.gz", np.stack([MASK * frame for frame in range(4)], -1))
    dataset = assert_same_samples(tmp_path / "in", tmp_path / "s", frames="patients")
    np.testing.assert_array_equal(volume_of(dataset, "label", "a_frame003"), 3 * MASK)


@pytest.mark.parametrize(
    "replacement",
    [
        reordered(SCAN, AFFINE, ORDERS[1]),
        (SCAN, shifted(AFFINE, 1, 0, 0)),
        (SCAN[1:], AFFINE),
        (FRAMES, AFFINE),
    ],
    ids=["flipped", "moved", "smaller", "more channels"],
)
def test_a_file_that_is_replaced_by_one_on_another_grid_is_noticed(tmp_path, replacement):
    dataset = SliceDataset.from_files(write_nifti(tmp_path / "a.nii"))
    write_nifti(tmp_path / "a.nii", *replacement)
    with pytest.raises(ConversionError, match=r"a\.nii has changed since the dataset was made"):
        dataset[0]


@pytest.mark.parametrize("link", ["labels", "images/b.nii.gz"])
def test_a_broken_link_is_refused(tmp_path, link):
    write_nifti(tmp_path / "images/a.nii")
    (tmp_path / link).symlink_to("unmounted")
    with pytest.raises(ConversionError, match=f"{link} is a link to a missing file"):
        SliceDataset.from_files(tmp_path)


def test_what_discovery_leaves_out_is_a_warning(tmp_path):
    write_nifti(tmp_path / "a.nii")
    (tmp_path / "b.mnc").write_bytes(b"CDF\x01")
    with pytest.warns(AsyncSliceWarning, match=r"b\.mnc") as seen:
        SliceDataset.from_files(tmp_path)
    assert seen[0].filename == __file__


def test_a_warning_names_every_patient_that_it_concerns(tmp_path):
    for patient in "abc":
        write_nifti(tmp_path / f"{patient}.nii", sform_code=0, qform_code=0)
    with pytest.warns(AsyncSliceWarning, match="a: .*neither an sform.*Likewise 2 more: b, c"):
        SliceDataset.from_files(tmp_path)
