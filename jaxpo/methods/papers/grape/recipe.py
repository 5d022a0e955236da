"""GRAPE as a command line."""

import functools

from jaxpo import Method, Sampling, advantages, data
from jaxpo.methods import Update, online, require_groups, rollouts
from jaxpo.rewards import RewardSpec
from jaxpo.usercode import Function

from . import slot

_LESS_GROUP_MEAN = functools.partial(advantages.group_relative, scale=False)


def grape(
    *,
    rubric: str,
    judge: str | Function | None = None,
    weighting: slot.Weighting = "confidence",
    revisions: int = 0,
    judge_patience: int = slot.PATIENCE,
    reward: RewardSpec | None = None,
    advantage: Function = _LESS_GROUP_MEAN,
    group_size: int = 8,
    update: Update = Update(),
    sampling: Sampling = Sampling(),
    eval_temperature: float = 0.0,
) -> Method:
    """Train on a rubric, trusting each item as far as its judge is confident on average.

    Args:
        rubric: A TOML file of items, for all rows or for each category.
        judge: What scores the items that have a criterion: a model, openai:MODEL or file.py:function.
        weighting: Multiply each item's weight by its average confidence, or leave the weights as they are written.
        revisions: Revisions of each group's worst draft, which train as a group of their own; 0 is none.
        judge_patience: Stop once the judge has failed on one item this many times in a row.
        reward: Ground truth, which is logged as the reward and never trained on.
    """
    require_groups(group_size, sampling, advantage)
    return online(
        collect=rollouts(group_size),
        score=slot.rubric(rubric, judge=judge, weighting=weighting, revisions=revisions, judge_patience=judge_patience),
        credit=advantage,
        update=update.slot(),
        sampling=sampling,
        eval_temperature=eval_temperature,
        verifier=reward,
        rows=data.prompt_rows(sampling.max_new_tokens)._replace(player=None),  # a judge reads a single answer
    )
