"""Draws that give groups equal turns."""

from collections.abc import Sequence
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

from asyncslice.plan.dice import Dice, Indices
from asyncslice.plan.order import group_by


def draw_balanced(members: Indices, levels: Sequence[Indices], count: int, dice: Dice) -> Indices:
    """Draw `count` of `members`, repeating none before the rest of its group has been drawn.

    Each of `levels` gives every member a key. The keys of the first level get equal turns, then
    those of the next within each of them, and so on.
    """
    if not count:
        return members[:0]
    if not levels:
        return members[dice.deal(len(members), count).ravel()]
    groups = group_by(levels[0])
    turns = dice.deal(len(groups), count).ravel()
    drawn = np.empty(count, np.int64)
    for places in group_by(turns):
        group = groups[turns[places[0]]]
        deeper = [level[group] for level in levels[1:]]
        drawn[places] = draw_balanced(members[group], deeper, len(places), dice)
    return drawn


def spread(fraction: float, count: int) -> NDArray[np.bool_]:
    """Mark places so that any run of n holds n * `fraction` marks, rounded up or down."""
    numerator, denominator = Fraction(fraction).limit_denominator(10**6).as_integer_ratio()
    return np.diff(-(-np.arange(count + 1) * numerator // denominator)) > 0


def draw_patient_batches(
    patients: Indices, per_batch: int, slices: int, batches: int, dice: Dice
) -> Indices:
    """A (batches, per_batch * slices) array: `slices` samples each of different patients."""
    groups = group_by(patients)
    turns = dice.deal(len(groups), batches, per_batch).ravel()
    drawn = np.empty((len(turns), slices), np.int64)
    for places in group_by(turns):
        group = groups[turns[places[0]]]
        drawn[places] = group[dice.deal(len(group), len(places), slices)]
    return drawn.reshape(batches, per_batch * slices)
