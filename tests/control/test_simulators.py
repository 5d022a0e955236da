"""The real simulators, which `make test-robots` installs."""

import json

import numpy as np
import pytest

import jaxpo
from jaxpo.control import rollouts, simulators
from jaxpo.control.worlds import World
from tests import robots

pytestmark = pytest.mark.slow

SHORT = {name: value for name, value in robots.ROUND.items() if name not in ("env", "horizon")}
# As in Robomimic's files, which were recorded before robosuite 1.5.
CONTROLLER = {"type": "OSC_POSE", "input_max": 1, "input_min": -1, "kp": 150, "damping": 1, "impedance_mode": "fixed"}
CONTROLLER |= {"output_max": [0.05] * 3 + [0.5] * 3, "output_min": [-0.05] * 3 + [-0.5] * 3, "control_delta": True}
CONTROLLER |= {"kp_limits": [0, 300], "damping_limits": [0, 10], "position_limits": None, "orientation_limits": None}
CONTROLLER |= {"uncouple_pos_ori": True, "interpolation": None, "ramp_ratio": 0.2}
SETTINGS = {"robots": ["Panda"], "control_freq": 20, "controller_configs": CONTROLLER, "has_offscreen_renderer": True}
LIFT = {"type": 1, "env_name": "Lift", "env_kwargs": SETTINGS}


def assert_resets_leave_nothing(world):
    actions = np.random.default_rng(0).uniform(*world.bounds, (20, len(world.bounds[0])))
    first, other, again, copy = (
        np.array([one.numbers for one in (world.reset(place, seed), *world.act(place, actions).observations)])
        for place, seed in ((0, 5), (0, 6), (0, 5), (1, 5))
    )
    assert (first == again).all() and (first == copy).all() and (first[0] != other[0]).any()


@pytest.mark.parametrize("task", ["pick-place-v3", "push-v3", "hammer-v3", "door-open-v3"])
def test_metaworlds_expert_succeeds_and_an_episode_follows_from_its_seed(task):
    pytest.importorskip("metaworld")
    world = World(simulators.open_simulator(f"metaworld:{task}"))
    recorded = rollouts.record(world, 5)
    starts = recorded.observations[recorded.time == 0]
    assert len(np.unique(starts, axis=0)) == 5 and np.abs(recorded.observations[:, -3:]).sum(1).min() > 0
    assert_resets_leave_nothing(world)


def test_reguide_resumes_on_metaworld(tmp_path):
    pytest.importorskip("metaworld")
    options = SHORT | {"data": "metaworld:door-open-v3", "horizon": 120, "updates_per_step": 100, "lr": 3e-3}
    options |= {"clone_steps": 12, "batch_size": 64, "denoising_steps": 10}
    unbroken = robots.train(tmp_path / "unbroken", **options)
    for steps in (13, 18, 20, None):
        resumed = robots.train(tmp_path / "resumed", steps=steps, **options)
    robots.assert_same_run(resumed, unbroken)
    assert 21 in resumed.curve("loss") and resumed.curve("eval/reward")[21] > resumed.curve("eval/reward")[0]
    with pytest.raises(jaxpo.InputError, match="Did you mean 'push-v3'"):
        robots.train(tmp_path / "wrong", data="metaworld:push")


def recorded_lift(env, seed):
    """Hover, descend, grip and lift."""
    (observation, _), steps, gripping = env.reset(seed=seed), [], 0
    for _ in range(150):
        away = observation["cube_pos"] - observation["robot0_eef_pos"]
        gripping += bool(gripping or np.linalg.norm(away) < 0.008)
        move = [0, 0, 1] if gripping > 8 else 12 * (away + np.array([0, 0, 0.05]) * (np.linalg.norm(away[:2]) > 0.01))
        action = np.clip([*move, 0, 0, 0, 1 if gripping else -1], -1, 1)
        steps.append({f"obs/{key}": value for key, value in observation.items()} | {"actions": action})
        observation, *_, info = env.step(action)
        if info["success"]:
            return {name: np.array([step[name] for step in steps]) for name in steps[0]}
    pytest.fail("the script did not lift the cube")


def test_a_file_recorded_from_robosuites_lift_trains(tmp_path):
    pytest.importorskip("robosuite")
    simulator = simulators.from_robomimic(LIFT, "lift")
    episodes = [recorded_lift(simulator.make(), seed) for seed in range(3)]
    file = robots.write_file(tmp_path / "lift.hdf5", episodes, LIFT)
    options = {"data": file, "demonstrations": None, "horizon": 16, "parallel_envs": 2, "rounds": "guide"}
    run = robots.train(tmp_path / "run", **options, episodes_per_step=2, explore_steps=1, dynamics_steps=1)
    policy = jaxpo.control.load_policy(run)
    assert policy.observation_keys == ("object", "robot0_eef_pos", "robot0_eef_quat", "robot0_gripper_qpos")
    assert json.loads((run.path / "config.json").read_text())["environment"] == "robosuite:Lift"
    assert (
        list(run.curve("eval/guided")) == [5] and "first principal component" in (run.path / "events.jsonl").read_text()
    )

    # The file's actions, played again through the adapter, lift the cube.
    world = World(simulator, policy.observation_keys)
    start = world.reset(0, 1).numbers
    np.testing.assert_allclose(start[:10], episodes[1]["obs/object"][0], atol=1e-6)
    assert world.act(0, episodes[1]["actions"]).success
    assert_resets_leave_nothing(world)
