"""An online method from four slots: tasks -> collect -> episodes -> score -> episodes -> credit -> batch -> update."""

import dataclasses
import time
from collections.abc import Sequence
from typing import Any

from jaxpo import advantages
from jaxpo.data import encoding
from jaxpo.data.sources import Task
from jaxpo.errors import require, require_at_least
from jaxpo.methods.slots import as_slot
from jaxpo.rollout.episodes import Episode
from jaxpo.rollout.generate import Sampling
from jaxpo.training.context import Context
from jaxpo.training.evaluation import sample_held_out, summarise, summarise_held_out
from jaxpo.training.method import Method, Metrics, Slot, State
from jaxpo.training.step import Learner, init_learner
from jaxpo.usercode import Function


def online(
    *,
    collect: Slot | Function,
    score: Slot | Function,
    credit: Slot | Function = advantages.group_relative,
    update: Slot | Function,
    sampling: Sampling = Sampling(),
    eval_temperature: float = 0.0,
) -> Method:
    """Each slot is a `Slot`, an `(init, step)` pair, or a plain function of `x` or of `(x, ctx)`.

    Evaluation samples once per task from the bare policy, not through `collect`, and scores with `score`.
    """
    require_at_least(0, eval_temperature=eval_temperature)
    named = {"collect": collect, "score": score, "credit": credit, "update": update}
    slots = {name: as_slot(slot) for name, slot in named.items()}
    columns = ("sampler_logp", "reward", "advantage", *(name for slot in slots.values() for name in slot.columns))

    def begin(ctx: Context, learner: Learner | None, states: dict[str, Any]) -> _Step:
        return _Step(slots, dict(states), ctx.replace(learner=learner, sampling=sampling, columns=columns))

    def init(ctx: Context) -> State:
        # Last slot first: the update checks the losses' names, which should fail before another slot loads a model.
        step = begin(ctx, None, {})
        states = {name: slots[name].init(step.context(name)) for name in reversed(slots)}
        return State(init_learner(ctx.resources.load_params(), ctx.resources.training.optimizer), states)

    def take_step(state: State, tasks: Sequence[Task], ctx: Context) -> tuple[State, list[Episode], Metrics]:
        step, started = begin(ctx, *state), time.perf_counter()
        collected = step.run("collect", tasks)
        sample_seconds = time.perf_counter() - started
        episodes = step.score(collected)
        batch = dataclasses.replace(step.run("credit", episodes), fresh_at=state.learner.updates)
        started = time.perf_counter()
        learner = step.run("update", batch)
        require(isinstance(learner, Learner), f"The update slot must give a Learner, not a {type(learner).__name__}.")
        seconds = {"collect_seconds": sample_seconds, "update_seconds": time.perf_counter() - started}
        step.observe(episodes, learner)
        return State(learner, step.states), episodes, summarise(episodes) | step.metrics | seconds

    def evaluate(state: State, tasks: Sequence[Task], ctx: Context) -> tuple[list[Episode], Metrics]:
        step = begin(ctx, *state)  # its states are dropped, so evaluating cannot change training
        episodes = step.score(sample_held_out(tasks, step.context("collect"), 1, eval_temperature))
        return episodes, summarise_held_out(episodes)

    return Method(init, take_step, evaluate, encoding.prompts(sampling.max_new_tokens))


@dataclasses.dataclass
class _Step:
    """Threads the slots' states through one step, in which any slot may call the score slot."""

    slots: dict[str, Slot]
    states: dict[str, Any]
    ctx: Context
    metrics: Metrics = dataclasses.field(default_factory=dict)
    scored: dict[tuple[int, int], Episode] = dataclasses.field(default_factory=dict)
    score_calls: int = 0

    def context(self, name: str) -> Context:
        if name == "score":  # it may run several times in a step, each with a key of its own
            return self.ctx.replace(slot=len(self.slots) + self.score_calls)
        return self.ctx.replace(slot=list(self.slots).index(name), score=self.score)

    def run(self, name: str, x: Any) -> Any:
        result = self.slots[name].step(self.states[name], x, self.context(name))
        is_triple = isinstance(result, tuple) and len(result) == 3
        require(is_triple, f"The step of the {name} slot must return (state, result, metrics).")
        self.states[name], y, metrics = result
        self.metrics |= metrics
        return y

    def score(self, episodes: Sequence[Episode]) -> list[Episode]:
        """The episodes with their rewards, then any that the score slot added. Those that it drops are dropped."""
        new = [episode for episode in episodes if not episode.scored and episode.id not in self.scored]
        results = [dataclasses.replace(e, scored=True) for e in self.run("score", new)] if new else []
        self.score_calls += bool(new)
        fresh = {episode.id: episode for episode in results}
        known = []
        for episode in episodes:
            if episode.scored or episode.id in fresh:
                known.append(episode if episode.scored else fresh[episode.id])
            elif seen := self.scored.get(episode.id):
                columns = {**seen.columns, **episode.columns}
                known.append(dataclasses.replace(seen, task=episode.task, turns=episode.turns, columns=columns))
        self.scored |= fresh
        given = {episode.id for episode in episodes}
        return known + [episode for episode in results if episode.id not in given]

    def observe(self, episodes: Sequence[Episode], learner: Learner) -> None:
        self.ctx = self.ctx.replace(learner=learner)
        for name, slot in self.slots.items():
            if slot.observe is not None:
                self.states[name], metrics = slot.observe(self.states[name], episodes, self.context(name))
                self.metrics |= metrics
