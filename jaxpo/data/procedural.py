"""Built-in tasks with adjustable difficulty. Rows have `prompt`, `completion` and `answer`."""

import inspect
import random
import string
import zlib
from collections.abc import Callable
from typing import NamedTuple

from jaxpo.errors import did_you_mean, require

_SPLIT_ROWS = {"train": 8192, "validation": 256, "test": 256}
_DRAWS = 40_000
# A problem's hash fixes its split, so the splits stay disjoint even between difficulties.
_SPLIT_BY_HASH = ("train",) * 7 + ("validation",) * 2 + ("test",) * 2


class Problem(NamedTuple):
    prompt: str
    answer: str
    identity: str  # problems that give each other away share it, and so their split


def _sums(rng: random.Random, below: int = 100, terms: int = 2) -> Problem:
    numbers = [rng.randrange(below) for _ in range(terms)]
    return Problem(f"What is {' + '.join(map(str, numbers))}?", str(sum(numbers)), str(sorted(numbers)))


def _reverse(rng: random.Random, length: int = 5) -> Problem:
    word = "".join(rng.choices(string.ascii_lowercase, k=length))
    return Problem(f"Reverse {word}:", word[::-1], min(word, word[::-1]))


def _sort(rng: random.Random, length: int = 5, below: int = 10) -> Problem:
    numbers = [rng.randrange(below) for _ in range(length)]
    answer = " ".join(map(str, sorted(numbers)))
    return Problem(f"Sort {' '.join(map(str, numbers))}:", answer, answer)


TASKS: dict[str, Callable[..., Problem]] = {"sums": _sums, "reverse": _reverse, "sort": _sort}


def generate(spec: str, split: str) -> list[dict[str, str]]:
    """The distinct problems of one split of a task such as `sums:below=20`. They do not depend on the run's seed."""
    name, _, settings = spec.partition(":")
    require(split in _SPLIT_ROWS, f"{spec} has no split {split!r}; its splits are {', '.join(_SPLIT_ROWS)}.")
    known = list(inspect.signature(TASKS[name]).parameters)[1:]
    difficulty = {}
    for setting in filter(None, settings.split(",")):
        key, _, value = setting.partition("=")
        require(key in known, f"{spec}: {name} takes {' and '.join(known)}, not {key!r}.{did_you_mean(key, known)}")
        require(value.isdecimal() and int(value) > 0, f"{spec}: {key} must be a positive whole number, not {value!r}.")
        difficulty[key] = int(value)

    rng = random.Random(0)
    rows: dict[str, dict[str, str]] = {}
    for _ in range(_DRAWS):
        prompt, answer, identity = TASKS[name](rng, **difficulty)
        if _SPLIT_BY_HASH[zlib.crc32(identity.encode()) % len(_SPLIT_BY_HASH)] == split:
            rows[prompt] = {"prompt": prompt, "completion": answer, "answer": answer}
        if len(rows) == _SPLIT_ROWS[split]:
            break
    require(rows, f"{spec} has too few distinct problems to fill its {split} split. Make it harder.")
    return list(rows.values())
