"""Learning from pairs: a policy by DPO (arXiv 2305.18290) and its relatives, or a Bradley-Terry reward model."""

import collections
import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path

import jax
import numpy as np

from jaxpo import losses, platform
from jaxpo.data import preferences
from jaxpo.data.sources import Task
from jaxpo.errors import require
from jaxpo.methods.offline import demonstrations, offline, previews, watched
from jaxpo.methods.reward_models import read_to_the_end
from jaxpo.methods.slots import as_slot
from jaxpo.methods.update import minimize
from jaxpo.rewards.scoring import RewardSpec
from jaxpo.rollout.episodes import Episode
from jaxpo.rollout.generate import Sampling
from jaxpo.training.batch import Batch, to_batch
from jaxpo.training.context import Context
from jaxpo.training.evaluation import clustered_mean_and_error
from jaxpo.training.language import inspect_pairs_alone
from jaxpo.training.method import Method, Metrics, Slot
from jaxpo.training.objective import Term, split_terms
from jaxpo.training.pairs import needs, pair_results
from jaxpo.training.reference_cache import cached_logp, weights_digest
from jaxpo.usercode import Function, name_of

_HELD_OUT_PAIRS_AT_ONCE = 256

_pair_results = jax.jit(pair_results, static_argnums=0)


def dpo(
    *,
    loss: Function = losses.dpo,
    reference_cache: str | None = None,
    reward: RewardSpec | None = None,
    max_new_tokens: int = Sampling.max_new_tokens,
) -> Method:
    """Prefer each pair's chosen response to its rejected one: DPO, or by --loss IPO, hinge, SimPO or ORPO.

    Args:
        loss: The loss of each pair.
        reference_cache: The folder for the starting model's log-probabilities, or none. By default ~/.cache/jaxpo.
        reward: Score greedy answers to the held-out prompts with this. It is logged and never trained on.
        max_new_tokens: The most tokens in those answers.
    """
    terms = [Term("preference", loss)]
    has_reference = "ref_logp" in needs(terms)
    unused = f"--reference-cache is given, but the loss {name_of(loss)} uses no reference model."
    require(has_reference or reference_cache is None, unused)

    def init(ctx: Context) -> str | None:
        # Taken from the learner before it trains, so a run that finds every pair on disk never loads the reference.
        return weights_digest(ctx.models["policy"]) if has_reference else None

    def with_reference(digest: str | None, batch: Batch, ctx: Context) -> Batch:
        if digest is None:
            return batch
        folder = Path(reference_cache).expanduser() if reference_cache else platform.default_reference_cache()
        kept_in = None if reference_cache == "none" else folder
        logp = cached_logp(kept_in, digest, ctx.resources.architecture, lambda: ctx.models["ref"], batch)
        return batch.with_columns(ref_logp=logp)

    def prepare(digest: str | None, tasks: Sequence[Task], ctx: Context) -> tuple[str | None, tuple, Metrics]:
        episodes, batch = paired(tasks, ctx)
        is_reference = ctx.step <= 1 and ctx.learner is not None and ctx.learner.updates == 0
        batch = batch.with_columns(is_reference=np.full(len(batch.mask), float(is_reference)))
        return digest, (episodes, with_reference(digest, batch, ctx)), {}

    def evaluate(digest: str | None, tasks: Sequence[Task], ctx: Context) -> tuple[list[Episode], Metrics]:
        metrics = held_out_pairs(terms, tasks, ctx, lambda batch: with_reference(digest, batch, ctx))
        return previews(preferences.one_row_each(tasks), ctx), metrics

    method = offline(Slot(init, prepare), minimize(*terms, paired=True), evaluate, preferences.pairs())
    return watched(method, reward, max_new_tokens)


def reward_model(*, loss: Function = losses.bradley_terry) -> Method:
    """Train a head, and the model under it, to score chosen responses above rejected ones. The run is a --reward.

    Args:
        loss: The loss of each pair, from chosen_score and rejected_score.
    """
    terms = [Term("preference", loss)]

    def evaluate(state: None, tasks: Sequence[Task], ctx: Context) -> tuple[list[Episode], Metrics]:
        return [], held_out_pairs(terms, tasks, ctx)

    return offline(as_slot(paired), minimize(*terms, paired=True), evaluate, preferences.pairs(), head="reward")


def paired(tasks: Sequence[Task], ctx: Context) -> tuple[list[Episode], Batch]:
    """Two rows for each task, which share its prompt."""
    sides = [dataclasses.replace(t, row=preferences.side(t.row, name)) for t in tasks for name in preferences.SIDES]
    episodes = demonstrations(sides, ctx)
    rows = [read_to_the_end(episode) for episode in episodes] if ctx.resources.head == "reward" else episodes
    return episodes, dataclasses.replace(to_batch(rows), paired=True)


def held_out_pairs(
    terms: Sequence[Term], tasks: Sequence[Task], ctx: Context, with_reference: Callable[[Batch], Batch] = lambda b: b
) -> Metrics:
    """The mean of the loss and of each metric. Pairs of one prompt are alike, so the errors are over prompts."""
    formulas, numbers = split_terms(terms, ctx.step)
    results, prompts = collections.defaultdict[str, list[float]](list), list[tuple[int, ...]]()
    for start in range(0, len(tasks), _HELD_OUT_PAIRS_AT_ONCE):
        batch = with_reference(paired(tasks[start : start + _HELD_OUT_PAIRS_AT_ONCE], ctx)[1])
        name = "value" if ctx.resources.head == "reward" else "logp"
        # As the reference is computed, so that a model that has not trained ties with it exactly.
        inputs = {**batch.columns, "mask": batch.mask, name: inspect_pairs_alone(ctx.models["policy"], batch, name)}
        for metric, values in _pair_results(formulas, numbers, inputs).items():
            results[metric] += np.asarray(values).tolist()
        prompts += batch.prompts[::2]
    return {k: v for name in results for k, v in clustered_mean_and_error(name, results[name], prompts).items()}
