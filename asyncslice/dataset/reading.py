"""A dataset's open patients in one process."""

from functools import lru_cache, partial
from typing import Any

from asyncslice.dataset.patient import Patient
from asyncslice.dataset.recipe import Recipe
from asyncslice.grid import Array
from asyncslice.sources.base import Source

# An open patient of a store is a few kilobytes of shard index and checksums.
_OPEN_PATIENTS = 512


class Volumes:
    """The whole volumes that transforms have asked of one patient."""

    def __init__(self, patient: Patient) -> None:
        self.patient = patient
        self.arrays: dict[str, Array] = {}
        self.bytes_read = 0

    def get(self, field: str) -> Array:
        if field not in self.arrays:
            self.arrays[field], fetched = self.patient.read_volume(field)
            self.bytes_read += fetched
        return self.arrays[field]


class OpenPatients:
    """Keeps the patients used last. A pickled copy starts empty."""

    def __init__(self, source: Source, recipe: Recipe) -> None:
        self._arguments = source, recipe
        self.open_anew = partial(Patient, source, recipe)
        self.get = lru_cache(1 if source.loads_volumes else _OPEN_PATIENTS)(self.open_anew)
        self.volumes = lru_cache(1)(Volumes)

    def __reduce__(self) -> tuple[Any, ...]:
        return OpenPatients, self._arguments
