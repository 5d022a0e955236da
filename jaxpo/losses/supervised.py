"""Losses against fixed targets: demonstrations and returns."""

from __future__ import annotations

from typing import TYPE_CHECKING

import chex
import jax.numpy as jnp

if TYPE_CHECKING:
    from jaxtyping import Array, Float


def sft(logp: Float[Array, "N T"]) -> Float[Array, "N T"]:
    """The negative log-likelihood of each token, `-logp`."""
    return -logp


def clipped_value(
    value: Float[Array, "N T"], old_value: Float[Array, "N T"], returns: Float[Array, "N T"], *, clip: float = 0.2
) -> Float[Array, "N T"]:
    """PPO's critic loss (arXiv 2005.12729): `max((V - R)^2, (clip(V, V_old - clip, V_old + clip) - R)^2) / 2`."""
    chex.assert_equal_shape([value, old_value, returns])
    error = (value - returns) ** 2
    clipped_error = (jnp.clip(value, old_value - clip, old_value + clip) - returns) ** 2
    return jnp.where(clipped_error > error, clipped_error, error) / 2
