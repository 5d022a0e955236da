"""Play episodes: a policy's, many at once and a chunk of actions at a time, or a scripted expert's."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import jax
import numpy as np

from jaxpo.control.trajectories import Trajectories, joined
from jaxpo.control.worlds import Segment, World
from jaxpo.devices import hosts, meter
from jaxpo.errors import require
from jaxpo.models.diffusion import Observations

if TYPE_CHECKING:
    from jaxtyping import Float, Int

# Environments are reset with seeds from ranges that do not meet, so nothing held out is trained on.
FIRST_SEED = {"demonstrations": 0, "eval": 1_000_000, "test": 2_000_000, "train": 3_000_000}


class Actor(NamedTuple):
    """`act(observations [N W], ids [N 2], notes [N K]) -> (actions [N T A], notes)`.

    An id is the episode's seed and its time. Notes start as K zeros, and are what it remembers of an episode.
    """

    act: Callable[[Observations, np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]
    history: int
    notes: int = 0


class Rollouts(NamedTuple):
    """Episodes that were played.

    Attributes:
        trajectories: Without their images.
        notes: For each state, the actor's notes after it chose that state's action.
        retained: What `retain` made of them.
    """

    trajectories: Trajectories
    notes: Int[np.ndarray, "S K"]
    retained: Trajectories | None


# From an episode that has just ended, with its images, to what is kept of it. All of them would not fit in memory.
Retain = Callable[[Trajectories], Trajectories]


@dataclasses.dataclass
class _Episode:
    seed: int
    observations: list[Observations] = dataclasses.field(default_factory=list)
    actions: list[Float[np.ndarray, " A"]] = dataclasses.field(default_factory=list)
    notes: list[Int[np.ndarray, " K"]] = dataclasses.field(default_factory=list)
    success: bool = False
    retained: Trajectories | None = None

    def end(self, retain: Retain | None) -> None:
        if retain is not None:
            numbers, images = _stacked(self.observations)
            self.retained = retain(Trajectories.of_one(numbers, self.actions, self.success, images))
        self.observations = [Observations(one.numbers) for one in self.observations]


def play(world: World, actor: Actor, seeds: Sequence[int], parallel: int, retain: Retain | None = None) -> Rollouts:
    """An episode for each seed. When one ends the next takes its place, and each host steps its share of the places."""
    episodes = [_Episode(seed) for seed in seeds]
    waiting, places = episodes[::-1], range(parallel)
    playing: dict[int, _Episode] = {}

    @meter.phase("simulate")
    def on_owners(work: Callable[[int], object], wanted: Sequence[int]) -> list:
        own = [place for place in wanted if place % jax.process_count() == jax.process_index()]
        shares = hosts.on_each(lambda: {place: work(place) for place in own})
        return [shares[place % len(shares)][place] for place in wanted]

    while waiting or playing:
        if free := [place for place in places if place not in playing][: len(waiting)]:
            playing.update({place: waiting.pop() for place in free})
            for place, first in zip(free, on_owners(lambda p: world.reset(p, playing[p].seed), free), strict=True):
                playing[place].observations.append(first)
        chunks, notes = _choose(actor, playing, parallel)

        def act(place: int, chunks: np.ndarray = chunks) -> Segment:
            return world.act(place, chunks[place, : world.horizon - len(playing[place].actions)])

        for place, segment in zip(list(playing), on_owners(act, list(playing)), strict=True):
            episode, taken = playing[place], len(segment.observations)
            episode.observations += segment.observations
            episode.actions += list(chunks[place, :taken])
            episode.notes += [notes[place]] * taken
            episode.success = segment.success
            if segment.ended or len(episode.actions) == world.horizon:
                playing.pop(place).end(retain)
    retained = [e.retained for e in episodes if e.retained is not None]
    return Rollouts(
        joined(*(Trajectories.of_one(_stacked(e.observations).numbers, e.actions, e.success) for e in episodes)),
        np.array([note for e in episodes for note in (*e.notes, e.notes[-1])], np.int32),
        joined(*retained) if retained else None,
    )


def _stacked(parts: Sequence[Observations]) -> Observations:
    images = None if parts[0].images is None else np.array([part.images for part in parts])
    return Observations(np.array([part.numbers for part in parts]), images)


@meter.phase("sample")
def _choose(actor: Actor, playing: dict[int, _Episode], parallel: int) -> tuple[np.ndarray, np.ndarray]:
    """Empty places repeat a full one, so that the batch keeps its shape."""
    rows = [playing.get(place) or next(iter(playing.values())) for place in range(parallel)]
    observations = [
        _stacked([e.observations[max(len(e.actions) - back, 0)] for back in range(actor.history)[::-1]]) for e in rows
    ]
    ids = np.array([(e.seed, len(e.actions)) for e in rows], np.uint32)
    notes = np.array([e.notes[-1] if e.notes else np.zeros(actor.notes) for e in rows], np.int32)
    chunks, notes = actor.act(_stacked(observations), ids, notes)
    require(np.isfinite(chunks).all(), "The policy gave actions that are not finite. Lower --lr or --strength.")
    return chunks, notes


def record(world: World, count: int) -> Trajectories:
    """The expert's first successes. They are the same whatever the run's seed."""
    expert, found = world.simulator.expert, []
    assert expert is not None
    for seed in range(tries := 4 * count + 10):
        observations, actions, segment = [world.reset(0, seed)], list[np.ndarray](), Segment([], False, False)
        while not segment.ended and len(actions) < world.horizon:
            actions.append(np.clip(expert(observations[-1].numbers), *world.bounds).astype(np.float32))
            segment = world.act(0, actions[-1][None])
            observations += segment.observations
        if segment.success:
            found.append(Trajectories.of_one(_stacked(observations).numbers, actions, True))
        if len(found) == count:
            break
    about = f"The expert of {world.name} succeeded {len(found)} times in {tries} tries of {world.horizon} actions"
    require(len(found) == count, f"{about}, and --demonstrations is {count}. Raise --horizon.")
    return joined(*found)
