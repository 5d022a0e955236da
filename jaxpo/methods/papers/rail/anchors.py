"""Where a group might branch, and what the controller is told about each such place."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxpo import Context, Episode, to_batch


class Anchor(NamedTuple):
    """The state before a step, which is an action in an environment, and otherwise a token."""

    episode: Episode
    turn: int
    token: int
    entropy: float
    before: int  # generated tokens


class Arm(NamedTuple):
    continuations: int
    temperature: float


@dataclasses.dataclass
class Group:
    """A group in the course of a step. Its rewards grow as it branches."""

    rewards: list[float]
    anchors: list[Anchor]
    entropy: float  # the mean over its steps
    tried: int = 0
    failed: int = 0

    @property
    def is_tied(self) -> bool:
        return min(self.rewards) == max(self.rewards)


class Features(NamedTuple):
    entropy: float
    entropy_above_group: float
    position: float
    tokens_left: float
    own_reward: float
    mean: float
    spread: float
    from_half: float
    tied: float
    size: float
    tried: float
    failed: float
    recent_gain: float
    continuations: float
    temperature: float


def groups_of(episodes: Sequence[Episode], ctx: Context, anchors: int) -> list[Group]:
    """Those with two rewards or more and something to train on, each with its steps of highest entropy."""
    batch = to_batch(episodes, ctx.sampling.max_new_tokens)
    entropy = ctx.inspect(batch, "entropy") if batch.mask.any() else np.zeros(batch.mask.shape)
    rewards, steps = dict[int, list[float]](), dict[int, dict[tuple[int, ...], Anchor]]()
    for index, episode in enumerate(episodes):
        if episode.task.prompt_ids:  # added by the score slot, as a revision is
            continue
        rewards.setdefault(episode.group, []).extend([] if episode.reward is None else [episode.reward])
        for anchor in _steps(episode, entropy[batch.episode == index][batch.mask[batch.episode == index]]):
            turn = episode.turns[anchor.turn]
            # Members that start alike pass through the same states, which count once.
            steps.setdefault(episode.group, {}).setdefault(turn.context + turn.ids[: anchor.token], anchor)
    return [
        Group(
            rewards[group],
            sorted(own.values(), key=lambda anchor: -anchor.entropy)[:anchors],
            float(np.mean([anchor.entropy for anchor in own.values()])),
        )
        for group, own in steps.items()
        if len(rewards[group]) > 1
    ]


def _steps(episode: Episode, entropy: np.ndarray) -> Iterator[Anchor]:
    if not len(entropy):
        return
    before = 0
    for number, turn in enumerate(episode.turns):
        own = entropy[before : before + len(turn.ids)]
        for token, value in enumerate(own.tolist() if episode.ending is None else [float(own.mean())]):
            yield Anchor(episode, number, token, value, before + token)
        before += len(own)


def features(group: Group, anchor: Anchor, arm: Arm, recent_gain: float) -> Features:
    """Scaled for rewards from 0 to 1."""
    mean, length = float(np.mean(group.rewards)), anchor.episode.length
    return Features(
        entropy=anchor.entropy,
        entropy_above_group=anchor.entropy - group.entropy,
        position=anchor.before / length,
        tokens_left=math.log(length - anchor.before) / 4,
        own_reward=anchor.episode.reward or 0.0,
        mean=mean,
        spread=2 * float(np.std(group.rewards)),
        from_half=2 * abs(mean - 0.5),
        tied=group.is_tied,
        size=len(group.rewards) / 16,
        tried=group.tried,
        failed=group.failed,
        recent_gain=10 * recent_gain,
        continuations=arm.continuations / 12,
        temperature=arm.temperature - 1,
    )
