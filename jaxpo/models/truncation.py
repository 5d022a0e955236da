"""Top-k, top-p and min-p. Each keeps some number of the likeliest tokens, which is all that the trainer need know."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp

if TYPE_CHECKING:
    from jaxtyping import Array, ArrayLike, Bool, Float


class Truncation(NamedTuple):
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None

    def kept(self, logits: Float[Array, "... V"]) -> Bool[Array, "... V"]:
        """In this order, as in transformers: top-p is a share of what top-k has left."""
        kept, relative = jnp.ones(logits.shape, bool), logits - logits.max(-1, keepdims=True)
        if self.top_k is not None:
            kept = likeliest(logits, self.top_k)
        if self.top_p is not None:
            weights = jnp.where(kept, jnp.exp(relative), 0)
            kept &= likeliest(logits, self.top_p * weights.sum(-1), weights)
        if self.min_p:
            kept &= relative >= math.log(self.min_p)
        return kept


def likeliest(
    logits: Float[Array, "... V"], needed: Float[ArrayLike, "..."], weights: Float[ArrayLike, "..."] = 1.0
) -> Bool[Array, "... V"]:
    """The fewest of the largest logits whose weights add up to `needed`, with any that tie with the last.

    It finds the cut a bit at a time. That is far quicker than sorting, and works on a vocabulary that is split.
    """
    bits = jax.lax.stop_gradient(logits).view(jnp.uint32)
    ordered = jnp.where(bits >> 31 > 0, ~bits, bits | jnp.uint32(1 << 31))

    def with_bit(index: Array, cut: Array) -> Array:
        higher = cut | (jnp.uint32(1 << 31) >> index.astype(jnp.uint32))
        is_enough = jnp.where(ordered >= higher[..., None], weights, 0).sum(-1) >= needed
        return jnp.where(is_enough, higher, cut)

    return ordered >= jax.lax.fori_loop(jnp.int32(0), 32, with_bit, jnp.zeros_like(ordered[..., 0]))[..., None]
