"""A mixture of experts: each token goes through the few MLPs, of E, that a router chooses. No token is ever dropped."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from jaxpo.devices.mesh import batch_shards, constrain
from jaxpo.models.config import Experts
from jaxpo.models.precision import einsum, linear

if TYPE_CHECKING:
    from jaxtyping import Array, Float, Int

# With this few tokens, an accelerator waits for the weights whether it multiplies by all of them or by some.
_FEW_TOKENS = 256
_ALIGNMENT = 8


def mixture(
    experts: Experts,
    activation: Callable[[Array], Array],
    dtype: str,
    mesh: Mesh,
    x: Float[Array, "B S D"],
    router: Float[Array, "E D"],
    gate: Float[Array, "E F D"],
    up: Float[Array, "E F D"],
    down: Float[Array, "E D F"],
) -> Float[Array, "B S D"]:
    """Each shard of the batch routes its own tokens, so none moves between devices."""
    tokens = constrain(x.reshape(math.gcd(batch_shards(mesh), len(x)), -1, x.shape[-1]), mesh, "batch")
    shares, chosen = jax.lax.top_k(jax.nn.softmax(linear(tokens, router, "float32")), experts.active)
    if experts.normalized:
        shares /= shares.sum(-1, keepdims=True)

    def inner(spec: str, inputs: Array, gate: Array, up: Array) -> Array:
        found = activation(einsum(spec, dtype, inputs, gate)) * einsum(spec, dtype, inputs, up)
        return constrain(found, mesh, "batch", None, None, "mlp")

    if tokens.shape[1] <= _FEW_TOKENS:
        by_expert = (jax.nn.one_hot(chosen, experts.count) * shares[..., None]).sum(-2)
        results = einsum("bmef,edf->bmed", dtype, inner("bmd,efd->bmef", tokens, gate, up), down)
        return (results * by_expert[..., None]).sum(-2).reshape(x.shape)
    source, owner, place = jax.vmap(functools.partial(_tiles, experts.count))(chosen)
    tiles = jax.vmap(lambda own, rows: own.at[rows].get(mode="fill", fill_value=0))(tokens, source)
    results = einsum("btcf,btdf->btcd", dtype, inner("btcd,btfd->btcf", tiles, gate[owner], up[owner]), down[owner])
    by_token = jax.vmap(lambda own, rows: own.reshape(-1, x.shape[-1]).at[rows].get(unique_indices=True))(
        results, place
    )
    return (by_token * shares[..., None]).sum(-2).reshape(x.shape)


def _tiles(
    count: int, chosen: Int[Array, "M A"]
) -> tuple[Int[Array, "tiles C"], Int[Array, " tiles"], Int[Array, "M A"]]:
    """The token at each place of each tile, or M; each tile's expert; and the place of each of the tokens' choices.

    A tile holds an expert's mean load, so twice as many tiles as experts suffice however the tokens are routed.
    """
    size, choices = math.ceil(chosen.size / count / _ALIGNMENT) * _ALIGNMENT, chosen.ravel()
    loads, order = jnp.bincount(choices, length=count), jnp.argsort(choices, stable=True)
    own_tiles = (loads + size - 1) // size
    shift = size * (own_tiles.cumsum() - own_tiles) - (loads.cumsum() - loads)
    place = jnp.zeros_like(choices).at[order].set(jnp.arange(chosen.size) + shift[choices[order]], unique_indices=True)
    tiles = chosen.size // size + count
    source = (
        jnp.full(tiles * size, len(chosen))
        .at[place]
        .set(jnp.arange(chosen.size) // chosen.shape[1], unique_indices=True)
    )
    owner = jnp.minimum((own_tiles.cumsum() <= jnp.arange(tiles)[:, None]).sum(axis=1), count - 1)
    return source.reshape(tiles, size), owner, place.reshape(chosen.shape)
