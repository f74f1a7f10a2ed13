"""Reading: a plan of flat arrays, and the kernel that carries it out."""

from asyncslice.read.arrays import resample
from asyncslice.read.execution import kernel_name

__all__ = ["kernel_name", "resample"]
