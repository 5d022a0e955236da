"""Probability ratios that cannot overflow."""

from __future__ import annotations

from typing import TYPE_CHECKING

import jax.numpy as jnp

if TYPE_CHECKING:
    from jaxtyping import Array, Float

# exp(20) is far beyond any ratio worth learning from, and its square still fits in float32, as a gradient norm needs.
MAX_LOG_RATIO = 20.0


def bounded_exp(log_ratio: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """`exp`, continued along its tangent above MAX_LOG_RATIO: finite, and still with a gradient of the right sign."""
    bounded = jnp.where(log_ratio > MAX_LOG_RATIO, MAX_LOG_RATIO, log_ratio)
    return jnp.exp(bounded) * (1 + (log_ratio - bounded))
