"""Proximal Policy Optimization (arXiv 1707.06347), with a value head on the policy's own hidden states."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from jaxpo import Batch, Context, Episode, Method, Metrics, Sampling, Slot, Term, advantages, losses, to_batch
from jaxpo.errors import require, require_at_least
from jaxpo.methods import Update, online, rewards, rollouts
from jaxpo.rewards import RewardSpec
from jaxpo.usercode import Function

if TYPE_CHECKING:
    from jaxtyping import Shaped


def ppo(
    *,
    reward: RewardSpec,
    gamma: float = 1.0,
    lam: float = 0.95,
    whiten: bool = True,
    kl_reward: float = 0.0,
    value_loss: Function = losses.clipped_value,
    value_weight: float = 0.1,
    group_size: int = 1,
    update: Update = Update(),
    sampling: Sampling = Sampling(),
    eval_temperature: float = 0.0,
) -> Method:
    """Learn a value for every token, and move towards the tokens that did better than it expected.

    Args:
        gamma: The discount for each token.
        lam: GAE's lambda: at 1 a token is judged by the final reward alone, at 0 by the next value alone.
        whiten: Give the batch's advantages a mean of 0 and a spread of 1.
        kl_reward: Take this times its log-ratio to the starting model from each token's reward.
        value_loss: The loss of the value head.
        value_weight: Its weight in the objective.
    """
    require(0 <= gamma <= 1 and 0 <= lam <= 1, "--gamma and --lam must be between 0 and 1.")
    require_at_least(0, kl_reward=kl_reward, value_weight=value_weight)
    require(sampling.temperature > 0, "--temperature 0 tries nothing new, so nothing is learnt.")
    credit = functools.partial(_credit, gamma=gamma, lam=lam, whiten=whiten, kl_reward=kl_reward)
    return online(
        collect=rollouts(group_size),
        score=rewards(reward),
        credit=Slot(lambda ctx: None, credit, columns=("old_value", "returns")),
        update=update.slot(Term("value", value_loss, value_weight, update.reduction)),
        sampling=sampling,
        eval_temperature=eval_temperature,
        value_head=True,
    )


def _credit(
    state: None, episodes: Sequence[Episode], ctx: Context, *, gamma: float, lam: float, whiten: bool, kl_reward: float
) -> tuple[None, Batch, Metrics]:
    batch = to_batch(episodes, ctx.sampling.max_new_tokens)
    found = ctx.inspect_many(batch, ["logp", "value"])
    batch = batch.with_columns(old_logp=found["logp"], old_value=found["value"])
    penalty = np.zeros(batch.mask.shape, np.float32)
    if kl_reward:
        batch = batch.with_columns(ref_logp=ctx.inspect(batch, model="ref"))
        penalty = kl_reward * (found["logp"] - batch.columns["ref_logp"])

    # An episode whose history was rewritten has several rows, and its return runs through them all.
    place = batch.episode, np.arange(len(batch.episode)) - np.searchsorted(batch.episode, batch.episode)

    def by_episode(rows: Shaped[np.ndarray, "N T"]) -> Shaped[np.ndarray, "E S"]:
        joined = np.zeros((len(episodes), place[1].max() + 1, rows.shape[1]), rows.dtype)
        joined[place] = rows
        return joined.reshape(len(episodes), -1)

    mask, reward = by_episode(batch.mask), by_episode(-penalty)
    last = mask.shape[1] - 1 - mask[:, ::-1].argmax(axis=1)
    reward[np.arange(len(episodes)), last] += [episode.reward or 0 for episode in episodes]  # the unscored are masked
    estimates = advantages.gae(reward, by_episode(found["value"]), mask, gamma=gamma, lam=lam)
    advantage, returns = (np.asarray(a).reshape(len(episodes), -1, batch.mask.shape[1])[place] for a in estimates)

    metrics = {}
    if batch.mask.any() and (spread := returns[batch.mask].var()) > 0:
        metrics["value/explained_variance"] = float(1 - advantage[batch.mask].var() / spread)
    advantage = advantages.whiten(advantage, batch.mask) if whiten else advantage
    return state, batch.with_columns(advantage=advantage, returns=returns), metrics
