"""Small environments, demonstration files and runs for the tests of diffusion policies."""

import json
import types

import jax
import numpy as np

import jaxpo
from jaxpo import codec
from jaxpo.control import reach
from jaxpo.devices.mesh import make_mesh
from jaxpo.runs import checkpoint
from jaxpo.runs.logs import read_lines
from tests import helpers

SMALL = {"model": "tiny", "data": "reach", "demonstrations": 4, "mesh": "data=1", "quiet": True}
SMALL |= {"updates_per_step": 3, "batch_size": 8, "denoising_steps": 4, "parallel_envs": 4}
SMALL |= {"eval_episodes": 4, "test_episodes": 0, "clone_steps": 2}
# Every stage but `phases` has a step inside it to stop at.
ROUND = {"episodes_per_step": 4, "explore_steps": 2, "dynamics_steps": 2, "collect_steps": 2, "ft_steps": 2}
ROUND |= {"env": "tests/robots.py:lenient", "horizon": 60}


class Drifting(reach.Reach):
    """The reaching task's observations. An episode takes 20 actions, and succeeds if it ends right of a line."""

    def __init__(self, line):
        self.line = line

    def reset(self, *, seed):
        self.time = 0
        return super().reset(seed=seed)

    def step(self, action):
        observation, self.time = super().step(action)[0], self.time + 1
        return observation, 0.0, False, self.time == 20, {"is_success": self.time == 20 and observation[0] > self.line}


def lenient(*, line=-0.1):
    return Drifting(line)


class Still:
    """Observes a dict that never changes."""

    action_space = types.SimpleNamespace(low=-np.ones(2), high=np.ones(2))
    spec = types.SimpleNamespace(max_episode_steps=3)

    def reset(self, *, seed, options=None):
        return {"hand": np.zeros(3), "object": np.zeros(2)}, {}

    def step(self, action):
        return self.reset(seed=0)[0], 0.0, False, False, {"success": False}


class Filmed:
    """A hand must end on the side where the front camera shows a square. The other shows the time and the hand."""

    action_space = types.SimpleNamespace(low=-np.ones(1), high=np.ones(1))
    spec = types.SimpleNamespace(max_episode_steps=4)

    def reset(self, *, seed):
        self.goal, self.hand, self.time = np.random.default_rng(seed).choice([-0.5, 0.5]), 0.0, 0
        return self.observe(), {}

    def step(self, action):
        self.hand, self.time = self.hand + float(action[0]), self.time + 1
        return self.observe(), 0.0, False, False, {"success": self.time == 4 and self.hand * self.goal > 0}

    def observe(self):
        front, left = np.zeros((20, 20, 3), np.uint8), 3 if self.goal < 0 else 12
        front[7:12, left : left + 5] = 255
        side = np.full((20, 20, 3), [self.time, np.clip(50 * self.hand + 125, 0, 250), 0], np.uint8)
        return {"hand": np.array([self.hand]), "front": front, "side": side}


def filmed():
    return Filmed()


def train(out, **options):
    given = {name: value for name, value in (SMALL | options).items() if value is not None}
    return jaxpo.train("reguide", out=out, **given)


def write_file(path, episodes, env_args=None, masks=()):
    """Each episode maps paths such as `obs/hand` to arrays."""
    import h5py

    with h5py.File(path, "w") as file:
        data = file.create_group("data")
        if env_args is not None:
            data.attrs["env_args"] = json.dumps(env_args)
        for number, episode in enumerate(episodes):
            for name, values in episode.items():
                data[f"demo_{number}/{name}"] = values
        for name, members in dict(masks).items():
            file[f"mask/{name}"] = np.array(members, "S")
    return str(path)


def slots(run, step=None):
    return checkpoint.restore_slots(run.path, step or checkpoint.saved_steps(run.path)[-1], make_mesh({}))


def assert_same_run(left, right):
    """The left one may have stopped on its way, and evaluated there."""
    stops = left.curve("eval/reward").keys() - right.curve("eval/reward").keys()
    events = [list(read_lines(run.path / "events.jsonl")) for run in (left, right)]
    for ours, theirs in (map(helpers.untimed, (left, right)), events):
        assert [line for line in ours if line["step"] not in stops or not {"eval/reward", "split"} & {*line}] == theirs
    jax.tree.map(np.testing.assert_array_equal, *(codec.encode(slots(run))[1] for run in (left, right)))
