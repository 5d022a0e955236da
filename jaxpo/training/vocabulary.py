"""Losses on the whole vocabulary. They are called on a chunk of positions at a time, so no logits are kept."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxpo import extremes
from jaxpo.devices.mesh import constrain
from jaxpo.models import cost
from jaxpo.models.architecture import Model
from jaxpo.models.head import IMPOSSIBLE, Targets, policy_logits
from jaxpo.training.objective import StaticTerm, Term, call_term, split_terms
from jaxpo.usercode import Function

if TYPE_CHECKING:
    from jaxtyping import Array, Float

_PREFIXES = ("", "ref_", "teacher_")
NAMES = tuple(f"{prefix}{kind}" for prefix in _PREFIXES for kind in ("logits", "vocab_logp"))
STATES = ("ref_hidden", "teacher_hidden")
OF_TEACHER = ("teacher_logp", "teacher_logits", "teacher_vocab_logp", "teacher_hidden")
# A loss and its gradient hold several arrays the size of the logits, where the head holds about one.
_CHUNKS_IN_ONE = 4
_TRIAL_SHAPE = (2, 3)


def is_asked(names: Collection[str]) -> bool:
    return any(name in NAMES for name in names)


def models_needed(names: Collection[str]) -> set[str]:
    """Which of `ref` and `teacher` must run inside the update."""
    return {name.partition("_")[0] for name in names if name in (*NAMES, *STATES)} & {"ref", "teacher"}


def call_in_chunks(
    terms: Sequence[StaticTerm],
    hyperparameters: Mapping[str, Any],
    inputs: Mapping[str, Array],
    models: Mapping[str, Model],
    targets: Targets,
) -> dict[str, tuple[Float[Array, "B S"], dict[str, Any]]]:
    """Each term's values and metrics. `inputs` are `[B S ...]`, and hold the hidden states of the `models`."""
    architecture, (rows, length) = models[""].architecture, targets.token.shape
    size = min(cost.head_chunk(architecture, cost.vocabulary_part(architecture)) // _CHUNKS_IN_ONE, length)
    asked = {name for term in terms for name in term.inputs}
    wanted = {*asked, "mask", *(f"{prefix}hidden" for prefix in models)}

    def chunked(array: Array) -> Array:
        padding = [(0, 0), (0, -length % size)] + [(0, 0)] * (array.ndim - 2)
        chunks = jnp.pad(array, padding, mode="edge").reshape(rows, -1, size, *array.shape[2:]).swapaxes(0, 1)
        return constrain(chunks, architecture.mesh, None, "batch")

    def of_chunk(own: dict[str, Array], temperature: Array, stop_banned: Array) -> Any:
        for prefix, model in models.items():
            if {f"{prefix}logits", f"{prefix}vocab_logp"} & asked:
                decoder = model.architecture.bind(model.params)
                logits = policy_logits(decoder, own[f"{prefix}hidden"], temperature, stop_banned)
                logits = _resized(logits, architecture.config.vocab_size)
                own = own | {f"{prefix}logits": logits, f"{prefix}vocab_logp": jax.nn.log_softmax(logits)}
        mask = own["mask"].reshape(-1, 1)
        arguments = {"mask": mask}
        for name in asked - {"mask"}:  # each position is a row of one token
            values = own[name].reshape(len(mask), 1, *own[name].shape[2:])
            arguments[name] = jnp.where(mask if values.ndim == 2 else mask[..., None], values, 0)
        found = {term.name: call_term(term, hyperparameters[term.name]["floats"], arguments) for term in terms}
        return jax.tree.map(lambda values: values.astype(jnp.float32).reshape(rows, size), found)

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def if_real(given: tuple[Array, Any]) -> Any:
        start, arrays = given
        zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(of_chunk, *arrays))
        return jax.lax.cond(start < jnp.max(targets.count), of_chunk, lambda *_: zeros, *arrays)

    arrays = {name: inputs[name] for name in wanted & inputs.keys()}, targets.temperature, targets.stop_banned
    found = jax.lax.map(if_real, (jnp.arange(0, length, size), jax.tree.map(chunked, arrays)))
    return jax.tree.map(lambda values: values.swapaxes(0, 1).reshape(rows, -1)[:, :length], found)


def _resized(logits: Float[Array, "B S V"], size: int) -> Float[Array, "B S size"]:
    """Models that share a tokenizer may pad its vocabulary to different sizes."""
    missing = max(size - logits.shape[-1], 0)
    return jnp.pad(logits[..., :size], [(0, 0), (0, 0), (0, missing)], constant_values=IMPOSSIBLE)


def problem_with_chunks(loss: Function, last_axes: Mapping[str, int]) -> str | None:
    """The end of a sentence, if the loss would give something else for a token alone than in its row."""
    (term,), hyperparameters = split_terms([Term("", loss)], 1)
    rng, inputs = np.random.default_rng(0), dict[str, Any]()
    for name in term.inputs:
        values = rng.uniform(0.1, 1, (*_TRIAL_SHAPE, last_axes[name]) if name in last_axes else _TRIAL_SHAPE)
        inputs[name] = (-values if name.endswith("logp") else values).astype(np.float32)
    inputs |= {"mask": np.ones(_TRIAL_SHAPE, bool), "token_ids": rng.integers(0, 4, _TRIAL_SHAPE)}
    alone = {name: values.reshape(-1, 1, *values.shape[2:]) for name, values in inputs.items()}
    in_rows, apart = (jax.tree.leaves(_called(term, hyperparameters[""]["floats"], own)) for own in (inputs, alone))
    for whole, each in zip(in_rows, apart, strict=True):
        is_per_token = whole.shape == _TRIAL_SHAPE and each.size == whole.size
        if not is_per_token or not np.allclose(np.ravel(whole), np.ravel(each), 1e-3, 1e-5, equal_nan=True):
            return (
                "takes the whole vocabulary, so it sees a few tokens at a time. Each of its results must be [N, T] and "
                "depend on that token alone. Use the reduction, or a second term, for what spans a sequence."
            )
    return None


@functools.partial(jax.jit, static_argnums=0)
def _called(term: StaticTerm, floats: Any, inputs: Mapping[str, Array]) -> Any:
    values, metrics = call_term(term, floats, inputs)
    return values, [extremes.unwrapped(metric) for metric in metrics.values()]
