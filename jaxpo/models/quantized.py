"""Frozen matrices in 8 or 4 bits, with a scale for each block of a row, as in QLoRA (arXiv 2305.14314)."""

from __future__ import annotations

import dataclasses
import functools
import math
import statistics
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

if TYPE_CHECKING:
    from jaxtyping import Array, Float

_BLOCK = 64


def _normal_float() -> Float[np.ndarray, " 16"]:
    """NF4's levels: evenly spaced quantiles of a normal distribution, 7 below 0 and 8 above, from -1 to 1."""
    outermost, quantile = 1 - (1 / 32 + 1 / 30) / 2, statistics.NormalDist().inv_cdf
    below, above = ([quantile(p) for p in np.linspace(0.5, outermost, count + 1)] for count in (7, 8))
    return (np.array([*-np.array(below[:0:-1]), *above]) / quantile(outermost)).astype(np.float32)


LEVELS = _normal_float()


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Quantized:
    codes: Any  # int8 `[... O I]`, or uint8 `[... O I/2]` with two of NF4's in each
    scales: Any  # `[... O blocks]`

    def expanded(self) -> Float[Array, "... O I"]:
        if self.codes.dtype == jnp.int8:
            values = self.codes.astype(jnp.float32) / 127
        else:
            values = _level(jnp.stack([self.codes >> 4, self.codes & 15], axis=-1))
        return (values.reshape(*self.scales.shape, -1) * self.scales[..., None]).reshape(*self.scales.shape[:-1], -1)


def _level(codes: Array) -> Array:
    """A look-up. Selecting among the levels would have XLA keep each one, at a matrix's size, across the layers."""
    return jnp.asarray(LEVELS).at[codes].get(mode="promise_in_bounds")


@functools.partial(jax.jit, static_argnames="bits")
def quantize(weight: Float[Array, "... O I"], bits: int) -> Quantized:
    blocks = weight.astype(jnp.float32).reshape(*weight.shape[:-1], -1, math.gcd(weight.shape[-1], _BLOCK))
    scales = jnp.abs(blocks).max(-1)
    values = (blocks / jnp.where(scales > 0, scales, 1)[..., None]).reshape(weight.shape)
    if bits == 8:
        return Quantized(jnp.round(127 * values).astype(jnp.int8), scales)
    codes = sum((values > border).astype(jnp.uint8) for border in (LEVELS[1:] + LEVELS[:-1]) / 2)
    pairs = jnp.reshape(codes, (*weight.shape[:-1], -1, 2))
    return Quantized(pairs[..., 0] << 4 | pairs[..., 1], scales)


def is_quantized(weight: Any) -> bool:
    return isinstance(weight, Quantized)


@functools.partial(jax.jit, static_argnames="bits")
def as_quantized(weight: Float[Array, "... O I"], bits: int) -> Float[Array, "... O I"]:
    """The numbers that its quantized form stands for."""
    return quantize(weight, bits).expanded()
