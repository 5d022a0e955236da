"""A Flax model of the user's in the decoder's place. It is given jaxpo's attention, and so its packing and cache.

Its weights are one flat dict, by `own.` and their paths.
"""

from __future__ import annotations

import functools
import hashlib
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxpo.devices.mesh import constrain
from jaxpo.errors import InputError, require
from jaxpo.identity.parts import SOURCE, identify
from jaxpo.models import attention
from jaxpo.models.attention.cached import Progress
from jaxpo.models.attention.masks import NO_WINDOW, AttentionSpans, KeyValue, whole_rows
from jaxpo.models.config import DecoderConfig
from jaxpo.usercode import Function, describe_failure, name_of

if TYPE_CHECKING:
    from jaxtyping import Array, Float, Int

    from jaxpo.models.architecture import Architecture, Params

MODEL_TYPE = "jaxpo_own"
_LONGEST = 4096  # unless it has a `max_length`
_INTERFACE = "It needs __call__(tokens, positions, attend), which gives hidden states, and unembedding()."


def code_digest(build: Function) -> str:
    sources = sorted(part for part in identify(build).parts.items() if part[0].startswith(SOURCE))
    return hashlib.sha256(repr(sources).encode()).hexdigest()[:16]


def config_of(build: Function, vocab_size: int) -> DecoderConfig:
    """Its sizes, from a trace. `intermediate_size` is what a decoder with as many weights would have."""
    about, calls = f"The model {name_of(build)}", []

    def attend(query: Array, key: Array, value: Array) -> Array:
        calls.append((query.shape, key.shape, value.shape))
        return query

    def traced(params: Params) -> tuple[Array, Array, np.ndarray]:
        module, tokens = _merged(build, vocab_size, params), jnp.zeros((3, 5), jnp.int32)
        longest = np.zeros(getattr(module, "max_length", _LONGEST), bool)
        return module(tokens, tokens, attend), jnp.asarray(module.unembedding()), longest

    try:
        hidden, head, longest = jax.eval_shape(traced, shapes(build, vocab_size))
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{about} fails: {describe_failure(error)}. {_INTERFACE}") from error
    width = hidden.shape[-1]
    require(hidden.shape == (3, 5, width), f"{about} must give hidden states [B, S, D], not {list(hidden.shape)}.")
    is_head = head.ndim == 2 and head.shape[0] >= vocab_size and head.shape[1] == width
    require(is_head, f"{about} must give [{vocab_size}, {width}] as its unembedding(), not {list(head.shape)}.")
    require(len(set(calls)) == 1, f"{about} must call attend at least once, and with the same shapes every time.")
    query, key, value = calls[0]
    is_grouped = len(query) == 4 and key == value and len(key) == 4 and query[2] % key[2] == 0
    require(
        is_grouped and (*query[:2], query[3]) == (*key[:2], key[3]) == (3, 5, key[3]),
        f"{about} must give attend a query [B, S, heads, H], and a key and a value [B, S, key heads, H].",
    )
    rest = sum(leaf.size for leaf in shapes(build, vocab_size).values()) - head.size
    mlp = max(rest // (len(calls) * width) - 2 * (query[2] + key[2]) * key[3], 0) // 3
    return DecoderConfig(
        vocab_size=len(head),
        hidden_size=width,
        intermediate_size=(mlp // key[2] + 1) * key[2],
        num_hidden_layers=len(calls),
        num_attention_heads=query[2],
        num_key_value_heads=key[2],
        head_dim=key[3],
        max_position_embeddings=len(longest),
        tie_word_embeddings=True,
        own=(build, vocab_size),
    )


@functools.cache
def _split(build: Function, vocab_size: int) -> tuple[Any, Any, dict[str, jax.ShapeDtypeStruct]]:
    about = f"The model {name_of(build)}"
    takes = inspect.signature(build.__init__ if isinstance(build, type) else build).parameters  # type: ignore[misc]
    require({"vocab_size", "rngs"} <= takes.keys(), f"{about} must take vocab_size and rngs, and return an nnx.Module.")
    module = nnx.eval_shape(lambda: build(vocab_size=vocab_size, rngs=nnx.Rngs(0)))
    require(isinstance(module, nnx.Module), f"{about} must return an nnx.Module, not a {type(module).__name__}.")
    graph, params, others = nnx.graphdef(module), nnx.state(module, nnx.Param), nnx.state(module, nnx.Not(nnx.Param))
    held = ", ".join(_by_name(others))
    require(not held, f"{about} holds {held}. It may hold only nnx.Param: leave out dropout, and compute any constant.")
    found = {name: jax.ShapeDtypeStruct(leaf.shape, jnp.float32) for name, leaf in _by_name(params).items()}
    return graph, jax.tree.structure(nnx.to_pure_dict(params)), found


def _by_name(state: Any) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(nnx.to_pure_dict(state))
    return {f"own.{jax.tree_util.keystr(path, simple=True, separator='.')}": leaf for path, leaf in leaves}


def shapes(build: Function, vocab_size: int) -> dict[str, jax.ShapeDtypeStruct]:
    return dict(_split(build, vocab_size)[2])


def _merged(build: Function, vocab_size: int, params: Params) -> Any:
    graph, structure, names = _split(build, vocab_size)
    return nnx.merge(graph, jax.tree.unflatten(structure, [params[name] for name in names]))


def starting_params(build: Function, vocab_size: int, seed: int) -> dict[str, np.ndarray]:
    """As the function makes or loads them. A model that lets one token see another outside `attend` is refused."""
    module = build(vocab_size=vocab_size, rngs=nnx.Rngs(seed))
    params = {name: np.asarray(leaf, np.float32) for name, leaf in _by_name(nnx.state(module, nnx.Param)).items()}

    @jax.jit
    def unattended(params: Params, tokens: Int[Array, "B S"], positions: Int[Array, "B S"]) -> Array:
        def attend(query: Array, key: Array, value: Array) -> Array:
            return query + jnp.repeat(key + value, query.shape[2] // key.shape[2], axis=2)

        return _merged(build, vocab_size, params)(tokens, positions, attend).astype(jnp.float32)

    # Moved a little, since a weight that starts at 0 would hide what lies behind it.
    moved = {name: weight + 0.01 * (weight == 0) for name, weight in params.items()}
    tokens, order = np.arange(8, dtype=np.int32).reshape(2, 4), np.array([5, 2, 7, 0, 3, 6, 1, 4])
    usual, shuffled = (
        np.asarray(unattended(moved, own % vocab_size, own % 4)) for own in (tokens, order.reshape(2, 4))
    )
    gap = np.abs(usual.reshape(8, -1)[order] - shuffled.reshape(8, -1)).max()
    require(
        gap <= 1e-4 * np.abs(usual).max(),
        f"In the model {name_of(build)}, a token's state depends on its neighbours or its index outside attend. jaxpo "
        "packs many sequences into a row, so use `positions`, and let tokens meet only in attend.",
    )
    return params


def logical_axes(shape: tuple[int, ...], fsdp: int) -> tuple[str | None, ...]:
    """A matrix is split along `fsdp` by its longest axis that divides."""
    fitting = [axis for axis, size in enumerate(shape) if size % fsdp == 0 and len(shape) > 1]
    return (*[None] * max(fitting, key=shape.__getitem__), "embed") if fitting else ()


class OwnDecoder:
    """Those methods of `Decoder` that sampling and training need."""

    def __init__(self, architecture: Architecture, params: Params) -> None:
        assert architecture.config.own is not None
        # Left to itself, XLA would gather every device's activations to find a matrix's gradient.
        self._params = {name: constrain(weight, architecture.mesh) for name, weight in params.items()}
        self.architecture, self._build = architecture, architecture.config.own

    @property
    def head(self) -> Float[Array, "V D"]:
        return jnp.asarray(_merged(*self._build, self._params).unembedding())

    def scalar(self, hidden: Float[Array, "... D"]) -> Float[Array, "..."]:
        return (hidden * self._params["scalar_head"][0]).sum(axis=-1)

    def __call__(
        self, tokens: Int[Array, "B S"], spans: AttentionSpans, longest: int | None = None, replay: Any = None
    ) -> Float[Array, "B S D"]:
        return self._over_rows(tokens, spans, longest)[0]

    def with_attention(self, tokens: Int[Array, "B S"], attend: Callable[..., tuple[Array, Any]]) -> tuple[Array, Any]:
        hidden, passed_on = self._run(tokens, whole_rows(tokens).position, attend)
        return hidden, jnp.stack(passed_on)

    def prefill(self, prompt: Int[Array, "B P"], length: Int[Array, " B"]) -> list[KeyValue]:
        return jax.lax.optimization_barrier(self._over_rows(prompt, whole_rows(prompt))[1])

    def empty_cache(self, blocks: int, width: int, cache_length: int) -> list[KeyValue]:
        own = self.architecture
        cache = attention.empty_cache(own.kernel, own.config, own.dtype, own.mesh, blocks, width, cache_length)
        return [cache] * own.config.num_hidden_layers

    def decode(
        self,
        token: Int[Array, "B W"],
        progress: Progress,
        _: Any,
        prompts: list[KeyValue],
        cache: list[KeyValue],
        *__: Any,
    ) -> tuple[Float[Array, "B W D"], list[KeyValue], list[Array]]:
        settings = self.architecture.kernel, self.architecture.scoring, self.architecture.mesh, False, progress

        def attend(depth: int, query: Array, new: KeyValue, window: Array) -> tuple[Array, KeyValue]:
            return attention.attend_next(*settings, prompts[depth], cache[depth], query, new, window)

        position = jnp.broadcast_to((progress.prompt_length + progress.written)[:, None], token.shape)
        return *self._run(token, position, attend), []

    def _over_rows(
        self, tokens: Int[Array, "B S"], spans: AttentionSpans, longest: int | None = None
    ) -> tuple[Float[Array, "B S D"], list[KeyValue]]:
        own = self.architecture

        def attend(depth: int, query: Array, new: KeyValue, window: Array) -> tuple[Array, KeyValue]:
            found = attention.attend(own.kernel, own.scoring, own.mesh, spans, query, new, window, longest)
            return found, jax.tree.map(lambda part: part.astype(own.dtype), new)

        return self._run(tokens, spans.position, attend)

    def _run(
        self, tokens: Int[Array, "B S"], positions: Int[Array, "B S"], attend: Callable[..., tuple[Array, Any]]
    ) -> tuple[Float[Array, "B S D"], list[Any]]:
        """The hidden states, and what each call of attention passed on."""
        mesh, passed_on = self.architecture.mesh, list[Any]()

        def for_the_model(query: Float[Array, "B S heads H"], key: Array, value: Array) -> Float[Array, "B S heads H"]:
            grouped = query.reshape(*key.shape[:3], -1, key.shape[3]).astype(jnp.float32) * key.shape[3] ** -0.5
            grouped, *new = (
                constrain(part.astype(jnp.float32).swapaxes(1, 2), mesh, "batch", "heads")
                for part in (grouped, key, value)
            )
            found, own = attend(len(passed_on), grouped, KeyValue(*new), jnp.int32(NO_WINDOW))
            passed_on.append(own)
            return found.swapaxes(1, 2).reshape(query.shape).astype(query.dtype)

        hidden = _merged(*self._build, self._params)(tokens, jnp.asarray(positions), for_the_model)
        return constrain(hidden.astype(jnp.float32), mesh, "batch"), passed_on
