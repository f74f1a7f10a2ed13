"""`asyncslice demo`."""

import tempfile
import time
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from asyncslice.cli.convert import print_summary
from asyncslice.cli.synthetic import write_cohort
from asyncslice.conversion import convert
from asyncslice.errors import AsyncSliceError

if TYPE_CHECKING:
    from asyncslice import AsyncSliceLoader

_EPOCHS = 10
_MARKER = ".asyncslice-demo"


def demo(
    folder: Annotated[
        Path | None,
        typer.Argument(
            metavar="[FOLDER]",
            help="Where to keep scans/ and scans.zarr. By default they are deleted afterwards.",
        ),
    ] = None,
) -> None:
    """Make up a small cohort, convert it and load it."""
    with nullcontext(str(folder)) if folder else tempfile.TemporaryDirectory() as place:
        scans, store = Path(place, "scans"), Path(place, "scans.zarr")
        _write_scans(scans)
        typer.echo(f"Wrote synthetic CT scans and their labels to {scans}.")
        print_summary(convert(scans, store, progress=True))
        _load(store)
    if folder:
        typer.echo(f"Next, try: asyncslice info {store}, or asyncslice preview {store}")


def _write_scans(scans: Path) -> None:
    if scans.exists() and not (scans / _MARKER).exists():
        raise AsyncSliceError(f"{scans} exists, and is not the demo's. Choose another FOLDER.")
    try:
        scans.mkdir(parents=True, exist_ok=True)
        (scans / _MARKER).touch()
        write_cohort(scans)
    except OSError as error:
        raise AsyncSliceError(f"Cannot write {scans}: {error}. Choose another FOLDER.") from error


def _load(store: Path) -> None:
    # The other commands must start without the loader, and without torch.
    import asyncio

    from asyncslice import AsyncSliceLoader

    with AsyncSliceLoader(store, batch_size=16, shuffle=True) as loader:
        batch = next(iter(loader))  # This starts the workers, so that the rates leave that out.
        for name in ("image", "label"):
            typer.echo(f'batch["{name}"]: {tuple(batch[name].shape)} {batch[name].dtype}')
        started = time.perf_counter()
        slices = sum(len(batch["slice"]) for _ in range(_EPOCHS) for batch in loader)
        _print_rate("for", slices, started)
        asyncio.run(_load_asynchronously(loader))


async def _load_asynchronously(loader: "AsyncSliceLoader") -> None:
    started, slices = time.perf_counter(), 0
    for _ in range(_EPOCHS):
        async for batch in loader:
            slices += len(batch["slice"])
    _print_rate("async for", slices, started)


def _print_rate(loop: str, slices: int, started: float) -> None:
    rate = slices / (time.perf_counter() - started)
    typer.echo(f"{loop + ':':10} {slices:,} slices in {_EPOCHS} epochs, {rate:,.0f} slices/s")
