"""An arm's learning curve over its seeds, against steps, tokens and seconds."""

from __future__ import annotations

from collections.abc import Sequence
from statistics import fmean
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from jaxpo.sweeps.statistics import t_interval
from jaxpo.sweeps.summaries import Curves

if TYPE_CHECKING:
    from jaxtyping import Float

_TRAINING_POINTS = 20


class Band(NamedTuple):
    """`costs` says what had been spent at each point: `steps`, `sampled tokens`, `tokens` and `seconds`."""

    costs: dict[str, Float[np.ndarray, " P"]]
    mean: Float[np.ndarray, " P"]
    margin: Float[np.ndarray, " P"]


def band(runs: Sequence[Curves], name: str) -> Band | None:
    """Of `eval/...` at each evaluation, or of `train/...` averaged over stretches of steps."""
    split, _, metric = name.partition("/")
    curves = [run.get(metric if split == "train" else name, {}) for run in runs]
    shared = sorted(set.intersection(*map(set, curves))) if curves else []
    if not shared:
        return None
    stretches = np.array_split(shared, min(len(shared), _TRAINING_POINTS) if split == "train" else len(shared))
    points = [[steps] * len(runs) for steps in stretches]  # at each point, each run's steps
    ends = [max(curve) for curve in curves]
    if split != "train" and max(ends) > shared[-1]:  # a budget of tokens ends each seed at a step of its own
        points.append([np.array([end]) for end in ends])
    intervals = [
        t_interval([fmean(curve[s] for s in steps) for curve, steps in zip(curves, point, strict=True)])
        for point in points
    ]

    def spent(*names: str) -> Float[np.ndarray, " P"]:
        by_step = [[sum(run.get(n, {}).get(s, 0) for n in names) for s in range(max(ends) + 1)] for run in runs]
        # The median over seeds passes over the one run that compiled for them all.
        totals = np.cumsum([np.median(by_step, axis=0)] * len(runs) if "step_seconds" in names else by_step, axis=1)
        return np.array(
            [fmean(own[steps].mean() for own, steps in zip(totals, point, strict=True)) for point in points]
        )

    costs = {
        "steps": np.array([np.mean(point) for point in points]),
        "sampled tokens": spent("sampled_tokens"),
        "tokens": spent("tokens"),
        "seconds": spent("step_seconds", "set_up_seconds"),
    }
    return Band(costs, *np.array([(one.mean, one.margin) for one in intervals]).T)
