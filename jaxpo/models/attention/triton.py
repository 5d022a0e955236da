"""Attention on a GPU, as Pallas kernels. A program takes one tile of one head, and visits only the tiles it needs.

cuDNN and tokamax take such a mask only as a whole matrix, and so would score every pair of a row's tokens.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pltriton

from jaxpo.models.attention.sight import MASKED, KeyValue, Reach, Scoring, listed, sees, soft_cap, visible_tiles
from jaxpo.models.precision import KEPT

if TYPE_CHECKING:
    from jaxtyping import Array, Float, Int

TILE = 64


class _Given(NamedTuple):
    """What every kernel reads. Queries are `[K R S H]`; `order` and `count` list the tiles that each tile meets."""

    query: Any
    key: Any
    value: Any
    position: Any
    end: Any
    window: Any
    order: Any
    count: Any


class _Backward(NamedTuple):
    incoming: Any
    log_total: Any
    mean: Any  # of the incoming gradient's products with the values, under the attention weights


def _tile(number: Any) -> Any:
    return pl.ds(number * TILE, TILE)


def _dot(left: Array, right: Array, axes: tuple[int, int]) -> Array:
    dimensions = (axes[:1], axes[1:]), ((), ())
    precision = jax.lax.Precision.HIGHEST if right.dtype == jnp.float32 else None
    return jax.lax.dot_general(left.astype(right.dtype), right, dimensions, precision, jnp.float32)


def _scores(given: _Given, cap: float | None, query: Array, key: Array, queries: Any, keys: Any) -> tuple[Array, Array]:
    index = jnp.arange(TILE)
    distance = given.position[_tile(queries)][:, None] - given.position[_tile(keys)][None, :]
    indices = (queries * TILE + index)[:, None], (keys * TILE + index)[None, :]
    visible = sees(*indices, given.end[_tile(keys)][None, :], distance, given.window[0])
    return soft_cap(_dot(query, key, (1, 1)), cap), visible


def _forward_kernel(cap: float | None, given: _Given, attended: Any, log_total: Any) -> None:
    tile, head, repeat = map(pl.program_id, range(3))
    query = given.query[head, repeat, _tile(tile), :]

    def with_keys(number: Array, carried: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        (before, total, weighted), other = carried, given.order[tile, number]
        scores, visible = _scores(given, cap, query, given.key[head, _tile(other), :], tile, other)
        scores = jnp.where(visible, scores, MASKED)
        peak = jnp.maximum(before, scores.max(1))
        weights, fading = jnp.exp(scores - peak[:, None]), jnp.exp(before - peak)
        weighted = fading[:, None] * weighted + _dot(weights, given.value[head, _tile(other), :], (1, 0))
        return peak, fading * total + weights.sum(1), weighted

    start = jnp.full(TILE, MASKED / 2, jnp.float32), jnp.zeros(TILE, jnp.float32), jnp.zeros(query.shape, jnp.float32)
    peak, total, weighted = jax.lax.fori_loop(0, given.count[tile], with_keys, start)
    attended[head, repeat, _tile(tile), :] = weighted / total[:, None]
    log_total[head, repeat, _tile(tile)] = peak + jnp.log(total)


def _pair_gradients(
    cap: float | None, given: _Given, back: _Backward, head: Any, repeat: Any, queries: Any, keys: Any
) -> tuple[Array, ...]:
    """What one pair of tiles adds to the gradients of its queries, keys and values. A kernel keeps those it needs."""
    query, incoming = (part[head, repeat, _tile(queries), :] for part in (given.query, back.incoming))
    log_total, mean = (part[head, repeat, _tile(queries)][:, None] for part in (back.log_total, back.mean))
    key, value = (part[head, _tile(keys), :] for part in (given.key, given.value))
    scores, visible = _scores(given, cap, query, key, queries, keys)
    weights = jnp.where(visible, jnp.exp(scores - log_total), 0.0)
    to_scores = weights * (_dot(incoming, value, (1, 1)) - mean)
    if cap is not None:
        to_scores *= 1 - (scores / cap) ** 2
    return _dot(to_scores, key, (1, 0)), _dot(to_scores.T, query, (1, 0)), _dot(weights.T, incoming, (1, 0))


def _gradient_kernel(of_keys: bool, cap: float | None, given: _Given, back: _Backward, *outputs: Any) -> None:
    tile, head, repeat = map(pl.program_id, range(3))

    def add(number: Array, sums: list[Array]) -> list[Array]:
        other = given.order[tile, number]
        pair = (other, tile) if of_keys else (tile, other)
        to_query, *to_others = _pair_gradients(cap, given, back, head, repeat, *pair)
        return [total + share for total, share in zip(sums, to_others if of_keys else [to_query], strict=True)]

    zeros = [jnp.zeros((TILE, given.key.shape[-1]), jnp.float32)] * len(outputs)
    for output, total in zip(outputs, jax.lax.fori_loop(0, given.count[tile], add, zeros), strict=True):
        output[head, repeat, _tile(tile), :] = total


def _call(kernel: Callable[..., None], name: str, interpret: bool, shapes: list[Any], given: _Given, *more: Any) -> Any:
    heads, repeats, length, width = given.query.shape
    return pl.pallas_call(
        kernel,
        out_shape=[jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes],
        grid=(length // TILE, heads, repeats),
        compiler_params=pltriton.CompilerParams(num_warps=4 if width <= 64 else 8, num_stages=2 if width <= 128 else 1),
        interpret=interpret,
        name=name,
    )(given, *more)


def _given(dtype: str, query: Array, new: KeyValue, reach: Reach, window: Array, of_keys: bool = False) -> _Given:
    visible = visible_tiles(reach, window, TILE)
    operands = (operand.astype(dtype) for operand in (query.swapaxes(1, 2), *new))
    return _Given._make((*operands, *reach, window[None], *listed(visible.T if of_keys else visible)))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 5))
def attend_row(
    scoring: Scoring,
    query: Float[Array, "K S R H"],
    new: KeyValue,
    reach: Reach,
    window: Int[Array, ""],
    interpret: bool = False,
) -> Float[Array, "K S R H"]:
    return _forward(scoring, query, new, reach, window, interpret)[0]


def _forward(scoring: Scoring, query: Array, new: KeyValue, reach: Reach, window: Array, interpret: bool) -> Any:
    given = _given(scoring.dtype, query, new, reach, window)
    kernel, shape = functools.partial(_forward_kernel, scoring.cap), given.query.shape
    found = _call(kernel, "attention", interpret, [shape, shape[:-1]], given)
    attended, log_total = (checkpoint_name(part, KEPT) for part in found)
    return attended.swapaxes(1, 2), (query, new, reach, window, attended, log_total)


def _backward(scoring: Scoring, interpret: bool, kept: Any, cotangent: Array) -> tuple[Array, KeyValue, None, None]:
    query, new, reach, window, attended, log_total = kept
    incoming = cotangent.swapaxes(1, 2)
    back = _Backward(incoming.astype(scoring.dtype), log_total, (incoming * attended).sum(-1))

    def gradients(of_keys: bool) -> list[Array]:
        kernel = functools.partial(_gradient_kernel, of_keys, scoring.cap)
        given = _given(scoring.dtype, query, new, reach, window, of_keys)
        name = "attention_to_keys" if of_keys else "attention_to_queries"
        return _call(kernel, name, interpret, [attended.shape] * (1 + of_keys), given, back)

    return gradients(False)[0].swapaxes(1, 2), KeyValue(*(part.sum(1) for part in gradients(True))), None, None


attend_row.defvjp(_forward, _backward)
