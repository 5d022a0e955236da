"""Attention for one new token of each sequence. A block is W sequences that share a prompt of P positions.

Their own keys and values are in a ring of T places, which all blocks write at the same index. So a block that starts
late needs no write of its own, and an entry's age is its distance from the query.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp

from jaxpo.models.attention.sight import KeyValue, Partial, Scoring

if TYPE_CHECKING:
    from jaxtyping import Array, Float, Int

_LEAST_CHUNK, _MOST_CHUNKS = 64, 8


class Progress(NamedTuple):
    clock: Int[Array, ""]  # how many tokens each ring has taken
    written: Int[Array, " B"]  # how many of them belong to the block's present sequences
    prompt_length: Int[Array, " B"]


def empty_ring(blocks: int, heads: int, width: int, room: int, head_width: int, dtype: str) -> Int[Array, "..."]:
    """`[chunks B K W T/chunks H]`. It is read a chunk at a time, and only as far as it has been filled.

    It holds the numbers' bits as integers, because a CPU would convert a whole bfloat16 array to change one entry.
    """
    chunks = min(-(-room // _LEAST_CHUNK), _MOST_CHUNKS)
    return jnp.zeros((chunks, blocks, heads, width, -(-room // chunks), head_width), f"uint{jnp.finfo(dtype).bits}")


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
    chunks, size = ring.key.shape[0], ring.key.shape[4]
    clock, (index, prompt_length) = progress.clock, (part.reshape(-1, 1, 1, 1, 1) for part in progress[1:])
    place = (clock // size % chunks, 0, 0, 0, clock % size, 0)

    def written(held: Array, part: Array) -> Array:
        bits = part.astype(scoring.dtype).view(held.dtype)
        return jax.lax.dynamic_update_slice(held, bits[None, :, :, :, None], place)

    ring = jax.tree.map(written, ring, new)
    ring = jax.lax.optimization_barrier(ring)  # or XLA repeats the write for each reader, on a copy of the ring

    to_end = prompt_length - jnp.arange(prompt.key.shape[2])
    scores, visible = scoring.scores("bkwrh,bkph->bkwrp", query, prompt.key), (to_end > 0) & (to_end + index < window)
    partial = Partial.empty(query).extended(scores, visible, "bkwrp,bkph->bkwrh", scoring.dtype, prompt.value)

    def with_chunk(chunk: Int[Array, ""] | int, partial: Partial) -> Partial:
        age = (clock - chunk * size - jnp.arange(size)) % (chunks * size)
        key, value = (held[chunk].view(scoring.dtype) for held in ring)
        scores, visible = scoring.scores("bkwrh,bkwuh->bkwru", query, key), (age <= index) & (age < window)
        return partial.extended(scores, visible, "bkwru,bkwuh->bkwrh", scoring.dtype, value)

    if chunks == 1:
        partial = with_chunk(0, partial)
    else:
        partial = jax.lax.fori_loop(0, jnp.minimum(clock // size + 1, chunks), with_chunk, partial)
    return partial.weighted / partial.total, ring
