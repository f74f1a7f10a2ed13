"""Telling whether a patient's source files have changed, without reading them through.

File names often hold record numbers, so a store keeps only a digest of each field's files.
"""

import hashlib
import json
import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from google_crc32c import value as crc32c

from asyncslice.alignment import field_files
from asyncslice.discovery import Case, FieldSource
from asyncslice.formats.names import is_dicom
from asyncslice.store.records import PatientRecord
from asyncslice.store.storage import open_regular

# By field, a JSON description of a patient's files and of how they were read.
Fingerprint = dict[str, Any]
# Raise this when the same files come to give other voxels. See `earlier_rules`.
RULES = 2
_END_SIZE = 1024


def fingerprint(case: Case, root: str) -> Fingerprint:
    """Describe a patient's files in a way that survives a move of the whole source."""
    return {
        name: {
            **_summarise(_describe_field(source, root)),
            "label": source.is_label,
            "classes": list(source.classes),
            **({} if case.frame is None else {"frame": case.frame}),
            "rules": RULES,
        }
        for name, source in case.fields.items()
    }


def without_file_names(record: PatientRecord) -> PatientRecord:
    """Bring a fingerprint of store version 1 or 2, which lists the files, into today's form."""
    sources = {
        name: _summarise(field["files"]) | {key: field[key] for key in field if key != "files"}
        for name, field in record.sources.items()
        if "files" in field
    }
    return replace(record, sources=record.sources | sources)


def same_files(stored: Fingerprint, now: Fingerprint) -> bool:
    """Tell whether each field of `now` has the files that it had, in the same role."""
    return all(
        stored.get(name, {}).get(key) == field.get(key)
        for name, field in now.items()
        for key in ("digest", "label", "frame")
    )


def has_earlier_rules(sources: Fingerprint) -> bool:
    """Tell whether a patient was converted by a release that read some files differently."""
    return any(field.get("rules") != RULES for field in sources.values())


def source_bytes(fingerprints: Iterable[Fingerprint]) -> int:
    """Return the size of the patients' files. Those that several patients share count once."""
    fields = (field for sources in fingerprints for field in sources.values())
    return sum({field["digest"]: field["size"] for field in fields}.values())


def _summarise(files: list[dict[str, Any]]) -> dict[str, Any]:
    digest = hashlib.sha256(json.dumps(files).encode()).hexdigest()
    return {"size": sum(file["size"] for file in files), "digest": digest[:32]}


def _describe_field(source: FieldSource, root: str) -> list[dict[str, Any]]:
    """List a field's files just as older stores do, whose lists must give the same digest."""
    entries = []
    for paths in field_files(source):
        files = [_describe(path, root) for path in paths]
        if len(files) > 2 or any(map(is_dicom, paths)):
            files = [{"count": len(files), **_summarise(files)}]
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
