"""The folder on which the layouts are tried."""

from dataclasses import dataclass
from pathlib import Path

from asyncslice.discovery.content import ContentClassifier
from asyncslice.discovery.walk import Listing


class AmbiguityError(Exception):
    """Says why a folder could be read in several ways."""


@dataclass(frozen=True)
class Folder:
    """The source, or the folder at `wrapper` in it, with the scans to pair, relative to itself."""

    listing: Listing
    files: list[Path]
    classifier: ContentClassifier
    wrapper: Path = Path()

    @property
    def root(self) -> Path:
        """The folder's absolute path."""
        return self.listing.root / self.wrapper
