"""Group Relative Policy Optimization (arXiv 2402.03300)."""

import functools

from jaxpo import advantages, losses, reductions
from jaxpo.errors import require
from jaxpo.methods.online import online
from jaxpo.methods.slots import rewards, rollouts
from jaxpo.methods.update import policy_gradient
from jaxpo.rewards.scoring import RewardSpec
from jaxpo.rollout.generate import Sampling
from jaxpo.training.method import Method
from jaxpo.usercode import Function


def grpo(
    *,
    reward: RewardSpec,
    loss: Function = losses.grpo,
    reduction: Function = reductions.token_mean,
    group_size: int = 8,
    scale_advantages: bool = True,
    kl: float = 0.0,
    epochs: int = 1,
    minibatches: int = 1,
    sampling: Sampling = Sampling(),
    eval_temperature: float = 0.0,
) -> Method:
    """Sample a group of completions for each prompt, and move towards those that beat their group.

    Args:
        reward: What to maximise. Several add up, as in final_number,0.2*my.py:style.
        loss: The policy loss.
        reduction: How the loss is averaged over tokens.
        group_size: Completions for each prompt.
        scale_advantages: Divide advantages by their group's standard deviation.
        kl: The weight of the KL penalty against the starting model; at 0 that model is not kept.
        epochs: Passes over each batch.
        minibatches: Optimizer steps in each pass.
        eval_temperature: The temperature of evaluation; 0 is greedy.
    """
    require(
        group_size >= 2, f"--group-size {group_size} leaves a completion nothing to be compared with. Use 2 or more."
    )
    require(
        sampling.temperature > 0, "--temperature 0 makes a group's completions all the same, so none is learnt from."
    )
    return online(
        collect=rollouts(group_size),
        score=rewards(reward),
        credit=functools.partial(advantages.group_relative, scale=scale_advantages),
        update=policy_gradient(loss, reduction=reduction, kl=kl, epochs=epochs, minibatches=minibatches),
        sampling=sampling,
        eval_temperature=eval_temperature,
    )
