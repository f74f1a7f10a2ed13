"""Fuzz the catalogs and shard indices of every store version. fuzz_limits.py says how to run it.

Checksums are made right, so that the damage gets past them.
"""

import math
import shutil
from contextlib import suppress
from pathlib import Path

import numpy as np
from fuzz_limits import bounded_folder, fuzzed
from google_crc32c import value as crc32c
from hypothesis import assume, given, note
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes
from support.conversion import write_catalog

from asyncslice import AsyncSliceError, SliceDataset
from asyncslice.augment import Crop
from asyncslice.read.plan import DamageError
from asyncslice.store.records import Shard
from asyncslice.store.shard_index import index_checksum, parse_index

FIXTURES = Path(__file__).resolve().parent.parent / "tests" / "fixtures"
HUGE_NUMBERS = 2**31, 2**64, 1e308
ODD_VALUES = [
    *(None, True, 0, 1, 2, -1, 1.5, 300, 2**22, *HUGE_NUMBERS, math.nan),
    *("", "label", "../p2", "AAAA", [], [0], [[]], {}),
]
USES = [
    lambda dataset: dataset,
    lambda dataset: dataset.with_options(normalize="zscore"),
    lambda dataset: dataset.with_options(size=(2, 4, 4), spacing=(2, 2, 2), trim="nonzero"),
    lambda dataset: dataset.with_options(size=(4, 4)).per_patient().augment(Crop(foreground=1)),
    lambda dataset: dataset.with_options(regions=True),
    lambda dataset: dataset.filter(dict),
]


@fuzzed
@given(
    array_shapes(min_dims=3, max_dims=3, max_side=2), st.integers(0, 2), st.booleans(), st.data()
)
def test_an_index_points_only_at_its_chunks(grid, axis, is_version_3, data):
    chunks = math.prod(grid)
    numbers = [100] * (2 * chunks)
    odd = st.integers(0, 1100) | st.integers(2**64 - 200, 2**64 - 1)
    for at in data.draw(st.lists(st.integers(0, 2 * chunks - 1), max_size=2)):
        numbers[at] = data.draw(odd)
    index, checksums = np.array(numbers, "<u8").tobytes(), np.arange(chunks, dtype="<u4")
    end = index + crc32c(index).to_bytes(4, "little")
    if is_version_3:
        end = checksums.tobytes() + end
        shard = Shard("key", 1000, (8, 8), axis, index_checksum(end, chunks))
    else:
        shard = Shard("key", 1000, checksums=checksums)
    is_sound = max(map(sum, zip(numbers[::2], numbers[1::2], strict=True))) <= 1000 - len(end)
    entries = np.empty((*grid, 3), np.uint64)
    try:
        parse_index(end, shard, entries)
    except DamageError:
        assert not is_sound
    else:
        assert is_sound
        assert np.moveaxis(entries, 0, shard.axis)[..., :2].ravel().tolist() == numbers
        assert entries[..., 2].ravel().tolist() == checksums.tolist()


def places(value, path=()):
    """Yield the path, holder and key of everything within a JSON value."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield (*path, key), value, key
            yield from places(value[key], (*path, key))


@fuzzed
@given(st.randoms(use_true_random=True))
def test_any_catalog_gives_samples_or_a_clear_error(random):
    def damage(lines):
        path, holder, key = random.choice(list(places(lines)))
        holder[key] = random.choice(ODD_VALUES)
        # Such an affine is as good as singular, which would take too long to check.
        assume("affine" not in path or holder[key] not in HUGE_NUMBERS)
        note(f"{fixture}: {path} = {holder[key]!r}")

    fixture = random.choice(["v1.zarr", "v2.zarr", "v3.zarr", "v3.zarr"])
    with bounded_folder() as folder, np.errstate(all="ignore"):
        store = shutil.copytree(FIXTURES / fixture, folder / fixture)
        write_catalog(store, damage)
        for use in USES:
            with suppress(AsyncSliceError):
                dataset = use(SliceDataset(store))
                assert {dataset[at]["patient"] for at in (0, -1) if dataset} <= {*dataset.patients}
