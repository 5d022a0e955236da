"""Policy-gradient surrogates."""

from __future__ import annotations

from typing import TYPE_CHECKING

import chex
import jax
import jax.numpy as jnp

from jaxpo.losses.ratio import bounded_exp

if TYPE_CHECKING:
    from jaxtyping import Array, Bool, Float


def reinforce(logp: Float[Array, "N T"], advantage: Float[Array, " N #T"]) -> Float[Array, "N T"]:
    """`-A logp` (Williams, 1992). It has no ratio, so it is right only for the first update on a batch."""
    _assert_broadcasts_by_row(logp, advantage)
    return -advantage * logp


def grpo(
    logp: Float[Array, "N T"],
    old_logp: Float[Array, "N T"],
    advantage: Float[Array, " N #T"],
    *,
    clip_low: float = 0.2,
    clip_high: float = 0.2,
) -> Float[Array, "N T"]:
    """The clipped surrogate, `-min(r A, clip(r, 1 - clip_low, 1 + clip_high) A)` with `r = exp(logp - old_logp)`.

    From PPO (arXiv 1707.06347), as GRPO uses it (arXiv 2402.03300).
    """
    chex.assert_equal_shape([logp, old_logp])
    return _clipped_surrogate(logp - old_logp, advantage, clip_low, clip_high)


def dual_clip(
    logp: Float[Array, "N T"],
    old_logp: Float[Array, "N T"],
    advantage: Float[Array, " N #T"],
    *,
    clip_low: float = 0.2,
    clip_high: float = 0.2,
    clip_negative: float = 3.0,
) -> Float[Array, "N T"]:
    """Dual-clip PPO (arXiv 1912.09729): `grpo`, but at most `-clip_negative * A` where the advantage is negative."""
    loss = grpo(logp, old_logp, advantage, clip_low=clip_low, clip_high=clip_high)
    ceiling = -clip_negative * advantage
    return jnp.where((advantage < 0) & (loss > ceiling), ceiling, loss)


def gspo(
    logp: Float[Array, "N T"],
    old_logp: Float[Array, "N T"],
    advantage: Float[Array, " N #T"],
    mask: Bool[Array, "N T"],
    *,
    clip_low: float = 3e-4,
    clip_high: float = 4e-4,
) -> Float[Array, "N T"]:
    """GSPO-token (arXiv 2507.18071): the clipped surrogate on the geometric mean of a sequence's ratios.

    Every token has its sequence's ratio as value, and passes the gradient to its own `logp` alone. Under
    `reductions.sequence_mean` this is GSPO, in value and in gradient.
    """
    chex.assert_equal_shape([logp, old_logp, mask])
    length = jnp.maximum(jnp.sum(mask, axis=-1, keepdims=True), 1)
    mean = jnp.where(mask, logp - old_logp, 0).sum(axis=-1, keepdims=True) / length
    log_ratio = jax.lax.stop_gradient(mean) + (logp - jax.lax.stop_gradient(logp))
    return _clipped_surrogate(log_ratio, advantage, clip_low, clip_high)


def cispo(
    logp: Float[Array, "N T"],
    old_logp: Float[Array, "N T"],
    advantage: Float[Array, " N #T"],
    *,
    max_ratio: float = 5.0,
) -> Float[Array, "N T"]:
    """CISPO (arXiv 2506.13585): `-stop_gradient(min(r, max_ratio)) A logp`, so no token loses its gradient."""
    chex.assert_equal_shape([logp, old_logp])
    weight = jnp.minimum(bounded_exp(logp - old_logp), max_ratio)
    return jax.lax.stop_gradient(weight) * reinforce(logp, advantage)


def sapo(
    logp: Float[Array, "N T"],
    old_logp: Float[Array, "N T"],
    advantage: Float[Array, " N #T"],
    *,
    tau_positive: float = 1.0,
    tau_negative: float = 1.05,
) -> Float[Array, "N T"]:
    """SAPO (arXiv 2511.20347): `-(4 / tau) sigmoid(tau (r - 1)) A`, a soft gate in place of the clip."""
    chex.assert_equal_shape([logp, old_logp])
    _assert_broadcasts_by_row(logp, advantage)
    tau = jnp.where(advantage > 0, tau_positive, tau_negative)
    return -advantage * jax.nn.sigmoid(tau * (bounded_exp(logp - old_logp) - 1)) * 4 / tau


