"""Intervals over seeds, and the verdict that one gives."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from jaxpo.metrics.statistics import wilson

ERROR_RATE = 0.05


class Interval(NamedTuple):
    mean: float
    margin: float  # NaN for a single value
    ends: tuple[float, float] | None = None  # where it is not even about the mean

    @property
    def low(self) -> float:
        return self.ends[0] if self.ends else self.mean - self.margin

    @property
    def high(self) -> float:
        return self.ends[1] if self.ends else self.mean + self.margin


def t_interval(values: Sequence[float], *, chances: int = 1, least_spread: float = 0.0) -> Interval:
    """Student's interval, widened by Bonferroni's rule for this many chances of a false claim.

    At five seeds a bootstrap or a normal interval misses far more often than it says, and a rank test can claim
    nothing at all.
    """
    count = len(values)
    if count < 2:
        return Interval(float(values[0]), math.nan)
    spread = max(float(np.std(values, ddof=1)), least_spread)
    quantile = float(special.stdtrit(count - 1, 1 - ERROR_RATE / 2 / chances))
    return Interval(float(np.mean(values)), quantile * spread / math.sqrt(count))


def over_seeds(values: Sequence[float], rows: int | None) -> Interval:
    """A rate that is 0 or 1 on every seed has no spread, so it gets Wilson's interval over the rows."""
    interval = t_interval(values)
    is_flat_rate = len(values) > 1 and set(values) in ({0}, {1})
    return interval._replace(ends=wilson(interval.mean, rows)) if rows and is_flat_rate else interval


def paired_difference(arm: Sequence[float], baseline: Sequence[float], chances: int, rows: int | None) -> Interval:
    """The arm less the baseline, seed by seed.

    A metric that moves in whole rows can give differences that are all equal by chance. Their spread then says
    nothing, so it is taken to be at least one row's worth.
    """
    values, differences = np.array([*arm, *baseline], float), np.subtract(arm, baseline, dtype=float)
    one_row = 0.0
    if rows and np.allclose(values * rows, (values * rows).round(), rtol=0, atol=1e-6):
        one_row = 1 / rows
    elif np.allclose(differences, differences[0], rtol=1e-6, atol=0):
        one_row = min(np.diff(np.unique(values.round(9))), default=0.0)  # it is worth no more than the smallest gap
    return t_interval(differences.tolist(), chances=chances, least_spread=one_row)


def verdict(difference: Interval, maximise: bool) -> str:
    if math.isnan(difference.margin):
        return "too few seeds"
    if difference.low <= 0 <= difference.high:
        return "no detectable difference"
    return "better" if (difference.mean > 0) == maximise else "worse"
