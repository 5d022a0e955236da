"""Try an accelerator's kernel on this machine, against plain XLA, before a run relies on it."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxpo.devices.mesh import make_mesh
from jaxpo.errors import first_line
from jaxpo.models import attention
from jaxpo.models.attention.cached import Progress
from jaxpo.models.attention.masks import NO_WINDOW, AttentionSpans, KeyValue, Scoring
from jaxpo.models.config import DecoderConfig

if TYPE_CHECKING:
    from jaxtyping import Array

TOLERANCE = 0.05
_LENGTH, _WINDOW = 1024, 100

logger = logging.getLogger("jaxpo")


@functools.cache
def passes(kernel: str, config: DecoderConfig, dtype: str) -> bool:
    try:
        gap = largest_gap(kernel, config, dtype)
        problem = None if gap < TOLERANCE else f"is off by {gap:.0%}"
    except Exception as error:  # compilers and drivers raise many types
        problem = f"failed ({first_line(error)[:200]})"
    if problem is not None:
        logger.warning("The %s attention kernel %s on this machine, so slower, plain XLA is used.", kernel, problem)
    return problem is None


def largest_gap(kernel: str, config: DecoderConfig, dtype: str) -> float:
    """The relative error, with this model's heads, of a packed row, of its gradients, and of a decoded token."""
    scoring = Scoring(dtype, config.attention_cap)
    window = jnp.int32(_WINDOW if config.sliding_layers else NO_WINDOW)
    gaps = _gaps_in_a_row(kernel, config, scoring, window)
    if kernel in attention.GPU_KERNELS:
        gaps += _gaps_in_decoding(kernel, config, scoring, window)
    return float(np.max(gaps))


def _gaps_in_a_row(kernel: str, config: DecoderConfig, scoring: Scoring, window: Array) -> list[float]:
    """A prompt with two completions."""
    mesh, index = make_mesh({}, jax.local_devices()), np.arange(_LENGTH, dtype=np.int32)
    prompt, first = _LENGTH // 5, _LENGTH * 3 // 5
    end = np.where((prompt <= index) & (index < first), first, _LENGTH)
    spans = AttentionSpans(jnp.asarray(index - (first - prompt) * (index >= first))[None], jnp.asarray(end)[None])
    query, new = _random_heads(config, 1, _LENGTH)

    def results(attend: Callable[..., Array]) -> Any:
        def with_gradients(query: Array, new: KeyValue) -> Any:
            attended, backward = jax.vjp(lambda query, new: attend(spans, query, new, window), query, new)
            return attended, backward(jnp.flip(query))

        return jax.jit(with_gradients)(query, new)

    found = results(functools.partial(attention.attend, kernel, scoring, mesh))
    return _gaps(found, results(functools.partial(attention.attend_densely, scoring)))


def _gaps_in_decoding(kernel: str, config: DecoderConfig, scoring: Scoring, window: Array) -> list[float]:
    """Blocks with no prompt, with one that has left any window, at their first token, and a little further."""
    mesh, (blocks, width, cache_length) = make_mesh({}, jax.local_devices()), (4, 2, 192)
    written, prompt_length = jnp.array([7, cache_length - 1, 0, 20]), jnp.array([0, 33, 128, 70])
    progress = Progress(jnp.int32(cache_length - 1), written, prompt_length, jnp.ones((blocks, width), bool))
    query, new = _random_heads(config, blocks, width)
    prompt, held = _random_heads(config, blocks, 128)[1], _random_heads(config, blocks, width * cache_length)[1]
    cache = KeyValue(*(part.swapaxes(1, 2).reshape(blocks, width, cache_length, -1, config.head_dim) for part in held))
    prompt, cache = jax.tree.map(lambda part: part.astype(scoring.dtype), (prompt, cache))

    def result(kernel: str) -> Array:
        attend = functools.partial(attention.attend_next, kernel, scoring, mesh, bool(config.sliding_layers))
        return jax.jit(attend)(progress, prompt, cache, query, new, window)[0]

    return _gaps(list(result(kernel)), list(result("gathered")))


def _random_heads(config: DecoderConfig, rows: int, length: int) -> tuple[Any, KeyValue]:
    rng, heads, width = np.random.default_rng(length), config.num_key_value_heads, config.head_dim
    query = rng.standard_normal((rows, heads, length, config.num_attention_heads // heads, width), np.float32)
    return query * width**-0.5, KeyValue(*rng.standard_normal((2, rows, heads, length, width), np.float32))


def _gaps(found: Any, expected: Any) -> list[float]:
    pairs = zip(*(jax.tree.leaves(jax.device_get(arrays)) for arrays in (found, expected)), strict=True)
    return [float(np.linalg.norm(a - b) / np.linalg.norm(b)) for a, b in pairs]
