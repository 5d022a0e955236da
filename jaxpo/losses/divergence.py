"""Estimators of the divergence from a reference policy."""

from __future__ import annotations

from typing import TYPE_CHECKING

import chex

from jaxpo.losses.ratio import bounded_exp

if TYPE_CHECKING:
    from jaxtyping import Array, Float


def kl_k3(logp: Float[Array, "N T"], ref_logp: Float[Array, "N T"]) -> Float[Array, "N T"]:
    """GRPO's penalty, `exp(d) - d - 1` with `d = ref_logp - logp`.

    On the policy's own samples its mean is KL(policy || reference), but its mean gradient is that of
    KL(reference || policy), because the sampling distribution is not differentiated.
    """
    chex.assert_equal_shape([logp, ref_logp])
    log_ratio = ref_logp - logp
    return bounded_exp(log_ratio) - log_ratio - 1
