"""A batch and its predictions, taken apart into one array per sample."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from asyncslice.errors import UsageError
from asyncslice.grid import Array
from asyncslice.tensors import as_numpy
from asyncslice.writer.windows import Key, Windows


class Row(NamedTuple):
    """The (C, D, H, W) prediction for one window. That of a slice has a depth of 1."""

    patient: str
    key: Key
    values: Array


def split_rows(batch: Any, predictions: Any, windows: Windows) -> list[Row]:
    """The rows of a batch, or the one row of a sample."""
    if not (isinstance(batch, Mapping) and "patient" in batch and "slice" in batch):
        raise UsageError(
            'write(batch, predictions) needs the loader\'s batch, with its "patient" and "slice", '
            f"not {batch!r:.80}. A transform or collate_fn must keep those two keys."
        )
    single = isinstance(batch["patient"], str)
    patients = [batch["patient"]] if single else [str(one) for one in batch["patient"]]
    slices = _as_array(batch["slice"], 'batch["slice"]').reshape(-1)
    if slices.dtype.kind not in "iu" or len(slices) != len(patients):
        raise UsageError(
            f'batch["slice"] must hold a whole number for each of the {len(patients)} entries of '
            f'batch["patient"], not {batch["slice"]!r:.80}. Pass the batch as the loader gave it.'
        )
    tiles = _tiles(batch, len(patients), windows.axes) if windows.tiled else None
    keys = windows.make_keys(slices, tiles).astype(np.int64).tolist()
    axes = windows.axes
    arrays = _per_sample(predictions, single, axes)
    if len(arrays) != len(patients) or any(
        one.ndim not in (axes, axes + 1) or not one.size for one in arrays
    ):
        found = f"{len(arrays)} of shape {arrays[0].shape}" if arrays else "none"
        sides = "D, H, W" if axes == 3 else "H, W"
        raise UsageError(
            f"Expected a prediction of shape ({sides}) or (C, {sides}) for each of the "
            f"{len(patients)} {windows.noun}s, but got {found}."
        )
    return [
        Row(patient, tuple(key), array.reshape(-1, *(1, *array.shape[-axes:])[-3:]))
        for patient, key, array in zip(patients, keys, arrays, strict=True)
    ]


def _tiles(batch: Mapping[str, Any], count: int, axes: int) -> Array:
    if "tile" in batch:
        tiles = _as_array(batch["tile"], 'batch["tile"]')
        if tiles.dtype.kind in "iu" and tiles.shape[-1:] == (axes,) and tiles.size == count * axes:
            return tiles.reshape(count, axes)
    raise UsageError(
        f'The writer\'s dataset is tiled, so batch["tile"] must hold {axes} whole numbers for each '
        f"sample, not {batch.get('tile')!r:.80}. Give the loader the same dataset, and keep that "
        "key in a transform or collate_fn."
    )


def _per_sample(predictions: Any, single: bool, axes: int) -> list[Array]:
    if isinstance(predictions, list | tuple) and not single:
        return [_as_array(one, "predictions") for one in predictions]
    array = _as_array(predictions, "predictions")
    # A sample's prediction may still have the batch axis that the model needed.
    return [array] if array.ndim == 0 or (single and array.ndim < axes + 2) else list(array)


def _as_array(value: Any, what: str) -> Array:
    array = as_numpy(value)
    if array.dtype.kind not in "biuf" or array.dtype.itemsize > 8:
        raise UsageError(
            f"{what} must be a tensor or an array of real numbers, not this "
            f"{type(value).__name__} of type {array.dtype}."
        )
    return array
