"""Find a mistake in an objective before any weights load."""

import functools
import itertools
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxpo.data import rows
from jaxpo.errors import InputError, did_you_mean, require
from jaxpo.training.batch import TRAINER_NAMES, is_number
from jaxpo.training.context import Context
from jaxpo.training.objective import Term, evaluate_terms, reduction_weights, split_terms
from jaxpo.training.pairs import PAIR_NAMES, evaluate_pair_terms, per_token_names
from jaxpo.usercode import describe_failure, inputs_of, name_of

_HINTS = {
    "teacher_logp": "Give a --teacher.",
    "value": "It comes with ppo's value head.",
    "chosen_score": "It is a loss for `jaxpo train reward`.",
    "chosen_logp": "It is a loss for `jaxpo train dpo`.",
    "kl_baseline": "It is a loss for `jaxpo train kto`.",
}


def check_terms(terms: Sequence[Term], ctx: Context, paired: bool, added: Collection[str] = ()) -> None:
    """Check the terms' names against the method and the data, and then their shapes."""
    head = ctx.resources.head
    if paired:
        provided = [name for name in PAIR_NAMES if ("logp" if head == "reward" else "score") not in name]
    else:
        provided = [name for name in TRAINER_NAMES if name != "sampler_logp"] + ["value"] * (head == "value")
    provided = list(dict.fromkeys([*provided, *ctx.columns, *added]))
    # An online method's held-out rows reach only the rewards; a method that does not sample evaluates its loss.
    splits = [ctx.resources.rows["train"]] if ctx.is_online else list(ctx.resources.rows.values())
    numeric = {
        name for tasks in splits for task in tasks.sample for name, value in task.row.items() if is_number(value)
    }
    from_data = sorted(numeric - {*provided, *TRAINER_NAMES, *PAIR_NAMES, *["value"] * (head is not None)})
    for term in terms:
        for name in set(term.inputs) - set(provided):
            for task in itertools.chain(*splits) if name in numeric or name in splits[0][0].row else ():
                with rows.located(task):
                    value = rows.column(task.row, name, "the loss")
                    require(is_number(value), f"the loss needs a number in column {name!r}, not {value!r:.40}.")
        _check_names(term, provided + from_data, ["mask", "group", *["max_new_tokens"] * ctx.is_online])
    width = ctx.resources.origin.config.hidden_size if any("hidden" in term.inputs for term in terms) else 0
    for term in terms:
        try:
            check_shapes([term], [*from_data, "reward"], width, paired)
        except InputError:
            # A slot does not say whether its columns are per token or per sequence.
            from_slots = set(ctx.columns) - {"advantage", "sampler_logp"}
            check_shapes([term], [*from_data, "reward", *from_slots], width, paired)


def check_skippable(terms: Sequence[Term], ctx: Context) -> None:
    """Refuse to skip rows whose advantage is 0, unless every term then has a value and a gradient of 0."""
    rng, mask = np.random.default_rng(0), np.ones((4, 8), bool)
    for term, step in itertools.product(terms, {1, max(ctx.resources.training.steps, 1)}):
        problem = (
            f"--skip-no-signal would change the gradient: the {term.name} term also acts where the advantage is 0."
        )
        require("advantage" in term.inputs, problem)
        shapes = {"hidden": (*mask.shape, ctx.resources.origin.config.hidden_size)} if "hidden" in term.inputs else {}
        others = {name: rng.uniform(0.1, 1, shapes.get(name, mask.shape)) for name in term.inputs}
        others = {name: -values if name.endswith("logp") else values for name, values in others.items()}
        fixed = {"mask": mask, "advantage": np.zeros(mask.shape)}
        weights = reduction_weights([term], mask, np.arange(len(mask)), mask.shape[1])
        found = _value_and_gradient(*split_terms([term], step), others, fixed, weights)
        require(not any(np.any(part) for part in jax.tree.leaves(found)), problem)


@functools.partial(jax.jit, static_argnums=0)
def _value_and_gradient(formulas: Any, numbers: Any, inputs: Any, fixed: Any, weights: Any) -> Any:
    return jax.value_and_grad(lambda inputs: evaluate_terms(formulas, numbers, inputs | fixed, weights)[0])(inputs)


def _check_names(term: Term, offered: Collection[str], to_reductions: Collection[str]) -> None:
    for name in inputs_of(term.reduction):
        about = f"The reduction {name_of(term.reduction)} asks for {name!r}"
        require(name in to_reductions, f"{about}; in this method it may ask for {', '.join(to_reductions)}.")
    missing = [name for name in term.inputs if name not in offered]
    if missing:
        hint = next((f" {_HINTS[name]}" for name in missing if name in _HINTS), "")
        hint = hint or did_you_mean(missing[0], offered) or " A hyperparameter goes after a * in the signature."
        raise InputError(
            f"The loss {name_of(term.loss)} asks for {missing[0]!r}, which this method does not provide.{hint} "
            f"Known names: {', '.join(offered)}."
        )


def check_shapes(terms: Sequence[Term], per_sequence: Collection[str], width: int = 0, paired: bool = False) -> None:
    """Trace the terms on made-up shapes."""
    mask = np.ones((6 if paired else 3, 5), bool)
    shapes = {"hidden": (*mask.shape, width)} | dict.fromkeys(per_sequence, mask.shape[:1])

    def trace(term: Term, formulas: Any, weights: Any, numbers: Any) -> Any:
        inputs = {name: jnp.zeros(shapes.get(name, mask.shape)) for name in per_token_names(term.inputs)}
        evaluate = evaluate_pair_terms if paired else evaluate_terms
        return evaluate(formulas, numbers, inputs | {"mask": jnp.asarray(mask)}, weights)

    for term in terms:
        formulas, numbers = split_terms([term], 1)
        culprit = f"reduction {name_of(term.reduction)}"
        try:
            weights = reduction_weights([term], mask, np.arange(len(mask)), mask.shape[1])
            culprit = f"loss {name_of(term.loss)}"
            jax.eval_shape(functools.partial(trace, term, formulas, weights), numbers)
        except InputError:
            raise
        except Exception as error:
            traced = isinstance(error, jax.errors.ConcretizationTypeError)
            hint = " Its arrays and floats are traced, so branch on them with jnp.where." if traced else ""
            raise InputError(f"The {culprit} fails: {describe_failure(error)}.{hint}") from error
