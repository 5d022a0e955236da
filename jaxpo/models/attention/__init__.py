"""Attention by the kernel that suits the device. Only short rows ever have their whole score matrix in memory.

| Kernel     | For                         | Packed rows | One new token |
|------------|-----------------------------|-------------|---------------|
| `blocked`  | a CPU, or a TPU's plain XLA | `blocked`   | `cached`      |
| `splash`   | a TPU                       | `splash`    | `cached`      |
| `cudnn`    | a GPU                       | `gathered`  | `appended`    |
| `gathered` | a GPU's plain XLA           | `gathered`  | `appended`    |
"""

from __future__ import annotations

import functools
import importlib
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from jaxpo.devices.mesh import constrain, is_on_cpu, on_each_device, spec_for
from jaxpo.models.attention import appended, cached, gathered
from jaxpo.models.attention.masks import MASKED, AttentionSpans, KeyValue, Scoring, whole_mask
from jaxpo.models.config import DecoderConfig
from jaxpo.models.precision import einsum

if TYPE_CHECKING:
    from jaxtyping import Array, Float, Int

GPU_KERNELS = ("cudnn", "gathered")
_LONGEST_DENSE = 256
_LONGEST_DENSE_ON_CPU = 128  # for one row. At 256 tokens, tiles give its gradient two to three times as fast
_LEAST_BOUND = 1024
_WIDEST_CUDNN_HEAD = 256


def plain_kernel(platform: str) -> str:
    return "gathered" if platform == "gpu" else "blocked"


def kernel_for(platform: str, dtype: str, config: DecoderConfig) -> str:
    """The makers' kernels round to bfloat16, and JAX gives cuDNN no cap on the scores."""
    if platform == "tpu" and dtype == "bfloat16":
        return "splash"
    suits_cudnn = config.attention_cap is None and config.head_dim % 8 == 0 and config.head_dim <= _WIDEST_CUDNN_HEAD
    if platform == "gpu" and dtype == "bfloat16" and suits_cudnn:
        return "cudnn"
    return plain_kernel(platform)


def sequence_bound(kernel: str, longest: int) -> int | None:
    """What `attend` is told of a batch's longest sequence. Each value is compiled, so there are few."""
    return max(1 << (longest - 1).bit_length(), _LEAST_BOUND) if kernel in GPU_KERNELS else None


def attend(
    kernel: str,
    scoring: Scoring,
    mesh: Mesh,
    spans: AttentionSpans,
    query: Float[Array, "B K S R H"],
    new: KeyValue,
    window: Int[Array, ""],
    longest: int | None = None,
) -> Float[Array, "B K S R H"]:
    """No sequence, with its prompt, may have more than `longest` tokens."""
    length = query.shape[2]
    if length <= (_LONGEST_DENSE_ON_CPU if len(query) == 1 and is_on_cpu(mesh) else _LONGEST_DENSE):
        return attend_densely(scoring, spans, query, new, window)

    def on_gpu(query: Array, new: KeyValue, spans: AttentionSpans, window: Array) -> Array:
        rows, heads, _, repeats, _ = query.shape
        tiles = gathered.tiling(rows, length, longest or length, heads * repeats, kernel == "cudnn")
        padded = _padded(query, new, spans, tiles.count * tiles.tile - length)
        return gathered.attend_rows(scoring, tiles, kernel == "cudnn", *padded, window)[:, :, :length]

    def row_by_row(query: Array, new: KeyValue, spans: AttentionSpans, window: Array) -> Array:
        module = importlib.import_module(f"{__name__}.{kernel}")  # late, because Pallas takes seconds to load
        rows = _padded(query, new, spans, -length % module.TILE)
        if len(query) == 1:
            return module.attend_row(scoring, *jax.tree.map(lambda a: a[0], rows), window)[None, :, :length]
        return jax.lax.map(lambda row: module.attend_row(scoring, *row, window), rows)[:, :, :length]

    heads = spec_for(mesh, query.shape, ["batch", "heads"])
    specs = heads, heads, spec_for(mesh, query.shape, ["batch"]), spec_for(mesh, (), [])
    on_device = on_gpu if kernel in GPU_KERNELS else row_by_row
    return on_each_device(on_device, mesh, specs, heads)(query, new, spans, window)


def _padded(
    query: Float[Array, "B K S R H"], new: KeyValue, spans: AttentionSpans, extra: int
) -> tuple[Array, KeyValue, AttentionSpans]:
    """Padding sees only itself."""
    padding = [(0, 0), (0, 0), (0, extra)]
    query, new = jax.tree.map(lambda a: jnp.pad(a, padding + [(0, 0)] * (a.ndim - 3)), (query, new))
    position, end = (jnp.pad(part, padding[1:]) for part in spans)
    return query, new, AttentionSpans(position, jnp.maximum(end, jnp.arange(end.shape[1]) + 1))


def attend_densely(
    scoring: Scoring, spans: AttentionSpans, query: Float[Array, "B K S R H"], new: KeyValue, window: Int[Array, ""]
) -> Float[Array, "B K S R H"]:
    scores = scoring.scores("bkqrh,bkph->bkqrp", query, new.key)
    weights = jax.nn.softmax(jnp.where(whole_mask(spans, window)[:, None, :, None], scores, MASKED))
    return einsum("bkqrp,bkph->bkqrh", scoring.dtype, weights, new.value)


def empty_cache(
    kernel: str, config: DecoderConfig, dtype: str, mesh: Mesh, blocks: int, width: int, cache_length: int
) -> KeyValue:
    """One layer's, for blocks of `width` sequences."""
    sizes = blocks, config.num_key_value_heads, width, cache_length, config.head_dim
    logical: tuple[str | None, ...]
    if kernel in GPU_KERNELS:
        cache, logical = appended.empty_cache(*sizes, dtype), ("batch", None, None, "heads")
    else:
        cache, logical = cached.empty_ring(*sizes, dtype), (None, "batch", "heads")
    return KeyValue(*(constrain(part, mesh, *logical) for part in cache))


def attend_next(
    kernel: str,
    scoring: Scoring,
    mesh: Mesh,
    has_window: bool,
    progress: cached.Progress,
    prompt: KeyValue,
    cache: KeyValue,
    query: Float[Array, "B K W R H"],
    new: KeyValue,
    window: Int[Array, ""],
) -> tuple[Float[Array, "B K W R H"], KeyValue]:
    """For one new token of each sequence: the result, and the cache with that token in it."""
    if kernel not in GPU_KERNELS:
        return cached.attend_cached(scoring, progress, prompt, cache, query, new, window)
    whole, blocks = spec_for(mesh, (), []), spec_for(mesh, query.shape, ["batch"])
    heads = spec_for(mesh, query.shape, ["batch", "heads"])
    held = spec_for(mesh, cache.key.shape, ["batch", None, None, "heads"])
    specs = cached.Progress._make((whole, blocks, blocks, blocks)), heads, held, heads, heads, whole
    on_device = functools.partial(appended.attend_appended, scoring, kernel == "cudnn")
    return on_each_device(on_device, mesh, specs, (heads, held))(
        progress, prompt, cache, query, new, window if has_window else None
    )
