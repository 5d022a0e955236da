"""The residual network that a diffusion policy and a dynamics model are made of, and its weights on a mesh."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh

from jaxpo.devices.mesh import sharding_for

if TYPE_CHECKING:
    from jaxtyping import Array, Float

Params = dict[str, Any]


class Residual(nnx.Module):
    """Blocks of norm, linear, SiLU and linear. Only the blocks compute in `dtype`: a position needs all its digits."""

    def __init__(self, inputs: int, outputs: int, width: int, depth: int, dtype: str, rngs: nnx.Rngs) -> None:
        exact = functools.partial(nnx.Linear, precision="highest", rngs=rngs)
        inner = exact if dtype == "float32" else functools.partial(nnx.Linear, dtype=jnp.dtype(dtype), rngs=rngs)
        self.entry, self.exit = exact(inputs, width), exact(width, outputs)
        self.norms = nnx.List([nnx.LayerNorm(width, rngs=rngs) for _ in range(depth)])
        self.ups = nnx.List([inner(width, width) for _ in range(depth)])
        self.downs = nnx.List([inner(width, width, kernel_init=nnx.initializers.zeros) for _ in range(depth)])

    def __call__(self, x: Float[Array, "N I"]) -> Float[Array, "N O"]:
        x = self.entry(x)
        for norm, up, down in zip(self.norms, self.ups, self.downs, strict=True):
            x = x + down(jax.nn.silu(up(norm(x)))).astype(jnp.float32)
        return self.exit(x)


class Network:
    """A module's structure without its weights. Subclasses are frozen dataclasses, so equal ones share compilations."""

    mesh: Mesh

    def build(self, rngs: nnx.Rngs) -> nnx.Module:
        raise NotImplementedError

    def bind(self, params: Params) -> Any:
        return nnx.merge(_split(self)[0], params)

    def abstract_params(self) -> Params:
        def placed(leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            sharding = sharding_for(self.mesh, leaf.shape, ("embed", "mlp") if leaf.ndim == 2 else ())
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

        return jax.tree.map(placed, _split(self)[1])

    def random_params(self, key: Array) -> Params:
        return _drawn(self)(key)


@functools.lru_cache(maxsize=32)
def _split(network: Network) -> tuple[Any, Params]:
    graph, state = nnx.split(nnx.eval_shape(lambda: network.build(nnx.Rngs(0))))
    return graph, nnx.to_pure_dict(state)


@functools.lru_cache(maxsize=32)
def _drawn(network: Network) -> Any:
    placement = jax.tree.map(lambda leaf: leaf.sharding, network.abstract_params())
    return jax.jit(lambda key: nnx.to_pure_dict(nnx.state(network.build(nnx.Rngs(key)))), out_shardings=placement)
