import itertools

import nibabel as nib
import numpy as np
import pytest
from nibabel.orientations import axcodes2ornt, io_orientation, ornt_transform
from support.conversion import (
    AFFINE,
    REAL,
    SHAPE,
    assert_holds_pairs,
    canonical,
    catalog,
    classes,
    edit_header,
    needs_real_scans,
    noise,
    record,
    save,
    slices,
)

from asyncslice.conversion import convert
from asyncslice.errors import AsyncSliceWarning, ConversionError, UsageError

ORDERS = [
    np.column_stack([axes, signs])
    for axes in itertools.permutations(range(3))
    for signs in itertools.product([1, -1], repeat=3)
]
PLANES = ["axial", "coronal", "sagittal"]
TILT = nib.affines.from_matvec(nib.eulerangles.euler2mat(0.3, -0.2, 0.1), [40, -90, 5])
SHEAR = np.array([[1, 0.1, 0, 0], [0, 1, 0.3, 0], [0, 0, 1, 0], [0, 0, 0, 1]])


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store"


def save_reordered(path, voxels, order, affine=AFFINE):
    scan = nib.Nifti1Image(voxels, affine).as_reoriented(order)
    return save(path, np.asarray(scan.dataobj), scan.affine)


def save_pair(tmp_path, label, affine=AFFINE):
    save(tmp_path / "in/a.nii", noise())
    return save(tmp_path / "in/a_seg.nii", label, affine)


@pytest.mark.parametrize("affine", [AFFINE, TILT @ SHEAR @ AFFINE], ids=["straight", "oblique"])
def test_all_48_voxel_orders_give_the_same_slices(tmp_path, store, affine):
    for number, order in enumerate(ORDERS):
        save_reordered(tmp_path / f"in/images/{number}.nii", noise(), order, affine)
        save_reordered(
            tmp_path / f"in/labels/{number}.nii", classes(), ORDERS[number * 7 % 48 - 5], affine
        )
    convert(tmp_path / "in", store, plane=PLANES)
    for entry in catalog(store):
        np.testing.assert_allclose(entry.geometry.affine, affine, atol=1e-4)
        np.testing.assert_array_equal(
            entry.geometry.orientation,
            io_orientation(nib.load(tmp_path / f"in/images/{entry.id}.nii").affine),
        )
        for field, v in ("image", noise()), ("label", classes()):
            expected = {
                "axial": [v[:, :, k].T for k in range(4)],
                "coronal": [v[:, k, :].T for k in range(5)],
                "sagittal": [v[k].T for k in range(6)],
            }
            for plane in PLANES:
                np.testing.assert_array_equal(
                    slices(store, entry.id, field, plane)[0], expected[plane]
                )


@pytest.mark.parametrize("orient", ["keep", "lps", "SAR", "PIL"])
def test_orient_and_the_native_plane(tmp_path, store, orient):
    path = save_reordered(tmp_path / "a.nii", noise(), np.array([[2, -1], [0, 1], [1, -1]]))
    convert(path, store, orient=orient, plane=["native", "axial"])
    expected = scan = nib.load(path, mmap=False)
    if orient != "keep":
        target = axcodes2ornt(orient.upper())
        expected = scan.as_reoriented(ornt_transform(io_orientation(scan.affine), target))
    geometry = record(store).geometry
    np.testing.assert_allclose(geometry.affine, expected.affine)
    codes = nib.aff2axcodes(expected.affine)
    for plane, letters in ("native", "LR"), ("axial", "IS"):
        cut = next(axis for axis in range(3) if codes[axis] in letters)
        planes = [image.T for image in np.moveaxis(expected.get_fdata(), cut, 0)]
        np.testing.assert_array_equal(slices(store, plane=plane)[0], planes)
    first = slices(store)[0, -1 if geometry.is_flipped("native") else 0]
    assert sorted(first.flat) == sorted(scan.get_fdata()[:, :, 0].flat)


