"""What a method on pairs needs: their batch, the reference's log-probabilities, and held-out metrics."""

import collections
import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path

import jax
import numpy as np

from jaxpo import extremes
from jaxpo.context.context import Context
from jaxpo.data import preferences
from jaxpo.data.sources import Task
from jaxpo.devices import platform
from jaxpo.methods.slots.offline import demonstrations
from jaxpo.methods.slots.reward_models import read_to_the_end
from jaxpo.metrics.statistics import clustered_mean_and_error
from jaxpo.rollout.episodes import Episode
from jaxpo.runs.procedure import Metrics
from jaxpo.training.batch import Batch, to_batch
from jaxpo.training.forward import inspect_pairs_alone
from jaxpo.training.objective import Term, split_terms
from jaxpo.training.pairs import inputs_needed, pair_results
from jaxpo.training.reference_cache import cached_logp, weights_digest

_HELD_OUT_PAIRS_AT_ONCE = 256

_pair_results = jax.jit(pair_results, static_argnums=0)


def paired(tasks: Sequence[Task], ctx: Context) -> tuple[list[Episode], Batch]:
    """The episodes of each task's chosen and rejected responses, and a batch that holds them as pairs."""
    sides = [dataclasses.replace(t, row=preferences.side(t.row, name)) for t in tasks for name in preferences.SIDES]
    episodes = demonstrations(sides, ctx)
    rows = [read_to_the_end(episode) for episode in episodes] if ctx.setup.head == "reward" else episodes
    return episodes, dataclasses.replace(to_batch(rows), paired=True)


def held_out_pairs(
    terms: Sequence[Term], tasks: Sequence[Task], ctx: Context, with_reference: Callable[[Batch], Batch] | None = None
) -> Metrics:
    """The mean of a loss on pairs, and of its metrics. Pairs of one prompt are alike, so errors are over prompts.

    `with_reference` adds the column `ref_logp` to a batch. By default the starting model gives it, if a term asks.
    """
    static_terms, hyperparameters = split_terms(terms, ctx.step)
    results, prompts = collections.defaultdict[str, list[float]](list), list[tuple[int, ...]]()
    peaks = collections.defaultdict(list)
    for start in range(0, len(tasks), _HELD_OUT_PAIRS_AT_ONCE):
        _, batch = paired(tasks[start : start + _HELD_OUT_PAIRS_AT_ONCE], ctx)
        if with_reference is not None:
            batch = with_reference(batch)
        elif "ref_logp" in inputs_needed(terms):
            batch = batch.with_columns(ref_logp=inspect_pairs_alone(ctx.models["ref"], batch, "logp"))
        name = "value" if ctx.setup.head == "reward" else "logp"
        # As the reference is computed, so that a model that has not trained ties with it exactly.
        inputs = {**batch.columns, "mask": batch.mask, name: inspect_pairs_alone(ctx.models["policy"], batch, name)}
        for metric, values in _pair_results(static_terms, hyperparameters, inputs).items():
            if extremes.is_extreme(values):
                peaks[metric].append(extremes.over(values, np.ones(len(values.values), bool)))
            else:
                results[metric] += np.asarray(values).tolist()
        prompts += batch.prompts[::2]
    metrics = {name: extremes.of_all(found) for name, found in peaks.items()}
    for name, found in results.items():
        metrics |= clustered_mean_and_error(name, found, prompts, may_be_rate=name == "accuracy")
    return metrics


def reference_digest(ctx: Context) -> str:
    """In a prepare slot's `init`: a digest of the starting weights, for `with_cached_ref_logp`.

    It is taken from the learner before that trains, so a run that finds every pair on disk never loads the reference.
    """
    return weights_digest(ctx.models["policy"])


def with_cached_ref_logp(batch: Batch, digest: str, ctx: Context, cache: str | None = None) -> Batch:
    """The paired batch with `ref_logp`. `cache` is a folder to keep it in, or `none`; by default ~/.cache/jaxpo."""
    folder: Path | None = Path(cache).expanduser() if cache else platform.default_reference_cache()
    if cache == "none":
        folder = None
    if ctx.reference is not None:
        return batch.with_columns(ref_logp=inspect_pairs_alone(ctx.models["ref"], batch, "logp"))
    logp = cached_logp(folder, digest, ctx.setup.architecture, lambda: ctx.models["ref"], batch)
    if ctx.evaluating:
        return batch.with_columns(ref_logp=logp)
    # Before the first update the policy is the reference, and the update's own pass then gives an exact tie.
    is_reference = ctx.step <= 1 and ctx.learner is not None and ctx.learner.updates == 0
    return batch.with_columns(ref_logp=logp, is_reference=np.full(len(batch.mask), float(is_reference)))
