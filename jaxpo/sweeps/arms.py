"""From a sweep's tables to its arms: the rows of the comparison, each with the points that it is tuned over."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from jaxpo.errors import did_you_mean, require
from jaxpo.sweeps.axes import Distribution, flattened, read_grid, read_list, read_random
from jaxpo.usercode import name_of, unwrap

ARM_KEYS = ("method", "baseline", "without", "compare", "args", "grid", "random", "warm_start")
_RESERVED = {"seed": "List them in `seeds`.", "out": "The sweep names each run's folder."}

Settings = dict[str, Any]
WARM = "warm_start."  # before the keys of a warm start, among an arm's own


@dataclasses.dataclass(frozen=True)
class Space:
    """What one `[arms.NAME]` table, or the whole sweep, fixes and varies. A key is in one of the three at most."""

    fixed: Settings
    grid: dict[str, tuple[Any, ...]]
    random: dict[str, Distribution]
    draws: dict[str, int]
    compare: tuple[str, ...]

    @property
    def keys(self) -> list[str]:
        return [*self.fixed, *self.grid, *self.random]

    def runs(self, seeds: int, tuning_seeds: int) -> int:
        arms = math.prod(len(values) for key, values in self.grid.items() if key in self.compare)
        points = math.prod(map(len, self.grid.values())) * (self.draws["points"] if self.random else 1)
        return points * tuning_seeds + arms * seeds if tuning_seeds and points > arms else points * seeds

    def under(self, own: "Space", without: Sequence[str]) -> "Space":
        """An arm's space. Its own keys replace the shared ones, and `without` drops a key with those below it."""

        def kept(table: Mapping[str, Any]) -> dict[str, Any]:
            return {k: v for k, v in table.items() if k not in own.keys and not any(_within(k, w) for w in without)}

        return Space(
            kept(self.fixed) | own.fixed,
            kept(self.grid) | own.grid,
            kept(self.random) | own.random,
            self.draws | own.draws,
            self.compare + own.compare,
        )


@dataclasses.dataclass(frozen=True)
class Arm:
    """One row of the comparison.

    Attributes:
        table: The name of the table that it came from, which makes an arm for each value of the compared keys.
        compared: Those values.
        points: The settings that it is tuned over; one empty point if it is not tuned.
        baseline: The name of the arm that it is compared with, if any.
    """

    table: str
    compared: Settings
    fixed: Settings
    points: tuple[Settings, ...]
    baseline: str | None = None

    @property
    def name(self) -> str:
        return f"{self.table} ({describe(self.compared)})" if self.compared else self.table


def for_the_record(value: Any) -> Any:
    """A setting as JSON, for tables and for the sweep's record."""
    if isinstance(value, list | tuple):
        return ",".join(show(item) for item in value)
    if value is None or isinstance(value, bool | int | float | str):
        return value
    bound = unwrap(value)[1]
    return (name_of(value) + (f"({describe(bound)})" if bound else "")) if callable(value) else str(value)


def show(value: Any) -> str:
    """On one line, whatever it holds."""
    value = for_the_record(value)
    text = f"{value:.12g}" if isinstance(value, float) else str(value).lower() if type(value) is bool else str(value)
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def describe(settings: Mapping[str, Any]) -> str:
    return ", ".join(f"{key}={show(value)}" for key, value in settings.items())


def read_spaces(sweep: Mapping[str, Any]) -> dict[str, Space]:
    """The space of each arm's table, checked but not yet expanded, since it may be huge."""
    shared, tables = _space(sweep, {}, ""), sweep.get("arms")
    if tables is None:
        method = shared.fixed.get("method")
        tables = {"sweep" if method is None else method if isinstance(method, str) else name_of(method): {}}
    require(isinstance(tables, Mapping) and tables, "arms must hold a table for each arm, written [arms.NAME].")
    spaces, inherited = {}, set[str]()
    for name, table in tables.items():
        require(isinstance(name, str) and name.strip() and name.isprintable(), f"{name!r} cannot be an arm's name.")
        require(isinstance(table, Mapping), f"arms.{name} must be a table, written [arms.{name}].")
        without = _names(table, "without", f"arms.{name}.")
        for key in without:
            is_shared = any(_within(shared_key, key) for shared_key in shared.keys)
            require(is_shared, f"arms.{name}.without: no shared key is {key!r}.{did_you_mean(key, shared.keys)}")
        own = _space(table, {key: value for key, value in table.items() if key not in ARM_KEYS}, f"arms.{name}.")
        space = spaces[name] = shared.under(own, without)
        inherited |= set(space.keys) - set(own.keys)
        require("method" in space.keys, f'The arm {name} needs a method, as in method = "grpo".')
        require(not space.random or "points" in space.draws, "[random] needs points, the number of draws.")
        require(space.random or not own.draws, f"[arms.{name}.random] has no key to draw.")
        _require_axes(own.compare, list(space.grid))
    _require_axes(shared.compare, [key for space in spaces.values() for key in space.grid])
    require(not shared.draws or any(space.random for space in spaces.values()), "[random] has no key to draw.")
    for key in shared.keys:
        require(key in inherited, f"Every arm replaces or drops the shared {key}, so it does nothing. Remove it.")
    return spaces


