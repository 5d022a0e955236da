"""Call reward functions on episodes: one at a time or in TRL's batch style, plain or async."""

import asyncio
import dataclasses
import functools
import inspect
import logging
import math
import os
import re
import threading
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from jaxpo.data import benchmarks, conventions, mixes, rows
from jaxpo.data.sources import Row, Task
from jaxpo.devices import hosts
from jaxpo.errors import InputError, require
from jaxpo.rewards.builtin import BUILT_IN, REFERENCE_CHECKS
from jaxpo.rewards.watch import watching
from jaxpo.rollout.episodes import Episode, Turn
from jaxpo.usercode import Function, describe_failure, is_built_in, load_function, name_of, unwrap

_SINGLE_NAMES = ("prompt", "completion", "completion_ids", "episode")
_BATCH_NAMES = ("prompts", "completions", "completion_ids", "trainer_state", "episodes", "log_metric", "log_extra")
_SCOPED = re.compile(rf"({mixes.NAME}(?:\+{mixes.NAME})*)=(.+)")
_TOTALS = ("score", "reward", "total", "overall")  # the key that holds the reward, in a dict with other figures

logger = logging.getLogger("jaxpo")


@dataclasses.dataclass(frozen=True)
class RewardModel:
    """Stands for a reward model until the `rewards` slot, which knows the run's devices, loads it."""

    model: str

    def __call__(self, episodes: Sequence[Episode]) -> list[float | None]:
        raise InputError(f"The reward model {self.model} works only as a --reward, or in the rewards slot.")


@dataclasses.dataclass(frozen=True)
class Reward:
    """A reward function and its weight in the sum."""

    function: Function
    weight: float = 1.0
    given_as: str | None = dataclasses.field(default=None, compare=False)  # the name that it was loaded by
    is_essential: bool = False  # an episode that it does not score is unscored, whatever the others give
    uses_mesh: bool = False  # so every host calls it, with every episode
    source_names: tuple[str, ...] | None = None  # it scores only the rows of these sources of a mix

    def applies_to(self, row: Row) -> bool:
        return self.source_names is None or row.get(mixes.COLUMN) in self.source_names

    @property
    def takes_threads(self) -> bool:
        """The built-in rewards wait for nothing, and `math_verify` has its time limit on the main thread alone."""
        return not (self.uses_mesh or is_built_in(self.function))

    @functools.cached_property
    def name(self) -> str:
        return Path(self.given_as.rpartition(":")[2]).name if self.given_as else name_of(self.function)

    @functools.cached_property
    def parameters(self) -> Mapping[str, inspect.Parameter]:
        return inspect.signature(self.function).parameters

    @functools.cached_property
    def _settings(self) -> frozenset[str]:
        """Its keyword-only parameters that have defaults, which no column replaces."""
        named = self.parameters.items()
        return frozenset(name for name, p in named if p.kind is p.KEYWORD_ONLY and p.default is not p.empty)

    @functools.cached_property
    def _takes_all(self) -> bool:
        return any(parameter.kind is parameter.VAR_KEYWORD for parameter in self.parameters.values())

    @property
    def is_batched(self) -> bool:
        """TRL's functions name a plural, or take `**kwargs` and name nothing that only one episode has."""
        names = self.parameters.keys()
        return bool(names & {"completions", "prompts", "episodes"}) or (
            self._takes_all and not names & {"completion", "prompt", "episode"}
        )


# What one reward gave one episode: the numbers that are summed, and those that are only logged.
_Numbers = tuple[dict[str, float | None], dict[str, float]]
_Named = str | os.PathLike[str] | Function
RewardSpec = _Named | Reward | Sequence[_Named | Reward | tuple[float, _Named]] | Mapping[str, Any]


