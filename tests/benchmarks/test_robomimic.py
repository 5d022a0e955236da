"""Robomimic's tasks by name. The slow tests need robosuite, which `make test-robots` installs."""

import gc
import json

import numpy as np
import pytest

import jaxpo
from jaxpo import InputError
from jaxpo.control.settings import ControlInputs, ControlTraining
from jaxpo.control.setup import ControlSetup
from jaxpo.errors import Unavailable
from jaxpo.sweeps.contents import content_of
from tests import robots
from tests.benchmarks.fixtures import robomimic as fixtures


def opened(settings, **inputs):
    inputs = ControlInputs(model="tiny", data=f"benchmark:robomimic:{settings}", mesh="data=1", **inputs)
    return ControlSetup(inputs, ControlTraining())


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ("task=square", Unavailable, r"square/ph/low_dim_v15.hdf5 is missing.*amandlek/robomimic.*JAXPO_DATA"),
        ("task=tool_hang,observations=image", Unavailable, "demo_v15.*sideview robot0_eye_in_hand --camera_height 240"),
        ("task=toolhang", InputError, "Did you mean 'tool_hang'"),
        ("task=tool_hang,dataset=mh", InputError, "dataset must be ph for tool_hang"),
        ("observations=rgb", InputError, "low_dim or image"),
        ("task=can@test", InputError, "It has all, train, valid"),
    ],
)
def test_a_missing_file_or_a_wrong_name_is_explained(tmp_path, monkeypatch, settings, error, message):
    monkeypatch.setenv("JAXPO_DATA", str(tmp_path))
    with pytest.raises(error, match=message):
        opened(settings)


def test_another_tasks_file_is_refused_and_a_sweep_notices_a_new_file(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXPO_DATA", str(tmp_path))
    (place := tmp_path / "robomimic/can/ph").mkdir(parents=True)
    digests = set()
    for name in ("Lift", "ToolHang"):
        robots.write_file(place / "low_dim_v15.hdf5", [{"actions": np.zeros((1, 7))}], {"type": 1, "env_name": name})
        digests.add(content_of("benchmark:robomimic:task=can"))
    with pytest.raises(InputError, match="must be from PickPlaceCan, and is from ToolHang"):
        opened("task=can")
    assert len(digests) == 2


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    pytest.importorskip("robosuite")
    path = tmp_path_factory.mktemp("data")
    for task in fixtures.ENVIRONMENTS:
        fixtures.write_task(path, task)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAXPO_DATA", str(path))
        yield path


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "horizon", "robots", "cameras"),
    [("can", 400, 1, 2), ("square", 400, 1, 2), ("transport", 700, 2, 4), ("tool_hang", 700, 1, 2)],
)
def test_each_tasks_environments_show_what_its_files_hold(folder, task, horizon, robots, cameras):
    setup = opened(f"task={task},observations=image@train")
    world, shown = setup.world, setup.demonstrations
    assert (world.horizon, shown.observations.shape[1], shown.actions.shape[1]) == (horizon, 9 * robots, 7 * robots)
    # Another copy is reset in between, and its old renderer is collected, which must not touch this one's images.
    first, _, _ = world.reset(0, 0), world.reset(1, 1), gc.collect()
    numbers, images = map(np.array, zip(first, *world.act(0, shown.actions[:-1]).observations, strict=True))
    np.testing.assert_allclose(numbers, shown.observations, atol=1e-4)
    stored = shown.image_histories(np.arange(len(numbers)), 1)[:, 0]
    assert stored.shape[1:] == (cameras, 24, 24, 3) and stored.std(axis=(2, 3, 4)).min() > 10
    assert np.abs(images.astype(int) - stored).mean() < 0.05

    setup = opened(f"task={task}")
    assert setup.world.keys[-1] == "object" and setup.interface.shape.cameras is None
    np.testing.assert_allclose(setup.world.reset(0, 0).numbers, setup.demonstrations.observations[0], atol=1e-6)


@pytest.mark.slow
def test_an_episode_succeeds_by_robosuites_own_rule(folder):
    world = opened("task=can").world
    world.reset(0, 0)
    assert not world.act(0, np.zeros((1, 7))).success
    env = world.simulator.pool[0]._env
    above_its_bin = env.target_bin_placements[env.object_id] + [0, 0, 0.06]
    env.sim.data.set_joint_qpos(env.objects[env.object_id].joints[0], [*above_its_bin, 1, 0, 0, 0])
    assert world.act(0, np.zeros((5, 7)))[1:] == (True, True)


@pytest.mark.slow
def test_a_policy_is_cloned_guided_and_evaluated_again_from_squares_images(folder, tmp_path):
    options = {"data": "benchmark:robomimic:task=square,observations=image", "demonstrations": None, "horizon": 3}
    options |= {"rounds": "guide", "episodes_per_step": 1, "explore_steps": 1, "dynamics_steps": 1, "eval_episodes": 1}
    run = robots.train(tmp_path / "run", **options, parallel_envs=1)
    assert list(run.curve("eval/guided")) == [5] and np.isfinite(run.curve("dynamics/loss")[4])
    assert json.loads((run.path / "config.json").read_text())["environment"] == "robosuite:NutAssemblySquare"
    assert jaxpo.evaluate(run, episodes=1, mesh="data=1")["episode_length"] == 3
