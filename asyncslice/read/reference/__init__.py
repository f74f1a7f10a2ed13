"""The kernel in plain NumPy: its specification, its oracle, and what runs without a compiler."""

from asyncslice.read.reference.outputs import execute

__all__ = ["execute"]
