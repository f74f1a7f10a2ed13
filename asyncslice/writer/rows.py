"""A batch and its predictions, taken apart into one array per slice."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from asyncslice.errors import UsageError
from asyncslice.grid import Array


class Row(NamedTuple):
    """The (C, H, W) prediction for one slice."""

    patient: str
    slice: int
    values: Array


def split_rows(batch: Any, predictions: Any) -> list[Row]:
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
    arrays = _per_slice(predictions, single)
    if len(arrays) != len(patients) or any(
        one.ndim not in (2, 3) or not one.size for one in arrays
    ):
        found = f"{len(arrays)} of shape {arrays[0].shape}" if arrays else "none"
        raise UsageError(
            f"Expected a prediction of shape (H, W) or (C, H, W) for each of the {len(patients)} "
            f"slices, but got {found}."
        )
    return [
        Row(patient, index, array.reshape(-1, *array.shape[-2:]))
        for patient, index, array in zip(patients, slices.tolist(), arrays, strict=True)
    ]


def _per_slice(predictions: Any, single: bool) -> list[Array]:
    if isinstance(predictions, list | tuple) and not single:
        return [_as_array(one, "predictions") for one in predictions]
    array = _as_array(predictions, "predictions")
    # A sample's prediction may still have the batch axis that the model needed.
    return [array] if array.ndim == 0 or (single and array.ndim < 4) else list(array)


def _as_array(value: Any, what: str) -> Array:
    if hasattr(value, "detach"):  # A tensor. Asking torch would mean importing it.
        value = value.detach().cpu()
        if value.is_floating_point() and value.element_size() < 4:
            value = value.float()  # NumPy has no bfloat16.
    array = np.asarray(value)
    if array.dtype.kind not in "biuf" or array.dtype.itemsize > 8:
        raise UsageError(
            f"{what} must be a tensor or an array of real numbers, not this "
            f"{type(value).__name__} of type {array.dtype}."
        )
    return array
