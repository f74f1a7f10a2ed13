"""`asyncslice preview`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from asyncslice.checks import abridged, counted
from asyncslice.cli.terminal import StorageOptions, StoreArgument, echo, open_argument
from asyncslice.drawing.montage import Panel, draw_montage, make_upright
from asyncslice.drawing.values import default_window, spread, to_classes, to_grey
from asyncslice.errors import AsyncSliceError, UsageError
from asyncslice.grid import Array
from asyncslice.sources.slices import stored_slices
from asyncslice.sources.stored import StoredStack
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
            help="The values shown as black and white. The default is -160 240 for CT, and "
            "otherwise each volume's 0.5th and 99.5th percentile.",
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
    across = dict.fromkeys(spread(range(len(catalog)), _PATIENTS))
    numbers = [catalog.patients.index(name) for name in ids] or across
    records = [catalog.record(number) for number in numbers]
    if channel >= (channels := len(records[0].fields[field].statistics)):
        raise UsageError(
            f"--channel counts from 0, and {field!r} has {counted(channels, 'channel')}."
        )
    if window and not window[0] < window[1]:
        raise UsageError(f"--window takes LOW and then a greater HIGH; got {window}.")

    rows = []
    for record in records:
        image = StoredStack(opened, record, field, plane)
        labels = StoredStack(opened, record, label, plane) if label in record.labels else None
        low, high = window or default_window(image.statistics[channel])
        row = []
        for position in _positions(opened, record, plane, label, slices):
            grey = to_grey(_read(image, position)[channel], low, high)
            classes = np.zeros(grey.shape, np.int64)
            if labels is not None:
                ignore = settings.ignore_values.get(label)
                classes = to_classes(_read(labels, position), ignore, labels.one_hot)
            row.append(_panel(record, plane, position, grey, classes))
        rows.append(row)
    try:
        draw_montage(rows, settings.class_names.get(label, {})).save(output, "PNG")
    except OSError as error:
        raise AsyncSliceError(
            f"Cannot write {output}: {error.strerror}. Choose another --output."
        ) from error
    echo(f"Wrote {output}: {plane} slices of {counted(len(rows), 'patient')}.")


def _choose(option: str, wanted: str | None, available: Sequence[str]) -> str:
    if wanted is not None and wanted not in available:
        raise UsageError(
            f"--{option} {wanted} is not in this store. It has: {abridged(available, 8)}"
        )
    return wanted or available[0]


def _positions(
    store: Store, record: PatientRecord, plane: str, label: str, count: int
) -> list[int]:
    """Stored positions in the source file's order, among the labelled slices if there are any."""
    positions = list(range(record.geometry.stack_shape(plane)[0]))
    if label in record.labels:
        counts = store.catalog.class_counts(record, label, plane)
        positions = np.unique(counts.slices).tolist() or positions
    return sorted(set(spread(positions, count)), reverse=record.geometry.is_flipped(plane))


def _read(stack: StoredStack, position: int) -> Array:
    (pixels,) = stored_slices(stack, np.array([position]))
    return pixels.astype(np.float64) * stack.slope + stack.intercept


def _panel(record: PatientRecord, plane: str, position: int, grey: Array, classes: Array) -> Panel:
    geometry = record.geometry
    last = geometry.stack_shape(plane)[0] - 1
    index = last - position if geometry.is_flipped(plane) else position
    across, down = (axis for axis in range(3) if axis != geometry.planes[plane])
    width, height = (geometry.shape[axis] * geometry.spacing[axis] for axis in (across, down))
    panel = Panel(f"{record.id}, slice {index}", grey, classes, width / height)
    return make_upright(panel, geometry, down, across)
