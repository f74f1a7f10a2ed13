"""The `normalize` option: its rules, and the numbers that they give for one channel."""

import math
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from asyncslice.checks import listing
from asyncslice.errors import UsageError
from asyncslice.statistics import ChannelStatistics

ZSCORE_NONZERO = "zscore_nonzero"
METHODS = ("zscore", ZSCORE_NONZERO, "minmax", "percentile")
FIGURES = ("low", "high", "mean", "std")


class ClippedZScore(NamedTuple):
    """What `foreground_statistics` gives for a field: one figure for all channels, or one each."""

    low: tuple[float, ...]
    high: tuple[float, ...]
    mean: tuple[float, ...]
    std: tuple[float, ...]


Rule = str | tuple[float, float] | ClippedZScore


def is_statistics(value: Any) -> bool:
    """Whether a mapping is one rule, and not rules by name."""
    return isinstance(value, Mapping) and set(value) == set(FIGURES)


def parse_rules(value: Any) -> tuple[Rule, ...]:
    """Parse one rule, or a list of them that each make a channel."""
    is_list = isinstance(value, tuple | list | np.ndarray) and len(value) > 0
    several = is_list and not any(isinstance(item, Real) for item in value)
    return tuple(_parse_rule(rule, value) for rule in (value if several else [value]))


def _parse_rule(value: Any, whole: Any) -> Rule:
    if isinstance(value, str) and value in METHODS:
        return value
    if is_statistics(value):
        figures = [_numbers(value[name]) or _numbers([value[name]]) for name in FIGURES]
        if all(figures) and len({*map(len, figures)}) == 1:
            rule = ClippedZScore(*figures)
            if min(rule.std) >= 0 and np.less_equal(rule.low, rule.high).all():
                return rule
    elif len(ends := _numbers(value)) == 2 and ends[0] < ends[1]:
        return ends[0], ends[1]
    raise UsageError(
        f"normalize must be one of {listing(METHODS)}, a (low, high) window with low < high, a "
        "list of those, what foreground_statistics() returned, or a mapping of those by field or "
        f"channel, not {whole!r}."
    )


def _numbers(value: Any) -> tuple[float, ...]:
    """Return a sequence of finite numbers as floats, and anything else as ()."""
    if isinstance(value, tuple | list | np.ndarray) and all(
        isinstance(item, Real) and math.isfinite(item) for item in value
    ):
        return tuple(map(float, value))
    return ()


def coefficients(
    rule: Rule, statistics: Callable[[], ChannelStatistics], channel: int, kind: Any
) -> tuple[float, float, float, float]:
    """Return the plan's offset, range, low and high, for arithmetic in the type `kind`.

    Args:
        statistics: Gives those of the channel, which may have to be computed.
    """
    if isinstance(rule, ClippedZScore):
        low, high, mean, std = (kind(figures[channel % len(figures)]) for figures in rule)
        std = std or kind(1)
        return float(mean), float(std), float((low - mean) / std), float((high - mean) / std)
    if isinstance(rule, str):
        own = statistics()
        ends = {"zscore": (own.mean, own.mean + own.std), "minmax": (own.min, own.max)}
        if own.nonzero:
            ends[ZSCORE_NONZERO] = own.nonzero.mean, own.nonzero.mean + own.nonzero.std
        start, end = ends.get(rule, (own.low, own.high))
    else:
        start, end = rule
    least, most = (-math.inf, math.inf) if rule in ("zscore", ZSCORE_NONZERO) else (0, 1)
    # A constant volume becomes 0, not NaN.
    return start, float(kind(end - start)) or 1, least, most
