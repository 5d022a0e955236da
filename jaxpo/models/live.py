"""Matrix products for only those sequences of a batch that are still being decoded.

A CPU's time grows with the rows of a product. An accelerator's hardly does, at the sizes that fit its memory.
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp

from jaxpo.models.precision import Linear, linear

if TYPE_CHECKING:
    from jaxtyping import Array, Bool, Float

_SIZES = 2  # each is compiled, and a quarter would gain little over a half, because the weights must still be read


def linear_for(running: Bool[Array, "B W"]) -> Linear:
    """A `linear` on `[B W I]` whose result is arbitrary, but finite, for the sequences that are not running."""
    sizes = [running.size * part // _SIZES for part in range(1, _SIZES + 1)]
    smallest_enough = (running.sum() > jnp.array(sizes)).sum()
    order = jnp.argsort(~running.ravel())
    rank = jnp.argsort(order)

    def of_first(size: int, dtype: str, x: Float[Array, "B W I"], weight: Float[Array, "O I"]) -> Array:
        if size == running.size:
            return linear(x, weight, dtype)
        product = linear(x.reshape(running.size, -1)[order[:size]], weight, dtype)
        return product[jnp.minimum(rank, size - 1)].reshape(*running.shape, -1)

    def live_linear(x: Float[Array, "B W I"], weight: Float[Array, "O I"], dtype: str) -> Float[Array, "B W O"]:
        return jax.lax.switch(smallest_enough, [functools.partial(of_first, size, dtype) for size in sizes], x, weight)

    return live_linear
