"""`jaxpo eval` for the run of a diffusion policy."""

import dataclasses
from typing import Literal

from jaxpo.control.context import ControlContext, summarise
from jaxpo.control.resources import ControlResources
from jaxpo.control.settings import ControlInputs, ControlTraining
from jaxpo.errors import require_at_least


@dataclasses.dataclass(frozen=True, kw_only=True)
class PolicyEvaluation:
    """What to play.

    Attributes:
        episodes: How many episodes.
        split: Whether they are the validation ones or the test ones.
    """

    episodes: int = ControlTraining.eval_episodes
    split: Literal["eval", "test"] = "eval"

    def __post_init__(self) -> None:
        require_at_least(1, episodes=self.episodes)


def success_rate(inputs: ControlInputs, settings: PolicyEvaluation) -> dict[str, float]:
    resources = ControlResources(
        inputs, ControlTraining(eval_episodes=settings.episodes, test_episodes=settings.episodes)
    )
    assert resources.start is not None
    ctx = ControlContext(resources, evaluating=True)
    played = ctx.play(ctx.unguided(resources.start.weights(resources.network)), resources.held_out()[settings.split])
    return {"episodes": settings.episodes} | summarise(played.trajectories)
