import bz2
import gzip
import json
import shutil
import sys

import nibabel as nib
import niizarr
import nrrd
import numpy as np
import pytest
import SimpleITK as sitk
import zarr
from dicom_support import make_enhanced, make_series, save, write_series
from format_support import (
    AFFINE,
    FILES,
    LPS,
    MASK,
    OBLIQUE,
    ORDERS,
    SCAN,
    Read,
    echo,
    itk_values,
    needs_real_files,
    reordered,
    volume_of,
    write_itk,
    write_nifti,
)

from asyncslice import SliceDataset, convert
from asyncslice.errors import ConversionError
from asyncslice.formats.readers import data_files, inspect

ENDS = [("left", "right"), ("posterior", "anterior"), ("inferior", "superior")]


def write_mgh(path, voxels=SCAN, affine=AFFINE):
    path.parent.mkdir(parents=True, exist_ok=True)
    nib.save(nib.MGHImage(voxels, affine), path)
    return path


def write_nifti_zarr(path, voxels=SCAN, affine=AFFINE, **options):
    niizarr.nii2zarr(nib.Nifti1Image(voxels, affine), str(path), nb_levels=1, **options)
    return path


def write_quick_nifti_zarr(path, voxels, affine):
    """The same as niizarr writes, in a tenth of its time."""
    header = np.frombuffer(nib.Nifti1Image(voxels, affine).header.binaryblock, "uint8")
    zarr.create_array(write_ome(path, voxels.T, list("zyx")) / "nifti", data=header)
    return path


def write_ome(path, array, axes, *transforms, version=3, chunks="auto"):
    level = {"path": "s0", "coordinateTransformations": list(transforms)}
    metadata = {"multiscales": [{"axes": axes, "datasets": [level]}]}
    attributes = {"ome": metadata} if version == 3 else metadata
    group = zarr.create_group(path, zarr_format=version, attributes=attributes)
    group.create_array("s0", data=array, chunks=chunks)
    return path


def write_oriented_ome(path, voxels=SCAN, affine=AFFINE):
    """Each axis states its anatomical direction. The array is x first, which is not the usual."""
    axes, shift = [], []
    for name, (axis, sign) in zip("xyz", nib.io_orientation(affine).astype(int), strict=True):
        orientation = {"type": "anatomical", "value": "-to-".join(ENDS[axis][::sign])}
        axes.append(
            {"name": name, "type": "space", "unit": "centimeter", "orientation": orientation}
        )
        shift.append(sign * affine[axis, 3] / 10)
    scale = (np.linalg.norm(affine[:3, :3], axis=0) / 10).tolist()
    transforms = {"type": "scale", "scale": scale}, {"type": "translation", "translation": shift}
    return write_ome(path, voxels, axes, *transforms)


def write_dicom(path, voxels=SCAN, affine=AFFINE):
    write_series(path, voxels=voxels, affine=affine)
    return path


def write_enhanced(path, voxels=SCAN, affine=AFFINE):
    return save(make_enhanced(make_series(voxels, affine), range(voxels.shape[2])), path)


WRITERS = {
    ".nrrd": write_itk,
    ".nhdr": write_itk,
    ".mha": lambda path, *volume: write_itk(path, *volume, compress=True),
    ".mhd": write_itk,
    ".mgz": write_mgh,
    ".nii.zarr": write_nifti_zarr,
    ".ome.zarr": write_oriented_ome,
    "": write_dicom,
    ".dcm": write_enhanced,
}


@pytest.mark.parametrize("ending", [one for one in WRITERS if one not in (".nhdr", ".mhd")])
def test_all_48_voxel_orders_give_the_slices_of_nifti(tmp_path, ending):
    scan, affine = SCAN[:4, :3, :2], AFFINE if ending == ".ome.zarr" else OBLIQUE
    expected = Read(write_nifti(tmp_path / "a.nii", scan, affine))
    write = write_quick_nifti_zarr if ending == ".nii.zarr" else WRITERS[ending]
    for number, order in enumerate(ORDERS):
        read = Read(write(tmp_path / f"{number}{ending}", *reordered(scan, affine, order)))
        np.testing.assert_array_equal(read.values(), expected.values())
        np.testing.assert_allclose(read.affine(), expected.affine(), atol=1e-4)
        assert read.warnings == []


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """Each patient's image is of one format and its label map of the next, in another order."""
    folder, endings = tmp_path_factory.mktemp("mixed"), list(WRITERS)
    for number, ending in enumerate(endings):
        other = endings[number - 1]
        affine = AFFINE if ".ome.zarr" in (ending, other) else OBLIQUE
        image = reordered(SCAN + number, affine, ORDERS[2 * (number % 4)])
        WRITERS[ending](folder / f"images/p{number}{ending}", *image)
        label = reordered(MASK.astype("int16"), affine, ORDERS[5 * number])
        WRITERS[other](folder / f"labels/p{number}{other}", *label)
    return folder


