"""Putting a patient's files onto one grid. Every value here can be pickled.

info = inspect_case(case, ReadOptions())  # reads headers only
image = load_field(case, "image", ReadOptions())
"""

from asyncslice.alignment.inspection import CaseInfo, FieldInfo, inspect_case
from asyncslice.alignment.loading import Volume, load_field
from asyncslice.alignment.options import ReadOptions

__all__ = ["CaseInfo", "FieldInfo", "ReadOptions", "Volume", "inspect_case", "load_field"]
