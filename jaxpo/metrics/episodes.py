"""Episodes summarised as the metrics that a run logs."""

import collections
from collections.abc import Iterable, Sequence

import numpy as np

from jaxpo.metrics import turns
from jaxpo.metrics.statistics import clustered_mean_and_error
from jaxpo.rollout.episodes import Episode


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


def summarise_held_out(episodes: Sequence[Episode]) -> dict[str, float]:
    """`summarise`, with standard errors. Samples of one task are not independent, so the errors are over tasks.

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
    for name, (values, groups) in turns.outcomes(episodes).items():
        summary |= clustered_mean_and_error(name, values, groups)
    return summary | turns.changes(episodes)