def test_formats_mix_in_one_dataset(mixed, tmp_path):
    convert(mixed, tmp_path / "s")
    assert convert(mixed, tmp_path / "s").converted == []
    for dataset in SliceDataset(tmp_path / "s"), SliceDataset.from_files(mixed):
        assert len(dataset.patients) == len(WRITERS)
        for number, patient in enumerate(dataset.patients):
            one = dataset.select(range(5 * number, 5 * number + 5))
            step = 1 if np.array_equal(one[0]["image"][0], SCAN[:, :, 0].T + number) else -1
            np.testing.assert_array_equal(
                volume_of(one, "image", patient), SCAN[..., ::step] + number
            )
            np.testing.assert_array_equal(volume_of(one, "label", patient), MASK[..., ::step])


def read_with_itk(path):
    is_series = path.is_dir()
    return sitk.ReadImage(
        sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(path)) if is_series else path
    )


def assert_overlays(prediction, source):
    found = sitk.ReadImage(prediction)
    for what in ("GetOrigin", "GetSpacing", "GetDirection"):
        np.testing.assert_allclose(getattr(found, what)(), getattr(source, what)(), atol=1e-4)
    np.testing.assert_array_equal(sitk.GetArrayFromImage(found), sitk.GetArrayFromImage(source))


@pytest.mark.parametrize("ending", [".nrrd", ".mhd", "", ".dcm", ".mgz", ".nii.zarr", ".ome.zarr"])
def test_predictions_overlay_the_source_in_simpleitk(tmp_path, ending):
    for number in (0, 13, 46):
        volume = reordered(SCAN, AFFINE if ending == ".ome.zarr" else OBLIQUE, ORDERS[number])
        source = WRITERS[ending](tmp_path / f"p{number}{ending}", *volume)
        convert(source, tmp_path / f"{number}")
        echo(SliceDataset(tmp_path / f"{number}"), tmp_path / "out")
        if ending in (".mgz", ".nii.zarr", ".ome.zarr"):  # SimpleITK reads none of these.
            source = write_itk(tmp_path / "twin.mha", *volume)
        elif ending == ".dcm":  # It takes frames in the file's order, even against the normal.
            source = write_dicom(tmp_path / f"twin{number}", *volume)
        assert_overlays(tmp_path / f"out/p{number}.nii.gz", read_with_itk(source))


def test_a_prediction_for_a_tilted_series_fits_in_nibabel_and_in_simpleitk(tmp_path, capfd):
    tilted = AFFINE.copy()
    tilted[1, 2] = 0.9
    source = write_dicom(tmp_path / "p1", SCAN, tilted)
    echo(SliceDataset.from_nifti(source), tmp_path / "out")
    np.testing.assert_allclose(nib.load(tmp_path / "out/p1.nii.gz").affine, tilted, atol=1e-5)
    assert_overlays(tmp_path / "out/p1.nii.gz", read_with_itk(source))


