"""Policies with cameras, in a small environment whose goal shows only in its images."""

import json
from pathlib import Path

import h5py
import jax
import numpy as np
import pytest

import jaxpo
from jaxpo import InputError
from jaxpo.control import learning, rollouts
from jaxpo.control.rollouts import Actor
from jaxpo.control.settings import ControlInputs, ControlTraining
from jaxpo.control.setup import ControlSetup
from jaxpo.control.simulators import open_simulator
from jaxpo.control.trajectories import Trajectories
from jaxpo.control.worlds import World
from tests import cluster, helpers, robots

KEYS = ("front", "hand", "side")
FILMED = {"env": "tests/robots.py:filmed", "observation_keys": KEYS, "demonstrations": None, "chunk": 2}
ROUND = {"episodes_per_step": 4, "explore_steps": 2, "dynamics_steps": 2, "collect_steps": 2, "ft_steps": 2}


@pytest.fixture(autouse=True)
def at_the_root(monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[2])


def recorded(seed):
    env = robots.filmed()
    seen = [env.reset(seed=seed)[0], *(env.step(np.array([env.goal]))[0] for _ in range(4))]
    arrays = {key: np.array([one[key] for one in seen]) for key in KEYS}
    episode = {f"obs/{key}": values[:-1] for key, values in arrays.items()} | {"actions": np.full((4, 1), env.goal)}
    return episode | {f"next_obs/{key}": values[1:] for key, values in arrays.items()}


def opened(file, env=robots.filmed, keys=KEYS):
    inputs = ControlInputs(model="tiny", data=file, env=env, observation_keys=keys, mesh="data=1")
    return ControlSetup(inputs, ControlTraining())


def test_a_files_images_are_read_only_as_they_are_asked_for(tmp_path, monkeypatch):
    episodes, read, original = [recorded(seed) for seed in range(3)], [], h5py.Dataset.__getitem__
    file = robots.write_file(tmp_path / "d.hdf5", episodes)
    monkeypatch.setattr(h5py.Dataset, "__getitem__", lambda *at: read.append(original(*at)) or read[-1])
    found = opened(file).demonstrations
    assert found.observations.shape == (15, 1) and not any(array.dtype == np.uint8 for array in read)
    read.clear()
    windows = found.take([1, 2]).image_histories(np.array([0, 7, 9]), 2)
    assert [array.shape for array in read] == [(20, 20, 3)] * 12
    for camera, key in enumerate(("front", "side")):
        first, second = (np.concatenate([e[f"obs/{key}"], e[f"next_obs/{key}"][-1:]]) for e in episodes[1:])
        np.testing.assert_array_equal(windows[:, :, camera], [first[[0, 0]], second[1:3], second[3:]])


def test_other_images_make_other_data(tmp_path):
    episodes = recorded(0), recorded(0) | {"obs/side": recorded(0)["obs/side"] + 1}
    files = [robots.write_file(tmp_path / f"{number}.hdf5", [one]) for number, one in enumerate(episodes)]
    assert len({opened(file).demonstrations.digest for file in files}) == 2


def seeing(**parts):
    class Other(robots.Filmed):
        def observe(self):
            return super().observe() | parts

    return Other


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"obs/side": np.zeros((4, 8, 8, 3), np.uint8)}, {}, r"obs/side is uint8 of shape \(4, 8, 8, 3\).*\(4, 20, 20"),
        ({"next_obs/side": np.zeros((4, 20, 20, 3))}, {}, "next_obs/side is float64 of shape"),
        ({}, {"keys": ("front",)}, "needs a part that is no image"),
        ({}, {"env": seeing(side=np.zeros((8, 8, 3), np.uint8))}, "must all have one size"),
        ({}, {"env": seeing(side=np.zeros((3, 20, 20), np.uint8))}, r"must be uint8 of shape \(height, width, 3\)"),
    ],
)
def test_images_that_do_not_fit_are_refused(tmp_path, changes, options, message):
    with pytest.raises(InputError, match=message):
        opened(robots.write_file(tmp_path / "d.hdf5", [recorded(0) | changes]), **options)


def test_a_worlds_first_episode_follows_from_its_seed():
    assert recorded(0)["actions"][0] != recorded(1)["actions"][0]
    world = World(open_simulator(robots.filmed), KEYS)
    world.reset(0, 1)
    assert world.act(0, recorded(1)["actions"]).success