def test_class_counts_of_each_plane(tmp_path, store):
    shape = (70, 35, 3)
    label = noise(shape, high=5) * 200 - 200
    label[:, :, 1] = 0
    save(tmp_path / "in/a.nii", noise(shape))
    save(tmp_path / "in/a_seg.nii", label)
    convert(tmp_path / "in", store, plane=PLANES)
    found = record(store).labels["label"]
    assert found.present == (-200, 200, 400, 600)
    for plane, axis in zip(PLANES, (2, 1, 0), strict=True):
        stack = np.moveaxis(label, axis, 0)
        expected = [[(pixels == value).sum() for value in found.present] for pixels in stack]
        counts = catalog(store).class_counts(record(store), "label", plane)
        dense = np.zeros_like(expected)
        dense[counts.slices, np.searchsorted(found.present, counts.classes)] = counts.voxels
        np.testing.assert_array_equal(dense, expected)
        np.testing.assert_array_equal(slices(store, "a", "label", plane)[0], stack.swapaxes(1, 2))


@pytest.mark.parametrize(
    ("values", "dtype"), [([0, 255], "uint8"), ([-1, 300], "int16"), ([2, 70000], "int32")]
)
def test_float_labels_near_integers_are_rounded(tmp_path, store, values, dtype):
    label = classes().astype(np.float32)
    label[0, 0, 2:] = values
    save_pair(tmp_path, label + np.float32([0.05, -0.05, 0.01, 0]))
    convert(tmp_path / "in", store)
    np.testing.assert_array_equal(slices(store, field="label")[0].T, label)
    assert record(store).fields["label"].dtype == dtype


def test_scaled_labels_are_stored_as_their_values(tmp_path, store):
    edit_header(save_pair(tmp_path, classes() * 85), scl_slope=3 / 255, scl_inter=0)
    convert(tmp_path / "in", store)
    np.testing.assert_array_equal(slices(store, field="label")[0].T, classes())
    assert record(store).fields["label"].slope == 1


def test_fractional_labels_are_refused_but_can_be_an_image(tmp_path, store):
    path = save_pair(tmp_path, classes() * np.float32(1.06))
    with pytest.raises(ConversionError, match=r"a_seg\.nii .*fractional values.*--label none"):
        convert(tmp_path / "in", store)
    convert(tmp_path / "in", store, label="none")
    np.testing.assert_array_equal(slices(store, field="label"), canonical(path))
    assert catalog(store).settings.labels == []


def test_nan_in_labels_needs_a_value(tmp_path, store):
    save_pair(tmp_path, np.where(classes() == 0, np.nan, classes()))
    with pytest.raises(ConversionError, match="--nan 0"):
        convert(tmp_path / "in", store)
    with pytest.warns(AsyncSliceWarning, match="NaN"):
        convert(tmp_path / "in", store, nan=0)
    np.testing.assert_array_equal(slices(store, field="label")[0].T, classes())


def test_rounding_noise_in_an_affine_is_accepted(tmp_path, store):
    error = np.random.default_rng(0).uniform(-1e-3, 1e-3, (4, 4)) * [[1], [1], [1], [0]]
    save_pair(tmp_path, classes(), AFFINE + error)
    convert(tmp_path / "in", store)
    np.testing.assert_array_equal(slices(store, field="label")[0].T, classes())


@pytest.mark.parametrize(
    ("shape", "change", "shown"),
    [
        ((6, 5, 5), np.eye(4), "shape 6 x 5 x 5"),
        (SHAPE, nib.affines.from_matvec(np.eye(3), [0.5, 0, 0]), "-6.2500"),
        (SHAPE, np.diag([1, 1, 1.2, 1]), "spacing 1.5 x 2 x 3,"),
        (SHAPE, np.diag([-1, 1, 1, 1]), "LAS"),
    ],
)
def test_a_label_on_another_grid_is_refused_with_both_shown(tmp_path, store, shape, change, shown):
    save_pair(tmp_path, classes(shape), AFFINE @ change)
    with pytest.raises(ConversionError, match=r"a_seg\.nii is not on the grid of") as refusal:
        convert(tmp_path / "in", store)
    assert "a.nii: shape 6 x 5 x 4, spacing 1.5 x 2 x 2.5, RAS" in str(refusal.value)
    assert shown in str(refusal.value)
    assert ("--trust-voxel-order" in str(refusal.value)) == (shape == SHAPE)
    assert not store.exists()


