"""The lines of `samples.jsonl`: which of a step's episodes are kept, and what is written of each."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxpo.data import conventions, mixes, rows
from jaxpo.rollout.episodes import Episode, Turn, by_group
from jaxpo.training.batch import Batch

if TYPE_CHECKING:
    from jaxtyping import Float

_GROUPS, _OF_EACH_GROUP = 3, 4


def sample_line(episode: Episode) -> dict[str, Any]:
    row = conventions.with_reference(episode.task.row)
    line = {
        "group": episode.group,
        "row": episode.task.place.rpartition("/")[2],  # without its folders, since files may move
        "prompt": rows.prompt_text(episode.task.row),
        "completion": episode.completion,
        "tokens": episode.length,
        "finish": episode.turns[-1].finish,
    }
    line |= {name: row[name] for name in ("id", "answer", mixes.COLUMN) if isinstance(row.get(name), str | int)}
    if episode.preface:
        line |= {"preface": episode.preface}
    if episode.ending is not None:
        line |= {"ending": episode.ending, "turns": list(map(_turn_line, episode.turns))}
        if episode.error:
            line |= {"error": episode.error}
    return line | ({"reward": episode.reward, "rewards": dict(episode.rewards)} if episode.scored else {})


def _turn_line(turn: Turn) -> dict[str, Any]:
    if (feedback := turn.feedback) is None:
        return {"action": turn.text}
    instead = {} if feedback.instead is None else {"instead": feedback.instead}
    return {"action": turn.text, **instead, "observation": feedback.text, "reward": feedback.reward}


def training_lines(
    step: int, episodes: Sequence[Episode], batch: Batch | None, token_texts: Callable[[Sequence[int]], list[str]]
) -> list[dict[str, Any]]:
    """A spread of the step's own episodes. The one with the highest reward, and the lowest, go token by token."""
    chosen, lines = spread([one for one in episodes if one.scored and not one.is_from_before(step)], step), []
    extremes = (max(chosen, key=_reward), min(chosen, key=_rewarded)) if chosen else ()
    for episode in chosen:
        line, advantages = sample_line(episode), None if batch is None else _advantages(episode, batch)
        if advantages is not None:
            line["advantage"] = round(float(advantages.mean()), 4)
        if any(episode is one for one in extremes) and all(turn.logp is not None for turn in episode.turns):
            line["token_texts"] = [text for turn in episode.turns for text in token_texts(turn.ids)]
            line["token_logp"] = [round(logp, 2) for turn in episode.turns for logp in turn.logp or ()]
            if advantages is not None and np.ptp(advantages) > 0:
                line["token_advantages"] = [round(advantage, 3) for advantage in advantages.tolist()]
        lines.append(line)
    return lines


def spread(episodes: Sequence[Episode], step: int) -> list[Episode]:
    """Of the groups with the highest and the lowest reward, and one more in turn: members from worst to best."""
    groups = by_group(episodes)
    if not groups:
        return []
    in_turn = [*list(groups)[step % len(groups) :], *groups]
    wanted = [*dict.fromkeys([max(episodes, key=_reward).group, min(episodes, key=_rewarded).group, *in_turn])]
    chosen = []
    for group in (group for group in groups if group in wanted[:_GROUPS]):
        ranked = sorted(groups[group], key=_rewarded)
        scored = max(sum(one.reward is not None for one in ranked), 1)
        places = {*np.linspace(0, scored - 1, _OF_EACH_GROUP).round().astype(int).tolist(), len(ranked) - 1}
        if scored < _OF_EACH_GROUP:
            places |= set(range(min(len(ranked), _OF_EACH_GROUP)))
        chosen += [one for one in groups[group] if any(one is ranked[place] for place in places)]
    return chosen


def _reward(episode: Episode) -> float:
    return -np.inf if episode.reward is None else episode.reward


def _rewarded(episode: Episode) -> float:
    """With the unscored last, so that they are not taken for the lowest."""
    return np.inf if episode.reward is None else episode.reward


def _advantages(episode: Episode, batch: Batch) -> Float[np.ndarray, " tokens"] | None:
    """They are found by their tokens, since a slot may have dropped, added or reordered rows."""
    if "advantage" not in batch.columns:
        return None
    values = np.broadcast_to(batch.columns["advantage"].reshape(len(batch.mask), -1), batch.mask.shape)
    own_rows, found = np.flatnonzero(batch.group == episode.group), []
    if "reward" in batch.columns and episode.reward is not None:  # equal texts may have had different rewards
        own_rows = own_rows[
            np.argsort(np.abs(batch.columns["reward"][own_rows].ravel() - episode.reward), kind="stable")
        ]
    for turn in episode.turns:
        for row in own_rows:
            whole, start = (
                (*batch.prompts[row], *batch.tokens[row].tolist()),
                len(turn.context) - len(batch.prompts[row]),
            )
            if start >= 0 and whole[: len(turn.context) + len(turn.ids)] == turn.context + turn.ids:
                found.append(values[row, start : start + len(turn.ids)])
                break
        else:
            return None
    advantages = np.concatenate(found)
    return advantages if len(advantages) and np.isfinite(advantages).all() else None
