"""Episodes of observations and actions, and the scale that a policy sees them at.

Axes: S states in all E episodes, with O numbers in an observation and A in an action.
Images come from C cameras, and have Y by X pixels.
"""

from __future__ import annotations

import dataclasses
import hashlib
import itertools
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np

from jaxpo.codec import stored_by_name

if TYPE_CHECKING:
    from jaxtyping import Bool, Float, Int, UInt8

# Of the widest observation's range. A number that barely moved in the demonstrations would be magnified without limit.
_LEAST_RANGE = 0.01


class Frames(Protocol):
    """An episode's images at each time: an array, or something that reads them when they are asked for."""

    def __getitem__(self, time: int, /) -> UInt8[np.ndarray, "C Y X 3"]: ...


@stored_by_name
@dataclasses.dataclass(frozen=True)
class Trajectories:
    """Episodes end to end. One of T actions has T + 1 states, and its last state repeats the last action."""

    observations: Float[np.ndarray, "S O"]
    actions: Float[np.ndarray, "S A"]
    sizes: Int[np.ndarray, " E"]
    success: Bool[np.ndarray, " E"]
    images: tuple[Frames, ...] = ()  # of each episode, if there are cameras

    @staticmethod
    def of_one(
        observations: Sequence[np.ndarray] | np.ndarray,
        actions: Sequence | np.ndarray,
        success: bool,
        images: Frames | None = None,
    ) -> Trajectories:
        assert len(observations) == len(actions) + 1
        rows = np.array(observations, np.float32), np.array([*actions, actions[-1]], np.float32)
        return Trajectories(
            *rows, np.array([len(observations)]), np.array([success]), () if images is None else (images,)
        )

    def __len__(self) -> int:
        return len(self.sizes)

    @property
    def episode(self) -> Int[np.ndarray, " S"]:
        return np.repeat(np.arange(len(self)), self.sizes)

    @property
    def time(self) -> Int[np.ndarray, " S"]:
        return np.arange(len(self.actions)) - (np.cumsum(self.sizes) - self.sizes)[self.episode]

    @property
    def left(self) -> Int[np.ndarray, " S"]:
        """How many actions followed each state."""
        return self.sizes[self.episode] - 1 - self.time

    @property
    def digest(self) -> str:
        """Of the images it reads only each episode's first, since they may take many gigabytes."""
        parts = (self.observations, self.actions, self.sizes.astype(np.int64), *(own[0] for own in self.images))
        return hashlib.sha256(b"".join(part.tobytes() for part in parts)).hexdigest()[:16]

    def take(self, episodes: Iterable[int]) -> Trajectories:
        """These episodes, in their order here."""
        chosen = np.isin(np.arange(len(self)), list(episodes))
        states = chosen[self.episode]
        arrays = self.observations[states], self.actions[states], self.sizes[chosen], self.success[chosen]
        return Trajectories(*arrays, tuple(itertools.compress(self.images, chosen)))

    def successes(self, most: int | None = None) -> Trajectories:
        return self.take(np.flatnonzero(self.success)[:most])

    def histories(self, states: Int[np.ndarray, " N"], length: int) -> Float[np.ndarray, "N length O"]:
        """The observations up to each state. Before an episode's start, its first one stands in."""
        return self.observations[states[:, None] - np.minimum(np.arange(length)[::-1], self.time[states, None])]

    def image_histories(self, states: Int[np.ndarray, " N"], length: int) -> UInt8[np.ndarray, "N length C Y X 3"]:
        times = np.maximum(self.time[states, None] - np.arange(length)[::-1], 0)
        windows = zip(self.episode[states], times.tolist(), strict=True)
        return np.array([[self.images[episode][time] for time in window] for episode, window in windows])

    def chunks(self, states: Int[np.ndarray, " N"], length: int) -> Float[np.ndarray, "N length A"]:
        """The actions from each state on. After an episode's end, its last one stands in."""
        return self.actions[states[:, None] + np.minimum(np.arange(length), self.left[states, None])]


def joined(*parts: Trajectories | None) -> Trajectories:
    present = [part for part in parts if part is not None]
    return Trajectories(
        np.concatenate([part.observations for part in present]),
        np.concatenate([part.actions for part in present]),
        np.concatenate([part.sizes for part in present]),
        np.concatenate([part.success for part in present]),
        tuple(frames for part in present for frames in part.images),
    )


class Scale(NamedTuple):
    """Maps `centre ± radius` to [-1, 1]."""

    centre: Float[np.ndarray, " D"]
    radius: Float[np.ndarray, " D"]

    @staticmethod
    def spanning(low: Float[np.ndarray, " D"], high: Float[np.ndarray, " D"], least: float = 0.0) -> Scale:
        radius = (high - low) / 2
        radius = np.maximum(radius, least * radius.max())
        return Scale(((low + high) / 2).astype(np.float32), np.where(radius > 0, radius, 1).astype(np.float32))

    def into(self, values: Float[np.ndarray, "*N D"]) -> Float[np.ndarray, "*N D"]:
        return (values - self.centre) / self.radius

    def out_of(self, values: Float[np.ndarray, "*N D"]) -> Float[np.ndarray, "*N D"]:
        return values * self.radius + self.centre


def scales_for(demonstrations: Trajectories, low: np.ndarray, high: np.ndarray) -> tuple[Scale, Scale]:
    """Of observations and of actions. An action's range is the environment's, or if that is infinite, the data's."""
    observations, actions = demonstrations.observations, demonstrations.actions
    bounds = np.where(np.isfinite(low), low, actions.min(0)), np.where(np.isfinite(high), high, actions.max(0))
    return Scale.spanning(observations.min(0), observations.max(0), _LEAST_RANGE), Scale.spanning(*bounds)
