"""A dataset's open patients in one process."""

from functools import lru_cache, partial
from typing import Any

from asyncslice.dataset.patient import Patient
from asyncslice.dataset.recipe import Recipe
from asyncslice.dataset.volumes import Volumes
from asyncslice.sources.base import Source

# An open patient of a store is a few kilobytes of shard index and checksums.
_OPEN_PATIENTS = 512


class OpenPatients:
    """Keeps the patients that a process used last. A pickled copy starts empty."""

    def __init__(self, source: Source, recipe: Recipe) -> None:
        self._arguments = source, recipe
        self.open_anew = partial(Patient, source, recipe)
        self.get = lru_cache(1 if source.loads_volumes else _OPEN_PATIENTS)(self.open_anew)
        self.volumes = lru_cache(1)(Volumes)

    def __reduce__(self) -> tuple[Any, ...]:
        return OpenPatients, self._arguments
