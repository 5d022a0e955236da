"""The standard update slot: optimizer steps on an objective, over epochs and minibatches."""

import collections
import dataclasses
import functools
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxpo import advantages, extremes, losses, reductions
from jaxpo.context.checks import check_skippable, check_terms, warn_of_idle_settings
from jaxpo.context.context import Context
from jaxpo.context.method import Slot
from jaxpo.context.nonfinite import culprit, require_finite
from jaxpo.devices import meter
from jaxpo.errors import require, require_at_least
from jaxpo.models.architecture import Model
from jaxpo.runs.procedure import Metrics
from jaxpo.training import forward, memory, skipping, vocabulary
from jaxpo.training.batch import Batch
from jaxpo.training.objective import Term
from jaxpo.training.packing import real_lengths
from jaxpo.training.pairs import inputs_needed
from jaxpo.training.step import Learner, train_step
from jaxpo.usercode import Function, at_step

_TOKENIZER_PROBE = "Twelve quick zebras:\n 3.14159 + naïve = 語"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Update:
    """The settings of a policy-gradient update. As a recipe's parameter, it gives the recipe these flags.

    Attributes:
        loss: The policy loss.
        reduction: How the loss is averaged over tokens.
        kl: The weight of the KL penalty against the starting model, or file.py:function for its weight at each
            step. At 0 that model is not kept.
        kl_estimator: The form of that penalty.
        entropy: The weight of a bonus for the policy's entropy, or a function of the step.
        importance_cap: Weigh each token by the trainer's probability over the sampler's, cut off at this.
        teacher: The model that gives a loss teacher_logp, teacher_logits and the like. It must share the tokenizer.
        epochs: Passes over each batch.
        minibatches: Optimizer steps in each pass.
        skip_no_signal: Leave out completions whose advantage is 0, as in a tied group. By default that is done
            wherever the loss, its gradient and its metrics stay the same.
    """

    loss: Function = losses.grpo
    reduction: Function = reductions.token_mean
    kl: float | Function = 0.0
    kl_estimator: Function = losses.kl_k3
    entropy: float | Function = 0.0
    importance_cap: float | None = None
    teacher: str | None = None
    epochs: int = 1
    minibatches: int = 1
    skip_no_signal: bool | None = None

    def slot(self, *more: Term) -> Slot:
        """The update slot, with any further terms in its objective."""
        require_at_least(0, kl=at_step(self.kl, 1, "--kl"), entropy=at_step(self.entropy, 1, "--entropy"))
        require_at_least(1, importance_cap=self.importance_cap)
        require(self.kl or self.kl_estimator is losses.kl_k3, "--kl-estimator needs a --kl above 0.")
        cap = self.importance_cap
        factor = None if cap is None else functools.partial(advantages.truncated_importance, cap=cap)
        penalties = [("kl", self.kl_estimator, self.kl), ("entropy", losses.entropy_bonus, self.entropy)]
        return minimize(
            Term("policy", self.loss, reduction=self.reduction, factor=factor),
            *(Term(name, loss, weight, self.reduction) for name, loss, weight in penalties if weight),
            *more,
            epochs=self.epochs,
            minibatches=self.minibatches,
            teacher=self.teacher,
            skip_no_signal=self.skip_no_signal,
        )


def policy_gradient(loss: Function = losses.grpo, **settings: Any) -> Slot:
    """Update: a policy loss and its penalties. `settings` are the fields of `Update`, such as `kl`."""
    return Update(loss=loss, **settings).slot()


