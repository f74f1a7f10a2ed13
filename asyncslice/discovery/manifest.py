"""A CSV manifest: a row per patient, a column of paths per field, and any attributes."""

import re
import unicodedata
from collections import defaultdict
from pathlib import Path, PureWindowsPath

from asyncslice.discovery.cases import Pairing
from asyncslice.discovery.columns import stray_text, typed_column
from asyncslice.discovery.names import is_other_format, unwrapped
from asyncslice.discovery.table import Table, read_table
from asyncslice.errors import ConversionError
from asyncslice.formats.nifti.names import extension

_ID_COLUMNS = (
    *("patient", "id", "case", "subject"),
    *(name + tail for name in ("patient", "case", "subject") for tail in ("_id", "id", "-id")),
)
_SWALLOWED_ROW = re.compile(r"\n.*\.(nii|hdr|img)\b", re.IGNORECASE)


def read_manifest(path: Path) -> Pairing:
    """Pair the files that a manifest lists. Columns of one name are the channels of one field."""
    folder = path.parent
    table = read_table(path, _ID_COLUMNS, lambda cell: _is_file(_locate(folder, cell)))
    pairing = Pairing(folder, "a CSV manifest")
    if table.guessed_encoding:
        pairing.notes.append(
            f"{path} is not Unicode and was read as {table.guessed_encoding}. If its accents come "
            "out wrong, save it as CSV UTF-8."
        )
    fields, attributes = _classify_columns(path, table)
    for column in fields:
        pairing.expect(table.columns[column], f"a path in {path.name}", str(column))
    rows = _patient_rows(path, table, fields, pairing)
    values = {
        table.columns[column]: typed_column([row[column] for row in rows.values()])
        for column in attributes
    }
    for name, cells in values.items():
        if any(isinstance(cell, str) and is_other_format(cell) for cell in cells):
            pairing.notes.append(
                f"The column {name!r} of {path} is kept as text, since its files are not NIfTI. To "
                "have it as a field, convert them to NIfTI."
            )
        elif text := stray_text(cells):
            pairing.notes.append(
                f"The column {name!r} of {path} stays text, since {text!r} is not plainly a number."
            )
    lines = defaultdict(list)
    for index, (line, row) in enumerate(rows.items()):
        patient = row[table.key]
        lines[patient].append(str(line))
        pairing.attributes[patient] = {name: cells[index] for name, cells in values.items()}
        for column in fields:
            name, file = table.columns[column], _locate(folder, row[column])
            if row[column] and _is_file(file):
                pairing.add(patient, name, file, str(column))
            else:
                problem = _explain_cell(row[column], file)
                pairing.failures[patient] = f"{path}, line {line}, column {name!r}: {problem}"
        if len(lines[patient]) > 1:
            pairing.failures[patient] = (
                f"Duplicate id on lines {' and '.join(lines[patient])} of {path}. Give each scan "
                "an id of its own, and name the person in another column."
            )
    return pairing


def _classify_columns(path: Path, table: Table) -> tuple[list[int], list[int]]:
    """The positions of the columns of paths, and of the attributes."""
    fields: list[int] = []
    attributes: list[int] = []
    for column, name in enumerate(table.columns):
        cells = [row[column] for row in table.rows.values() if row[column]]
        scans = sum(bool(extension(cell)) for cell in cells)
        if column == table.key or not (name or scans):
            continue
        if not name:
            raise ConversionError(f"Column {column + 1} of {path} has paths but no name. Name it.")
        if not scans and table.columns.count(name) > 1:
            raise ConversionError(f"{path} has two columns named {name!r}. Rename one.")
        (fields if scans else attributes).append(column)
    if not fields:
        raise ConversionError(
            f"{path} lists no scans: none of its columns ({', '.join(table.columns)}) has paths "
            "that end in .nii, .nii.gz, .hdr or .img. Add a column of paths, such as `image`."
        )
    return fields, attributes


def _patient_rows(
    path: Path, table: Table, fields: list[int], pairing: Pairing
) -> dict[int, list[str]]:
    rows = {}
    for line, row in table.rows.items():
        if any(map(_SWALLOWED_ROW.search, row)):
            raise ConversionError(
                f"{path} has a cell that spans several rows, up to line {line}. Look for an "
                "unclosed quote above it."
            )
        if row[table.key]:
            rows[line] = row
        elif any(row[column] for column in fields):
            raise ConversionError(f"{path}, line {line}, has paths but no patient id. Add one.")
        else:
            pairing.notes.append(f"Line {line} of {path} has no id and no paths, and is left out.")
    return rows


def _locate(folder: Path, cell: str) -> Path:
    text = cell.replace("\\", "/")
    if text.startswith("~/"):
        return Path(text).expanduser()
    # Files that came from a Mac spell accents as separate characters.
    decomposed = folder / unicodedata.normalize("NFD", text)
    return decomposed if not _is_file(folder / text) and _is_file(decomposed) else folder / text


def _is_file(path: Path) -> bool:
    try:
        return unwrapped(path).is_file()
    except OSError:
        return False


def _explain_cell(cell: str, file: Path) -> str:
    if not cell:
        return "the path is missing. Fill it in, or remove the row."
    if PureWindowsPath(cell).drive:
        return f"{cell} does not exist on this machine. Make the paths relative to the CSV."
    return f"{file} does not exist. Paths are relative to the CSV's folder."
