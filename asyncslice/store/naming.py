"""Names on disk for patients and fields, safe on any file system or object store."""

import hashlib
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable

from asyncslice.errors import printable
from asyncslice.store.catalog import CATALOG_KEY, GROUP_KEY

_ORDINARY = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}(?<!\.)")
_WINDOWS_DEVICE = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\..*)?", re.IGNORECASE)
# A tilde marks the names that stand in for unsafe ones.
_READABLE = re.compile(r'(?!\.)[^/\\:*?"<>|~]+')
_LONGEST_BYTES = 240


def folder_names(names: Iterable[str], *, dots: bool = True) -> dict[str, str]:
    """A folder in a store for each of some siblings. It is plain ASCII, since it goes into URLs.

    Args:
        dots: Whether a dot is ordinary. It is not in a field's name, where a plane follows it.
    """
    return _safe_names(names, lambda name: _is_portable(name) and (dots or "." not in name))


def file_stems(names: Iterable[str]) -> dict[str, str]:
    """A file name, less its extension, for each of some siblings. It may be in any alphabet."""

    def is_safe(name: str) -> bool:
        return (
            _READABLE.fullmatch(name) is not None
            and printable(name) == name
            and len(name.encode()) <= _LONGEST_BYTES
        )

    return _safe_names(names, is_safe)


def _safe_names(names: Iterable[str], is_safe: Callable[[str], bool]) -> dict[str, str]:
    """Each name itself, or else a readable part of it and a hash."""
    names = list(names)
    spellings = Counter(name.lower() for name in names)

    def is_distinct(name: str) -> bool:
        # "P1" and "p1" would be one file on Windows and macOS, so only "p1" keeps its name.
        return spellings[name.lower()] == 1 or (name == name.lower() and _is_portable(name))

    return {name: name if is_safe(name) and is_distinct(name) else _encode(name) for name in names}


def _is_portable(name: str) -> bool:
    return (
        _ORDINARY.fullmatch(name) is not None
        and _WINDOWS_DEVICE.fullmatch(name) is None
        and name.lower() not in (GROUP_KEY, CATALOG_KEY)
    )


def _encode(name: str) -> str:
    plain = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode()
    readable = re.sub(r"[^A-Za-z0-9]+", "-", plain)[:40].strip("-") or "id"
    digest = hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()
    return f"{readable}~{digest[:16]}"
