"""Reductions as weights: the loss is `sum(weights * values)`.

The weights are computed once on the whole optimizer batch, so micro-batching and sharding cannot change the result.
The three means sum to 1. All are 0 when nothing is trained.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp

if TYPE_CHECKING:
    from jaxtyping import Array, ArrayLike, Bool, Float, Int

__all__ = ["constant", "group_mean", "sequence_mean", "sequence_sum", "token_mean"]


def token_mean(mask: Bool[Array, "N T"]) -> Float[Array, "N T"]:
    """Every trained token of the batch counts equally."""
    return mask / jnp.maximum(mask.sum(), 1)


def sequence_mean(mask: Bool[Array, "N T"]) -> Float[Array, "N T"]:
    """The mean over each sequence's tokens, then over the sequences that have any."""
    return group_mean(mask, jnp.arange(len(mask)))


def group_mean(mask: Bool[Array, "N T"], group: Int[Array, " N"]) -> Float[Array, "N T"]:
    """The mean over each group's tokens, then over the groups that have any."""
    index = jnp.unique(group, return_inverse=True, size=len(group))[1]
    tokens = jax.ops.segment_sum(mask.sum(axis=1), index, len(group))
    return mask / jnp.maximum(tokens[index, None] * (tokens > 0).sum(), 1)


def sequence_sum(mask: Bool[Array, "N T"]) -> Float[Array, "N T"]:
    """The sum over each sequence's tokens, then the mean over the sequences that have any."""
    return mask / jnp.maximum(mask.any(axis=1).sum(), 1)


def constant(mask: Bool[Array, "N T"], max_new_tokens: Int[ArrayLike, ""]) -> Float[Array, "N T"]:
    """`sequence_sum` over `max_new_tokens`, as in Dr. GRPO (arXiv 2503.20783): no length changes a token's weight."""
    return sequence_sum(mask) / max_new_tokens
