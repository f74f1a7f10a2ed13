"""Fixed shares of each batch for sites, labelled and unlabelled patients, or other groups."""

import math
from collections.abc import Mapping
from fractions import Fraction
from numbers import Real
from typing import Any

import numpy as np

from asyncslice.checks import listing
from asyncslice.dataset.dataset import SliceDataset
from asyncslice.errors import UsageError
from asyncslice.order.balance import draw_in_turns, take_turns
from asyncslice.order.epoch import Epoch
from asyncslice.order.keyed_random import Indices
from asyncslice.sampling.base import SeededSampler, epoch_length


class MixSampler(SeededSampler):
    """A sampler that gives each value of an attribute a fixed share of every batch and rank.

    The shares are exact in each batch whose size they divide into whole samples, and otherwise
    even out over neighbouring batches. No slice is drawn again in an epoch before the others of
    its group have been.

    Args:
        by: An attribute, such as "dataset" after `concat`, or "labelled".
        shares: For each of its values, fractions that add up to 1, or whole numbers in proportion.
        num_samples: The length of an epoch, over all ranks; by default the dataset's.

    Example:
        >>> sampler = MixSampler(dataset, "labelled", {True: 0.25, False: 0.75})
        >>> loader = AsyncSliceLoader(dataset, 16, sampler=sampler)
    """

    def __init__(
        self,
        dataset: SliceDataset,
        by: str,
        shares: Mapping[Any, float],
        *,
        num_samples: int | None = None,
        seed: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        super().__init__(dataset, seed, rank, world_size, even_ranks=True)
        if num_samples is not None:
            self.total = epoch_length("num_samples", num_samples)
        fractions = _fractions(shares)
        numbers: dict[Any, int] = {}
        values = dataset.attribute_values(by)
        groups = np.array([numbers.setdefault(value, len(numbers)) for value in values])
        if absent := [value for value in shares if shares[value] and value not in numbers]:
            raise UsageError(
                f"shares names {listing(absent)}, but no slice has that as its {by!r}. This "
                f"dataset has {listing(numbers)}."
            )
        if unnamed := [value for value in numbers if value not in shares]:
            raise UsageError(
                f"shares lacks {listing(unnamed)}, which some slices have as their {by!r}. Give "
                "each a share, or 0 to leave those slices out."
            )
        # In the dataset's order, so that the order of `shares` changes nothing.
        drawn = [value for value in numbers if fractions[value]]
        self._shares = [fractions[value] for value in drawn]
        self._groups = [np.flatnonzero(groups == numbers[value]) for value in drawn]
        parts = zip(drawn, self._shares, self._groups, strict=True)
        shown = ", ".join(f"{value}: {share} of {len(group)}" for value, share, group in parts)
        self._description = f"MixSampler({by=}, shares={{{shown}}}, num_samples={self.total})"

    def items(self, epoch: Epoch) -> Indices:
        turns = take_turns(self._shares, epoch.ranks.share_size(self.total))
        pools = [(group, ()) for group in self._groups]
        return draw_in_turns(turns, pools, epoch.ranks, epoch.random("mix"))


def _fractions(shares: Any) -> dict[Any, Fraction]:
    numbers = list(shares.values()) if isinstance(shares, Mapping) else []
    weights = [float(share) if isinstance(share, Real) else math.nan for share in numbers]
    whole = all(weight.is_integer() for weight in weights) and sum(weights) > 0
    if not (whole or math.isclose(sum(weights), 1, abs_tol=1e-6)) or min(weights) < 0:
        raise UsageError(
            "shares must map the attribute's values to fractions that add up to 1, as in "
            f"{{'a': 0.75, 'b': 0.25}}, or to whole numbers, as in {{'a': 3, 'b': 1}}: {shares!r}."
        )
    exact = [Fraction(weight).limit_denominator(10**6) for weight in weights]
    return {value: weight / sum(exact) for value, weight in zip(shares, exact, strict=True)}
