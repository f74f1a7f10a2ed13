"""`asyncslice info`."""

import json
from collections import Counter
from dataclasses import asdict
from typing import Annotated, Any

import numpy as np
import typer
from rich.console import Console
from rich.filesize import decimal
from rich.table import Table
from rich.text import Text

from asyncslice.checks import abridged, counted
from asyncslice.cli.terminal import StorageOptions, StoreArgument, echo, open_argument
from asyncslice.errors import printable
from asyncslice.spelling import names_by_value
from asyncslice.store.catalog import Catalog, StoreSettings
from asyncslice.store.records import PatientRecord
from asyncslice.store.store import Store
from asyncslice.store.tiles import OLD_CHUNKS

_LISTED_ROWS = 20
_LISTED_ABSENT = 3


def info(
    store: StoreArgument,
    as_json: Annotated[bool, typer.Option("--json", help="Print everything, as JSON.")] = False,
    every: Annotated[
        bool, typer.Option("--all", help=f"List every patient and class, not {_LISTED_ROWS}.")
    ] = False,
    storage_option: StorageOptions = None,
) -> None:
    """Describe patients, shapes, classes and size."""
    description = describe(open_argument(store, storage_option))
    if as_json:
        typer.echo(json.dumps(description, indent=2))
    else:
        _print(description, None if every else _LISTED_ROWS)


def describe(store: Store) -> dict[str, Any]:
    """Return what the catalog says of a store, as JSON values."""
    catalog, settings = store.catalog, store.catalog.settings
    records = list(catalog)
    patients = [_describe_patient(record) for record in records]
    return {
        "store": store.storage.location,
        "version": catalog.version,
        "source": settings.conversion.get("source"),
        "orient": settings.conversion.get("options", {}).get("orient"),
        "compression": settings.compression,
        "chunks": settings.conversion.get("options", {}).get("chunks", OLD_CHUNKS),
        "bytes": sum(patient["bytes"] for patient in patients),
        "unit": "mm",
        "planes": settings.planes,
        "slices": {plane: int(catalog.shapes[plane][:, 0].sum()) for plane in settings.planes},
        "fields": {
            name: {
                "label": name in settings.labels,
                "channels": len(records[0].fields[name].statistics),
                "channel_names": settings.channel_names.get(name, []),
                "ignore_value": settings.ignore_values.get(name),
                "one_hot": name in settings.one_hot,
                "unit": next(filter(None, (record.fields[name].unit for record in records)), None),
                "regions": settings.regions.get(name, {}),
                "dtypes": sorted({record.fields[name].dtype for record in records}),
                "range": catalog.ranges[name],
                "nonfinite": sum(
                    channel.nonfinite
                    for record in records
                    for channel in record.fields[name].statistics
                ),
            }
            for name in settings.fields
        },
        "classes": {name: _describe_classes(catalog, records, name) for name in settings.labels},
        "patients": patients,
    }


def _describe_patient(record: PatientRecord) -> dict[str, Any]:
    return {
        "id": record.id,
        "shape": record.geometry.shape,
        "spacing": record.geometry.spacing,
        "affine": record.geometry.affine,
        "bytes": sum(shard.size for shard in record.shards),
        "attributes": record.attributes,
        "labelled": record.labelled,
        "annotated": {name: record.annotated.get(name) for name in record.labels},
        "statistics": {
            name: [asdict(channel) for channel in field.statistics]
            for name, field in record.fields.items()
        },
    }


def _describe_classes(
    catalog: Catalog, records: list[PatientRecord], field: str
) -> list[dict[str, Any]]:
    names = _class_names(catalog.settings, field)
    totals: dict[str, Counter[int]] = {key: Counter() for key in ("patients", "slices", "voxels")}
    for record in records:
        counts = catalog.class_counts(record, field, catalog.settings.planes[0])
        totals["patients"].update(counts.present)
        places = np.unique(counts.classes, return_inverse=True)[1]
        for key, weights in ("slices", None), ("voxels", counts.voxels):
            sums = np.bincount(places, weights).astype(np.int64)
            totals[key].update(dict(zip(counts.present, sums.tolist(), strict=True)))
    whole = len([record for record in records if field not in record.annotated])
    masks = Counter(value for record in records for value in record.annotated.get(field, ()))
    # A class that is named but never occurs is worth seeing.
    ignore = catalog.settings.ignore_values.get(field)
    values = (totals["patients"].keys() | names.keys()) - {0, ignore}
    return [
        {"value": value, "name": names.get(value), "annotated": whole + masks[value]}
        | {key: totals[key][value] for key in totals}
        for value in sorted(values)
    ]


