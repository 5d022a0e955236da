"""Matrix products in the compute dtype, with float32 results and gradients."""

from __future__ import annotations

import functools
import math
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp

if TYPE_CHECKING:
    from jaxtyping import Array, Float

# Marks the results that a backward pass keeps, where there is room, instead of computing them again.
KEPT = "product"

# Up to this many rows, a CPU spends longer repacking the right operand than multiplying by it.
_FEW_ROWS = 64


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
    return (
        _einsum(f"{out_axes},{right_axes}->{left_axes}", dtype, cotangent, right).astype(left.dtype),
        _einsum(f"{out_axes},{left_axes}->{right_axes}", dtype, cotangent, left).astype(right.dtype),
    )


einsum.defvjp(_forward, _backward)


def linear(x: Float[Array, "*rows I"], weight: Float[Array, "O I"], dtype: str) -> Float[Array, "*rows O"]:
    """`x @ weight.T`."""

    def plain(rows: Float[Array, "M I"]) -> Float[Array, "M O"]:
        return einsum("mi,oi->mo", dtype, rows, weight)

    def weight_first(rows: Float[Array, "M I"]) -> Float[Array, "M O"]:
        # The barriers stop XLA from folding the transposes back into the plain form.
        columns = jax.lax.optimization_barrier(rows.T)
        return jax.lax.optimization_barrier(einsum("oi,im->om", dtype, weight, columns)).T

    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    if dtype == "float32" and len(rows) <= _FEW_ROWS:
        product = jax.lax.platform_dependent(rows, cpu=weight_first, default=plain)
    else:
        product = plain(rows)
    return product.reshape(*x.shape[:-1], len(weight))
