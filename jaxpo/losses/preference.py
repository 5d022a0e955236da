"""Losses on pairs of responses."""

from __future__ import annotations

from typing import TYPE_CHECKING

import chex
import jax

if TYPE_CHECKING:
    from jaxtyping import Array, Float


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
    chex.assert_equal_shape([chosen_logp, rejected_logp, ref_chosen_logp, ref_rejected_logp])
    margin = (chosen_logp - ref_chosen_logp) - (rejected_logp - ref_rejected_logp)
    return -jax.nn.log_sigmoid(beta * margin)
