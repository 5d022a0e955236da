"""What a model is apart from its weights, and how those weights are shaped, placed, drawn and readied for inference."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.sharding import Mesh

from jaxpo.devices.mesh import constrain, sharding_for
from jaxpo.devices.platform import CPU_MEMORY
from jaxpo.models import own
from jaxpo.models.attention.masks import Scoring
from jaxpo.models.config import DecoderConfig
from jaxpo.models.decoder import Decoder
from jaxpo.models.layers import LOGICAL_AXES, gather_fsdp, joined_for_decoding
from jaxpo.models.lora import Lora, is_factor
from jaxpo.models.quantized import is_quantized, quantize

if TYPE_CHECKING:
    from jaxtyping import Array

Params = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Architecture:
    """Everything about a model but its weights. It is hashable, so equal ones share compiled programs."""

    config: DecoderConfig
    dtype: str
    mesh: Mesh
    stop_ids: tuple[int, ...]
    lora: Lora | None = None
    scalar_head: bool = False  # one number at each position: a value, or a reward
    kernel: str = "blocked"  # of attention
    memory: int = CPU_MEMORY  # of a device, in bytes
    bits: int | None = None  # of the layers' matrices, in the weights for inference

    @property
    def scoring(self) -> Scoring:
        return Scoring(self.dtype, self.config.attention_cap)

    @property
    def base(self) -> Architecture:
        return dataclasses.replace(self, lora=None, scalar_head=False)

    def bind(self, params: Params) -> Any:
        """A `Decoder`, or what stands in for it."""
        return own.OwnDecoder(self, params) if self.config.own else nnx.merge(_split(self)[0], params)

    def abstract_params(self) -> Params:
        """The shape and sharding of every float32 weight, known before anything is allocated."""
        if self.config.own is None:
            return self._placed(_split(self)[1])
        head = {"scalar_head": jax.ShapeDtypeStruct((1, self.config.hidden_size), jnp.float32)}
        return self._placed(own.shapes(*self.config.own) | (head if self.scalar_head else {}))

    def _placed(self, shapes: Params) -> Params:
        def placed(path: tuple[Any, ...], leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            logical = LOGICAL_AXES.get(name := _name_at(path), ())
            if name.startswith("own."):
                logical = own.logical_axes(leaf.shape, self.mesh.shape["fsdp"])
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding_for(self.mesh, leaf.shape, logical))

        return jax.tree.map_with_path(placed, shapes)

    def random_params(self, key: Array) -> Params:
        return _drawn(self, additions_only=False)(key)

    def new_additions(self, key: Array) -> Params:
        """An adapter that changes nothing yet, and a scalar head that gives 0, if the architecture has them."""
        return _drawn(self, additions_only=True)(key) if self.lora or self.scalar_head else {}

    def abstract_for_inference(self) -> Params:
        return self._placed(jax.eval_shape(self.for_inference, self.abstract_params()))

    def for_inference(self, params: Params) -> Params:
        """The matrices rounded to the compute dtype once, instead of at every use, or else quantized."""

        def held(path: tuple[Any, ...], weight: Any) -> Any:
            if is_quantized(weight) or _name_at(path) not in LOGICAL_AXES:
                return weight
            is_frozen = self.bits is not None and _name_at(path) in self.config.matrices and weight.size
            return quantize(weight, self.bits) if is_frozen else weight.astype(self.dtype)

        return jax.tree.map_with_path(held, params, is_leaf=is_quantized)

    def for_decoding(self, params: Params) -> tuple[Any, list[Params]]:
        """The model and a list of its layers, with those weights split along `tensor` alone.

        Along `fsdp` they would be gathered again for every token, and a slice of a stack would be copied as often.
        """
        if self.config.own is not None:
            return self.bind(params), []

        def gathered(path: tuple[Any, ...], weight: Array) -> Array:
            logical = LOGICAL_AXES.get(name := _name_at(path), ())[-weight.ndim :]
            weight = weight.astype(self.dtype) if is_factor(name) else weight
            as_stored = constrain(weight, self.mesh, *logical)  # rounded before it travels
            return gather_fsdp(as_stored, name, self.mesh)

        layers = [_layer_at(params["layers"], self.config, depth) for depth in range(self.config.num_hidden_layers)]
        apart = self.for_inference(params | {"layers": layers})
        joined = apart | {"layers": [joined_for_decoding(layer, self.mesh) for layer in apart["layers"]]}
        ready = jax.lax.optimization_barrier(jax.tree.map_with_path(gathered, joined))
        return self.bind(ready | {"layers": params["layers"]}), ready["layers"]


def _name_at(path: tuple[Any, ...]) -> str:
    return next(step.key for step in reversed(path) if isinstance(step, jax.tree_util.DictKey))


class Model(NamedTuple):
    architecture: Architecture
    params: Params


def split_params(params: Params) -> tuple[Params, Params]:
    """The additions to a pretrained model, which are its adapter and its scalar head, and the rest."""
    flat = flatten_dict(params)
    added = {path: leaf for path, leaf in flat.items() if is_factor(path[-1]) or path[-1] == "scalar_head"}
    return unflatten_dict(added), unflatten_dict({path: leaf for path, leaf in flat.items() if path not in added})


def join_params(*parts: Params) -> Params:
    """Later parts win. No array is copied."""
    return unflatten_dict({path: leaf for part in parts for path, leaf in flatten_dict(part).items()})


@functools.cache
def _split(architecture: Architecture) -> tuple[nnx.GraphDef[Decoder], Params]:
    graph, state = nnx.split(nnx.eval_shape(lambda: Decoder(architecture, nnx.Rngs(0))))
    return graph, nnx.to_pure_dict(state)


@functools.cache
def _drawn(architecture: Architecture, additions_only: bool) -> Callable[[Array], Params]:
    """Each device draws only its own part."""

    def chosen(params: Params) -> Params:
        return split_params(params)[0] if additions_only else params

    def random_params(key: Array) -> Params:
        if architecture.config.own is not None:  # whose own weights come from its function
            return {"scalar_head": jnp.zeros((1, architecture.config.hidden_size), jnp.float32)}
        return chosen(nnx.to_pure_dict(nnx.state(Decoder(architecture, nnx.Rngs(key)))))

    shardings = jax.tree.map(lambda leaf: leaf.sharding, chosen(architecture.abstract_params()))
    return jax.jit(random_params, out_shardings=shardings)


def _layer_at(stacks: Params, config: DecoderConfig, depth: int) -> Params:
    """A weight that this kind of layer lacks is empty."""

    def of_layer(name: str) -> Callable[[Array], Array]:
        depths = config.depths_of(name)
        return operator.itemgetter(depths.index(depth) if depth in depths else (0, slice(0)))

    return {name: jax.tree.map(of_layer(name), stack) for name, stack in stacks.items()}
