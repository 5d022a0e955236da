"""Sample on held-out tasks, and summarise episodes as metrics."""

import collections
import math
import re
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

import numpy as np

from jaxpo.data.sources import Task
from jaxpo.mesh import batch_shards
from jaxpo.rollout.episodes import Episode
from jaxpo.training import turn_metrics
from jaxpo.training.context import Context

# An accelerator decodes a few hundred sequences nearly as fast as one.
_SEQUENCES_PER_CPU, _SEQUENCES_PER_ACCELERATOR = 64, 512
_SEQUENCES_PER_PART = 64
Z_95 = 1.959964
ERRORS = ("_stderr", "_low", "_high")  # the endings of the names that go with a mean
_NO_RATE = re.compile(r"gain|over_|loss|_kl|margin|logp|_reward$|_score$")  # though they may all be 0

T = TypeVar("T")


def sample_held_out(
    tasks: Sequence[Task], ctx: Context, samples: int, temperature: float, most: int | None = None
) -> list[Episode]:
    """Episodes for every task, sampled in parts of nearly equal size, which is at most two shapes to compile."""
    mesh = ctx.resources.architecture.mesh
    each = _SEQUENCES_PER_CPU if mesh.devices.flat[0].platform == "cpu" else _SEQUENCES_PER_ACCELERATOR
    most = most or max(each * batch_shards(mesh) // samples, 1)
    size = math.ceil(len(tasks) / math.ceil(len(tasks) / most))
    episodes = []
    for start in range(0, len(tasks), size):
        episodes += ctx.sample(tasks[start : start + size], samples, temperature=temperature)
    return episodes


def in_parts(items: Sequence[T], ctx: Context) -> Iterator[tuple[Sequence[T], Context]]:
    """As many as are sampled at once, and a context in which a part of any size compiles little."""
    most = _SEQUENCES_PER_PART * batch_shards(ctx.resources.architecture.mesh)
    return ((items[start : start + most], ctx.replace(pads=True)) for start in range(0, len(items), most))


def rewards_by_group(episodes: Iterable[Episode]) -> list[list[float]]:
    """The rewards of each group that has any."""
    groups = collections.defaultdict(list)
    for episode in episodes:
        if episode.reward is not None:
            groups[episode.group].append(episode.reward)
    return list(groups.values())


def wilson(rate: float, count: float) -> tuple[float, float]:
    """The 95% interval of a rate over this many independent trials. Unlike the normal one, it has a width at 0."""
    centre, shrink = rate + Z_95**2 / (2 * count), 1 + Z_95**2 / count
    margin = Z_95 * math.sqrt(rate * (1 - rate) / count + Z_95**2 / (4 * count**2))
    return (centre - margin) / shrink if rate > 0 else 0.0, (centre + margin) / shrink if rate < 1 else 1.0


def mean_and_error(name: str, values: Sequence[float]) -> dict[str, float]:
    return clustered_mean_and_error(name, values, range(len(values))) if values else {}


def clustered_mean_and_error(name: str, values: Sequence[float], clusters: Sequence[Hashable]) -> dict[str, float]:
    """The mean, with a standard error that allows for values of one cluster, such as a prompt, being alike.

    A rate also gets `_low` and `_high`. At 0 or 1 its values have no spread, so its error comes from those.
    """
    mean, residuals = float(np.mean(values)), collections.defaultdict[Hashable, float](float)
    for value, cluster in zip(values, clusters, strict=True):
        residuals[cluster] += float(value) - mean
    if (count := len(residuals)) < 2:
        return {name: mean}
    spread = sum(residual**2 for residual in residuals.values()) / len(values) ** 2
    summary = {name: mean, f"{name}_stderr": math.sqrt(count / (count - 1) * spread)}
    if set(values) <= {0, 1} and not _NO_RATE.search(name):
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


def summarise(episodes: Sequence[Episode]) -> dict[str, float]:
    """Means over scored episodes. Lengths count every episode, trained on or not."""
    parts = collections.defaultdict(list)
    for episode in episodes:
        if episode.reward is not None:
            parts["reward"].append(episode.reward)
        for name, value in episode.rewards.items():
            parts[f"reward/{name}"].append(value)
    if len(parts) == 2 and "reward/score" not in parts and parts.get("reward") == list(parts.values())[1]:
        parts.popitem()  # the only part is the whole
    return {name: float(np.mean(values)) for name, values in parts.items()} | {
        "completion_length": float(np.mean([episode.length for episode in episodes])),
        "truncated": float(np.mean([episode.is_truncated for episode in episodes])),
        "unscored": sum(episode.scored and episode.reward is None for episode in episodes),
        **turn_metrics.summarise_play(episodes),
    }


def summarise_held_out(episodes: Sequence[Episode]) -> dict[str, float]:
    """Samples of one task are not independent, so the error is over tasks.

    An unscored episode counts as the worst, and as at most 0, or failing on the hard rows would raise the mean.
    """
    summary = summarise(episodes)
    for name in [key for key in summary if key.partition("/")[0] == "reward"]:
        found = [(e, e.reward if name == "reward" else e.rewards.get(name.removeprefix("reward/"))) for e in episodes]
        worst = min(0.0, *(value for _, value in found if value is not None))
        counted = [
            (e.group, worst if value is None else value) for e, value in found if value is not None or e.reward is None
        ]
        summary |= clustered_mean_and_error(name, [value for _, value in counted], [group for group, _ in counted])
    for name, (values, groups) in turn_metrics.outcomes(episodes).items():
        summary |= clustered_mean_and_error(name, values, groups)
    return summary | turn_metrics.changes(episodes)


def pass_at(k: int, passes: Iterable[Sequence[bool]]) -> dict[str, float]:
    """The chance that one of k of a task's samples passes, by the unbiased estimate of arXiv 2107.03374."""
    chances = [1 - math.comb(len(own) - sum(own), k) / math.comb(len(own), k) for own in passes]
    return mean_and_error(f"pass@{k}", chances)
