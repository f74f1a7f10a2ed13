"""Putting a patient's files onto one grid. Every value here can be pickled.

cohort = number_classes(discover(source))
info = inspect_case(cohort.cases[0], ReadOptions())  # reads headers only
image = load_field(cohort.cases[0], "image", ReadOptions())
"""

from asyncslice.alignment.classes import number_classes
from asyncslice.alignment.inspection import CaseInfo, FieldInfo, group_warnings, inspect_case
from asyncslice.alignment.loading import Volume, load_field, unlabelled_volume
from asyncslice.alignment.options import ReadOptions
from asyncslice.alignment.placement import field_files

__all__ = [
    "CaseInfo",
    "FieldInfo",
    "ReadOptions",
    "Volume",
    "field_files",
    "group_warnings",
    "inspect_case",
    "load_field",
    "number_classes",
    "unlabelled_volume",
]
