"""Sources such as `benchmark:NAME:KEY=VALUE@SPLIT`. Their readers are in `jaxpo.benchmarks`, a layer above the core."""

import collections
import contextlib
import contextvars
import hashlib
import importlib
import inspect
import os
import typing
from collections.abc import Callable, Hashable, Iterable, Iterator
from pathlib import Path
from typing import Any, Literal

from jaxpo.errors import Unavailable, did_you_mean, require
from jaxpo.identity import files
from jaxpo.usercode import Function, hyperparameters_of

PREFIX = "benchmark:"
SAMPLES = "eval_samples"  # the column that says how often a held-out row is sampled
_USUAL_SPLITS = ("train", "validation", "test")

_noted = contextvars.ContextVar[list[Path]]("noted")
_files_of: dict[Hashable, list[Path]] = {}


def table(name: Literal["SETS", "ENVIRONMENTS", "REWARDS"]) -> dict[str, Function]:
    return getattr(importlib.import_module("jaxpo.benchmarks"), name)


def is_benchmark(source: str) -> bool:
    return source.startswith(PREFIX)


def splits_of(source: str) -> tuple[str, ...]:
    first = next(iter(inspect.signature(_parsed(source)[0], eval_str=True).parameters.values()))
    return typing.get_args(first.annotation) or _USUAL_SPLITS


def read(source: str, default_split: str) -> Iterable[Any]:
    (rows, settings), splits = _parsed(source), splits_of(source)
    name, _, split = source.partition("@")
    split = split or default_split
    fix = f"It has {', '.join(splits)}. Name one, as in {name}@{splits[-1]}."
    require(split in splits, f"{name} has no split {split!r}. {fix}")
    samples = settings.pop("samples", None)
    if samples is None or split == "train":
        return rows(split, **settings)
    return ({**row, SAMPLES: int(samples)} for row in rows(split, **settings))


def samples_of(source: str) -> int | None:
    """Any set takes the setting `samples`."""
    samples = _parsed(source)[1].get("samples") if is_benchmark(source) else None
    return None if samples is None else int(samples)


def brought_along(source: str) -> list[str]:
    """The held-out splits that a run on this source gets by default."""
    if source.partition("@")[2] not in ("", "train"):
        return []
    return [split for split in ("validation", "test") if split in splits_of(source)]


def _parsed(source: str) -> tuple[Function, dict[str, str]]:
    sets = table("SETS")
    name, _, listed = source.partition("@")[0].removeprefix(PREFIX).partition(":")
    require(name in sets, f"There is no benchmark {name!r}. They are {', '.join(sets)}.{did_you_mean(name, sets)}")
    known, settings = [*hyperparameters_of(sets[name]), "samples"], dict[str, str]()
    for setting in filter(None, listed.split(",")):
        key, _, value = setting.partition("=")
        require(key in known, f"{source}: {name} takes {', '.join(known)}, not {key!r}.{did_you_mean(key, known)}")
        require(value and key not in settings, f"{source}: give {key} one value, as in {key}=VALUE.")
        settings[key] = value
    samples = settings.get("samples", "1")
    require(samples.isdecimal() and int(samples) > 0, f"{source}: samples must be a positive whole number.")
    return sets[name], settings


def note_file(path: Path) -> None:
    _noted.get([]).append(path)


def digest_of_source(source: str) -> str:
    """Of the files behind every split that this source may stand for. One that is not downloaded is left out."""
    named = source.partition("@")[2]
    splits = [named, *brought_along(source)] if named else splits_of(source)
    paths = []
    for split in splits:
        with contextlib.suppress(Unavailable):
            own = f"{source.partition('@')[0]}@{split}"
            paths += files_asked_for(own, lambda: collections.deque(read(own, split), maxlen=0))  # noqa: B023
    return digest_of_paths(paths)


def files_asked_for(key: Hashable, call: Callable[[], object]) -> list[Path]:
    """The downloaded files that a call asks for. It is made once for each key, since it may read gigabytes."""
    key = key, os.environ.get("JAXPO_DATA")
    if key not in _files_of or not all(path.exists() for path in _files_of[key]):
        paths: list[Path] = []
        token = _noted.set(paths)
        try:
            call()
        finally:
            _noted.reset(token)
        _files_of[key] = paths
    return _files_of[key]


def digest_of_paths(paths: Iterable[Path]) -> str:
    """By content alone, so that the folder can move."""
    digests = [files.digest(file) for path in dict.fromkeys(paths) for file in _files_in(path)]
    return hashlib.sha256("".join(digests).encode()).hexdigest()[:16]


def _files_in(path: Path) -> Iterator[Path]:
    if path.is_dir():
        for child in sorted(path.iterdir()):
            yield from _files_in(child)
    elif path.is_file():
        yield path
