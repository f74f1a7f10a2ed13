"""Splitting samples so that no patient, or group of patients, lies in two parts."""

import math
from collections.abc import Sequence
from numbers import Real

import numpy as np

from asyncslice.checks import require_known, whole_number
from asyncslice.dataset.index import SliceIndex
from asyncslice.errors import UsageError
from asyncslice.grid import Array
from asyncslice.order.keyed_random import KeyedRandom
from asyncslice.order.partition import partition
from asyncslice.sources.base import Source


def split_samples(
    source: Source,
    index: SliceIndex,
    fractions: Sequence[float],
    seed: int,
    group_by: str | None,
    stratify: str | None,
) -> Array:
    """The part that each sample falls to. It does not depend on the order of the samples."""
    if not (
        isinstance(fractions, list | tuple | np.ndarray)
        and all(isinstance(share, Real) and float(share) > 0 for share in fractions)
        and math.isclose(sum(fractions), 1, abs_tol=1e-6)
    ):
        raise UsageError(
            f"fractions must be positive and add up to 1, as in (0.8, 0.2), not {fractions!r}."
        )
    patients = np.unique(index.patients).tolist()
    groups = _values(source, patients, group_by or "patient")
    strata = _values(source, patients, stratify) if stratify else [""] * len(patients)
    # A group whose patients differ counts under the set of their values.
    stratum_of: dict[str, set[str]] = {group: set() for group in sorted(groups)}
    for group, stratum in zip(groups, strata, strict=True):
        stratum_of[group].add(stratum)
    if len(stratum_of) < len(fractions):
        raise UsageError(
            f"Cannot make {len(fractions)} parts: the dataset has only {len(stratum_of)} distinct "
            f"{group_by or 'patient'!r}. Ask for fewer parts."
        )
    labels = [repr(sorted(values)) for values in stratum_of.values()]
    random = KeyedRandom(whole_number("seed", seed, None), "split")
    parts = partition(np.unique(labels, return_inverse=True)[1], fractions, random)
    part_of_group = dict(zip(stratum_of, parts.tolist(), strict=True))
    part_of_patient = np.zeros(len(source.patients), np.int64)
    part_of_patient[patients] = [part_of_group[group] for group in groups]
    return part_of_patient[index.patients]


def _values(source: Source, patients: list[int], attribute: str) -> list[str]:
    if attribute == "patient":
        return [source.patients[patient] for patient in patients]
    values = []
    for patient in patients:
        known = source.attributes(patient)
        require_known("attribute", attribute, known, source.name)
        if known[attribute] is None:
            raise UsageError(
                f"Patient {source.patients[patient]!r} has no value for {attribute!r}. Fill it in "
                "in the manifest, or filter such patients out before splitting."
            )
        values.append(str(known[attribute]))
    return values
