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
from jaxpo.models import delta, experts, recording
from jaxpo.models.attention.masks import NO_WINDOW, KeyValue
from jaxpo.models.config import DecoderConfig
from jaxpo.models.lora import factor_names, new_factors
from jaxpo.models.precision import KEPT, Linear, linear
from jaxpo.models.quantized import is_quantized
from jaxpo.models.rotary import rotate

if TYPE_CHECKING:
    from jaxtyping import Array, ArrayLike, Bool, Float

    from jaxpo.models.architecture import Architecture

# From queries [B K S R H], keys and values [B K S H] and the window to outputs [B K S R H], and anything to pass on.
Attend = Callable[[jax.Array, KeyValue, jax.Array], tuple[jax.Array, Any]]
# From a recurrent layer's inputs to its outputs [B S N V], and anything to pass on.
Recur = Callable[[delta.Inputs], tuple[jax.Array, Any]]
# Sees each matrix product by name, and gives what the layer is to go on with.
Tap = Callable[[str, jax.Array], jax.Array]

_ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "silu": jax.nn.silu,
    "gelu": jax.nn.gelu,
    "exact_gelu": functools.partial(jax.nn.gelu, approximate=False),
}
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
    "expert_gate": (None, None, "mlp", "embed"),
    "expert_up": (None, None, "mlp", "embed"),
    "expert_down": (None, None, "embed", "mlp"),
    "delta_input": (None, None, "embed"),
    "delta_gate": (None, None, "embed"),
    "delta_output": (None, "embed", None),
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
        if first not in layer or is_quantized(layer[first]) or len(layer[first]) == 0:
            continue
        width = layer[first].shape[1]
        by_device = [layer[name].reshape(parts, -1, width) for name in (first, *others)]
        layer[first] = jnp.concatenate(by_device, axis=1).reshape(-1, width)
        layer |= {name: layer[name][:0] for name in others}
    return layer


def new_matrix(rngs: nnx.Rngs, *shape: int) -> nnx.Param:
    return nnx.Param(0.02 * jax.random.normal(rngs.params(), shape, jnp.float32))


def add_norm(module: nnx.Module, name: str, config: DecoderConfig, *shape: int) -> None:
    setattr(module, name, nnx.Param(jnp.full(shape, 1 - config.norm_offset, jnp.float32)))
    if config.layer_norms:
        setattr(module, f"{name}_bias", nnx.Param(jnp.zeros(shape, jnp.float32)))


def normalized(module: nnx.Module, name: str, config: DecoderConfig, x: Float[Array, "B S ..."]) -> Array:
    """By the module's norm of this name, if it has one."""
    if not hasattr(module, name):
        return x
    if not config.layer_norms:
        return _rms_norm(x, getattr(module, name)[...] + config.norm_offset, config)
    centred = x - x.mean(axis=-1, keepdims=True)
    return _rms_norm(centred, getattr(module, name)[...], config) + getattr(module, f"{name}_bias")[...]


def _rms_norm(x: Float[Array, "B S ..."], scale: Array, config: DecoderConfig) -> Float[Array, "B S ..."]:
    rows = x.reshape(-1, *x.shape[2:])  # a CPU sums products 20 times slower under a leading axis of 1
    normed = rows * jax.lax.rsqrt(jnp.mean(rows * rows, axis=-1, keepdims=True) + config.rms_norm_eps)
    return (normed * scale).reshape(x.shape)


class Rotaries(NamedTuple):
    full: Float[Array, "2 B S H/2"] | None
    sliding: Float[Array, "2 B S H/2"] | None


class Kind(NamedTuple):
    """How a layer's attention differs. These are traced, so that all the kinds can be scanned together."""

    slides: Bool[ArrayLike, "..."]
    rotates: Bool[ArrayLike, "..."]


