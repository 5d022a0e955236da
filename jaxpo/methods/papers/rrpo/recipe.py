"""RRPO as a method: GRPO's slots round another score."""

import dataclasses
import functools
from typing import Literal

from jaxpo import Method, Sampling, advantages
from jaxpo.errors import flag, require, require_at_least
from jaxpo.methods import Update, online, require_groups, rollouts
from jaxpo.rewards import RewardSpec
from jaxpo.usercode import Function

from .anchors import Strata, row_format
from .head import Projection
from .score import anchored, token_overlap

_CENTRED = functools.partial(advantages.group_relative, scale=False)
_STRATA, _PROJECTION = Strata(), Projection()


def rrpo(
    *,
    reward: RewardSpec | None = None,
    anchors: Strata = _STRATA,
    projection: Projection = _PROJECTION,
    control: Literal["none", "untrained", "shuffled", "overlap"] = "none",
    advantage: Function = _CENTRED,
    group_size: int = 8,
    update: Update = Update(),
    sampling: Sampling = Sampling(),
    eval_temperature: float = 0.0,
) -> Method:
    """Learn without a verifier, from how near each completion is to good and bad ones made from its reference.

    Args:
        reward: A verifier to watch the run with. It is logged and never trained on.
        control: An ablation: leave the head untrained, shuffle the anchors' labels, or score by token overlap.
    """
    require_groups(group_size, sampling, advantage)
    require_at_least(2, max_new_tokens=sampling.max_new_tokens)
    given = dataclasses.asdict(anchors) | dataclasses.asdict(projection)
    defaults = dataclasses.asdict(_STRATA) | dataclasses.asdict(_PROJECTION)
    unused = {"overlap": list(given), "untrained": ["projection_steps", "projection_lr"]}
    for name in unused.get(control, ()):
        require(given[name] == defaults[name], f"{flag(name)} does not apply to --control {control}.")
    aligned = anchored(anchors, projection, fitted=control != "untrained", shuffled=control == "shuffled")
    return online(
        collect=rollouts(group_size),
        score=token_overlap if control == "overlap" else aligned,
        credit=advantage,
        update=update.slot(),
        sampling=sampling,
        eval_temperature=eval_temperature,
        verifier=reward,
        rows=row_format(None if control == "overlap" else anchors, sampling.max_new_tokens),
    )
