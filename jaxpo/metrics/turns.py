"""Metrics of episodes in an environment. One is solved while its rewards so far add up to 1."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxpo.rollout.episodes import Episode

SOLVED = 1 - 1e-6


def progress(episode: Episode, turns: int) -> list[float]:
    """The sum of an episode's rewards after each turn, carried forward once it has ended."""
    sums = list(itertools.accumulate(feedback.reward for feedback in episode.feedback))
    return sums + sums[-1:] * (turns - len(sums))


def summarise_play(episodes: Sequence[Episode]) -> dict[str, float]:
    if not any(episode.ending for episode in episodes):
        return {}
    actions = [feedback for episode in episodes for feedback in episode.feedback]
    return {
        "turns": len(actions) / len(episodes),
        "invalid_actions": sum(not feedback.valid for feedback in actions) / max(len(actions), 1),
        "out_of_context": float(np.mean([episode.ending == "context" for episode in episodes])),
        "env_errors": sum(episode.ending == "error" for episode in episodes),
    }


def outcomes(episodes: Sequence[Episode]) -> dict[str, tuple[list[float], list[int]]]:
    """For each rate, its value in each episode that it is about, and their groups. A failed one solves nothing."""
    played = [episode for episode in episodes if episode.ending is not None] if _played(episodes) else []
    turns, groups = max((len(episode.feedback) for episode in played), default=0), [e.group for e in played]
    sums = [[0.0] * turns if episode.ending == "error" else progress(episode, turns) for episode in played]
    solved = np.array(sums).reshape(len(played), turns) >= SOLVED
    rates: dict[str, Any] = {
        f"solved_by_turn_{k + 1}": (solved[:, : k + 1].any(1).tolist(), groups) for k in range(turns)
    }
    if played:
        rates["solved"] = solved[:, -1].tolist(), groups
        rates["regressed"] = [any(feedback.reward < 0 for feedback in e.feedback[1:]) for e in played], groups
    if played and not solved[:, 0].all():
        rates["repair_rate"] = solved[~solved[:, 0]].any(1).tolist(), list(itertools.compress(groups, ~solved[:, 0]))
    return rates


def changes(episodes: Sequence[Episode]) -> dict[str, float]:
    """Each episode's first turn against its last."""
    pairs = [(sums[0] >= SOLVED, sums[-1] >= SOLVED) for sums in (progress(e, 0) for e in _played(episodes))]
    return {"fixed": pairs.count((False, True)), "broken": pairs.count((True, False))} if pairs else {}


def _played(episodes: Sequence[Episode]) -> list[Episode]:
    return [episode for episode in episodes if episode.ending not in (None, "error")]
