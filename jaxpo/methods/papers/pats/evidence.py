"""What a group's episodes show, as a card that a refiner can read. All of it is pure."""

import collections
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from jaxpo import Episode

_LISTED = 3
_QUOTED_CHARACTERS = 60
_QUOTED_TURNS = 12
_LEAD = 0.25  # how much commoner among the successes an action must be
_TOLERANCE = 1e-6


class Card(NamedTuple):
    """The evidence of one group. Lists have the strongest first, and text is shortened.

    Attributes:
        success: The share of its episodes that succeeded.
        helpful_actions: Valid ones that are commoner in successes than in failures. If none succeeded, the episodes
            with the highest reward stand in for the successes, unless all are level.
        invalid_actions: Those that recur in failures.
        failure_feedback: Observations that recur in failures.
        invalid, repeated: In failures, how many actions were invalid, and how many were the same as an earlier one.
        a_success, a_failure: The actions of the shortest such episode, if there is one.
        dead_ends: Valid actions that several failures ended on or repeated, and that no success or stand-in took.
    """

    id: int
    task_type: str
    success: float
    helpful_actions: tuple[str, ...]
    invalid_actions: tuple[str, ...]
    failure_feedback: tuple[str, ...]
    invalid: int
    repeated: int
    a_success: tuple[str, ...]
    a_failure: tuple[str, ...]
    dead_ends: tuple[str, ...] = ()


def make_card(number: int, task_type: str, group: Sequence[Episode], success_reward: float) -> Card:
    """From episodes that all have a reward. Their order does not matter."""
    won = [e for e in group if (e.reward or 0) >= success_reward - _TOLERANCE]
    lost = [e for e in group if (e.reward or 0) < success_reward - _TOLERANCE]
    better, worse = (won, lost) if won else _closest_and_rest(lost)
    in_better, in_worse = (_episodes_with(episodes, lambda e: actions(e, valid=True)) for episodes in (better, worse))
    leads = {
        action: count / len(better) - in_worse[action] / len(worse) for action, count in in_better.items() if worse
    }
    stuck = _episodes_with(worse, lambda e: [action for action in _stuck_on(e) if action not in in_better])
    return Card(
        id=number,
        task_type=task_type,
        success=len(won) / len(group),
        helpful_actions=strongest(leads, _LEAD)[:_LISTED],
        invalid_actions=strongest(_episodes_with(lost, lambda e: actions(e, valid=False)), 2)[:_LISTED],
        failure_feedback=strongest(_episodes_with(lost, lambda e: [_quoted(f.text) for f in e.feedback]), 2)[:_LISTED],
        invalid=sum(not feedback.valid for episode in lost for feedback in episode.feedback),
        repeated=sum(len(actions(episode)) - len(set(actions(episode))) for episode in lost),
        a_success=_shortest(won),
        a_failure=_shortest(lost),
        dead_ends=strongest(stuck, 2)[:_LISTED],
    )


def actions(episode: Episode, valid: bool | None = None) -> list[str]:
    """All of them, or only the valid or the invalid ones. Without an environment, the completion is the only one."""
    answered = [(turn.text, turn.feedback.valid) for turn in episode.turns if turn.feedback is not None]
    return [_quoted(text) for text, own in answered or [(episode.completion, True)] if valid in (None, own)]


def strongest(weights: dict[str, float] | collections.Counter[str], least: float) -> tuple[str, ...]:
    return tuple(sorted((text for text in weights if text and weights[text] >= least), key=lambda t: (-weights[t], t)))


def _closest_and_rest(failures: Sequence[Episode]) -> tuple[list[Episode], list[Episode]]:
    """Those with the highest reward, and the others. If all are level, none came closer."""
    highest = max(e.reward or 0 for e in failures) - _TOLERANCE
    rest = [e for e in failures if (e.reward or 0) < highest]
    if not rest:
        return [], list(failures)
    return [e for e in failures if (e.reward or 0) >= highest], rest


def _stuck_on(episode: Episode) -> list[str]:
    """The valid actions that it ended on or repeated. The others may only have led there."""
    valid, last = actions(episode, valid=True), actions(episode)[-1]
    return [action for action in valid if action == last or valid.count(action) > 1]


def _episodes_with(episodes: Iterable[Episode], items: Callable[[Episode], list[str]]) -> collections.Counter[str]:
    return collections.Counter(item for episode in episodes for item in set(items(episode)))


def _shortest(episodes: Iterable[Episode]) -> tuple[str, ...]:
    return tuple(min(map(actions, episodes), key=lambda own: (len(own), own), default=[])[:_QUOTED_TURNS])


def _quoted(text: str) -> str:
    return " ".join(text.split())[:_QUOTED_CHARACTERS].strip()
