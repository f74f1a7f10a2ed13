"""Telling whether a patient's source files have changed, without reading them through."""

import os
from pathlib import Path
from typing import Any

from google_crc32c import value as crc32c

from asyncslice.discovery import Case
from asyncslice.formats.nifti.names import pair_files

_END_SIZE = 1024


def fingerprint(case: Case, root: str) -> dict[str, Any]:
    """By field, a JSON description of its files. It survives a move of the whole source."""
    return {
        name: {
            "files": [
                _describe(path, root)
                for file in source.files
                for path in dict.fromkeys(pair_files(Path(file)))
            ],
            "label": source.is_label,
            "classes": list(source.classes),
        }
        for name, source in case.fields.items()
    }


def source_bytes(sources: dict[str, Any]) -> int:
    """The size of the files in a fingerprint."""
    return sum(file["size"] for field in sources.values() for file in field["files"])


def _describe(path: Path, root: str) -> dict[str, Any]:
    name = (path.relative_to(root) if path.is_relative_to(root) else path).as_posix()
    try:
        with path.open("rb") as file:
            status = os.fstat(file.fileno())
            # The ends hold the header and gzip's checksum, so they show most changes even where
            # a tool has kept the size and the time.
            ends = file.read(_END_SIZE)
            file.seek(max(status.st_size - _END_SIZE, 0))
            ends += file.read(_END_SIZE)
    except OSError:
        return {"path": name, "size": 0}  # Reading the header will report the cause.
    return {
        "path": name,
        "size": status.st_size,
        "mtime_ns": status.st_mtime_ns,
        "ends": crc32c(ends),
    }
