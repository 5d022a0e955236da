"""A simulator's environments as a policy meets them: flat observations, a success signal, and failures by name."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxpo.control.simulators import Simulator
from jaxpo.errors import InputError, did_you_mean, require
from jaxpo.models.diffusion import Observations
from jaxpo.usercode import describe_failure

if TYPE_CHECKING:
    from jaxtyping import Float

_SUCCESS_KEYS = ("success", "is_success")


class Segment(NamedTuple):
    """The observation after each action that was taken, and how the episode stands then."""

    observations: list[Observations]
    success: bool
    ended: bool


@dataclasses.dataclass(frozen=True)
class World:
    """Numbered copies of one environment. An episode ends at its first success.

    Attributes:
        keys: The parts of an observation that is a dict, in the order in which they are joined. Those with three
            axes are cameras.
        limit: What `--horizon` gave.
    """

    simulator: Simulator
    keys: tuple[str, ...] = ()
    limit: int | None = None

    @property
    def name(self) -> str:
        return self.simulator.name

    @functools.cached_property
    def horizon(self) -> int:
        own = getattr(getattr(self._env(0), "spec", None), "max_episode_steps", None)
        horizon = self.limit or self.simulator.horizon or own or 0
        require(horizon, f"The environment {self.name} states no limit on an episode's length. Give --horizon.")
        require(horizon <= (own or horizon), f"--horizon {horizon} is above the limit of {self.name}, which is {own}.")
        return horizon

    @functools.cached_property
    def bounds(self) -> tuple[Float[np.ndarray, " A"], Float[np.ndarray, " A"]]:
        space = getattr(self._env(0), "action_space", None)
        is_box = hasattr(space, "low") and np.ndim(space.low) == 1  # type: ignore[union-attr]
        require(is_box, f"A diffusion policy needs a flat Box of actions, and {self.name} has {space}.")
        return np.asarray(space.low, np.float32), np.asarray(space.high, np.float32)  # type: ignore[union-attr]

    @functools.cached_property
    def parts(self) -> dict[str, int] | int:
        """The size of each part of an observation that is a dict, or else of the whole."""
        if isinstance(self._example, Mapping):
            return {key: np.size(value) for key, value in self._example.items()}
        return np.size(self._example)

    @functools.cached_property
    def cameras(self) -> dict[str, tuple[int, ...]]:
        """The shape of each camera's images."""
        if not isinstance(self._example, Mapping):
            return {}
        images = {key: np.asarray(self._example[key]) for key in self.keys if np.ndim(self._example.get(key, 0)) == 3}
        for key, image in images.items():
            about = f"The image {key} of {self.name} must be uint8 of shape (height, width, 3)"
            require(image.dtype == np.uint8 and image.shape[2] == 3, f"{about}, not {image.dtype} of {image.shape}.")
        shapes = {key: image.shape for key, image in images.items()}
        require(len(set(shapes.values())) <= 1, f"The images of {self.name} must all have one size, and are {shapes}.")
        has_numbers = not shapes or len(shapes) < len(self.keys)
        require(has_numbers, "--observation-keys needs a part that is no image, such as the hand's position.")
        return shapes

    @property
    def example(self) -> Observations:
        return self._observed(self._example)

    @functools.cached_property
    def _example(self) -> Any:
        with self._blamed("reset"):
            return self._env(0).reset(seed=0)[0]

    def check(self) -> None:
        """Some environments give their success signal only as an episode ends, so this plays up to a whole one."""
        self._env(1)
        self.reset(0, 0)
        action = np.clip(np.zeros_like(self.bounds[0]), *self.bounds)
        for _ in range(self.horizon):
            _, ended, info = self._step(0, action)
            if any(key in info for key in _SUCCESS_KEYS):
                return
            if ended:
                break
        raise InputError(f"The environment {self.name} gives no success signal: put success or is_success in its info.")

    def reset(self, copy: int, seed: int) -> Observations:
        self.cameras  # noqa: B018  # finding them resets the first copy, which must not happen within an episode
        with self._blamed("reset"):
            return self._observed(self._env(copy).reset(seed=seed)[0])

    def act(self, copy: int, actions: Float[np.ndarray, "T A"]) -> Segment:
        observations = []
        for action in actions:
            observation, ended, info = self._step(copy, action)
            observations.append(observation)
            if (success := any(info.get(key) for key in _SUCCESS_KEYS)) or ended:
                return Segment(observations, success, True)
        return Segment(observations, False, False)

    def _step(self, copy: int, action: np.ndarray) -> tuple[Observations, bool, Mapping[str, Any]]:
        with self._blamed("step"):
            observation, _, terminated, truncated, info = self._env(copy).step(action.copy())
            return self._observed(observation), bool(terminated or truncated), info or {}

    def _observed(self, observation: Any) -> Observations:
        images = None
        if isinstance(observation, Mapping):
            for key in self.keys:
                if key not in observation:
                    raise InputError(f"{self.name} does not observe {key!r}.{did_you_mean(key, observation)}")
            if self.cameras:
                images = np.stack([observation[key] for key in self.cameras])
            observation = np.concatenate([np.ravel(observation[key]) for key in self.keys if key not in self.cameras])
        numbers = np.array(observation, np.float32).ravel()
        if not np.isfinite(numbers).all():
            raise InputError(f"The environment {self.name} gave an observation that is not finite.")
        return Observations(numbers, images)

    def _env(self, copy: int) -> Any:
        if copy not in self.simulator.pool:
            with self._blamed("start"):
                env = self.simulator.make()
            is_new = not any(env is other for other in self.simulator.pool.values())
            require(is_new, f"--env {self.name} must make a new environment at every call.")
            self.simulator.pool[copy] = env
        return self.simulator.pool[copy]

    @contextlib.contextmanager
    def _blamed(self, doing: str) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except Exception as error:
            raise InputError(f"The environment {self.name} failed to {doing}: {describe_failure(error)}") from error
