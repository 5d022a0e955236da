"""Which keys a query sees, and how it scores them.

Axes, here and in the decoder: B rows, S positions in a row, K key-value heads, R query heads for each of those, H the
head width.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp

from jaxpo.models.precision import einsum

if TYPE_CHECKING:
    from jaxtyping import Array, ArrayLike, Bool, Float, Int

MASKED = -1e30
NO_WINDOW = 2**30


class KeyValue(NamedTuple):
    key: Float[Array, "... H"]
    value: Float[Array, "... H"]


@dataclasses.dataclass(frozen=True)
class Scoring:
    dtype: str
    cap: float | None

    def scores(self, spec: str, query: Array, key: Array) -> Array:
        return soft_cap(einsum(spec, self.dtype, query, key), self.cap)


def soft_cap(x: Float[Array, "..."], cap: float | None) -> Float[Array, "..."]:
    return x if cap is None else cap * jnp.tanh(x / cap)


class AttentionSpans(NamedTuple):
    """A row holds each prompt once, followed by its completions. So the queries that see a key are one stretch.

    Attributes:
        position: Where each token stands in its own sequence.
        end: The index at which that stretch ends: after its last completion for a prompt's token, and after its own
            completion for any other. It starts at the token itself.
    """

    position: Int[Array, "... S"]
    end: Int[Array, "... S"]


def whole_rows(tokens: Int[Array, "B S"]) -> AttentionSpans:
    """Each row is one sequence."""
    position = jnp.broadcast_to(jnp.arange(tokens.shape[1]), tokens.shape)
    return AttentionSpans(position, jnp.full_like(position, tokens.shape[1]))


def sees(
    query: Int[Array, "..."],
    key: Int[Array, "..."],
    end: Int[Array, "..."],
    distance: Int[Array, "..."],
    window: Int[ArrayLike, ""],
) -> Bool[Array, "..."]:
    """From the two tokens' indices in the row, the key's `end`, and the difference of their positions."""
    return (key <= query) & (query < end) & (distance < window)


def whole_mask(spans: AttentionSpans, window: Int[ArrayLike, ""]) -> Bool[Array, "... S S"]:
    index, position = jnp.arange(spans.end.shape[-1]), spans.position
    distance = position[..., :, None] - position[..., None, :]
    return sees(index[:, None], index, spans.end[..., None, :], distance, window)


def visible_tiles(spans: AttentionSpans, window: Int[ArrayLike, ""], size: int) -> Bool[Array, "queries keys"]:
    """For one row cut into tiles: false only where no query of one tile sees any key of the other."""
    position, end = (part.reshape(-1, size) for part in spans)
    starts = jnp.arange(len(end)) * size
    return sees(starts[:, None], starts, end.max(1), position.min(1)[:, None] - position.max(1), window)


def listed(visible: Bool[Array, "N M"]) -> tuple[Int[Array, "N M"], Int[Array, " N"]]:
    """For each row, the columns that are true, then the rest; and how many are true."""
    return jax.lax.top_k(visible.astype(jnp.float32), visible.shape[1])[1], visible.sum(1, dtype=jnp.int32)


class Partial(NamedTuple):
    """Attention over some of the keys, before it is normalised. Scores are relative to `peak`."""

    peak: Float[Array, "... 1"]
    total: Float[Array, "... 1"]
    weighted: Float[Array, "... H"]

    @staticmethod
    def empty(query: Float[Array, "... H"]) -> Partial:
        zeros = jnp.zeros_like(query, jnp.float32)
        return Partial(zeros[..., :1] + MASKED / 2, zeros[..., :1], zeros)

    def extended(self, scores: Array, visible: Array, times_values: Callable[[Array], Array]) -> Partial:
        scores = jnp.where(visible, scores, MASKED)
        peak = jnp.maximum(self.peak, scores.max(-1, keepdims=True))
        weights, fading = jnp.exp(scores - peak), jnp.exp(self.peak - peak)
        total = fading * self.total + weights.sum(-1, keepdims=True)
        return Partial(peak, total, fading * self.weighted + times_values(weights))
