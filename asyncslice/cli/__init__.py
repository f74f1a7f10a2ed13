"""The commands `asyncslice` and `asyncslice-convert`."""

from asyncslice.cli.app import convert_main, main

__all__ = ["convert_main", "main"]
