"""Output and arguments that the commands share."""

from collections.abc import Sequence
from importlib import metadata
from typing import Annotated

import typer

from asyncslice.errors import UsageError, printable
from asyncslice.read import kernel_name
from asyncslice.store.store import Store, locate, open_store

FAILED = 1
_COLOURS = {"Error": "red", "Failed": "red", "Warning": "yellow"}

StoreArgument = Annotated[str, typer.Argument(metavar="STORE", help="A store's path or URL.")]
StorageOptions = Annotated[
    list[str] | None,
    typer.Option(metavar="KEY=VALUE", help="A setting for a remote store. May be repeated."),
]


def _print_version(wanted: bool) -> None:
    if wanted:
        try:
            version = metadata.version("asyncslice")
        except metadata.PackageNotFoundError:
            version = "from a checkout"
        echo(f"asyncslice {version} (kernel: {kernel_name()})")
        raise typer.Exit


Version = Annotated[
    bool,
    typer.Option(
        "--version",
        callback=_print_version,
        is_eager=True,
        help="Print the version, and the kernel in use: avx2, neon, portable or reference.",
    ),
]


def open_argument(location: str, storage_options: Sequence[str] | None) -> Store:
    """Open the store that the command line names."""
    options = {}
    for option in storage_options or []:
        key, equals, value = option.partition("=")
        if not (key and equals):
            # The text is not shown, since it may be a secret.
            raise UsageError("--storage-option takes KEY=VALUE, such as region=eu-west-1.")
        options[key] = {"true": True, "false": False}.get(value.lower(), value)
    return open_store(locate(location, options or None))


def echo(line: str) -> None:
    """Print a line of results. Ids, class names and paths in it cannot act on the terminal."""
    typer.echo(printable(line))


def report(kind: str, message: str) -> None:
    """Print a note, warning or error. Lines are never wrapped, so paths and commands copy whole."""
    prefix = typer.style(f"{kind}:", fg=_COLOURS.get(kind), bold=True)
    typer.echo(f"{prefix} {printable(message)}", err=kind in _COLOURS)
