"""Policy-gradient surrogates."""

from __future__ import annotations

from typing import TYPE_CHECKING

import chex
import jax.numpy as jnp

from jaxpo.losses.ratio import bounded_exp

if TYPE_CHECKING:
    from jaxtyping import Array, Float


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
    # A bare [N] advantage would broadcast along the tokens whenever N happens to equal T.
    chex.assert_rank(jnp.asarray(advantage), {0, jnp.ndim(logp)})
    ratio = bounded_exp(logp - old_logp)
    clipped = jnp.clip(ratio, 1 - clip_low, 1 + clip_high)
    return -jnp.where(clipped * advantage < ratio * advantage, clipped, ratio) * advantage
