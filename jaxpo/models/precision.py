"""Matrix products in the compute dtype, with float32 results and gradients."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp

if TYPE_CHECKING:
    from jaxtyping import Array, Float

# `linear`, or a function that stands in for it.
Linear = Callable[[jax.Array, jax.Array, str], jax.Array]
# Marks the results that a backward pass keeps, where there is room, instead of computing them again.
KEPT = "product"

# Up to this many rows, a CPU spends longer repacking the right operand than multiplying by it.
_FEW_ROWS = 64
_ROWS_WORTH_REPACKING = 32  # in bfloat16, fewer than these are slower as the right operand
_LINEAR = "mi,oi->mo"


def rounded(x: Float[Array, "..."], dtype: str) -> Float[Array, "..."]:
    """Float32 numbers that `dtype` holds exactly. XLA may drop a conversion there and back."""
    bits = jnp.finfo(dtype)
    return jax.lax.reduce_precision(x.astype(jnp.float32), bits.nexp, bits.nmant)


@functools.partial(jax.jit, static_argnums=(0, 1), inline=True)  # so that each shape is traced once
def _einsum(spec: str, dtype: str, left: Array, right: Array) -> Array:
    # Accelerators would otherwise round float32 operands to fewer bits.
    precision = jax.lax.Precision.HIGHEST if dtype == "float32" else None
    left, right = left.astype(dtype), right.astype(dtype)
    return jnp.einsum(spec, left, right, precision=precision, preferred_element_type=jnp.float32)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def einsum(spec: str, dtype: str, left: Array, right: Array) -> Array:
    """A two-operand einsum whose backward products also run in `dtype`; autodiff would run them in float32."""
    return _einsum(spec, dtype, left, right)


def _forward(spec: str, dtype: str, left: Array, right: Array) -> tuple[Array, tuple[Array, Array]]:
    return _einsum(spec, dtype, left, right), (left, right)


def _backward(spec: str, dtype: str, operands: tuple[Array, Array], cotangent: Array) -> tuple[Array, Array]:
    left, right = operands
    left_axes, right_axes, out_axes = spec.replace("->", ",").split(",")
    to_left = _einsum(f"{out_axes},{right_axes}->{left_axes}", dtype, cotangent, right)
    if spec != _LINEAR:
        to_right = _einsum(f"{out_axes},{left_axes}->{right_axes}", dtype, cotangent, left)
    elif len(right) <= right.shape[1]:
        to_right = summed_over_rows(cotangent, left, dtype)
    else:
        to_right = summed_over_rows(left, cotangent, dtype).T
    return to_left.astype(left.dtype), to_right.astype(right.dtype)


einsum.defvjp(_forward, _backward)


def summed_over_rows(narrow: Float[Array, "M A"], wide: Float[Array, "M B"], dtype: str) -> Float[Array, "A B"]:
    """`narrow.T @ wide`. A CPU multiplies in bfloat16 only if the left operand is really transposed in memory."""

    def plain(narrow: Array, wide: Array) -> Array:
        return _einsum("ma,mb->ab", dtype, narrow, wide)

    def transposed(narrow: Array, wide: Array) -> Array:
        # While it is flat, XLA cannot trade the transpose for a change of layout.
        columns = jax.lax.optimization_barrier(narrow.T.ravel()).reshape(narrow.shape[::-1])
        return jax.lax.optimization_barrier(_einsum("am,mb->ab", dtype, columns, wide))

    if dtype == "float32":
        return plain(narrow, wide)
    return jax.lax.platform_dependent(narrow, wide, cpu=transposed, default=plain)


def linear(x: Float[Array, "*rows I"], weight: Float[Array, "O I"], dtype: str) -> Float[Array, "*rows O"]:
    """`x @ weight.T`."""

    def plain(rows: Float[Array, "M I"]) -> Float[Array, "M O"]:
        return einsum(_LINEAR, dtype, rows, weight)

    def weight_first(rows: Float[Array, "M I"]) -> Float[Array, "M O"]:
        # The barriers stop XLA from folding the transposes back into the plain form.
        columns = jax.lax.optimization_barrier(rows.T)
        return jax.lax.optimization_barrier(einsum("oi,im->om", dtype, weight, columns)).T

    def rows_repacked(rows: Float[Array, "M I"]) -> Float[Array, "M O"]:
        return jax.lax.optimization_barrier(einsum("oi,mi->om", dtype, weight, rows)).T

    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    if dtype == "float32" and len(rows) <= _FEW_ROWS:
        product = jax.lax.platform_dependent(rows, cpu=weight_first, default=plain)
    elif _ROWS_WORTH_REPACKING <= len(rows) <= _FEW_ROWS:
        product = jax.lax.platform_dependent(rows, cpu=rows_repacked, default=plain)
    else:
        product = plain(rows)
    return product.reshape(*x.shape[:-1], len(weight))
