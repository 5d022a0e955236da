"""Weights on their way between files and devices. The host holds one tensor at a time, whatever the model's size."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding


@dataclasses.dataclass(frozen=True)
class Pieces:
    """A weight that has not been read yet. `stream` gives a stacked one layer by layer, and any other whole, once."""

    stream: Iterator[np.ndarray]


def stream_of(weight: Pieces | np.ndarray | jax.Array, stacked: bool) -> Iterator[Any]:
    if isinstance(weight, Pieces):
        return weight.stream
    return iter(weight if stacked else [weight])


def is_stacked(path: jax.tree_util.KeyPath) -> bool:
    return path[0] == jax.tree_util.DictKey("layers")


def to_devices(weights: dict[str, Any], like: dict[str, Any]) -> dict[str, Any]:
    """Arrays or `Pieces`, in the types and shardings of `like`. A layer is converted only once it is on its devices."""

    def placed(piece: np.ndarray, sharding: Sharding) -> jax.Array:
        return jax.make_array_from_callback(piece.shape, sharding, piece.__getitem__)

    def loaded(path: jax.tree_util.KeyPath, weight: jax.Array | Pieces, leaf: jax.ShapeDtypeStruct) -> jax.Array:
        if isinstance(weight, jax.Array):
            return weight.astype(leaf.dtype)
        if not is_stacked(path):
            (piece,) = weight.stream
            return placed(piece, leaf.sharding).astype(leaf.dtype).block_until_ready()
        whole = jnp.zeros(leaf.shape, leaf.dtype, device=leaf.sharding)
        for depth, layer in enumerate(weight.stream):
            whole = _with_layer(leaf.sharding)(whole, placed(layer[None], leaf.sharding), depth).block_until_ready()
        return whole

    return jax.tree.map_with_path(loaded, weights, like)


@functools.cache
def _with_layer(sharding: Sharding) -> Callable[[jax.Array, jax.Array, int], jax.Array]:
    def with_layer(whole: jax.Array, layer: jax.Array, depth: int) -> jax.Array:
        # As bits, because a CPU would convert a whole bfloat16 array to change one layer.
        bits = f"uint{jnp.finfo(whole.dtype).bits}"
        changed = jax.lax.dynamic_update_index_in_dim(whole.view(bits), layer.astype(whole.dtype).view(bits), depth, 0)
        return changed.view(whole.dtype)

    return jax.jit(with_layer, donate_argnums=0, out_shardings=sharding)
