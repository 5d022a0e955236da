"""Group Relative Policy Optimization (arXiv 2402.03300), and the methods that differ from it only in defaults."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from jaxpo import Method, Sampling, advantages, losses, reductions
from jaxpo.methods import Update, online, require_groups, rewards, rollouts
from jaxpo.rewards import RewardSpec
from jaxpo.usercode import Function

Recipe = Callable[..., Method]


def grpo(
    *,
    reward: RewardSpec,
    advantage: Function = advantages.group_relative,
    group_size: int = 8,
    update: Update = Update(),
    sampling: Sampling = Sampling(),
    eval_temperature: float = 0.0,
) -> Method:
    """Sample a group of completions for each prompt, and move towards those that beat their group."""
    require_groups(group_size, sampling, advantage)
    return online(
        collect=rollouts(group_size),
        score=rewards(reward),
        credit=advantage,
        update=update.slot(),
        sampling=sampling,
        eval_temperature=eval_temperature,
    )


def _variant(name: str, summary: str, **defaults: Any) -> Recipe:
    """A recipe with `grpo`'s parameters and other defaults."""

    def recipe(**options: Any) -> Method:
        return grpo(**(defaults | options))

    recipe.__name__, recipe.__qualname__, recipe.__doc__ = name, name, summary
    recipe.__dict__["__signature__"] = inspect.signature(functools.partial(grpo, **defaults))
    return recipe


rloo: Recipe = _variant(
    "rloo",
    "REINFORCE on whole sequences, against the mean reward of the others in the group (arXiv 2402.14740).",
    advantage=advantages.leave_one_out,
    update=Update(loss=losses.reinforce, reduction=reductions.sequence_sum),
)
drgrpo: Recipe = _variant(
    "drgrpo",
    "GRPO without its biases: no division by the group's spread or by the length (arXiv 2503.20783).",
    advantage=functools.partial(advantages.group_relative, scale=False),
    update=Update(reduction=reductions.constant),
)
gspo: Recipe = _variant(
    "gspo",
    "GRPO with one length-normalised ratio for each sequence, clipped as a whole (arXiv 2507.18071).",
    update=Update(loss=losses.gspo, reduction=reductions.sequence_mean),
)
