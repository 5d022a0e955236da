"""Losses on the policy's distribution: its divergence from a reference or a teacher, and its entropy."""

from __future__ import annotations

from typing import TYPE_CHECKING

import chex
import jax
import jax.numpy as jnp

from jaxpo.losses.ratio import MAX_LOG_RATIO, bounded_exp

if TYPE_CHECKING:
    from jaxtyping import Array, Float


def kl_k1(logp: Float[Array, "N T"], ref_logp: Float[Array, "N T"]) -> Float[Array, "N T"]:
    """`logp - ref_logp` (Schulman, "Approximating KL Divergence", 2020).

    On the policy's own samples its mean is KL(policy || reference), but its mean gradient is zero: as a loss it
    measures the divergence and adds only noise to the update.
    """
    chex.assert_equal_shape([logp, ref_logp])
    return logp - ref_logp


def kl_k2(logp: Float[Array, "N T"], ref_logp: Float[Array, "N T"]) -> Float[Array, "N T"]:
    """`(logp - ref_logp)^2 / 2` (Schulman, "Approximating KL Divergence", 2020).

    On the policy's own samples its mean only approximates KL(policy || reference), but its mean gradient is exact.
    """
    return kl_k1(logp, ref_logp) ** 2 / 2


def kl_k3(logp: Float[Array, "N T"], ref_logp: Float[Array, "N T"]) -> Float[Array, "N T"]:
    """GRPO's penalty (arXiv 2402.03300), `exp(d) - d - 1` with `d = ref_logp - logp`.

    On the policy's own samples its mean is KL(policy || reference), but its mean gradient is that of
    KL(reference || policy), because the sampling distribution is not differentiated.
    """
    chex.assert_equal_shape([logp, ref_logp])
    log_ratio = ref_logp - logp
    return bounded_exp(log_ratio) - log_ratio - 1


def kl_unbiased(
    logp: Float[Array, "N T"], old_logp: Float[Array, "N T"], ref_logp: Float[Array, "N T"]
) -> Float[Array, "N T"]:
    """`kl_k3` times the ratio `exp(logp - old_logp)`, as in DeepSeek-V3.2 (arXiv 2512.02556).

    On samples from the old policy, both its mean and its mean gradient are those of KL(policy || reference).
    """
    chex.assert_equal_shape([logp, old_logp, ref_logp])
    old_logp = jnp.maximum(old_logp, jax.lax.stop_gradient(logp) - MAX_LOG_RATIO)
    # Multiplied out, because the gradient of the product is a difference of two huge terms where k3 is large.
    return bounded_exp(ref_logp - old_logp) - jnp.exp(logp - old_logp) * (1 + (ref_logp - logp))


def distill(
    logp: Float[Array, "N T"], old_logp: Float[Array, "N T"], teacher_logp: Float[Array, "N T"]
) -> Float[Array, "N T"]:
    """On-policy distillation (arXiv 2306.13649) on the sampled tokens: `r * stop_gradient(logp - teacher_logp)`.

    With `r = exp(logp - old_logp)`, its mean and mean gradient are those of KL(policy || teacher) at each position.
    """
    chex.assert_equal_shape([logp, old_logp, teacher_logp])
    return bounded_exp(logp - old_logp) * jax.lax.stop_gradient(logp - teacher_logp)


def forward_kl(vocab_logp: Float[Array, "N T V"], teacher_vocab_logp: Float[Array, "N T V"]) -> Float[Array, "N T"]:
    """KL(teacher || policy) over the whole vocabulary, as in knowledge distillation (arXiv 1503.02531)."""
    chex.assert_equal_shape([vocab_logp, teacher_vocab_logp])
    return (jnp.exp(teacher_vocab_logp) * (teacher_vocab_logp - vocab_logp)).sum(-1)


def entropy_bonus(entropy: Float[Array, "N T"]) -> Float[Array, "N T"]:
    """`-entropy`, so that a positive weight keeps the policy exploring (arXiv 1602.01783)."""
    return -entropy
