"""Kahneman-Tversky Optimization (arXiv 2402.01306): learning from responses that are each labelled good or bad."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from jaxpo import Batch, Context, Episode, Method, Metrics, Sampling, Task, Term, data, inputs_needed, losses
from jaxpo.errors import require
from jaxpo.methods import as_slot, held_out_auc, labelled, minimize, offline, previews, with_eval_reward
from jaxpo.rewards import RewardSpec
from jaxpo.usercode import Function


def kto(
    *, loss: Function = losses.kto, reward: RewardSpec | None = None, max_new_tokens: int = Sampling.max_new_tokens
) -> Method:
    """Raise completions whose label is true and lower the others. A pair counts as one of each.

    Args:
        loss: The loss of each completion.
        reward: Score greedy answers to the held-out prompts with this. It is logged and never trained on.
        max_new_tokens: The most tokens in those answers.
    """
    terms = [Term("kto", loss)]
    has_baseline = "kl_baseline" in inputs_needed(terms)

    def init(ctx: Context) -> None:
        alone = "KTO's baseline gives each prompt another row's completion, so it needs a --batch-size of 2 or more."
        require(ctx.training.batch_size >= 2 or not has_baseline, alone)
        return update.init(ctx)

    def prepare(tasks: Sequence[Task], ctx: Context) -> tuple[list[Episode], Batch]:
        episodes, batch = labelled(tasks, ctx)
        return episodes, batch.with_columns(kl_baseline=_baseline(batch, ctx)) if has_baseline else batch

    def evaluate(state: None, tasks: Sequence[Task], ctx: Context) -> tuple[list[Episode], Metrics]:
        batch = prepare(tasks, ctx)[1]
        batch = batch.with_columns(ref_logp=ctx.inspect(batch, model="ref"))
        metrics = {"loss": ctx.loss(batch, terms)}
        return previews(tasks, ctx), metrics | held_out_auc(batch, ctx)

    update = minimize(*terms)
    slot = dataclasses.replace(as_slot(prepare), columns=("label", "kl_baseline"))
    method = offline(slot, dataclasses.replace(update, init=init), evaluate, data.labelled_rows())
    return with_eval_reward(method, reward, max_new_tokens)


def _baseline(batch: Batch, ctx: Context) -> np.ndarray:
    """The mean log-ratio to the reference of completions after another row's prompt, but at least 0, for every row."""
    groups = list(dict.fromkeys(batch.group.tolist()))
    prompts = dict(zip(batch.group.tolist(), batch.prompts, strict=True))
    other = {group: prompts[following] for group, following in zip(groups, groups[1:] + groups[:1], strict=True)}
    mismatched = dataclasses.replace(batch, prompts=tuple(other[group] for group in batch.group.tolist()))
    log_ratio = np.where(batch.mask, ctx.inspect(mismatched) - ctx.inspect(mismatched, model="ref"), 0).sum(axis=1)
    return np.full(len(log_ratio), max(log_ratio.mean(), 0))