def resolve_rewards(spec: RewardSpec) -> tuple[Reward, ...]:
    """Rewards from `final_number,0.2*my.py:style`, a function, a model, a list of them, or a dict by source."""
    if isinstance(spec, Mapping):
        by_source = ((tuple(names.split("+")), resolve_rewards(own)) for names, own in spec.items())
        spec = [dataclasses.replace(reward, source_names=names) for names, own in by_source for reward in own]
    if isinstance(spec, str):
        spec = [part.strip() for part in spec.split(",")]
    resolved = []
    for item in spec if isinstance(spec, Sequence) else [spec]:
        if isinstance(item, Reward):
            resolved.append(item)
            continue
        weight, function = item if isinstance(item, tuple) else (1.0, item)
        name = sources = None
        if isinstance(function, str | os.PathLike):
            sources, factor, name = split_prefix(os.fspath(function))
            weight *= factor
            function = RewardModel(name) if names_a_model(name) else load_reward(name)
        require(callable(function), f"--reward must be a name or a function, not {function!r}.")
        resolved.append(Reward(function, float(weight), name, source_names=sources))
    require(resolved, "--reward names no reward.")
    return tuple(resolved)


def load_reward(name: str) -> Function:
    """A built-in reward by its name, or your own as `file.py:function`."""
    return load_function(name, by_name(), "reward")


def by_name() -> dict[str, Function]:
    return BUILT_IN | benchmarks.table("REWARDS")


def names_a_model(name: str) -> bool:
    """A folder, or a hub name."""
    is_function = name in by_name() or ".py:" in name or name.endswith(".py")
    return not is_function and name != "" and ("/" in name or Path(name.partition("@")[0]).expanduser().is_dir())


def split_prefix(spec: str) -> tuple[tuple[str, ...] | None, float, str]:
    """The sources, the weight and the name in `math+aime=0.5*final_number`."""
    scoped = None if Path(spec.partition(":")[0][:255]).exists() else _SCOPED.fullmatch(spec)
    sources, spec = (tuple(scoped[1].split("+")), scoped[2]) if scoped else (None, spec)
    weighted = re.fullmatch(r"([-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)\s*\*\s*(.+)", spec)
    return (sources, float(weighted[1]), weighted[2]) if weighted else (sources, 1.0, spec)


def with_prefix(reward: Reward, name: str) -> str:
    """The inverse of `split_prefix`."""
    weighted = name if reward.weight == 1 else f"{reward.weight!r}*{name}"
    return weighted if reward.source_names is None else f"{'+'.join(reward.source_names)}={weighted}"


def check_rewards(rewards: Sequence[Reward], tasks: Iterable[Task]) -> None:
    """Refuse, before training, a row that lacks a column that a reward needs, or that a built-in cannot grade."""
    built_in = list(by_name().values())
    for task in tasks:
        applying = [reward for reward in rewards if reward.applies_to(task.row)]
        if rewards and not applying:
            name = task.row.get(mixes.COLUMN)
            fix = f"Add one as {name}=REWARD." if name else "Name its data as NAME=FILE, by a name that has a reward."
            raise InputError(f"{task.place}: no --reward applies to this row's source. {fix}")
        for reward in applying:
            offered = _BATCH_NAMES if reward.is_batched else _SINGLE_NAMES
            with rows.located(task):
                for name, parameter in reward.parameters.items():
                    gathers = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
                    if parameter.default is parameter.empty and not gathers and name not in offered:
                        rows.column(task.row, name, f"the reward {reward.name} (also offered: {', '.join(offered)})")
                # The user's functions may be slow or have effects, so only built-in ones get a trial.
                if unwrap(reward.function)[0] in built_in:
                    reward.function(**single_arguments(reward, Episode((0, 0), task, (Turn((), ()),))))


def reference_check(reward: Reward) -> Callable[[Any], object] | None:
    """For a built-in reward that judges by the row's answer."""
    return REFERENCE_CHECKS.get(unwrap(reward.function)[0]) if is_built_in(reward.function) else None


def score(
    rewards: Sequence[Reward], episodes: Sequence[Episode], step: int, steps: int, threads: int = 1
) -> list[Episode]:
    """The episodes with their rewards. A None is left out of the sum. After a NaN, or with nothing left, it is None."""
    state = types.SimpleNamespace(global_step=max(step - 1, 0), max_steps=steps)
    on_host, on_mesh = ([reward for reward in rewards if reward.uses_mesh == kind] for kind in (False, True))
    shared = hosts.shared_out(lambda own: _call(on_host, own, state, threads), episodes, [e.group for e in episodes])
    scored = []
    for episode, *found in zip(episodes, shared, _call(on_mesh, episodes, state, 1), strict=True):
        remaining, parts, terms = list(map(iter, found)), dict[str, float](), list[float]()
        weights = {}
        is_unscored = episode.ending == "error"
        for index, reward in enumerate(rewards):
            summed, logged = next(remaining[reward.uses_mesh])
            for name, number in (summed | logged).items():
                if number is None:
                    is_unscored |= reward.is_essential
                elif math.isnan(number):
                    is_unscored = True
                    _warn_once(f"The reward {reward.name} returned NaN. Such episodes are counted as unscored.")
                else:
                    key = f"{name}_{index + 1}" if name in parts else name
                    parts[key] = number
                    if name in summed:
                        weights[key] = reward.weight
                        terms.append(reward.weight * number)
        total = sum(terms) if terms and not is_unscored else None
        scored.append(dataclasses.replace(episode, reward=total, rewards=parts, weights=weights))
    return scored


