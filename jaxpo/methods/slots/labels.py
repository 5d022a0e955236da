"""What a method on labelled responses needs: their batch, and a held-out metric."""

from collections.abc import Sequence

import numpy as np

from jaxpo.context.context import Context
from jaxpo.data.preferences import one_row_each
from jaxpo.data.sources import Task
from jaxpo.methods.slots.offline import demonstrations
from jaxpo.metrics.statistics import concordance
from jaxpo.rollout.episodes import Episode
from jaxpo.runs.procedure import Metrics
from jaxpo.training.batch import Batch, to_batch


def labelled(tasks: Sequence[Task], ctx: Context) -> tuple[list[Episode], Batch]:
    """The episode of each labelled response, and a batch with their `label`. A pair counts as one of each label."""
    episodes = demonstrations(one_row_each(tasks), ctx)
    return episodes, to_batch(episodes)


def held_out_auc(batch: Batch, ctx: Context) -> Metrics:
    """The chance that a good response has a higher log-ratio to the starting model than a bad one."""
    if "ref_logp" not in batch.columns:
        batch = batch.with_columns(ref_logp=ctx.inspect(batch, model="ref"))
    log_ratio = np.where(batch.mask, ctx.inspect(batch) - batch.columns["ref_logp"], 0).sum(axis=1)
    area = concordance(log_ratio.tolist(), batch.columns["label"].tolist())
    return {} if area is None else {"auc": area}
