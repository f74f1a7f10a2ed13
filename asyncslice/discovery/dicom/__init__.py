"""Patients from a tree of DICOM files, whose headers say what belongs together."""

from collections.abc import Sequence
from pathlib import Path

from asyncslice.discovery.pairing import Pairing
from asyncslice.discovery.patterns import FieldPatterns
from asyncslice.formats.readers import import_reader


def pair_series(root: Path, files: Sequence[Path], series: FieldPatterns | None) -> Pairing:
    """Sort files into patients and fields, reading each header once.

    Args:
        files: Absolute paths below `root`. Those that are not DICOM are passed over.
        series: Which series make which field, as "NAME=SELECTOR" texts or as a mapping.
    """
    import_reader("dicom.series", root)
    from asyncslice.discovery.dicom.choice import choose_series
    from asyncslice.discovery.dicom.selectors import parse_selectors

    return choose_series(root, files, parse_selectors(series))
