"""Attention on a TPU, by JAX's splash kernel. It skips the tiles that the row's mask leaves empty."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu import splash_attention

from jaxpo.models.attention.masks import AttentionSpans, KeyValue, Scoring, whole_mask
from jaxpo.models.precision import KEPT

if TYPE_CHECKING:
    from jaxtyping import Array, Float, Int

TILE = 512
_SIDES = ("q", "kv", "kv_compute", "q_dkv", "kv_dkv", "kv_dkv_compute", "q_dq", "kv_dq")
_SIZES: dict[str, Any] = {f"block_{side}": TILE for side in _SIDES}


def attend_row(
    scoring: Scoring,
    query: Float[Array, "K S R H"],
    new: KeyValue,
    spans: AttentionSpans,
    window: Int[Array, ""],
    interpret: bool = False,
) -> Float[Array, "K S R H"]:
    heads, length, repeats, width = query.shape
    kernel = splash_attention.make_splash_mha_single_device(
        whole_mask(spans, window)[None],  # one for all the heads
        block_sizes=splash_attention.BlockSizes(**_SIZES),
        attn_logits_soft_cap=scoring.cap,
        residual_checkpoint_name=KEPT,
        interpret=interpret,
    )
    # JAX 0.10 turns this flag into an array, and then cannot branch on it under `jit`.
    kernel.fwd_mask_info = kernel.fwd_mask_info._replace(is_dynamic_mask=True)
    operands = (query.swapaxes(1, 2).reshape(-1, length, width), *new)
    attended = jnp.asarray(kernel(*(operand.astype(scoring.dtype) for operand in operands)), jnp.float32)
    return attended.reshape(heads, repeats, length, width).swapaxes(1, 2)
