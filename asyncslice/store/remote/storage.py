"""A store in a bucket or on a web server."""

import io
import time
from collections.abc import Callable, Mapping
from typing import Any

from asyncslice.store.catalog import MAX_CATALOG_BYTES
from asyncslice.store.once import Once, in_background
from asyncslice.store.remote.address import Address
from asyncslice.store.remote.cache import ChunkCache
from asyncslice.store.remote.client import connect
from asyncslice.store.remote.failures import RequestError, explain
from asyncslice.store.remote.options import obstore_arguments, retry_policy
from asyncslice.store.remote.retries import Attempts
from asyncslice.store.storage import Check, unchecked

_PIECE_BYTES = 1 << 20


class RemoteStorage:
    """A store behind a URL. Each process makes one client, whose connections its threads share.

    Args:
        options: The user's `storage_options`. They reach the workers in the pickle, credentials
            included.
    """

    latency_bound = True
    has_descriptors = False
    repair = "upload this patient's folder again from a sound copy"
    unfinished = (
        "its upload is still running or was interrupted. Upload the rest of the store, and that "
        "file last"
    )

    def __init__(
        self, address: Address, options: Mapping[str, Any], cache: ChunkCache | None
    ) -> None:
        self.location = address.public
        self.cache = cache
        self._address = address
        self._arguments = obstore_arguments(address, options)
        self._options = dict(options)
        self._policy = retry_policy(options)
        self._client: Once[Any] = Once()
        # When the pause ends that the server has asked for. It holds for every thread.
        self._quiet_until = 0.0

    def __reduce__(self) -> tuple[Any, ...]:
        return RemoteStorage, (self._address, self._options, self.cache)

    def read(self, key: str, is_sound: Check = unchecked) -> bytes:
        send = _Download(key).send
        return in_background(lambda: self._request(key, None, send, is_sound)).result()

    def read_range(self, key: str, span: range, is_sound: Check) -> bytes:
        """Read exactly these bytes, in one request if all goes well."""

        def send(client: Any, _: Attempts) -> bytes:
            return bytes(client.get_range(key, start=span.start, length=len(span)))

        data = self._request(key, span, send, lambda got: len(got) == len(span) and is_sound(got))
        if len(data) != len(span):
            raise OSError(
                f"the server sent {len(data)} of {len(span)} bytes. Either its answer was cut "
                "short, or the file is shorter than the catalog says and must be uploaded again"
            )
        return data

    def _request(
        self, key: str, span: range | None, send: Callable[[Any, Attempts], bytes], is_sound: Check
    ) -> bytes:
        """Send until the bytes are sound or the attempts are used up. The caller checks them."""
        client = self._client.get(lambda: connect(self._address, self._arguments))
        attempts = Attempts(self._policy)
        outcome: bytes | RequestError | None = None
        while True:
            if (pause := self._quiet_until - time.monotonic()) > 0:
                time.sleep(pause)
            last, outcome = outcome, None
            if isinstance(last, RequestError) and last.is_throttled:
                outcome = self._repeat(last, client, key, span)
            if outcome is None:
                outcome = self._send(send, client, attempts)
            if isinstance(outcome, RequestError):
                if outcome.retry_after and attempts.has_time_for(outcome.retry_after):
                    self._quiet_until = time.monotonic() + outcome.retry_after
                attempts.pause_or_raise(outcome)
            elif is_sound(outcome) or not attempts.pause_after_damage():
                return outcome

    def _send(
        self, send: Callable[[Any, Attempts], bytes], client: Any, attempts: Attempts
    ) -> bytes | RequestError:
        try:
            return send(client, attempts)
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # A panic in obstore's Rust is no Exception.
            failure = explain(error, self._address, self._arguments)
        # Outside the handler, so that the original, which may quote a secret, is not chained.
        if isinstance(failure, RequestError):
            return failure
        raise failure

    def _repeat(
        self, refused: RequestError, client: Any, key: str, span: range | None
    ) -> bytes | RequestError | None:
        from asyncslice.store.remote import throttling  # urllib is slow to import.

        url = throttling.url_to_repeat(refused, client, self._address, self._arguments, key)
        options, timeout = self._arguments["client_options"], self._policy.timeout
        return throttling.repeat(url, span, options, timeout) if url else None


class _Download:
    """Reads a whole file. A large catalog can outlast an attempt, so the next one goes on."""

    def __init__(self, key: str) -> None:
        self._key = key
        self._received = io.BytesIO()

    def send(self, client: Any, attempts: Attempts) -> bytes:
        offset = self._received.tell()
        answer = client.get(self._key, options={"range": {"offset": offset}} if offset else {})
        size = answer.meta["size"]
        if size > MAX_CATALOG_BYTES:
            raise OSError(f"it is over the limit of {MAX_CATALOG_BYTES:,} bytes")
        for piece in answer.stream(_PIECE_BYTES):
            self._received.write(piece)
            if self._received.tell() < size:
                attempts.restart()
        whole, self._received = self._received.getvalue(), io.BytesIO()
        return whole
