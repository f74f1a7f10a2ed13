"""Reading a CSV file however a spreadsheet saved it."""

import csv
import io
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, compress, islice
from pathlib import Path
from typing import NamedTuple

from asyncslice.discovery.columns import Cell, doubtful_point, stray_text, typed_column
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
_DELIMITER = re.compile(r"([,;\t|])")
_HEADER_SEARCH_ROWS = 1000
_BLOCK_CHARACTERS = 2**20
_BLOCK_ROWS = 256
# Characters that exports and web pages leave in a cell, and that nobody can see there.
_INVISIBLE = str.maketrans("\xa0\u202f", "  ", "\0\x1a\u200b\ufeff")


@dataclass(frozen=True)
class Table:
    """The text of a CSV file, column by column.

    Attributes:
        names: Of the columns, as `column_name` spells them.
        key: The position of the column of patient ids.
        cells: For each column, a stripped text per row.
        lines: Each row's line in the file.
        notes: The encoding, where the file is not Unicode.
    """

    path: Path
    names: list[str]
    key: int
    cells: list[list[str]]
    lines: list[int]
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

    def row(self, position: int) -> dict[str, Cell]:
        """Return one row's values, by column."""
        return {name: cells[position] for name, cells in self.columns.items()}


class _Header(NamedTuple):
    line: int
    names: list[str]
    delimiter: str


def read_typed_table(
    path: Path, size_limit: int = SIZE_LIMIT, id_column: str | None = None
) -> TypedTable:
    """Read a CSV file with a column of patient ids. Rows may share an id.

    Args:
        size_limit: In bytes. The limit on cells grows with it.
        id_column: The name of the column of ids, in any case. By default one of `ID_COLUMNS`.

    Raises:
        ConversionError: The file is no such table, or is past a limit.
    """
    table = read_table(path, size_limit, id_column)
    return type_columns(table, range(len(table.names)))


def type_columns(table: Table, positions: Sequence[int]) -> TypedTable:
    """Give types to the named columns among `positions`, for the rows that have an id."""
    ids = table.cells[table.key]
    warnings = []
    if without_id := [line for line, cell in zip(table.lines, ids, strict=True) if not cell]:
        more = f" and {len(without_id) - 1} more have" if without_id[1:] else " has"
        warnings.append(f"Left out of {table.path}: line {without_id[0]}{more} no patient id.")
    columns: dict[str, Sequence[Cell]] = {}
    uses = Counter(table.names)
    for position in positions:
        name = table.names[position]
        if position == table.key or not name:
            continue
        if uses[name] > 1:
            raise ConversionError(f"{table.path} has two columns named {name!r}. Rename one.")
        cells = list(compress(table.cells[position], ids))
        if table.path.name == "participants.tsv":
            # BIDS writes every missing value so, in columns of text too.
            cells = ["" if cell == "n/a" else cell for cell in cells]
        doubtful = doubtful_point(cells, chain.from_iterable(table.cells))
        columns[name] = [cell or None for cell in cells] if doubtful else typed_column(cells)
        if text := doubtful or stray_text(columns[name]):
            warnings.append(
                f"The column {name!r} of {table.path} stays text, since {text!r} is not plainly a "
                "number or a boolean like the others."
            )
    lines = list(compress(table.lines, ids))
    return TypedTable(list(filter(None, ids)), lines, columns, table.notes, warnings)


