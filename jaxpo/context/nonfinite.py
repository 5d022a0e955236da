"""Updates whose loss or gradient is not finite: which term and row cause them, and when they end the run."""

import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxpo.context.context import Context
from jaxpo.errors import require
from jaxpo.models.architecture import Model
from jaxpo.training import forward, vocabulary
from jaxpo.training.batch import Batch
from jaxpo.training.objective import Term, evaluate_terms, reduction_weights, split_terms
from jaxpo.training.pairs import evaluate_pair_terms, inputs_needed
from jaxpo.training.step import Learner
from jaxpo.usercode import name_of

_MOST_IN_A_ROW, _MOST_AT_THE_END = 10, 2

logger = logging.getLogger("jaxpo")


def require_finite(learner: Learner, step: int, is_last: bool, cause: Callable[[], str] = lambda: "") -> None:
    """Warn of an update that was skipped. Stop after many in a row, or if the run would end on them."""
    if not (streak := learner.nonfinite_streak):
        return
    ends_on_them = is_last and (streak > _MOST_AT_THE_END or learner.updates == 0)
    is_fatal = streak >= _MOST_IN_A_ROW or ends_on_them
    about = cause() if is_fatal or streak == 1 else ""
    require(
        not is_fatal,
        f"The loss or its gradient was not finite {streak} times in a row; none of those updates was applied.{about} "
        "Look in the loss for a log, a root or a division at 0, or lower --lr.",
    )
    logger.warning("Step %d: the loss or its gradient is not finite, so the update was skipped.%s", step, about)


def culprit(learner: Learner, batch: Batch, terms: Sequence[Term], ctx: Context, others: Mapping[str, Model]) -> str:
    """A sentence that names the first term and row to fail, when each is tried alone."""
    model, size = ctx.setup.policy(learner), ctx.setup.training.micro_batch_size
    names = sorted({"logp", *inputs_needed(terms)}.intersection(forward.model_names(model.architecture)))
    places = {task.id: task.place for task in (*ctx.tasks, *(episode.task for episode in ctx.scored))}
    found = forward.inspect_batch(model, batch, names, size)
    fixed = {"old_logp": found["logp"], **batch.columns, "mask": batch.mask, "token_ids": batch.tokens}
    height = 2 if batch.paired else 1
    for start in range(0, len(batch.mask), height):
        rows = slice(start, start + height)
        place = places.get(int(batch.group[start]), f"row {start + 1} of the batch")
        outputs = {name: values[rows] for name, values in found.items()}
        if not _is_finite(outputs):
            return f" The model's own output is not finite on {place}."
        for term in terms:
            if vocabulary.is_asked(term.inputs) or vocabulary.models_needed(term.inputs):
                row = batch.take(np.arange(start, start + height))
                result = forward.evaluate_loss(model, row, [term], ctx.step, size, others, with_gradient=True)
            else:
                given = {name: fixed[name][rows] for name in {"mask", *inputs_needed([term])} - found.keys()}
                weights = reduction_weights([term], batch.mask[rows], batch.group[rows], batch.max_new_tokens)
                static_terms, hyperparameters = split_terms([term], ctx.step)
                result = _value_and_gradient(static_terms, batch.paired, hyperparameters, outputs, given, weights)
            if not _is_finite(result):
                return f" The {term.name} term, {name_of(term.loss)}, fails on {place}."
    return " Every term is finite on every row, so the gradient overflows inside the model."


def _is_finite(arrays: Any) -> bool:
    return all(np.isfinite(np.asarray(array, np.float32)).all() for array in jax.tree.leaves(arrays))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _value_and_gradient(
    static_terms: Any, paired: bool, hyperparameters: Any, outputs: Any, given: Any, weights: Any
) -> Any:
    evaluate = evaluate_pair_terms if paired else evaluate_terms
    return jax.value_and_grad(lambda own: evaluate(static_terms, hyperparameters, given | own, weights)[0])(outputs)
