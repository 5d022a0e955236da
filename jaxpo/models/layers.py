"""One layer of the decoder, for every family. Axis letters are those of `attention`, with width D."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import Mesh

from jaxpo.devices.mesh import constrain
from jaxpo.models import recording
from jaxpo.models.attention.masks import NO_WINDOW, KeyValue
from jaxpo.models.config import DecoderConfig
from jaxpo.models.lora import factor_names, new_factors
from jaxpo.models.precision import KEPT, Linear, linear
from jaxpo.models.rotary import rotate

if TYPE_CHECKING:
    from jaxtyping import Array, ArrayLike, Bool, Float

    from jaxpo.models.decoder import Architecture

# From queries [B K S R H], keys and values [B K S H] and the window to outputs [B K S R H], and anything to pass on.
Attend = Callable[[jax.Array, KeyValue, jax.Array], tuple[jax.Array, Any]]
# Sees each matrix product by name, and gives what the layer is to go on with.
Tap = Callable[[str, jax.Array], jax.Array]

_ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {"silu": jax.nn.silu, "gelu": jax.nn.gelu}
LOGICAL_AXES: dict[str, tuple[str | None, ...]] = {
    "embedding": ("vocab", "embed"),
    "unembedding": ("vocab", "embed"),
    "query": (None, "heads", "embed"),
    "key": (None, "heads", "embed"),
    "value": (None, "heads", "embed"),
    "output": (None, "embed", "heads"),
    "gate": (None, "mlp", "embed"),
    "up": (None, "mlp", "embed"),
    "down": (None, "embed", "mlp"),
}
# Matrices that read the same input. With few rows, starting a product takes much of its time, so decoding joins them.
_JOINED = ("query", "key", "value"), ("gate", "up")


def gather_fsdp(weight: Array, name: str, mesh: Mesh) -> Array:
    """A weight, or one layer's, no longer split along `fsdp`."""
    logical = LOGICAL_AXES.get(name, ())[-weight.ndim :]
    return constrain(weight, mesh, *(None if axis == "embed" else axis for axis in logical))


def joined_for_decoding(layer: dict[str, Any], mesh: Mesh) -> dict[str, Any]:
    """One layer's weights, in which the first matrix of each of `_JOINED` has taken the rows of the others.

    A device's parts of them lie together, so nothing moves between devices.
    """
    layer, parts = dict(layer), mesh.shape["tensor"]
    for first, *others in _JOINED:
        width = layer[first].shape[1]
        by_device = [layer[name].reshape(parts, -1, width) for name in (first, *others)]
        layer[first] = jnp.concatenate(by_device, axis=1).reshape(-1, width)
        layer |= {name: layer[name][:0] for name in others}
    return layer


def new_matrix(rngs: nnx.Rngs, *shape: int) -> nnx.Param:
    return nnx.Param(0.02 * jax.random.normal(rngs.params(), shape, jnp.float32))


def new_scale(config: DecoderConfig, *shape: int) -> nnx.Param:
    return nnx.Param(jnp.full(shape, 1 - config.norm_offset, jnp.float32))


def rms_norm(x: Float[Array, "B S ..."], scale: nnx.Param, config: DecoderConfig) -> Float[Array, "B S ..."]:
    rows = x.reshape(-1, *x.shape[2:])  # a CPU sums products 20 times slower under a leading axis of 1
    normed = rows * jax.lax.rsqrt(jnp.mean(rows * rows, axis=-1, keepdims=True) + config.rms_norm_eps)
    return (normed * (scale[...] + config.norm_offset)).reshape(x.shape)


class Rotaries(NamedTuple):
    full: Float[Array, "2 B S H/2"]
    sliding: Float[Array, "2 B S H/2"] | None


