"""`asyncslice-convert`."""

import os
import warnings
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

import typer
from rich.filesize import decimal

from asyncslice import conversion
from asyncslice.checks import counted
from asyncslice.cli.terminal import FAILED, Version, echo, report
from asyncslice.conversion import ConversionSummary
from asyncslice.conversion.dask import dask_executor
from asyncslice.discovery import FieldSource
from asyncslice.errors import AsyncSliceWarning, Lines

_SKIPPED_SOME = 3
_INTERRUPTED = 130


def convert(
    context: typer.Context,
    source: Annotated[
        str,
        typer.Argument(metavar="SOURCE", help="A scan, a folder, a CSV manifest or a datalist."),
    ],
    store: Annotated[str, typer.Argument(metavar="STORE", help="The folder to write.")],
    plane: Annotated[
        list[str] | None,
        typer.Option(
            "--plane",
            metavar="PLANE",
            help="axial (the default), coronal, sagittal, or i, j or native for each file's first, "
            "second or third axis. Repeat it to store several; the first is the dataset's default.",
        ),
    ] = None,
    orient: Annotated[
        str,
        typer.Option(
            metavar="CODE",
            help="An axis code; keep; or index, which also pairs files by array index whatever "
            "their headers say. Never resamples.",
        ),
    ] = "RAS",
    compression: Annotated[
        str, typer.Option(metavar="CODEC", help="lz4, delta (fastest to load), zstd or none.")
    ] = "lz4",
    chunks: Annotated[
        str | None,
        typer.Option(
            metavar="TILE",
            help="The tile that slices are cut into, such as 128x128, or slice. By default a "
            "store keeps its own, and a new one gets about 128x128.",
        ),
    ] = None,
    field: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=PATTERN",
            help="Where a field's files are, such as 'image={patient}/ct.nii.gz', in place of the "
            "detected layout. A name given again adds a channel.",
        ),
    ] = None,
    label: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="A field that is a label map, or none. May be repeated. By default, names "
            "and content tell.",
        ),
    ] = None,
    nan: Annotated[
        float | None, typer.Option(metavar="VALUE", help="Replace NaN and infinity with this.")
    ] = None,
    trust_voxel_order: Annotated[
        bool,
        typer.Option(
            "--trust-voxel-order",
            help="Pair a mask with its image by array index where its header is blank or wrong, "
            "and accept a DICOM mask that names another patient.",
        ),
    ] = False,
    resample: Annotated[
        bool,
        typer.Option(
            "--resample",
            help="Put fields on other grids onto the first image's, and even out uneven DICOM "
            "slices.",
        ),
    ] = False,
    suv: Annotated[bool, typer.Option("--suv", help="Store PET as SUV by body weight.")] = False,
    allow_unlabelled: Annotated[
        bool,
        typer.Option(
            "--allow-unlabelled",
            help="Keep patients that have no label map. Theirs holds the ignore value.",
        ),
    ] = False,
    attributes: Annotated[
        str | None,
        typer.Option(
            metavar="FILE", help="A table whose columns are joined to the patients by id."
        ),
    ] = None,
    frames: Annotated[
        str | None,
        typer.Option(metavar="patients", help="Make each time frame of a 4D scan a patient."),
    ] = None,
    label_frame: Annotated[
        str | None,
        typer.Option(
            metavar="N",
            help="With --frames, the frame that a 3D label map was drawn on, counted from 0, or "
            "all. The other frames are unlabelled.",
        ),
    ] = None,
    series: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=TEXT",
            help="The DICOM series for a field, by modality or description, such as pet=PT. May "
            "be repeated. A dry run lists the series.",
        ),
    ] = None,
    workers: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            help="Patients to convert at once. The default is one per core, as memory allows.",
        ),
    ] = None,
    dask: Annotated[
        str | None,
        typer.Option(metavar="ADDRESS", help="Convert on this Dask scheduler's workers."),
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="List files and series, check headers, write nothing.")
    ] = False,
    skip_errors: Annotated[
        bool, typer.Option("--skip-errors", help="Convert the other patients if some fail.")
    ] = False,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Convert everything anew, with these options.")
    ] = False,
    version: Version = False,
) -> None:
    """Convert scans to a store, or bring a store up to date."""
    # Each option that is given goes to the function's argument of the same name.
    options = {
        name: value
        for name, value in context.params.items()
        if name not in ("dask", "version") and value not in (None, ())
    }
    try:
        with (
            dask_executor(dask) if dask and not dry_run else nullcontext() as executor,
            # They are printed from the summary, without Python's file and line.
            warnings.catch_warnings(action="ignore", category=AsyncSliceWarning),
        ):
            summary = conversion.convert(**options, executor=executor, progress=True)
    except KeyboardInterrupt:
        report("Error", "Interrupted. Finished patients are kept: run the same command again.")
        raise typer.Exit(_INTERRUPTED) from None
    if dry_run:
        _print_pairing(summary)
    print_summary(summary, dry_run)
    if summary.failures:
        raise typer.Exit(_SKIPPED_SOME if skip_errors and summary.patients else FAILED)


def print_summary(summary: ConversionSummary, dry_run: bool = False) -> None:
    """Print the notes, warnings and failures of a run, and its closing line."""
    for note in summary.notes:
        report("Note", note)
    for warning in summary.warnings:
        report("Warning", warning)
    for patient, problem in summary.failures.items():
        report("Failed", Lines.headed(patient, problem))
    parts = [f"{len(summary.converted)} {'to convert' if dry_run else 'converted'}"]
    if summary.unchanged:
        parts.append(f"{len(summary.unchanged)} unchanged")
    if summary.failures:
        parts.append(f"{len(summary.failures)} more failed")
    content = (
        f"{counted(summary.patients, 'patient')} ({', '.join(parts)}), "
        f"{counted(summary.slices, 'slice')}"
    )
    if dry_run:
        echo(f"Dry run, nothing written: {content}.")
    else:
        echo(
            f"{summary.store}: {content}, {decimal(summary.store_bytes)} "
            f"({summary.ratio:.2f} times the source), in {summary.seconds:.1f} s."
        )


def _print_pairing(summary: ConversionSummary) -> None:
    cohort = summary.cohort
    echo(f"Layout: {cohort.layout}, in {cohort.root}")
    for line in cohort.listing:
        echo(line)
    for name in cohort.fields:
        names = cohort.channel_names.get(name) or [
            f"{value} {text}" for value, text in cohort.class_names.get(name, {}).items()
        ]
        kind = "label map" if name in cohort.labels else "image"
        echo(f"Field {name}: {kind}" + (f" ({', '.join(names)})" if names else ""))
    width = max(map(len, cohort.fields))
    for case in cohort.cases:
        attributes = ", ".join(f"{key}={value!r}" for key, value in case.attributes.items())
        echo(f"{case.id}  {attributes}".rstrip())
        for name in cohort.fields:
            echo(f"  {name:{width}}  {_listed(case.fields.get(name), Path(cohort.root))}")


def _listed(source: FieldSource | None, root: Path) -> str:
    if source is None:
        return "(unlabelled)"
    paths = [Path(file) for file in source.files]
    names = [str(path.relative_to(root) if path.is_relative_to(root) else path) for path in paths]
    if source.classes and len(names) > 1:
        return f"{len(names)} masks in {os.path.commonpath(names) or '.'}"
    return ", ".join(names)
