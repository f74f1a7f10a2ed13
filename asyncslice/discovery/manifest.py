"""A CSV manifest: a row per patient, a column of paths per field, and any attributes."""

from collections import defaultdict
from pathlib import Path

from asyncslice.checks import abridged
from asyncslice.discovery.listed_paths import add_listed, is_left_out, names_scans
from asyncslice.discovery.pairing import Pairing
from asyncslice.discovery.table import Table, read_table, type_columns
from asyncslice.errors import ConversionError

_SHOWN_LINES = 5
_NO_PATH = ("", "na", "n/a", "nan", "none", "null", "#n/a", "-")


def read_manifest(path: Path) -> Pairing:
    """Pair the files that a manifest lists. Columns of one name are the channels of one field."""
    table = read_table(path)
    pairing = Pairing(path.parent, "a CSV manifest")
    fields: dict[str, list[list[str]]] = defaultdict(list)
    attributes = []
    for column, name in enumerate(table.names):
        texts = list(filter(None, table.cells[column]))
        if column == table.key:
            continue
        if names_scans(path.parent, texts):
            if not name:
                raise ConversionError(
                    f"Column {column + 1} of {path} has paths but no name. Name it."
                )
            fields[name].append(table.cells[column])
        elif not is_left_out(pairing, name, texts, f"column {name!r} of {path}"):
            attributes.append(column)
    if not fields:
        raise ConversionError(
            f"{path} lists no scans: none of its columns ({', '.join(table.names[:20])}) has "
            "paths of scans that can be read. Add a column of paths, such as `image`. To join a "
            "table to a folder's patients, convert the folder with --attributes."
        )
    typed = type_columns(table, attributes)
    pairing.notes += typed.notes
    pairing.warnings += typed.warnings
    pairing.attributes = {patient: typed.row(row) for row, patient in enumerate(typed.patients)}
    _add_rows(pairing, table, fields)
    return pairing


def _add_rows(pairing: Pairing, table: Table, fields: dict[str, list[list[str]]]) -> None:
    """Give each patient the paths in its row. `fields` has the cells of each channel."""
    lines = defaultdict(list)
    for row, (patient, line) in enumerate(zip(table.cells[table.key], table.lines, strict=True)):
        lines[patient].append(line)
        for name, channels in fields.items():
            texts = ["" if cells[row].lower() in _NO_PATH else cells[row] for cells in channels]
            where = f"{table.path}, line {line}"
            if patient:
                add_listed(pairing, patient, name, texts, f"{where}, column {name!r}")
            elif any(cells[row] for cells in channels):
                raise ConversionError(f"{where}, has paths but no patient id. Add one.")
    for patient, own in lines.items():
        if patient and len(own) > 1:
            pairing.failures[patient] = (
                f"Duplicate id on lines {abridged(own, _SHOWN_LINES)} of {table.path}. Give each "
                "scan an id of its own, and name the person in a column `subject`."
            )
