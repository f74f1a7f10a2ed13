"""Repeating a request that a server refused as one too many, in order to see its Retry-After.

obstore shows no header of an error, so such a request is repeated with urllib.
"""

import math
import os
import ssl
import time
from collections.abc import Mapping
from contextlib import suppress
from datetime import timedelta
from email.utils import parsedate_to_datetime
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError
from urllib.request import HTTPSHandler, ProxyHandler, Request, build_opener

from asyncslice.store.catalog import MAX_CATALOG_BYTES
from asyncslice.store.remote.address import WEB_SCHEMES, Address
from asyncslice.store.remote.failures import RequestError, refusal

_PIECE_BYTES = 1 << 20
# As obstore reads an option that is text.
_TRUE = ("true", "1", "on", "yes", "y")


def url_to_repeat(
    refused: RequestError, client: Any, address: Address, arguments: Mapping[str, Any], key: str
) -> str | None:
    """A URL that needs no signing client; None for Google and Azure with credentials."""
    is_unsigned = any(
        name.lower().endswith("skip_signature") and str(value).lower() in _TRUE
        for name, value in {**os.environ, **arguments}.items()
    )
    if address.scheme in WEB_SCHEMES or is_unsigned:
        return refused.url
    if address.scheme == "s3":
        import obstore

        with suppress(Exception):  # The next attempt with obstore reports it, without secrets.
            return obstore.sign(client, "GET", key, timedelta(minutes=5))
    return None


def repeat(
    url: str, span: range | None, options: Mapping[str, Any], timeout: float
) -> bytes | RequestError | None:
    """The bytes in `span` or all, or the next refusal; None where obstore had better try.

    Args:
        options: obstore's client options.
    """
    try:
        return _get(url, span, options, timeout)
    except HTTPError as answer:
        with answer:
            failure = refusal(answer.code, "", url)
            failure.retry_after = _seconds(answer.headers.get("Retry-After", ""))
            return failure if failure.is_throttled else None
    except (OSError, HTTPException, ValueError, TypeError):
        return None


def _get(url: str, span: range | None, options: Mapping[str, Any], timeout: float) -> bytes | None:
    request = Request(url, headers={"Range": f"bytes={span[0]}-{span[-1]}"} if span else {})
    for name, value in options.get("default_headers", {}).items():
        request.add_unredirected_header(name, value)
    tls = ssl.create_default_context()
    if certificate := options.get("root_certificate"):
        tls.load_verify_locations(cadata=os.fsdecode(certificate))
    proxy = options.get("proxy_url")
    proxies = ProxyHandler(dict.fromkeys(WEB_SCHEMES, proxy) if proxy else None)
    opener, deadline = build_opener(proxies, HTTPSHandler(context=tls)), time.monotonic() + timeout
    with opener.open(request, timeout=timeout) as answer:
        if answer.status != (206 if span else 200):
            return None
        body = bytearray()
        while piece := answer.read1(_PIECE_BYTES):
            body += piece
            if (
                len(body) > (len(span) if span else MAX_CATALOG_BYTES)
                or time.monotonic() > deadline
            ):
                return None
        return None if answer.length else bytes(body)


def _seconds(retry_after: str) -> float:
    """The pause that a Retry-After header asks for, by a number of seconds or a date."""
    with suppress(ValueError, OverflowError):
        if retry_after.strip().isdigit():
            return float(retry_after)
        return max(math.ceil(parsedate_to_datetime(retry_after).timestamp() - time.time()), 0)
    return 0
