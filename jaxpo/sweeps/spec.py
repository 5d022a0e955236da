"""A sweep file, or the same as a dict, read and checked for its form. `plan` checks the flags in it."""

import dataclasses
import difflib
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxpo.data import files
from jaxpo.errors import InputError, did_you_mean, require
from jaxpo.sweeps import slurm, summaries
from jaxpo.sweeps.arms import Arm, expand, read_spaces
from jaxpo.sweeps.axes import flattened, read_list

FORMAT_VERSION = 1
USUAL_METRICS = ("reward", "accuracy", "auc", "loss")
_MAX_RUNS, _MOST_SEEDS = 1000, 100_000
TABLES = ("args", "grid", "random", "arms", "warm_start", "slurm", "smoke")
KEYS = (
    "format_version",
    "method",
    "seeds",
    "tuning_seeds",
    "baseline",
    "compare",
    "metric",
    "goal",
    "also",
    "effect",
    "max_runs",
    *TABLES,
)


@dataclasses.dataclass(frozen=True)
class Spec:
    directory: Path  # its paths are relative to this
    arms: list[Arm]
    seeds: tuple[int, ...]
    tuning_seeds: tuple[int, ...]
    metric: str | None
    goal: str | None
    also: tuple[str, ...]
    slurm: dict[str, Any]
    effect: float | None
    smoke: dict[str, Any]


def read_spec(source: str | os.PathLike[str] | Mapping[str, Any]) -> Spec:
    if isinstance(source, Mapping):
        return _checked(source, Path.cwd())
    path = Path(source).expanduser()
    require(path.is_file(), f"There is no sweep file {path}.")
    table = files.parse_toml(files.read_text(path, str(path)), str(path))
    try:
        return _checked(table, path.absolute().parent)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _checked(table: Mapping[str, Any], directory: Path) -> Spec:
    version = table.get("format_version", FORMAT_VERSION)
    require(type(version) is int and version >= 1, f"format_version must be {FORMAT_VERSION}, not {version!r}.")
    require(version <= FORMAT_VERSION, f"It has format version {version}. Upgrade jaxpo to read it.")
    for key in table:
        hint = did_you_mean(str(key), KEYS) or f" A flag goes under [args]; the keys here are {', '.join(KEYS)}."
        require(key in KEYS, f"A sweep has no key {key!r}.{hint}")
    require("seeds" in table, "A sweep needs seeds, as in seeds = [0, 1, 2, 3, 4], above its first table.")
    seeds, tuning_seeds = _seeds(table, "seeds"), _seeds(table, "tuning_seeds")
    require(not {*seeds} & {*tuning_seeds}, "tuning_seeds must differ from seeds, or luck would count twice.")

    spaces, most = read_spaces(table), table.get("max_runs", _MAX_RUNS)
    require(type(most) is int and most >= 1, f"max_runs must be a whole number from 1 up, not {most!r}.")
    count = sum(space.runs(len(seeds), len(tuning_seeds)) for space in spaces.values())
    require(count <= most, f"Its settings and seeds make {count:,} runs, above the limit of {most:,}. Raise max_runs.")
    arms = expand(spaces, table)
    is_tuned = any(len(arm.points) > 1 for arm in arms)
    require(is_tuned or not tuning_seeds, "tuning_seeds is given, but no arm has settings to choose among.")
    metric, goal = table.get("metric"), table.get("goal")
    require(goal in (None, "max", "min"), f'goal must be "max" or "min", not {goal!r}.')
    if metric is not None:
        _check_metric(metric, goal)
    also = read_list(table["also"], "also") if "also" in table else ()
    for name in also:
        _check_metric(name, "max", "also")
    effect = table.get("effect")
    is_size = effect is None or (type(effect) in (int, float) and 0 < effect < math.inf)
    require(is_size, f"effect must be a positive number, the smallest difference that matters, not {effect!r}.")
    require(effect is None or len(arms) > 1, "effect is a difference between arms, and this sweep has only one.")
    cluster, smoke = slurm.read_settings(table.get("slurm", {})), flattened(table.get("smoke", {}), "[smoke]")
    return Spec(directory, arms, seeds, tuning_seeds, metric, goal, also, cluster, effect, smoke)


def _seeds(table: Mapping[str, Any], key: str) -> tuple[int, ...]:
    given, example = table.get(key), "as in [0, 1, 2, 3, 4] or { first = 0, count = 5 }"
    require(type(given) is not int, f"{key} must list the seeds themselves, {example}.")
    if isinstance(given, Mapping):
        is_range = given.keys() == {"first", "count"} and all(type(number) is int for number in given.values())
        require(is_range, f"{key} must be a list or a range of whole numbers, {example}.")
        require(given["count"] <= _MOST_SEEDS, f"{key} has a count of {given['count']:,}, above {_MOST_SEEDS:,}.")
        given = range(given["first"], given["first"] + given["count"])
    seeds = read_list(given, key) if key in table else ()
    for seed in seeds:
        require(type(seed) is int and 0 <= seed < 2**32, f"{key} must be whole numbers from 0 up, not {seed!r}.")
    return seeds


def _check_metric(metric: Any, goal: str | None, key: str = "metric") -> None:
    """A method may log any name, so only the runs can show that one exists."""
    require(isinstance(metric, str) and metric, f'{key} must be a name such as "reward", not {metric!r}.')
    if (summary := summaries.parse(metric)) is not None:
        metric, goal = summary.metric, goal if summary.threshold is None else "min"
        if key == "also":
            metric = metric.removeprefix("train/")
    split, _, name = metric.partition("/")
    require(
        split not in ("eval", "test", "train"),
        f"Give the metric as {name!r}. It is read on validation to choose settings, and on test to report them.",
    )
    close = [] if "/" in metric else difflib.get_close_matches(metric, USUAL_METRICS, 1, cutoff=0.8)
    require(close in ([], [metric]), f"There is no metric {metric!r}.{did_you_mean(metric, close)}")
    require(goal or split in USUAL_METRICS, f'Say whether more {metric} is better, with goal = "max" or "min".')
