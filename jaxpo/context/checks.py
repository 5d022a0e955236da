"""Find a mistake in an objective before any weights load."""

import functools
import itertools
import logging
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxpo.context.context import Context
from jaxpo.data import rows
from jaxpo.errors import InputError, did_you_mean, require
from jaxpo.training import vocabulary
from jaxpo.training.batch import TRAINER_NAMES, is_number
from jaxpo.training.objective import Term, evaluate_terms, reduction_weights, split_terms
from jaxpo.training.pairs import PAIR_NAMES, evaluate_pair_terms, per_token_names
from jaxpo.usercode import describe_failure, inputs_of, is_built_in, name_of, unwrap

_HINTS = {
    **dict.fromkeys(vocabulary.OF_TEACHER, "Give a --teacher."),
    "value": "It comes with ppo's value head.",
    "chosen_score": "It is a loss for `jaxpo train reward`.",
    "chosen_logp": "It is a loss for `jaxpo train dpo`, or in a method of your own for minimize(..., paired=True).",
    "kl_baseline": "It is a loss for `jaxpo train kto`.",
}
_AT_THE_START = {"old_logp": "logp", "old_value": "value"}  # what each is, until the first update on a batch

logger = logging.getLogger("jaxpo")


def check_terms(terms: Sequence[Term], ctx: Context, paired: bool, teacher: str | None = None) -> None:
    """Check the terms' names against the method and the data, and then their shapes."""
    head, added = ctx.setup.head, () if teacher is None else vocabulary.OF_TEACHER
    if paired:
        provided = [name for name in PAIR_NAMES if ("logp" if head == "reward" else "score") not in name]
    else:
        provided = [name for name in TRAINER_NAMES if name != "sampler_logp"]
        provided += ["token_ids", *(name for name in (*vocabulary.NAMES, *vocabulary.STATES) if "teacher" not in name)]
        if head == "value":
            provided.append("value")
    provided = list(dict.fromkeys([*provided, *ctx.columns, *added]))
    # An online method's held-out rows reach only the rewards; a method that does not sample evaluates its loss.
    splits = [ctx.setup.rows["train"]] if ctx.is_online else list(ctx.setup.rows.values())
    numeric = {
        name for tasks in splits for task in tasks.sample for name, value in task.row.items() if is_number(value)
    }
    reserved = {*provided, *TRAINER_NAMES, *PAIR_NAMES}
    if head is not None:
        reserved.add("value")
    from_data = sorted(numeric - reserved)
    for_reductions = ["mask", "group", "max_new_tokens"] if ctx.is_online else ["mask", "group"]
    for term in terms:
        for name in set(term.inputs) - set(provided):
            if name in numeric or name in splits[0][0].row:
                for task in itertools.chain(*splits):
                    with rows.located(task):
                        value = rows.column(task.row, name, "the loss")
                        require(is_number(value), f"the loss needs a number in column {name!r}, not {value!r:.40}.")
        _check_names(term, provided + from_data, for_reductions)
    for term in terms:
        width = _last_axes(term, ctx, teacher)
        try:
            check_shapes([term], [*from_data, "reward"], width, paired)
        except InputError:
            # A slot does not say whether its columns are per token or per sequence.
            from_slots = set(ctx.columns) - {"advantage", "sampler_logp"}
            check_shapes([term], [*from_data, "reward", *from_slots], width, paired)
        if vocabulary.is_asked(term.inputs):
            problem = vocabulary.problem_with_chunks(term.loss, width)
            require(problem is None, f"The loss {name_of(term.loss)} {problem}")
            is_plain = term.factor is None or not vocabulary.is_asked(inputs_of(term.factor))
            require(is_plain, f"The factor of the {term.name} term cannot take the whole vocabulary. Its loss can.")


def _last_axes(term: Term, ctx: Context, teacher: str | None) -> dict[str, int]:
    """Of those of its inputs that have three. A config is read only if there are any."""
    sizes = {}
    for name in term.inputs:
        if name in vocabulary.NAMES:
            sizes[name] = ctx.setup.pretrained.config.vocab_size
        elif name in ("hidden", *vocabulary.STATES):
            sizes[name] = (ctx.frozen(str(teacher)) if name == "teacher_hidden" else ctx).hidden_size
    return sizes