class Layers(nnx.Module):
    """The weights of all layers, stacked. `lax.scan` slices them, and a slice is called as one layer."""

    def __init__(self, architecture: Architecture, rngs: nnx.Rngs) -> None:
        self.architecture = architecture
        config = architecture.config
        depth, width, mlp = config.num_hidden_layers, config.hidden_size, config.intermediate_size
        queries, keys = config.num_attention_heads * config.head_dim, config.num_key_value_heads * config.head_dim
        self.attention_norm = new_scale(config, depth, width)
        self.query = new_matrix(rngs, depth, queries, width)
        self.key = new_matrix(rngs, depth, keys, width)
        self.value = new_matrix(rngs, depth, keys, width)
        self.output = new_matrix(rngs, depth, width, queries)
        self.mlp_norm = new_scale(config, depth, width)
        self.gate = new_matrix(rngs, depth, mlp, width)
        self.up = new_matrix(rngs, depth, mlp, width)
        self.down = new_matrix(rngs, depth, width, mlp)
        if config.head_norms:
            self.query_norm, self.key_norm = (new_scale(config, depth, config.head_dim) for _ in range(2))
        if config.result_norms:
            self.attention_result_norm, self.mlp_result_norm = (new_scale(config, depth, width) for _ in range(2))
        for name in config.biased:
            setattr(self, f"{name}_bias", nnx.Param(jnp.zeros(getattr(self, name).shape[:2], jnp.float32)))
        if architecture.lora is not None:
            matrices = {target: getattr(self, target)[...] for target in architecture.lora.targets}
            for name, factor in new_factors(architecture.lora, matrices, rngs.params()).items():
                setattr(self, name, nnx.Param(factor))

    def project(
        self, x: Float[Array, "B S I"], *names: str, tap: Tap | None, multiply: Linear
    ) -> list[Float[Array, "B S _"]]:
        """The products with these matrices. An adapter is never merged: bfloat16 would round its changes away."""
        lora, dtype, mesh = self.architecture.lora, self.architecture.dtype, self.architecture.mesh
        # Left to itself, XLA would gather every device's activations to find a matrix's gradient.
        matrices = [gather_fsdp(getattr(self, name)[...], name, mesh) for name in names]
        if len(matrices[-1]) > 0:
            products = [multiply(x, matrix, dtype) for matrix in matrices]
        else:  # see joined_for_decoding
            parts, widths = mesh.shape["tensor"], recording.widths(self.architecture.config)
            by_device = multiply(x, matrices[0], dtype).reshape(*x.shape[:2], parts, -1)
            ends = np.cumsum([widths[name] for name in names[:-1]]) // parts
            products = [part.reshape(*x.shape[:2], -1) for part in jnp.split(by_device, ends, axis=-1)]
        for index, name in enumerate(names):
            if name in self.architecture.config.biased:
                products[index] += getattr(self, f"{name}_bias")[...]
            if lora is not None and name in lora.targets:
                a, b = (getattr(self, factor)[...] for factor in factor_names(name))
                products[index] += lora.scale * linear(linear(x, a, dtype), b, dtype)
            if tap is not None:
                products[index] = tap(name, products[index])
        return [checkpoint_name(product, KEPT) for product in products]

    def __call__(
        self,
        x: Float[Array, "B S D"],
        slides: Bool[ArrayLike, ""],
        rotaries: Rotaries,
        attend: Attend,
        tap: Tap | None = None,
        multiply: Linear = linear,
    ) -> tuple[Float[Array, "B S D"], Any]:
        """Layers with and without the window are one program, so that they can be scanned together."""
        config, mesh = self.architecture.config, self.architecture.mesh
        blocks, length, _ = x.shape
        project = functools.partial(self.project, tap=tap, multiply=multiply)
        rotary = rotaries.full if rotaries.sliding is None else jnp.where(slides, rotaries.sliding, rotaries.full)
        window = jnp.where(slides, config.window or 0, NO_WINDOW) if config.sliding_layers else jnp.int32(NO_WINDOW)

        normed = rms_norm(constrain(x, mesh, "batch"), self.attention_norm, config)
        products = project(normed, "query", "key", "value")
        query, key, value = (product.reshape(blocks, length, -1, config.head_dim) for product in products)
        if config.head_norms:
            query, key = rms_norm(query, self.query_norm, config), rms_norm(key, self.key_norm, config)
        query = rotate(query, rotary) * (config.query_scale or config.head_dim**-0.5)
        query = query.reshape(blocks, length, config.num_key_value_heads, -1, config.head_dim)
        query, key, value = (
            constrain(part.swapaxes(1, 2), mesh, "batch", "heads") for part in (query, rotate(key, rotary), value)
        )
        attended, passed_on = attend(query, KeyValue(key, value), window)
        (result,) = project(attended.swapaxes(1, 2).reshape(blocks, length, -1), "output")
        x = x + (rms_norm(result, self.attention_result_norm, config) if config.result_norms else result)

        normed = rms_norm(constrain(x, mesh, "batch"), self.mlp_norm, config)
        gate, up = project(normed, "gate", "up")
        inner = _ACTIVATIONS[config.activation](gate) * up
        (result,) = project(constrain(inner, mesh, "batch", None, "mlp"), "down")
        x = x + (rms_norm(result, self.mlp_result_norm, config) if config.result_norms else result)
        return constrain(x, mesh, "batch"), passed_on
