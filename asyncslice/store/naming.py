"""Folder names for patients and fields, safe on any file system or object store."""

import hashlib
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable

from asyncslice.store.catalog import CATALOG_KEY
from asyncslice.store.store import GROUP_KEY

_ORDINARY = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}(?<!\.)")
_WINDOWS_DEVICE = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\..*)?", re.IGNORECASE)


def folder_names(names: Iterable[str], *, dots: bool = True) -> dict[str, str]:
    """A folder name for each of some siblings: the name itself, or a readable part and a hash.

    Args:
        dots: Whether a dot is ordinary. It is not in a field's name, where a plane follows it.
    """
    names = list(names)
    spellings = Counter(name.lower() for name in names)

    def is_ordinary(name: str) -> bool:
        return (
            _ORDINARY.fullmatch(name) is not None
            and _WINDOWS_DEVICE.fullmatch(name) is None
            and name.lower() not in (GROUP_KEY, CATALOG_KEY)
            and (dots or "." not in name)
            # "P1" and "p1" would be one folder on Windows and macOS.
            and (spellings[name.lower()] == 1 or name == name.lower())
        )

    return {name: name if is_ordinary(name) else _encode(name) for name in names}


def _encode(name: str) -> str:
    plain = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode()
    readable = re.sub(r"[^A-Za-z0-9]+", "-", plain)[:40].strip("-") or "id"
    digest = hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()
    return f"{readable}~{digest[:16]}"