def test_play_keeps_only_the_images_that_are_retained():
    def act(observations, ids, notes):
        assert (observations.images[:, 1, 1, 0, 0, 0] == ids[:, 1]).all()  # the side camera shows the time
        return np.full((2, 3, 1), 0.5), notes

    world, seeds = World(open_simulator(robots.filmed), KEYS), range(6)
    played = rollouts.play(world, Actor(act, history=2), seeds, 2, Trajectories.successes)
    expected = [episode for episode in map(recorded, seeds) if episode["actions"][0] > 0]
    assert not played.trajectories.images and 0 < len(expected) == played.trajectories.success.sum() < 6
    np.testing.assert_array_equal([own[:4, 0] for own in played.retained.images], [e["obs/front"] for e in expected])


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    file = robots.write_file(tmp_path_factory.mktemp("images") / "d.hdf5", map(recorded, range(4)))
    return FILMED | ROUND | {"data": file}


@pytest.mark.slow
def test_a_round_from_images_resumes_and_stores_only_the_images_that_it_trains_on(tmp_path, options, monkeypatch):
    batches, original = [], learning.update
    monkeypatch.setattr(learning, "update", lambda *given: batches.append(given[2]) or original(*given))
    unbroken = robots.train(tmp_path / "unbroken", **options, save_every=1, keep_checkpoints=20)
    explored, kept = robots.slots(unbroken, 4)["explored"], robots.slots(unbroken)["kept"]
    assert explored.observations.shape == (40, 2 * 32 + 1) and not explored.images
    assert [own.shape for own in kept.images] == [(5, 2, 20, 20, 3)] * len(kept) and 11 in unbroken.curve("loss")
    # In fine-tuning each row's images go with its numbers, whether they come from the file or from a rollout.
    crops, interface = batches[-1]["images"][np.arange(24)], jaxpo.control.load_policy(unbroken).interface
    hands = interface.observations.out_of(batches[-1]["observations"])
    np.testing.assert_allclose(crops[:, :, 1, 0, 0, 1] / 50 - 2.5, hands[..., 0].clip(-2.5, 2.5), atol=0.02)
    for steps in (3, 8, 10, None):
        resumed = robots.train(tmp_path / "resumed", steps=steps, **options)
    robots.assert_same_run(resumed, unbroken)
    assert jaxpo.evaluate(unbroken, episodes=4, mesh="data=1")["reward"] == unbroken.curve("eval/reward")[11]
    with pytest.raises(InputError, match=r"cameras, height and width \(2, 20, 20\), but Other has \(2, 8, 8\)"):
        small = np.zeros((8, 8, 3), np.uint8)
        jaxpo.evaluate(unbroken, mesh="data=1", env=seeing(front=small, side=small))


@pytest.mark.slow
@pytest.mark.computes
def test_a_policy_learns_a_goal_that_only_a_camera_shows(tmp_path):
    file = robots.write_file(tmp_path / "d.hdf5", map(recorded, range(12)))
    options = FILMED | {"data": file, "rounds": "none", "clone_steps": 5, "updates_per_step": 50, "batch_size": 16}
    run = robots.train(tmp_path / "run", **options, lr=3e-3, eval_episodes=60, denoising_steps=10)
    assert run.curve("eval/reward")[0] < 0.7 and run.curve("eval/reward")[5] > 0.9
    policy, episode = jaxpo.control.load_policy(run), recorded(100)
    hand, images = episode["obs/hand"][None, :2], np.stack([episode["obs/front"], episode["obs/side"]], 1)[None, :2]
    assert policy(hand, jax.random.key(0), images)[0, 0] == pytest.approx(episode["actions"][0], abs=0.3)
    with pytest.raises(InputError, match=r"uint8 of the shape \(1, 2, 2, 20, 20, 3\)"):
        policy(hand, jax.random.key(0))
    assert json.loads((run.path / "model/policy.json").read_text())["shape"]["cameras"]["count"] == 2


@pytest.mark.slow
def test_two_hosts_train_from_images_as_one_does(tmp_path, options):
    options = robots.SMALL | options | {"optimizer": "sgd", "lr": 0.01, "observation_keys": ",".join(KEYS)}
    shared = {name: value for name, value in options.items() if name not in ("mesh", "quiet", "demonstrations")}
    cluster.train(tmp_path, "reguide", shared | {"out": tmp_path / "two"})
    one, two = robots.train(tmp_path / "one", **options), jaxpo.Run(tmp_path / "two")
    assert 11 in two.curve("loss")
    helpers.assert_close(robots.slots(two)["average"], robots.slots(one)["average"], atol=1e-3)
