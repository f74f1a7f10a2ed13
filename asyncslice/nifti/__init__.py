"""Finding, checking and reading NIfTI datasets. Every value here can be pickled.

    cohort = discover("Task09_Spleen")
    info = inspect_case(cohort.cases[0], ReadOptions())        # reads headers only
    image = load_field(cohort.cases[0], "image", ReadOptions())

Whatever is wrong with the files raises ConversionError; a wrong argument raises UsageError.
"""

from asyncslice.nifti.cases import Case, Cohort, FieldSource
from asyncslice.nifti.discovery import discover
from asyncslice.nifti.header import parse_header
from asyncslice.nifti.inspection import CaseInfo, FieldInfo, inspect_case
from asyncslice.nifti.loading import Volume, load_field
from asyncslice.nifti.options import ReadOptions
from asyncslice.nifti.patterns import FieldPatterns

__all__ = [
    "Case",
    "CaseInfo",
    "Cohort",
    "FieldInfo",
    "FieldPatterns",
    "FieldSource",
    "ReadOptions",
    "Volume",
    "discover",
    "inspect_case",
    "load_field",
    "parse_header",
]
