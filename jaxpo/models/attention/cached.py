"""Attention for new tokens that follow cached ones. A block is W sequences that share a prompt of P positions.

On a CPU or a TPU, their own keys and values are in a ring of T places, which all blocks write at the same index. So a
block that starts late needs no write of its own, and an entry's age is its distance from the query.
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp

from jaxpo.models.attention.masks import KeyValue, Partial, Scoring, soft_cap
from jaxpo.models.precision import einsum, rounded

if TYPE_CHECKING:
    from jaxtyping import Array, Bool, Float, Int

_LEAST_CHUNK, _MOST_CHUNKS = 64, 8


class Progress(NamedTuple):
    clock: Int[Array, ""]  # how many tokens each ring has taken
    written: Int[Array, " B"]  # how many of them belong to the block's present sequences
    prompt_length: Int[Array, " B"]
    running: Bool[Array, "B W"]


def empty_ring(blocks: int, heads: int, width: int, cache_length: int, head_width: int, dtype: str) -> KeyValue:
    """Keys `[chunks B K W H U]` and values `[chunks B K W U H]`, read a chunk at a time and only as far as filled.

    It holds bfloat16 numbers' bits as integers, because a CPU would convert the whole array to change one entry.
    """
    chunks = min(-(-cache_length // _LEAST_CHUNK), _MOST_CHUNKS)
    shape = chunks, blocks, heads, width, -(-cache_length // chunks), head_width
    values = jnp.zeros(shape, dtype if dtype == "float32" else "uint16")
    return KeyValue(values.mT, values)


def _times_held(
    dtype: str, rows: Float[Array, "B K W R I"], bits: Int[Array, "B K W I O"]
) -> Float[Array, "B K W R O"]:
    """Each sequence has a matrix of its own and only R rows for it, too few for a CPU's matrix routine to pay."""

    def plain(rows: Array, bits: Array) -> Array:
        return einsum("bkwri,bkwio->bkwro", dtype, rows, bits.view(dtype))

    def elementwise(rows: Array, bits: Array) -> Array:
        held = bits if dtype == "float32" else (bits.astype(jnp.uint32) << 16).view(jnp.float32)
        return (rounded(rows, dtype)[..., None] * held[:, :, :, None]).sum(-2)

    return jax.lax.platform_dependent(rows, bits, cpu=elementwise, default=plain)


def attend_after(
    scoring: Scoring,
    length: Int[Array, " B"],
    held: KeyValue,
    query: Float[Array, "B K S R H"],
    new: KeyValue,
    window: Int[Array, ""],
) -> Float[Array, "B K S R H"]:
    """For S tokens that follow the first `length` of each row's `held`, which are bits `[B P K H]`."""
    index, (key, value) = jnp.arange(query.shape[2]), (part.view(scoring.dtype).swapaxes(1, 2) for part in held)
    to_end = length[:, None, None] - jnp.arange(key.shape[2])
    distance = index[:, None] - index
    sees_held, sees_new = (to_end > 0) & (to_end + index[:, None] < window), (distance >= 0) & (distance < window)
    partial = Partial.empty(query)
    for keys, values, visible in ((key, value, sees_held[:, None]), (*new, sees_new)):
        times_values = functools.partial(einsum, "bksrp,bkph->bksrh", scoring.dtype, right=values)
        partial = partial.extended(
            scoring.scores("bksrh,bkph->bksrp", query, keys), visible[..., None, :], times_values
        )
    return partial.weighted / partial.total


def attend_cached(
    scoring: Scoring,
    progress: Progress,
    prompt: KeyValue,
    ring: KeyValue,
    query: Float[Array, "B K W R H"],
    new: KeyValue,
    window: Int[Array, ""],
) -> tuple[Float[Array, "B K W R H"], KeyValue]:
    """The result, and the ring with the new keys and values `[B K W H]` in it. The prompt's are `[B K P H]`."""
    chunks, size = ring.value.shape[0], ring.value.shape[4]
    clock = progress.clock
    index, prompt_length = (part.reshape(-1, 1, 1, 1, 1) for part in (progress.written, progress.prompt_length))

    def written(held: Array, part: Array, axis: int) -> Array:
        bits = jnp.expand_dims(part.astype(scoring.dtype).view(held.dtype), (0, axis))
        place = [clock // size % chunks, *(clock % size if other == axis else 0 for other in range(1, held.ndim))]
        return jax.lax.dynamic_update_slice(held, bits, place)

    ring = KeyValue(written(ring.key, new.key, 5), written(ring.value, new.value, 4))
    ring = jax.lax.optimization_barrier(ring)  # or XLA repeats the write for each reader, on a copy of the ring

    to_end = prompt_length - jnp.arange(prompt.key.shape[2])
    scores, visible = scoring.scores("bkwrh,bkph->bkwrp", query, prompt.key), (to_end > 0) & (to_end + index < window)
    partial = Partial.empty(query).extended(
        scores, visible, lambda weights: einsum("bkwrp,bkph->bkwrh", scoring.dtype, weights, prompt.value)
    )

    def with_chunk(chunk: Int[Array, ""] | int, partial: Partial) -> Partial:
        age = (clock - chunk * size - jnp.arange(size)) % (chunks * size)
        scores = soft_cap(_times_held(scoring.dtype, query, ring.key[chunk]), scoring.cap)
        visible = (age <= index) & (age < window)
        return partial.extended(scores, visible, lambda weights: _times_held(scoring.dtype, weights, ring.value[chunk]))

    if chunks == 1:
        partial = with_chunk(0, partial)
    else:
        partial = jax.lax.fori_loop(0, jnp.minimum(clock // size + 1, chunks), with_chunk, partial)
    return partial.weighted / partial.total, ring
