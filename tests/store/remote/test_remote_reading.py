"""What is fetched from a sound server, and how."""

import asyncio
import pickle
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import run_script, write_scans
from support.server import assert_like_scans, unbatched

import asyncslice
from asyncslice import AsyncSliceLoader, SliceDataset, StoreError, UsageError


@pytest.mark.usefixtures("either_compression")
def test_an_epoch_fetches_each_byte_of_the_shards_once(server, url, served, scans):
    dataset = SliceDataset(url)
    assert [exchange.path for exchange in server.log] == ["/bucket/scans.zarr/catalog.jsonl"]
    with AsyncSliceLoader(dataset, 8, True, num_workers=0, output="numpy") as loader:
        assert_like_scans(unbatched(loader), scans)
    shards = [path for path in served.glob("*/*/0/c/**/*") if path.is_file()]
    assert len(shards) == 10
    fetched = sum(len(exchange.body) for exchange in server.log[1:])
    assert fetched == sum(path.stat().st_size for path in shards)


def test_one_slice_takes_one_index_and_one_chunk(server, url):
    SliceDataset(url, slices={"c": [4]}, fields=["image"])[0]
    assert [(exchange.is_index, exchange.is_chunk) for exchange in server.log[1:]] == [
        (1, 0),
        (0, 1),
    ]


def test_workers_keep_their_indexes_between_epochs(server, url, scans):
    with AsyncSliceLoader(url, 4, True, num_workers=2, output="numpy") as loader:
        for _ in range(3):
            assert_like_scans(unbatched(loader), scans)
    indexes = Counter(exchange.path for exchange in server.log if exchange.is_index)
    assert len(indexes) == 10
    assert max(indexes.values()) <= 2


def test_a_batch_is_fetched_all_at_once(server, url):
    together = threading.Barrier(18)
    server.fault = lambda exchange: exchange.is_chunk and together.wait(20)
    dataset = SliceDataset(url, patients=["c"], storage_options={"retries": 0})
    with AsyncSliceLoader(dataset, 9, num_workers=0, output="numpy") as loader:
        assert len(next(iter(loader))["patient"]) == 9


@pytest.mark.parametrize("status", [206, 403])
def test_32_threads_share_one_request_for_an_index(server, url, status):
    dataset = SliceDataset(url, patients=["c"], fields=["image"])
    stack = dataset.source.open(2, ["image"])["image"]
    start = threading.Barrier(33)

    def hold_back(exchange):
        if exchange.is_index:
            time.sleep(0.5)
            exchange.status = status

    def read(number):
        start.wait()
        return stack.reader.read(number % 9)

    server.fault = hold_back
    with ThreadPoolExecutor(32) as pool:
        reads = [pool.submit(read, number) for number in range(32)]
        start.wait()
    assert [isinstance(read.exception(), StoreError) for read in reads] == [status == 403] * 32
    assert sum(exchange.is_index for exchange in server.log) == 1


def test_a_program_may_end_with_requests_in_flight(server, url, tmp_path):
    server.fault = lambda exchange: time.sleep(0.05)
    code = """
        import sys
        from asyncslice import AsyncSliceLoader

        for workers in (1, 0):
            loader = AsyncSliceLoader(sys.argv[1], 2, num_workers=workers, output="numpy")
            print(next(batches := iter(loader))["patient"])
    """
    assert run_script(tmp_path, code, url) == "['a', 'a']\n" * 2


def test_a_used_dataset_can_be_pickled(url, scans):
    dataset = SliceDataset(url)
    dataset[0]
    assert_like_scans(pickle.loads(pickle.dumps(dataset)), scans)


def test_aopen_lets_the_loop_run_while_the_server_waits(server, url, scans):
    loop_ran = threading.Event()
    server.fault = lambda exchange: loop_ran.wait(20) or exchange.refuse(403)

    async def main():
        opening = asyncio.create_task(SliceDataset.aopen(url))
        while not (server.log or opening.done()):
            await asyncio.sleep(0.005)
        loop_ran.set()
        with pytest.raises(StoreError, match="no asyncslice store"):
            await SliceDataset.aopen(f"{url}/absent")
        return await opening

    assert_like_scans(asyncio.run(main()), scans)


def test_unusual_names_survive_the_url(server, tmp_path):
    scans = write_scans(tmp_path / "odd", {"Zoë 1": 2, "50%": 2})
    asyncslice.convert(scans, server.root / "bucket" / "my scans #1", workers=0)
    assert_like_scans(SliceDataset(f"{server.url}/bucket/my%20scans%20%231/"), scans, 4)
    options = {"endpoint": server.url, "skip_signature": True}
    assert_like_scans(SliceDataset("s3://bucket/my scans #1/", storage_options=options), scans, 4)


def test_a_file_url_is_a_local_store(served, scans):
    dataset = SliceDataset(served.rename(served.with_name("my scans")).as_uri())
    assert not dataset.source.latency_bound
    assert_like_scans(dataset, scans)


def test_only_a_url_needs_obstore(tmp_path, store, url):
    code = """
        import sys
        from asyncslice import SliceDataset, UsageError

        SliceDataset(sys.argv[1])[0]
        assert "obstore" not in sys.modules
        sys.modules["obstore"] = None
        try:
            SliceDataset(sys.argv[2])
        except UsageError as error:
            print(error)
    """
    assert "`remote` extra: pip install obstore" in run_script(tmp_path, code, store, url)


@pytest.mark.parametrize(
    ("location", "message"),
    [
        ("ftp://127.0.0.1/scans.zarr", "cannot be read from ftp://"),
        ("http:///scans.zarr", "not of the form"),
        ("http://127.0.0.1:port/scans.zarr", "not of the form"),
        ("file://scans.zarr", "absolute path"),
        (Path("http://127.0.0.1/scans.zarr"), "pathlib.Path drops"),
    ],
)
def test_a_malformed_url_is_refused(location, message):
    with pytest.raises(UsageError, match=message):
        SliceDataset(location)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"timeout": 0}, "positive number of seconds"),
        ({"backoff": "soon"}, "positive number of seconds"),
        ({"retry_timeout": float("inf")}, "positive number of seconds"),
        ({"retries": 1.5}, "whole number"),
        ({"retries": -1}, "whole number"),
        ({"anon": True}, "skip_signature=True"),
        ({"region": "eu-west-1"}, "for a web server"),
        ({"headers": "Accept: */*"}, "must be a dict"),
        ({"client_options": {"colour": "red"}}, "colour"),
        ("timeout=3", "must be a dict"),
    ],
)
def test_bad_options_are_refused_before_any_request(server, url, options, message):
    with pytest.raises(UsageError, match=message):
        SliceDataset(url, storage_options=options)
    assert not server.log


@pytest.mark.parametrize(
    "option", [{"storage_options": {"timeout": 3}}, {"cache_dir": "cache"}, {"cache_size": 2**20}]
)
def test_a_path_takes_no_remote_options(store, option):
    with pytest.raises(UsageError, match="for remote stores"):
        SliceDataset(store, **option)