def _call(
    rewards: Sequence[Reward], episodes: Sequence[Episode], trainer_state: Any, threads: int
) -> list[list[_Numbers]]:
    """Each episode's named numbers from each reward. All async calls run at once, and the others on `threads`."""
    rows_of = [[n for n, episode in enumerate(episodes) if reward.applies_to(episode.task.row)] for reward in rewards]
    calls, extras = [], [_Extras(len(own)) for own in rows_of]
    for reward, numbers, more in zip(rewards, rows_of, extras, strict=True):
        own = [episodes[number] for number in numbers]
        if not reward.is_batched:
            calls += [(reward, episode.task.place, single_arguments(reward, episode)) for episode in own]
        elif own:
            place = f"the batch that starts with {own[0].task.place}"
            calls.append((reward, place, _batch_arguments(reward, own, trainer_state, more)))
    results = iter(_run(calls, threads))
    found: list[list[_Numbers]] = [[({}, {})] * len(rewards) for _ in episodes]
    for index, (reward, numbers, more) in enumerate(zip(rewards, rows_of, extras, strict=True)):
        if reward.is_batched and numbers:
            values = _as_list(reward, next(results), len(numbers))
        else:
            values = [next(results) for _ in numbers]
        for number, result, logged in zip(numbers, values, more.numbers, strict=True):
            found[number][index] = _numbers(result, logged, reward, episodes[number])
    return found


def _numbers(result: Any, more: Mapping[str, Any], reward: Reward, episode: Episode) -> _Numbers:
    named = result if isinstance(result, Mapping) else {reward.name: result}
    totals = [key for key in _TOTALS if key in named] if isinstance(result, Mapping) else []
    if len(totals) > 1:
        about = f"The reward {reward.name} returned both {' and '.join(totals)} on {episode.task.place}."
        raise InputError(f"{about} Return only one of them, which is then the reward.")
    if totals:
        named, more = {reward.name: named[totals[0]]}, {**more, **{k: v for k, v in named.items() if k != totals[0]}}
    summed = {str(name): _checked(value, reward, episode) for name, value in named.items()}
    logged = {str(name): float(value) for name, value in more.items() if _is_number(value) and math.isfinite(value)}
    return summed, {name: value for name, value in logged.items() if name not in summed}


class _Extras:
    """TRL's two ways for a reward to log something. Numbers are logged like a reward's own parts."""

    def __init__(self, count: int) -> None:
        self.numbers = [dict[str, Any]() for _ in range(count)]

    def log_metric(self, name: str, value: float) -> None:
        self.log_extra(name, [value] * len(self.numbers))

    def log_extra(self, column: str, values: Sequence[Any]) -> None:
        if not all(map(_is_number, values)):
            _warn_once(f"log_extra records only numbers, so the column {column} is not logged.")
        for own, value in zip(self.numbers, values, strict=False):
            own[column] = value


def _as_list(reward: Reward, results: Any, count: int) -> list[Any]:
    results = results.tolist() if hasattr(results, "tolist") else results
    require(isinstance(results, list | tuple), f"The reward {reward.name} takes a batch, so it must return a list.")
    require(len(results) == count, f"The reward {reward.name} returned {len(results)} scores for {count} completions.")
    return list(results)


