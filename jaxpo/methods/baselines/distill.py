"""On-policy distillation (arXiv 2306.13649): the student samples, and a teacher grades every token."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from jaxpo import Context, Episode, Method, Metrics, Sampling, State, Task, losses, to_batch
from jaxpo.errors import require
from jaxpo.methods import Update, online, rollouts
from jaxpo.metrics import mean_and_error
from jaxpo.rewards import RewardSpec


def distill(
    *,
    reward: RewardSpec | None = None,
    group_size: int = 4,
    update: Update = Update(loss=losses.distill),
    sampling: Sampling = Sampling(),
    eval_temperature: float = 0.0,
) -> Method:
    """Lower the KL divergence from a --teacher, on the student's own samples.

    Args:
        reward: What to measure, in training and on held-out rows. It is never trained on.
    """
    teacher = update.teacher
    require(teacher, "train distill needs --teacher.")
    method = online(
        collect=rollouts(group_size),
        score=None,
        credit=lambda episodes, ctx: to_batch(episodes, ctx.sampling.max_new_tokens),
        update=update.slot(),
        sampling=sampling,
        eval_temperature=eval_temperature,
        verifier=reward,
    )

    def evaluate(state: State, tasks: Sequence[Task], ctx: Context) -> tuple[list[Episode], Metrics]:
        """`teacher_kl` is that of whole completions, estimated from one sample of each."""
        episodes, metrics = method.evaluate(state, tasks, ctx)
        ctx = ctx.replace(learner=state.learner, sampling=sampling)
        batch = to_batch(ctx.sample_held_out(tasks, 1, sampling.temperature), sampling.max_new_tokens)
        gaps = np.where(batch.mask, batch.columns["sampler_logp"] - ctx.frozen(str(teacher)).inspect(batch), 0)
        return episodes, metrics | mean_and_error("teacher_kl", gaps.sum(axis=1).tolist(), may_be_rate=False)

    return dataclasses.replace(method, evaluate=evaluate)
