"""Telling whether a patient's source files have changed, without reading them through."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

from google_crc32c import value as crc32c

from asyncslice.alignment import field_files
from asyncslice.discovery import Case, FieldSource
from asyncslice.formats.names import is_dicom
from asyncslice.store.files import open_regular

_END_SIZE = 1024


def fingerprint(case: Case, root: str) -> dict[str, Any]:
    """By field, a JSON description of its files. It survives a move of the whole source."""
    return {
        name: {
            "files": _describe_field(source, root),
            "label": source.is_label,
            "classes": list(source.classes),
            **({} if case.frame is None else {"frame": case.frame}),
        }
        for name, source in case.fields.items()
    }


def source_bytes(fingerprints: list[dict[str, Any]]) -> int:
    """The size of the files in some fingerprints. Patients may share a file, which counts once."""
    sizes = {
        file.get("path") or file["digest"]: file["size"]
        for sources in fingerprints
        for field in sources.values()
        for file in field["files"]
    }
    return sum(sizes.values())


def _describe_field(source: FieldSource, root: str) -> list[dict[str, Any]]:
    entries = []
    for paths in field_files(source):
        files = [_describe(path, root) for path in paths]
        # A series has hundreds of files, and DICOM's file names are often identifiers.
        if len(files) > 2 or any(map(is_dicom, paths)):
            digest = hashlib.sha256(json.dumps(files).encode()).hexdigest()
            size = sum(file["size"] for file in files)
            files = [{"count": len(files), "size": size, "digest": digest[:32]}]
        entries += files
    return entries


def _describe(path: Path, root: str) -> dict[str, Any]:
    name = (path.relative_to(root) if path.is_relative_to(root) else path).as_posix()
    try:
        with os.fdopen(open_regular(path), "rb", buffering=0) as file:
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
