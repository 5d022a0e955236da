"""Demonstrations in Robomimic's HDF5 layout: `data/demo_N/obs/KEY`, `data/demo_N/actions` and `mask/NAME`."""

import contextlib
import dataclasses
import json
import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxpo.control.simulators import imported
from jaxpo.control.trajectories import Trajectories, joined
from jaxpo.control.worlds import World
from jaxpo.errors import InputError, Unavailable, did_you_mean, first_line, require

_MOST_NUMBERS = 50_000_000  # in one array of one demonstration
_ROUNDING = 1e-3

logger = logging.getLogger("jaxpo")


@dataclasses.dataclass(frozen=True)
class DemonstrationFile:
    """`FILE` or `FILE@MASK`."""

    source: str

    @property
    def env_args(self) -> dict[str, Any]:
        with self._opened() as (data, _):
            require("env_args" in data.attrs, f"{self.source} does not say what environment it is from. Give --env.")
            with contextlib.suppress(ValueError, TypeError):
                if isinstance(found := json.loads(data.attrs["env_args"]), dict):
                    return found
        raise InputError(f"{self.source}: env_args is not a JSON object. Give --env.")

    def usual_keys(self, world: World) -> tuple[str, ...]:
        """Those that the simulator prefers, or else every part that is no image."""
        with self._opened() as (data, names):
            observations = self._member(data[names[0]], "obs", is_group=True)
            found = sorted(key for key, part in observations.items() if getattr(part, "ndim", 0) in (1, 2))
        found = [key for key in found if key in world.simulator.keys] or found
        require(found, f"{self.source}: {names[0]}/obs holds no state observations. Images are not supported.")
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
        return dataclasses.replace(found, actions=clipped)

    def _episode(self, demonstration: Any, world: World) -> Trajectories:
        actions = self._array(demonstration, "actions", len(world.bounds[0]), world)
        place = f"{self.source}: {demonstration.name[1:]}"
        require(len(actions), f"{place}/actions is empty.")
        sizes = world.parts if isinstance(world.parts, dict) else dict.fromkeys(world.keys)
        for key in world.keys:
            has = f"It has {', '.join(sizes)}. Choose with --observation-keys."
            require(key in sizes, f"{place}/obs/{key} is not among the observations of {world.name}. {has}")

        def observed(group: str) -> np.ndarray:
            parts = [self._array(self._member(demonstration, group, True), k, sizes[k], world) for k in world.keys]
            for key, part in zip(world.keys, parts, strict=True):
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
        return Trajectories.of_one(np.concatenate([observations, last]), actions, True)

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
        """The `data` group, and the names of its demonstrations by their numbers."""
        name, mask = self.source, ""
        if not Path(name).expanduser().is_file():
            name, _, mask = name.partition("@")
        if not (path := Path(name).expanduser()).is_file():
            raise Unavailable(
                f"There is no data file {name}. Give an HDF5 file of demonstrations, reach or metaworld:TASK."
            )
        h5py = imported("h5py", "An HDF5 file", "control")
        try:
            with h5py.File(path, "r") as file:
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
