"""A version 3 store, as first written, opens for ever. The fixture is never made again."""

import base64
import json
import zlib

import numpy as np
import pytest
import zarr
from google_crc32c import value as crc32c
from support import ids
from support.conversion import CHECKOUT, command

from asyncslice import AsyncSliceLoader, SliceDataset

STORE = CHECKOUT / "tests/fixtures/v3.zarr"


def known_values():
    """Each patient's (c, z, y, x) values, in the order of the source files."""
    z, y, x = np.indices((3, 20, 37))
    image = np.stack([100 * z + x * y % 50 + 1, x // 8 - 2]) * ((y >= 2) & (x < 35))
    label = (x > y) * (1 + z % 2) * (z < 2) + 3 * ((x == 0) & (y == 0) & (z != 1))
    second = image / 4
    second[1, 0, 5, 5] = np.nan
    return {
        "p1": {"image": image, "label": label[None]},
        "p2": {"image": second, "label": np.full((1, *label.shape), 255)},
    }


def first_patient():
    return json.loads((STORE / "catalog.jsonl").read_text().splitlines()[1])


def test_it_gives_its_known_values():
    expected, axial = known_values(), SliceDataset(STORE, attributes=["age"])
    assert [sample["age"] for sample in axial] == [61] * 3 + [47] * 3
    for sample in axial:
        for name, volume in expected[sample["patient"]].items():
            np.testing.assert_array_equal(sample[name], volume[:, sample["slice"]])
    upside_down = SliceDataset(STORE, plane="sagittal", patients=["p2"])
    np.testing.assert_array_equal(upside_down[33]["image"], expected["p2"]["image"][:, ::-1, :, 33])
    array = zarr.open_array(STORE / "p1/image.sagittal/0", mode="r")
    np.testing.assert_array_equal(array[:], expected["p1"]["image"].astype("int16"), strict=True)
    assert command("verify", STORE).status == 0


def test_its_catalog_tells_classes_regions_and_boxes():
    dataset, found = SliceDataset(STORE), []
    dataset.filter(lambda record: found.append((record.classes, record.foreground)))
    assert found == [((1, 3), 531), ((2,), 530), ((3,), 1), ((), 0), ((), 0), ((), 0)]
    source = dataset.source
    assert source.labels["label"].regions == {"whole": [1, 2, 3], "core": [2, 3], "centre": [3]}
    assert source.labels["label"].regions_class_order == [1, 2, 3]
    assert source.facts(1).nonzero_box == ((0, 3), (2, 20), (0, 35))


def test_its_state_resumes_where_it_stood():
    with AsyncSliceLoader(STORE, 2, "exact", num_workers=0, output="numpy") as loader:
        loader.load_state_dict(json.loads((STORE.parent / "v3-state.json").read_text()))
        rest = [pair for batch in loader for pair in ids(batch)]
    assert rest == [("p2", 2), ("p1", 0), ("p1", 1), ("p2", 1)]


def numbers_as_documented(text):
    codes = np.frombuffer(zlib.decompress(base64.b64decode(text)), "u1").reshape(4, -1)
    codes = (codes.astype(int) << np.array([[0], [8], [16], [24]])).sum(axis=0)
    return np.cumsum(np.where(codes % 2, -(codes + 1) // 2, codes // 2))


def test_the_documented_class_counts_are_those_of_the_fixture():
    label = first_patient()["labels"]["label"]
    counts, (voxels,) = label["counts"]["axial"], known_values()["p1"]["label"]
    runs = numbers_as_documented(counts["table"]).reshape(3, counts["runs"]).T
    expected = [
        (voxels[index] == label["classes"][place]).sum()
        for place, start, length in runs
        for index in range(start, start + length)
    ]
    assert numbers_as_documented(counts["voxels"]).tolist() == expected == [530, 530, 1, 1]


@pytest.mark.parametrize(("plane", "grid"), [("axial", (3, 2, 3)), ("sagittal", (1, 2, 37))])
def test_the_documented_checksums_are_those_of_the_fixture(plane, grid):
    shard = first_patient()["fields"]["image"]["shards"][plane]
    data, count = (STORE / shard["key"]).read_bytes(), np.prod(grid)
    listed, index = data[-4 - 20 * count : -4 - 16 * count], data[-4 - 16 * count : -4]
    assert crc32c(listed + data[-4:]) == shard["index_checksum"]
    places = np.moveaxis(np.frombuffer(index, "<u8").reshape(*grid, 2), shard["axis"], 0)
    chunks = [data[start : start + size] for start, size in places.reshape(-1, 2).tolist()]
    assert b"".join([*chunks, listed, index, data[-4:]]) == data
    assert [crc32c(chunk[:-4]) for chunk in chunks] == np.frombuffer(listed, "<u4").tolist()