def _class_names(settings: StoreSettings, field: str) -> dict[int, str]:
    if field in settings.one_hot and field in settings.channel_names:
        channels = enumerate(settings.channel_names[field])
        return dict(
            enumerate((text for channel, text in channels if channel != settings.one_hot[field]), 1)
        )
    return names_by_value(settings.class_names.get(field, {}))


def _print(store: dict[str, Any], limit: int | None) -> None:
    patients = store["patients"]
    slices = ", ".join(counted(count, f"{plane} slice") for plane, count in store["slices"].items())
    echo(f"{store['store']}: {counted(len(patients), 'patient')}, {slices}")
    echo(f"Size     {decimal(store['bytes'])} ({store['compression']}, format {store['version']})")
    echo(f"Source   {store['source']}")
    echo(
        f"Shape    {_extent([patient['shape'] for patient in patients])} (orient {store['orient']})"
    )
    echo(f"Spacing  {_extent([patient['spacing'] for patient in patients])} mm")
    unlabelled = [patient["id"] for patient in patients if not patient["labelled"]]
    if store["classes"] and unlabelled:
        listed = abridged(unlabelled, limit or len(unlabelled))
        echo(f"Labels   none for {counted(len(unlabelled), 'patient')}: {listed}")
    fields = [
        [
            name,
            "one-hot labels" if field["one_hot"] else "label map" if field["label"] else "image",
            ", ".join(field["channel_names"]) or field["channels"],
            ", ".join(field["dtypes"]),
            "{:.6g} to {:.6g}".format(*field["range"])
            + (f" {field['unit']}" if field["unit"] else "")
            + (f", {field['nonfinite']:,} not finite" if field["nonfinite"] else "")
            + ("" if field["ignore_value"] is None else f", ignore value {field['ignore_value']}"),
        ]
        for name, field in store["fields"].items()
    ]
    _print_table(["field", "kind", "channels", "stored as", "values"], fields, None)
    counts = ["annotated", "patients", "slices", "voxels"]
    for name, classes in store["classes"].items():
        rows = [[row["value"], row["name"] or "", *map(row.get, counts)] for row in classes]
        _print_table([f"{name} class", "name", *counts], rows, limit)
        if regions := store["fields"][name]["regions"]:
            rows = [[region, ", ".join(map(str, values))] for region, values in regions.items()]
            _print_table([f"{name} region", "classes"], rows, limit)
    columns = ["patient", "shape", "spacing (mm)", "size"]
    rows = [
        [
            patient["id"],
            _extent([patient["shape"]]),
            _extent([patient["spacing"]]),
            decimal(patient["bytes"]),
        ]
        for patient in patients
    ]
    for name, classes in store["classes"].items():
        cells = [_not_annotated(patient["annotated"][name], classes, limit) for patient in patients]
        if any(cells):
            columns.append(f"not annotated in {name}")
            rows = [[*row, cell] for row, cell in zip(rows, cells, strict=True)]
    _print_table(columns, rows, limit)


def _not_annotated(
    annotated: tuple[int, ...] | None, classes: list[dict[str, Any]], limit: int | None
) -> str:
    if not annotated:
        return "" if annotated is None else "everything"
    absent = [row["name"] or str(row["value"]) for row in classes if row["value"] not in annotated]
    return abridged(absent, _LISTED_ABSENT if limit else len(absent))


def _print_table(columns: list[str], rows: list[list[Any]], limit: int | None) -> None:
    table = Table(box=None, pad_edge=False)
    for number, column in enumerate(columns):
        numeric = number and all(isinstance(row[number], int) for row in rows)
        table.add_column(
            Text(printable(column)), justify="right" if numeric else "left", overflow="fold"
        )
    for row in rows[:limit]:
        table.add_row(
            *(Text(f"{cell:,}" if isinstance(cell, int) else printable(cell)) for cell in row)
        )
    console = Console()
    console.line()
    console.print(table)
    if limit is not None and len(rows) > limit:
        echo(f"... and {len(rows) - limit:,} more (--all lists them)")


def _extent(rows: list[tuple[float, ...]]) -> str:
    """Return the range along each axis, such as "512 x 512 x 40-96"."""
    ranges = [(f"{min(values):.5g}", f"{max(values):.5g}") for values in zip(*rows, strict=True)]
    return " x ".join(low if low == high else f"{low}-{high}" for low, high in ranges)