@pytest.mark.parametrize("blank", [None, np.eye(4)])
@pytest.mark.parametrize("signs", [(1, 1, 1), (-1, -1, 1)])
def test_a_blank_header_needs_trust_and_then_follows_the_image(tmp_path, store, blank, signs):
    # Centred, so that nibabel's guess for a blank header is this very grid, mirrored.
    affine = nib.affines.from_matvec(np.diag(signs), np.multiply(signs, [-2.5, -2, -1.5]))
    image = save(tmp_path / "in/a.nii", classes(), affine)
    save(tmp_path / "in/a_seg.nii", classes(), blank)
    with pytest.raises(ConversionError, match="--trust-voxel-order"):
        convert(tmp_path / "in", store)
    with pytest.warns(AsyncSliceWarning, match="by voxel order"):
        convert(tmp_path / "in", store, trust_voxel_order=True)
    np.testing.assert_array_equal(slices(store, field="label"), canonical(image))


def test_trust_does_not_override_a_header_that_fits(tmp_path, store):
    save(tmp_path / "in/a.nii", noise())
    save_reordered(tmp_path / "in/a_seg.nii", classes(), ORDERS[3])
    convert(tmp_path / "in", store, trust_voxel_order=True)
    np.testing.assert_array_equal(slices(store, field="label")[0].T, classes())


def test_the_sform_comes_before_the_qform(tmp_path, store):
    scan, mirrored = nib.Nifti1Image(noise(), AFFINE), AFFINE @ np.diag([-1, 1, 1, 1])
    scan.set_qform(mirrored, 1, update_affine=False)
    nib.save(scan, path := tmp_path / "a.nii")
    with pytest.warns(AsyncSliceWarning, match=r"sform and qform of .*a\.nii disagree"):
        convert(path, store)
    np.testing.assert_array_equal(slices(store)[0].T, noise())

    convert(edit_header(path, sform_code=0), store)
    np.testing.assert_array_equal(slices(store)[0].T, noise()[::-1])

    with pytest.warns(AsyncSliceWarning, match="neither an sform nor a qform"):
        convert(edit_header(path, qform_code=0), store)
    np.testing.assert_array_equal(slices(store), canonical(path))


def test_slivers_get_one_warning_for_all_patients(tmp_path, store):
    for name in "abc":
        save(tmp_path / f"in/{name}.nii", affine=np.diag([0.7, 5, 0.7, 1]))
    convert(tmp_path / "in", store, plane="coronal")
    with pytest.warns(AsyncSliceWarning, match="axial .*slivers.*is stored too.*2 more") as seen:
        convert(tmp_path / "in", store, plane=["coronal", "axial"])
    assert len(seen) == 1
    assert "--plane" not in str(seen[0].message)
    with pytest.warns(AsyncSliceWarning, match=r"consider --plane coronal\."):
        convert(tmp_path / "in", store, plane="native", overwrite=True)


@pytest.mark.parametrize(
    "option",
    [
        *({"plane": "oblique"}, {"plane": []}, {"orient": "RLS"}, {"orient": "RAX"}),
        *({"compression": "gzip"}, {"nan": float("nan")}, {"workers": -1}),
    ],
)
def test_wrong_options_are_refused(tmp_path, store, option):
    with pytest.raises(UsageError, match=next(iter(option))):
        convert(save(tmp_path / "a.nii"), store, **option)


@needs_real_scans
@pytest.mark.filterwarnings("ignore:The label maps name their values differently")
def test_real_scans_equal_nibabel_and_the_liver_is_in_place(store):
    convert(REAL, store)
    assert_holds_pairs(store, REAL)
    image, label = (slices(store, "ct_abdomen_512", field) for field in ("image", "label"))
    assert image[label == 5].mean() == pytest.approx(89.3, abs=0.05)
