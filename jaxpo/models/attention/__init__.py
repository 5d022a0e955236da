"""Attention over packed rows. Only short rows ever have their whole score matrix in memory."""

from __future__ import annotations

import functools
import importlib
import logging
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxpo.errors import first_line
from jaxpo.mesh import on_each_device, spec_for
from jaxpo.models.attention.sight import MASKED, NO_WINDOW, KeyValue, Reach, Scoring, whole_mask
from jaxpo.models.precision import einsum

if TYPE_CHECKING:
    from jaxtyping import Array, Float, Int

_LONGEST_DENSE = 256
_KERNELS = {"tpu": "splash", "gpu": "triton"}
_TRIAL_LENGTH, _TRIAL_TOLERANCE = 1024, 0.05

logger = logging.getLogger("jaxpo")


def attend(
    kernel: str,
    scoring: Scoring,
    mesh: Mesh,
    reach: Reach,
    query: Float[Array, "B K S R H"],
    new: KeyValue,
    window: Int[Array, ""],
) -> Float[Array, "B K S R H"]:
    """`kernel` names the module for long rows: `blocked`, `splash` or `triton`."""
    length = query.shape[2]
    if length <= _LONGEST_DENSE:
        return attend_densely(scoring, reach, query, new, window)
    module = _module(kernel)
    extra = -length % module.TILE

    def on_device(query: Array, new: KeyValue, reach: Reach, window: Array) -> Array:
        padding = [(0, 0), (0, 0), (0, extra)]
        query, new = jax.tree.map(lambda a: jnp.pad(a, padding + [(0, 0)] * (a.ndim - 3)), (query, new))
        # Padding sees only itself.
        position, end = (jnp.pad(part, padding[1:]) for part in reach)
        rows = query, new, Reach(position, jnp.maximum(end, jnp.arange(length + extra) + 1))
        if len(query) == 1:
            return module.attend_row(scoring, *jax.tree.map(lambda a: a[0], rows), window)[None, :, :length]
        return jax.lax.map(lambda row: module.attend_row(scoring, *row, window), rows)[:, :, :length]

    heads = spec_for(mesh, query.shape, ["batch", "heads"])
    specs = heads, heads, spec_for(mesh, query.shape, ["batch"]), spec_for(mesh, (), [])
    return on_each_device(on_device, mesh, specs, heads)(query, new, reach, window)


def attend_densely(
    scoring: Scoring, reach: Reach, query: Float[Array, "B K S R H"], new: KeyValue, window: Int[Array, ""]
) -> Float[Array, "B K S R H"]:
    scores = scoring.scores("bkqrh,bkph->bkqrp", query, new.key)
    weights = jax.nn.softmax(jnp.where(whole_mask(reach, window)[:, None, :, None], scores, MASKED))
    return einsum("bkqrp,bkph->bkqrh", scoring.dtype, weights, new.value)


def kernel_for(platform: str, dtype: str, head_width: int) -> str:
    """The kernels round to bfloat16, and Triton needs tiles whose sides are powers of two."""
    suits = dtype == "bfloat16" and (platform == "tpu" or (head_width >= 16 and head_width.bit_count() == 1))
    return _KERNELS.get(platform, "blocked") if suits else "blocked"


@functools.cache
def checked(kernel: str, scoring: Scoring, head_width: int) -> str:
    """The kernel, if it runs on this machine and agrees there with dense attention; otherwise `blocked`."""
    if kernel == "blocked":
        return kernel
    try:
        gap = _gap_to_dense(kernel, scoring, head_width)
        problem = None if gap < _TRIAL_TOLERANCE else f"is off by {gap:.0%}"
    except Exception as error:  # compilers and drivers raise many types
        problem = f"failed ({first_line(error)[:200]})"
    if problem is None:
        return kernel
    logger.warning("The %s attention kernel %s on this machine, so the slower XLA version is used.", kernel, problem)
    return "blocked"


def _gap_to_dense(kernel: str, scoring: Scoring, head_width: int) -> float:
    """The largest relative error of the result and the gradients, on a prompt with two completions."""
    rng, index = np.random.default_rng(0), np.arange(_TRIAL_LENGTH, dtype=np.int32)
    prompt, first = _TRIAL_LENGTH // 5, _TRIAL_LENGTH * 3 // 5
    end = np.where((prompt <= index) & (index < first), first, _TRIAL_LENGTH)
    reach = Reach(jnp.asarray(index - (first - prompt) * (index >= first)), jnp.asarray(end))
    query, incoming = rng.standard_normal((2, 2, _TRIAL_LENGTH, 2, head_width), np.float32)
    new = KeyValue(*rng.standard_normal((2, 2, _TRIAL_LENGTH, head_width), np.float32))
    window = jnp.int32(NO_WINDOW)

    def dense(query: Array, new: KeyValue) -> Array:
        row_reach, query, new = jax.tree.map(lambda a: a[None], (reach, query, new))
        return attend_densely(scoring, row_reach, query, new, window)[0]

    def results(function: Any) -> list[np.ndarray]:
        def both(query: Array, new: KeyValue, incoming: Array) -> Any:
            attended, backward = jax.vjp(function, query, new)
            return attended, backward(incoming)

        return jax.tree.leaves(jax.device_get(jax.jit(both)(query * head_width**-0.5, new, incoming)))

    found = results(lambda query, new: _module(kernel).attend_row(scoring, query, new, reach, window))
    gaps = [np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in zip(found, results(dense), strict=True)]
    return float(np.max(gaps))


def _module(kernel: str) -> Any:
    """Imported late: Pallas takes seconds to load."""
    return importlib.import_module(f"{__name__}.{kernel}")
