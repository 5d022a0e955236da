"""The standard update slot: optimizer steps on an objective, over epochs and minibatches."""

import collections
import itertools
import logging
from collections.abc import Iterator, Sequence

import jax
import numpy as np

from jaxpo import losses, reductions
from jaxpo.data import rows
from jaxpo.errors import require, require_at_least
from jaxpo.training import language
from jaxpo.training.batch import TRAINER_NAMES, Batch, is_number
from jaxpo.training.context import Context
from jaxpo.training.method import Metrics, Slot
from jaxpo.training.objective import Term, check_names, check_shapes
from jaxpo.training.step import Learner, train_step
from jaxpo.usercode import Function, inputs_of

_MAX_NONFINITE_STREAK = 10

logger = logging.getLogger("jaxpo")


def policy_gradient(
    loss: Function = losses.grpo,
    *,
    reduction: Function = reductions.token_mean,
    kl: float = 0.0,
    epochs: int = 1,
    minibatches: int = 1,
) -> Slot:
    """Update: a policy loss, plus `kl` times the k3 penalty against the starting model."""
    require_at_least(0, kl=kl)
    terms = [Term("policy", loss, reduction=reduction)]
    if kl:
        terms.append(Term("kl", losses.kl_k3, kl, reduction))
    return minimize(*terms, epochs=epochs, minibatches=minibatches)


def minimize(*terms: Term, epochs: int = 1, minibatches: int = 1) -> Slot:
    """Update: `epochs` passes over the batch, each in `minibatches` optimizer steps on whole groups."""
    require_at_least(1, epochs=epochs, minibatches=minibatches)
    require(len({term.name for term in terms}) == len(terms) > 0, "An objective needs terms with different names.")
    needs = {name for term in terms for name in inputs_of(term.loss)}

    def init(ctx: Context) -> None:
        size = ctx.resources.training.batch_size
        require(minibatches <= size, f"--minibatches {minibatches} cannot split a --batch-size of {size}.")
        _check_terms(terms, ctx)

    def step(state: None, batch: Batch, ctx: Context) -> tuple[None, Learner, Metrics]:
        assert ctx.learner is not None
        learner = ctx.learner
        require(
            "old_logp" not in needs or "old_logp" in batch.columns or batch.fresh_at is not None,
            "This batch did not come from the credit slot, so the policy that made it is unknown. Give it an old_logp: "
            "with_old_logp(batch, ctx) if the policy has not been updated since, or else its sampler_logp.",
        )
        is_stale = batch.fresh_at != learner.updates
        if "old_logp" in needs and (epochs * minibatches > 1 or is_stale):
            batch = with_old_logp(batch, ctx)
        batch = with_ref_logp(batch, terms, ctx)
        history = []
        for part in _minibatches(batch, epochs, minibatches, ctx):
            learner, metrics = _optimizer_step(learner, part, terms, ctx)
            history.append((int(part.mask.sum()), metrics))
        return state, learner, _combined(history)

    return Slot(init, step)


def with_old_logp(batch: Batch, ctx: Context) -> Batch:
    """The batch with `old_logp` recorded. A wrapper calls this before any update, or to keep the batch."""
    if "old_logp" in batch.columns:
        return batch
    require(
        ctx.learner is not None and batch.fresh_at in (None, ctx.learner.updates),
        "The policy has been updated since this batch was made, so its old_logp is lost. "
        "Call with_old_logp(batch, ctx) before the first update of the step.",
    )
    return batch.with_columns(old_logp=ctx.inspect(batch))


def with_ref_logp(batch: Batch, terms: Sequence[Term], ctx: Context) -> Batch:
    """The reference model runs, and loads, only if a loss asks for it."""
    if "ref_logp" in batch.columns or not any("ref_logp" in inputs_of(term.loss) for term in terms):
        return batch
    return batch.with_columns(ref_logp=ctx.inspect(batch, model="ref"))


def _check_terms(terms: Sequence[Term], ctx: Context) -> None:
    provided = list(dict.fromkeys([*(name for name in TRAINER_NAMES if name != "sampler_logp"), *ctx.columns]))
    # An online method's held-out rows reach only the rewards; a method that does not sample evaluates its loss.
    splits = [ctx.resources.rows["train"]] if "sampler_logp" in ctx.columns else ctx.resources.rows.values()
    tasks = list(itertools.chain(*splits))
    numeric = {name for task in tasks for name, value in task.row.items() if is_number(value)}
    from_data = sorted(numeric - {*provided, *TRAINER_NAMES})
    for term in terms:
        for name in set(inputs_of(term.loss)) - set(provided):
            for task in tasks if name in numeric or name in tasks[0].row else ():
                with rows.located(task):
                    value = rows.column(task.row, name, "the loss")
                    require(is_number(value), f"the loss needs a number in column {name!r}, not {value!r:.40}.")
        check_names(term, provided + from_data)
    wants_hidden = any("hidden" in inputs_of(term.loss) for term in terms)
    check_shapes(terms, [*from_data, "reward"], ctx.resources.origin.config.hidden_size if wants_hidden else 0)


def _minibatches(batch: Batch, epochs: int, minibatches: int, ctx: Context) -> Iterator[Batch]:
    groups = np.unique(batch.group)
    for epoch in range(epochs):
        if minibatches == 1:
            yield batch
            continue
        order = np.asarray(jax.random.permutation(jax.random.fold_in(ctx.key, epoch), len(groups)))
        for chosen in np.array_split(groups[order], min(minibatches, len(groups))):
            yield batch.take(np.flatnonzero(np.isin(batch.group, chosen)))


def _optimizer_step(learner: Learner, batch: Batch, terms: Sequence[Term], ctx: Context) -> tuple[Learner, Metrics]:
    training = ctx.resources.training
    prepared = language.prepare_loss(ctx.resources.architecture, batch, terms, ctx.step, training.micro_batch_size)
    numbers = training.optimizer.numbers(ctx.step, training.steps)
    has_signal = bool(batch.mask.any())
    learner, metrics = train_step(learner, *prepared, training.optimizer.optimizer, numbers, has_signal=has_signal)
    if learner.nonfinite_streak:
        logger.warning("Step %d: the loss or its gradient is not finite, so the update was skipped.", ctx.step)
    require(
        learner.nonfinite_streak < _MAX_NONFINITE_STREAK,
        f"The loss or its gradient was not finite {_MAX_NONFINITE_STREAK} times in a row; none of those updates was "
        "applied. Look in the loss for a log, a root or a division at 0, or lower --lr.",
    )
    return learner, metrics | {"lr": training.optimizer.learning_rate(ctx.step, training.steps)}


def _combined(history: Sequence[tuple[int, Metrics]]) -> Metrics:
    """The metrics of a step's updates, each weighted by the tokens that it trained on."""
    total = sum(tokens for tokens, _ in history)
    combined: Metrics = collections.defaultdict(float)
    for tokens, metrics in history:
        for name, value in metrics.items():
            combined[name] += value * (tokens / total if total else 1 / len(history))
    skipped = sum(int(metrics["nonfinite_updates"]) for _, metrics in history)
    return dict(combined) | {"lr": history[-1][1]["lr"], "nonfinite_updates": skipped}
