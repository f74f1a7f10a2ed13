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

from asyncslice.cli.terminal import StorageOptions, StoreArgument, counted, open_argument
from asyncslice.store.catalog import Catalog
from asyncslice.store.records import PatientRecord
from asyncslice.store.store import Store

_LISTED_ROWS = 20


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
    """What the catalog says of a store, as JSON values."""
    catalog, settings = store.catalog, store.catalog.settings
    records = list(catalog)
    patients = [_describe_patient(record) for record in records]
    return {
        "store": store.storage.location,
        "source": settings.conversion.get("source"),
        "orient": settings.conversion.get("options", {}).get("orient"),
        "compression": settings.compression,
        "bytes": sum(patient["bytes"] for patient in patients),
        "planes": settings.planes,
        "slices": {plane: int(catalog.shapes[plane][:, 0].sum()) for plane in settings.planes},
        "fields": {
            name: {
                "label": name in settings.labels,
                "channels": len(records[0].fields[name].statistics),
                "channel_names": settings.channel_names.get(name, []),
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
        "statistics": {
            name: [asdict(channel) for channel in field.statistics]
            for name, field in record.fields.items()
        },
    }


def _describe_classes(
    catalog: Catalog, records: list[PatientRecord], field: str
) -> list[dict[str, Any]]:
    names = catalog.settings.class_names.get(field, {})
    totals: dict[str, Counter[int]] = {key: Counter() for key in ("patients", "slices", "voxels")}
    for record in records:
        counts = catalog.class_counts(record, field, catalog.settings.planes[0])
        totals["patients"].update(counts.present)
        places = np.unique(counts.classes, return_inverse=True)[1]
        for key, weights in ("slices", None), ("voxels", counts.voxels):
            sums = np.bincount(places, weights).astype(np.int64)
            totals[key].update(dict(zip(counts.present, sums.tolist(), strict=True)))
    # A class that is named but never occurs is worth seeing.
    values = sorted((totals["patients"].keys() | map(int, names)) - {0})
    return [
        {"value": value, "name": names.get(str(value))}
        | {key: totals[key][value] for key in totals}
        for value in values
    ]


def _print(store: dict[str, Any], limit: int | None) -> None:
    patients = store["patients"]
    slices = ", ".join(counted(count, f"{plane} slice") for plane, count in store["slices"].items())
    typer.echo(f"{store['store']}: {counted(len(patients), 'patient')}, {slices}")
    typer.echo(f"Size     {decimal(store['bytes'])} ({store['compression']})")
    typer.echo(f"Source   {store['source']}")
    typer.echo(f"Shape    {_extent([p['shape'] for p in patients])} (orient {store['orient']})")
    typer.echo(f"Spacing  {_extent([p['spacing'] for p in patients])}")
    fields = [
        [
            name,
            "label map" if field["label"] else "image",
            ", ".join(field["channel_names"]) or field["channels"],
            ", ".join(field["dtypes"]),
            "{:.6g} to {:.6g}".format(*field["range"])
            + (f", {field['nonfinite']:,} not finite" if field["nonfinite"] else ""),
        ]
        for name, field in store["fields"].items()
    ]
    _print_table(["field", "kind", "channels", "stored as", "values"], fields, None)
    for name, classes in store["classes"].items():
        rows = [
            [row["value"], row["name"] or "", row["patients"], row["slices"], row["voxels"]]
            for row in classes
        ]
        _print_table([f"{name} class", "name", "patients", "slices", "voxels"], rows, limit)
    rows = [
        [p["id"], _extent([p["shape"]]), _extent([p["spacing"]]), decimal(p["bytes"])]
        for p in patients
    ]
    _print_table(["patient", "shape", "spacing", "size"], rows, limit)


def _print_table(columns: list[str], rows: list[list[Any]], limit: int | None) -> None:
    table = Table(box=None, pad_edge=False)
    for number, column in enumerate(columns):
        numeric = number and all(isinstance(row[number], int) for row in rows)
        table.add_column(Text(column), justify="right" if numeric else "left", overflow="fold")
    for row in rows[:limit]:
        table.add_row(*(Text(f"{cell:,}" if isinstance(cell, int) else cell) for cell in row))
    console = Console()
    console.line()
    console.print(table)
    if limit is not None and len(rows) > limit:
        typer.echo(f"... and {len(rows) - limit:,} more (--all lists them)")


def _extent(rows: list[tuple[float, ...]]) -> str:
    """The range along each axis, such as "512 x 512 x 40-96"."""
    ranges = [(f"{min(values):.5g}", f"{max(values):.5g}") for values in zip(*rows, strict=True)]
    return " x ".join(low if low == high else f"{low}-{high}" for low, high in ranges)
