"""Converting datasets to stores, and checking the result."""

from asyncslice.conversion.converter import convert
from asyncslice.conversion.summary import ConversionSummary

__all__ = ["ConversionSummary", "convert"]
