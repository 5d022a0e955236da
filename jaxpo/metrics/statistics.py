"""Means with their errors, and measures of ranking."""

import collections
import math
from collections.abc import Hashable, Iterable, Mapping, Sequence

import numpy as np

Z_95 = 1.959964
ERRORS = ("_stderr", "_low", "_high")  # the endings of the names that go with a mean


def wilson(rate: float, count: float) -> tuple[float, float]:
    """The 95% interval of a rate over this many independent trials. Unlike the normal one, it has a width at 0."""
    centre, shrink = rate + Z_95**2 / (2 * count), 1 + Z_95**2 / count
    margin = Z_95 * math.sqrt(rate * (1 - rate) / count + Z_95**2 / (4 * count**2))
    return (centre - margin) / shrink if rate > 0 else 0.0, (centre + margin) / shrink if rate < 1 else 1.0


def mean_and_error(name: str, values: Sequence[float], *, may_be_rate: bool = True) -> dict[str, float]:
    """The mean of independent values as `name`, and its standard error as `name_stderr`."""
    return clustered_mean_and_error(name, values, range(len(values)), may_be_rate=may_be_rate) if values else {}


def clustered_mean_and_error(
    name: str, values: Sequence[float], clusters: Sequence[Hashable], *, may_be_rate: bool = True
) -> dict[str, float]:
    """The mean, with a standard error that allows for values of one cluster, such as a prompt, being alike.

    Values that are all 0 or 1 are taken for a rate, unless `may_be_rate` is false. A rate also gets its Wilson interval
    as `_low` and `_high`. At 0 or 1 its values have no spread, so its error comes from that interval.
    """
    mean, residuals = float(np.mean(values)), collections.defaultdict[Hashable, float](float)
    for value, cluster in zip(values, clusters, strict=True):
        residuals[cluster] += float(value) - mean
    if (count := len(residuals)) < 2:
        return {name: mean}
    spread = sum(residual**2 for residual in residuals.values()) / len(values) ** 2
    summary = {name: mean, f"{name}_stderr": math.sqrt(count / (count - 1) * spread)}
    if may_be_rate and set(values) <= {0, 1}:
        low, high = wilson(mean, min(mean * (1 - mean) / spread, len(values)) if spread else count)
        summary |= {f"{name}_low": low, f"{name}_high": high}
        summary[f"{name}_stderr"] = summary[f"{name}_stderr"] or (high - low) / (2 * Z_95)
    return summary


def interval(metrics: Mapping[str, float], name: str) -> tuple[float, float] | None:
    """The 95% interval of a logged mean."""
    if f"{name}_low" in metrics:
        return metrics[f"{name}_low"], metrics[f"{name}_high"]
    error = metrics.get(f"{name}_stderr")
    return None if error is None else (metrics[name] - Z_95 * error, metrics[name] + Z_95 * error)


def concordance(scores: Sequence[float], truths: Sequence[float]) -> float | None:
    """Of the pairs whose truths differ, the share that the scores put in order; a tie is half. The AUC, for labels."""
    score, truth = np.asarray(scores), np.asarray(truths)
    ahead = pairs = 0.0
    for level in np.unique(truth)[1:]:
        below, here = np.sort(score[truth < level]), score[truth == level]
        ahead += (np.searchsorted(below, here, "left") + np.searchsorted(below, here, "right")).sum() / 2
        pairs += len(below) * len(here)
    return ahead / pairs if pairs else None


def pass_at(k: int, passes: Iterable[Sequence[bool]]) -> dict[str, float]:
    """The chance that one of k of a task's samples passes, by the unbiased estimate of arXiv 2107.03374."""
    chances = [1 - math.comb(len(own) - sum(own), k) / math.comb(len(own), k) for own in passes]
    return mean_and_error(f"pass@{k}", chances)
