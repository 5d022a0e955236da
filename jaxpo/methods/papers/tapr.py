"""Test-Aware Policy Refinement (arXiv 2608.00494): each turn gets its own advantage."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from jaxpo import Batch, Context, Episode, Method, Metrics, Sampling, Slot, advantages, to_batch
from jaxpo.errors import require
from jaxpo.methods import Update, online, require_groups, rewards, rollouts
from jaxpo.metrics import SOLVED, progress
from jaxpo.usercode import Function, inputs_of, name_of

Mode = Literal["ratio", "delta", "outcome"]


def tapr(
    *,
    mode: Mode = "ratio",
    advantage: Function = advantages.group_relative,
    group_size: int = 8,
    update: Update = Update(),
    sampling: Sampling = Sampling(),
    eval_temperature: float = 0.0,
) -> Method:
    """Credit each turn in an environment with the progress from there on, such as the share of tests passed.

    Args:
        mode: A turn's return: the mean progress from it on, the progress still to come, or 1 if solved in the end.
    """
    require_groups(group_size, sampling, advantage)
    return online(
        collect=rollouts(group_size),
        score=rewards("env"),
        credit=per_turn(mode, advantage),
        update=update.slot(),
        sampling=sampling,
        eval_temperature=eval_temperature,
    )


def per_turn(mode: Mode = "ratio", advantage: Function = advantages.group_relative) -> Slot:
    """Credit: compare each turn's return within its group and turn. Episodes that have ended stay in the comparison."""
    require(mode in ("ratio", "delta", "outcome"), f"--mode must be ratio, delta or outcome, not {mode!r}.")
    names = inputs_of(advantage)
    require(set(names) <= {"reward", "group"}, f"{name_of(advantage)} may ask only for reward and group.")

    def init(ctx: Context) -> None:
        require(ctx.environment, "Credit for each turn needs an --env.")

    def step(state: None, episodes: Sequence[Episode], ctx: Context) -> tuple[None, Batch, Metrics]:
        assert ctx.environment is not None
        returns = np.array([_returns(episode, ctx.environment.turns, mode) for episode in episodes])
        group = np.unique([episode.group for episode in episodes], return_inverse=True)[1]
        of_turns = [advantage(*({"reward": own, "group": group}[name] for name in names)) for own in returns.T]
        batch = to_batch(episodes, ctx.sampling.max_new_tokens)
        by_token, found = np.zeros(batch.mask.shape), np.transpose(of_turns)
        # A row's trained tokens are its episode's generated ones, in order.
        by_token[batch.mask] = [
            value
            for index, episode in enumerate(episodes)
            if batch.mask[batch.episode == index].any()
            for value in found[index][_action_of_each_token(episode)]
        ]
        return state, batch.with_columns(advantage=by_token), {}

    return Slot(init, step)


def _returns(episode: Episode, turns: int, mode: Mode) -> np.ndarray:
    if episode.reward is None or episode.ending == "error":
        return np.full(turns, np.nan, np.float32)
    reached = np.array(progress(episode, turns))
    if mode == "ratio":
        returns = reached[::-1].cumsum()[::-1] / np.arange(turns, 0, -1)
    else:
        returns = reached[-1] - np.append(0, reached[:-1]) if mode == "delta" else np.full(turns, reached[-1] >= SOLVED)
    returns = returns + (episode.reward - reached[-1])  # what other rewards, or a penalty, gave the whole episode
    # Sums of differences leave rounding errors, which standardising a tied group would blow up.
    return returns.round(8).astype(np.float32)


def _action_of_each_token(episode: Episode) -> np.ndarray:
    answered = [turn.feedback is not None for turn in episode.turns]
    return np.repeat(np.cumsum([0, *answered[:-1]]), [len(turn.ids) for turn in episode.turns])