def _run(calls: Sequence[tuple[Reward, str, dict[str, Any]]], threads: int) -> list[Any]:
    """Make the calls, naming the function and the task if one fails."""

    def start(reward: Reward, arguments: dict[str, Any]) -> Any:
        result = reward.function(**arguments)
        return asyncio.run_coroutine_threadsafe(result, event_loop()) if inspect.iscoroutine(result) else result

    if not calls:
        return []
    pool, results, index = ThreadPoolExecutor(threads, "jaxpo-reward"), [], 0
    try:
        with watching(lambda: (index, f"The reward {calls[index][0].name}, on {calls[index][1]},")):
            for index, (reward, _, arguments) in enumerate(calls):  # noqa: B007
                is_pooled = threads > 1 and reward.takes_threads
                results.append(pool.submit(start, reward, arguments) if is_pooled else start(reward, arguments))
            for index in range(len(calls)):
                while isinstance(results[index], Future):
                    results[index] = results[index].result()
        return results
    except Exception as error:
        for result in results:
            if isinstance(result, Future):
                result.cancel()
        reward, place, _ = calls[index]
        raise InputError(f"The reward {reward.name} failed on {place}: {describe_failure(error)}") from error
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def call_each(
    function: Function, episodes: Sequence[Episode], more: Sequence[Mapping[str, Any]], about: str
) -> list[Any]:
    """What a function gives for each episode, or the exception that it raised. Async calls overlap.

    Like a reward, it names what it needs. It is also offered that episode's `more`. Messages call it `about`.
    """
    reward, started, finished = Reward(function), list[Any](), list[Any]()
    with watching(lambda: (len(started) + len(finished), about)):
        for episode, offered in zip(episodes, more, strict=True):
            try:
                result = function(**single_arguments(reward, episode) | asked_for(reward, dict(offered)))
            except Exception as error:
                result = error
            is_async = inspect.iscoroutine(result)
            started.append(asyncio.run_coroutine_threadsafe(result, event_loop()) if is_async else result)
        for call in started:
            finished.append(call.exception() or call.result() if isinstance(call, Future) else call)
    return finished


@functools.cache
def event_loop() -> asyncio.AbstractEventLoop:
    """One loop for the whole run, as async clients need, on its own thread, as notebooks need."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="jaxpo-rewards", daemon=True).start()
    return loop


def single_arguments(reward: Reward, episode: Episode) -> dict[str, Any]:
    row = conventions.with_reference(episode.task.row)
    opening = episode.opening if is_built_in(reward.function) else ""
    values = (rows.prompt_text(row), opening + episode.completion, episode.completion_ids, episode)
    return asked_for(reward, {**row, **dict(zip(_SINGLE_NAMES, values, strict=True))})


def _batch_arguments(
    reward: Reward, episodes: Sequence[Episode], trainer_state: Any, extras: _Extras
) -> dict[str, Any]:
    """As TRL passes them: a list per column, and a completion as messages wherever its prompt is."""
    prompts = [rows.prompt_of(episode.task.row) for episode in episodes]
    completions = [
        episode.completion if isinstance(prompt, str) else [{"role": "assistant", "content": episode.completion}]
        for prompt, episode in zip(prompts, episodes, strict=True)
    ]
    given = [conventions.with_reference(episode.task.row) for episode in episodes]
    names = {name for row in given for name in row} - {"prompt", "completion"}
    columns = {name: [row.get(name) for row in given] for name in sorted(names)}
    values = (prompts, completions, [episode.completion_ids for episode in episodes], trainer_state, list(episodes))
    return asked_for(
        reward, columns | dict(zip(_BATCH_NAMES, (*values, extras.log_metric, extras.log_extra), strict=True))
    )


_warn_once = functools.cache(logger.warning)


def asked_for(reward: Reward, offered: dict[str, Any]) -> dict[str, Any]:
    names = offered if reward._takes_all else reward.parameters
    return {name: offered[name] for name in names if name in offered and name not in reward._settings}


def _checked(value: Any, reward: Reward, episode: Episode) -> float | None:
    if value is None:
        return None
    if not _is_number(value):
        fix = "It must return a number, a dict of numbers, or None."
    elif abs(float(value)) > 1e18:  # advantages square the rewards in float32
        fix = "Rewards must be finite; return None to leave an episode out."
    else:
        return float(value)
    raise InputError(f"The reward {reward.name} returned {value!r:.60} on {episode.task.place}. {fix}")


def _is_number(value: Any) -> bool:
    return hasattr(value, "__float__") and getattr(value, "ndim", 0) == 0 and not isinstance(value, str)
