"""Intervals over seeds and held-out rows, and the verdict that one gives."""

from __future__ import annotations

import bisect
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import numpy as np
from scipy import special

from jaxpo.metrics.statistics import wilson

if TYPE_CHECKING:
    from jaxtyping import Float

ERROR_RATE, POWER = 0.05, 0.8
UNDETECTED = "no detectable difference"
_MOST_SEEDS = 10**6

Key = TypeVar("Key")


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


def t_interval(values: Sequence[float]) -> Interval:
    """Student's interval.

    At five seeds a bootstrap or a normal interval misses far more often than it says, and a rank test can claim
    nothing at all.
    """
    count = len(values)
    if count < 2:
        return Interval(float(values[0]), math.nan)
    quantile = float(special.stdtrit(count - 1, 1 - ERROR_RATE / 2))
    return Interval(float(np.mean(values)), quantile * float(np.std(values, ddof=1)) / math.sqrt(count))


def over_seeds(values: Sequence[float], rows: int | None) -> Interval:
    """A rate that is 0 or 1 on every seed has no spread, so it gets Wilson's interval over the rows."""
    interval = t_interval(values)
    is_flat_rate = len(values) > 1 and set(values) in ({0}, {1})
    return interval._replace(ends=wilson(interval.mean, rows)) if rows and is_flat_rate else interval


class Difference(NamedTuple):
    """An arm less its baseline, with the two things that make it uncertain.

    Attributes:
        seed_variance: Of one seed's difference.
        row_variance: What the choice of held-out rows adds to the mean's variance. More seeds do not shrink it.
        tried: The settings that were tried on these seeds. Each was another chance of a false claim.
    """

    mean: float
    seeds: int
    seed_variance: float
    row_variance: float = 0.0
    rows: int = 0
    tried: int = 1

    def interval(self, comparisons: int = 1) -> Interval:
        """Each part of the error has its own degrees of freedom (Banerjee, 1961), which errs on the wide side."""
        if self.seeds < 2:
            return Interval(self.mean, math.nan)
        level = 1 - ERROR_RATE / 2 / comparisons / self.tried
        squared = special.stdtrit(self.seeds - 1, level) ** 2 * self.seed_variance / self.seeds
        if self.row_variance:
            squared += special.stdtrit(self.rows - 1, level) ** 2 * self.row_variance
        return Interval(self.mean, math.sqrt(squared))

    def seeds_for(self, effect: float, comparisons: int = 1) -> int | None:
        """How many seeds would detect a true difference of this size four times in five. None if no number would."""

        def suffices(seeds: int) -> bool:
            error = math.sqrt(self.seed_variance / seeds + self.row_variance)
            margin = self._replace(seeds=seeds).interval(comparisons).margin
            return margin + special.stdtrit(seeds - 1, POWER) * error <= effect

        seeds = bisect.bisect_left(range(_MOST_SEEDS), True, lo=2, key=suffices)
        return seeds if seeds < _MOST_SEEDS else None


def paired_difference(
    arm: Sequence[float],
    baseline: Sequence[float],
    rows: int | None,
    by_row: Sequence[Float[np.ndarray, "seeds rows"]] = (),
) -> Difference:
    """Seed by seed. `by_row` has the differences on each row, for each held-out set that the metric is a mean of.

    A metric that moves in whole rows can give differences that are all equal by chance. Their spread then says
    nothing, so it is taken to be at least one row's worth.
    """
    values, differences = np.array([*arm, *baseline], float), np.subtract(arm, baseline, dtype=float)
    if len(differences) < 2:
        return Difference(float(differences[0]), 1, math.nan)
    one_row = 0.0
    if rows and np.allclose(values * rows, (values * rows).round(), rtol=0, atol=1e-6):
        one_row = 1 / rows
    elif np.allclose(differences, differences[0], rtol=1e-6, atol=0):
        one_row = min(np.diff(np.unique(values.round(9))), default=0.0)  # it is worth no more than the smallest gap
    return Difference(
        mean=float(differences.mean()),
        seeds=len(differences),
        seed_variance=max(float(differences.var(ddof=1)), one_row**2),
        row_variance=sum(_row_variance(table) / len(by_row) ** 2 for table in by_row),
        rows=min((table.shape[1] for table in by_row if table.shape[1] > 1), default=0),
    )


def _row_variance(differences: Float[np.ndarray, "seeds rows"]) -> float:
    """From a two-way analysis of variance. Luck on one row and one seed is already in the spread between seeds."""
    seeds, rows = differences.shape
    if rows < 2:
        return 0.0
    centred = differences - differences.mean(axis=1, keepdims=True)
    of_rows = centred.mean(axis=0)
    between = seeds * (of_rows**2).sum() / (rows - 1)
    residual = ((centred - of_rows) ** 2).sum() / ((seeds - 1) * (rows - 1))
    return max(float(between - residual), 0.0) / (seeds * rows)


def holm(differences: Mapping[Key, Difference], comparisons: int) -> dict[Key, Interval]:
    """Holm's method: each difference that is detected leaves one fewer to correct the others for.

    An interval is the one that settled its verdict. `comparisons` also counts those that have no difference yet.
    """
    intervals, undecided = dict[Key, Interval](), list(differences)
    while undecided:
        intervals |= {key: differences[key].interval(comparisons) for key in undecided}
        left = [key for key in undecided if not (intervals[key].low > 0 or intervals[key].high < 0)]
        if left == undecided:
            break
        comparisons, undecided = comparisons - len(undecided) + len(left), left
    return intervals


def verdict(difference: Interval, maximise: bool) -> str:
    if math.isnan(difference.margin):
        return "too few seeds"
    if difference.low <= 0 <= difference.high:
        return UNDETECTED
    return "better" if (difference.mean > 0) == maximise else "worse"
