"""Episodes, their windows, and environments that misbehave."""

import types

import numpy as np
import pytest

from jaxpo import InputError
from jaxpo.control import rollouts
from jaxpo.control.rollouts import Actor
from jaxpo.control.simulators import open_simulator
from jaxpo.control.trajectories import Trajectories, joined, scales_for
from jaxpo.control.worlds import World
from tests import robots


class Counter:
    """Observes its seed and the sum of its actions, and succeeds once the sum reaches the seed."""

    action_space = types.SimpleNamespace(low=np.zeros(1), high=np.full(1, 9))

    def reset(self, *, seed):
        self.state = np.array([seed, 0.0])
        return self.state, {}

    def step(self, action):
        self.state[1] += action[0]
        return self.state, 0.0, False, False, {"success": self.state[1] >= self.state[0]}


@pytest.mark.parametrize("parallel", [1, 3, 8])
def test_episodes_end_at_success_or_the_horizon_whatever_plays_beside_them(parallel):
    def act(observations, ids, notes):
        observations = observations.numbers
        assert observations.shape == (parallel, 2, 2) and (observations[:, 1] == ids).all()
        assert (observations[:, 0, 1] == np.maximum(ids[:, 1].astype(int) - 1, 0)).all()
        return np.ones((parallel, 3, 1)), notes + 1

    seeds, world = [4, 20, 1, 7, 6], World(open_simulator(Counter), limit=7)
    played, notes, _ = rollouts.play(world, Actor(act, history=2, notes=1), seeds, parallel)
    assert played.success.tolist() == [True, False, True, True, True] and (played.sizes - 1).tolist() == [4, 7, 1, 7, 6]
    assert played.observations.tolist() == [[seed, time] for seed in seeds for time in range(min(seed, 7) + 1)]
    assert notes[:7, 0].tolist() == [1, 1, 1, 2, 2, 1, 1] and len(notes) == len(played.actions)


def test_windows_stay_within_their_episode():
    first = Trajectories.of_one([[0], [1], [2]], [[10], [11]], False)
    both = joined(first, None, Trajectories.of_one([[3], [4]], [[13]], True))
    assert both.histories(np.array([0, 2, 3, 4]), 2)[..., 0].tolist() == [[0, 0], [1, 2], [3, 3], [3, 4]]
    assert both.chunks(np.array([0, 1, 3]), 4)[..., 0].tolist() == [[10, 11, 11, 11], [11] * 4, [13] * 4]
    assert both.successes().observations.tolist() == [[3], [4]] and not first.successes()


def test_scales_span_the_data_and_do_not_magnify_a_number_that_hardly_moved():
    episodes = Trajectories.of_one([[0, 5, 7], [4, 5 + 1e-6, 7], [2, 5, 7]], [[0, 1], [0, 3]], True)
    observations, actions = scales_for(episodes, np.array([-2, -np.inf]), np.array([2, np.inf]))
    np.testing.assert_allclose(observations.into(episodes.observations), [[-1, 0, 0], [1, 0, 0], [0, 0, 0]], atol=1e-4)
    assert actions.out_of(np.array([[-1, -1], [1, 1]])).tolist() == [[-2, 1], [2, 3]]


def test_the_reaching_expert_always_succeeds_and_passes_on_both_sides():
    recorded = rollouts.record(world := World(open_simulator("reach")), 200)
    assert recorded.observations[recorded.time == 0].tolist() == [
        world.reset(0, n).numbers.tolist() for n in range(200)
    ]
    beside = recorded.observations[np.abs(recorded.observations[:, 1]) < 0.05, 0]
    assert np.abs(beside).min() > 0.2 and 0.3 < (beside > 0).mean() < 0.7


def test_the_tracks_expert_succeeds_where_its_actions_replayed_in_another_wind_often_fail():
    recorded = rollouts.record(world := World(open_simulator("track")), 50)
    assert recorded.observations[recorded.time == 0].tolist() == [world.reset(0, n).numbers.tolist() for n in range(50)]
    replayed = [(world.reset(0, seed), world.act(0, recorded.take([0]).actions))[1].success for seed in range(50)]
    assert replayed[0] and 0.1 < np.mean(replayed) < 0.7


def changed(**members):
    return type("Changed", (robots.Drifting,), {"__init__": lambda self: None, "line": 0, **members})


ONE = robots.lenient()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"env": changed(step=lambda self, a: (np.zeros(4), 0, False, False, {}))}, "no success signal"),
        ({"env": changed(step=lambda self, a: 1 / 0)}, "failed to step: ZeroDivisionError"),
        ({"env": changed(step=lambda self, a: (np.full(4, np.nan), 0, 0, 0, {}))}, "not finite"),
        ({"env": changed(action_space="Discrete(3)")}, r"flat Box of actions, and Changed has Discrete\(3\)"),
        ({"env": changed(reset=lambda self, seed: (np.zeros(5), {}))}, r"sizes \(4, 2\), but Changed has \(5, 2\)"),
        ({"env": lambda: ONE}, "must make a new environment"),
        ({"env": robots.lenient, "horizon": None}, "states no limit.*--horizon"),
        ({"env": "Absent-v0"}, "--env Absent-v0: .*Gymnasium id"),
        ({"horizon": 5}, "expert of reach succeeded 0 times.*Raise --horizon"),
    ],
)
def test_an_environment_that_cannot_serve_is_refused_by_name(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        robots.train(tmp_path / "run", rounds="none", **{"horizon": 60} | options)
    assert not (tmp_path / "run").exists()
