"""From rewards to advantages. Groups go by id, so they may be uneven and in any order."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

import chex
import jax
import jax.numpy as jnp
import numpy as np

from jaxpo.errors import InputError

if TYPE_CHECKING:
    from jaxtyping import Array, ArrayLike, Bool, Float, Int

__all__ = [
    "batch_normalized",
    "gae",
    "gdpo",
    "group_relative",
    "leave_one_out",
    "maxrl",
    "overlong_penalty",
    "pipo_attribution",
    "pipo_signal",
    "pipo_weight",
    "truncated_importance",
    "whiten",
]


def group_relative(
    reward: Float[ArrayLike, " N"], group: Int[ArrayLike, " N"], *, scale: bool = True
) -> Float[Array, " N"]:
    """Each reward less its group's mean, divided, if `scale`, by the group's sample std plus 1e-4 (arXiv 2402.03300).

    A NaN reward means unscored: it is left out of its group and gets 0. A tied group gets exactly 0.
    """
    return _group_relative(_floats(reward), _ids(group), scale)


def leave_one_out(reward: Float[ArrayLike, " N"], group: Int[ArrayLike, " N"]) -> Float[Array, " N"]:
    """RLOO (arXiv 2402.14740): each reward less the mean of the others in its group.

    A NaN reward is left out of its group and gets 0. A tied group, or a group of one, gets exactly 0.
    """
    return _leave_one_out(_floats(reward), _ids(group))


def batch_normalized(reward: Float[ArrayLike, " N"]) -> Float[Array, " N"]:
    """`group_relative` with the whole batch as one group, as in REINFORCE++ (arXiv 2501.03262)."""
    values = _floats(reward)
    return _group_relative(values, np.zeros(values.shape, np.int32), True)


def maxrl(reward: Float[ArrayLike, " N"], group: Int[ArrayLike, " N"]) -> Float[Array, " N"]:
    """MaxRL (arXiv 2602.02710): each reward less its group's mean, divided by that mean. It is for rewards of 0 or 1.

    A NaN reward is left out of its group and gets 0. A tied group gets exactly 0.
    """
    if not isinstance(reward, jax.core.Tracer) and (np.asarray(reward) < 0).any():
        raise InputError("maxrl divides by a group's mean reward, so no reward may be below 0.")
    return _maxrl(_floats(reward), _ids(group))


def gdpo(
    reward_parts: Float[ArrayLike, "N K"], reward_weights: Float[ArrayLike, " K"], group: Int[ArrayLike, " N"]
) -> Float[Array, " N"]:
    """GDPO (arXiv 2601.05242): the weighted sum of each reward's `group_relative`, over the batch's sample std."""
    return _gdpo(_floats(reward_parts), _floats(reward_weights), _ids(group))


def gae(
    reward: Float[ArrayLike, "N T"],
    value: Float[ArrayLike, "N T"],
    mask: Bool[ArrayLike, "N T"],
    *,
    gamma: float = 1.0,
    lam: float = 0.95,
) -> tuple[Float[Array, "N T"], Float[Array, "N T"]]:
    """Generalized advantage estimation (arXiv 1506.02438): the advantages, and the returns `advantage + value`.

    `A_t = delta_t + gamma lam A_next`, with `delta_t = reward_t + gamma V_next - V_t`. "Next" is the next unmasked
    position, and after the last one both are 0. A masked position is no time step: its reward and value are ignored,
    and both results are 0 there.
    """
    return _gae(_floats(reward), _floats(value), jnp.asarray(mask, bool), gamma, lam)


def whiten(advantage: Float[ArrayLike, "N T"], mask: Bool[ArrayLike, "N T"]) -> Float[Array, "N T"]:
    """`(A - mean) / sqrt(variance + 1e-8)`, with the mean and sample variance of the batch's unmasked positions.

    Masked positions get 0, and so do all if the unmasked ones are equal.
    """
    return _whiten(_floats(advantage), jnp.asarray(mask, bool))


def truncated_importance(
    old_logp: Float[ArrayLike, "N T"], sampler_logp: Float[ArrayLike, "N T"], *, cap: float = 2.0
) -> Float[Array, "N T"]:
    """`min(exp(old_logp - sampler_logp), cap)`, with no gradient (Ionides, 2008).

    A loss times these weights is corrected for a sampler whose probabilities differ from the trainer's.
    """
    return _truncated_importance(_floats(old_logp), _floats(sampler_logp), cap)


def overlong_penalty(length: Int[ArrayLike, " N"], *, limit: int, buffer: int) -> Float[Array, " N"]:
    """DAPO's soft penalty (arXiv 2503.14476): 0 up to `limit - buffer` tokens, then falling to -1 at `limit`."""
    return _overlong_penalty(_floats(length), limit, buffer)


