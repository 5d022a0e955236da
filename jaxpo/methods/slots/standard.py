"""The standard collect, score and credit slots."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from jaxpo import rewards as built_in
from jaxpo.context.context import Context
from jaxpo.context.method import Method, Slot
from jaxpo.data import rows
from jaxpo.data.sources import Task
from jaxpo.errors import InputError, require, require_at_least
from jaxpo.methods.slots.reward_models import with_models
from jaxpo.metrics.episodes import rewards_by_group
from jaxpo.rewards.scoring import Reward, RewardSpec, check_rewards, reference_check, resolve_rewards, score
from jaxpo.rollout.episodes import Episode
from jaxpo.rollout.generate import Sampling
from jaxpo.runs.procedure import Metrics, State
from jaxpo.training.batch import Batch, to_batch
from jaxpo.training.step import Learner
from jaxpo.usercode import Function, inputs_of, name_of

_PARTS = ("reward_parts", "reward_weights")


def rollouts(group_size: int = 8) -> Slot:
    """Collect: `group_size` completions of each task."""
    require_at_least(1, group_size=group_size)

    def step(state: None, tasks: Sequence[Task], ctx: Context) -> tuple[None, list[Episode], Metrics]:
        return state, ctx.sample(tasks, group_size), {}

    return Slot(lambda ctx: None, step, group_size=group_size)


def require_groups(group_size: int, sampling: Sampling, advantage: Function) -> None:
    """Refuse settings under which an estimator that compares within groups would have nothing to compare."""
    if "group" in inputs_of(advantage):
        alone = f"--group-size {group_size} leaves a completion nothing to be compared with. Use 2 or more."
        require(group_size >= 2, alone)
        same = "--temperature 0 makes a group's completions all the same, so none is learnt from."
        require(sampling.temperature > 0, same)


def rewards(reward: RewardSpec) -> Slot:
    """Score: the weighted sum of reward functions and reward models."""
    functions = resolve_rewards(reward)

    def init(ctx: Context) -> None:
        require_environment(functions, ctx)
        check_on_rows(functions, ctx, ctx.setup.rows)
        ctx.journal.calls_rewards |= any(one.takes_threads for one in with_models(functions, ctx))

    def step(state: None, episodes: Sequence[Episode], ctx: Context) -> tuple[None, list[Episode], Metrics]:
        steps, threads = ctx.training.steps, ctx.setup.inputs.reward_threads
        return state, score(with_models(functions, ctx), episodes, ctx.step, steps, threads), {}

    return Slot(init, step)


def check_on_rows(functions: Sequence[Reward], ctx: Context, roles: Iterable[str]) -> None:
    """Every row has the columns that the rewards ask for, and an answer that a built-in one can judge."""
    if "train" in ctx.setup.rows:
        known = {name for tasks in ctx.setup.rows.values() for name in tasks.sources}
        for name in (name for reward in functions for name in reward.source_names or ()):
            listed = f"They are {', '.join(sorted(known))}." if known else "Name it in the data, as NAME=FILE."
            require(name in known, f"--reward names the source {name}, but the run has none of that name. {listed}")
    for role in roles:
        tasks = ctx.setup.rows[role]
        check_rewards(functions, tasks.sample)
        for reward in functions:
            if (check := reference_check(reward)) is None:
                continue
            for id, _, row in ctx.setup.counted(tasks.rest(), "Checking answers", len(tasks)):
                try:
                    if reward.applies_to(row):
                        check(rows.column(row, "answer"))
                except InputError as error:
                    rows.raise_at(tasks[id].place, error)


def require_environment(functions: Sequence[Reward], ctx: Context) -> None:
    is_asked = any(reward.function is built_in.env for reward in functions)
    require(ctx.environment or not is_asked, "The reward env is an environment's, so it needs an --env.")


def as_slot(stage: Any) -> Slot:
    """A slot from an `(init, step)` pair, an advantage estimator, or a plain function of `x` or of `(x, ctx)`."""
    if isinstance(stage, Slot):
        return stage
    if isinstance(stage, tuple):
        return Slot(*stage)
    require(callable(stage), f"A slot is a Slot, an (init, step) pair or a function, not {stage!r}.")
    names = inputs_of(stage)
    if names[:1] in (("reward",), ("reward_parts",)):
        return _credit(stage)
    require(len(names) in (1, 2), f"{name_of(stage)} must take (x) or (x, ctx) to serve as a slot.")
    return Slot(lambda ctx: None, lambda state, x, ctx: (state, stage(*(x, ctx)[: len(names)]), {}))


def with_wrapped(base: Method, name: str, wrap: Callable[[Slot], Slot], wrapper: str) -> Method:
    """The method with its slot of this name wrapped."""
    if base.with_slots is None or "score" not in base.slots:
        raise InputError(f"{wrapper} follows the reward of fresh samples, so --base must be an online method with one.")
    return base.with_slots(**{name: wrap(base.slots[name])})


def stateless_step(
    method: Method, learner: Learner, tasks: Sequence[Task], ctx: Context
) -> tuple[Learner, list[Episode], Metrics]:
    """A step of an online method whose slots keep no state, for a method that has it as one of its own stages."""
    (learner, states), episodes, metrics = method.step(State(learner, dict.fromkeys(method.slots)), tasks, ctx)
    for name, state in states.items():
        require(state is None, f"The {name} slot keeps a state, which stateless_step would lose. Call method.step.")
    return learner, episodes, metrics


def observe_inner(inner: Slot) -> Callable[[Any, Sequence[Episode], Context], tuple[Any, Metrics]]:
    """The `observe` of a wrapper that keeps this slot's state under the key `inner`."""

    def observe(state: dict[str, Any], episodes: Sequence[Episode], ctx: Context) -> tuple[dict[str, Any], Metrics]:
        inner_state, metrics = inner.observe(state["inner"], episodes, ctx) if inner.observe else (state["inner"], {})
        return state | {"inner": inner_state}, metrics

    return observe


