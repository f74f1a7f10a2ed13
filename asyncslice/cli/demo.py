"""`asyncslice demo`."""

import shlex
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from asyncslice.cli.convert import print_summary
from asyncslice.cli.synthetic import write_cohort
from asyncslice.cli.terminal import echo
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
        echo(f"Wrote synthetic CT scans and their labels to {scans}.")
        print_summary(convert(scans, store, progress=True))
        _load(store)
        _load_augmented(store)
    if folder:
        quoted = shlex.quote(str(store))
        echo(f"Next, try: asyncslice info {quoted}, or asyncslice preview {quoted}")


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
            echo(f'batch["{name}"]: {tuple(batch[name].shape)} {batch[name].dtype}')
        _time(loader, "for")
        asyncio.run(_load_asynchronously(loader))


def _load_augmented(store: Path) -> None:
    from asyncslice import AsyncSliceLoader, SliceDataset, augment

    dataset = SliceDataset(store, normalize=(-160, 240))
    slices = dataset.with_options(spacing=(2.5, 2.5), size=(128, 128))
    patches = dataset.with_options(spacing=(4, 4, 4), size=(32, 64, 64)).per_patient(4)
    echo("Resampled, cropped and augmented as in nnU-Net, inside the read:")
    for noun, samples, batch_size in (("slices", slices, 16), ("patches", patches, 2)):
        with AsyncSliceLoader(samples.augment(*augment.nnunet()), batch_size, True) as loader:
            shape = tuple(next(iter(loader))["image"].shape)
            _time(loader, f"{len(shape) - 2}D", noun, f" in batches of {shape}")


def _time(loader: "AsyncSliceLoader", title: str, noun: str = "slices", note: str = "") -> None:
    started = time.perf_counter()
    count = sum(len(batch["slice"]) for _ in range(_EPOCHS) for batch in loader)
    _print_rate(title, count, started, noun, note)


async def _load_asynchronously(loader: "AsyncSliceLoader") -> None:
    started, slices = time.perf_counter(), 0
    for _ in range(_EPOCHS):
        async for batch in loader:
            slices += len(batch["slice"])
    _print_rate("async for", slices, started)


def _print_rate(
    title: str, count: int, started: float, noun: str = "slices", note: str = ""
) -> None:
    rate = count / (time.perf_counter() - started)
    echo(f"{title + ':':10} {count:,} {noun} in {_EPOCHS} epochs, {rate:,.0f} {noun}/s{note}")
