"""Clip-Cov and KL-Cov (arXiv 2505.22617): keep the entropy up, by restraining the few tokens that lower it most."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxpo import Batch, Context, Episode, Method, Metrics, Sampling, Slot, advantages, losses
from jaxpo.errors import require
from jaxpo.methods import Update, as_slot, online, require_groups, rewards, rollouts
from jaxpo.rewards import RewardSpec
from jaxpo.usercode import Function

# From the trained tokens' covariances, and how many to select, to the places of those that are selected.
Select = Callable[[np.ndarray, int, Context], np.ndarray]


def clip_cov(
    *,
    reward: RewardSpec,
    token_share: float = 2e-4,
    covariance_low: float = 1.0,
    covariance_high: float = 5.0,
    advantage: Function = advantages.group_relative,
    group_size: int = 8,
    update: Update = Update(loss=losses.clip_cov),
    sampling: Sampling = Sampling(),
    eval_temperature: float = 0.0,
) -> Method:
    """GRPO without the gradient of a few random tokens whose log-probability covaries strongly with their advantage.

    Args:
        token_share: The share of the batch's tokens to select, though at least one.
        covariance_low: They are drawn from those with a covariance above this,
        covariance_high: and below this.
    """
    require(covariance_low < covariance_high, "--covariance-low must be below --covariance-high.")

    def select(covariance: np.ndarray, count: int, ctx: Context) -> np.ndarray:
        in_band = np.flatnonzero((covariance_low < covariance) & (covariance < covariance_high))
        return ctx.rng().permutation(in_band)[:count]

    return _method(select, token_share, reward, advantage, group_size, update, sampling, eval_temperature)


def kl_cov(
    *,
    reward: RewardSpec,
    token_share: float = 2e-3,
    advantage: Function = advantages.group_relative,
    group_size: int = 8,
    update: Update = Update(loss=losses.kl_cov, minibatches=2),
    sampling: Sampling = Sampling(),
    eval_temperature: float = 0.0,
) -> Method:
    """A policy gradient that holds the tokens of the highest covariance near the policy that sampled them.

    Args:
        token_share: The share of the batch's tokens to select, though at least one.
    """
    require(
        update.epochs * update.minibatches > 1,
        "KL-Cov's penalty is 0 in the first update on a batch. Give --minibatches or --epochs of 2 or more.",
    )

    def select(covariance: np.ndarray, count: int, ctx: Context) -> np.ndarray:
        return np.argsort(-covariance, kind="stable")[:count]

    return _method(select, token_share, reward, advantage, group_size, update, sampling, eval_temperature)


def _method(
    select: Select,
    share: float,
    reward: RewardSpec,
    advantage: Function,
    group_size: int,
    update: Update,
    sampling: Sampling,
    eval_temperature: float,
) -> Method:
    require(0 < share <= 1, f"--token-share must be above 0 and at most 1, not {share}.")
    require_groups(group_size, sampling, advantage)
    return online(
        collect=rollouts(group_size),
        score=rewards(reward),
        credit=_selecting(as_slot(advantage), select, share),
        update=update.slot(),
        sampling=sampling,
        eval_temperature=eval_temperature,
    )


def _selecting(credit: Slot, select: Select, share: float) -> Slot:
    """It adds the column `selected`. The covariance is over the whole batch, so no micro-batch can change it."""

    def step(state: Any, episodes: Sequence[Episode], ctx: Context) -> tuple[Any, Batch, Metrics]:
        state, batch, metrics = credit.step(state, episodes, ctx)
        selected = np.zeros(batch.mask.shape)
        if batch.mask.any():
            advantage = np.broadcast_to(batch.columns["advantage"].reshape(len(batch.mask), -1), batch.mask.shape)
            advantage, logp = advantage[batch.mask], batch.columns["sampler_logp"][batch.mask]
            covariance = (logp - logp.mean()) * (advantage - advantage.mean())
            chosen = select(covariance, max(int(share * len(covariance)), 1), ctx)
            selected.flat[np.flatnonzero(batch.mask)[chosen]] = 1
            metrics = metrics | {"covariance": float(covariance.mean()), "selected_tokens": len(chosen)}
        return state, batch.with_columns(selected=selected), metrics

    return dataclasses.replace(credit, step=step, columns=(*credit.columns, "selected"))
