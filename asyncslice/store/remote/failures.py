"""obstore's errors in plain words, and without credentials.

Its messages quote the URL with its signature, and the server's answer, in which S3 repeats keys
and session tokens. So known failures get a text of ours, and the rest a filtered first line.
"""

import re
from collections.abc import Iterator, Mapping
from http import HTTPStatus
from typing import Any

from asyncslice.store.remote.address import Address

_NO_CREDENTIALS = re.compile(
    r"performing \w+ \S*/(latest/api/token|latest/meta-data|computeMetadata|metadata/identity)"
)
_STATUS = re.compile(r"non-2xx status code: (\d{3})")
_SERVICE_CODE = re.compile(r"<Code>([A-Za-z]{1,40})</Code>")
_RETRIES = re.compile(r"after (\d+) retries")
_PHRASES = {status.value: f" {status.phrase}" for status in HTTPStatus}
_ADVICE = {
    401: "Check the credentials",
    403: "Check the credentials and their right to read. S3 also answers so for a missing file, "
    "if they may not list the bucket",
    416: "The file is shorter than the catalog says: upload it again",
}
_PROBLEMS = {
    "RangeNotSupported|NotPartial": "the server ignores the Range header and sends whole files. "
    "Use one that honours it, which `python -m http.server` does not",
    "UnexpectedRange|NoContentRange|ContentRange": "the server answered with another range than "
    "the Range header asked for",
    "BareRedirect": "the server redirects without saying where. Set the bucket's region in "
    "storage_options",
    "InvalidHeaderValue": "a credential holds a line break, or another character that HTTP forbids",
    "BadScheme": 'plain HTTP is not allowed. Set client_options={"allow_http": True}',
    "kind: Timeout|TimedOut": "the request timed out. On a slow link, raise 'timeout' in "
    "storage_options",
    "IncompleteBody|kind: Body": "the answer was cut short",
    "InvalidCertificate": "the server's certificate is not trusted. For a private authority, set "
    "root_certificate in client_options",
    "dns error": "the server's name does not resolve",
    "ConnectionRefused": "the server refused the connection",
    "kind: Connect": "no connection to the server could be made",
    "IncompleteMessage|ConnectionReset": "the server closed the connection without an answer",
}


def explain(error: BaseException, address: Address, arguments: Mapping[str, Any]) -> OSError:
    """The error that a `Storage` raises for a failed request."""
    text = str(error)
    if isinstance(error, FileNotFoundError):
        return FileNotFoundError("the server answered 404 Not Found")
    retries = _RETRIES.search(text)
    tries = f"after {int(retries[1]) + 1} attempts, " if retries else ""
    if _NO_CREDENTIALS.search(text):
        return OSError(
            "no credentials were found in storage_options, in the environment or from the "
            "machine's role. For public data, set skip_signature=True in storage_options"
        )
    if found := _STATUS.search(text):
        status, code = int(found[1]), _SERVICE_CODE.search(text)
        answer = f"{status}{_PHRASES.get(status, '')}{f' ({code[1]})' if code else ''}"
        advice = f". {_ADVICE[status]}" if status in _ADVICE else ""
        return OSError(f"{tries}the server answered {answer}{advice}")
    known = (problem for marks, problem in _PROBLEMS.items() if re.search(marks, text))
    return OSError(tries + (next(known, None) or headline(error, address, arguments)))


def headline(error: BaseException, address: Address, arguments: Mapping[str, Any]) -> str:
    """An error's first line, without URLs and without any text that the user gave as an option."""
    line = str(error)
    given = [*_texts(arguments), address.query, *address.login.split(":", 1)]
    for secret in sorted(filter(None, given), key=len, reverse=True):
        line = re.sub(rf"(?<![A-Za-z]){re.escape(secret)}(?![A-Za-z])", "***", line)
    line = re.sub(r"\w+://\S+", "<URL>", line.partition("\n")[0])
    return re.sub(r'".*"', '"***"', line).rstrip(". ") or type(error).__name__


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping):
        for inner in value.values():
            yield from _texts(inner)
