"""Dividing groups of patients into disjoint parts."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from asyncslice.order.epoch import group_by
from asyncslice.order.keyed_random import Indices, KeyedRandom


def partition(strata: Indices, fractions: Sequence[float], random: KeyedRandom) -> Indices:
    """The part of each group, given each group's stratum.

    Parts get `fractions` of the groups, to the nearest whole group and at least one each. Within
    that, every stratum is spread over the parts in the same proportions.
    """
    sizes = _apportion(len(strata), np.asarray(fractions, float))
    # Each part's turns lie evenly along the line on which the strata follow one another.
    places = np.concatenate([(np.arange(size) + 0.5) / size for size in sizes])
    turns = np.repeat(np.arange(len(sizes)), sizes)[np.argsort(places, kind="stable")]
    line = np.concatenate([group[random.permutation(len(group))] for group in group_by(strata)])
    parts = np.empty(len(strata), np.int64)
    parts[line] = turns
    return parts


def _apportion(count: int, fractions: NDArray[np.float64]) -> Indices:
    due = fractions * count
    sizes = np.maximum(np.floor(due + 1e-9), 1).astype(np.int64)
    while sizes.sum() < count:
        sizes[np.argmax(due - sizes)] += 1
    while sizes.sum() > count:
        sizes[np.argmax(np.where(sizes > 1, sizes - due, -np.inf))] -= 1
    return sizes


def balance_by_weight(weights: Indices, parts: int) -> Indices:
    """The part of each item, heaviest first into the lightest part."""
    totals = np.zeros(parts, np.int64)
    chosen = np.empty(len(weights), np.int64)
    for item in np.argsort(-weights, kind="stable"):
        chosen[item] = totals.argmin()
        totals[chosen[item]] += weights[item]
    return chosen
