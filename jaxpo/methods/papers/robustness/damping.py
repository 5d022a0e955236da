"""A forward pass that shows its attention weights, and can weaken those on a span in the later half of the layers."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxpo.data import Ids
from jaxpo.devices import hosts
from jaxpo.devices.mesh import batch_shards, put_on_mesh
from jaxpo.models.architecture import Architecture, Model, Params
from jaxpo.models.attention.masks import MASKED, KeyValue
from jaxpo.models.precision import einsum, linear
from jaxpo.rollout.layout import padded_length

if TYPE_CHECKING:
    from jaxtyping import Array, Bool, Float, Int

_SCORES_PER_SHARD, _MOST_ROWS_PER_SHARD = 2**25, 32


class Reading(NamedTuple):
    """Tokens outside `span` have their weights on it multiplied by `kept`, before the weights are normalised."""

    context: Ids
    action: Ids
    span: Sequence[int]
    kept: float


def read(model: Model, readings: Sequence[Reading]) -> tuple[list[Float[np.ndarray, "L S"]], list[bool]]:
    """For each, the mean over heads of the context's last token's attention, and whether greedy gives the action."""
    architecture = model.architecture
    length = padded_length(max(len(one.context) + len(one.action) for one in readings))
    longest = padded_length(max(len(one.action) for one in readings))
    fitting = _SCORES_PER_SHARD // (architecture.config.num_attention_heads * length**2)
    size = min(max(fitting, 1), _MOST_ROWS_PER_SHARD) * batch_shards(architecture.mesh)
    attention, is_repeated = [], []
    for start in range(0, len(readings), size):
        part = readings[start : start + size]
        tokens, span = np.zeros((size, length), np.int32), np.zeros((size, length), bool)
        last, kept = np.zeros(size, np.int32), np.ones(size, np.float32)
        for row, one in enumerate(part):
            tokens[row, : len(one.context) + len(one.action)] = one.context + one.action
            span[row, list(one.span)], last[row], kept[row] = True, len(one.context) - 1, one.kept
        arrays = put_on_mesh((tokens, span, last, kept), architecture.mesh, "batch")
        weights, likeliest = hosts.fetch(_forward(*model, *arrays, longest))
        attention += [weights[:, row] for row in range(len(part))]
        is_repeated += [tuple(likeliest[row, : len(one.action)]) == one.action for row, one in enumerate(part)]
    return attention, is_repeated


@functools.partial(jax.jit, static_argnames=("architecture", "longest"))
def _forward(
    architecture: Architecture,
    params: Params,
    tokens: Int[Array, "B S"],
    span: Bool[Array, "B S"],
    last: Int[Array, " B"],
    kept: Float[Array, " B"],
    longest: int,
) -> tuple[Float[Array, "L B S"], Int[Array, "B A"]]:
    decoder, (rows, length) = architecture.bind(params), tokens.shape
    index, damping = jnp.arange(length), jnp.maximum(jnp.log(kept), MASKED)[:, None]
    at_once = min(max(_SCORES_PER_SHARD // (architecture.config.num_attention_heads * length), 1), length)

    def attend(depth: Array, query: Float[Array, "B K S R H"], new: KeyValue, window: Array) -> tuple[Array, Array]:
        def weights(position: Int[Array, " B"]) -> Float[Array, "B K R P"]:
            is_damped = span & ~span[jnp.arange(rows), position][:, None]
            is_damped &= depth >= architecture.config.num_hidden_layers // 2
            distance = position[:, None] - index
            bias = jnp.where((distance >= 0) & (distance < window), jnp.where(is_damped, damping, 0), 2 * MASKED)
            scores = architecture.scoring.scores("bkrh,bkph->bkrp", query[jnp.arange(rows), :, position], new.key)
            return jax.nn.softmax(scores + bias[:, None, None])

        def attended(position: Int[Array, ""]) -> Float[Array, "B K R H"]:
            return einsum("bkrp,bkph->bkrh", architecture.dtype, weights(jnp.full(rows, position)), new.value)

        # A long row's scores would not fit all at once.
        return jnp.moveaxis(jax.lax.map(attended, index, batch_size=at_once), 0, 2), weights(last).mean(axis=(1, 2))

    hidden, attention = decoder.with_attention(tokens, attend)
    deciding = hidden[jnp.arange(rows)[:, None], jnp.minimum(last[:, None] + jnp.arange(longest), length - 1)]
    return attention, linear(deciding, decoder.head, architecture.dtype).argmax(axis=-1)
