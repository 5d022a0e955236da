"""Find the rows that add nothing to an objective, so that the update need not compute them.

Trying a loss on sample inputs could miss a term that acts only on rare tokens. So this follows the zeros through the
program of the loss and its gradient, and whatever it cannot follow counts as not 0.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax.extend import core

from jaxpo.training import vocabulary
from jaxpo.training.batch import Batch
from jaxpo.training.objective import StaticTerm, Term, Weights, evaluate_terms, split_terms
from jaxpo.usercode import is_built_in

if TYPE_CHECKING:
    from jaxtyping import Array, ArrayLike, Bool

# Operations whose result is 0, or False, if any operand is, if the first is, or if all are.
_IF_ANY = {"mul", "and", "dot_general"}
_IF_FIRST = {"div", "slice", "dynamic_slice"}
_IF_ALL = {
    *("add", "add_any", "sub", "neg", "abs", "sign", "max", "min", "clamp", "square", "sqrt", "tanh", "or"),
    *("lt", "gt", "ne", "reduce_sum", "reduce_max", "reduce_min", "reduce_or", "cumsum", "stop_gradient"),
    *("convert_element_type", "broadcast_in_dim", "reshape", "squeeze", "transpose", "rev", "concatenate", "pad"),
}
_CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}
_TRIAL_SHAPE = (4, 16)
_DIFFERENTIATED = ("logp", "entropy", "hidden", "value")


def has_advantage(batch: Batch) -> Bool[np.ndarray, " N"]:
    """The rows in which some trained token's advantage is not 0."""
    advantage = batch.columns["advantage"].reshape(len(batch.mask), -1)
    return np.asarray((batch.mask & (advantage != 0)).any(axis=1))


def needs_advantage(terms: Sequence[Term], batch: Batch, hidden_size: int) -> bool:
    """Whether a row whose advantage is 0 adds nothing to the terms' values, gradients and metrics."""
    if batch.paired or not all("advantage" in term.inputs for term in terms):
        return False
    if any(vocabulary.is_asked(term.inputs) or vocabulary.models_needed(term.inputs) for term in terms):
        return False
    static_terms, hyperparameters = split_terms(terms, 1)
    settings, structure = jax.tree.flatten(hyperparameters)
    per_row = frozenset(name for name, values in batch.columns.items() if values.shape != batch.mask.shape)
    trial = _Trial(static_terms, structure, per_row, hidden_size)
    is_own = not all(is_built_in(function) for term in terms for function in (term.loss, term.factor) if function)
    return _vanishes(trial) and not (is_own and _mixes_rows(trial, tuple(settings)))


@dataclasses.dataclass(frozen=True)
class _Trial:
    """An objective on a few made-up rows. Its hyperparameters are traced, so what it shows holds at every step."""

    terms: tuple[StaticTerm, ...]
    structure: Any  # of the hyperparameters
    per_row: frozenset[str]
    hidden_size: int

    def inputs(self) -> dict[str, np.ndarray]:
        """All but the advantage and the mask."""
        shapes = dict.fromkeys(self.per_row, _TRIAL_SHAPE[:1]) | {"hidden": (*_TRIAL_SHAPE, self.hidden_size)}
        names = {name for term in self.terms for name in (*term.inputs, *(term.factor.inputs if term.factor else ()))}
        rng, found = np.random.default_rng(0), {}
        for name in sorted(names - {"advantage", "mask"}):
            values = rng.uniform(0.1, 1, shapes.get(name, _TRIAL_SHAPE)).astype(np.float32)
            found[name] = -values if name.endswith("logp") else values
        if "token_ids" in found:
            found["token_ids"] = rng.integers(0, 8, _TRIAL_SHAPE, np.int32)
        return found

    def results(self, advantage: ArrayLike, mask: ArrayLike, inputs: dict[str, Any], settings: Sequence[Any]) -> Any:
        ones = np.ones(_TRIAL_SHAPE, np.float32)
        weights = Weights({term.name: ones for term in self.terms}, ones, ones[:, 0])

        def objective(of_model: dict[str, Array]) -> Any:
            every: dict[str, Any] = inputs | of_model | {"advantage": advantage, "mask": mask}
            return evaluate_terms(self.terms, jax.tree.unflatten(self.structure, settings), every, weights)

        of_model = {name: values for name, values in inputs.items() if name in _DIFFERENTIATED}
        (loss, metrics), gradients = jax.value_and_grad(objective, has_aux=True)(of_model)
        return loss, gradients, {name: value for name, value in metrics.items() if not is_diagnostic(name)}


@functools.lru_cache(maxsize=64)
def _vanishes(trial: _Trial) -> bool:
    ones, settings = np.ones(_TRIAL_SHAPE, np.float32), [np.float32(1)] * trial.structure.num_leaves
    program = jax.make_jaxpr(trial.results)(ones, ones > 0, trial.inputs(), settings)
    return all(_zero_outputs(program, [index == 0 for index in range(len(program.in_avals))]))


@functools.lru_cache(maxsize=64)
def _mixes_rows(trial: _Trial, settings: tuple[np.float32, ...]) -> bool:
    """Whether the other rows' results depend on those without an advantage, as through a mean over the batch."""
    advantage = np.broadcast_to(np.array([[1], [0], [-1], [0]], np.float32), _TRIAL_SHAPE)
    whole, skipped = (
        _results(trial, advantage, mask, trial.inputs(), settings) for mask in (advantage < 2, advantage != 0)
    )
    return not all(jax.tree.leaves(jax.tree.map(np.allclose, whole, skipped)))


_results = jax.jit(_Trial.results, static_argnums=0)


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
