"""Attention over a prompt that several completions share.

Axes: B blocks (one prompt each), G completions in a block, P prompt positions, T and U completion positions,
K key-value heads, R query heads for each of those, H the head width.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp

from jaxpo.models.precision import einsum

if TYPE_CHECKING:
    from jaxtyping import Array, Bool, Float, Int

_MASKED = -1e30


class KeyValue(NamedTuple):
    key: Float[Array, "... H"]
    value: Float[Array, "... H"]


def rotary_table(positions: Int[Array, "B S"], head_dim: int, theta: float) -> Float[Array, "2 B S H/2"]:
    frequencies = 1.0 / theta ** (jnp.arange(0, head_dim, 2, dtype=jnp.float32) / head_dim)
    angles = positions[..., None] * frequencies
    return jnp.stack([jnp.cos(angles), jnp.sin(angles)])


def rotate(x: Float[Array, "B S heads H"], table: Float[Array, "2 B S H/2"]) -> Float[Array, "B S heads H"]:
    """Rotary embedding in transformers' ordering, which pairs each half of a head with the other."""
    cos, sin = table[:, :, :, None]
    first, second = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


def attend_prompt(query: Float[Array, "B K P R H"], prompt: KeyValue, dtype: str) -> Float[Array, "B K P R H"]:
    """Causal attention. Padding is on the right, so no real position sees it."""
    scores = einsum("bkqrh,bkph->bkqrp", dtype, query, prompt.key)
    causal = jnp.tri(query.shape[2], dtype=bool)[:, None]
    return einsum("bkqrp,bkph->bkqrh", dtype, jax.nn.softmax(jnp.where(causal, scores, _MASKED)), prompt.value)


def attend_completions(
    query: Float[Array, "B K G T R H"],
    prompt: KeyValue,
    prompt_length: Int[Array, " B"],
    own: KeyValue,
    visible: Bool[Array, "T U"],
    dtype: str,
) -> Float[Array, "B K G T R H"]:
    """Each completion attends, under one softmax, to its block's prompt `[B K P H]` and to itself `[B K G U H]`."""
    in_prompt = jnp.arange(prompt.key.shape[2]) < prompt_length[:, None, None, None, None, None]
    to_prompt = jnp.where(in_prompt, einsum("bkgtrh,bkph->bkgtrp", dtype, query, prompt.key), _MASKED)
    to_own = jnp.where(visible[:, None], einsum("bkgtrh,bkguh->bkgtru", dtype, query, own.key), _MASKED)
    peak = jax.lax.stop_gradient(jnp.maximum(to_prompt.max(-1, keepdims=True), to_own.max(-1, keepdims=True)))
    to_prompt, to_own = jnp.exp(to_prompt - peak), jnp.exp(to_own - peak)
    from_prompt = einsum("bkgtrp,bkph->bkgtrh", dtype, to_prompt, prompt.value)
    from_own = einsum("bkgtru,bkguh->bkgtrh", dtype, to_own, own.value)
    return (from_prompt + from_own) / (to_prompt.sum(-1, keepdims=True) + to_own.sum(-1, keepdims=True))
