import sys

import gymnasium
import numpy as np
import pytest

from jaxpo import InputError
from jaxpo.control.settings import ControlInputs, ControlTraining
from jaxpo.control.setup import ControlSetup
from jaxpo.errors import Unavailable
from jaxpo.sweeps.contents import content_of
from tests import robots


def episode(number=0, **changes):
    parts = {"obs/hand": np.full((3, 3), number), "obs/object": np.full((3, 2), -1.0), "actions": np.full((3, 2), 0.5)}
    parts |= {"obs/camera": np.zeros((3, 4, 4, 3), np.uint8), "next_obs/hand": np.full((3, 3), number + 0.5)}
    parts |= {"next_obs/object": np.zeros((3, 2))} | {name.replace("__", "/"): v for name, v in changes.items()}
    return {name: values for name, values in parts.items() if values is not None}


def opened(data, env=robots.Still, **inputs):
    return ControlSetup(ControlInputs(data=str(data), env=env, mesh="data=1", **inputs), ControlTraining())


def test_a_file_is_read_in_numeric_order_without_its_images(tmp_path):
    file = robots.write_file(tmp_path / "d.hdf5", map(episode, range(12)), masks={"valid": ["demo_11", "demo_2"]})
    found = opened(file, demonstrations=11).demonstrations
    assert found.observations[found.time == 0].tolist() == [[n, n, n, -1, -1] for n in range(11)]
    assert found.observations[3].tolist() == [0.5, 0.5, 0.5, 0, 0] and found.sizes.tolist() == [4] * 11
    masked = opened(f"{file}@valid", observation_keys=("object", "hand")).demonstrations
    assert masked.observations[masked.time == 0].tolist() == [[-1, -1, 2, 2, 2], [-1, -1, 11, 11, 11]]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"actions": None}, "data/demo_1 has no 'actions'. It has next_obs, obs"),
        ({"obs__hand": None}, "data/demo_1/obs has no 'hand'"),
        ({"actions": np.zeros((3, 7))}, "data/demo_1/actions has 7 numbers a step, but Still has 2"),
        ({"obs__hand": np.zeros((3, 4))}, "data/demo_1/obs/hand has 4 numbers a step, but Still has 3"),
        ({"obs__hand": np.zeros((2, 3))}, "data/demo_1/obs/hand has 2 steps, and its actions 3"),
        ({"obs__object": [[0, 0], [0, 0], [0, np.nan]]}, "data/demo_1/obs/object has a NaN or an infinity at step 2"),
        ({"actions": [[0, 0], [1e300, 0], [0, 0]]}, "data/demo_1/actions has a NaN or an infinity at step 1"),
        ({"actions": np.zeros((0, 2))}, "data/demo_1/actions is empty"),
        ({"actions": np.array([b"up"] * 3)}, "data/demo_1/actions must hold a row of numbers"),
        ({"actions": None, "actions__arm": np.zeros((3, 2))}, "data/demo_1/actions must be an array"),
    ],
)
def test_a_bad_demonstration_is_refused_by_name(tmp_path, changes, message):
    with pytest.raises(InputError, match=f"d.hdf5: {message}"):
        opened(robots.write_file(tmp_path / "d.hdf5", [episode(), episode(**changes)]))


@pytest.mark.parametrize(
    ("suffix", "inputs", "message"),
    [
        ("", {"demonstrations": 2}, "--demonstrations is 2, but .* has 1"),
        ("", {"observation_keys": ("camera",)}, "obs/camera is not among the observations of Still. It has hand"),
        ("", {"env": None}, "does not say what environment it is from. Give --env"),
        ("", {"env": "reach"}, "hand, object, and reach gives one array.*--observation-keys"),
        ("", {"env": "reach", "observation_keys": ("hand",)}, "obs has 3 numbers in hand, but reach has 4"),
        ("", {"horizon": 4}, "--horizon 4 is above the limit of Still, which is 3"),
        ("@vaild", {}, "mask has no 'vaild'.*Did you mean 'valid'"),
        ("x", {}, "There is no data file"),
    ],
)
def test_options_that_do_not_fit_the_file_are_refused(tmp_path, suffix, inputs, message):
    file = robots.write_file(tmp_path / "d.hdf5", [episode()], masks={"valid": ["demo_0"]})
    with pytest.raises(InputError, match=message):
        opened(file + suffix, **inputs)


def test_actions_outside_the_bounds_are_clipped_with_a_warning(tmp_path, caplog):
    file = robots.write_file(tmp_path / "d.hdf5", [episode(actions=[[0, 3], [0, 0], [0, 0]])])
    assert opened(file).demonstrations.actions[0].tolist() == [0, 1] and "25.0% of the actions" in caplog.text


def test_a_horizon_below_the_demonstrations_length_gets_a_warning(tmp_path, caplog):
    file = robots.write_file(tmp_path / "d.hdf5", [episode()])
    assert opened(file) and not caplog.text
    assert opened(file, horizon=2) and "usually takes 3 actions, but an episode ends after 2" in caplog.text


def test_a_sweep_notices_an_edit_of_a_file_that_it_takes_part_of(tmp_path):
    files = [robots.write_file(tmp_path / f"{number}.hdf5", [episode(number)]) for number in range(2)]
    assert content_of(files[0]) == content_of(f"{files[0]}@train") != content_of(f"{files[1]}@train")


def test_files_of_other_kinds_are_refused(tmp_path, rows_file):
    with pytest.raises(InputError, match=r"rows\.jsonl cannot be read as HDF5"):
        opened(rows_file)
    with pytest.raises(InputError, match="has no demonstrations"):
        opened(robots.write_file(tmp_path / "empty.hdf5", []))
    with pytest.raises(InputError, match="with a module or settings"):
        opened(robots.write_file(tmp_path / "d.hdf5", [episode()], {"type": 2, "env_name": "this:A-v0"}), env=None)


class Registered(robots.Still, gymnasium.Env):
    action_space = gymnasium.spaces.Box(-1, 1, (2,))


def test_a_file_brings_its_gymnasium_environment(tmp_path, monkeypatch):
    spec = gymnasium.envs.registration.EnvSpec("Still-v0", Registered, max_episode_steps=5, disable_env_checker=True)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    file = robots.write_file(tmp_path / "d.hdf5", [episode()], {"type": 2, "env_name": spec.id})
    world = opened(file, env=None).world
    assert (world.name, world.horizon, world.keys) == ("Still-v0", 5, ("hand", "object"))


@pytest.mark.parametrize(
    ("hidden", "inputs", "extra"),
    [
        ("h5py", {}, "control"),
        ("gymnasium", {"env": "Other-v0"}, "control"),
        ("robosuite", {"env": None}, "robosuite"),
        ("metaworld", {"env": "metaworld:reach-v3"}, "metaworld"),
    ],
)
def test_a_missing_extra_names_its_install_command(tmp_path, monkeypatch, hidden, inputs, extra):
    file = robots.write_file(tmp_path / "d.hdf5", [episode()], {"type": 1, "env_name": "Can"})
    monkeypatch.setitem(sys.modules, hidden, None)
    with pytest.raises(Unavailable, match=rf"pip install 'jaxpo\[{extra}\]'"):
        opened(file, **inputs)
