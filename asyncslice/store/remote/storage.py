"""A store in a bucket or on a web server."""

import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from asyncslice.store.catalog import MAX_CATALOG_BYTES
from asyncslice.store.once import Once
from asyncslice.store.remote.address import Address
from asyncslice.store.remote.cache import ChunkCache
from asyncslice.store.remote.client import connect
from asyncslice.store.remote.failures import explain
from asyncslice.store.remote.forks import claim_obstore
from asyncslice.store.storage import Blob


class RemoteStorage:
    """Each process makes one client, whose connections its threads share.

    Args:
        arguments: For obstore. They reach the workers in the pickle, credentials included.
    """

    latency_bound = True
    has_descriptors = False
    repair = "upload this patient's folder again from a sound copy"

    def __init__(
        self, address: Address, arguments: Mapping[str, Any], cache: ChunkCache | None
    ) -> None:
        self.location = address.public
        self.cache = cache
        self._address = address
        self._arguments = arguments
        self._client: Once[Any] = Once()

    def __reduce__(self) -> tuple[Any, ...]:
        return RemoteStorage, (self._address, self._arguments, self.cache)

    def read(self, key: str) -> bytes:
        return self._start_reading(key).result()

    async def aread(self, key: str) -> bytes:
        import asyncio  # Workers import this module, and have no use for asyncio.

        return await asyncio.wrap_future(self._start_reading(key))

    def read_range(self, key: str, offset: int, size: int) -> bytes:
        """Exactly these bytes, in one request."""
        data = self._request(lambda client: client.get_range(key, start=offset, length=size))
        if len(data) != size:
            raise OSError(
                f"the server sent {len(data)} of {size} bytes. Either its answer was cut short, "
                "or the file is shorter than the catalog says and must be uploaded again"
            )
        return data

    def open(self, key: str) -> Blob:
        return _Object(self, key)

    def _start_reading(self, key: str) -> Future[bytes]:
        """On a daemon thread, since obstore is deaf to Ctrl-C and a wrong URL can take a minute."""
        reading: Future[bytes] = Future()
        reading.set_running_or_notify_cancel()

        def run() -> None:
            try:
                reading.set_result(self._request(lambda client: _whole(client.get(key))))
            except BaseException as error:
                reading.set_exception(error)

        threading.Thread(target=run, name="asyncslice-open", daemon=True).start()
        return reading

    def _request(self, send: Callable[[Any], Any]) -> bytes:
        claim_obstore(self.location)
        client = self._client.get(lambda: connect(self._address, self._arguments))
        try:
            return bytes(send(client))
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # A panic in obstore's Rust is no Exception.
            failure = explain(error, self._address, self._arguments)
        # Outside the handler, so that the original, which may quote a secret, is not chained.
        raise failure


def _whole(response: Any) -> Any:
    if response.meta["size"] > MAX_CATALOG_BYTES:
        raise OSError(f"it is over the limit of {MAX_CATALOG_BYTES:,} bytes")
    return response.bytes()


@dataclass(frozen=True)
class _Object:
    storage: RemoteStorage
    key: str
    descriptor = -1

    def read(self, offset: int, size: int) -> bytes:
        return self.storage.read_range(self.key, offset, size)

    def advise(self, offset: int, size: int) -> None:
        """Nothing is fetched ahead of its read: there is no page cache to hold it."""
