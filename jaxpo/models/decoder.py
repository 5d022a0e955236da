"""The one decoder, for every family. Axis letters are those of `attention`, with L layers and width D.

A prompt's last token opens each of its completions, so that every completion position predicts exactly one completion
token and nothing is read from the prompt's outputs.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.sharding import Mesh

from jaxpo.devices.mesh import batch_shards, constrain, is_on_cpu, sharding_for
from jaxpo.devices.platform import CPU_MEMORY
from jaxpo.models import attention, cost
from jaxpo.models.attention.cached import Progress, attend_after
from jaxpo.models.attention.masks import AttentionSpans, KeyValue, Scoring
from jaxpo.models.config import DecoderConfig
from jaxpo.models.embedding import summed_in_order
from jaxpo.models.layers import (
    LOGICAL_AXES,
    Layers,
    Rotaries,
    gather_fsdp,
    joined_for_decoding,
    new_matrix,
    new_scale,
    rms_norm,
)
from jaxpo.models.lora import Lora, is_factor
from jaxpo.models.precision import KEPT, Linear, rounded
from jaxpo.models.recording import Recorder, Replay

if TYPE_CHECKING:
    from jaxtyping import Array, Bool, Float, Int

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

    @property
    def scoring(self) -> Scoring:
        return Scoring(self.dtype, self.config.attention_cap)

    @property
    def base(self) -> Architecture:
        return dataclasses.replace(self, lora=None, scalar_head=False)

    def bind(self, params: Params) -> Decoder:
        return nnx.merge(_split(self)[0], params)

    def abstract_params(self) -> Params:
        """The shape and sharding of every float32 weight, known before anything is allocated."""

        def placed(path: tuple[Any, ...], leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            sharding = sharding_for(self.mesh, leaf.shape, LOGICAL_AXES.get(path[-1].key, ()))
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

        return jax.tree.map_with_path(placed, _split(self)[1])

    def random_params(self, key: Array) -> Params:
        return _drawn(self, additions_only=False)(key)

    def new_additions(self, key: Array) -> Params:
        """An adapter that changes nothing yet, and a scalar head that gives 0, if the architecture has them."""
        return _drawn(self, additions_only=True)(key) if self.lora or self.scalar_head else {}

    def abstract_for_inference(self) -> Params:
        masters = self.abstract_params()
        shapes = jax.eval_shape(self.for_inference, masters)
        return jax.tree.map(lambda master, leaf: master.update(dtype=leaf.dtype), masters, shapes)

    def for_inference(self, params: Params) -> Params:
        """The matrices rounded to the compute dtype once, instead of at every use. The outputs are the same."""
        return jax.tree.map_with_path(
            lambda path, leaf: leaf.astype(self.dtype) if path[-1].key in LOGICAL_AXES else leaf, params
        )

    def for_decoding(self, params: Params) -> Params:
        """Those weights, split along `tensor` alone, and with `layers` a list.

        Along `fsdp` they would be gathered again for every token, and a slice of a stack would be copied as often.
        """

        def gathered(path: tuple[Any, ...], weight: Array) -> Array:
            logical = LOGICAL_AXES.get(path[-1].key, ())[-weight.ndim :]
            weight = weight.astype(self.dtype) if is_factor(path[-1].key) else weight
            as_stored = constrain(weight, self.mesh, *logical)  # rounded before it travels
            return gather_fsdp(as_stored, path[-1].key, self.mesh)

        apart = self.for_inference(params | {"layers": _unstacked(params["layers"], self.config)})
        joined = apart | {"layers": [joined_for_decoding(layer, self.mesh) for layer in apart["layers"]]}
        return jax.lax.optimization_barrier(jax.tree.map_with_path(gathered, joined))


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
        return chosen(nnx.to_pure_dict(nnx.state(Decoder(architecture, nnx.Rngs(key)))))

    shardings = jax.tree.map(lambda leaf: leaf.sharding, chosen(architecture.abstract_params()))
    return jax.jit(random_params, out_shardings=shardings)


def _whole_rows(tokens: Int[Array, "B S"]) -> AttentionSpans:
    position = jnp.broadcast_to(jnp.arange(tokens.shape[1]), tokens.shape)
    return AttentionSpans(position, jnp.full_like(position, tokens.shape[1]))


def _unstacked(stacked: Any, config: DecoderConfig) -> list[Any]:
    return [jax.tree.map(operator.itemgetter(depth), stacked) for depth in range(config.num_hidden_layers)]


def _for_scanning(layers: Layers) -> tuple[list[Array | None], Callable[[list[Array | None], Array], Layers]]:
    """The stacks that a scan should slice, and how to make a layer of its slices and its depth.

    To slice a bfloat16 stack, a CPU would convert all of it to float32 before the loop. Behind a barrier it cannot.
    """
    stacks, structure = jax.tree.flatten(layers)
    on_cpu = is_on_cpu(layers.architecture.mesh)

    def with_the_rest(slices: list[Array | None], depth: Int[Array, ""]) -> Layers:
        weights = [
            jax.lax.optimization_barrier((stack, depth))[0][depth] if own is None else own
            for own, stack in zip(slices, stacks, strict=True)
        ]
        return jax.tree.unflatten(structure, weights)

    return [None if on_cpu and stack.dtype == jnp.bfloat16 else stack for stack in stacks], with_the_rest


class Decoder(nnx.Module):
    """The residual stream, norms and softmaxes are float32; only matrix products use the compute dtype."""

    def __init__(self, architecture: Architecture, rngs: nnx.Rngs) -> None:
        self.architecture = architecture
        config = architecture.config
        self.embedding = new_matrix(rngs, config.vocab_size, config.hidden_size)
        self.layers = Layers(architecture, rngs)
        self.final_norm = new_scale(config, config.hidden_size)
        if not config.tie_word_embeddings:
            self.unembedding = new_matrix(rngs, config.vocab_size, config.hidden_size)
        if architecture.scalar_head:
            self.scalar_head = nnx.Param(jnp.zeros((1, config.hidden_size), jnp.float32))

    @property
    def head(self) -> Float[Array, "V D"]:
        return (self.embedding if self.architecture.config.tie_word_embeddings else self.unembedding)[...]

    def __call__(
        self, tokens: Int[Array, "B S"], spans: AttentionSpans, longest: int | None = None, replay: Replay | None = None
    ) -> Float[Array, "B S D"]:
        """The final hidden states of packed rows, in which no sequence has more than `longest` tokens."""
        architecture = self.architecture
        keeps = replay is None and cost.keeps_products(architecture, tokens.size // batch_shards(architecture.mesh))
        policy = jax.checkpoint_policies.save_only_these_names(*([KEPT] if keeps else []))
        recomputed = functools.partial(jax.checkpoint, policy=policy, prevent_cse=False)
        x, _ = self._through_layers(tokens, spans, longest, recomputed, replay)
        return self._finish(x)

    def with_attention(
        self, tokens: Int[Array, "B S"], attend: Callable[[Array, Array, KeyValue, Array], tuple[Array, Any]]
    ) -> tuple[Float[Array, "B S D"], Any]:
        """The final hidden states under an `Attend` that also takes the layer's depth, and what it passed on."""
        x, rotaries = self._embed(tokens, jnp.broadcast_to(jnp.arange(tokens.shape[1]), tokens.shape))

        def through(x: Array, one: tuple[Layers, Any, Any]) -> tuple[Array, Any]:
            return one[0](x, one[1], rotaries, functools.partial(attend, one[2]))

        x, passed_on = jax.lax.scan(through, x, (self.layers, self._sliding, np.arange(len(self._sliding))))
        return self._finish(x), passed_on

    def scalar(self, hidden: Float[Array, "... D"]) -> Float[Array, "..."]:
        return (hidden * self.scalar_head[0]).sum(axis=-1)

    def prefill(self, prompt: Int[Array, "B P"]) -> list[KeyValue]:
        """Each layer's keys and values `[B K P H]`. Padding is on the right, so no real position sees it."""
        architecture, shards = self.architecture, batch_shards(self.architecture.mesh)
        count, length = len(prompt) // shards, prompt.shape[1]

        def of_part(tokens: Int[Array, "rows P"]) -> KeyValue:
            return self._through_layers(tokens, _whole_rows(tokens))[1][0]

        parts = math.ceil(count / cost.prefill_rows(architecture, length))
        if parts == 1:
            return jax.lax.optimization_barrier(_unstacked(of_part(prompt), architecture.config))

        def joined(held: Float[Array, "parts L rows K P H"], depth: int) -> Float[Array, "B K P H"]:
            rest = held.shape[3:]
            by_shard = held[:, depth].reshape(parts, shards, -1, *rest).swapaxes(0, 1).reshape(shards, -1, *rest)
            return constrain(by_shard[:, :count].reshape(-1, *rest), architecture.mesh, "batch", "heads")

        padded = jnp.pad(prompt.reshape(shards, count, length), [(0, 0), (0, -count % parts), (0, 0)])
        stacked = jax.lax.map(of_part, padded.reshape(shards, parts, -1).swapaxes(0, 1).reshape(parts, -1, length))
        layers = [KeyValue(*(joined(held, depth) for held in stacked)) for depth in range(len(self._sliding))]
        return jax.lax.optimization_barrier(layers)

    def prefill_recording(self, prompt: Int[Array, "B P"]) -> tuple[list[KeyValue], Float[Array, "L B*P F"]]:
        """`prefill` of a few prompts, and their products."""
        stacked, products = self._through_layers(prompt, _whole_rows(prompt), records=True)[1]
        return jax.lax.optimization_barrier(_unstacked(stacked, self.architecture.config)), products

    def extend(self, tokens: Int[Array, "B S"], length: Int[Array, " B"], held: KeyValue) -> KeyValue:
        """The keys and values `[L B K S H]` of tokens that follow `length` of those `held`, as bits `[L B P K H]`."""
        architecture = self.architecture
        x, rotaries = self._embed(tokens, length[:, None] + jnp.arange(tokens.shape[1]))

        def through(x: Array, one: tuple[Layers, Any, KeyValue]) -> tuple[Array, KeyValue]:
            def attend(query: Array, new: KeyValue, window: Array) -> tuple[Array, KeyValue]:
                found = attend_after(architecture.scoring, length, one[2], query, new, window)
                return found, jax.tree.map(lambda part: part.astype(architecture.dtype), new)

            return one[0](x, one[1], rotaries, attend)

        return jax.lax.scan(through, x, (self.layers, self._sliding, held))[1]

    def as_prefilled(self, held: KeyValue) -> list[KeyValue]:
        """Those bits as `prefill` would give them."""
        stacked = jax.tree.map(lambda part: part.view(self.architecture.dtype).swapaxes(2, 3), held)
        return jax.lax.optimization_barrier(_unstacked(stacked, self.architecture.config))

    def empty_cache(self, blocks: int, width: int, cache_length: int) -> list[KeyValue]:
        architecture, config = self.architecture, self.architecture.config
        cache = attention.empty_cache(
            architecture.kernel, config, architecture.dtype, architecture.mesh, blocks, width, cache_length
        )
        return [cache] * config.num_hidden_layers

    def decode(
        self,
        token: Int[Array, "B W"],
        progress: Progress,
        layers: list[Params],
        prompts: list[KeyValue],
        cache: list[KeyValue],
        multiply: Linear,
    ) -> tuple[Float[Array, "B W D"], list[KeyValue], list[Float[Array, "B*W F"]]]:
        """Feed one token of every sequence. Returns its final hidden states, the extended cache and its products."""
        architecture, position = self.architecture, progress.prompt_length + progress.written
        settings = architecture.kernel, architecture.scoring, architecture.mesh, bool(self._sliding.any())
        x, rotaries = self._embed(token, jnp.broadcast_to(position[:, None], token.shape))

        @jax.jit  # traced once for all the layers
        def step(x: Array, layer: Params, slides: Array, prompt: KeyValue, ring: KeyValue) -> Any:
            attend = functools.partial(attention.attend_next, *settings, progress, prompt, ring)
            recorder = Recorder()
            x, ring = nnx.merge(nnx.graphdef(self.layers), layer)(x, slides, rotaries, attend, recorder, multiply)
            return x, ring, recorder.places()

        extended, products = [], []
        for given in zip(layers, self._sliding, prompts, cache, strict=True):
            x, ring, own = step(x, *given)
            extended.append(ring)
            products.append(own)
        return self._finish(x), extended, products

    def _through_layers(
        self,
        tokens: Int[Array, "B S"],
        spans: AttentionSpans,
        longest: int | None = None,
        wrap: Callable[[Any], Any] = lambda function: function,
        replay: Replay | None = None,
        records: bool = False,
    ) -> tuple[Float[Array, "B S D"], tuple[KeyValue, Any]]:
        """The last layer's result, and every layer's keys and values with, if it `records`, its products."""
        architecture, (x, rotaries) = self.architecture, self._embed(tokens, spans.position)

        def attend(query: Float[Array, "B K S R H"], new: KeyValue, window: Array) -> tuple[Array, KeyValue]:
            found = attention.attend(
                architecture.kernel, architecture.scoring, architecture.mesh, spans, query, new, window, longest
            )
            return found, jax.tree.map(lambda part: part.astype(architecture.dtype), new)

        def between_layers(x: Array) -> Array:
            """Every layer's input is kept for the backward pass, so `tensor` splits it too."""
            return constrain(x, architecture.mesh, "batch", "positions")

        def through(x: Array, one: tuple[Any, Array, Array]) -> tuple[Array, tuple[KeyValue, Any]]:
            (layer, slides, depth), recorder = one, Recorder()
            layer = with_the_rest(layer, depth)
            tap = recorder if replay is None else replay.tap(architecture.config, depth)
            x, new = layer(between_layers(x), slides, rotaries, attend, tap)
            return between_layers(x), (new, recorder.places() if records else None)

        scanned, with_the_rest = _for_scanning(self.layers)
        layers = scanned, self._sliding, np.arange(len(self._sliding))
        x, stacked = jax.lax.scan(wrap(through), between_layers(x), layers)
        return constrain(x, architecture.mesh, "batch"), stacked

    @property
    def _sliding(self) -> Bool[np.ndarray, " L"]:
        config = self.architecture.config
        return np.isin(np.arange(config.num_hidden_layers), config.sliding_layers)

    def _embed(self, tokens: Int[Array, "B S"], positions: Int[Array, "B S"]) -> tuple[Float[Array, "B S D"], Rotaries]:
        config = self.architecture.config
        # Rounded, so that the float32 masters give the same result as `for_inference` weights.
        x = rounded(self.embedding[...][tokens], self.architecture.dtype)
        if self.architecture.kernel in attention.GPU_KERNELS:
            x = summed_in_order(x, tokens)
        full = config.rotary.table(positions, config.head_dim)
        sliding = None if config.sliding_rotary is None else config.sliding_rotary.table(positions, config.head_dim)
        rotaries = jax.lax.optimization_barrier(Rotaries(full, sliding))  # or the sines are taken again for each head
        return constrain(x * config.embedding_scale, self.architecture.mesh, "batch"), rotaries

    def _finish(self, x: Float[Array, "B S D"]) -> Float[Array, "B S D"]:
        return rms_norm(x, self.final_norm, self.architecture.config)
