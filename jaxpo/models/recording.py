"""The sampler's matrix products, kept so that the update on its samples need not compute them again.

They are one array `[L places F]`. A place is a token that the sampler read, and F is a layer's products side by side.
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp

from jaxpo.models.config import DecoderConfig

if TYPE_CHECKING:
    from jaxtyping import Array, Float, Int


def widths(config: DecoderConfig) -> dict[str, int]:
    """Of each product, in the order in which a layer computes them."""
    return {name: shape[-2] for name, shape in config.matrices.items()}


class Recorder:
    """A tap that notes one layer's products."""

    def __init__(self) -> None:
        self._products: list[Array] = []

    def __call__(self, name: str, product: Float[Array, "B S O"]) -> Float[Array, "B S O"]:
        self._products.append(product)
        return product

    def places(self) -> Float[Array, "B*S F"]:
        return jnp.concatenate([product.reshape(-1, product.shape[-1]) for product in self._products], axis=1)


class Replay(NamedTuple):
    """The products, and the place of each token of some packed rows."""

    products: Float[Array, "L places F"]
    place: Int[Array, "B S"]

    def tap(self, config: DecoderConfig, depth: Int[Array, ""]) -> functools.partial[Array]:
        return functools.partial(self._recorded, widths(config), depth)

    def _recorded(self, widths: dict[str, int], depth: Array, name: str, product: Array) -> Array:
        start = sum(list(widths.values())[: list(widths).index(name)])

        def at(place: Int[Array, ""]) -> Array:
            return jax.lax.dynamic_slice(self.products, (depth, place, start), (1, 1, widths[name]))[0, 0]

        return _known_as(product, jax.vmap(jax.vmap(at))(self.place))


@jax.custom_jvp
def _known_as(product: Array, known: Array) -> Array:
    """Only the product's derivative is used, so the compiler drops the product itself."""
    return known


@_known_as.defjvp
def _derivative(values: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    return values[1], tangents[0]
