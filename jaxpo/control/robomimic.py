"""Demonstrations in Robomimic's HDF5 layout: `data/demo_N/obs/KEY`, `data/demo_N/actions` and `mask/NAME`."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxpo.control.simulators import Simulator, from_robomimic, imported
from jaxpo.control.trajectories import Trajectories, joined
from jaxpo.control.worlds import World
from jaxpo.data import benchmarks
from jaxpo.errors import InputError, Unavailable, did_you_mean, first_line, require

if TYPE_CHECKING:
    from jaxtyping import UInt8

_MOST_NUMBERS = 50_000_000  # in one array of one demonstration
_ROUNDING = 1e-3

logger = logging.getLogger("jaxpo")


@dataclasses.dataclass(frozen=True)
class DemonstrationFile:
    """`FILE` or `FILE@MASK`. A benchmark also states its task's environment, observations and horizon."""

    source: str
    environment: str | None = None
    keys: tuple[str, ...] = ()
    horizon: int | None = None

    @staticmethod
    def named(data: str) -> DemonstrationFile:
        if not benchmarks.is_benchmark(data):
            return DemonstrationFile(data)
        row = next(iter(benchmarks.read(data, benchmarks.splits_of(data)[0])))
        require("demonstrations" in row, f"{data} holds no robot's demonstrations.")
        return DemonstrationFile(row["demonstrations"], row["environment"], row["observation_keys"], row["horizon"])

    @property
    def env_args(self) -> dict[str, Any]:
        with self._opened() as (data, _):
            require("env_args" in data.attrs, f"{self.source} does not say what environment it is from. Give --env.")
            with contextlib.suppress(ValueError, TypeError):
                if isinstance(found := json.loads(data.attrs["env_args"]), dict):
                    return found
        raise InputError(f"{self.source}: env_args is not a JSON object. Give --env.")

    def simulator(self, keys: tuple[str, ...]) -> Simulator:
        """The one that it was recorded in."""
        env_args = self.env_args
        about = f"{self.source} must be from {self.environment}, and is from {env_args.get('env_name')}"
        require(self.environment in (None, env_args.get("env_name")), f"{about}. Is it in another task's folder?")
        return from_robomimic(env_args, self.source, keys)

    def usual_keys(self, world: World) -> tuple[str, ...]:
        """Those that the simulator prefers, or else every part that is no image."""
        with self._opened() as (data, names):
            observations = self._member(data[names[0]], "obs", is_group=True)
            found = sorted(key for key, part in observations.items() if getattr(part, "ndim", 0) in (1, 2))
        found = [key for key in found if key in world.simulator.keys] or found
        require(found, f"{self.source}: {names[0]}/obs holds only images, and a policy also needs numbers.")
        require(
            len(found) == 1 or isinstance(world.parts, dict),
            f"{self.source} has the observations {', '.join(found)}, and {world.name} gives one array. "
            "Say which make it up, in order, with --observation-keys.",
        )
        return tuple(found)

    def read(self, world: World, count: int | None) -> Trajectories:
        """The first `count` demonstrations, checked against the environment."""
        with self._opened() as (data, names):
            require((count or 0) <= len(names), f"--demonstrations is {count}, but {self.source} has {len(names)}.")
            found = joined(*(self._episode(data[name], world) for name in names[:count]))
        clipped = np.clip(found.actions, *world.bounds)
        if (share := (np.abs(clipped - found.actions) > _ROUNDING).any(axis=1).mean()) > 0:
            about = f"{share:.1%} of the actions in {self.source} are outside the bounds of {world.name}"
            logger.warning("%s, and are clipped. Were they recorded with another controller?", about)
        if (usual := int(np.median(found.sizes)) - 1) > world.horizon:
            about = f"A demonstration of {self.source} usually takes {usual} actions"
            logger.warning("%s, but an episode ends after %d. Raise --horizon.", about, world.horizon)
        return dataclasses.replace(found, actions=clipped)

    def _episode(self, demonstration: Any, world: World) -> Trajectories:
        actions = self._array(demonstration, "actions", len(world.bounds[0]), world)
        place = f"{self.source}: {demonstration.name[1:]}"
        require(len(actions), f"{place}/actions is empty.")
        sizes = world.parts if isinstance(world.parts, dict) else dict.fromkeys(world.keys)
        for key in world.keys:
            has = f"It has {', '.join(sizes)}. Choose with --observation-keys."
            require(key in sizes, f"{place}/obs/{key} is not among the observations of {world.name}. {has}")

        keys = [key for key in world.keys if key not in world.cameras]

        def observed(group: str) -> np.ndarray:
            parts = [self._array(self._member(demonstration, group, True), k, sizes[k], world) for k in keys]
            for key, part in zip(keys, parts, strict=True):
                require(
                    len(part) == len(actions),
                    f"{place}/{group}/{key} has {len(part)} steps, and its actions {len(actions)}.",
                )
            return np.concatenate(parts, axis=1)

        observations = observed("obs")
        fits = isinstance(world.parts, dict) or observations.shape[1] == world.parts
        about = f"{place}/obs has {observations.shape[1]} numbers in {', '.join(world.keys)}"
        require(fits, f"{about}, but {world.name} has {world.parts}.")
        last = (observed("next_obs") if "next_obs" in demonstration else observations)[-1:]
        images = self._frames(demonstration, len(actions), world) if world.cameras else None
        return Trajectories.of_one(np.concatenate([observations, last]), actions, True, images)

    def _frames(self, demonstration: Any, steps: int, world: World) -> _FileFrames:
        def cameras(name: str) -> list[Any]:
            group = self._member(demonstration, name, True)
            for key, shape in world.cameras.items():
                stored = self._member(group, key)
                about = f"{self.source}: {stored.name[1:]} is {stored.dtype} of shape {stored.shape}"
                fits = stored.dtype == np.uint8 and stored.shape == (steps, *shape)
                require(fits, f"{about}. Its actions and {world.name} call for uint8 of shape {(steps, *shape)}.")
            return [group[key] for key in world.cameras]

        return _FileFrames(self.source, cameras("obs"), cameras("next_obs" if "next_obs" in demonstration else "obs"))

    def _array(self, group: Any, key: str, width: int | None, world: World) -> np.ndarray:
        stored = self._member(group, key)
        place = f"{self.source}: {stored.name[1:]}"
        is_table = stored.dtype.kind in "fiub" and stored.ndim in (1, 2)
        require(
            is_table, f"{place} must hold a row of numbers for each step, not {stored.dtype} of shape {stored.shape}."
        )
        require(
            stored.size <= _MOST_NUMBERS, f"{place} has {stored.size:,} numbers, above the limit of {_MOST_NUMBERS:,}."
        )
        with np.errstate(over="ignore"):
            values = stored[()].astype(np.float32)
        values = values[:, None] if values.ndim == 1 else values
        require(
            width in (None, values.shape[1]),
            f"{place} has {values.shape[1]} numbers a step, but {world.name} has {width}.",
        )
        bad = np.flatnonzero(~np.isfinite(values).all(axis=1))
        require(not len(bad), f"{place} has a NaN or an infinity at step {bad[:1].sum()}.")
        return values

    def _member(self, group: Any, key: str, is_group: bool = False) -> Any:
        place = f"{self.source}: {group.name[1:]}".removesuffix(": ")
        require(hasattr(group, "keys"), f"{place} must be a group.")
        require(
            key in group,
            f"{place} has no {key!r}. It has {', '.join(list(group)[:12]) or 'nothing'}.{did_you_mean(key, group)}",
        )
        kind = "a group" if is_group else "an array"
        require(hasattr(group[key], "keys") == is_group, f"{self.source}: {group[key].name[1:]} must be {kind}.")
        return group[key]

    @contextlib.contextmanager
    def _opened(self) -> Iterator[tuple[Any, list[str]]]:
        """The `data` group, and the names of its demonstrations by their numbers.

        h5py closes the file once nothing refers to it, which for one with images is at the end of the run.
        """
        name, mask = self.source, ""
        if not Path(name).expanduser().is_file():
            name, _, mask = name.partition("@")
        if not (path := Path(name).expanduser()).is_file():
            kinds = "an HDF5 file of demonstrations, benchmark:robomimic, reach, track or metaworld:TASK"
            raise Unavailable(f"There is no data file {name}. Give {kinds}.")
        h5py = imported("h5py", "An HDF5 file", "control")
        try:
            file = h5py.File(path, "r")
            data = self._member(file, "data", is_group=True)
            names = list(data)
            if mask:
                names = list(self._member(self._member(file, "mask", is_group=True), mask).asstr()[()])
            require(names, f"{self.source} has no demonstrations.")
            for one in names:
                self._member(data, one, is_group=True)
            yield data, sorted(names, key=lambda one: (int(re.sub(r"\D", "", one) or 0), one))
        except (OSError, KeyError, TypeError) as error:
            raise InputError(f"{name} cannot be read as HDF5: {first_line(error)}") from error


@dataclasses.dataclass(frozen=True)
class _FileFrames:
    """A demonstration's images, which stay in the file. The last of `following` shows its final state."""

    source: str
    cameras: list[Any]
    following: list[Any]

    def __getitem__(self, time: int) -> UInt8[np.ndarray, "C Y X 3"]:
        try:
            if time == len(self.cameras[0]):
                return np.stack([camera[-1] for camera in self.following])
            return np.stack([camera[time] for camera in self.cameras])
        except OSError as error:
            raise InputError(f"An image of {self.source} cannot be read: {first_line(error)}") from error
