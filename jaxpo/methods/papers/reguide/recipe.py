"""The stages of ReGuide, each a function from the state to the next."""

import dataclasses
import functools
import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxpo import Learner, Metrics, State
from jaxpo.control import learning
from jaxpo.control.context import ControlContext, summarise
from jaxpo.control.method import ControlMethod
from jaxpo.control.rollouts import Retain, Rollouts
from jaxpo.control.stored import AVERAGE, KEPT
from jaxpo.control.trajectories import Trajectories, joined
from jaxpo.devices import hosts
from jaxpo.errors import require
from jaxpo.losses.diffusion import denoising_loss
from jaxpo.metrics.statistics import ERRORS
from jaxpo.models.residual import Params
from jaxpo.runs.workload import WEIGHTS
from jaxpo.training.step import init_learner
from jaxpo.usercode import Function, NameOrFunction, load_function

from . import dynamics, phases, steering
from .dynamics import Dynamics
from .phases import Phases
from .settings import Guidance, Rounds, plan

logger = logging.getLogger("jaxpo")


def reguide(
    loss: NameOrFunction = "denoising", rounds: Rounds = Rounds(), guidance: Guidance = Guidance()
) -> ControlMethod:
    """ReGuide: clone a diffusion policy from demonstrations, then train it on its own guided successes.

    Args:
        loss: denoising, or file.py:function.
    """
    function = load_function(loss, {"denoising": denoising_loss}, "loss") if isinstance(loss, str) else loss
    own = _ReGuide(function, rounds, guidance)
    return ControlMethod(own.init, own.step, own.evaluate, functools.partial(plan, function, rounds, guidance))


class _Progress(NamedTuple):
    """The state. Each field but the learner is a slot of the checkpoint.

    Attributes:
        average: Of the learner's weights. It is what acts.
        kept: The successes of the rounds that have ended.
        found: Those of this round.
        explored: This round's unguided episodes. If they had images, their observations are latent states.
    """

    learner: Learner
    average: Params
    kept: Trajectories | None = None
    found: Trajectories | None = None
    explored: Trajectories | None = None
    dynamics: Dynamics | None = None
    phases: Phases | None = None

    def as_state(self) -> State:
        return State(self.learner, {name: value for name, value in self._asdict().items() if name != "learner"})


assert {AVERAGE, KEPT} <= set(_Progress._fields)


