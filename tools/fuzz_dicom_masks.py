"""Fuzz `convert` with RTSTRUCT and SEG files. fuzz_limits.py says how to run it.

Sound files must give the masks that scikit-image and OpenCV mean by them, and damaged ones a mask
or a ConversionError.
"""

import io
import re
from functools import cache

import cv2
import numpy as np
import pydicom
from fuzz_limits import bounded_folder, fuzzed
from hypothesis import assume, given, note
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from nibabel.affines import from_matvec
from pydicom.dataelem import RawDataElement
from skimage.measure import find_contours, points_in_poly
from support.dicom import at_heights, box, make_rtstruct, make_seg, make_series
from support.formats import AFFINE, OBLIQUE

from asyncslice import ConversionError, SliceDataset, convert

SHAPE = 13, 11, 4
BLANK = np.zeros(SHAPE, "int16")
CENTRES = np.indices(SHAPE[:2]).reshape(2, -1).T
NEAR_PATH = 0.05  # Pixels. The reader may move a vertex a little, to undo its rounding.
AFFINES = {
    "upright": AFFINE,
    "oblique": OBLIQUE,
    "fine": from_matvec(np.diag([0.976562, 0.683594, 3]), [-249.512, 170.66, -91.25]),
}
SERIES = {grid: make_series(BLANK, affine) for grid, affine in AFFINES.items()}
SERIES["rounded"] = at_heights(3, 5.5, 8.1, 10.5, voxels=BLANK)

grids = st.sampled_from(list(AFFINES))
randoms = st.randoms(use_true_random=True)
coordinates = st.floats(-4, 16) | st.integers(-8, 32).map(lambda halves: halves / 2)
vertices = st.tuples(coordinates, coordinates)
masks = st.builds(
    lambda seed, share: np.random.default_rng(seed).random(SHAPE) < share,
    st.integers(0, 2**32),
    st.sampled_from([0.02, 0.3, 0.6, 0.8, 0.95]),
) | arrays(bool, SHAPE)


def encoded(dataset):
    file = io.BytesIO()
    dataset.save_as(file, enforce_file_format=True)
    return file.getvalue()


@cache
def series_files(grid):
    return [*map(encoded, SERIES[grid])]


def converted(grid, annotation):
    """The (x, y, z) labels of a series, given the bytes of its annotation."""
    with bounded_folder() as folder:
        (folder / "scans/p1").mkdir(parents=True)
        for number, data in enumerate([*series_files(grid), annotation]):
            (folder / f"scans/p1/{number}").write_bytes(data)
        convert(folder / "scans", folder / "store.zarr", orient="keep", workers=0)
        return SliceDataset(folder / "store.zarr").volume("p1").get("label", BLANK.T[None])[0].T


def filled(slices, grid, **options):
    """The labels of an RTSTRUCT that has these (n, 2) contours on each slice."""
    contours = [np.c_[xy, np.full(len(xy), z)] for z, own in enumerate(slices) for xy in own]
    rtstruct = make_rtstruct(SERIES[grid], {"GTV": contours}, AFFINES[grid], **options)
    return converted(grid, encoded(rtstruct))


def distances(polygon):
    """From each pixel's centre to a polygon's path."""
    edges = np.roll(polygon, -1, axis=0) - polygon
    offsets = CENTRES[:, None] - polygon
    along = (offsets * edges).sum(-1) / np.maximum((edges**2).sum(-1), 1e-12)
    return np.linalg.norm(offsets - along.clip(0, 1)[..., None] * edges, axis=-1).min(axis=1)


def polygon_slices(most_vertices):
    polygons = st.lists(vertices, min_size=1, max_size=most_vertices).map(np.array)
    return st.lists(st.lists(polygons, min_size=1, max_size=4), min_size=3, max_size=3)


def coverings(slices, grid, kind):
    """Yield each slice's labels, and how many polygons cover each, but for pixels near a path."""
    anchor = [box(1, 3, 1, 3, 0)[:, :2]]  # Polygons may all be flat, or lie outside.
    labels = filled([*slices, anchor], grid, kind=kind)
    for z, polygons in enumerate(slices):
        is_clear = np.min([*map(distances, polygons)], axis=0) > NEAR_PATH
        counts = sum(points_in_poly(CENTRES, polygon).astype(int) for polygon in polygons)
        yield labels[..., z].ravel()[is_clear], counts[is_clear]


@fuzzed
@given(polygon_slices(9), grids)
def test_any_polygons_of_the_type_xor(slices, grid):
    for labels, counts in coverings(slices, grid, "CLOSEDPLANAR_XOR"):
        np.testing.assert_array_equal(labels, counts % 2)


@fuzzed
@given(polygon_slices(3), grids)
def test_what_one_triangle_or_none_covers(slices, grid):
    for labels, counts in coverings(slices, grid, "CLOSED_PLANAR"):
        np.testing.assert_array_equal(labels[counts < 2], counts[counts < 2])


def trace_centres(plane):
    found, _ = cv2.findContours(plane.T.astype("uint8"), cv2.RETR_TREE, cv2.CHAIN_APPROX_SIMPLE)
    return [contour[:, 0] for contour in found]


