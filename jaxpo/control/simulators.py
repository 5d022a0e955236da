"""What `--env` names: a Gymnasium environment, or something with its `reset`, `step` and `action_space`."""

import atexit
import dataclasses
import functools
import importlib
import json
import logging
import types
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxpo.control import reach, track
from jaxpo.errors import InputError, Unavailable, did_you_mean, first_line, missing_extra, require
from jaxpo.usercode import Function, name_of

METAWORLD = "metaworld:"
_ROBOMIMIC_KEYS = ("eef_pos", "eef_quat", "gripper_qpos")  # of each robot, beside `object`
_IMAGE = "_image"  # after a camera's name


@dataclasses.dataclass(frozen=True)
class Simulator:
    """A kind of environment.

    Attributes:
        make: Gives a new environment.
        horizon: The usual limit on an episode's actions, if the environment does not state one or states a long one.
        expert: A scripted action for each observation.
        view: The two numbers of an observation to draw paths in, each with its label.
        keys: The parts of an observation to use, of those that the demonstrations have.
        pool: Environments that have been made. They are slow to make, and a reset leaves nothing of an episode.
    """

    name: str
    make: Callable[[], Any]
    horizon: int | None = None
    expert: Callable[[np.ndarray], np.ndarray] | None = None
    view: Mapping[str, int] | None = None
    keys: tuple[str, ...] = ()
    pool: dict[int, Any] = dataclasses.field(default_factory=dict)


def has_expert(name: str) -> bool:
    return name in ("reach", "track") or name.startswith(METAWORLD)


def open_simulator(env: str | Function) -> Simulator:
    return Simulator(name_of(env), env) if callable(env) else _named(env)


@functools.lru_cache(maxsize=2)
def _named(name: str) -> Simulator:
    if name == "reach":
        return Simulator(name, reach.Reach, reach.HORIZON, reach.expert, {"x": 0, "y": 1})
    if name == "track":
        return Simulator(name, track.Track, track.HORIZON, track.expert, {"x": 0, "y": 1})
    if name.startswith(METAWORLD):
        return _metaworld(name.removeprefix(METAWORLD))
    gymnasium = imported("gymnasium", f"--env {name}", "control")

    def make() -> Any:
        try:
            return gymnasium.make(name)
        except (gymnasium.error.Error, ImportError) as error:
            kinds = "reach, track, metaworld:TASK, a Gymnasium id or file.py:function"
            raise InputError(f"--env {name}: {first_line(error)} Give {kinds}.") from error

    return Simulator(name, make)