@dataclasses.dataclass(frozen=True)
class _ReGuide:
    loss: Function
    rounds: Rounds
    guidance: Guidance

    def init(self, ctx: ControlContext) -> State:
        learning.check_loss(self.loss, ctx)
        ctx.headline("dynamics/loss")
        setup, guided = ctx.setup, self.guidance.guided_steps or 0
        require(guided <= setup.sampler["denoising_steps"], f"--guided-steps {guided} is above --denoising-steps.")
        weights = _new_weights(0, ctx) if setup.start is None else setup.start.weights(setup.network)
        return _Progress(*_starting_from(weights, ctx), setup.inherited()).as_state()

    def step(self, state: State, seeds: Sequence[int], ctx: ControlContext) -> tuple[State, list[Any], Metrics]:
        stage = ctx.stage
        if ctx.stage_step == 1:
            of_round = f" of round {stage.round}" if stage.round else ""
            ctx.say(f"Stage {stage.name}{of_round}, until step {ctx.step + stage.steps - 1}")
        stages = {"explore": self.explore, "dynamics": self.learn_dynamics, "collect": self.collect}
        stages |= {"phases": self.find_phases, "guide": self.find_phases}
        now, metrics = stages.get(stage.name, self.train)(_Progress(state.learner, **state.slots), seeds, ctx)
        return now.as_state(), [], metrics

    def evaluate(self, state: State, seeds: Sequence[int], ctx: ControlContext) -> tuple[list[Any], Metrics]:
        now, is_guided = _Progress(state.learner, **state.slots), ctx.step > 0 and ctx.stage.name == "guide"
        played, metrics = self._play(now if is_guided else now._replace(phases=None), seeds, ctx)
        _draw("Held-out episodes", played, ctx)
        ctx.journal.row_rewards = played.trajectories.success.astype(float).tolist()
        return [], metrics

    def explore(self, now: _Progress, seeds: Sequence[int], ctx: ControlContext) -> tuple[_Progress, Metrics]:
        retain = functools.partial(dynamics.without_images, policy=ctx.policy(now.average))
        played, metrics = self._play(now, seeds, ctx, retain)
        return now._replace(explored=joined(now.explored, played.retained)), _of_training(metrics)

    def learn_dynamics(self, now: _Progress, _: Sequence[int], ctx: ControlContext) -> tuple[_Progress, Metrics]:
        assert now.explored is not None
        model, metrics = dynamics.learn(now.dynamics, now.explored, ctx.policy(now.average), ctx)
        return now._replace(dynamics=model), metrics

    def find_phases(self, now: _Progress, _: Sequence[int], ctx: ControlContext) -> tuple[_Progress, Metrics]:
        assert now.explored is not None and now.dynamics is not None
        shown, settings, policy = ctx.setup.demonstrations, self.guidance, ctx.policy(now.average)
        good = joined(dynamics.without_images(joined(shown, now.kept), policy), now.explored.successes())
        latents = (dynamics.encoded(good, policy) - now.dynamics.centre) / now.dynamics.unit
        if settings.guidance == "lpb":
            phase, size = np.zeros(len(latents), int), settings.phases * settings.targets
        else:
            phase = hosts.on_first(lambda: phases.discover(latents, good, settings.phases, ctx.rng()))
            size = settings.targets
        ctx.draw(f"Round {ctx.stage.round}: the demonstrations' phases", shown, phase[: len(shown.actions)])
        found = hosts.on_first(lambda: phases.summarise(latents, phase, good.episode, size, settings, ctx.rng()))
        return now._replace(explored=None, phases=found), {"phases": len(found.targets)}

    def collect(self, now: _Progress, seeds: Sequence[int], ctx: ControlContext) -> tuple[_Progress, Metrics]:
        wanted, metrics = self.rounds.keep or len(ctx.setup.demonstrations), Metrics()
        if len(now.found or ()) < wanted:
            played, metrics = self._play(now, seeds, ctx, Trajectories.successes)
            if ctx.stage_step == 1:
                _draw(f"Round {ctx.stage.round}: collected episodes", played, ctx)
            now = now._replace(found=joined(now.found, played.retained).successes(wanted) or None)
        count = len(now.found or ())
        if ctx.stage_step == ctx.stage.steps:
            now = now._replace(dynamics=None, phases=None)
            ctx.log("Rounds", round=ctx.stage.round, wanted=wanted, kept=count, outcome=_outcome(count, wanted))
            if count < wanted:
                logger.warning("Round %d: %s. Raise --collect-steps.", ctx.stage.round, _outcome(count, wanted))
        return now, _of_training(metrics) | {"kept": count}

    def train(self, now: _Progress, _: Sequence[int], ctx: ControlContext) -> tuple[_Progress, Metrics]:
        """Cloning, FT or FS."""
        stage, old, lr = ctx.stage, joined(ctx.setup.demonstrations, now.kept), None
        if stage.name != "clone" and now.found is None:
            return now, {}
        learner, average, sources = now.learner, now.average, [(joined(old, now.found), 1.0)]
        if stage.name != "clone" and ctx.stage_step == 1:
            learner, average = _starting_from(average if stage.name == "ft" else _new_weights(stage.round, ctx), ctx)
        if stage.name == "ft" and now.found is not None:
            sources, lr = [(now.found, self.rounds.ft_share), (old, 1 - self.rounds.ft_share)], self.rounds.ft_lr
        learner, average, metrics = learning.clone(learner, average, sources, self.loss, ctx, lr)
        if now.found is not None and ctx.stage_step == stage.steps:
            now = now._replace(kept=joined(now.kept, now.found), found=None)
        return now._replace(learner=learner, average=average), metrics

    def _play(
        self, now: _Progress, seeds: Sequence[int], ctx: ControlContext, retain: Retain | None = None
    ) -> tuple[Rollouts, Metrics]:
        """With guidance, if there are phases."""
        if now.phases is None or now.dynamics is None:
            played = ctx.play(ctx.unguided(now.average), seeds, retain)
            return played, summarise(played.trajectories)
        policy = ctx.policy(now.average)
        actor = steering.guided(policy, now.dynamics, now.phases, self.guidance, ctx.sampling_key)
        played = ctx.play(actor, seeds, retain)
        return played, summarise(played.trajectories) | steering.summarise(played, now.phases, policy.execute)


def _new_weights(number: int, ctx: ControlContext) -> Params:
    return ctx.setup.network.random_params(ctx.setup.key(WEIGHTS, number))


def _starting_from(weights: Params, ctx: ControlContext) -> tuple[Learner, Params]:
    """A learner with a new optimizer, and the average. An update reuses the memory of what it trains."""
    return init_learner(jax.tree.map(jnp.copy, weights), ctx.setup.training.optimizer), weights


def _outcome(kept: int, wanted: int) -> str:
    if not kept:
        return "no rollout succeeded, so the policy stays as it is"
    return f"only {kept} of the {wanted} rollouts to keep were found" if kept < wanted else "the policy trains on them"


def _of_training(metrics: Metrics) -> Metrics:
    return {name: value for name, value in metrics.items() if not name.endswith(ERRORS)}


def _draw(title: str, played: Rollouts, ctx: ControlContext) -> None:
    if played.notes.size:
        ctx.draw(title, played.trajectories, played.notes[:, steering.PHASE], played.notes[:, steering.GUIDED] > 0)
    else:
        ctx.draw(title, played.trajectories)
