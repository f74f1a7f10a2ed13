"""Splitting samples so that no patient, or group of patients, lies in two parts."""

import math
from collections.abc import Callable, Hashable, Sequence, Set
from numbers import Number, Real
from typing import Any

import numpy as np

from asyncslice.checks import whole_number
from asyncslice.dataset.records import patient_attribute, patient_records
from asyncslice.dataset.windows import Windows
from asyncslice.errors import UsageError
from asyncslice.grid import Array
from asyncslice.order.epoch import group_by
from asyncslice.order.keyed_random import KeyedRandom
from asyncslice.order.partition import partition
from asyncslice.people import leaders
from asyncslice.sources.base import Source

# An attribute's name, or a function of a patient's record.
Key = str | Callable[[Any], Any] | None


def split_samples(
    source: Source,
    windows: Windows,
    fractions: Sequence[float],
    seed: int,
    group_by: Key,
    stratify: Key,
) -> Array:
    """Return the part that each sample falls to. It does not depend on the order of the samples."""
    if not (
        isinstance(fractions, list | tuple | np.ndarray)
        and all(isinstance(share, Real) and float(share) > 0 for share in fractions)
        and math.isclose(sum(fractions), 1, abs_tol=1e-6)
    ):
        raise UsageError(
            f"fractions must be positive and add up to 1, as in (0.8, 0.2), not {fractions!r}."
        )
    if group_by:
        groups = _values(source, windows, "group_by", group_by)
    else:
        groups = _people(source, windows)
    strata = _values(source, windows, "stratify", stratify) if stratify else {}
    # A group whose patients differ counts under the set of their values.
    stratum_of: dict[str, set[str]] = {group: set() for group in sorted(groups.values())}
    for patient, group in groups.items():
        stratum_of[group].add(strata.get(patient, ""))
    if len(stratum_of) < len(fractions):
        what = "values of group_by" if callable(group_by) else repr(group_by or "patient")
        if not group_by and len(stratum_of) < len(groups):
            what = "people, by `subject` and by the scans that are joined twice"
        raise UsageError(
            f"Cannot make {len(fractions)} parts: the dataset has only {len(stratum_of)} distinct "
            f"{what}. Ask for fewer parts."
        )
    labels = [repr(sorted(values)) for values in stratum_of.values()]
    random = KeyedRandom(whole_number("seed", seed, None), "split")
    parts = partition(np.unique(labels, return_inverse=True)[1], fractions, random)
    part_of_group = dict(zip(stratum_of, parts.tolist(), strict=True))
    part_of_patient = np.zeros(len(source.patients), np.int64)
    part_of_patient[list(groups)] = [part_of_group[group] for group in groups.values()]
    return part_of_patient[windows.patients]


def _people(source: Source, windows: Windows) -> dict[int, str]:
    """Return by patient the first id of those that share its subject, or are the same scan."""
    ties: list[tuple[str, Hashable]] = []
    for rows in group_by(windows.patients):
        patient = windows.patients.item(rows[0])
        subjects = {source.facts(patient).attributes.get("subject")}
        if "subject" in windows.columns:
            subjects.update(windows.columns["subject"].cells(rows))
        owner, number = source.owner(patient)
        scan = owner.origin, owner.patients[number]
        ties += [(source.patients[patient], key) for key in (scan, *map(str, subjects - {None}))]
    first = leaders(ties)
    return {number: first[source.patients[number]] for number in windows.distinct_patients.tolist()}


def _values(source: Source, windows: Windows, option: str, key: Key) -> dict[int, str]:
    """Return each patient's value of `key`, as text."""
    if not (isinstance(key, str) or callable(key)):
        raise UsageError(
            f"{option} must be an attribute's name or a function of a patient's record, such as "
            f"lambda record: (record.site, record.sex), not {key!r}."
        )
    values = {}
    for patient, record in patient_records(source, windows):
        if callable(key):
            value = key(record)
        elif key in windows.columns:
            value = record[key]
            if option == "group_by" and isinstance(value, tuple):
                raise UsageError(
                    f"The slices of patient {record.patient!r} differ in {key!r}: {value!r:.80}. "
                    "A split keeps patients whole, so group by something that they share."
                )
        else:
            value = patient_attribute(source, windows, patient, key)
        if value is None:
            raise UsageError(
                f"Patient {record.patient!r} has no value for {option if callable(key) else key!r}"
                ". Fill it in in the manifest, or filter such patients out before splitting."
            )
        values[patient] = _text(option, value)
    return values


def _text(option: str, value: Any) -> str:
    """Return text that is the same in every process, as that of a set or an object is not."""
    if isinstance(value, tuple | list | Set):
        parts = [_text(option, item) for item in value]
        return repr(sorted(parts) if isinstance(value, Set) else parts)
    if not isinstance(value, str | Number | np.generic | None):
        raise UsageError(
            f"{option} must return text, a number, a boolean or a tuple, not {value!r:.80}."
        )
    return str(value)
