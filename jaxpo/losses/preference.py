"""Losses on preferences: pairs of responses, or single responses labelled good or bad."""

from __future__ import annotations

from typing import TYPE_CHECKING

import chex
import jax
import jax.numpy as jnp

if TYPE_CHECKING:
    from jaxtyping import Array, Bool, Float

# A response of probability 1 has infinite odds, so ORPO takes its probability to be at most exp of this.
MAX_MEAN_LOGP = -1e-6


def dpo(
    chosen_logp: Float[Array, " N"],
    rejected_logp: Float[Array, " N"],
    ref_chosen_logp: Float[Array, " N"],
    ref_rejected_logp: Float[Array, " N"],
    *,
    beta: float = 0.1,
) -> Float[Array, " N"]:
    """Direct Preference Optimization (arXiv 2305.18290): `-log sigmoid(beta * margin)`.

    The margin is the chosen response's log-ratio to the reference less the rejected one's, each summed over its tokens.
    """
    return -jax.nn.log_sigmoid(beta * _margin(chosen_logp, rejected_logp, ref_chosen_logp, ref_rejected_logp))


def dpo_smoothed(
    chosen_logp: Float[Array, " N"],
    rejected_logp: Float[Array, " N"],
    ref_chosen_logp: Float[Array, " N"],
    ref_rejected_logp: Float[Array, " N"],
    *,
    beta: float = 0.1,
    label_smoothing: float = 0.1,
) -> Float[Array, " N"]:
    """Conservative DPO (Mitchell, 2023): `-(1 - e) log sigmoid(beta * margin) - e log sigmoid(-beta * margin)`.

    `e`, the `label_smoothing`, is the chance that a pair is labelled the wrong way round.
    """
    margin = _margin(chosen_logp, rejected_logp, ref_chosen_logp, ref_rejected_logp)
    return _smoothed_logistic(beta * margin, label_smoothing)


def dpo_normalized(
    chosen_logp: Float[Array, " N"],
    rejected_logp: Float[Array, " N"],
    ref_chosen_logp: Float[Array, " N"],
    ref_rejected_logp: Float[Array, " N"],
    chosen_length: Float[Array, " N"],
    rejected_length: Float[Array, " N"],
    *,
    beta: float = 5.0,
    label_smoothing: float = 0.0,
) -> Float[Array, " N"]:
    """Length-normalised DPO (arXiv 2411.15124): `dpo_smoothed` with each log-ratio divided by its response's length.

    Margins per token are small, hence the large `beta`.
    """
    chosen, ref_chosen = _per_token(chosen_length, chosen_logp, ref_chosen_logp)
    rejected, ref_rejected = _per_token(rejected_length, rejected_logp, ref_rejected_logp)
    return dpo_smoothed(chosen, rejected, ref_chosen, ref_rejected, beta=beta, label_smoothing=label_smoothing)


def ipo(
    chosen_logp: Float[Array, " N"],
    rejected_logp: Float[Array, " N"],
    ref_chosen_logp: Float[Array, " N"],
    ref_rejected_logp: Float[Array, " N"],
    *,
    beta: float = 0.1,
) -> Float[Array, " N"]:
    """IPO (arXiv 2310.12036): `(margin - 1 / (2 beta))^2`, on log-ratios summed over the tokens, as in the paper."""
    return (_margin(chosen_logp, rejected_logp, ref_chosen_logp, ref_rejected_logp) - 1 / (2 * beta)) ** 2


def ipo_normalized(
    chosen_logp: Float[Array, " N"],
    rejected_logp: Float[Array, " N"],
    ref_chosen_logp: Float[Array, " N"],
    ref_rejected_logp: Float[Array, " N"],
    chosen_length: Float[Array, " N"],
    rejected_length: Float[Array, " N"],
    *,
    beta: float = 0.1,
) -> Float[Array, " N"]:
    """`ipo` (arXiv 2310.12036) with each log-ratio divided by its response's length, which is what TRL calls IPO."""
    chosen, ref_chosen = _per_token(chosen_length, chosen_logp, ref_chosen_logp)
    rejected, ref_rejected = _per_token(rejected_length, rejected_logp, ref_rejected_logp)
    return ipo(chosen, rejected, ref_chosen, ref_rejected, beta=beta)


def hinge(
    chosen_logp: Float[Array, " N"],
    rejected_logp: Float[Array, " N"],
    ref_chosen_logp: Float[Array, " N"],
    ref_rejected_logp: Float[Array, " N"],
    *,
    beta: float = 0.1,
) -> Float[Array, " N"]:
    """SLiC's hinge on DPO's margin (arXiv 2309.06657): `max(0, 1 - beta * margin)`."""
    return jax.nn.relu(1 - beta * _margin(chosen_logp, rejected_logp, ref_chosen_logp, ref_rejected_logp))