def trace_edges(plane):
    return [contour - 1 for contour in find_contours(np.pad(plane, 1), 0.5)]


@fuzzed
@given(
    masks,
    st.sampled_from([trace_centres, trace_edges]),
    grids,
    st.sampled_from([1, 2, 8]),
    randoms,
)
def test_traced_masks_with_contours_in_any_order(mask, trace, grid, digits, random):
    assume(mask.any())
    slices = []
    for z in range(SHAPE[2]):
        contours = trace(mask[..., z]) * random.choice([1, 1, 2])
        random.shuffle(contours)
        slices.append(
            [np.roll(xy[:: random.choice([1, -1])], random.randrange(9), 0) for xy in contours]
        )
    np.testing.assert_array_equal(filled(slices, grid, digits=digits), mask)


@fuzzed
@given(masks, masks, grids, st.sampled_from(["BINARY", "FRACTIONAL", "LABELMAP"]))
def test_seg_files(liver, tumour, grid, kind):
    tumour = tumour & ~liver
    assume(liver.any() and tumour.any())
    seg = make_seg(SERIES[grid], {"liver": liver, "tumour": tumour}, kind)
    np.testing.assert_array_equal(converted(grid, encoded(seg)), liver + 2 * tumour)


@cache
def sound_annotation(kind, grid):
    if kind == "RTSTRUCT":
        regions = {"liver": [box(1, 9, 1, 9, 1), box(3, 5, 3, 5, 1)], "GTV": [box(2, 4, 2, 4, 3)]}
        return encoded(make_rtstruct(SERIES[grid], regions))
    liver, tumour = np.zeros((2, *SHAPE), bool)
    liver[1:9, 1:9, :2] = tumour[2:4, 2:4, 3] = True
    return encoded(make_seg(SERIES[grid], {"liver": liver, "tumour": tumour}, kind))


def places(dataset):
    """Yield each element of a file that bears on its mask, with the item that holds it."""
    for element in dataset:
        if re.search(MASK_KEYWORDS, element.keyword) and element.VR != "LO":
            yield dataset, element
        for item in element.value if element.VR == "SQ" else ():
            yield from places(item)


MASK_KEYWORDS = (
    "Contour|ROI|Plane|Pixel|Patient$|Slice|Segment(ation)?[NSTI]|Frames|Groups|Rows|Bits|Maximum"
)
ODD_NUMBERS = [
    *map(str, [0, -1, 2, 0.001, 1e-30, 40000, -2.5e6, 2.5e8, 1e30, 1e308]),
    *("nan", "inf", "x", "1,5"),
]


def damage(item, element, random):
    """Change, repeat or remove one of an element's values, and tell what it has then."""
    if element.VR == "SQ":
        values = list(element.value)
        element.value = random.choice([[], values[1:], values + values[:1]])
        return len(element.value)
    if element.VR == "US":
        value = random.choice([0, 1, 2, 3, 8, 16, 32, 255, 65535]).to_bytes(2, "little")
    elif element.VR in ("OB", "OW"):
        value = (random.randbytes(8) + element.value)[: random.randrange(2 * len(element.value))]
    else:
        texts = [*map(str, element.value if element.VM > 1 else [element.value])]
        at = random.randrange(len(texts))
        texts[at : at + 1] = random.choices(ODD_NUMBERS, k=random.choice([0, 1, 1, 1, 1, 2]))
        value = "\\".join(texts).encode()
    value += b" " * (len(value) % 2)
    item[element.tag] = RawDataElement(
        element.tag, element.VR, len(value), value, 0, *item.original_encoding
    )
    return value


def assert_converts_or_refuses(grid, annotation):
    try:
        assert converted(grid, annotation).shape == SHAPE
    except ConversionError as error:
        assert "memory" not in str(error)


kinds = st.sampled_from(["RTSTRUCT", "BINARY", "FRACTIONAL", "LABELMAP"])
axial_grids = st.sampled_from(["upright", "rounded"])


@fuzzed
@given(kinds, axial_grids, randoms)
def test_damaged_elements(kind, grid, random):
    dataset = pydicom.dcmread(io.BytesIO(sound_annotation(kind, grid)))
    found = list(places(dataset))
    # Numbers that place the mask are the likeliest to do harm.
    weights = [8 if element.VR == "DS" else 1 for _, element in found]
    for item, element in random.choices(found, weights, k=random.choice([1, 1, 2])):
        note(f"{element.keyword}: {damage(item, element, random)!r:.200}")
    file = io.BytesIO()
    dataset.save_as(file)
    assert_converts_or_refuses(grid, file.getvalue())


@fuzzed
@given(kinds, axial_grids, randoms)
def test_damaged_bytes(kind, grid, random):
    annotation = bytearray(sound_annotation(kind, grid))
    for at in random.sample(range(132, len(annotation)), random.randint(1, 4)):
        annotation[at] = random.choice([0, 255, random.randrange(256), *b"9e-"])
        note(f"byte {at}: {annotation[at]}")
    assert_converts_or_refuses(grid, annotation)
