"""Intervals against SciPy, and verdicts on simulated sweeps whose truth is known."""

import math
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from jaxpo.sweeps import analysis, statistics
from jaxpo.sweeps.outcomes import Outcome

SEEDS, ROWS = [0, 1, 2, 3, 4], 64


@pytest.mark.parametrize(("count", "chances"), [(2, 1), (3, 2), (5, 1), (5, 18), (20, 4)])
def test_a_difference_is_scipys_paired_interval(count, chances):
    arm, baseline = np.random.default_rng(count).normal(size=(2, count))
    found = statistics.paired_difference(arm, baseline, ROWS).interval(chances)
    expected = stats.ttest_rel(arm, baseline).confidence_interval(1 - 0.05 / chances)
    assert (found.low, found.high) == pytest.approx(tuple(expected))


@pytest.mark.parametrize(
    ("arm", "maximise", "expected"),
    [
        ([40, 41, 45, 43, 44], True, "better"),
        ([40, 41, 45, 43, 44], False, "worse"),
        ([10, 11, 12, 13, 14], True, "no detectable difference"),
        ([11, 12, 13, 14, 15], True, "no detectable difference"),  # one row more on every seed is a coin's five heads
        ([20, 21, 22, 23, 24], True, "better"),
        ([40], True, "too few seeds"),
    ],
)
def test_verdicts_on_counts_of_rows(arm, maximise, expected):
    baseline = [10, 11, 12, 13, 14][: len(arm)]
    difference = statistics.paired_difference(np.divide(arm, ROWS), np.divide(baseline, ROWS), ROWS).interval()
    assert statistics.verdict(difference, maximise) == expected


def test_equal_differences_of_one_row_claim_nothing_whatever_a_row_is_worth():
    baseline = np.array([10, 13, 12, 17, 14]) * 0.3 / ROWS
    found = [statistics.paired_difference(baseline + rows * 0.3 / ROWS, baseline, ROWS).interval() for rows in (1, 20)]
    assert [statistics.verdict(one, True) for one in found] == ["no detectable difference", "better"]


NOISES = {
    "normal": lambda rng, shape: rng.normal(size=shape),
    "skewed": lambda rng, shape: rng.lognormal(size=shape),
    "heavy tails": lambda rng, shape: rng.standard_t(2, size=shape),
    "some collapse": lambda rng, shape: rng.normal(size=shape) - 20 * (rng.random(shape) < 0.2),
    "few rows right": lambda rng, shape: rng.binomial(ROWS, 0.01, size=shape) / ROWS,
}


def verdicts(noise, points, sweeps, tuning_seeds=(), gain=0.0):
    """Of each simulated sweep. A run's luck is the same on validation as on test, which is the worst case."""
    rng, finals = np.random.default_rng(0), {}
    seeds = [*tuning_seeds, *SEEDS]

    def point(arm, number):
        return {
            "settings": {"n": number},
            "method": "",
            "warm_start": None,
            "runs": {str(s): f"{arm}/{number}/{s}" for s in seeds},
        }

    arms = [
        {"name": f"{a}", "table": f"{a}", "compared": {}, "baseline": "0" if a else None}
        | {"points": [point(a, number) for number in range(count)]}
        for a, count in enumerate(points)
    ]
    record = {"seeds": SEEDS, "tuning_seeds": list(tuning_seeds), "metric": "reward", "goal": None, "arms": arms}
    config = {"rows": {"test": ROWS}, "fingerprints": {}, "measures": {}, "arguments": {"data": "", "reward": "shared"}}
    for _ in range(sweeps):
        of_seed = NOISES[noise](rng, len(seeds))
        for a, count in enumerate(points):
            for (number, at), value in np.ndenumerate(NOISES[noise](rng, (count, len(seeds))) + of_seed):
                final = dict.fromkeys(("eval/reward", "test/reward"), value + gain * (a == 1))
                finals[f"{a}/{number}/{seeds[at]}"] = Outcome("finished", None, final, {}, config)
        yield [row.verdict for row in analysis.Analysis(Path(), record, outcomes=finals).rows[1:]]


SHAPES = {
    "two arms": ([1, 1], ()),
    "six arms": ([1] * 6, ()),
    "equal tuning": ([3, 3, 3], ()),
    "only the new arm tuned": ([1, 8], ()),
    "tuned on other seeds": ([1, 8], (100,)),
}


def false_share(noise, shape, sweeps):
    points, tuning_seeds = SHAPES[shape]
    found = verdicts(noise, points, sweeps, tuning_seeds)
    return sum(bool({"better", "worse"} & {*one}) for one in found) / sweeps


