"""The headers of NRRD and MetaImage: lines of text, before the voxels or in a file of their own."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

from asyncslice.errors import ConversionError
from asyncslice.formats.refusals import invalid_header
from asyncslice.formats.stream import HEADER_LIMIT


class TextHeader(NamedTuple):
    """A header's fields. Its data lies in `data_path`, from the byte `start` on."""

    fields: dict[str, Any]
    data_path: Path
    start: int = 0


def header_lines(path: Path, file: IO[bytes]) -> Iterator[str]:
    """An open file's lines from the first on. The caller stops where its header ends."""
    file.seek(0)
    while line := file.readline(HEADER_LIMIT):
        if file.tell() > HEADER_LIMIT:
            raise ConversionError(
                f"{path} has a header of more than {HEADER_LIMIT // 2**20} MiB, which is the "
                "limit. Save the scan anew."
            )
        yield os.fsdecode(line)


def detached_file(path: Path, name: str) -> Path:
    """The data file that the header at `path` names."""
    if re.match(r"LIST\b|.*%\d*d.* \d+ \d+", name):
        raise ConversionError(
            f"{path} spreads its voxels over several data files, which is not supported. Save it "
            "as one file."
        )
    if "\0" in name:
        raise invalid_header(path, f"the data file {name!r}")
    return path.parent / name
