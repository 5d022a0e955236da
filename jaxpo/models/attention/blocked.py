"""Attention in plain XLA, a pair of tiles at a time, over only those pairs in which something is visible."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from jaxpo.models.attention.masks import AttentionSpans, KeyValue, Partial, Scoring, listed, sees, visible_tiles
from jaxpo.models.precision import KEPT, einsum

if TYPE_CHECKING:
    from jaxtyping import Array, Bool, Float, Int

TILE = 64


def _tiled(array: Float[Array, "K S ..."]) -> Float[Array, "tiles K TILE ..."]:
    return array.reshape(len(array), -1, TILE, *array.shape[2:]).swapaxes(0, 1)


def _whole(tiles: Float[Array, "tiles K TILE ..."]) -> Float[Array, "K S ..."]:
    return tiles.swapaxes(0, 1).reshape(tiles.shape[1], -1, *tiles.shape[3:])


def _mask(
    spans: AttentionSpans, window: Array, queries: Int[Array, ""], keys: Int[Array, ""]
) -> Bool[Array, "TILE 1 TILE"]:
    (position, end), index = (part.reshape(-1, TILE) for part in spans), jnp.arange(TILE)
    distance = position[queries][:, None] - position[keys]
    return sees(queries * TILE + index[:, None], keys * TILE + index, end[keys], distance, window)[:, None]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def attend_row(
    scoring: Scoring, query: Float[Array, "K S R H"], new: KeyValue, spans: AttentionSpans, window: Int[Array, ""]
) -> Float[Array, "K S R H"]:
    return _forward(scoring, query, new, spans, window)[0]


def _forward(scoring: Scoring, query: Array, new: KeyValue, spans: AttentionSpans, window: Array) -> tuple[Array, Any]:
    (order, count), (keys, values) = listed(visible_tiles(spans, window, TILE)), map(_tiled, new)

    def of_queries(given: tuple[Array, Array]) -> tuple[Array, Array]:
        tile, queries = given

        def with_keys(number: Array, partial: Partial) -> Partial:
            other = order[tile, number]
            scores, visible = scoring.scores("kqrh,kph->kqrp", queries, keys[other]), _mask(spans, window, tile, other)
            return partial.extended(
                scores, visible, lambda weights: einsum("kqrp,kph->kqrh", scoring.dtype, weights, values[other])
            )

        peak, total, weighted = jax.lax.fori_loop(0, count[tile], with_keys, Partial.empty(queries))
        return weighted / total, peak + jnp.log(total)

    found = jax.lax.map(of_queries, (jnp.arange(len(order)), _tiled(query)))
    attended, log_total = (checkpoint_name(_whole(part), KEPT) for part in found)
    return attended, (query, new, spans, window, attended, log_total)


def _backward(scoring: Scoring, kept: Any, cotangent: Array) -> tuple[Array, KeyValue, None, None]:
    query, new, spans, window, attended, log_total = kept
    (order, count), (keys, values) = listed(visible_tiles(spans, window, TILE)), map(_tiled, new)
    product = functools.partial(einsum, dtype=scoring.dtype)

    def of_queries(sums: KeyValue, given: tuple[Array, ...]) -> tuple[KeyValue, Array]:
        tile, queries, incoming, log_total, mean = given
        # Transposing these once, and the sums with them, spares transposing every tile of scores.
        query_columns, incoming_columns = (jnp.moveaxis(part, -1, 1) for part in (queries, incoming))

        def with_keys(number: Array, carried: tuple[KeyValue, Array]) -> tuple[KeyValue, Array]:
            sums, to_query = carried
            other = order[tile, number]
            scores = scoring.scores("kqrh,kph->kqrp", queries, keys[other])
            weights = jnp.where(_mask(spans, window, tile, other), jnp.exp(scores - log_total), 0)
            to_scores = weights * (product("kqrh,kph->kqrp", left=incoming, right=values[other]) - mean)
            if scoring.cap is not None:
                to_scores *= 1 - (scores / scoring.cap) ** 2
            shares = KeyValue(
                product("khqr,kqrp->khp", left=query_columns, right=to_scores),
                product("khqr,kqrp->khp", left=incoming_columns, right=weights),
            )
            sums = jax.tree.map(
                lambda s, share: jax.lax.dynamic_update_index_in_dim(s, s[other] + share, other, 0), sums, shares
            )
            return sums, to_query + product("kqrp,kph->kqrh", left=to_scores, right=keys[other])

        return jax.lax.fori_loop(0, count[tile], with_keys, (sums, jnp.zeros_like(queries)))

    mean = (attended * cotangent).sum(-1, keepdims=True)
    given = (jnp.arange(len(order)), *map(_tiled, (query, cotangent, log_total, mean)))
    sums, to_query = jax.lax.scan(of_queries, KeyValue(*[jnp.zeros_like(keys.mT)] * 2), given)
    return _whole(to_query), KeyValue(*(_whole(part.mT) for part in sums)), None, None


attend_row.defvjp(_forward, _backward)
