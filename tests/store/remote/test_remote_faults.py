"""A server that misbehaves gives the right values or a clear error."""

import asyncio
import shutil
import signal
import ssl
import subprocess
import sys
import time
from collections import Counter
from email.utils import formatdate

import pytest
from support import script, wait_until
from support.conversion import write_catalog
from support.server import QUICK, Server, assert_like_scans

from asyncslice import AsyncSliceLoader, SliceDataset, StoreError


def ignore_range(exchange):
    exchange.status, exchange.body = 200, exchange.whole
    del exchange.reply["Content-Range"]


def hang_up(exchange):
    exchange.cut_after = len(exchange.body) // 2


def hang_up_without_etag(exchange):
    hang_up(exchange)
    del exchange.reply["ETag"]


def shorten(exchange):
    exchange.body = exchange.body[:-5]


def shift_range(exchange):
    exchange.reply["Content-Range"] = f"bytes 1-{len(exchange.body)}/{len(exchange.whole)}"


def blank(exchange):
    exchange.body = bytes(len(exchange.body))


FAULTS = {
    "401": (lambda exchange: exchange.refuse(401), "401 Unauthorized. Check the credentials"),
    "403": (lambda exchange: exchange.refuse(403), "403 Forbidden. Check the credentials"),
    "404": (lambda exchange: exchange.refuse(404), "the file is missing.*upload"),
    "503": (lambda exchange: exchange.refuse(503), "after 3 attempts.*503 Service Unavailable"),
    "ignored range": (ignore_range, "ignores the Range header"),
    "other range": (shift_range, "another range"),
    "hang-up": (hang_up_without_etag, "cut short"),
    "short body": (shorten, r"sent \d+ of \d+ bytes"),
    "zeros": (blank, "fails its checksum"),
}


@pytest.mark.parametrize("part", ["is_index", "is_chunk"])
@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_named_and_not_remembered(server, url, scans, name, part):
    fault, message = FAULTS[name]
    dataset = SliceDataset(url, patients=["b"], storage_options=QUICK)
    server.fault = lambda exchange: getattr(exchange, part) and fault(exchange)
    with pytest.raises(StoreError, match=f"field 'image' of patient 'b' in {url}.*{message}"):
        dataset[0]
    server.fault = lambda exchange: None
    assert_like_scans(dataset, scans, 3)


def test_a_fault_in_a_worker_reaches_the_caller(server, url):
    server.fault = lambda exchange: exchange.is_chunk and exchange.refuse(403)
    with (
        AsyncSliceLoader(url, 4, num_workers=1, output="numpy") as loader,
        pytest.raises(StoreError, match="403 Forbidden"),
    ):
        next(iter(loader))


@pytest.mark.parametrize("status", [408, 500, 503])
def test_passing_errors_are_retried_by_default(server, url, scans, status):
    seen = Counter()

    def fail_at_first(exchange):
        seen[request := (exchange.path, exchange.headers.get("range"))] += 1
        if seen[request] == 1:
            exchange.refuse(status)

    server.fault = fail_at_first
    assert_like_scans(SliceDataset(url, patients=["d"]), scans, 1)
    assert list(seen.values()) == [2] * 5


def test_a_broken_transfer_is_repeated(server, url, scans):
    dataset = SliceDataset(url, patients=["b"], storage_options=QUICK)
    server.fault = lambda exchange: (
        exchange.is_chunk and len(server.chunks()) == 1 and hang_up(exchange)
    )
    assert_like_scans(dataset, scans, 3)
    assert len(server.chunks()) == 7


def time_out_like_s3(exchange):
    exchange.refuse(400, b"<Error><Code>RequestTimeout</Code></Error>")


@pytest.mark.parametrize("fault", [hang_up_without_etag, shorten, blank, time_out_like_s3])
@pytest.mark.parametrize("cached", [False, True])
def test_whatever_goes_wrong_once_is_tried_again(server, url, scans, tmp_path, fault, cached):
    seen = Counter()

    def fail_at_first(exchange):
        seen[exchange.path, exchange.is_index] += 1
        if seen[exchange.path, exchange.is_index] == 1:
            fault(exchange)

    server.fault = fail_at_first
    cache = tmp_path / "cache" if cached else None
    dataset = SliceDataset(url, patients=["d"], storage_options=QUICK, cache_dir=cache)
    assert_like_scans(dataset, scans, 1)
    assert list(seen.values()) == [2] * 5


def test_a_long_catalog_goes_on_where_it_broke_off(server, url, served):
    write_catalog(served, lambda lines: lines[0].update(filling=" " * 6_000_000))

    def send_little(exchange):
        start = int(exchange.headers.get("range", "bytes=0-")[6:-1])
        size = len(exchange.whole)
        if start:
            exchange.status, exchange.body = 206, exchange.whole[start:]
            exchange.reply["Content-Range"] = f"bytes {start}-{size - 1}/{size}"
        exchange.cut_after = 1_700_000

    server.fault = send_little
    assert len(SliceDataset(url, storage_options={**QUICK, "retries": 1})) == 26
    assert len(server.log) > 3