def imported(module: str, user: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError:
        raise missing_extra(user, extra) from None
    except ImportError as error:
        raise Unavailable(f"{user} needs {module}, which could not be imported: {first_line(error)}") from error


def _metaworld(task: str) -> Simulator:
    name = METAWORLD + task
    tasks = imported("metaworld", name, "metaworld").env_dict.ALL_V3_ENVIRONMENTS
    require(task in tasks, f"Meta-World has no task {task!r}.{did_you_mean(task, tasks)}")
    scripted = imported("metaworld.policies", name, "metaworld").ENV_POLICY_MAP[task]()

    def expert(observation: np.ndarray) -> np.ndarray:
        with warnings.catch_warnings(action="ignore"):  # that its actions will be clipped
            return scripted.get_action(observation.astype(float))

    return Simulator(name, lambda: _MetaWorld(tasks[task]()), 200, expert, {"hand y": 1, "hand z": 2})


class _MetaWorld:
    """Each seed places the objects and the goal anew, and the goal is observed. Its own benchmarks fix 50 layouts."""

    def __init__(self, env: Any) -> None:
        env._partially_observable, env._freeze_rand_vec = False, False
        env._set_task_called, env.seeded_rand_vec = True, True
        vars(env).pop("sawyer_observation_space", None)  # cached while the goal was hidden, which clips it to 0
        self._env, self.action_space, self.step = env, env.action_space, env.step
        self.spec = types.SimpleNamespace(max_episode_steps=env.max_path_length)

    def reset(self, *, seed: int) -> Any:
        self._env.seed(seed)
        return self._env.reset()


def from_robomimic(env_args: Mapping[str, Any], source: str, keys: Sequence[str] = ()) -> Simulator:
    """The environment that a file says it was recorded in. It renders only the cameras among `keys`."""
    name, kind, settings = env_args.get("env_name"), env_args.get("type"), env_args.get("env_kwargs", {})
    is_known = isinstance(name, str) and isinstance(settings, dict) and kind in (1, 2)
    require(is_known, f"{source} does not name a robosuite or Gymnasium environment in its env_args. Give --env.")
    if kind == 2:
        # Gymnasium would import the module before a colon, and a file must not choose code to run.
        is_plain = ":" not in str(name) and not settings
        require(is_plain, f"{source} names the environment {name} with a module or settings. Give --env.")
        return _named(name)
    cameras = [key.removesuffix(_IMAGE) for key in keys if key.endswith(_IMAGE)]
    shown: dict[str, Any] = {"has_renderer": False}
    shown |= {"has_offscreen_renderer": bool(cameras), "use_camera_obs": bool(cameras)}
    if cameras:
        shown |= {"camera_names": cameras, "camera_depths": False, "render_gpu_device_id": -1}
    return _robosuite(name, json.dumps(settings | shown, sort_keys=True))


@functools.lru_cache(maxsize=2)
def _robosuite(name: str, settings: str) -> Simulator:
    logging.getLogger("robosuite_logs").disabled = True  # a line or more at every reset
    robosuite = imported("robosuite", f"The robosuite task {name}", "robosuite")
    require(name in robosuite.ALL_ENVIRONMENTS, f"robosuite has no task {name!r}.")
    _release_renderers()
    chosen = json.loads(settings) | {"use_object_obs": True, "ignore_done": True}
    if "type" in (controller := chosen.get("controller_configs") or {}) and "body_parts" not in controller:
        # Recorded before robosuite 1.5, with one controller for the whole robot.
        factory = importlib.import_module("robosuite.controllers.composite.composite_controller_factory")
        robot = np.ravel(chosen["robots"])[0]
        chosen["controller_configs"] = factory.refactor_composite_controller_config(controller, str(robot), ["right"])
    keys = ("object", *(f"robot{number}_{key}" for number in range(2) for key in _ROBOMIMIC_KEYS))
    return Simulator(f"robosuite:{name}", lambda: _Robosuite(robosuite.make(name, **chosen)), 400, keys=keys)


class _Robosuite:
    """Gymnasium's interface, with observations under Robomimic's names."""

    def __init__(self, env: Any) -> None:
        self._env = env
        self.action_space = types.SimpleNamespace(low=env.action_spec[0], high=env.action_spec[1])
        _renderers[self] = env.sim._render_context_offscreen
        atexit.register(_release_renderers)  # only now, so that it runs before robosuite closes the display

    def reset(self, *, seed: int) -> Any:
        if self._env.hard_reset:
            self.release_renderer()
        self._draw_here()
        # It draws from NumPy's global generator, or in later releases from its own, which its parts share.
        before = np.random.get_state()
        np.random.seed(seed)
        self._env.rng.bit_generator.state = np.random.default_rng(seed).bit_generator.state
        try:
            return self._renamed(self._env.reset()), {}
        finally:
            np.random.set_state(before)
            _renderers[self] = self._env.sim._render_context_offscreen

    def step(self, action: np.ndarray) -> Any:
        self._draw_here()
        observation, reward, _, _ = self._env.step(action)
        return self._renamed(observation), reward, False, False, {"success": self._env._check_success()}

    def _draw_here(self) -> None:
        if (renderer := _renderers.get(self)) is not None:
            renderer.gl_ctx.make_current()

    def release_renderer(self) -> None:
        """The next reset makes a new one."""
        self._draw_here()
        if (renderer := _renderers.pop(self, None)) is not None:
            renderer.con.free()
            renderer.gl_ctx.free()
            self._env.sim._render_context_offscreen = None

    @staticmethod
    def _renamed(observation: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """OpenGL's images start at the bottom, and Robomimic's at the top."""
        found = {key: value[::-1] if key.endswith(_IMAGE) else value for key, value in observation.items()}
        return {"object" if key == "object-state" else key: value for key, value in found.items()}


# robosuite draws in whichever OpenGL context is current, and a renderer that is garbage collected deletes its textures
# there too. With several environments that spoils the others' images, so each renderer is held here until it is freed.
_renderers: dict[_Robosuite, Any] = {}


def _release_renderers() -> None:
    for env in list(_renderers):
        env.release_renderer()
