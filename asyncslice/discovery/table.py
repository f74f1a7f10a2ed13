"""Reading a CSV file however a spreadsheet saved it."""

import csv
import io
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from asyncslice.discovery.columns import Cell, stray_text, typed_column
from asyncslice.discovery.text import read_text
from asyncslice.errors import ConversionError
from asyncslice.formats.names import extension

SIZE_LIMIT = 64 * 2**20
CELL_LIMIT = 10_000_000
ROW_LIMIT = 2_000_000
COLUMN_LIMIT = 20_000
ID_COLUMNS = (
    *("patient", "id", "case", "subject"),
    *(
        name + tail
        for name in ("patient", "case", "subject", "participant", "image")
        for tail in ("_id", "id", "-id")
    ),
)
_DELIMITERS = ",;\t|"
_HEADER_SEARCH_ROWS = 1000
_HEADER_SEARCH_CHARACTERS = 2**20
# Characters that exports and web pages leave in a cell, and that nobody can see there.
_INVISIBLE = str.maketrans("\xa0\u202f", "  ", "\0\x1a\u200b\ufeff")


@dataclass(frozen=True)
class Table:
    """The rows below a header.

    Attributes:
        columns: Names in lower case, with underscores for spaces.
        key: The position of the column of patient ids.
        rows: By line number, one stripped text per column.
        notes: The encoding, where the file is not Unicode.
    """

    path: Path
    columns: list[str]
    key: int
    rows: dict[int, list[str]]
    notes: list[str]


@dataclass(frozen=True)
class TypedTable:
    """A table of patient ids and typed columns, each with one value per row.

    Attributes:
        lines: Each row's line in the file.
        warnings: Columns of numbers that stay text, and rows without an id.
    """

    patients: list[str]
    lines: list[int]
    columns: dict[str, Sequence[Cell]]
    notes: list[str]
    warnings: list[str]


def read_typed_table(path: Path) -> TypedTable:
    """Read a CSV with a column of patient ids. Rows may share an id.

    Raises:
        ConversionError: The file is no such table, or is past a limit.
    """
    table = read_table(path)
    return type_columns(table, range(len(table.columns)))


def type_columns(table: Table, positions: Sequence[int]) -> TypedTable:
    """The named columns among `positions`, for the rows that have an id."""
    rows = {line: row for line, row in table.rows.items() if row[table.key]}
    warnings = []
    if idle := [line for line in table.rows if line not in rows]:
        more = f" and {len(idle) - 1} more have" if idle[1:] else " has"
        warnings.append(f"Left out of {table.path}: line {idle[0]}{more} no patient id.")
    columns, uses = {}, Counter(table.columns)
    for position in positions:
        name = table.columns[position]
        if position == table.key or not name:
            continue
        if uses[name] > 1:
            raise ConversionError(f"{table.path} has two columns named {name!r}. Rename one.")
        cells = [row[position] for row in rows.values()]
        if table.path.name == "participants.tsv":
            # BIDS writes every missing value so, in columns of text too.
            cells = ["" if cell == "n/a" else cell for cell in cells]
        columns[name] = typed_column(cells)
        if text := stray_text(columns[name]):
            warnings.append(
                f"The column {name!r} of {table.path} stays text, since {text!r} is not plainly a "
                "number or a boolean like the others."
            )
    patients = [row[table.key] for row in rows.values()]
    return TypedTable(patients, list(rows), columns, table.notes, warnings)


def read_table(path: Path) -> Table:
    """Read the table whose header has one of `ID_COLUMNS`, the earlier ones preferred."""
    if path.suffix.lower() in (".xlsx", ".xls", ".ods", ".numbers"):
        raise ConversionError(f"{path} is a workbook. Save its sheet as CSV, and use that.")
    notes: list[str] = []
    text = read_text(path, SIZE_LIMIT, notes)
    start, columns, delimiter = _find_header(path, text)
    lines = max(text.count("\n"), text.count("\r"))
    cells = max(lines * len(columns), text.count(delimiter))
    if lines > ROW_LIMIT or len(columns) > COLUMN_LIMIT or cells > CELL_LIMIT:
        raise ConversionError(
            f"{path} has {lines:,} lines, {len(columns):,} columns and {cells:,} cells. The limits "
            f"are {ROW_LIMIT:,} lines, {COLUMN_LIMIT:,} columns and {CELL_LIMIT:,} cells. Remove "
            "what is not needed."
        )
    key = columns.index(next(name for name in ID_COLUMNS if name in columns))
    rows, width = {}, len(columns)
    for line, row in _rows(path, text, delimiter):
        if line <= start or not any(row):
            continue
        if any(row[width:]):
            raise ConversionError(
                f"{path}, line {line}, has {len(row)} cells under {width} column names. "
                "Put quotes around cells that contain the delimiter."
            )
        if len(row) != width:
            row = (row + [""] * width)[:width]
        if _column_name(row[key]) == columns[key] and list(map(_column_name, row)) == columns:
            continue
        # An open quote takes the rows below it into its cell, delimiters and all.
        if "\n" in "".join(row) and any(_holds_a_row(cell, delimiter, width) for cell in row):
            raise ConversionError(
                f"{path} has a cell that spans several rows, up to line {line}. Look for an "
                "unclosed quote above it."
            )
        rows[line] = row
    return Table(path, columns, key, rows, notes)


def _holds_a_row(cell: str, delimiter: str, width: int) -> bool:
    """Prose has a space after its commas, and the rows of a table seldom do."""
    lines = cell.split("\n")[1:]
    return any(
        line.count(delimiter) >= width - 1 and f"{delimiter} " not in line for line in lines
    ) or any(extension(part.strip()) for line in lines for part in line.split(delimiter))


def _find_header(path: Path, text: str) -> tuple[int, list[str], str]:
    """The header's line, its names and the delimiter. Titles may stand above it."""
    headers = []
    for delimiter in _DELIMITERS:
        rows = _rows(path, text[:_HEADER_SEARCH_CHARACTERS], delimiter)
        try:
            for line, row in islice(rows, _HEADER_SEARCH_ROWS):
                names = list(map(_column_name, row))
                if sum(map(bool, names)) > 1 and not set(names).isdisjoint(ID_COLUMNS):
                    headers.append((line, names, delimiter))
                    break
        except ConversionError:
            continue  # The wrong delimiter can make one overlong cell of a line.
    if not headers:
        first = text.lstrip()[:80].partition("\n")[0].strip()
        if _column_name(first) in ID_COLUMNS and not any(mark in text for mark in _DELIMITERS):
            return text[: text.index(first)].count("\n") + 1, [_column_name(first)], ","
        raise ConversionError(
            f"{path} has no header row with a column named patient, id, case or subject beside "
            f"other columns. Its first line is {first!r}. Name the column of ids so."
        )
    return min(headers, key=lambda header: (header[0], -len(header[1])))


def _rows(path: Path, text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    is_plain = text.isascii() and "\0" not in text and "\x1a" not in text
    tidy = str.strip if is_plain else clean
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    try:
        for row in reader:
            yield reader.line_num, list(map(tidy, row))
    except csv.Error as error:
        raise ConversionError(
            f"{path}, line {reader.line_num}, is not CSV ({error}). Look for an unclosed quote."
        ) from error


def clean(cell: str) -> str:
    """Text without invisible characters and outer spaces, and with its accents composed."""
    return unicodedata.normalize("NFC", cell.translate(_INVISIBLE)).strip()


def _column_name(cell: str) -> str:
    return "_".join(cell.lower().split())