def read_table(path: Path, size_limit: int = SIZE_LIMIT, id_column: str | None = None) -> Table:
    """Read the text of a table whose header has a column of ids. Titles may stand above it."""
    if path.suffix.lower() in (".xlsx", ".xls", ".ods", ".numbers"):
        raise ConversionError(f"{path} is a workbook. Save its sheet as CSV, and use that.")
    notes: list[str] = []
    text = read_text(path, size_limit, notes)
    id_names = ID_COLUMNS if id_column is None else (column_name(id_column),)
    header = _find_header(path, text[:_BLOCK_CHARACTERS], id_names)
    _check_limits(path, text, header, CELL_LIMIT * max(size_limit // SIZE_LIMIT, 1))
    key = header.names.index(next(name for name in id_names if name in header.names))
    table = Table(path, header.names, key, [[] for _ in header.names], [], notes)
    rows = _data_rows(path, text, header, key)
    while block := dict(islice(rows, _BLOCK_ROWS)):
        table.lines.extend(block)
        for column, cells in zip(table.cells, zip(*block.values(), strict=True), strict=True):
            # Ids and classes repeat from row to row, and can share one string.
            shared = dict(zip(cells, cells, strict=True))
            column.extend(map(shared.__getitem__, cells))
    return table


def clean(cell: str) -> str:
    """Remove invisible characters and outer spaces from a text, and compose its accents."""
    return unicodedata.normalize("NFC", cell.translate(_INVISIBLE)).strip()


def column_name(cell: str) -> str:
    """Spell a column's name in lower case, with underscores for spaces."""
    return "_".join(clean(cell).lower().split())


def _find_header(path: Path, start: str, id_names: Sequence[str]) -> _Header:
    lines = list(islice(io.StringIO(start, newline=None), _HEADER_SEARCH_ROWS))
    if delimiter := _delimiter_beside_id(lines, id_names):
        for line, row in islice(_rows(path, start, delimiter), _HEADER_SEARCH_ROWS):
            names = list(map(column_name, row))
            if len(list(filter(None, names))) > 1 and not set(names).isdisjoint(id_names):
                return _Header(line, names, delimiter)
    line, first = next(((n, text) for n, text in enumerate(lines, 1) if text.strip()), (1, ""))
    if column_name(first) in id_names and not _DELIMITER.search(start):
        return _Header(line, [column_name(first)], ",")
    wanted = "patient, id, case or subject" if id_names is ID_COLUMNS else repr(id_names[0])
    raise ConversionError(
        f"{path} has no header row with a column named {wanted} beside other columns. Its first "
        f"line is {first.strip()[:80]!r}. Name the column of ids so."
    )


def _delimiter_beside_id(lines: list[str], id_names: Sequence[str]) -> str | None:
    """Return the mark that parts the name of the column of ids from its neighbour."""
    for line in lines:
        parts = _DELIMITER.split(line)
        names, marks = [column_name(part.replace('"', "")) for part in parts[::2]], parts[1::2]
        if len(list(filter(None, names))) > 1:
            for position, name in enumerate(names):
                if name in id_names:
                    return str(marks[max(position - 1, 0)])
    return None


def _check_limits(path: Path, text: str, header: _Header, cell_limit: int) -> None:
    lines, width = max(text.count("\n"), text.count("\r")), len(header.names)
    cells = max(lines * width, text.count(header.delimiter))
    if lines > ROW_LIMIT or width > COLUMN_LIMIT or cells > cell_limit:
        raise ConversionError(
            f"{path} has {lines:,} lines, {width:,} columns and {cells:,} cells. The limits are "
            f"{ROW_LIMIT:,} lines, {COLUMN_LIMIT:,} columns and {cell_limit:,} cells. Remove what "
            "is not needed."
        )


def _data_rows(path: Path, text: str, header: _Header, key: int) -> Iterator[tuple[int, list[str]]]:
    """Yield the line and cells of each row below the header, but for blanks and its repeats."""
    width, previous = len(header.names), 0
    id_name = header.names[key].replace("_", " ")
    for line, row in _rows(path, text, header.delimiter):
        spans_lines, previous = line > previous + 1, line
        if line <= header.line or not any(row):
            continue
        if len(row) != width:
            if any(row[width:]):
                raise ConversionError(
                    f"{path}, line {line}, has {len(row)} cells under {width} column names. "
                    "Put quotes around cells that contain the delimiter."
                )
            row = (row + [""] * width)[:width]
        may_be_header = row[key].lower().replace("_", " ") == id_name
        if may_be_header and list(map(column_name, row)) == header.names:
            continue
        # An open quote takes the rows below it into its cell, delimiters and all.
        if spans_lines and any(_holds_a_row(cell, header.delimiter, width) for cell in row):
            raise ConversionError(
                f"{path} has a cell that spans several rows, up to line {line}. Look for an "
                "unclosed quote above it."
            )
        yield line, row


def _holds_a_row(cell: str, delimiter: str, width: int) -> bool:
    """Tell swallowed rows from prose, which has a space after its commas."""
    lines = cell.split("\n")[1:]
    return any(
        line.count(delimiter) >= width - 1 and f"{delimiter} " not in line for line in lines
    ) or any(extension(part.strip()) for line in lines for part in line.split(delimiter))


def _rows(path: Path, text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    is_plain = text.isascii() and "\0" not in text and "\x1a" not in text
    tidy = str.strip if is_plain else clean
    lines = chain.from_iterable(_blocks(text))
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    try:
        for row in reader:
            yield reader.line_num, list(map(tidy, row))
    except csv.Error as error:
        raise ConversionError(
            f"{path}, line {reader.line_num}, is not CSV ({error}). Look for an unclosed quote."
        ) from error


def _blocks(text: str) -> Iterator[io.StringIO]:
    """Yield a text in blocks of whole lines, since a StringIO takes four bytes a character."""
    start = 0
    while start < len(text):
        end = text.find("\n", start + _BLOCK_CHARACTERS) + 1 or len(text)
        yield io.StringIO(text[start:end], newline=None)
        start = end
