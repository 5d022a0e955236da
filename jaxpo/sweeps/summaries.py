"""Measures of a whole validation curve: its area, and the sampled tokens that it takes to reach a threshold."""

import itertools
import math
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jaxpo.errors import require

_AREA = re.compile(r"area\(([^\s(),]+)\)")
_TOKENS_TO = re.compile(r"tokens_to\(([^\s(),<>]+) ?([<>])= ?(-?\d*\.?\d+(?:e-?\d+)?)\)")

Curves = Mapping[str, Mapping[int, float]]  # of one run


class Summary(NamedTuple):
    """An area, unless it has a threshold."""

    metric: str
    threshold: float | None = None
    rises: bool = True

    @property
    def is_of_training(self) -> bool:
        return self.metric.startswith("train/")


def parse(name: str) -> Summary | None:
    """None for a metric that runs log themselves."""
    if found := _AREA.fullmatch(name):
        return Summary(found[1])
    if found := _TOKENS_TO.fullmatch(name):
        return Summary(found[1], float(found[3]), found[2] == ">")
    require(
        not name.startswith(("area(", "tokens_to(")),
        f'{name!r} cannot be read. Write "area(reward)", "tokens_to(reward >= 0.8)" or "tokens_to(loss <= 0.1)".',
    )
    return None


def logged_name(name: str) -> str:
    """The metric that is summarised, or the name itself."""
    summary = parse(name)
    return summary.metric if summary else name


def summarise(summary: Summary, curves: Curves, by_tokens: bool) -> float | None:
    """The curve's mean height over steps or over sampled tokens; or the tokens, and infinity if they never sufficed."""
    name = summary.metric.removeprefix("train/") if summary.is_of_training else f"eval/{summary.metric}"
    curve, sampled = curves.get(name), curves.get("sampled_tokens", {})
    if not curve:
        return None
    steps = sorted(curve)
    totals = list(itertools.accumulate(sampled.get(step, 0) for step in range(steps[-1] + 1)))
    if summary.threshold is None:
        costs = [totals[step] for step in steps] if by_tokens else steps
        if costs[-1] == 0:
            return curve[steps[-1]]
        heights = [curve[step] for step in steps]
        # Tokens that a method's set-up samples are spent at the starting height.
        return float(np.trapezoid([heights[0], *heights], [0, *costs])) / costs[-1]
    if not totals[-1]:
        return None
    for step in steps:
        if (curve[step] >= summary.threshold) if summary.rises else (curve[step] <= summary.threshold):
            return totals[step]
    return math.inf


def horizon(tokens: Sequence[float], budgets: Sequence[float]) -> float:
    """Where all runs' counts are cut off: at the least that a run sampled without reaching the threshold.

    With each run's own budget in its place, an arm that gave up sooner would look quicker.
    """
    return min((budget for own, budget in zip(tokens, budgets, strict=True) if own == math.inf), default=math.inf)
