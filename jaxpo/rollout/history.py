"""The keys and values of conversations, kept between turns, so that a turn reads only what is new."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np

from jaxpo.data.tokenizers import Ids
from jaxpo.devices.compiler import Program
from jaxpo.devices.mesh import batch_shards, constrain, put_on_mesh
from jaxpo.models import cost
from jaxpo.models.architecture import Architecture, Model, Params
from jaxpo.models.attention.masks import KeyValue
from jaxpo.rollout.layout import Layout, Prompts, divide_up, padded_length, power_of_two

if TYPE_CHECKING:
    from jaxtyping import Array, Int

_LEAST_ROOM = 128
_LEAST_READ, _MOST_READ = 16, 256  # tokens of each row at a time
_LOGICAL_AXES = (None, "batch", None, "heads")


class History:
    """A row for each of a fixed number of conversations, which holds all of its latest context but the last token.

    Actions are read again with the observations that follow them, which costs little beside sampling them.
    """

    def __init__(self, model: Model, openings: Sequence[Ids], rows: int) -> None:
        self.model, self._openings = model, openings
        self._shards = batch_shards(model.architecture.mesh)
        self._lengths = np.zeros(self._whole_shards(rows), np.int32)
        self.held: KeyValue | None = None

    def length(self, row: int) -> int:
        return int(self._lengths[row])

    def fits(self, contexts: Mapping[int, Ids], cache_length: int) -> bool:
        """Whether a device has room for its rows, and for `cache_length` new tokens in each."""
        architecture, rows = self.model.architecture, len(self._lengths) // self._shards
        tokens = rows * (self._length_for(contexts) + cache_length)
        return cost.decoding_bytes(architecture, tokens, rows) <= cost.working_bytes(architecture)

    def advance(self, contexts: Mapping[int, Ids]) -> Layout:
        """Read these conversations, each of which extends its row. The layout has a block for every row."""
        cache_length = self._length_for(contexts)
        if self.held is None:
            distinct = {opening: row for row, opening in enumerate(dict.fromkeys(self._openings))}
            lengths = np.zeros(self._whole_shards(power_of_two(len(distinct))), np.int32)
            cache_length = max(cache_length, power_of_two(max(map(len, distinct))))
            held = self._read(
                _empty(self.model.architecture, len(lengths), cache_length), lengths, dict(enumerate(distinct))
            )
            source = np.resize([distinct[opening] for opening in self._openings], len(self._lengths))
            self.held, self._lengths = _resized(self.model.architecture, held, source, cache_length), lengths[source]
        elif cache_length > self.held.key.shape[2]:
            self.held = _resized(self.model.architecture, self.held, None, cache_length)
        self.held = self._read(self.held, self._lengths, contexts)

        shape = self._shards, len(self._lengths) // self._shards
        order, last = np.full(shape, -1), np.zeros(shape, np.int32)
        order.flat[list(contexts)] = np.arange(len(contexts))
        last.flat[list(contexts)] = [ids[-1] for ids in contexts.values()]
        own = np.broadcast_to(np.arange(shape[1], dtype=np.int32), shape)
        return Layout(
            order[..., None], own, Prompts(last[..., None], self._lengths.reshape(shape).copy(), last), shape[1]
        )

    def _read(self, held: KeyValue, lengths: Int[np.ndarray, " B"], contexts: Mapping[int, Ids]) -> KeyValue:
        """It advances `lengths` in place."""
        architecture = self.model.architecture
        fitting = cost.extension_tokens(architecture, len(lengths) // self._shards * held.key.shape[2])
        most = min(max(fitting, _LEAST_READ), _MOST_READ)
        while unread := max(len(ids) - 1 - int(lengths[row]) for row, ids in contexts.items()):
            size = min(max(padded_length(unread), _LEAST_READ), most)
            tokens, counts = np.zeros((len(lengths), size), np.int32), np.zeros_like(lengths)
            for row, ids in contexts.items():
                new = ids[lengths[row] : -1][:size]
                tokens[row, : len(new)], counts[row] = new, len(new)
            held = _extended(
                *self.model, held, *put_on_mesh((tokens, lengths.copy(), counts), architecture.mesh, "batch")
            )
            lengths += counts
        return held

    def _length_for(self, contexts: Mapping[int, Ids]) -> int:
        present = _LEAST_ROOM if self.held is None else self.held.key.shape[2]
        return max(present, power_of_two(max(map(len, contexts.values()))))

    def _whole_shards(self, rows: int) -> int:
        return divide_up(rows, self._shards) * self._shards


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _empty(architecture: Architecture, rows: int, cache_length: int) -> KeyValue:
    """`[L B P K H]`, as bits for the same reason as the sampler's ring."""
    config = architecture.config
    shape = config.num_hidden_layers, rows, cache_length, config.num_key_value_heads, config.head_dim
    zeros = constrain(jnp.zeros(shape, f"uint{jnp.finfo(architecture.dtype).bits}"), architecture.mesh, *_LOGICAL_AXES)
    return KeyValue(zeros, zeros)


@functools.partial(jax.jit, static_argnames=("architecture", "cache_length"))
def _resized(
    architecture: Architecture, held: KeyValue, source: Int[Array, " B"] | None, cache_length: int
) -> KeyValue:
    def resized(part: Array) -> Array:
        part = part if source is None else part[:, source]
        padded = jnp.pad(part, [(0, 0), (0, 0), (0, cache_length - part.shape[2]), (0, 0), (0, 0)])
        return constrain(padded, architecture.mesh, *_LOGICAL_AXES)

    return jax.tree.map(resized, held)


@functools.partial(Program, static_argnames="architecture", donate_argnames="held")
def _extended(
    architecture: Architecture,
    params: Params,
    held: KeyValue,
    tokens: Int[Array, "B S"],
    length: Int[Array, " B"],
    count: Int[Array, " B"],
) -> KeyValue:
    index = jnp.arange(tokens.shape[1])
    places = jnp.where(index < count[:, None], length[:, None] + index, held.key.shape[2])

    def written(whole: Array, new: Array) -> Array:
        def of_row(whole: Array, new: Array, places: Array) -> Array:
            return whole.at[:, places].set(new.swapaxes(1, 2).view(whole.dtype), mode="drop")

        return constrain(jax.vmap(of_row, (1, 1, 0), 1)(whole, new, places), architecture.mesh, *_LOGICAL_AXES)

    return jax.tree.map(written, held, architecture.bind(params).extend(tokens, length, held))
