"""The one decoder, for every family. Axis letters are those of `attention`, with L layers and width D.

A prompt's last token opens each of its completions, so that every completion position predicts exactly one completion
token and nothing is read from the prompt's outputs.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxpo.devices.mesh import batch_shards, constrain, is_on_cpu
from jaxpo.models import attention, cost, delta
from jaxpo.models.attention.cached import Progress, attend_after
from jaxpo.models.attention.masks import AttentionSpans, KeyValue, whole_rows
from jaxpo.models.config import DecoderConfig
from jaxpo.models.embedding import summed_in_order
from jaxpo.models.layers import (
    Kind,
    Layers,
    Rotaries,
    add_norm,
    new_matrix,
    normalized,
)
from jaxpo.models.precision import KEPT, Linear, rounded
from jaxpo.models.recording import Recorder, Replay

if TYPE_CHECKING:
    from jaxtyping import Array, Float, Int

    from jaxpo.models.architecture import Architecture, Params


def _by_depth(by_place: list[Any], config: DecoderConfig) -> list[Any]:
    """From what `_scan` gives to a list with an entry for each layer."""
    places = (divmod(depth, config.period) for depth in range(config.num_hidden_layers))
    return [jax.tree.map(operator.itemgetter(round), by_place[place]) for round, place in places]


class Decoder(nnx.Module):
    """The residual stream, norms and softmaxes are float32; only matrix products use the compute dtype."""

    def __init__(self, architecture: Architecture, rngs: nnx.Rngs) -> None:
        self.architecture = architecture
        config = architecture.config
        self.embedding = new_matrix(rngs, config.vocab_size, config.hidden_size)
        self.layers = Layers(architecture, rngs)
        add_norm(self, "final_norm", config, config.hidden_size)
        if not config.tie_word_embeddings:
            self.unembedding = new_matrix(rngs, config.vocab_size, config.hidden_size)
        if config.rotary is None:
            self.position_embedding = new_matrix(rngs, config.max_position_embeddings, config.hidden_size)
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
        x, _ = self._through_layers(tokens, spans, spans.end, longest, recomputed, replay)
        return self._finish(x)

    def with_attention(
        self, tokens: Int[Array, "B S"], attend: Callable[[Array, Array, KeyValue, Array], tuple[Array, Any]]
    ) -> tuple[Float[Array, "B S D"], Any]:
        """The final hidden states under an `Attend` that also takes the layer's depth, and what it passed on."""
        spans = whole_rows(tokens)
        x, rotaries = self._embed(tokens, spans.position)

        def through(x: Array, layer: Layers, kind: Kind | None, depth: Array, _: None) -> tuple[Array, Any]:
            return layer(x, kind, rotaries, functools.partial(attend, depth) if kind else self._recur(spans.end))

        x, passed_on = self._scan(through, x)
        return self._finish(x), passed_on[-1]

    def scalar(self, hidden: Float[Array, "... D"]) -> Float[Array, "..."]:
        return (hidden * self.scalar_head[0]).sum(axis=-1)

    def prefill(self, prompt: Int[Array, "B P"], length: Int[Array, " B"]) -> list[Any]:
        """Each layer's keys and values `[B K P H]`, or its memory. Padding is on the right, so nothing real sees it."""
        architecture, shards = self.architecture, batch_shards(self.architecture.mesh)
        count, size = len(prompt) // shards, prompt.shape[1]

        def of_part(rows: tuple[Int[Array, "rows P"], Int[Array, " rows"]]) -> list[Any]:
            by_place = self._through_layers(rows[0], whole_rows(rows[0]), delta.ends_of_prompts(rows[1], size))[1]
            return [held for held, _ in by_place]

        parts = math.ceil(count / cost.prefill_rows(architecture, size))
        if parts == 1:
            return jax.lax.optimization_barrier(_by_depth(of_part((prompt, length)), architecture.config))

        def in_parts(rows: Array) -> Array:
            rest = rows.shape[1:]
            padded = jnp.pad(rows.reshape(shards, count, -1), [(0, 0), (0, -count % parts), (0, 0)])
            return padded.reshape(shards, parts, -1).swapaxes(0, 1).reshape(parts, -1, *rest)

        def joined(held: Float[Array, "parts rows ..."]) -> Float[Array, "B ..."]:
            rest = held.shape[2:]
            by_shard = held.reshape(parts, shards, -1, *rest).swapaxes(0, 1).reshape(shards, -1, *rest)
            return constrain(by_shard[:, :count].reshape(-1, *rest), architecture.mesh, "batch", "heads")

        stacked = jax.tree.map(
            lambda held: held.swapaxes(0, 1), jax.lax.map(of_part, (in_parts(prompt), in_parts(length)))
        )
        return jax.lax.optimization_barrier(jax.tree.map(joined, _by_depth(stacked, architecture.config)))

    def prefill_recording(self, prompt: Int[Array, "B P"]) -> tuple[list[KeyValue], Float[Array, "L B*P F"]]:
        """`prefill` of a few prompts, and their products. This and the next two are for a plain decoder."""
        spans = whole_rows(prompt)
        ((stacked, products),) = self._through_layers(prompt, spans, spans.end, records=True)[1]
        return jax.lax.optimization_barrier(_by_depth([stacked], self.architecture.config)), products

    def extend(self, tokens: Int[Array, "B S"], length: Int[Array, " B"], held: KeyValue) -> KeyValue:
        """The keys and values `[L B K S H]` of tokens that follow `length` of those `held`, as bits `[L B P K H]`."""
        architecture = self.architecture
        x, rotaries = self._embed(tokens, length[:, None] + jnp.arange(tokens.shape[1]))

        def through(x: Array, layer: Layers, kind: Kind | None, _: Array, own: KeyValue) -> tuple[Array, KeyValue]:
            def attend(query: Array, new: KeyValue, window: Array) -> tuple[Array, KeyValue]:
                found = attend_after(architecture.scoring, length, own, query, new, window)
                return found, jax.tree.map(lambda part: part.astype(architecture.dtype), new)

            return layer(x, kind, rotaries, attend)

        return self._scan(through, x, held)[1][0]

    def as_prefilled(self, held: KeyValue) -> list[KeyValue]:
        """Those bits as `prefill` would give them."""
        stacked = jax.tree.map(lambda part: part.view(self.architecture.dtype).swapaxes(2, 3), held)
        return jax.lax.optimization_barrier(_by_depth([stacked], self.architecture.config))

    def empty_cache(self, blocks: int, width: int, cache_length: int) -> list[Any]:
        architecture, config = self.architecture, self.architecture.config
        cache = attention.empty_cache(
            architecture.kernel, config, architecture.dtype, architecture.mesh, blocks, width, cache_length
        )
        memory = config.delta_rule and delta.empty_memory(config.delta_rule, blocks, width)
        memory = jax.tree.map(lambda part: constrain(part, architecture.mesh, "batch"), memory)
        return [memory if config.is_recurrent(depth) else cache for depth in range(config.num_hidden_layers)]

    def decode(
        self,
        token: Int[Array, "B W"],
        progress: Progress,
        layers: list[Params],
        prompts: list[Any],
        cache: list[Any],
        multiply: Linear,
    ) -> tuple[Float[Array, "B W D"], list[Any], list[Float[Array, "B*W F"]]]:
        """Feed one token of every sequence. Returns its final hidden states, the extended cache and its products."""
        architecture, config = self.architecture, self.architecture.config
        settings = architecture.kernel, architecture.scoring, architecture.mesh, bool(config.sliding_layers)
        position = progress.prompt_length + progress.written
        x, rotaries = self._embed(token, jnp.broadcast_to(position[:, None], token.shape))

        @jax.jit  # traced once for all the layers of a kind
        def step(x: Array, layer: Params, kind: Kind | None, prompt: Any, held: Any) -> Any:
            mix: Any = functools.partial(attention.attend_next, *settings, progress, prompt, held)
            if kind is None and config.delta_rule is not None:
                mix = functools.partial(delta.next_token, config.delta_rule, progress.written == 0, prompt, held)
            recorder = Recorder()
            x, held = nnx.merge(nnx.graphdef(self.layers), layer)(x, kind, rotaries, mix, recorder, multiply)
            return x, held, recorder.places()

        extended, products = [], []
        for depth, (layer, prompt, held) in enumerate(zip(layers, prompts, cache, strict=True)):
            kind = None if config.is_recurrent(depth) else jax.tree.map(operator.itemgetter(depth), self._kinds)
            x, held, own = step(x, layer, kind, prompt, held)
            extended.append(held)
            products.append(own)
        return self._finish(x), extended, products

    def _through_layers(
        self,
        tokens: Int[Array, "B S"],
        spans: AttentionSpans,
        recurrent_end: Int[Array, "B S"],
        longest: int | None = None,
        wrap: Callable[[Any], Any] = lambda function: function,
        replay: Replay | None = None,
        records: bool = False,
    ) -> tuple[Float[Array, "B S D"], list[tuple[Any, Any]]]:
        """The last layer's result, and what the layers keep for later tokens with, if it `records`, their products."""
        architecture, (x, rotaries) = self.architecture, self._embed(tokens, spans.position)

        def attend(query: Float[Array, "B K S R H"], new: KeyValue, window: Array) -> tuple[Array, KeyValue]:
            found = attention.attend(
                architecture.kernel, architecture.scoring, architecture.mesh, spans, query, new, window, longest
            )
            return found, jax.tree.map(lambda part: part.astype(architecture.dtype), new)

        def between_layers(x: Array) -> Array:
            """Every layer's input is kept for the backward pass, so `tensor` splits it too."""
            return constrain(x, architecture.mesh, "batch", "positions")

        def through(x: Array, layer: Layers, kind: Kind | None, depth: Array, _: None) -> tuple[Array, tuple[Any, Any]]:
            recorder = Recorder()
            tap = recorder if replay is None else replay.tap(architecture.config, depth)
            x, new = layer(between_layers(x), kind, rotaries, attend if kind else self._recur(recurrent_end), tap)
            return between_layers(x), (new, recorder.places() if records else None)

        x, by_place = self._scan(through, between_layers(x), wrap=wrap)
        return constrain(x, architecture.mesh, "batch"), by_place

    def _scan(
        self,
        through: Callable[[Array, Layers, Kind | None, Array, Any], tuple[Array, Any]],
        x: Float[Array, "B S D"],
        extra: Any = None,
        wrap: Callable[[Any], Any] = lambda function: function,
    ) -> tuple[Float[Array, "B S D"], list[Any]]:
        """Each round takes one period of layers. What they pass on is a list by place in it, stacked by round."""
        config = self.architecture.config
        period, rounds = config.period, config.num_hidden_layers // config.period
        paths, structure = jax.tree.flatten_with_path(self.layers)
        depths = [config.depths_of(jax.tree_util.keystr(path[:1], simple=True)) for path, _ in paths]
        stacks = [stack for _, stack in paths]

        def scanned(stack: Array) -> Array | None:
            """To slice a bfloat16 stack, a CPU would first convert all of it to float32. Behind a barrier it cannot."""
            if stack.dtype == jnp.bfloat16 and is_on_cpu(self.architecture.mesh):
                return None
            return stack if period == 1 else stack.reshape(rounds, -1, *stack.shape[1:])

        def one_layer(place: int, x: Array, slices: list[Array | None], kind: Kind, round: Array, own: Any) -> Any:
            weights = []
            for sliced, stack, held_by in zip(slices, stacks, depths, strict=True):
                index = held_by.index(place) if place in held_by else 0  # which is then not used
                if sliced is None:
                    weights.append(
                        jax.lax.optimization_barrier((stack, round))[0][round * (len(stack) // rounds) + index]
                    )
                else:
                    weights.append(sliced if period == 1 else sliced[index])
            layer = jax.tree.unflatten(structure, weights)
            return through(x, layer, None if config.is_recurrent(place) else kind, round * period + place, own)

        def one_round(x: Array, given: Any) -> tuple[Array, list[Any]]:
            passed_on = []
            for place in range(period):
                x, own = wrap(functools.partial(one_layer, place))(x, *given)
                passed_on.append(own)
            return x, passed_on

        kinds = jax.tree.map(lambda flags: flags[period - 1 :: period], self._kinds)
        return jax.lax.scan(one_round, x, (list(map(scanned, stacks)), kinds, np.arange(rounds), extra))

    def _recur(self, end: Int[Array, "B S"]) -> Any:
        assert self.architecture.config.delta_rule is not None
        return functools.partial(delta.over_rows, self.architecture.config.delta_rule, self.architecture.dtype, end)

    @property
    def _kinds(self) -> Kind:
        config = self.architecture.config
        depths = np.arange(config.num_hidden_layers)
        return Kind(np.isin(depths, config.sliding_layers), ~np.isin(depths, config.unrotated_layers))

    def _embed(self, tokens: Int[Array, "B S"], positions: Int[Array, "B S"]) -> tuple[Float[Array, "B S D"], Rotaries]:
        config = self.architecture.config
        # Rounded, so that the float32 masters give the same result as `for_inference` weights.
        x = rounded(self.embedding[...][tokens], self.architecture.dtype)
        on_gpu = self.architecture.kernel in attention.GPU_KERNELS
        x = (summed_in_order(x, tokens) if on_gpu else x) * config.embedding_scale
        if config.rotary is None:
            learned = self.position_embedding[...].at[positions].get(mode="clip")
            x += summed_in_order(learned, jnp.asarray(positions)) if on_gpu else learned
        tables = (
            rotary and rotary.table(positions, config.head_dim) for rotary in (config.rotary, config.sliding_rotary)
        )
        rotaries = jax.lax.optimization_barrier(Rotaries._make(tables))  # or the sines are taken again for each head
        return constrain(x, self.architecture.mesh, "batch"), rotaries

    def _finish(self, x: Float[Array, "B S D"]) -> Float[Array, "B S D"]:
        return normalized(self, "final_norm", self.architecture.config, x)