@pytest.mark.parametrize(("way", "status"), [("web", 429), ("s3", 503), ("public", 503)])
def test_a_server_is_left_alone_for_as_long_as_it_asks(server, url, scans, way, status):
    keys = {"access_key_id": "dummy", "secret_access_key": "dummy", "skip_signature": False}
    options = {"web": {}, "s3": keys, "public": {"skip_signature": True}}[way]
    if options:
        url, options = "s3://bucket/scans.zarr", {**options, "endpoint": server.url}
    dataset = SliceDataset(url, patients=["d"], fields=["image"], storage_options=options | QUICK)
    times = []

    def throttle(exchange):
        if exchange.is_chunk:
            times.append(time.monotonic())
            if len(times) <= 2:
                exchange.refuse(status)
                exchange.reply["Retry-After"] = "1"

    server.fault = throttle
    assert dataset[0]["patient"] == "d"
    assert len(times) == 3 and times[2] - times[1] >= 1
    assert times[1] - times[0] >= 1 or status != 429
    assert ("X-Amz-Signature" in server.log[-1].query) == (way == "s3")


@pytest.mark.parametrize("as_date", [False, True])
def test_a_pause_beyond_the_deadline_is_named_and_not_waited_for(server, url, as_date):
    def throttle(exchange):
        exchange.refuse(503)
        exchange.reply["Retry-After"] = (
            formatdate(time.time() + 900, usegmt=True) if as_date else 900
        )

    server.fault = throttle
    with pytest.raises(StoreError, match="503 .*a pause of (89.|900) s.*retry_timeout"):
        SliceDataset(url, storage_options={"backoff": 0.001})
    assert len(server.log) == 2


@pytest.mark.parametrize(("status", "retries", "requests"), [(503, 0, 1), (503, 4, 5), (403, 4, 1)])
def test_retries_are_counted(server, url, status, retries, requests):
    server.fault = lambda exchange: exchange.refuse(status)
    with pytest.raises(StoreError, match=f"Cannot read the catalog of {url}.*{status}"):
        SliceDataset(url, storage_options={**QUICK, "retries": str(retries)})
    assert len(server.log) == requests


def test_retries_pause_and_end_at_the_deadline(server, url):
    server.fault = lambda exchange: exchange.refuse(503)
    with pytest.raises(StoreError, match="503"):
        SliceDataset(url, storage_options={"retries": 1000, "backoff": 0.2, "retry_timeout": 0.3})
    assert len(server.log) <= 3


def test_a_silent_server_times_out(server, url):
    server.fault = lambda exchange: server.closing.wait()
    with pytest.raises(StoreError, match="after 3 attempts, the request timed out"):
        SliceDataset(url, storage_options={**QUICK, "timeout": 0.1})


@pytest.mark.skipif(sys.platform == "win32", reason="it sends SIGINT")
def test_ctrl_c_ends_the_wait_for_a_silent_server(server, url, tmp_path):
    server.fault = lambda exchange: server.closing.wait()
    code = f"""
        from asyncslice import SliceDataset

        SliceDataset({url!r}, storage_options={{"timeout": 600}})
    """
    with subprocess.Popen(script(tmp_path, code), stderr=subprocess.PIPE, text=True) as program:
        try:
            wait_until(lambda: server.log)
            program.send_signal(signal.SIGINT)
            assert program.communicate(timeout=20)[1].endswith("KeyboardInterrupt\n")
        finally:
            program.kill()


def test_aopen_can_be_cancelled(server, url):
    server.fault = lambda exchange: server.closing.wait()
    opening = SliceDataset.aopen(url, storage_options={"timeout": 600, "retries": 0})
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(opening, 0.2))


@pytest.mark.skipif(shutil.which("openssl") is None, reason="openssl makes the certificate")
def test_https_takes_a_trusted_certificate(served, scans, tmp_path):
    command = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key -out cert -subj /CN=test"
    command += " -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE"
    subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "cert", tmp_path / "key")
    trust = {"client_options": {"root_certificate": (tmp_path / "cert").read_text()}}
    with Server(served, tls) as server:
        with pytest.raises(StoreError, match="certificate is not trusted"):
            SliceDataset(server.url, storage_options=QUICK)
        assert_like_scans(SliceDataset(server.url, storage_options=trust), scans)


def test_a_server_that_is_gone(served):
    with Server(served) as gone:
        pass
    with pytest.raises(StoreError, match="refused the connection"):
        SliceDataset(gone.url, storage_options=QUICK)


def test_a_wrong_path_differs_from_an_unfinished_upload(url, served):
    with pytest.raises(StoreError, match=f"no asyncslice store at {url}2"):
        SliceDataset(f"{url}2")
    (served / "catalog.jsonl").unlink()
    with pytest.raises(StoreError, match="upload is still running"):
        SliceDataset(url)


@pytest.mark.parametrize("kept", [10, -10])
def test_a_truncated_upload(url, served, kept):
    [shard] = [path for path in served.glob("a/image/0/c/**/*") if path.is_file()]
    shard.write_bytes(shard.read_bytes()[:kept])
    with pytest.raises(StoreError, match="shorter than the catalog says"):
        SliceDataset(url)[0]
