"""Reading a CSV file however a spreadsheet saved it."""

import codecs
import csv
import io
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from asyncslice.errors import ConversionError

_DELIMITERS = ",;\t|"
_CODE_PAGES = [
    *("cp1252", "cp1250", "cp1251", "cp1253", "cp1254", "cp1255", "cp1256", "cp1257"),
    *("cp932", "gbk", "cp949", "cp950", "mac_roman"),
]
# Characters that exports and web pages leave in a cell, and that nobody can see there.
_INVISIBLE = str.maketrans("\xa0\u202f", "  ", "\0\x1a\u200b\ufeff")


@dataclass(frozen=True)
class Table:
    """The rows below a header.

    Attributes:
        columns: Names in lower case, with underscores for spaces.
        key: The position of the column by which the header was found.
        rows: By line number, one stripped text per column.
        guessed_encoding: The code page, where the file is not Unicode.
    """

    columns: list[str]
    key: int
    rows: dict[int, list[str]]
    guessed_encoding: str | None


def read_table(path: Path, keys: Sequence[str], confirms: Callable[[str], bool]) -> Table:
    """Read the table whose header has one of the `keys`, the earlier ones preferred.

    Args:
        confirms: Whether a cell is known to be spelled rightly. It tells code pages apart.
    """
    try:
        data = path.read_bytes()
    except OSError as error:
        raise ConversionError(f"{path} cannot be read: {error.strerror}.") from error

    def confirmed_cells(table: Table) -> int:
        return sum(
            confirms(cell) for row in table.rows.values() for cell in row if not cell.isascii()
        )

    text = decode_unicode(data)
    if text is not None:
        return _parse(path, text, keys, None)
    tables = [_parse(path, data.decode(page), keys, page) for page in _likely_code_pages(data)]
    if not tables:
        raise ConversionError(f"{path} is not text in a known encoding. Save it as CSV UTF-8.")
    return max(tables, key=confirmed_cells)


def decode_unicode(data: bytes) -> str | None:
    """The text in UTF-8, UTF-16 or UTF-32, with or without a byte order mark; or else None."""
    encoding = "utf-8-sig"
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        encoding = "utf-32"
    elif data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    elif b"\0" in data[:64]:
        encoding = "utf-16-be" if data[::2].count(0) > data[1::2].count(0) else "utf-16-le"
    try:
        return data.decode(encoding)
    except UnicodeDecodeError:
        return None


def _likely_code_pages(data: bytes) -> list[str]:
    from charset_normalizer import from_bytes  # Slow to import, and seldom needed.

    matches = from_bytes(data, cp_isolation=_CODE_PAGES, threshold=1.0)
    noise = {page: match.chaos for match in matches for page in match.could_be_from_charset}
    # A few names are too little for a guess at the language, so the commoner page wins a near tie.
    return sorted((page for page in _CODE_PAGES if page in noise), key=lambda p: noise[p] > 0.1)


def _parse(path: Path, text: str, keys: Sequence[str], encoding: str | None) -> Table:
    readings = [_split(path, text, delimiter) for delimiter in _DELIMITERS]
    headers = [
        (line, [_column_name(cell) for cell in row], rows)
        for rows in readings
        for line, row in rows.items()
        if sum(map(bool, row)) > 1 and any(_column_name(cell) in keys for cell in row)
    ]
    if not headers:
        first = text.strip().partition("\n")[0].strip()[:80]
        raise ConversionError(
            f"{path} has no header row with a column named {', '.join(keys[:3])} or {keys[3]} "
            f"beside columns of paths. Its first line is {first!r}. Add one such as "
            "`patient,image,label`."
        )
    start, columns, rows = min(headers, key=lambda header: (header[0], -len(header[1])))
    body = {}
    for line, row in rows.items():
        if line <= start or not any(row) or [_column_name(cell) for cell in row] == columns:
            continue
        if any(row[len(columns) :]):
            raise ConversionError(
                f"{path}, line {line}, has {len(row)} cells under {len(columns)} column names. "
                "Put quotes around cells that contain the delimiter."
            )
        body[line] = (row + [""] * len(columns))[: len(columns)]
    return Table(
        columns, columns.index(next(key for key in keys if key in columns)), body, encoding
    )


def _split(path: Path, text: str, delimiter: str) -> dict[int, list[str]]:
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    rows = {}
    try:
        for row in reader:
            rows[reader.line_num] = [_clean(cell) for cell in row]
    except csv.Error as error:
        raise ConversionError(
            f"{path}, line {reader.line_num}, is not CSV ({error}). Look for an unclosed quote."
        ) from error
    return rows


def _clean(cell: str) -> str:
    return unicodedata.normalize("NFC", cell.translate(_INVISIBLE)).strip()


def _column_name(cell: str) -> str:
    return "_".join(cell.lower().split())
