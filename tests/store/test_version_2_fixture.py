"""A version 2 store, as first written, opens for ever. The fixture is never made again."""

import json
import os
import struct

import numpy as np
import pytest
from support import run_script
from support.conversion import CHECKOUT, command

from asyncslice import SliceDataset

STORE = CHECKOUT / "tests/fixtures/v2.zarr"


def known_values():
    """Each field's (z, y, x) values. Rows differ by steps of every width; the last 8 are noise."""
    z, y, x = np.indices((2, 40, 37))
    noise = (x * 40503 + y * 30011 + z) ** 2 % 65521 - 32760
    image = np.where(y < 32, (x % 3 - 1) * 2 ** (y // 2 % 15) + 100 * z, noise)
    return {"image": image, "dose": x / 4 + z, "label": (x > y) * (1 + 199 * z)}


def test_it_gives_its_known_values():
    expected, dataset = known_values(), SliceDataset(STORE)
    assert [(sample["patient"], sample["slice"]) for sample in dataset] == [
        ("p1", 0),
        ("p1", 1),
        ("p2", 0),
        ("p2", 1),
    ]
    # p2 came as scaled floats, upside down, and without a label map.
    second = expected | {"image": expected["image"] * 0.5 - 100, "label": np.full((2, 40, 37), 255)}
    for sample, values in zip(dataset, [expected] * 2 + [second] * 2, strict=True):
        for name, volume in values.items():
            np.testing.assert_array_equal(sample[name][0], volume[sample["slice"]])
    found = []
    dataset.filter(lambda record: found.append(record.classes))
    assert found == [(1,), (200,), (), ()]
    assert (dataset.ignore_value, dataset.source.facts(1).labelled) == (255, False)
    assert command("verify", STORE).status == 0


def test_zarr_reads_it_without_the_kernel_or_an_import(tmp_path):
    program = """
        import sys, zarr

        print(zarr.open_array(sys.argv[1], mode="r")[:].tolist())
    """
    environment = {**os.environ, "ASYNCSLICE_KERNEL": "reference"}
    output = run_script(tmp_path, program, STORE / "p1/image/0", env=environment)
    assert json.loads(output) == known_values()["image"].tolist()


def decode_as_documented(chunk):
    """The rows of a delta chunk as unsigned items, from docs/store-format.md alone."""
    _, size, band_rows, width, height = struct.unpack_from("<BBHII", chunk)
    bands, runs, rows = -(-height // band_rows), -(-width // 16), []
    at = 12 + 4 * bands
    for end in struct.unpack_from(f"<{bands}I", chunk, 12):
        count, row = min(band_rows, height - len(rows)), np.zeros(width, int)
        if end - at == count * width * size:
            rows += list(np.frombuffer(chunk[at:end], f"<u{size}").reshape(count, width))
            at, count = end, 0
        for _ in range(count):
            at += 1
            if chunk[at - 1]:
                codes = [chunk[at + run // 2] >> 4 * (run % 2) & 15 for run in range(runs)]
                at, steps = at + -(-runs // 2), []
                for bits in (code if code <= 10 else 12 if code == 11 else 16 for code in codes):
                    packed = int.from_bytes(chunk[at : at + 2 * bits], "little")
                    values = [packed >> bits * item & (1 << bits) - 1 for item in range(16)]
                    steps += [value - (1 << bits) * (2 * value >= 1 << bits) for value in values]
                    at += 2 * bits
                row = (row + steps[:width]) % 256**size
            rows.append(row)
        assert at == end
    return np.array(rows)


@pytest.mark.parametrize(("name", "dtype"), [("image", "uint16"), ("label", "uint8")])
def test_the_documented_bytes_are_those_of_the_fixture(name, dtype):
    shard = (STORE / "p1" / name / "0/c/0/0/0").read_bytes()
    index = np.frombuffer(shard[-36:-4], "<u8").reshape(2, 2).tolist()
    decoded = [decode_as_documented(shard[start : start + size - 4]) for start, size in index]
    np.testing.assert_array_equal(decoded, known_values()[name].astype(dtype))
