"""Rejection-sampling fine-tuning (arXiv 2308.01825), with new samples at every step."""

import dataclasses
from collections.abc import Sequence

from jaxpo import Batch, Context, Episode, Method, Metrics, Sampling, Slot, advantages, by_group, losses, to_batch
from jaxpo.errors import require, require_at_least
from jaxpo.methods import Update, online, require_groups, rewards, rollouts
from jaxpo.rewards import RewardSpec


def rft(
    *,
    reward: RewardSpec,
    keep_best: int = 1,
    min_reward: float | None = None,
    group_size: int = 8,
    update: Update = Update(loss=losses.sft),
    sampling: Sampling = Sampling(),
    eval_temperature: float = 0.0,
) -> Method:
    """Sample a group of completions for each prompt, and imitate the best of them.

    Args:
        keep_best: The most completions to imitate from each group.
        min_reward: Imitate only those that reach this. By default, only those that beat their group's worst.
    """
    require_at_least(1, keep_best=keep_best)
    require(keep_best <= group_size, f"--keep-best {keep_best} is above --group-size {group_size}.")
    if min_reward is None:
        require_groups(group_size, sampling, advantages.group_relative)

    def select(state: None, episodes: Sequence[Episode], ctx: Context) -> tuple[None, Batch, Metrics]:
        groups = by_group(sorted(episodes, key=lambda e: (e.reward is None, -(e.reward or 0))))
        # Those that fall short stay as masked rows, so that the batch keeps its shape.
        best = []
        for _, ranked in sorted(groups.items()):
            worst = min((e.reward for e in ranked if e.reward is not None), default=0)
            for e in ranked[:keep_best]:
                passes = e.reward is not None and (e.reward > worst if min_reward is None else e.reward >= min_reward)
                best.append(dataclasses.replace(e, excluded=e.excluded or not passes))
        batch = to_batch(best, ctx.sampling.max_new_tokens)
        kept = batch.mask.any(axis=1)
        return state, batch.with_columns(advantage=kept), {"kept": sum(not e.excluded for e in best) / len(episodes)}

    return online(
        collect=rollouts(group_size),
        score=rewards(reward),
        credit=Slot(lambda ctx: None, select),
        update=update.slot(),
        sampling=sampling,
        eval_temperature=eval_temperature,
    )
