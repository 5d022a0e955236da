"""Sample on held-out tasks, and summarise episodes as metrics."""

import collections
import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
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


def mean_and_error(name: str, values: Sequence[float]) -> dict[str, float]:
    """The mean and, given two values or more, its standard error."""
    summary = {name: float(np.mean(values))} if values else {}
    if len(values) > 1:
        summary[f"{name}_stderr"] = float(np.std(values, ddof=1) / math.sqrt(len(values)))
    return summary


def clustered_mean_and_error(name: str, values: Sequence[float], clusters: Sequence[Hashable]) -> dict[str, float]:
    """The mean, with a standard error that allows for values of one cluster, such as a prompt, being alike."""
    mean, residuals = float(np.mean(values)), collections.defaultdict[Hashable, float](float)
    for value, cluster in zip(values, clusters, strict=True):
        residuals[cluster] += float(value) - mean
    if (count := len(residuals)) < 2:
        return {name: mean}
    variance = count / (count - 1) * sum(residual**2 for residual in residuals.values()) / len(values) ** 2
    return {name: mean, f"{name}_stderr": math.sqrt(variance)}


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
    """Samples of one task are not independent, so the error is over tasks."""
    summary = summarise(episodes) | mean_and_error("reward", [float(np.mean(g)) for g in rewards_by_group(episodes)])
    for name in [key for key in summary if key.startswith("reward/")]:
        having = [episode for episode in episodes if name.removeprefix("reward/") in episode.rewards]
        values = [episode.rewards[name.removeprefix("reward/")] for episode in having]
        summary |= clustered_mean_and_error(name, values, [episode.group for episode in having])
    for name, (values, groups) in turn_metrics.outcomes(episodes).items():
        summary |= clustered_mean_and_error(name, values, groups)
    return summary | turn_metrics.changes(episodes)


def pass_at(k: int, episodes: Sequence[Episode], threshold: float) -> dict[str, float]:
    """The chance that one of k samples reaches the threshold, by the unbiased estimate of arXiv 2107.03374.

    A task with fewer than k scored samples is left out.
    """
    chances = [
        1 - math.comb(sum(reward < threshold for reward in group), k) / math.comb(len(group), k)
        for group in rewards_by_group(episodes)
        if len(group) >= k
    ]
    return mean_and_error(f"pass@{k}", chances)
