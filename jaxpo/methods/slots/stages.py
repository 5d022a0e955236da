"""One step of an online method, as its slots see it: their contexts, their states, and what has been scored."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from jaxpo.context.context import Context
from jaxpo.context.method import Slot
from jaxpo.devices import halves, meter
from jaxpo.errors import require
from jaxpo.rollout.episodes import Episode
from jaxpo.runs.procedure import Metrics
from jaxpo.training.batch import Batch
from jaxpo.training.step import Learner

SAMPLING_SLOTS = ("collect", "score")


def for_sampling(ctx: Context) -> Context | None:
    """With `--sampler-devices`: the context on those devices, with their own copy of the policy."""
    if ctx.training.sampler_devices is None:
        return None
    sampler = ctx.setup.sampler
    if ctx.learner is None:
        return ctx.replace(setup=sampler)
    like = sampler.architecture.abstract_for_inference()
    with meter.phase("transfer"):
        params = halves.copied(ctx.learner.params, _part_like(like, ctx.learner.params))
    return ctx.replace(setup=sampler, learner=Learner(params, None, ctx.learner.updates))


def _part_like(whole: Any, part: Any) -> Any:
    return {name: _part_like(whole[name], part[name]) for name in part} if isinstance(part, dict) else whole


@dataclasses.dataclass
class OnlineStep:
    """Threads the slots' states through one step, in which any slot may call the score slot."""

    slots: dict[str, Slot]
    states: dict[str, Any]
    ctx: Context
    sampler: Context | None = None  # for the collect and score slots, if they have devices of their own
    metrics: Metrics = dataclasses.field(default_factory=dict)
    scored: dict[tuple[int, int], Episode] = dataclasses.field(default_factory=dict)
    attempts: dict[tuple[int, int], Episode] = dataclasses.field(default_factory=dict)  # without added episodes
    score_calls: int = 0
    is_collecting: bool = True  # what a later slot scores, such as a baseline, is no attempt
    is_shared: bool = False  # another thread is running the collect and score slots

    @property
    def from_the_start(self) -> tuple[Episode, ...]:
        """The attempts that are not branches, unless all are."""
        return tuple(e for e in self.attempts.values() if not e.lineage) or tuple(self.attempts.values())

    def context(self, name: str) -> Context:
        ctx = (self.sampler or self.ctx) if name in SAMPLING_SLOTS else self.ctx
        if name == "score":  # it may run several times in a step, each with a key of its own
            return ctx.replace(slot=len(self.slots) + self.score_calls)
        return ctx.replace(slot=list(self.slots).index(name), score=self.score, scored=self.from_the_start)

    def run(self, name: str, x: Any) -> Any:
        result = self.slots[name].step(self.states[name], x, self.context(name))
        is_triple = isinstance(result, tuple) and len(result) == 3
        require(is_triple, f"The step of the {name} slot must return (state, result, metrics).")
        self.states[name], y, metrics = result
        # Branches and baselines replace no metric of the attempts.
        is_aside = name == "score" and (not self.is_collecting or all(episode.lineage for episode in x))
        self.metrics = metrics | self.metrics if is_aside else self.metrics | metrics
        return y

    def credit(self, episodes: Sequence[Episode]) -> Batch:
        assert self.ctx.learner is not None
        self.is_collecting = False
        batch: Batch = self.run("credit", episodes)
        self.ctx.journal.batch = batch
        return dataclasses.replace(batch, fresh_at=self.ctx.learner.updates)

    def update(self, batch: Batch) -> Learner:
        self.ctx.journal.before_update()
        learner: Learner = self.run("update", batch)
        require(isinstance(learner, Learner), f"The update slot must give a Learner, not a {type(learner).__name__}.")
        return learner

    def score(self, episodes: Sequence[Episode]) -> list[Episode]:
        """The episodes with their rewards, then any that the score slot added. Those that it drops are dropped."""
        if "score" not in self.slots:
            return list(episodes)
        require(
            not self.is_shared, "With --sampler-devices the update slot cannot call ctx.score. The credit slot can."
        )
        new = [episode for episode in episodes if not episode.scored and episode.id not in self.scored]
        with meter.phase("score"):
            results = [dataclasses.replace(e, scored=True) for e in self.run("score", new)] if new else []
        self.score_calls += bool(new)
        fresh = {episode.id: episode for episode in results}
        known = []
        for episode in episodes:
            if episode.scored or episode.id in fresh:
                known.append(episode if episode.scored else fresh[episode.id])
            elif seen := self.scored.get(episode.id):
                columns = {**seen.columns, **episode.columns}
                known.append(
                    dataclasses.replace(
                        episode,
                        scored=True,
                        reward=seen.reward,
                        rewards=seen.rewards,
                        weights=seen.weights,
                        columns=columns,
                        excluded=episode.excluded or seen.excluded,
                    )
                )
        if self.is_collecting:
            self.attempts |= {e.id: e for e in known if e.id in self.attempts or self._is_new(e)}
        self.scored |= fresh
        given = {episode.id for episode in episodes}
        return known + [episode for episode in results if episode.id not in given]

    def _is_new(self, episode: Episode) -> bool:
        return episode.id not in self.scored and not episode.is_from_before(self.ctx.step)

    def observe(self, episodes: Sequence[Episode], learner: Learner) -> None:
        self.ctx = self.ctx.replace(learner=learner)
        if any(slot.observe for name, slot in self.slots.items() if name in SAMPLING_SLOTS):
            self.sampler = for_sampling(self.ctx)
        for name, slot in self.slots.items():
            if slot.observe is not None:
                self.states[name], metrics = slot.observe(self.states[name], episodes, self.context(name))
                self.metrics |= metrics
