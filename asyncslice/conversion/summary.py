"""What a conversion did."""

from dataclasses import dataclass
from pathlib import Path

from asyncslice.discovery import Cohort
from asyncslice.errors import printable


@dataclass(frozen=True, repr=False)
class ConversionSummary:
    """The outcome of `convert`. After a dry run, what the outcome would be.

    Attributes:
        cohort: The layout, and each patient's files.
        converted: The ids of the patients that this run wrote.
        unchanged: The ids of those that were in the store already.
        failures: By id, why a patient was left out.
        warnings: What was left out or assumed, and doubts about the data. Each was also issued
            as an `AsyncSliceWarning`.
        notes: Remarks that call for nothing.
        slices: How many the store has in its first plane.
        source_bytes: The size of its patients' source files.
        store_bytes: The size of its shards; 0 after a dry run.
    """

    store: Path
    cohort: Cohort
    converted: list[str]
    unchanged: list[str]
    failures: dict[str, str]
    warnings: list[str]
    notes: list[str]
    slices: int
    source_bytes: int
    store_bytes: int
    seconds: float

    @property
    def patients(self) -> int:
        """How many patients the store has."""
        return len(self.converted) + len(self.unchanged)

    @property
    def ratio(self) -> float:
        """The store's size over the source files'."""
        return self.store_bytes / max(self.source_bytes, 1)

    def __repr__(self) -> str:
        return printable(
            f"<ConversionSummary of {self.store}: {self.patients} patients, {self.slices} slices, "
            f"{len(self.converted)} converted, {len(self.failures)} failed>"
        )
