"""An opened patient, and the reads that make its samples."""

from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from asyncslice.checks import require_known
from asyncslice.dataset.field import FieldReader
from asyncslice.dataset.recipe import Recipe
from asyncslice.grid import Array
from asyncslice.sources.base import WAITING_THREADS, Source

Sample = dict[str, Any]


class Patient:
    """A patient's fields, ready to read. Making one loads the volumes of a source that must."""

    def __init__(self, source: Source, recipe: Recipe, number: int) -> None:
        self.id = source.patients[number]
        stacks = source.open(number, recipe.fields)
        if recipe.fields is None:
            recipe.check_names(stacks, source.name)
        self.fields = {
            name: FieldReader(stack, recipe, name, name in source.labels, self.id)
            for name, stack in stacks.items()
        }
        self._latency_bound = source.latency_bound
        self.held_bytes = sum(stack.held_bytes for stack in stacks.values())
        self.signature = tuple(
            (name, one.dtype.name, one.shape) for name, one in self.fields.items()
        )
        known = source.attributes(number) if recipe.attributes else {}
        self.attributes = {name: known.get(name) for name in recipe.attributes}

    def blank_sample(self, index: int) -> Sample:
        """The sample of slice `index`, with arrays that are yet to be filled."""
        arrays = {name: np.empty(one.shape, one.dtype) for name, one in self.fields.items()}
        return {**arrays, "patient": self.id, "slice": index, **self.attributes}

    def advise(self, index: int) -> None:
        """Have the system fetch a sample's chunks in the background."""
        for reader in self.fields.values():
            for position in reader.positions(index):
                reader.stack.advise(position)

    def read_volume(self, field: str) -> tuple[Array, int]:
        """A read-only (C, Z, H, W) array, in which Z is the sample's `slice`; and bytes fetched."""
        require_known("field", field, self.fields, "the dataset")
        reader = self.fields[field]
        slices = np.empty((reader.depth, *reader.slice_shape), reader.dtype)
        positions = map(reader.position, range(reader.depth))
        with ThreadPoolExecutor(WAITING_THREADS) as pool:
            fetched = sum(
                (pool.map if self._latency_bound else map)(reader.fill, positions, slices)
            )
        slices.flags.writeable = False
        return np.moveaxis(slices, 0, 1), fetched


# The sample that wants it (for messages), whom to ask, the position, and where the slice goes.
Read = tuple[int, FieldReader, int, list[Array]]


def list_reads(wanted: Iterable[tuple[int, Patient, int, Mapping[str, Array]]]) -> list[Read]:
    """The reads for (sample, patient, slice, arrays to fill). Each slice is decoded only once."""
    reads: dict[tuple[FieldReader, int], Read] = {}
    for sample, patient, index, arrays in wanted:
        for name, reader in patient.fields.items():
            if reader.context:
                out = arrays[name].reshape(-1, *reader.slice_shape)
                targets = list(zip(reader.positions(index), out, strict=True))
            else:
                targets = [(reader.position(index), arrays[name])]
            for position, target in targets:
                read = reads.setdefault((reader, position), (sample, reader, position, []))
                read[3].append(target)
    return list(reads.values())


def run_read(read: Read) -> int:
    """Carry out a read, and count the bytes fetched."""
    _, reader, position, targets = read
    fetched = reader.fill(position, targets[0])
    for other in targets[1:]:
        other[...] = targets[0]
    return fetched