def minimize(
    *terms: Term,
    epochs: int = 1,
    minibatches: int = 1,
    teacher: str | None = None,
    paired: bool = False,
    skip_no_signal: bool | None = None,
) -> Slot:
    """Update: `epochs` passes over the batch, each in `minibatches` optimizer steps on whole groups.

    With `paired`, the terms are losses on pairs, and the batch holds each pair as two rows.
    """
    require_at_least(1, epochs=epochs, minibatches=minibatches)
    require(len({term.name for term in terms}) == len(terms) > 0, "An objective needs terms with different names.")
    require(
        teacher is None or not inputs_needed(terms).isdisjoint(vocabulary.OF_TEACHER),
        "--teacher is given, but no loss asks for teacher_logp, or for its logits or states.",
    )

    def init(ctx: Context, updates: int = epochs * minibatches) -> None:
        size = ctx.training.batch_size
        require(minibatches <= size, f"--minibatches {minibatches} cannot split a --batch-size of {size}.")
        check_terms(terms, ctx, paired, teacher)
        if updates == 1 and ctx.is_online and not ctx.replays:
            warn_of_idle_settings(terms, ctx)
        require(
            not ctx.training.sampler_devices or terms[0].factor or "sampler_logp" in terms[0].inputs,
            "With --sampler-devices each batch comes from the weights of the step before, and the loss must correct "
            "for that. Add --importance-cap 2, or write a loss that asks for sampler_logp.",
        )
        if skip_no_signal:
            check_skippable(terms, ctx)
        if teacher is not None:
            require_same_tokenizer(ctx, ctx.frozen(teacher), f"--teacher {teacher}")

    def step(state: None, batch: Batch, ctx: Context) -> tuple[None, Learner, Metrics]:
        assert ctx.learner is not None
        learner, active = ctx.learner, terms[:1] if ctx.main_term_only else terms
        wants_old = "old_logp" in inputs_needed(active)
        require(
            not wants_old or "old_logp" in batch.columns or batch.fresh_at is not None,
            "This batch did not come from the credit slot, so the policy that made it is unknown. Give it an old_logp: "
            "with_old_logp(batch, ctx) if the policy has not been updated since, or else its sampler_logp.",
        )
        batch, is_stale = batch.without_copies(), batch.fresh_at != learner.updates or _replayed(batch, ctx).any()
        skips = "advantage" in batch.columns and skip_no_signal is not False
        skips = skips and (skip_no_signal or skipping.needs_advantage(active, batch, ctx.hidden_size))
        if wants_old and (epochs * minibatches > 1 or is_stale):
            computed = batch.mask & skipping.has_advantage(batch)[:, None] if skips else batch.mask
            recorded = with_old_logp(dataclasses.replace(batch, mask=computed), ctx)
            batch = dataclasses.replace(recorded, mask=batch.mask)
        batch = with_ref_logp(batch, active, ctx)
        if teacher is not None and "teacher_logp" in inputs_needed(active) - batch.columns.keys():
            batch = batch.with_columns(teacher_logp=ctx.frozen(teacher).inspect(batch))
        history, others = [], ctx.other_models(active, teacher)
        for part in _minibatches(batch, epochs, minibatches, ctx):
            learner, metrics = _optimizer_step(learner, part, active, ctx, skips, others)
            history.append((int(part.mask.sum()), metrics))
        return state, learner, _combined(history)

    return Slot(init, step, main_inputs=terms[0].inputs)


def with_old_logp(batch: Batch, ctx: Context) -> Batch:
    """The batch with `old_logp` recorded. A wrapper calls this before any update, or to keep the batch."""
    if "old_logp" in batch.columns:
        return batch
    require(
        ctx.learner is not None and batch.fresh_at in (None, ctx.learner.updates),
        "The policy has been updated since this batch was made, so its old_logp is lost. "
        "Call with_old_logp(batch, ctx) before the first update of the step.",
    )
    is_replayed = _replayed(batch, ctx)[:, None]
    if not is_replayed.any():
        return batch.with_columns(old_logp=ctx.inspect(batch))
    fresh = ctx.inspect(dataclasses.replace(batch, mask=batch.mask & ~is_replayed))
    return batch.with_columns(old_logp=np.where(is_replayed, batch.columns["sampler_logp"], fresh))


def _replayed(batch: Batch, ctx: Context) -> np.ndarray:
    """The rows that an earlier step sampled. Of the policy that made them, only the sampler's record remains."""
    if batch.step is None or "sampler_logp" not in batch.columns:
        return np.zeros(len(batch.mask), bool)
    return (batch.step > 0) & (batch.step < ctx.step)


def with_ref_logp(batch: Batch, terms: Sequence[Term], ctx: Context) -> Batch:
    """The reference model runs, and loads, only if a loss asks for it."""
    if "ref_logp" in batch.columns or "ref_logp" not in inputs_needed(terms):
        return batch
    return batch.with_columns(ref_logp=ctx.inspect(batch, model="ref"))


