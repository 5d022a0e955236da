"""A quick task with Gymnasium's interface and no need of it: steer a point around a disc to a goal behind it."""

import types
from typing import Any

import numpy as np

HORIZON = 60
_SPEED, _DISC, _CLEARANCE, _TOLERANCE = 0.05, 0.2, 0.5, 0.12


class Reach:
    """It observes the point and the goal, and acts by a velocity. Touching the disc ends the episode."""

    action_space = types.SimpleNamespace(low=-np.ones(2), high=np.ones(2))

    def reset(self, *, seed: int) -> tuple[np.ndarray, dict[str, Any]]:
        self._state = np.random.RandomState(seed).uniform([-0.2, -0.9, -0.8, 0.5], [0.2, -0.7, 0.8, 0.9])
        return self._state.copy(), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        point, goal = self._state[:2], self._state[2:]
        point += _SPEED * np.clip(action, -1, 1)
        success = bool(np.linalg.norm(point - goal) < _TOLERANCE)
        return self._state.copy(), float(success), bool(np.linalg.norm(point) < _DISC), False, {"success": success}


def expert(observation: np.ndarray) -> np.ndarray:
    """Passes the disc on the side that it starts on, so near the middle the demonstrations go both ways."""
    point, goal = observation[:2], observation[2:]
    along = np.clip(-point @ (goal - point) / ((goal - point) ** 2).sum(), 0, 1)
    if point[1] < -0.05:
        goal = np.array([np.copysign(_CLEARANCE, point[0]), 0.0])
    elif np.linalg.norm(point + along * (goal - point)) < _DISC + 0.05:
        goal = np.array([point[0] / 2, _CLEARANCE + 0.1])
    return (goal - point) / max(float(np.linalg.norm(goal - point)), _SPEED)
