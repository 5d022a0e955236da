"""Attention over packed rows on a GPU, by cuDNN or in plain XLA. No loop's length depends on the data.

A tile of queries sees its own keys and, before them, only what its first query sees: at most one sequence. Those keys
are gathered behind the tile's own, which makes the row a batch of N small, ordinary problems of C queries each.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp

from jaxpo.models.attention.masks import MASKED, AttentionSpans, KeyValue, Scoring, sees
from jaxpo.models.precision import einsum

if TYPE_CHECKING:
    from jaxtyping import Array, Bool, Float, Int

_LEAST_TILE, _MOST_TILE = 512, 4096
_ALIGNMENT = 128
# Above this many entries in the masks, or in plain XLA's scores, the tiles take turns.
_MOST_ENTRIES = 2**28


class Tiling(NamedTuple):
    tile: int
    count: int  # type: ignore[assignment]
    earlier: int  # room for the keys from before a tile
    at_once: int

    @property
    def pairs(self) -> int:
        """Of a query and a key, for one head, in the tiles that are computed together."""
        return self.at_once * self.tile * (self.tile + self.earlier)


def tiling(rows: int, length: int, longest: int, heads: int, use_cudnn: bool) -> Tiling:
    """For rows in which no sequence, with its prompt, has more than `longest` tokens."""
    # Each tile copies a sequence's keys, so long sequences get long tiles, if the scores need no memory.
    size = min(max(longest // 4, _LEAST_TILE), _MOST_TILE) if use_cudnn else _LEAST_TILE
    count = math.ceil(length / size)
    tile = math.ceil(length / count / _ALIGNMENT) * _ALIGNMENT
    earlier = min(math.ceil(longest / _ALIGNMENT) * _ALIGNMENT, (count - 1) * tile)
    together = Tiling(tile, count, earlier, count)
    entries = rows * together.pairs * (1 if use_cudnn else heads)
    return together if entries <= _MOST_ENTRIES else together._replace(at_once=1)


class _Tiles(NamedTuple):
    query: Float[Array, "N B C K R H"]
    own: KeyValue  # [N B C K H]
    spans: AttentionSpans  # [N B C]
    at: Int[Array, "N B C"]  # each token's index in its row


def attend_rows(
    scoring: Scoring,
    tiles: Tiling,
    use_cudnn: bool,
    query: Float[Array, "B K S R H"],
    new: KeyValue,
    spans: AttentionSpans,
    window: Int[Array, ""],
) -> Float[Array, "B K S R H"]:
    """S must be a whole number of tiles."""
    rows, _, length, *_ = query.shape
    query, new = jax.tree.map(lambda part: part.swapaxes(1, 2).astype(scoring.dtype), (query, new))
    index = jnp.broadcast_to(jnp.arange(length), (rows, length))

    def tiled(array: Array) -> Array:
        return array.reshape(rows, tiles.count, tiles.tile, *array.shape[2:]).swapaxes(0, 1)

    def of_tiles(given: _Tiles) -> Float[Array, "N B C K R H"]:
        keys = given.own, given.spans, given.at
        if tiles.earlier:
            of_rows = jax.vmap(_earlier_keys, in_axes=(0, 0, 1, None), out_axes=1)
            earlier = of_rows(new, spans, given.at[..., 0], tiles.earlier)
            keys = jax.tree.map(lambda own, before: jnp.concatenate([own, before], axis=2), keys, earlier)
        (key, value), (position, end), key_index = keys
        distance = given.spans.position[..., None] - position[:, :, None]
        visible = sees(given.at[..., None], key_index[:, :, None], end[:, :, None], distance, window)
        filled = tiles.tile + given.spans.position[..., 0]
        batch = (part.reshape(-1, *part.shape[2:]) for part in (given.query, key, value, visible, filled))
        attended = _by_cudnn(*batch) if use_cudnn else _by_xla(scoring, *batch)
        return attended.reshape(given.query.shape)

    every = jax.tree.map(tiled, _Tiles(query, new, spans, index))
    if tiles.at_once == tiles.count:
        attended = of_tiles(every)
    else:
        attended = jax.lax.map(jax.checkpoint(of_tiles), jax.tree.map(lambda part: part[:, None], every))[:, 0]
    return attended.swapaxes(0, 1).reshape(query.shape).swapaxes(1, 2).astype(jnp.float32)


def _earlier_keys(
    new: KeyValue, spans: AttentionSpans, first: Int[Array, " N"], room: int
) -> tuple[KeyValue, AttentionSpans, Int[Array, "N room"]]:
    """Of one row: what each tile's first query sees before itself, each key at its position in the sequence."""
    index = jnp.arange(len(spans.end))
    seen = (index < first[:, None]) & (first[:, None] < spans.end)
    place = jnp.where(seen, spans.position, room + index)
    source = jnp.zeros((len(first), room), jnp.int32)
    source = source.at[jnp.arange(len(first))[:, None], place].set(index, mode="drop", unique_indices=True)
    is_filled = jnp.arange(room) < spans.position[first][:, None]
    taken = KeyValue(*(_take(part, source, place) for part in new))
    return taken, AttentionSpans(spans.position[source], jnp.where(is_filled, spans.end[source], 0)), source


@jax.custom_vjp
def _take(
    keys: Float[Array, "S K H"], source: Int[Array, "N room"], place: Int[Array, "N S"]
) -> Float[Array, "N room K H"]:
    """`place` is the inverse of `source`, so the gradient needs no scatter, whose sums have no fixed order."""
    return keys[source]


def _take_forward(keys: Array, source: Array, place: Array) -> tuple[Array, Array]:
    return keys[source], place


def _take_backward(place: Int[Array, "N S"], cotangent: Float[Array, "N room K H"]) -> tuple[Array, None, None]:
    shares = cotangent.at[jnp.arange(len(place))[:, None], place].get(mode="fill", fill_value=0)
    return shares.sum(axis=0, dtype=jnp.float32).astype(cotangent.dtype), None, None


_take.defvjp(_take_forward, _take_backward)


def _by_cudnn(
    query: Float[Array, "N C K R H"],
    key: Float[Array, "N P K H"],
    value: Float[Array, "N P K H"],
    visible: Bool[Array, "N C P"],
    filled: Int[Array, " N"],
) -> Float[Array, "N C heads H"]:
    """It reads no key beyond `filled`."""
    query = query.reshape(*query.shape[:2], -1, query.shape[-1])
    return jax.nn.dot_product_attention(
        query, key, value, mask=visible[:, None], scale=1.0, key_value_seq_lengths=filled, implementation="cudnn"
    )


def _by_xla(
    scoring: Scoring, query: Array, key: Array, value: Array, visible: Array, _filled: Array
) -> Float[Array, "N C K R H"]:
    scores = scoring.scores("nqkrh,npkh->nkqrp", query, key)
    weights = jax.nn.softmax(jnp.where(visible[:, None, :, None], scores, MASKED))
    return einsum("nkqrp,npkh->nqkrh", scoring.dtype, weights, value)
