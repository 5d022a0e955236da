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
from jaxpo.usercode import describe_failure

if TYPE_CHECKING:
    from jaxtyping import Float

_SUCCESS_KEYS = ("success", "is_success")


class Segment(NamedTuple):
    """The observation after each action that was taken, and how the episode stands then."""

    observations: list[np.ndarray]
    success: bool
    ended: bool


@dataclasses.dataclass(frozen=True)
class World:
    """Numbered copies of one environment. An episode ends at its first success.

    Attributes:
        keys: The parts of an observation that is a dict, in the order in which they are joined.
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
        with self._blamed("reset"):
            observation, _ = self._env(0).reset(seed=0)
            if isinstance(observation, Mapping):
                return {key: np.size(value) for key, value in observation.items()}
            return np.size(observation)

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

    def reset(self, copy: int, seed: int) -> Float[np.ndarray, " O"]:
        with self._blamed("reset"):
            return self._flat(self._env(copy).reset(seed=seed)[0])

    def act(self, copy: int, actions: Float[np.ndarray, "T A"]) -> Segment:
        observations = []
        for action in actions:
            observation, ended, info = self._step(copy, action)
            observations.append(observation)
            if (success := any(info.get(key) for key in _SUCCESS_KEYS)) or ended:
                return Segment(observations, success, True)
        return Segment(observations, False, False)

    def _step(self, copy: int, action: np.ndarray) -> tuple[np.ndarray, bool, Mapping[str, Any]]:
        with self._blamed("step"):
            observation, _, terminated, truncated, info = self._env(copy).step(action.copy())
            return self._flat(observation), bool(terminated or truncated), info or {}

    def _flat(self, observation: Any) -> Float[np.ndarray, " O"]:
        if isinstance(observation, Mapping):
            for key in self.keys:
                if key not in observation:
                    raise InputError(f"{self.name} does not observe {key!r}.{did_you_mean(key, observation)}")
            observation = np.concatenate([np.ravel(observation[key]) for key in self.keys])
        flat = np.array(observation, np.float32).ravel()
        require(np.isfinite(flat).all(), f"The environment {self.name} gave an observation that is not finite.")
        return flat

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
