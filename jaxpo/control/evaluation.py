"""`jaxpo eval` for the run of a diffusion policy."""

import dataclasses
from typing import Literal

from jaxpo.control.context import ControlContext, summarise
from jaxpo.control.settings import ControlInputs, ControlTraining
from jaxpo.control.setup import ControlSetup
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
    setup = ControlSetup(inputs, ControlTraining(eval_episodes=settings.episodes, test_episodes=settings.episodes))
    assert setup.start is not None
    ctx = ControlContext(setup, evaluating=True)
    played = ctx.play(ctx.unguided(setup.start.weights(setup.network)), setup.held_out()[settings.split])
    return {"episodes": settings.episodes} | summarise(played.trajectories)