def _credit(estimator: Function) -> Slot:
    """Credit from a pure function of `reward` and `group`. It sees each episode once, however many rows that has."""
    names = inputs_of(estimator)
    known = "reward, group, reward_parts and reward_weights"
    require(set(names) <= {"reward", "group", *_PARTS}, f"{name_of(estimator)} may ask only for {known}.")

    def step(state: None, episodes: Sequence[Episode], ctx: Context) -> tuple[None, Batch, Metrics]:
        batch = to_batch(episodes, ctx.sampling.max_new_tokens)
        offered = {
            "reward": np.array([np.nan if e.reward is None else e.reward for e in episodes], np.float32),
            # Renumbered, because JAX would cut the ids to 32 bits.
            "group": np.unique([episode.group for episode in episodes], return_inverse=True)[1],
        }
        if set(names) & set(_PARTS):
            offered |= zip(_PARTS, _reward_parts(episodes), strict=True)
        advantage = np.asarray(estimator(*(offered[name] for name in names)))
        require(advantage.shape == (len(episodes),), f"{name_of(estimator)} must return one advantage per episode.")
        groups = rewards_by_group(episodes)
        metrics = {
            "tied_groups": sum(len(group) > 1 and max(group) == min(group) for group in groups) / max(len(groups), 1),
            "singleton_groups": sum(len(group) == 1 for group in groups),
        }
        return state, batch.with_columns(advantage=advantage[batch.episode]), metrics

    return Slot(lambda ctx: None, step)


def _reward_parts(episodes: Sequence[Episode]) -> tuple[np.ndarray, np.ndarray]:
    """`[N, K]`, with NaN for no score, and the K weights. What a slot has added to the sum is a part of its own."""
    weights = {name: weight for episode in episodes for name, weight in episode.weights.items()}
    parts = np.full((len(episodes), len(weights) + 1), np.nan)
    for row, episode in zip(parts, episodes, strict=True):
        if episode.reward is not None:
            row[:-1] = [episode.rewards.get(name, np.nan) if name in episode.weights else np.nan for name in weights]
            rest = episode.reward - np.nansum(row[:-1] * list(weights.values()))
            row[-1] = round(rest, 9)
    return parts.astype(np.float32), np.array([*weights.values(), 1], np.float32)