def check_skippable(terms: Sequence[Term], ctx: Context) -> None:
    """Refuse to skip rows whose advantage is 0, unless every term then has a value and a gradient of 0."""
    rng, mask = np.random.default_rng(0), np.ones((4, 8), bool)
    for term, step in itertools.product(terms, {1, max(ctx.setup.training.steps, 1)}):
        problem = (
            f"--skip-no-signal would change the gradient: the {term.name} term also acts where the advantage is 0."
        )
        require("advantage" in term.inputs, problem)
        is_probed = not (vocabulary.is_asked(term.inputs) or vocabulary.models_needed(term.inputs))
        require(is_probed, "--skip-no-signal is not for a loss on logits or on another model's states.")
        shapes = {"hidden": (*mask.shape, ctx.hidden_size)} if "hidden" in term.inputs else {}
        others = {name: rng.uniform(0.1, 1, shapes.get(name, mask.shape)) for name in term.inputs}
        others = {name: -values if name.endswith("logp") else values for name, values in others.items()}
        fixed = {"mask": mask, "advantage": np.zeros(mask.shape)}
        weights = reduction_weights([term], mask, np.arange(len(mask)), mask.shape[1])
        found = _value_and_gradient(*split_terms([term], step), others, fixed, weights)
        require(not any(np.any(part) for part in jax.tree.leaves(found)), problem)


def warn_of_idle_settings(terms: Sequence[Term], ctx: Context) -> None:
    """With one update on each batch, the ratio to the old policy is 1. Name the settings that then do nothing.

    The defaults of a built-in loss are passed over, since the user expects nothing of them.
    """
    for term in terms:
        if idle := _idle_settings(term):
            logger.warning(
                "%s of the loss %s can have no effect: with one update on each batch the policy has not moved, so no "
                "clip can bind. Add --epochs 2 or --minibatches 2.",
                " and ".join(idle),
                name_of(term.loss),
            )


def _idle_settings(term: Term) -> list[str]:
    is_probed = {"hidden", "token_ids", *vocabulary.NAMES, *vocabulary.STATES}.isdisjoint(term.inputs)
    if not is_probed or not _AT_THE_START.keys() & term.inputs:
        return []
    static, usual = split_terms([term], 1)
    floats = usual[term.name]["floats"]
    chosen = [name for name in floats if name in unwrap(term.loss)[1] or not is_built_in(term.loss)]
    if not chosen:
        return []
    rng, mask = np.random.default_rng(0), np.ones((4, 8), bool)
    weights = reduction_weights([term], mask, np.arange(len(mask)), mask.shape[1])
    moved = {name: rng.uniform(0.1, 3, (len(mask), 1)) + rng.uniform(0, 1, mask.shape) for name in term.inputs}
    moved = {name: -values if name.endswith("logp") else values for name, values in moved.items() if name != "mask"}
    moved |= {"advantage": rng.normal(size=mask.shape)}
    unmoved = moved | {old: moved[new] for old, new in _AT_THE_START.items() if {old, new} <= moved.keys()}

    def matters(name: str, inputs: dict[str, Any]) -> bool:
        halved = {term.name: usual[term.name] | {"floats": floats | {name: floats[name] / 2}}}
        gradients = (_value_and_gradient(static, own, inputs, {"mask": mask}, weights)[1] for own in (usual, halved))
        return not all(jax.tree.leaves(jax.tree.map(functools.partial(np.allclose, atol=1e-7), *gradients)))

    return [name for name in chosen if not matters(name, unmoved) and ("clip" in name or matters(name, moved))]


@functools.partial(jax.jit, static_argnums=0)
def _value_and_gradient(terms: Any, hyperparameters: Any, inputs: Any, fixed: Any, weights: Any) -> Any:
    return jax.value_and_grad(lambda own: evaluate_terms(terms, hyperparameters, own | fixed, weights)[0])(inputs)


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


def check_shapes(
    terms: Sequence[Term], per_sequence: Collection[str], last_axes: Mapping[str, int] = {}, paired: bool = False
) -> None:
    """Trace the terms on made-up shapes."""
    mask = np.ones((6 if paired else 3, 5), bool)
    shapes = {name: (*mask.shape, size) for name, size in last_axes.items()} | dict.fromkeys(
        per_sequence, mask.shape[:1]
    )

    def trace(term: Term, static_terms: Any, weights: Any, hyperparameters: Any) -> Any:
        inputs = {name: jnp.zeros(shapes.get(name, mask.shape)) for name in per_token_names(term.inputs)}
        if "token_ids" in inputs and not paired:
            inputs["token_ids"] = jnp.zeros(mask.shape, jnp.int32)
        evaluate = evaluate_pair_terms if paired else evaluate_terms
        return evaluate(static_terms, hyperparameters, inputs | {"mask": jnp.asarray(mask)}, weights)

    for term in terms:
        static_terms, hyperparameters = split_terms([term], 1)
        culprit = f"reduction {name_of(term.reduction)}"
        try:
            weights = reduction_weights([term], mask, np.arange(len(mask)), mask.shape[1])
            culprit = f"loss {name_of(term.loss)}"
            jax.eval_shape(functools.partial(trace, term, static_terms, weights), hyperparameters)
        except InputError:
            raise
        except Exception as error:
            traced = isinstance(error, jax.errors.ConcretizationTypeError)
            hint = " Its arrays and floats are traced, so branch on them with jnp.where." if traced else ""
            raise InputError(f"The {culprit} fails: {describe_failure(error)}.{hint}") from error
