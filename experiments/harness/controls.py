"""The study's negative control."""

from jax import Array
from jax import numpy as jnp

from jaxpo import losses


def misassigned(logp: Array, old_logp: Array, advantage: Array) -> Array:
    """GRPO, with each patch given the advantage of the one before it, which says nothing about its own gain."""
    return losses.grpo(logp, old_logp, jnp.roll(advantage[:, :1], 1, axis=0))
