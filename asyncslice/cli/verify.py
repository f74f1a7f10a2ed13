"""The command `asyncslice verify`."""

from pathlib import Path
from typing import Annotated

import typer

from asyncslice.checks import counted
from asyncslice.cli.terminal import (
    FAILED,
    StorageOptions,
    StoreArgument,
    echo,
    open_argument,
    report,
)
from asyncslice.conversion import verification
from asyncslice.errors import UsageError


def verify(
    store: StoreArgument,
    sources: Annotated[
        bool, typer.Option("--sources", help="Also compare every voxel with the source files.")
    ] = False,
    source: Annotated[
        str | None,
        typer.Option(metavar="PATH", help="Where the source is now. Implies --sources."),
    ] = None,
    storage_option: StorageOptions = None,
) -> None:
    """Check every checksum, or every voxel."""
    opened = open_argument(store, storage_option)
    if sources and source is None:
        source = opened.catalog.settings.conversion["source"]
        if not Path(source).exists():
            raise UsageError(f"The source is not at {source}. Give its place with --source PATH.")
    result = verification.verify(opened, source, progress=True)
    problems = result.damage + result.unread + result.differences
    for problem in problems:
        report("Failed", problem)
    if result.damage:
        report(
            "Error",
            f"The store has {counted(len(result.damage), 'damaged or missing file')}. To repair a "
            f"patient, {opened.storage.repair}.",
        )
    if result.unread:
        report(
            "Error",
            f"{counted(len(result.unread), 'file')} could not be checked, which need not mean "
            "damage. Deal with the cause given above, and verify again.",
        )
    if result.differences:
        report(
            "Error",
            "The store differs from its source. Run the same asyncslice-convert command again to "
            "bring it up to date, with --overwrite if that finds nothing to do.",
        )
    if problems:
        raise typer.Exit(FAILED)
    echo(
        f"{opened.storage.location} is sound: {counted(len(opened.catalog), 'patient')}, "
        f"{counted(result.chunks, 'chunk')}{', all equal to the source' if source else ''}."
    )
