"""Finding which files make up which patient. Every value here can be pickled.

Whatever is wrong with the files raises ConversionError; a wrong argument raises UsageError.
"""

from asyncslice.discovery.cases import Case, Cohort, FieldSource
from asyncslice.discovery.discover import discover
from asyncslice.discovery.patterns import FieldPatterns

__all__ = ["Case", "Cohort", "FieldPatterns", "FieldSource", "discover"]