def require_same_tokenizer(ctx: Context, other: Context, named: str) -> None:
    """The other model scores the policy's token ids, so they must mean the same to it."""
    ids = range(0, ctx.tokenizer.vocab_size, ctx.tokenizer.vocab_size // 200 + 1)
    ours, theirs = (
        (t.vocab_size, t.encode(_TOKENIZER_PROBE, start=True), t.decode(ids)) for t in (ctx.tokenizer, other.tokenizer)
    )
    require(ours == theirs, f"{named} has another tokenizer than --model, so it cannot score that model's tokens.")


def _minibatches(batch: Batch, epochs: int, minibatches: int, ctx: Context) -> Iterator[Batch]:
    groups = np.unique(batch.group)
    for epoch in range(epochs):
        if minibatches == 1:
            yield batch
            continue
        order = np.asarray(jax.random.permutation(jax.random.fold_in(ctx.key, epoch), len(groups)))
        for chosen in np.array_split(groups[order], min(minibatches, len(groups))):
            yield batch.take(np.flatnonzero(np.isin(batch.group, chosen)))


@meter.phase("update")
@memory.explained("update")
def _optimizer_step(
    learner: Learner, batch: Batch, terms: Sequence[Term], ctx: Context, skips: bool, others: Mapping[str, Model]
) -> tuple[Learner, Metrics]:
    setup, training, architecture = ctx.setup, ctx.training, ctx.setup.architecture
    lengths, skipped = real_lengths(batch), Metrics()
    if skips:
        lengths *= skipping.has_advantage(batch)
        skipped["skipped_tokens"] = float(batch.mask[lengths == 0].sum() / max(batch.mask.sum(), 1))
    recording, ctx.journal.recording = ctx.journal.recording, None
    if recording is not None and not recording.is_of(setup.policy(learner)):
        recording = None
    size, frozen = training.micro_batch_size, setup.load_frozen_params()
    prepared = forward.prepare_loss(architecture, batch, terms, ctx.step, size, frozen, lengths, recording, others)
    del recording
    settings = training.optimizer.hyperparameters(ctx.step, training.steps, trains_head="value" in inputs_needed(terms))

    def encode_next_rows() -> None:
        if training.sampler_devices is None:  # or another thread is reading them already
            setup.encode_ahead(ctx.at(ctx.step + 1).tasks)

    learner, metrics = train_step(
        learner,
        *prepared,
        training.optimizer.optimizer,
        settings,
        has_signal=bool(batch.mask.any()),
        on_dispatch=encode_next_rows,
    )
    is_last = setup.is_last(ctx.step, ctx.journal.sampled_tokens)
    require_finite(learner, ctx.step, is_last, lambda: culprit(learner, batch, terms, ctx, others))
    return learner, metrics | skipped | training.optimizer.metrics(ctx.step, training.steps)


def _combined(history: Sequence[tuple[int, Mapping[str, Any]]]) -> Metrics:
    """The metrics of a step's updates, each weighted by the tokens that it trained on."""
    values, weights = collections.defaultdict(list), collections.defaultdict(list)
    peaks, is_empty = collections.defaultdict(list), not any(tokens for tokens, _ in history)
    for tokens, metrics in history:
        computed = 1 - metrics.get("skipped_tokens", 0)
        for name, value in metrics.items():
            share = computed if skipping.is_diagnostic(name) else 1  # of the tokens, over which it is a mean
            if extremes.is_extreme(value):
                peaks[name].append(value)
            elif share > 0:
                values[name].append(value / share)
                weights[name].append(share * (1 if is_empty else tokens))
    combined = {name: statistics.fmean(values[name], weights[name]) for name in values if any(weights[name])}
    skipped = sum(int(metrics["nonfinite_updates"]) for _, metrics in history)
    combined |= {name: extremes.of_all(found) for name, found in peaks.items()}
    return (
        combined
        | {name: value for name, value in history[-1][1].items() if name == "lr"}
        | {"nonfinite_updates": skipped}
    )
