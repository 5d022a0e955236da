"""Episodes summarised as the metrics that a run logs."""

import collections
from collections.abc import Iterable, Sequence

import numpy as np

from jaxpo.data import mixes
from jaxpo.metrics import turns
from jaxpo.metrics.statistics import clustered_mean_and_error, pass_at
from jaxpo.rollout.episodes import Episode, by_group


def rewards_by_group(episodes: Iterable[Episode]) -> list[list[float]]:
    """The rewards of each group that has any."""
    groups = collections.defaultdict(list)
    for episode in episodes:
        if episode.reward is not None:
            groups[episode.group].append(episode.reward)
    return list(groups.values())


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
        **turns.summarise_play(episodes),
    }


def summarise_training(episodes: Sequence[Episode]) -> dict[str, float]:
    """What a step logs besides: the policy's mean entropy, the rewards' spread, and each source's reward."""
    metrics, by_source = {}, collections.defaultdict(list)
    entropies = [turn.entropy for episode in episodes for turn in episode.turns if turn.entropy]
    if entropies:
        metrics["entropy"] = sum(map(sum, entropies)) / sum(map(len, entropies))
    scored = [episode for episode in episodes if episode.reward is not None]
    if len(scored) > 1:
        metrics["reward_std"] = float(np.std(np.array([episode.reward for episode in scored]), ddof=1))
    for episode in scored:
        if mixes.COLUMN in episode.task.row:
            by_source[episode.task.row[mixes.COLUMN]].append(episode.reward)
    return metrics | {f"source/{name}/reward": float(np.mean(np.array(own))) for name, own in by_source.items()}


def summarise_held_out(episodes: Sequence[Episode]) -> dict[str, float]:
    """`summarise`, with standard errors. Samples of one task are not independent, so the errors are over tasks.

    An unscored episode counts as the worst, and as at most 0, or failing on the hard rows would raise the mean.
    """
    summary = summarise(episodes)
    for name in [key for key in summary if key.partition("/")[0] == "reward"]:
        part = name.removeprefix("reward/")
        found = [episode.reward if name == "reward" else episode.rewards.get(part) for episode in episodes]
        worst = min(0.0, *(value for value in found if value is not None))
        values, groups = [], []
        for episode, value in zip(episodes, found, strict=True):
            if value is not None or episode.reward is None:  # otherwise this part does not apply to it
                values.append(worst if value is None else value)
                groups.append(episode.group)
        summary |= clustered_mean_and_error(name, values, groups)
    for name, (values, groups) in turns.outcomes(episodes).items():
        summary |= clustered_mean_and_error(name, values, groups)
    return summary | turns.changes(episodes)


def summarise_passes(episodes: Sequence[Episode], samples: int) -> dict[str, float]:
    """pass@k for several samples of each task, if they were played, or their rewards tell only right from wrong."""
    is_clear = all(episode.ending is not None or episode.reward in (0, 1, None) for episode in episodes)
    if samples == 1 or not is_clear:
        return {}
    return pass_at(samples, [[(e.reward or 0) >= turns.SOLVED for e in group] for group in by_group(episodes).values()])
