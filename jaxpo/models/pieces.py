"""Weights on their way between files and devices. The host holds one tensor at a time, whatever the model's size."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding

from jaxpo.models.quantized import is_quantized, quantize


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

    def loaded(path: jax.tree_util.KeyPath, weight: jax.Array | Pieces, leaf: Any) -> Any:
        bits = None if not is_quantized(leaf) else 8 if leaf.codes.dtype == jnp.int8 else 4
        if isinstance(weight, jax.Array):
            return jax.device_put(quantize(weight, bits), _shardings(leaf)) if bits else weight.astype(leaf.dtype)
        if not is_stacked(path):
            (piece,) = weight.stream
            return placed(piece, leaf.sharding).astype(leaf.dtype).block_until_ready()
        whole = jax.tree.map(lambda own: jnp.zeros(own.shape, own.dtype, device=own.sharding), leaf)
        for depth, piece in enumerate(weight.stream):
            layer = placed(piece[None], jax.tree.leaves(leaf)[0].sharding)
            parts = whole, quantize(layer, bits) if bits else layer, _shardings(leaf)
            whole = jax.block_until_ready(jax.tree.map(functools.partial(_written, depth), *parts))
        return whole

    return jax.tree.map_with_path(loaded, weights, like)


def _shardings(like: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.sharding, like)


def _written(depth: int, whole: jax.Array, layer: jax.Array, sharding: Sharding) -> jax.Array:
    return _with_layer(sharding)(whole, layer, depth)


@functools.cache
def _with_layer(sharding: Sharding) -> Callable[[jax.Array, jax.Array, int], jax.Array]:
    def with_layer(whole: jax.Array, layer: jax.Array, depth: int) -> jax.Array:
        # As bits, because a CPU would convert a whole bfloat16 array to change one layer.
        bits = f"uint{8 * whole.dtype.itemsize}"
        changed = jax.lax.dynamic_update_index_in_dim(whole.view(bits), layer.astype(whole.dtype).view(bits), depth, 0)
        return changed.view(whole.dtype)

    return jax.jit(with_layer, donate_argnums=0, out_shardings=sharding)