@pytest.mark.parametrize("shape", SHAPES)
def test_equal_arms_are_called_different_in_one_sweep_of_twenty_at_most(shape):
    assert false_share("normal", shape, 800) <= 0.05 + 2.5 * math.sqrt(0.05 * 0.95 / 800)


@pytest.mark.slow
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("noise", NOISES)
def test_the_rate_of_false_verdicts_holds_for_noise_that_is_not_normal(noise, shape):
    share = false_share(noise, shape, 4000)
    print(f"{noise}, {shape}: {share:.3f}")
    assert share <= 0.05 + 2.5 * math.sqrt(0.05 * 0.95 / 4000)


def test_a_true_difference_is_found_as_often_as_the_noncentral_t_says():
    found = list(verdicts("normal", [1, 1, 1], 800, gain=3.0))
    power = stats.nct.sf(stats.t.isf(0.025 / 2, 4), 4, 3.0 / math.sqrt(2 / 5))
    assert np.mean([first == "better" for first, _ in found]) == pytest.approx(power, abs=0.04)


@pytest.mark.parametrize("seed", range(20))
def test_verdicts_are_those_of_holms_adjusted_p_values(seed):
    rng = np.random.default_rng(seed)
    baseline, arms = rng.normal(size=8), rng.normal(size=(6, 8)) + rng.uniform(0, 3, size=(6, 1))
    p = np.array([stats.ttest_rel(arm, baseline).pvalue for arm in arms])
    adjusted = np.empty(6)
    adjusted[np.argsort(p)] = np.maximum.accumulate(np.sort(p) * np.arange(6, 0, -1))
    found = statistics.holm({n: statistics.paired_difference(arm, baseline, None) for n, arm in enumerate(arms)}, 6)
    assert [statistics.verdict(found[n], True) != statistics.UNDETECTED for n in range(6)] == list(adjusted < 0.05)


def test_equal_arms_beside_better_ones_are_still_seldom_called_different():
    """Holm's method spends the most on them then."""
    rng, wrong = np.random.default_rng(0), 0
    for _ in range(1000):
        baseline, arms = rng.normal(size=5), rng.normal(size=(4, 5)) + np.array([[50], [50], [0], [0]])
        found = statistics.holm({n: statistics.paired_difference(a, baseline, None) for n, a in enumerate(arms)}, 4)
        wrong += any(statistics.verdict(found[n], True) != statistics.UNDETECTED for n in (2, 3))
    assert 0.03 < wrong / 1000 <= 0.05 + 2.5 * math.sqrt(0.05 * 0.95 / 1000)


@pytest.mark.parametrize(("seeds", "sizes"), [(5, [64]), (40, [64]), (20, [30, 500])])
def test_an_arm_that_only_suits_these_rows_is_not_called_better(seeds, sizes):
    """Each arm has its own chance on each row, and over all possible rows they are equal."""
    rng, wrong = np.random.default_rng(0), np.zeros(2)
    for _ in range(600):
        chances = [rng.beta(0.5, 0.5, size=(2, 1, rows)) for rows in sizes]
        right = [(rng.random((2, seeds, own.shape[-1])) < own).astype(float) for own in chances]
        arm, baseline = np.mean([own.mean(axis=-1) for own in right], axis=0)
        for way, by_row in enumerate(([], [own[0] - own[1] for own in right])):
            interval = statistics.paired_difference(arm, baseline, None, by_row).interval()
            wrong[way] += statistics.verdict(interval, True) != statistics.UNDETECTED
    print(f"{seeds} seeds, {sizes} rows: {wrong / 600}")
    assert wrong[0] / 600 > 0.2 and 0.02 < wrong[1] / 600 <= 0.05 + 2.5 * math.sqrt(0.05 * 0.95 / 600)


@pytest.mark.parametrize(("effect", "comparisons"), [(0.1, 1), (0.5, 3), (1.0, 1), (1.7, 1), (2.6, 5)])
def test_the_seeds_that_a_pilot_asks_for_are_those_of_the_noncentral_t(effect, comparisons):
    def power(seeds):
        return stats.nct.sf(stats.t.isf(0.025 / comparisons, seeds - 1), seeds - 1, effect * math.sqrt(seeds))

    needed = statistics.Difference(0.0, 5, 1.0).seeds_for(effect, comparisons)
    assert power(needed) > 0.79 and power(needed - 1) < 0.81


def test_no_number_of_seeds_makes_up_for_too_few_rows():
    difference = statistics.Difference(0.0, 5, 1.0, row_variance=0.01, rows=100)
    assert difference.seeds_for(0.25) is None and difference.seeds_for(0.5) > 34