def simpo(
    chosen_logp: Float[Array, " N"],
    rejected_logp: Float[Array, " N"],
    chosen_length: Float[Array, " N"],
    rejected_length: Float[Array, " N"],
    *,
    beta: float = 2.0,
    gamma: float = 0.5,
) -> Float[Array, " N"]:
    """SimPO (arXiv 2405.14734): `-log sigmoid(beta (c - r) - gamma)`, with `c` and `r` the mean log-probs per token."""
    chex.assert_equal_shape([chosen_logp, rejected_logp])
    (chosen,), (rejected,) = _per_token(chosen_length, chosen_logp), _per_token(rejected_length, rejected_logp)
    return -jax.nn.log_sigmoid(beta * (chosen - rejected) - gamma)


def orpo(
    chosen_logp: Float[Array, " N"],
    rejected_logp: Float[Array, " N"],
    chosen_length: Float[Array, " N"],
    rejected_length: Float[Array, " N"],
    *,
    beta: float = 0.1,
) -> Float[Array, " N"]:
    """ORPO (arXiv 2403.07691): `-c - beta log sigmoid(log odds(c) - log odds(r))`.

    `c` and `r` are the mean log-probs per token, `odds(x) = exp(x) / (1 - exp(x))`, and `beta` is the paper's lambda.
    """
    chex.assert_equal_shape([chosen_logp, rejected_logp])
    (chosen,), (rejected,) = _per_token(chosen_length, chosen_logp), _per_token(rejected_length, rejected_logp)
    return -chosen - beta * jax.nn.log_sigmoid(_log_odds(chosen) - _log_odds(rejected))


def bradley_terry(
    chosen_score: Float[Array, " N"], rejected_score: Float[Array, " N"], *, center: float = 0.0
) -> Float[Array, " N"]:
    """A reward model's loss (arXiv 2203.02155): `-log sigmoid(c - r) + center (c + r)^2` for scores `c` and `r`.

    The first term leaves the scores' level free; the second pins it at 0 (arXiv 2312.09244).
    """
    chex.assert_equal_shape([chosen_score, rejected_score])
    return -jax.nn.log_sigmoid(chosen_score - rejected_score) + center * (chosen_score + rejected_score) ** 2


def kto(
    logp: Float[Array, "N T"],
    ref_logp: Float[Array, "N T"],
    mask: Bool[Array, "N T"],
    label: Float[Array, " N *one"],
    kl_baseline: Float[Array, " N *one"],
    *,
    beta: float = 0.1,
    desirable_weight: float = 1.0,
    undesirable_weight: float = 1.0,
) -> Float[Array, " N"]:
    """KTO (arXiv 2402.01306): `w sigmoid(beta (z - log_ratio))` where `label` is 1, with the sign turned where 0.

    The log-ratio to the reference is summed over the tokens. `z` is `max(kl_baseline, 0)` and has no gradient; the
    paper estimates it as the batch's mean log-ratio on mismatched prompts and responses.
    """
    chex.assert_equal_shape([logp, ref_logp, mask])
    log_ratio = jnp.where(mask, logp - ref_logp, 0).sum(axis=-1)
    baseline = jax.lax.stop_gradient(jnp.maximum(jnp.reshape(kl_baseline, log_ratio.shape), 0))
    gain = beta * (log_ratio - baseline)
    desirable = jnp.reshape(label, log_ratio.shape) > 0
    return jnp.where(desirable, desirable_weight * jax.nn.sigmoid(-gain), undesirable_weight * jax.nn.sigmoid(gain))


def _margin(
    chosen: Float[Array, " N"],
    rejected: Float[Array, " N"],
    ref_chosen: Float[Array, " N"],
    ref_rejected: Float[Array, " N"],
) -> Float[Array, " N"]:
    chex.assert_equal_shape([chosen, rejected, ref_chosen, ref_rejected])
    return (chosen - ref_chosen) - (rejected - ref_rejected)


def _per_token(length: Float[Array, " N"], *sums: Float[Array, " N"]) -> list[Float[Array, " N"]]:
    chex.assert_equal_shape([length, *sums])
    return [total / jnp.maximum(length, 1) for total in sums]  # a padding row has length 0


def _smoothed_logistic(logit: Float[Array, " N"], smoothing: float) -> Float[Array, " N"]:
    return -(1 - smoothing) * jax.nn.log_sigmoid(logit) - smoothing * jax.nn.log_sigmoid(-logit)


def _log_odds(logp: Float[Array, " N"]) -> Float[Array, " N"]:
    return logp - jnp.log(-jnp.expm1(jnp.minimum(logp, MAX_MEAN_LOGP)))
