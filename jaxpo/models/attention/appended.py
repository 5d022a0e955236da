"""Attention for one new token of each sequence on a GPU. A block is W sequences that share a prompt of P positions.

A sequence's own keys and values fill its T places from the first, so cuDNN reads them where they are, and only as far
as they go. There is no loop: a GPU would wait for the host to test it, and could not launch the token as one graph.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp

from jaxpo.models.attention.cached import Progress
from jaxpo.models.attention.masks import MASKED, KeyValue, Scoring
from jaxpo.models.precision import einsum

if TYPE_CHECKING:
    from jaxtyping import Array, Bool, Float, Int

_ALIGNMENT = 8  # of the rows of cuDNN's mask


def empty_cache(blocks: int, heads: int, width: int, cache_length: int, head_width: int, dtype: str) -> KeyValue:
    """Keys and values `[B W T K H]`."""
    zeros = jnp.zeros((blocks, width, math.ceil(cache_length / _ALIGNMENT) * _ALIGNMENT, heads, head_width), dtype)
    return KeyValue(zeros, zeros)


def attend_appended(
    scoring: Scoring,
    use_cudnn: bool,
    progress: Progress,
    prompt: KeyValue,
    cache: KeyValue,
    query: Float[Array, "B K W R H"],
    new: KeyValue,
    window: Int[Array, ""] | None,
) -> tuple[Float[Array, "B K W R H"], KeyValue]:
    """The result, and the cache with the new keys and values `[B K W H]` in it. The prompt's are `[B K P H]`."""
    blocks, heads, width, repeats, head_width = query.shape
    cache_length, sequences = cache.key.shape[2], blocks * width
    written = jnp.repeat(progress.written, width)

    def appended(held: Array, part: Array) -> Float[Array, "sequences T K H"]:
        held = held.reshape(sequences, cache_length, heads, head_width)
        part = part.swapaxes(1, 2).reshape(sequences, heads, head_width).astype(held.dtype)
        return held.at[jnp.arange(sequences), written].set(
            part, mode="drop", indices_are_sorted=True, unique_indices=True
        )

    own = KeyValue(*map(appended, cache, new))
    sees_own = sees_prompt = None
    if window is not None:
        sees_own = written[:, None] - jnp.arange(cache_length) < window
        position = progress.prompt_length + progress.written
        sees_prompt = position[:, None] - jnp.arange(prompt.key.shape[2]) < window

    attend = _by_cudnn if use_cudnn else _by_xla
    # A finished sequence's result is never used, so it need not be read.
    own_length = jnp.where(progress.running.ravel(), written + 1, 1)
    by_sequence = query.transpose(0, 2, 3, 1, 4).reshape(sequences, repeats, heads, head_width)
    from_own, own_mass = attend(scoring, "BTNH", by_sequence, own, own_length, sees_own)
    from_own = from_own.reshape(blocks, width, repeats, heads, head_width).transpose(0, 3, 1, 2, 4)
    own_mass = own_mass.reshape(blocks, width, heads, repeats).swapaxes(1, 2)

    by_block = query.reshape(blocks, heads, width * repeats, head_width)
    prompt_length = jnp.maximum(progress.prompt_length, 1)
    from_prompt, prompt_mass = attend(scoring, "BNTH", by_block, prompt, prompt_length, sees_prompt)
    has_prompt = progress.prompt_length.reshape(-1, 1, 1, 1) > 0
    share = jnp.where(has_prompt, jax.nn.sigmoid(prompt_mass.reshape(own_mass.shape) - own_mass), 0)[..., None]
    attended = share * from_prompt.reshape(query.shape) + (1 - share) * from_own
    return attended, KeyValue(*(part.reshape(cache.key.shape) for part in own))


def _by_cudnn(
    scoring: Scoring,
    layout: str,
    query: Float[Array, "..."],
    held: KeyValue,
    length: Int[Array, " B"],
    in_window: Bool[Array, "B keys"] | None,
) -> tuple[Float[Array, "..."], Float[Array, "B K queries"]]:
    """Attention over the first `length` keys, and the log of its softmax's sum. In `layout`, N is the heads' axis."""
    # `jax.nn.dot_product_attention` rounds that log to bfloat16, which would put the two parts' shares off by percents.
    from jax._src.cudnn import fused_attention_stablehlo as cudnn

    queries = query.shape[layout.index("T")]
    mask = None
    if in_window is not None:
        mask = jnp.broadcast_to(in_window[:, None, None], (len(query), 1, queries, in_window.shape[1]))
    return cudnn.dot_product_attention(
        query.astype(scoring.dtype),
        *held,
        mask=mask,
        q_seqlen=jnp.full_like(length, queries),
        kv_seqlen=length,
        mask_type=cudnn.MaskType.PADDING,
        qkv_layout=layout,
        return_residual=True,
    )


def _by_xla(
    scoring: Scoring, layout: str, query: Array, held: KeyValue, length: Array, in_window: Array | None
) -> tuple[Array, Array]:
    keys = layout.replace("T", "P")
    scores = scoring.scores(f"{layout},{keys}->BNTP", query, held.key)
    visible = jnp.arange(scores.shape[-1]) < length[:, None]
    if in_window is not None:
        visible &= in_window
    scores = jnp.where(visible[:, None, None], scores, MASKED)
    attended = einsum(f"BNTP,{keys}->{layout}", scoring.dtype, jax.nn.softmax(scores), held.value)
    return attended, jax.nn.logsumexp(scores, axis=-1)