def pipo_attribution(advantage: Float[ArrayLike, " N"], group: Int[ArrayLike, " N"]) -> Float[Array, " N"]:
    """PIPO's share of the credit (arXiv 2604.00860): `G A / sum |A|` within each group of `G` episodes.

    A NaN advantage is left out of its group and gets 0. A tied group gets exactly 0.
    """
    return _pipo_attribution(_floats(advantage), _ids(group))


def pipo_signal(mean_reward: Float[ArrayLike, ""], window: Float[ArrayLike, " K"]) -> Float[Array, ""]:
    """PIPO's improvement signal (arXiv 2604.00860): `(mean_reward - mean(window)) / std(window)`, by the sample std.

    The std counts as 1 if the window is constant or its std is under 1e-8. A NaN in the window is left out; a NaN
    `mean_reward`, or a window of nothing else, gives 0.
    """
    return _pipo_signal(_floats(mean_reward), _floats(window))


def pipo_weight(signal: Float[ArrayLike, "*shape"], *, damping: float = 0.1) -> Float[Array, "*shape"]:
    """PIPO's replay weight (arXiv 2604.00860): the signal, times `damping` where it is negative."""
    return _pipo_weight(_floats(signal), damping)


def _floats(values: Float[ArrayLike, "*shape"]) -> Float[Array, "*shape"]:
    array = jnp.asarray(values)
    return array.astype(jnp.promote_types(array.dtype, jnp.float32))


def _ids(group: Int[ArrayLike, " N"]) -> Int[ArrayLike, " N"]:
    # Renumbered on the host, where ids may be strings or wider than 32 bits.
    return group if isinstance(group, jax.Array) else np.unique(group, return_inverse=True)[1]


class _Groups:
    """Statistics of each element's group, over the members that are not NaN."""

    def __init__(self, values: Float[Array, " N"], group: Int[Array, " N"]) -> None:
        chex.assert_rank(values, 1)
        chex.assert_equal_shape([values, group])
        self.index = jnp.unique(group, return_inverse=True, size=len(group))[1]
        self.scored = ~jnp.isnan(values)
        self.values = jnp.where(self.scored, values, 0)
        self.count = self.total(jnp.ones_like(values))
        # The mean of equal floats can round away from them, so ties are found by comparing the extremes.
        self.informative = self.scored & (self.largest(self.values) > -self.largest(-self.values))
        self.centred = jnp.where(
            self.informative, self.values - self.total(self.values) / jnp.maximum(self.count, 1), 0
        )

    def total(self, values: Float[Array, " N"]) -> Float[Array, " N"]:
        return jax.ops.segment_sum(jnp.where(self.scored, values, 0), self.index, len(values))[self.index]

    def largest(self, values: Float[Array, " N"]) -> Float[Array, " N"]:
        return jax.ops.segment_max(jnp.where(self.scored, values, -jnp.inf), self.index, len(values))[self.index]


def _moments(values: Float[Array, "*shape"], kept: Bool[Array, "*shape"]) -> tuple[Float[Array, ""], Float[Array, ""]]:
    """The mean and sample variance of the kept values: exactly that value, and 0, if they are all equal."""
    count = kept.sum()
    low, high = jnp.where(kept, values, jnp.inf).min(), jnp.where(kept, values, -jnp.inf).max()
    mean = jnp.where(low == high, high, jnp.where(kept, values, 0).sum() / jnp.maximum(count, 1))
    return mean, (jnp.where(kept, values - mean, 0) ** 2).sum() / jnp.maximum(count - 1, 1)


@jax.jit
def _maxrl(reward: Float[Array, " N"], group: Int[Array, " N"]) -> Float[Array, " N"]:
    groups = _Groups(reward, group)
    return groups.centred * groups.count / jnp.where(groups.informative, groups.total(groups.values), 1)


