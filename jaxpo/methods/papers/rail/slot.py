"""RAIL as a wrapper of the collect slot: choose interventions within a budget, branch, and learn from the result."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from statistics import fmean
from typing import Any, Literal, NamedTuple, TypedDict

import jax
import numpy as np

from jaxpo import Context, Episode, Method, Metrics, Slot, Task
from jaxpo.errors import flag, require, require_at_least
from jaxpo.methods import as_slot, grpo, observe_inner, with_wrapped
from jaxpo.usercode import Function

from . import controller as control
from .anchors import Anchor, Arm, Features, Group, features, groups_of

_SHADOW_SHARE = 0.1
_COSTED_COUNT = 12
_RECENT_TRACES = 128


class RailState(TypedDict):
    inner: Any  # the wrapped slot's state
    controller: control.Controller
    traces: control.Traces
    shadow: int  # the last step in which the controller only learns
    calls: int  # how often the slot has run


@dataclasses.dataclass(frozen=True, kw_only=True)
class Branching:
    """When and how RAIL branches.

    Attributes:
        rollout_budget: The most continuations that a step adds, as a mean over its groups.
        anchors: How many of a group's steps, those of highest entropy, it may branch from.
        counts: The numbers of continuations to choose from.
        temperatures: The temperatures to choose from. The controller picks a count and a temperature.
        variance: Which variance of a group's rewards is to be raised.
        chooser: The controls are `frozen`, which stops learning after the shadow phase, `entropy` and `ties`.
        shadow_steps: Steps in which entropy chooses and the controller only learns; by default a tenth of --steps.
        cost: What 12 continuations cost, in units of variance.
        gate: Branch only if the predicted gain less the cost is above this.
        explore: The chance of branching with a random count and temperature, whatever is predicted.
    """

    rollout_budget: float = 8.0
    anchors: int = 2
    counts: tuple[int, ...] = (4, 8, 12)
    temperatures: tuple[float, ...] = (0.7, 1.0, 1.3)
    variance: Literal["sample", "population"] = "sample"
    chooser: Literal["controller", "frozen", "entropy", "ties"] = "controller"
    shadow_steps: int | None = None
    cost: float = 0.02
    gate: float = 0.0
    explore: float = 0.1

    def __post_init__(self) -> None:
        require_at_least(1, anchors=self.anchors, counts=min(self.counts, default=0))
        require_at_least(0, shadow_steps=self.shadow_steps, cost=self.cost)
        require(min(self.temperatures, default=0) > 0, "--temperatures must all be above 0.")
        require(0 <= self.explore <= 1, f"--explore must be between 0 and 1, not {self.explore}.")
        if not self.has_controller:
            for name in ("shadow_steps", "cost", "gate", "explore"):
                is_default = getattr(self, name) == getattr(Branching, name)
                require(is_default, f"{flag(name)} does nothing beside --chooser {self.chooser}.")

    @property
    def has_controller(self) -> bool:
        return self.chooser in ("controller", "frozen")

    @property
    def arms(self) -> list[Arm]:
        return list(itertools.starmap(Arm, itertools.product(self.counts, self.temperatures)))


class Intervention(NamedTuple):
    group: Group
    anchor: Anchor
    arm: Arm
    features: Features
    predicted: float
    priority: float


def rail(base: Method | Slot | Function = grpo, *, branching: Branching = Branching()) -> Any:
    """Branch from uncertain steps where a small controller expects that to spread the group's rewards.

    In Python it takes a method and gives a method, or takes a collect slot and gives a slot.

    Args:
        base: The method to wrap, whose flags all apply. Its --group-size is the group before any branching.
    """
    if isinstance(base, Method):
        return with_wrapped(base, "collect", lambda slot: rail(slot, branching=branching), "RAIL")
    inner = as_slot(base)
    require(inner.group_size != 1, "RAIL follows the spread of a group's rewards. Give a --group-size of 2 or more.")

    def init(ctx: Context) -> RailState:
        training, least = ctx.training, min(branching.counts)
        budget = f"--rollout-budget {branching.rollout_budget:g} for a --batch-size of {training.batch_size}"
        fits = branching.rollout_budget * training.batch_size >= least
        require(fits, f"{budget} leaves no room for {least} continuations.")
        has_length = branching.shadow_steps is not None or training.max_sampled_tokens is None
        require(has_length or not branching.has_controller, "With --max-sampled-tokens, give --shadow-steps too.")
        shadow = math.ceil(_SHADOW_SHARE * training.steps) if branching.shadow_steps is None else branching.shadow_steps
        return {
            "inner": inner.init(ctx),
            "controller": jax.device_get(control.new_controller(ctx.key, len(Features._fields))),
            "traces": control.no_traces(len(Features._fields)),
            "shadow": shadow,
            "calls": 0,
        }

    def step(state: RailState, tasks: Sequence[Task], ctx: Context) -> tuple[RailState, list[Episode], Metrics]:
        inner_state, episodes, metrics = inner.step(state["inner"], tasks, ctx)
        episodes = ctx.score(episodes)
        groups, traces, controller = groups_of(episodes, ctx, branching.anchors), state["traces"], state["controller"]
        rng = np.random.default_rng([*jax.random.key_data(ctx.key).tolist(), state["calls"]])
        is_live = branching.has_controller and ctx.step > state["shadow"]
        budget, branches, gains = int(branching.rollout_budget * len(tasks)), list[Episode](), list[float]()
        for rank in range(branching.anchors):
            arms = [arm for arm in branching.arms if arm.continuations <= budget - len(branches)]
            offers = _offers(groups, rank, arms, controller, traces, branching, is_live, rng) if arms else []
            if chosen := within_budget(offers, budget - len(branches)):
                new, gained = _intervene(chosen, branching, ctx)
                branches, gains = branches + new, gains + gained
                told, predicted = zip(*((one.features, one.predicted) for one in chosen), strict=True)
                learnt = map(np.array, (told, gained, predicted, [ctx.step] * len(chosen)))
                traces = control.appended(traces, control.Traces._make(learnt))

        own = {"live": int(is_live), "interventions": len(gains), **_correlations(traces)}
        own |= {"rollouts": (len(episodes) + len(branches)) / len(tasks)} | ({"gain": fmean(gains)} if gains else {})
        if traces.step.any() and not (is_live and branching.chooser == "frozen"):
            controller, own["loss"] = jax.device_get(control.fit(controller, traces, ctx.step))
        state = state | {"inner": inner_state, "controller": controller, "traces": traces, "calls": state["calls"] + 1}
        return state, episodes + branches, metrics | {f"rail/{name}": float(value) for name, value in own.items()}

    return dataclasses.replace(inner, init=init, step=step, observe=observe_inner(inner))


def _offers(
    groups: Sequence[Group],
    rank: int,
    arms: Sequence[Arm],
    controller: control.Controller,
    traces: control.Traces,
    branching: Branching,
    is_live: bool,
    rng: np.random.Generator,
) -> list[Intervention]:
    """What each group would do at its anchor of this rank, if anything."""
    offers, recent = list[Intervention](), traces.gain[traces.step > 0][-_RECENT_TRACES:]
    costs = np.array([branching.cost * arm.continuations / _COSTED_COUNT for arm in arms])
    for group in groups:
        if rank >= len(group.anchors):
            continue
        anchor = group.anchors[rank]
        told = [features(group, anchor, arm, float(recent.sum()) / max(len(recent), 1)) for arm in arms]
        predicted = np.asarray(control.predict(controller, np.array(told, np.float32)))
        arm, explores = int(rng.integers(len(arms))), rng.random() < branching.explore
        if not is_live:
            priority, is_wanted = anchor.entropy, branching.chooser != "ties" or group.is_tied
        elif explores:
            priority, is_wanted = math.inf, True
        else:
            arm = int(np.argmax(predicted - costs))
            priority = float(predicted[arm] - costs[arm])
            is_wanted = priority > branching.gate
        if is_wanted:
            offers.append(Intervention(group, anchor, arms[arm], told[arm], float(predicted[arm]), priority))
    return offers


def within_budget(offers: Sequence[Intervention], budget: int) -> list[Intervention]:
    chosen = []
    for offer in sorted(offers, key=lambda offer: -offer.priority):
        if offer.arm.continuations <= budget:
            chosen.append(offer)
            budget -= offer.arm.continuations
    return chosen


def _intervene(chosen: Sequence[Intervention], branching: Branching, ctx: Context) -> tuple[list[Episode], list[float]]:
    """The scored branches, and what each intervention gained. Their groups are brought up to date."""
    each = [one for one in chosen for _ in range(one.arm.continuations)]
    points = [(one.anchor.episode, one.anchor.turn, one.anchor.token) for one in each]
    branches = ctx.score(ctx.branch(points, temperature=[one.arm.temperature for one in each]))
    gains, ddof = [], int(branching.variance == "sample")
    for group, anchor, *_ in chosen:
        before = np.var(group.rewards, ddof=ddof)
        group.rewards += [e.reward for e in branches if e.group == anchor.episode.group and e.reward is not None]
        gains.append(float(np.var(group.rewards, ddof=ddof) - before))
        group.tried, group.failed = group.tried + 1, group.failed + (gains[-1] <= 1e-12)
    return branches, gains


def _correlations(traces: control.Traces) -> Metrics:
    """Of the gains with the controller's earlier predictions, and with entropy."""
    held, entropy = traces.step > 0, traces.features[:, Features._fields.index("entropy")]
    return {
        f"{name}_correlation": float(np.corrcoef(values[held], traces.gain[held])[0, 1])
        for name, values in {"controller": traces.predicted, "entropy": entropy}.items()
        if held.sum() > 2 and np.ptp(values[held]) > 0 and np.ptp(traces.gain[held]) > 0
    }
