"""`asyncslice preview`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from asyncslice.cli.montage import Tile, draw_montage, make_upright
from asyncslice.cli.terminal import StorageOptions, StoreArgument, counted, open_argument
from asyncslice.conversion.summary import abridged
from asyncslice.errors import AsyncSliceError, UsageError
from asyncslice.grid import Array
from asyncslice.store.records import PatientRecord
from asyncslice.store.store import Store

_PATIENTS = 4


def preview(
    store: StoreArgument,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE", help="The PNG to write.")
    ] = Path("preview.png"),
    patient: Annotated[
        list[str] | None,
        typer.Option(
            metavar="ID",
            help=f"A patient to show. May be repeated. By default, {_PATIENTS} across the store.",
        ),
    ] = None,
    slices: Annotated[
        int, typer.Option(min=1, max=32, metavar="N", help="Slices per patient.")
    ] = 4,
    plane: Annotated[
        str | None, typer.Option("--plane", metavar="PLANE", help="A stored plane.")
    ] = None,
    field: Annotated[str | None, typer.Option(metavar="NAME", help="The image to show.")] = None,
    channel: Annotated[int, typer.Option(min=0, metavar="N", help="Its channel.")] = 0,
    label: Annotated[
        str | None, typer.Option(metavar="NAME", help="The label map to overlay, or none.")
    ] = None,
    window: Annotated[
        tuple[float, float] | None,
        typer.Option(
            metavar="LOW HIGH",
            help="The values shown as black and white. The default is each volume's 0.5th and "
            "99.5th percentile.",
        ),
    ] = None,
    storage_option: StorageOptions = None,
) -> None:
    """Draw slices with their labels as a PNG."""
    opened = open_argument(store, storage_option)
    catalog, settings = opened.catalog, opened.catalog.settings
    plane = _choose("plane", plane, settings.planes)
    field = _choose("field", field, settings.fields)
    label = _choose("label", label, [*settings.labels, "none"])
    ids = [_choose("patient", name, catalog.patients) for name in patient or []]
    numbers = [catalog.patients.index(name) for name in ids] or _spread(
        range(len(catalog)), _PATIENTS
    )
    records = [catalog.record(number) for number in numbers]
    if channel >= (channels := len(records[0].fields[field].statistics)):
        raise UsageError(
            f"--channel counts from 0, and {field!r} has {counted(channels, 'channel')}."
        )
    if window and not window[0] < window[1]:
        raise UsageError(f"--window takes LOW and then a greater HIGH; got {window}.")

    rows = []
    for record in records:
        statistics = record.fields[field].statistics[channel]
        low, high = window or (statistics.low, statistics.high)
        if low == high:
            low, high = statistics.min, statistics.max
        row = []
        for position in _positions(record, plane, label, slices):
            grey = _grey(_read(opened, record, field, plane, position)[channel], low, high)
            classes = np.zeros(grey.shape, np.int64)
            if label in record.labels:
                classes = _merge_channels(_read(opened, record, label, plane, position))
            row.append(_tile(record, plane, position, grey, classes))
        rows.append(row)
    try:
        draw_montage(rows, settings.class_names.get(label, {})).save(output, "PNG")
    except OSError as error:
        raise AsyncSliceError(
            f"Cannot write {output}: {error.strerror}. Choose another --output."
        ) from error
    typer.echo(f"Wrote {output}: {plane} slices of {counted(len(rows), 'patient')}.")


def _choose(option: str, wanted: str | None, available: Sequence[str]) -> str:
    if wanted is not None and wanted not in available:
        raise UsageError(f"--{option} {wanted} is not in this store. It has: {abridged(available)}")
    return wanted or available[0]


def _spread(values: Sequence[int], count: int) -> list[int]:
    """The middle of each of `count` equal parts."""
    return sorted({values[int((part + 0.5) * len(values) / count)] for part in range(count)})


def _positions(record: PatientRecord, plane: str, label: str, count: int) -> list[int]:
    """Stored positions in the source file's order, among the labelled slices if there are any."""
    positions = list(range(record.geometry.stack_shape(plane)[0]))
    if label in record.labels:
        positions = np.unique(record.labels[label].values[plane].slices).tolist() or positions
    return sorted(_spread(positions, count), reverse=record.geometry.is_flipped(plane))


def _read(store: Store, record: PatientRecord, name: str, plane: str, position: int) -> Array:
    field = record.fields[name]
    pixels = np.empty((len(field.statistics), *record.geometry.stack_shape(plane)[1:]), field.dtype)
    store.reader(record, name, plane).read(position, pixels)
    return pixels.astype(np.float64) * field.slope + field.intercept


def _grey(values: Array, low: float, high: float) -> Array:
    values = np.nan_to_num(values, nan=low).clip(low, high)
    return np.asarray(np.rint((values - low) / (high - low or 1) * 255), np.uint8)


def _merge_channels(labels: Array) -> Array:
    """A label map as it is; of several channels, the number of the last one that is set."""
    if len(labels) > 1:
        labels = (labels != 0) * np.arange(1, len(labels) + 1)[:, None, None]
    return np.asarray(labels.max(0), np.int64)


def _tile(record: PatientRecord, plane: str, position: int, grey: Array, classes: Array) -> Tile:
    geometry = record.geometry
    last = geometry.stack_shape(plane)[0] - 1
    index = last - position if geometry.is_flipped(plane) else position
    return make_upright(f"{record.id}, slice {index}", grey, classes, geometry, plane)
