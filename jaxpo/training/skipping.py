"""Find the rows that add nothing to an objective, so that the update need not compute them.

Trying a loss on sample inputs could miss a term that acts only on rare tokens. So this follows the zeros through the
program of the loss and its gradient, and whatever it cannot follow counts as not 0.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jaxpo.training.batch import Batch
from jaxpo.training.objective import StaticTerm, Term, Weights, evaluate_terms, split_terms

if TYPE_CHECKING:
    from jaxtyping import Array, Bool

# Operations whose result is 0, or False, if any operand is, if the first is, or if all are.
_IF_ANY = {"mul", "and", "dot_general"}
_IF_FIRST = {"div", "slice", "dynamic_slice"}
_IF_ALL = {
    *("add", "add_any", "sub", "neg", "abs", "sign", "max", "min", "clamp", "square", "sqrt", "tanh", "or"),
    *("lt", "gt", "ne", "reduce_sum", "reduce_max", "reduce_min", "reduce_or", "cumsum", "stop_gradient"),
    *("convert_element_type", "broadcast_in_dim", "reshape", "squeeze", "transpose", "rev", "concatenate", "pad"),
}
_CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}
_TRIAL_SHAPE = (3, 5)


def has_advantage(batch: Batch) -> Bool[np.ndarray, " N"]:
    """The rows in which some trained token's advantage is not 0."""
    advantage = batch.columns["advantage"].reshape(len(batch.mask), -1)
    return np.asarray((batch.mask & (advantage != 0)).any(axis=1))


def needs_advantage(terms: Sequence[Term], batch: Batch, hidden_size: int) -> bool:
    """Whether the terms' values, gradients and metrics are certainly 0 in a row whose advantage is."""
    if batch.paired or not all("advantage" in term.inputs for term in terms):
        return False
    static_terms, hyperparameters = split_terms(terms, 1)
    per_row = frozenset(name for name, values in batch.columns.items() if values.shape != batch.mask.shape)
    return _vanishes(static_terms, jax.tree.structure(hyperparameters), per_row, hidden_size)


@functools.lru_cache(maxsize=64)
def _vanishes(terms: tuple[StaticTerm, ...], settings: Any, per_row: frozenset[str], hidden_size: int) -> bool:
    """The hyperparameters are traced, so the answer holds at every step."""
    shapes = dict.fromkeys(per_row, _TRIAL_SHAPE[:1]) | {"hidden": (*_TRIAL_SHAPE, hidden_size)}
    names = {name for term in terms for name in term.inputs}
    names |= {name for term in terms if term.factor for name in term.factor.inputs}
    others = {name: np.ones(shapes.get(name, _TRIAL_SHAPE), np.float32) for name in names - {"advantage", "mask"}}
    ones = np.ones(_TRIAL_SHAPE, np.float32)
    weights = Weights({term.name: ones for term in terms}, ones, ones[:, 0])
    hyperparameters = jax.tree.unflatten(settings, [np.float32(1)] * settings.num_leaves)

    def results(advantage: Array, mask: Array, others: Any, hyperparameters: Any, weights: Weights) -> Any:
        def objective(others: dict[str, Array]) -> Any:
            return evaluate_terms(terms, hyperparameters, others | {"advantage": advantage, "mask": mask}, weights)

        (loss, metrics), gradients = jax.value_and_grad(objective, has_aux=True)(others)
        return loss, gradients, {name: value for name, value in metrics.items() if not is_diagnostic(name)}

    program = jax.make_jaxpr(results)(ones, jnp.ones(_TRIAL_SHAPE, bool), others, hyperparameters, weights)
    return all(_zero_outputs(program, [index == 0 for index in range(len(program.in_avals))]))


def is_diagnostic(metric: str) -> bool:
    """These compare the sampler with the trainer, which the rows that were computed can do alone."""
    return metric == "sampler_gap" or metric.endswith("/factor")


def _zero_outputs(program: core.ClosedJaxpr, zero_inputs: Sequence[bool]) -> list[bool]:
    zeros = {variable for variable, is_zero in zip(program.jaxpr.invars, zero_inputs, strict=True) if is_zero}

    def is_zero(operand: Any) -> bool:
        return not np.any(operand.val) if isinstance(operand, core.Literal) else operand in zeros

    for equation in program.jaxpr.eqns:
        name, operands = equation.primitive.name, [is_zero(operand) for operand in equation.invars]
        if name in _CALLS:
            found = _zero_outputs(equation.params[_CALLS[name]], operands)
        else:
            found = [_gives_zero(name, operands, equation.params)] * len(equation.outvars)
        zeros.update(variable for variable, is_found in zip(equation.outvars, found, strict=True) if is_found)
    return [is_zero(variable) for variable in program.jaxpr.outvars]


def _gives_zero(operation: str, operands: Sequence[bool], parameters: dict[str, Any]) -> bool:
    if operation == "select_n":
        condition, *cases = operands
        return cases[0] if condition else all(cases)
    if operation == "integer_pow":
        return operands[0] and parameters["y"] > 0
    if operation in _IF_ANY:
        return any(operands)
    if operation in _IF_FIRST:
        return operands[0]
    return operation in _IF_ALL and all(operands)