class Layers(nnx.Module):
    """The weights of all layers, stacked. `lax.scan` slices them, and a slice is called as one layer."""

    def __init__(self, architecture: Architecture, rngs: nnx.Rngs) -> None:
        self.architecture = architecture
        config = architecture.config
        depth, width, attending = config.num_hidden_layers, config.hidden_size, len(config.depths_of("query"))
        for name, shape in config.matrices.items():
            setattr(self, name, new_matrix(rngs, len(config.depths_of(name)), *shape))
        for name in config.biased:
            setattr(self, f"{name}_bias", nnx.Param(jnp.zeros(getattr(self, name).shape[:2], jnp.float32)))
        for part in ("attention", "mlp"):
            if config.input_norms:
                add_norm(self, f"{part}_norm", config, depth, width)
            if config.result_norms:
                add_norm(self, f"{part}_result_norm", config, depth, width)
        if config.head_norms:
            for name in ("query", "key"):
                size = config.matrices[name][0] if config.joint_norms else config.head_dim
                add_norm(self, f"{name}_norm", config, attending, size)
        if architecture.lora is not None:
            matrices = {target: getattr(self, target)[...] for target in architecture.lora.targets}
            for name, factor in new_factors(architecture.lora, matrices, rngs.params()).items():
                setattr(self, name, nnx.Param(factor))
        if config.experts is not None:
            self.router = new_matrix(rngs, depth, config.experts.count, width)
        if (rule := config.delta_rule) is not None:
            count = depth - attending
            self.delta_write, self.delta_fade = (new_matrix(rngs, count, rule.value_heads, width) for _ in range(2))
            self.delta_fade_bias, self.delta_log_rate = (new_matrix(rngs, count, rule.value_heads) for _ in range(2))
            self.delta_convolution = new_matrix(rngs, count, rule.channels, 1, rule.taps)
            self.delta_norm = nnx.Param(jnp.ones((count, rule.value_dim), jnp.float32))

    def matrix(self, name: str) -> Float[Array, "... O I"]:
        # Left to itself, XLA would gather every device's activations to find a matrix's gradient.
        weight = jax.tree.map(
            lambda own: gather_fsdp(own, name, self.architecture.mesh), getattr(self, name).get_value()
        )
        return weight.expanded().astype(self.architecture.dtype) if is_quantized(weight) else weight

    def project(
        self, x: Float[Array, "B S I"], *names: str, tap: Tap | None, multiply: Linear
    ) -> list[Float[Array, "B S _"]]:
        """The products with these matrices. An adapter is never merged: bfloat16 would round its changes away."""
        lora, dtype, mesh = self.architecture.lora, self.architecture.dtype, self.architecture.mesh
        matrices = [self.matrix(name) for name in names]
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
        kind: Kind | None,
        rotaries: Rotaries,
        mix: Attend | Recur,
        tap: Tap | None = None,
        multiply: Linear = linear,
    ) -> tuple[Float[Array, "B S D"], Any]:
        """A recurrent layer has no `kind`, and its `mix` is a `Recur`."""
        config, mesh = self.architecture.config, self.architecture.mesh
        project = functools.partial(self.project, tap=tap, multiply=multiply)

        def normed(name: str, x: Array) -> Array:
            return normalized(
                self, name, config, constrain(x, mesh, "batch") if name in ("attention_norm", "mlp_norm") else x
            )

        if kind is None:
            result, passed_on = self._recurrence(normed("attention_norm", x), mix, project)
        else:
            result, passed_on = self._attention(normed("attention_norm", x), kind, rotaries, mix, project)
        mixed = x + normed("attention_result_norm", result)
        result = self._mlp(normed("mlp_norm", x if config.parallel else mixed), project)
        return constrain(mixed + normed("mlp_result_norm", result), mesh, "batch"), passed_on

    def _attention(
        self, x: Float[Array, "B S D"], kind: Kind, rotaries: Rotaries, attend: Any, project: Callable[..., list[Array]]
    ) -> tuple[Float[Array, "B S D"], Any]:
        config, mesh, rows = self.architecture.config, self.architecture.mesh, x.shape[:2]
        query, key, value = project(x, "query", "key", "value")
        if config.output_gate:
            query, gate = (
                part.reshape(*rows, -1) for part in jnp.split(query.reshape(*rows, -1, 2, config.head_dim), 2, 3)
            )
        table = rotaries.full
        if rotaries.sliding is not None and table is not None:
            table = jnp.where(kind.slides, rotaries.sliding, table)
        if config.unrotated_layers and table is not None:
            table = jnp.where(kind.rotates, table, jnp.array([1.0, 0.0]).reshape(2, 1, 1, 1))

        def heads(name: str, part: Array) -> Float[Array, "B S heads H"]:
            part = part if config.joint_norms else part.reshape(*rows, -1, config.head_dim)
            part = normalized(self, name, config, part).reshape(*rows, -1, config.head_dim)
            return part if table is None else rotate(part, table)

        query = heads("query_norm", query) * (config.query_scale or config.head_dim**-0.5)
        query = query.reshape(*rows, config.num_key_value_heads, -1, config.head_dim)
        parts = query, heads("key_norm", key), value.reshape(*rows, -1, config.head_dim)
        query, key, value = (constrain(part.swapaxes(1, 2), mesh, "batch", "heads") for part in parts)
        window = (
            jnp.where(kind.slides, config.window or 0, NO_WINDOW) if config.sliding_layers else jnp.int32(NO_WINDOW)
        )
        attended, passed_on = attend(query, KeyValue(key, value), window)
        attended = attended.swapaxes(1, 2).reshape(*rows, -1)
        return project(attended * jax.nn.sigmoid(gate) if config.output_gate else attended, "output")[0], passed_on

    def _recurrence(
        self, x: Float[Array, "B S D"], recur: Any, project: Callable[..., list[Array]]
    ) -> tuple[Float[Array, "B S D"], Any]:
        channels, gate = project(x, "delta_input", "delta_gate")
        write, fade = (linear(x, own[...], self.architecture.dtype) for own in (self.delta_write, self.delta_fade))
        fade = -jnp.exp(self.delta_log_rate[...]) * jax.nn.softplus(fade + self.delta_fade_bias[...])
        found, passed_on = recur(delta.Inputs(channels, fade, jax.nn.sigmoid(write), self.delta_convolution[:, 0]))
        found = _rms_norm(found, self.delta_norm[...], self.architecture.config).reshape(gate.shape)
        return project(found * jax.nn.silu(gate), "delta_output")[0], passed_on

    def _mlp(self, x: Float[Array, "B S D"], project: Callable[..., list[Array]]) -> Float[Array, "B S D"]:
        config, mesh = self.architecture.config, self.architecture.mesh
        activation = _ACTIVATIONS[config.activation]
        if config.experts is not None:
            matrices = map(self.matrix, ("expert_gate", "expert_up", "expert_down"))
            return experts.mixture(
                config.experts, activation, self.architecture.dtype, mesh, x, self.router[...], *matrices
            )
        if config.gated:
            gate, up = project(x, "gate", "up")
            inner = activation(gate) * up
        else:
            inner = activation(project(x, "up")[0])
        return project(constrain(inner, mesh, "batch", None, "mlp"), "down")[0]