def dppo_tv(
    logp: Float[Array, "N T"],
    sampler_logp: Float[Array, "N T"],
    advantage: Float[Array, " N #T"],
    *,
    limit: float = 0.2,
) -> Float[Array, "N T"]:
    """DPPO (arXiv 2602.04879): `-r A`, but no gradient where the token's probability has moved over `limit` already."""
    return _within_trust(logp, sampler_logp, advantage, jnp.abs(jnp.exp(logp) - jnp.exp(sampler_logp)) > limit)


def dppo_kl(
    logp: Float[Array, "N T"],
    sampler_logp: Float[Array, "N T"],
    advantage: Float[Array, " N #T"],
    *,
    limit: float = 0.05,
) -> Float[Array, "N T"]:
    """`dppo_tv` (arXiv 2602.04879) by the KL from the sampler, on two outcomes: this token, and any other."""
    rest, old_rest = (jnp.maximum(-jnp.expm1(own), 1e-8) for own in (logp, sampler_logp))
    divergence = jnp.exp(sampler_logp) * (sampler_logp - logp) + old_rest * jnp.log(old_rest / rest)
    return _within_trust(logp, sampler_logp, advantage, divergence > limit)


def clip_cov(
    logp: Float[Array, "N T"],
    old_logp: Float[Array, "N T"],
    advantage: Float[Array, " N #T"],
    selected: Float[Array, "N T"],
    *,
    clip_low: float = 0.2,
    clip_high: float = 0.2,
) -> Float[Array, "N T"]:
    """Clip-Cov (arXiv 2505.22617): `grpo`, and 0 at the tokens that the method has selected."""
    return grpo(logp, old_logp, advantage, clip_low=clip_low, clip_high=clip_high) * (1 - selected)


def kl_cov(
    logp: Float[Array, "N T"],
    old_logp: Float[Array, "N T"],
    advantage: Float[Array, " N #T"],
    selected: Float[Array, "N T"],
    *,
    beta: float = 1.0,
) -> Float[Array, "N T"]:
    """KL-Cov (arXiv 2505.22617): `-r A`, plus `beta |logp - old_logp|` at the tokens that the method has selected."""
    chex.assert_equal_shape([logp, old_logp])
    _assert_broadcasts_by_row(logp, advantage)
    log_ratio = logp - old_logp
    # JAX gives `abs` a slope of 1 at 0, which would push these tokens down before they have moved.
    return -bounded_exp(log_ratio) * advantage + beta * selected * jnp.sign(log_ratio) * log_ratio


def pipo_replay(
    logp: Float[Array, "N T"],
    old_logp: Float[Array, "N T"],
    advantage: Float[Array, " N #T"],
    replay_weight: Float[Array, " N 1"],
    *,
    clip_low: float = 0.2,
    clip_high: float = 0.2,
) -> Float[Array, "N T"]:
    """PIPO's step on the previous batch (arXiv 2604.00860): `grpo` with the advantage `A * replay_weight`.

    The weight goes inside the clip, so a negative one changes which side of the range binds.
    """
    _assert_broadcasts_by_row(logp, advantage, replay_weight)
    return grpo(logp, old_logp, advantage * replay_weight, clip_low=clip_low, clip_high=clip_high)


def _clipped_surrogate(
    log_ratio: Float[Array, "N T"], advantage: Float[Array, " N #T"], clip_low: float, clip_high: float
) -> Float[Array, "N T"]:
    _assert_broadcasts_by_row(log_ratio, advantage)
    ratio = bounded_exp(log_ratio)
    clipped = jnp.clip(ratio, 1 - clip_low, 1 + clip_high)
    # Selecting keeps the whole gradient at a tie, where `minimum` would split it.
    return -jnp.where(clipped * advantage < ratio * advantage, clipped, ratio) * advantage


def _within_trust(
    logp: Float[Array, "N T"], sampler_logp: Float[Array, "N T"], advantage: Float[Array, " N #T"], is_far: Array
) -> Float[Array, "N T"]:
    """A token that is far from the sampler's policy may still move back."""
    chex.assert_equal_shape([logp, sampler_logp])
    _assert_broadcasts_by_row(logp, advantage)
    is_blocked = is_far & ((logp - sampler_logp) * advantage > 0)
    return -advantage * jnp.where(is_blocked, 0, bounded_exp(logp - sampler_logp))


def _assert_broadcasts_by_row(tokens: Float[Array, "N T"], *factors: Float[Array, " N #T"]) -> None:
    """A bare [N] factor would broadcast along the tokens whenever N happens to equal T."""
    for factor in factors:
        chex.assert_rank(jnp.asarray(factor), {0, jnp.ndim(tokens)})
