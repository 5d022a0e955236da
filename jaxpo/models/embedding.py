"""An embedding whose gradient is the same every time on a GPU, where a scatter adds in whatever order threads come."""

from __future__ import annotations

from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp

if TYPE_CHECKING:
    from jaxtyping import Array, Float, Int


@jax.custom_vjp
def summed_in_order(embedded: Float[Array, "B S D"], tokens: Int[Array, "B S"]) -> Float[Array, "B S D"]:
    """The identity. Going backwards, one occurrence of each token in a row gets the sum, so a scatter adds only 0."""
    return embedded


def _forward(embedded: Array, tokens: Array) -> tuple[Array, Array]:
    return embedded, tokens


def _backward(tokens: Int[Array, "B S"], cotangent: Float[Array, "B S D"]) -> tuple[Array, None]:
    return jax.vmap(_sums_by_token)(tokens, cotangent), None


def _sums_by_token(tokens: Int[Array, " S"], values: Float[Array, "S D"]) -> Float[Array, "S D"]:
    """Sort, and let each place add what is 1, 2, 4, ... places before it, as long as that is the same token."""
    index, order = jnp.arange(len(tokens)), jnp.argsort(tokens)
    tokens = tokens[order]

    def doubled(power: Array, sums: Array) -> Array:
        before = index - 2**power
        is_same = (before >= 0) & (tokens[before] == tokens)
        return sums + jnp.where(is_same[:, None], sums[before], 0)

    sums = jax.lax.fori_loop(0, (len(tokens) - 1).bit_length(), doubled, values[order])
    is_last = jnp.append(tokens[:-1] != tokens[1:], True)
    back = jnp.zeros_like(order).at[order].set(index, unique_indices=True)
    return jnp.where(is_last[:, None], sums, 0)[back]


summed_in_order.defvjp(_forward, _backward)
