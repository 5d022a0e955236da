"""A quick task in which errors compound: drive a point along a narrow, winding track, while a wind pushes it aside."""

import math
import types
from typing import Any

import numpy as np

HORIZON = 96
_SPEED, _BEND, _HALF_WIDTH, _WIND = 0.03, 0.25, 0.1, 0.008


def centre(x: float) -> float:
    return _BEND * math.sin(math.pi * x)


class Track:
    """It observes the point and acts by a velocity. It succeeds at x = 1, and leaving the track ends the episode."""

    action_space = types.SimpleNamespace(low=-np.ones(2), high=np.ones(2))

    def reset(self, *, seed: int) -> tuple[np.ndarray, dict[str, Any]]:
        self._rng = np.random.default_rng(seed)
        self._x, self._y = -1.0, self._rng.uniform(-_HALF_WIDTH, _HALF_WIDTH) / 2
        return np.array([self._x, self._y]), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        forward, sideways = (min(max(part, -1.0), 1.0) for part in action.tolist())
        self._x += _SPEED * forward
        self._y += _SPEED * sideways + self._rng.normal(0, _WIND)
        is_off = abs(self._y - centre(self._x)) > _HALF_WIDTH
        success = self._x >= 1 and not is_off
        return np.array([self._x, self._y]), float(success), is_off, False, {"success": success}


def expert(observation: np.ndarray) -> np.ndarray:
    """Heads for the track's centre, four steps ahead."""
    x, y = observation
    return np.array([0.9, (centre(x + 4 * 0.9 * _SPEED) - y) / (4 * _SPEED)])
