"""An objective is a weighted sum of named terms, each a pure loss with its own reduction."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxpo import extremes, reductions
from jaxpo.errors import require
from jaxpo.usercode import Function, at_step, inputs_of, name_of, split_hyperparameters, unwrap

if TYPE_CHECKING:
    from jaxtyping import Array, Bool, Float, Int


@dataclasses.dataclass(frozen=True)
class Term:
    """One part of an objective.

    Attributes:
        name: Its name in the metrics.
        loss: A pure loss. Set its hyperparameters with `functools.partial`; a number may be a function of the step.
        weight: Its weight in the sum, or a function of the step that gives it.
        reduction: How its values per token are averaged. Values per sequence are averaged over the sequences.
        factor: A function like a loss, whose values per token multiply those of the loss: an importance weight.
    """

    name: str
    loss: Function
    weight: float | Function = 1.0
    reduction: Function = reductions.token_mean
    factor: Function | None = None

    @property
    def inputs(self) -> tuple[str, ...]:
        return (*inputs_of(self.loss), *(inputs_of(self.factor) if self.factor else ()))


class StaticTerm(NamedTuple):
    """The part of a term that a compiled step depends on: all but its weight, its floats and its reduction."""

    name: str
    function: Function
    inputs: tuple[str, ...]
    constants: tuple[tuple[str, Any], ...]
    factor: StaticTerm | None = None


class Weights(NamedTuple):
    """Every reduction, worked out on the whole optimizer batch."""

    terms: dict[str, Float[np.ndarray, "N T"]]
    token: Float[np.ndarray, "N T"]
    sequence: Float[np.ndarray, " N"]


def split_terms(terms: Sequence[Term], step: int) -> tuple[tuple[StaticTerm, ...], dict[str, Any]]:
    """What is compiled in, and the numbers that are traced."""
    static_terms, hyperparameters = [], {}
    for term in terms:
        static, floats = _split_function(term.name, term.loss, step)
        factor, factor_floats = _split_function(term.name, term.factor, step) if term.factor else (None, {})
        static_terms.append(static._replace(factor=factor))
        weight = np.float32(at_step(term.weight, step, f"The weight of the {term.name} term"))
        hyperparameters[term.name] = {"weight": weight, "floats": floats, "factor": factor_floats}
    return tuple(static_terms), hyperparameters


def _split_function(term: str, bound: Function, step: int) -> tuple[StaticTerm, dict[str, np.float32]]:
    floats, constants = split_hyperparameters(bound, step)
    return StaticTerm(term, unwrap(bound)[0], inputs_of(bound), tuple(constants.items())), floats


def reduction_weights(
    terms: Sequence[Term],
    mask: Bool[np.ndarray, "N T"],
    group: Int[np.ndarray, " N"],
    max_new_tokens: int | None = None,
) -> Weights:
    offered = {"mask": mask, "group": np.unique(group, return_inverse=True)[1], "max_new_tokens": max_new_tokens}

    @functools.cache
    def weights(reduction: Function) -> Float[np.ndarray, "N T"]:
        values = _jitted(reduction)(*(offered[name] for name in inputs_of(reduction)))
        shape = getattr(values, "shape", None)
        require(shape == mask.shape, f"The reduction {name_of(reduction)} must return [N, T] weights, not {shape}.")
        return np.where(mask, values, 0).astype(np.float32)

    by_term = {term.name: weights(term.reduction) for term in terms}
    trained = mask.any(axis=1)
    return Weights(by_term, weights(reductions.token_mean), np.asarray(trained / max(trained.sum(), 1), np.float32))


_jitted = functools.lru_cache(maxsize=32)(jax.jit)


def evaluate_terms(
    terms: Sequence[StaticTerm],
    hyperparameters: Mapping[str, Any],
    inputs: Mapping[str, Array],
    weights: Weights,
    results: Mapping[str, tuple[Array, dict[str, Any]]] = {},
) -> tuple[Float[Array, ""], dict[str, Any]]:
    """A micro-batch's share of the loss and of each metric. `results` are those of terms that were called already."""
    mask = inputs["mask"]
    trained = mask.any(axis=1)
    if "advantage" in inputs:  # per token, even where the credit slot gave one for each episode
        inputs = {**inputs, "advantage": jnp.broadcast_to(inputs["advantage"].reshape(len(mask), -1), mask.shape)}

    def safe(values: Array) -> Array:
        """Selecting, unlike multiplying, stops a NaN at a masked position, in the value and in the gradient."""
        if values.ndim == 1 or values.shape[1] != mask.shape[1]:
            return jnp.where(trained[:, None], values.reshape(-1, 1), 0)
        return jnp.where(mask.reshape(mask.shape + (1,) * (values.ndim - 2)), values, 0)

    def reduce(given: Any, token_weights: Any, what: str) -> Any:
        values = extremes.unwrapped(given)
        shape = jnp.shape(values) if isinstance(values, jax.Array | np.ndarray | float | int) else None
        if shape == mask.shape and extremes.is_extreme(given):
            return extremes.over(given, mask)
        if shape == mask.shape:
            return (jnp.where(mask, values, 0) * token_weights).sum()
        got = f"an array of shape {shape}" if shape else "one number" if shape == () else type(values).__name__
        require(
            shape in (trained.shape, (len(trained), 1)),
            f"{what} must be one value per token [N, T] or per sequence [N], but for [N, T] = {list(mask.shape)} it "
            f"is {got}. Leave out the mean or sum: jaxpo reduces over the whole batch.",
        )
        if extremes.is_extreme(given):
            return extremes.over(given, trained)
        return (jnp.where(trained, values.reshape(-1), 0) * weights.sequence).sum()

    def arguments_of(term: StaticTerm) -> dict[str, Array]:
        return {name: mask if name == "mask" else safe(inputs[name]) for name in term.inputs}

    total, metrics = jnp.zeros(()), {}
    for term in terms:
        arguments = {} if term.name in results else arguments_of(term)
        call = functools.partial(call_term, term, hyperparameters[term.name]["floats"])
        values, extras = results.get(term.name) or call(arguments)
        about = f"the loss {name_of(term.function)}"
        require(not extremes.is_extreme(values), f"Max and Min are for the metrics of {about}, not for its result.")
        if term.factor is not None:
            require(jnp.shape(values) == mask.shape, f"To take importance weights, {about} must give [N, T] values.")
            factor = call_term(term.factor, hyperparameters[term.name]["factor"], arguments_of(term.factor))[0]
            values, extras = values * factor, extras | {"factor": factor}
        share = reduce(values, weights.terms[term.name], f"The result of {about}")
        total += hyperparameters[term.name]["weight"] * share
        if len(terms) > 1:
            metrics[f"loss/{term.name}"] = share
        if {"logp", "advantage"} <= arguments.keys() and arguments.keys() & {"old_logp", "sampler_logp"}:
            extras = {"clip_fraction": _is_clipped(call, arguments)} | extras
        for name, extra in extras.items():
            metrics[f"{term.name}/{name}"] = reduce(extra, weights.token, f"The metric {name} of {about}")
    return total, jax.lax.stop_gradient(metrics)


def call_term(
    term: StaticTerm, floats: Mapping[str, Array], arguments: Mapping[str, Array]
) -> tuple[Any, dict[str, Any]]:
    result = term.function(*(arguments[name] for name in term.inputs), **floats, **dict(term.constants))
    has_metrics = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)
    return (result[0], dict(result[1])) if has_metrics else (result, {})


def _is_clipped(call: Function, arguments: Mapping[str, Array]) -> Bool[Array, "N T"]:
    """Tokens that have an advantage but get no gradient, which is what clipping means for any surrogate."""
    slope = jax.grad(lambda logp: call({**arguments, "logp": logp})[0].sum())(arguments["logp"])
    return (slope == 0) & (arguments["advantage"] != 0)
