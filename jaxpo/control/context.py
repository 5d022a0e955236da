"""What a method that trains a diffusion policy can reach during a step."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING

import jax
import numpy as np

from jaxpo.control import rollouts
from jaxpo.control.rollouts import Actor, Rollouts
from jaxpo.control.setup import ControlSetup, Stage
from jaxpo.control.stored import Policy
from jaxpo.control.trajectories import Trajectories
from jaxpo.metrics.statistics import mean_and_error
from jaxpo.models.residual import Params
from jaxpo.runs.procedure import Metrics
from jaxpo.runs.workload import EVALUATION, SAMPLING, StepContext

if TYPE_CHECKING:
    from jaxtyping import Bool, Int

_DRAWN_EPISODES = 10


@dataclasses.dataclass(frozen=True)
class ControlContext(StepContext):
    setup: ControlSetup

    @property
    def stage(self) -> Stage:
        return self.setup.schedule[self.step - 1][0]

    @property
    def stage_step(self) -> int:
        """The first is 1."""
        return self.setup.schedule[self.step - 1][1]

    @property
    def tasks(self) -> list[int]:
        """Seeds for this step's episodes."""
        count = self.setup.training.episodes_per_step
        return self.rng().integers(rollouts.FIRST_SEED["train"], 2**31, count).tolist()

    @property
    def sampling_key(self) -> jax.Array:
        """The same at every evaluation, so that two of them are paired."""
        return self.setup.key(EVALUATION if self.evaluating else SAMPLING)

    def policy(self, params: Params) -> Policy:
        own = self.setup
        return Policy(own.network, own.interface, params, **own.sampler)

    def unguided(self, params: Params) -> Actor:
        policy, key = self.policy(params), self.sampling_key
        return Actor(lambda observations, ids, notes: (policy.act(observations, key, ids), notes), policy.history)

    def play(self, actor: Actor, seeds: Sequence[int], retain: rollouts.Retain | None = None) -> Rollouts:
        return rollouts.play(self.setup.world, actor, seeds, self.setup.inputs.parallel_envs, retain)

    def draw(
        self,
        title: str,
        episodes: Trajectories,
        phases: Int[np.ndarray, " S"] | None = None,
        marked: Bool[np.ndarray, " S"] | None = None,
    ) -> None:
        """Draw the first episodes in the report, coloured by phase, with marks where guidance acted."""
        labels, points = self._view(episodes.observations)
        paths = []
        for number in range(min(len(episodes), _DRAWN_EPISODES)):
            own = episodes.episode == number
            path = {"points": points[own].astype(float).round(4).tolist(), "success": bool(episodes.success[number])}
            paths.append(
                path
                | {k: v[own].astype(int).tolist() for k, v in (("phases", phases), ("guided", marked)) if v is not None}
            )
        self.journal.events.append({"paths": paths, "title": title, "labels": labels})

    def _view(self, observations: np.ndarray) -> tuple[list[str], np.ndarray]:
        """The simulator's own two numbers, or else the two directions in which the demonstrations vary most."""
        if view := self.setup.world.simulator.view:
            return list(view), observations[:, list(view.values())]
        interface = self.setup.interface
        seen = interface.seen(self.setup.demonstrations.observations)
        directions = np.linalg.eigh(np.atleast_2d(np.cov(seen.T)))[1].T[::-1][:2]
        points = (interface.seen(observations) - seen.mean(0)) @ directions.T
        return ["first principal component", "second"], np.pad(points, ((0, 0), (0, 2 - len(directions))))


def summarise(episodes: Trajectories) -> Metrics:
    """An episode's reward is 1 if it succeeded, and otherwise 0."""
    metrics = mean_and_error("reward", episodes.success.astype(float).tolist())
    return metrics | {"episode_length": float(episodes.sizes.mean() - 1)}