def expand(spaces: Mapping[str, Space], sweep: Mapping[str, Any]) -> list[Arm]:
    """Every arm, with its baseline."""
    arms = []
    for table, space in spaces.items():
        tuned = {key: values for key, values in space.grid.items() if key not in space.compare}
        points = tuple(point | drawn for point in _product(tuned) for drawn in _draws(space))
        compared = {key: values for key, values in space.grid.items() if key in space.compare}
        arms += [Arm(table, values, space.fixed, points) for values in _product(compared)]
    names = [arm.name for arm in arms]
    for name in names:
        require(names.count(name) == 1, f"Two arms are named {name}.")

    own = {name: table["baseline"] for name, table in sweep.get("arms", {}).items() if "baseline" in table}
    default = sweep.get("baseline", arms[0].name if len(spaces) == 1 else arms[0].table)
    for name in (default, *own.values()):
        known = list(dict.fromkeys([*spaces, *names]))
        require(
            isinstance(name, str) and name in known,
            f"The baseline {name!r} is not an arm; they are {', '.join(names)}.{did_you_mean(str(name), known)}",
        )
    for index, arm in enumerate(arms):
        # An arm that is only there to be another's baseline is not itself compared.
        serves = arm.table not in own and {arm.name, arm.table} & set(own.values())
        baseline = None if serves else _baseline_of(arm, own.get(arm.table, default), arms)
        arms[index] = dataclasses.replace(arm, baseline=baseline)
    return arms


def _baseline_of(arm: Arm, named: str, arms: Sequence[Arm]) -> str | None:
    """A table's name stands for the one of its arms that has the same values of the keys that both compare."""
    if named in (arm.name, arm.table):
        return None
    found = [other.name for other in arms if other.name == named] or [
        other.name
        for other in arms
        if other.table == named and all(arm.compared.get(key, value) == value for key, value in other.compared.items())
    ]
    choices = [other.name for other in arms if other.table == named]
    require(len(found) == 1, f"The baseline of {arm.name} is unclear. Give one of these: {'; '.join(choices)}.")
    return found[0]


def _space(table: Mapping[str, Any], flags: Settings, prefix: str) -> Space:
    require(isinstance(table.get("warm_start", {}), Mapping), "warm_start is a table. To start from a run, set model.")
    direct = flags | {key: table[key] for key in ("method", "warm_start") if key in table}
    parts = [flattened(direct, f"[{prefix[:-1]}]" if prefix else "The sweep")]
    parts.append(flattened(table.get("args", {}), f"[{prefix}args]"))
    grid = read_grid(table.get("grid", {}), f"[{prefix}grid]")
    distributions, draws = read_random(table.get("random", {}), f"[{prefix}random]")
    require("grid" not in table or grid, f"[{prefix}grid] is empty.")
    keys = [key for part in (*parts, grid, distributions) for key in part]
    for key in keys:
        require(keys.count(key) == 1, f"{prefix}{key} is given twice. A key is fixed, or in one grid or random table.")
        require(key not in _RESERVED, f"{prefix}{key} cannot be set. {_RESERVED.get(key)}")
    return Space(parts[0] | parts[1], grid, distributions, draws, _names(table, "compare", prefix))


def _names(table: Mapping[str, Any], key: str, prefix: str) -> tuple[str, ...]:
    names = read_list(table[key], prefix + key) if key in table else ()
    require(all(isinstance(name, str) for name in names), f"{prefix}{key} must be a list of keys, in quotes.")
    return names


def _require_axes(compare: Sequence[str], axes: Sequence[str]) -> None:
    for key in compare:
        require(key in axes, f"compare names {key!r}, which is in no grid.{did_you_mean(key, axes)}")


def _within(key: str, owner: str) -> bool:
    return key == owner or key.startswith(f"{owner}.")


def _product(axes: Mapping[str, Sequence[Any]]) -> Iterator[Settings]:
    return (dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values()))


def _draws(space: Space) -> list[Settings]:
    """The same for every arm, so that each gets the same tuning. A point that is drawn twice is run once."""
    numbers, seed = range(space.draws["points"] if space.random else 1), space.draws.get("seed", 0)
    drawn = ({key: how.draw(seed, key, number) for key, how in space.random.items()} for number in numbers)
    return list({repr(point): point for point in drawn}.values())


def split_warm_start(settings: Settings) -> tuple[Settings, Settings]:
    """A run's own settings, and those of its warm start."""
    own = {key: value for key, value in settings.items() if not key.startswith(WARM)}
    return own, {key.removeprefix(WARM): value for key, value in settings.items() if key.startswith(WARM)}