@jax.jit
def _gdpo(parts: Float[Array, "N K"], weights: Float[Array, " K"], group: Int[Array, " N"]) -> Float[Array, " N"]:
    summed = (jax.vmap(lambda part: _group_relative(part, group, True), 1, 1)(parts) * weights).sum(axis=1)
    # Every group sums to 0, so the batch's mean is 0 already, and a tied group keeps exactly that.
    return summed / (jnp.sqrt(_moments(summed, ~jnp.isnan(parts).all(axis=1))[1]) + 1e-4)


@functools.partial(jax.jit, static_argnames="scale")
def _group_relative(reward: Float[Array, " N"], group: Int[Array, " N"], scale: bool) -> Float[Array, " N"]:
    groups = _Groups(reward, group)
    if not scale:
        return groups.centred
    variance = groups.total(groups.centred**2) / jnp.maximum(groups.count - 1, 1)
    return groups.centred / (jnp.sqrt(jnp.where(groups.informative, variance, 1)) + 1e-4)


@jax.jit
def _leave_one_out(reward: Float[Array, " N"], group: Int[Array, " N"]) -> Float[Array, " N"]:
    groups = _Groups(reward, group)
    return groups.centred * groups.count / jnp.maximum(groups.count - 1, 1)


@jax.jit
def _gae(
    reward: Float[Array, "N T"], value: Float[Array, "N T"], mask: Bool[Array, "N T"], gamma: float, lam: float
) -> tuple[Float[Array, "N T"], Float[Array, "N T"]]:
    chex.assert_rank(mask, 2)
    chex.assert_equal_shape([reward, value, mask])
    reward, value = jnp.where(mask, reward, 0), jnp.where(mask, value, 0)

    def step_back(following: tuple[Array, Array], now: tuple[Array, Array, Array]) -> tuple[tuple[Array, Array], Array]:
        (next_advantage, next_value), (reward, value, acted) = following, now
        advantage = reward + gamma * next_value - value + gamma * lam * next_advantage
        carried = jnp.where(acted, advantage, next_advantage), jnp.where(acted, value, next_value)
        return carried, jnp.where(acted, advantage, 0)

    end = jnp.zeros(len(mask), jnp.result_type(reward, value))
    advantage = jax.lax.scan(step_back, (end, end), (reward.T, value.T, mask.T), reverse=True)[1].T
    return advantage, advantage + value


@jax.jit
def _whiten(advantage: Float[Array, "N T"], mask: Bool[Array, "N T"]) -> Float[Array, "N T"]:
    chex.assert_equal_shape([advantage, mask])
    mean, variance = _moments(advantage, mask)
    return jnp.where(mask, advantage - mean, 0) * jax.lax.rsqrt(variance + 1e-8)


@jax.jit
def _truncated_importance(
    old_logp: Float[Array, "N T"], sampler_logp: Float[Array, "N T"], cap: float
) -> Float[Array, "N T"]:
    chex.assert_equal_shape([old_logp, sampler_logp])
    return jax.lax.stop_gradient(jnp.minimum(jnp.exp(old_logp - sampler_logp), cap))


@jax.jit
def _overlong_penalty(length: Float[Array, " N"], limit: int, buffer: int) -> Float[Array, " N"]:
    return jnp.clip((limit - buffer - length) / jnp.maximum(buffer, 1), -1, 0)


@jax.jit
def _pipo_attribution(advantage: Float[Array, " N"], group: Int[Array, " N"]) -> Float[Array, " N"]:
    groups = _Groups(advantage, group)
    mass = jnp.where(groups.informative, groups.total(jnp.abs(groups.values)), 1)
    return jnp.where(groups.informative, groups.count * groups.values / mass, 0)


@jax.jit
def _pipo_signal(mean_reward: Float[Array, ""], window: Float[Array, " K"]) -> Float[Array, ""]:
    chex.assert_rank([mean_reward, window], [0, 1])
    known = ~jnp.isnan(window)
    mean, variance = _moments(window, known)
    std = jnp.sqrt(variance)
    return jnp.where(known.any() & ~jnp.isnan(mean_reward), (mean_reward - mean) / jnp.where(std < 1e-8, 1, std), 0)


@jax.jit
def _pipo_weight(signal: Float[Array, "*shape"], damping: float) -> Float[Array, "*shape"]:
    return jnp.where(signal < 0, damping * signal, signal)
