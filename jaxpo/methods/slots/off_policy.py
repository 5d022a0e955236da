"""One step off-policy: the `--sampler-devices` collect and score batch t+1 while the others train on batch t.

The batch that waits is part of the method's state, so a checkpoint holds it and a resume is exact.
"""

import itertools
from collections.abc import Sequence
from typing import TypedDict

import jax

from jaxpo import codec
from jaxpo.data.sources import Task
from jaxpo.devices import halves, hosts
from jaxpo.errors import require
from jaxpo.methods.slots.stages import SAMPLING_SLOTS, OnlineStep
from jaxpo.rollout.episodes import Episode
from jaxpo.runs.journal import Event, Journal
from jaxpo.runs.procedure import Metrics
from jaxpo.training.step import Learner

_WAITING = "waiting"  # its key among the slots' states


class _Collected(TypedDict):
    """All that collecting and scoring did, to be reported by the step that trains on it."""

    tasks: list[int]
    episodes: list[Episode]
    attempts: list[Episode] | None  # None if they are the episodes
    metrics: Metrics
    events: list[Event]
    sampled_tokens: int
    score_calls: int
    next_id: int


def train_while_sampling(step: OnlineStep, tasks: Sequence[Task]) -> tuple[list[Episode], Learner]:
    """The episodes of these tasks, and the learner that has trained on them. The first step collects its own."""
    ctx = step.ctx
    collected: _Collected = step.states.pop(_WAITING, None) or _collect(step, ctx.step, tasks)
    require(
        collected["tasks"] == [task.id for task in tasks],
        "With --sampler-devices a step's batch is sampled in the step before, so its tasks must be ctx.tasks.",
    )
    _take_over(step, collected)
    batch = step.credit(collected["episodes"])

    def collect_next() -> None:
        before = {name: step.states[name] for name in SAMPLING_SLOTS if name in step.states}
        try:
            step.states[_WAITING] = _collect(step, ctx.step + 1, ctx.at(ctx.step + 1).tasks)
        except Exception as error:  # the update has used up the weights that could otherwise be saved
            step.states.update(before)
            ctx.journal.failure = error

    step.is_shared = True
    learner = halves.beside(lambda: step.update(batch), ctx.setup.mesh, collect_next)
    step.is_shared = False
    return collected["episodes"], learner


def _collect(step: OnlineStep, number: int, tasks: Sequence[Task]) -> _Collected:
    assert step.sampler is not None
    journal = Journal(step.ctx.journal.sampled_tokens)
    ctx = step.sampler.with_episode_ids(itertools.count()).replace(step=number, journal=journal)
    ahead = OnlineStep(step.slots, step.states, ctx)
    with hosts.confined_to(ctx.setup.mesh):
        episodes = ahead.score(ahead.run("collect", tasks))
    for name in SAMPLING_SLOTS:
        arrays = codec.encode(step.states.get(name))[1].values()
        require(
            not any(isinstance(array, jax.Array) for array in arrays),
            f"The {name} slot keeps arrays on a mesh, which --sampler-devices cannot resume. Use NumPy arrays.",
        )
    attempts = list(ahead.attempts.values())
    return _Collected(
        tasks=[task.id for task in tasks],
        episodes=episodes,
        attempts=None if list(map(id, attempts)) == list(map(id, episodes)) else attempts,
        metrics=ahead.metrics,
        events=journal.events,
        sampled_tokens=journal.sampled_tokens - step.ctx.journal.sampled_tokens,
        score_calls=ahead.score_calls,
        next_id=ctx.next_episode_id()[1],
    )


def _take_over(step: OnlineStep, collected: _Collected) -> None:
    """Leave the step as if it had collected these itself."""
    assert step.sampler is not None
    attempts = collected["episodes"] if collected["attempts"] is None else collected["attempts"]
    if "score" in step.slots:
        step.attempts = {episode.id: episode for episode in attempts}
        step.scored = {episode.id: episode for episode in (*attempts, *collected["episodes"])}
    step.metrics, step.score_calls = dict(collected["metrics"]), collected["score_calls"]
    step.ctx.journal.events.extend(collected["events"])
    step.ctx.journal.sampled_tokens += collected["sampled_tokens"]
    number, ids = step.ctx.step, itertools.count(collected["next_id"])
    step.ctx = step.ctx.with_episode_ids(ids).replace(step=number)
    step.sampler = step.sampler.with_episode_ids(ids).replace(step=number)
