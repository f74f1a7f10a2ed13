"""Serve a folder on loopback as a distant bucket would: each request waits first.

It prints its URL, and ends when its standard input does. `GET /_bytes` tells the body bytes so far.
It shares the cores with what is measured, so it does as little as it can.
"""

import asyncio
import mmap
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import unquote, urlsplit

_RANGE = re.compile(rb"\r\nrange: bytes=(\d*)-(\d*)", re.IGNORECASE)


@cache
def content(root: Path, target: bytes) -> memoryview | None:
    path = (root / unquote(target.decode()).lstrip("/")).resolve()
    if not (path.is_relative_to(root) and path.is_file()):
        return None
    with path.open("rb") as file:
        return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


def answer(root: Path, request: bytes) -> tuple[str, memoryview]:
    """The status with any further headers, and the body."""
    data = content(root, request.split()[1])
    if data is None:
        return "404 Not Found", memoryview(b"")
    wanted = _RANGE.search(request)
    if wanted is None:
        return "200 OK", data
    if wanted[1]:
        start, end = int(wanted[1]), min(int(wanted[2] or len(data)) + 1, len(data))
    else:
        start, end = max(len(data) - int(wanted[2]), 0), len(data)
    span = f"Content-Range: bytes {start}-{end - 1}/{len(data)}"
    return f"206 Partial Content\r\n{span}", data[start:end]


async def serve(root: Path, delay: float) -> None:
    served = 0

    async def converse(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        nonlocal served
        with suppress(asyncio.IncompleteReadError, ConnectionError, asyncio.CancelledError):
            while request := await reader.readuntil(b"\r\n\r\n"):
                if request.startswith(b"GET /_bytes "):
                    head, body = "200 OK", memoryview(str(served).encode())
                else:
                    await asyncio.sleep(delay)
                    head, body = answer(root, request)
                    served += len(body)
                writer.write(f"HTTP/1.1 {head}\r\nContent-Length: {len(body)}\r\n\r\n".encode())
                writer.write(body)
        writer.close()

    server = await asyncio.start_server(converse, "127.0.0.1", 0, backlog=1024)
    print(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}", flush=True)
    await asyncio.to_thread(sys.stdin.read)
    server.close()


@contextmanager
def serving(root: Path, delay: float) -> Iterator[str]:
    """Run the server in a process of its own, and give its URL."""
    command = [sys.executable, __file__, str(root), str(delay)]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            assert process.stdout is not None
            yield process.stdout.readline().strip()
        finally:
            process.terminate()


def bytes_served(url: str) -> int:
    connection = HTTPConnection(urlsplit(url).netloc)
    connection.request("GET", "/_bytes")
    with connection.getresponse() as response:
        result = int(response.read())
    connection.close()
    return result


if __name__ == "__main__":
    asyncio.run(serve(Path(sys.argv[1]).resolve(), float(sys.argv[2])))