@pytest.mark.parametrize("ending", [".nrrd", ".mha"])
@pytest.mark.parametrize("kind", ["vector", "time", "2D"])
def test_other_dimensions_as_simpleitk_writes_them(tmp_path, ending, kind):
    path, channels = tmp_path / f"a{ending}", np.stack([SCAN, -SCAN, SCAN // 2], axis=-1)
    parts = [sitk.ReadImage(write_itk(path, one, LPS)) for one in np.moveaxis(channels, -1, 0)]
    made = {"vector": sitk.Compose(parts), "time": sitk.JoinSeries(parts), "2D": parts[0][:, :, 0]}
    sitk.WriteImage(made[kind], path)
    read = Read(path, orient="keep")
    np.testing.assert_array_equal(read.values(), SCAN[:, :, :1] if kind == "2D" else channels)
    np.testing.assert_allclose(read.affine(), LPS)


@pytest.mark.parametrize("encoding", ["raw", "gzip", "bzip2", "ascii"])
@pytest.mark.parametrize(
    ("space", "signs"),
    [
        ("right-anterior-superior", [1, 1, 1]),
        ("LAS", [-1, 1, 1]),
        ("left-posterior-superior", [-1, -1, 1]),
    ],
)
def test_nrrd_in_any_encoding_space_and_unit(tmp_path, encoding, space, signs):
    steps = np.diag(signs) @ OBLIQUE[:3] / 10
    header = {"space": space, "space directions": steps[:, :3].T, "space origin": steps[:, 3]}
    header |= {"encoding": encoding, "space units": ["cm"] * 3}
    nrrd.write(str(tmp_path / "a.nrrd"), SCAN.astype(">i2"), header)
    read = Read(tmp_path / "a.nrrd")
    np.testing.assert_array_equal(read.values(), SCAN)
    np.testing.assert_allclose(read.affine(), OBLIQUE, atol=1e-9)


@pytest.mark.parametrize("axis", range(4))
def test_an_nrrd_may_have_its_channels_on_any_axis(tmp_path, axis):
    directions = np.insert(np.eye(3), axis, np.nan, axis=0)
    nrrd.write(
        str(tmp_path / "a.nrrd"),
        np.stack([SCAN, -SCAN], axis),
        {"space": "RAS", "space directions": directions},
    )
    np.testing.assert_array_equal(Read(tmp_path / "a.nrrd").values(), np.stack([SCAN, -SCAN], -1))


def test_an_nrrd_without_a_space_is_read_as_itk_reads_it(tmp_path):
    nrrd.write(str(tmp_path / "a.nrrd"), SCAN, {"spacings": [1, 2, 2.5]})
    read = Read(tmp_path / "a.nrrd")
    np.testing.assert_array_equal(read.values(), itk_values(tmp_path / "a.nrrd"))
    np.testing.assert_allclose(np.diag(read.affine()), [1, 2, 2.5, 1])
    assert "names no anatomical space" in read.warnings[0]


@pytest.mark.parametrize(
    ("fields", "pack"),
    [
        ("encoding: raw\nbyte skip: -1", lambda data: b"junk" + data),
        ("encoding: raw\nline skip: 2\nbyte skip: 3", lambda data: b"one\ntwo\n..." + data),
        ("encoding: gzip\nbyte skip: 352", lambda data: gzip.compress(bytes(352) + data)),
    ],
)
def test_a_detached_nrrd_skips_to_its_voxels(tmp_path, fields, pack):
    (tmp_path / "voxels").write_bytes(pack(SCAN.T.tobytes()))
    (tmp_path / "a.nhdr").write_text(
        f"NRRD0004\ntype: short\ndimension: 3\nsizes: 7 6 5\nendian: little\n{fields}\n"
        "data file: voxels"
    )
    np.testing.assert_array_equal(inspect(tmp_path / "a.nhdr").read()[0].T, SCAN)


@pytest.mark.parametrize("version", [2, 3])
def test_ome_zarr_goes_by_axis_names_and_units(tmp_path, version):
    channels = np.stack([SCAN, -SCAN], axis=-1)
    axes = [{"name": name, "unit": "micrometer"} for name in "tyczx"]
    scale = {"type": "scale", "scale": [9, 2000, 1, 2500, 1500]}
    shift = {"type": "translation", "translation": [0, 11000, 0, 3000, -7000]}
    array = channels.transpose(1, 3, 2, 0)[None]
    read = Read(write_ome(tmp_path / "a.ome.zarr", array, axes, scale, shift, version=version))
    np.testing.assert_array_equal(read.values(patient="a"), channels)
    np.testing.assert_allclose(read.affine(), AFFINE)
    assert "does not say how its axes lie" in read.warnings[0]


def test_nifti_zarr_keeps_its_scaling_and_its_frames(tmp_path):
    frames = np.stack([SCAN, -SCAN], axis=-1)
    source = write_nifti(tmp_path / "a.nii", frames, OBLIQUE, scl_slope=0.5, scl_inter=3)
    niizarr.nii2zarr(nib.load(source), str(tmp_path / "a.nii.zarr"), nb_levels=1, zarr_version=2)
    np.testing.assert_array_equal(Read(tmp_path / "a.nii.zarr").values(), frames * 0.5 + 3)
    read = Read(tmp_path / "a.nii.zarr", frames="patients")
    np.testing.assert_array_equal(read.values(patient="a_frame001"), -SCAN * 0.5 + 3)


def test_what_is_absent_from_a_zarr_image_or_left_in_it_is_named(tmp_path):
    path = write_ome(tmp_path / "a.ome.zarr", SCAN.T, list("zyx"), chunks=(1, 6, 7))
    zarr.create_group(path / "labels", attributes={"ome": {"labels": ["cells"]}})
    write_ome(path / "labels/cells", MASK.T, list("zyx"), chunks=(1, 6, 7))
    assert "labels/cells is left out" in Read(path).warnings[-1]
    (tmp_path / "list.csv").write_text("id,image,label\na,a.ome.zarr,a.ome.zarr/labels/cells\n")
    read = Read(tmp_path / "list.csv")
    np.testing.assert_array_equal(read.values("label"), MASK)
    assert len(read.warnings) == 1
    shutil.rmtree(path / "s0/c/2")
    assert "lacks 1 of its 5 chunks" in " ".join(Read(path).warnings)
    (path / "s0/c/1/0/0").write_bytes(b"half")
    with pytest.raises(ConversionError, match=r"a\.ome\.zarr has a chunk that is truncated"):
        Read(path).values()


@pytest.mark.parametrize(
    ("axes", "transform", "message"),
    [
        (["a", "b", "c"], {"type": "identity"}, "has the axes"),
        (
            [{"name": name, "unit": "cubit"} for name in "zyx"],
            {"type": "identity"},
            "gives lengths in 'cubit'",
        ),
        (list("zyx"), {"type": "affine"}, "has a transformation of type 'affine'"),
        (list("zyx"), {"type": "scale", "scale": [1, 2]}, "has an invalid header"),
    ],
)
def test_ome_metadata_that_cannot_be_followed_is_refused(tmp_path, axes, transform, message):
    with pytest.raises(ConversionError, match=rf"a\.zarr {message}"):
        inspect(write_ome(tmp_path / "a.zarr", SCAN.T, axes, transform))


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("ending", [".nrrd", ".nhdr", ".mha", ".mhd", ".mgh"])
def test_a_file_that_is_cut_anywhere_is_named(tmp_path, ending, compress):
    if ending == ".mgh":
        path = write_mgh(tmp_path / ("a.mgz" if compress else "a.mgh"))
    else:
        path = write_itk(tmp_path / f"a{ending}", compress=compress)
    cut = data_files(path)[-1]
    data = cut.read_bytes()
    # An MGH file ends with tags that nobody needs.
    for size in range(0, len(data) - (20 if path.suffix == ".mgh" else 0), 11):
        cut.write_bytes(data[:size])
        with pytest.raises(ConversionError, match=f"{cut} is (empty|truncated)"):
            inspect(path).read()


@pytest.mark.parametrize("ending", [".nrrd", ".mha", ".mgz"])
def test_a_flipped_bit_in_compressed_voxels_is_noticed(tmp_path, ending):
    path = tmp_path / f"a{ending}"
    write_mgh(path) if ending == ".mgz" else write_itk(path, compress=True)
    data = bytearray(path.read_bytes())
    data[-100] ^= 1
    path.write_bytes(data)
    with pytest.raises(ConversionError, match=f"{path} is (corrupt|truncated)"):
        inspect(path).read()


NRRD = b"NRRD0004\ntype: short\ndimension: 3\nendian: little\nsizes: %d %d 9000\nencoding: %s\n%s\n"
MHA = b"NDims=3\nDimSize=%d %d 9000\nElementType=MET_SHORT\nCompressedData=%s\nElementDataFile=%s\n"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.nrrd", NRRD % (9000, 9000, b"raw", b""), "above the limit of 256 GiB"),
        (
            "a.nrrd",
            NRRD % (900, 900, b"gzip", b"") + gzip.compress(b""),
            "header claims 14,580,000,000",
        ),
        (
            "a.nrrd",
            NRRD % (900, 900, b"bzip2", b"") + bz2.compress(b""),
            "header claims 14,580,000,000",
        ),
        ("a.nrrd", NRRD % (900, 900, b"ascii", b"") + b"1 2", "header claims"),
        ("a.nrrd", NRRD % (1, 1, b"hex", b""), "the encoding 'hex'"),
        ("a.nrrd", NRRD % (1, 0, b"raw", b""), "has no voxels"),
        ("a.nrrd", b"NRRD0004\ntype: short\n\n", "invalid header .it has no 'sizes'"),
        ("a.nrrd", b"NRRD0004\n#" + b"x" * 9_000_000, "header of more than 8 MiB"),
        ("a.nhdr", NRRD % (1, 1, b"raw", b"data file: LIST\na.raw"), "several data files"),
        ("a.nhdr", NRRD % (1, 1, b"raw", b"data file: gone.raw"), r"gone\.raw does not exist"),
        ("a.mha", MHA % (9000, 9000, b"False", b"LOCAL"), "above the limit of 256 GiB"),
        ("a.mha", MHA % (900, 900, b"True", b"LOCAL"), "header claims 14,580,000,000"),
        ("a.mhd", MHA % (1, 1, b"False", b"s%03d.raw 1 9 1"), "several data files"),
        ("a.mhd", MHA % (1, 1, b"False", b"gone.raw"), r"gone\.raw does not exist"),
        ("a.mhd", MHA % (1, 1, b"False", b"a\0.raw"), "invalid header .the data file"),
        ("a.mgh", b"\0\0\0\1" * 5 + b"\0\0\0\x63" + bytes(300), "invalid header"),
        *(
            (f"a{ending}", b"version https://git-lfs", "Git LFS pointer")
            for ending in (".nrrd", ".mha", ".mgz", ".dcm")
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_header_is_refused_before_any_allocation(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ConversionError, match=message):
        inspect(tmp_path / name).read()


@pytest.mark.parametrize(
    ("ending", "library", "extra"), [(".mha", "SimpleITK", "itk"), ("", "pydicom", "dicom")]
)
def test_a_missing_extra_gives_the_install_command(tmp_path, monkeypatch, ending, library, extra):
    WRITERS[ending](tmp_path / f"in/a{ending}")
    for name in list(sys.modules):
        if name.startswith((library, "asyncslice.formats.dicom", "asyncslice.formats.metaimage")):
            monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(ConversionError, match=rf'needs {library}.*pip install "\.\[{extra}\]"'):
        convert(tmp_path / "in", tmp_path / "s")


@pytest.mark.parametrize("ending", [".nhdr", ".mhd", ".ome.zarr"])
def test_detached_voxels_count_in_a_rerun(tmp_path, ending):
    source = WRITERS[ending](tmp_path / f"in/a{ending}")
    convert(tmp_path / "in", tmp_path / "s")
    twin = WRITERS[ending](tmp_path / f"twin/a{ending}", -SCAN)
    for old, new in zip(data_files(source), data_files(twin), strict=True):
        if old.read_bytes() != new.read_bytes():
            assert old != source
            new.replace(old)
    assert convert(tmp_path / "in", tmp_path / "s").converted == ["a"]
    np.testing.assert_array_equal(volume_of(SliceDataset(tmp_path / "s")), -SCAN)


def test_nnunets_file_ending_is_honoured(tmp_path):
    write_itk(tmp_path / "imagesTr/c1_0000.mha")
    write_itk(tmp_path / "labelsTr/c1.mha", MASK)
    description = {"labels": {"background": 0, "liver": 1}, "file_ending": ".mha"}
    (tmp_path / "dataset.json").write_text(json.dumps(description))
    read = Read(tmp_path)
    np.testing.assert_array_equal(read.values("label", "c1"), MASK)
    assert read.classes[1] == "liver"


@needs_real_files
@pytest.mark.parametrize("name", ["Segmentation", "SegmentationOverlapping"])
def test_slicers_files_equal_simpleitks_reading(tmp_path, name):
    image, label = FILES / "slicer/CTChest4.nrrd", FILES / f"slicer/{name}.seg.nrrd"
    (tmp_path / "list.csv").write_text(f"id,image,label\na,{image},{label}\n")
    read, header = Read(tmp_path / "list.csv"), sitk.ReadImage(label)
    np.testing.assert_array_equal(read.values(), itk_values(image))
    layers = itk_values(label).reshape(-1, *read.values().shape)
    values = {text: value for value, text in read.classes.items()}
    expected = np.zeros_like(layers[0])
    for number in range(len(values)):
        text, layer, value = (
            header.GetMetaData(f"Segment{number}_{key}") for key in ("Name", "Layer", "LabelValue")
        )
        expected = np.maximum(expected, (layers[int(layer)] == int(value)) * values[text])
    assert len(np.unique(expected)) == len(values) + 1 > 7
    np.testing.assert_array_equal(read.values("label"), expected)
