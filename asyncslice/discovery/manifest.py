"""A CSV manifest: a row per patient, a column of paths per field, and any attributes."""

from collections import defaultdict
from pathlib import Path

from asyncslice.discovery.accounting import warn_of_unlisted
from asyncslice.discovery.listed_paths import add_listed, locate, names_scans, names_unreadable
from asyncslice.discovery.pairing import Pairing
from asyncslice.discovery.table import Table, read_table, type_columns
from asyncslice.errors import ConversionError

_SHOWN_LINES = 5


def read_manifest(path: Path) -> Pairing:
    """Pair the files that a manifest lists. Columns of one name are the channels of one field."""
    table = read_table(path)
    pairing = Pairing(path.parent, "a CSV manifest")
    fields, attributes = _classify_columns(table, pairing)
    for line, row in table.rows.items():
        if not row[table.key] and any(row[column] for column in fields):
            raise ConversionError(f"{path}, line {line}, has paths but no patient id. Add one.")
    typed = type_columns(table, attributes)
    pairing.notes += typed.notes
    pairing.warnings += typed.warnings
    for column in fields:
        pairing.expect(table.columns[column], f"a path in {path.name}", str(column))
    positions = defaultdict(list)
    for position, patient in enumerate(typed.patients):
        positions[patient].append(position)
    for patient, (first, *others) in positions.items():
        pairing.attributes[patient] = {name: cells[first] for name, cells in typed.columns.items()}
        _add_row(pairing, table, typed.lines[first], fields)
        if others:
            lines = " and ".join(str(typed.lines[row]) for row in [first, *others][:_SHOWN_LINES])
            more = f" and {len(others) + 1 - _SHOWN_LINES} more" * (len(others) >= _SHOWN_LINES)
            pairing.failures[patient] = (
                f"Duplicate id on lines {lines}{more} of {path}. Give each scan an id of its own, "
                "and name the person in another column."
            )
            cells = {table.rows[typed.lines[row]][column] for row in others for column in fields}
            pairing.accounted.update(locate(path.parent, cell) for cell in cells if cell)
    warn_of_unlisted(pairing, path)
    return pairing


def _add_row(pairing: Pairing, table: Table, line: int, fields: list[int]) -> None:
    row = table.rows[line]
    patient, where = row[table.key], f"{table.path}, line {line}, column"
    for column in fields:
        name = table.columns[column]
        if row[column].lower() in ("", "na", "n/a", "nan", "none", "null", "#n/a", "-"):
            pairing.leave_empty(patient, name, f"{where} {name!r}: the path is missing.")
        else:
            add_listed(pairing, patient, name, str(column), row[column], f"{where} {name!r}")


def _classify_columns(table: Table, pairing: Pairing) -> tuple[list[int], list[int]]:
    """The positions of the columns of paths, and of the attributes."""
    fields: list[int] = []
    attributes: list[int] = []
    path = table.path
    for column, name in enumerate(table.columns):
        cells = [row[column] for row in table.rows.values() if row[column]]
        if column == table.key:
            continue
        if names_scans(path.parent, cells):
            if not name:
                raise ConversionError(
                    f"Column {column + 1} of {path} has paths but no name. Name it."
                )
            fields.append(column)
        elif example := names_unreadable(name, cells):
            pairing.warnings.append(
                f"The column {name!r} of {path} is left out, since files such as {example} are in "
                "a format that cannot be read. To have it as a field, convert them to NIfTI."
            )
            pairing.accounted.update(path.parent / cell for cell in cells)
        else:
            attributes.append(column)
    if not fields:
        raise ConversionError(
            f"{path} lists no scans: none of its columns ({', '.join(table.columns[:20])}) has "
            "paths of scans that can be read. Add a column of paths, such as `image`. To join a "
            "table to a folder's patients, convert the folder with --attributes."
        )
    return fields, attributes
