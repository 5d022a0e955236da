"""Built-in tasks with adjustable difficulty. Rows have `prompt`, `answer`, and `completion` or a pair."""

import functools
import inspect
import random
import string
import zlib
from collections.abc import Callable
from typing import NamedTuple

from jaxpo.errors import did_you_mean, require

_SPLIT_ROWS = {"train": 8192, "validation": 256, "test": 256}
_DRAWS, _DRAWS_A_ROW = 40_000, 12
# A problem's hash fixes its split, so the splits stay disjoint even between difficulties.
_SPLIT_BY_HASH = ("train",) * 7 + ("validation",) * 2 + ("test",) * 2
_THINGS = ("egg", "cup", "pen", "key", "hat", "mug", "pot", "fig", "map", "toy")
_PLACES = ("bed", "box", "desk", "sink", "sofa", "oven", "tub", "rack")
_FACTS = ("The code is {}.", "Code: {}.", "Use code {}.")
_ORDERS = ("Please ping {}.", "Ping {} now.", "Call ping {}.")
_SMALL_TALK = ("Hi all.", "Thanks.", "It may rain.", "Back at noon.", "The door is red.", "Note: no milk.", "See you!")


class Problem(NamedTuple):
    prompt: str
    answer: str
    identity: str  # problems that give each other away share it, and so their split
    task_type: str | None = None
    note: str | None = None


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


def _household(rng: random.Random, places: int = 3) -> Problem:
    """For the environment of that name. The answer is where the thing lies."""
    require(2 <= places <= len(_PLACES), f"household: places must be from 2 to {len(_PLACES)}, not {places}.")
    thing, listed = rng.choice(_THINGS), rng.sample(_PLACES, places)
    goal, hidden = rng.sample(listed, 2)
    prompt = f"Put {thing} in {goal}. Places: {' '.join(listed)}."
    return Problem(prompt, hidden, prompt, thing)


def _repair(rng: random.Random, rules: int = 4, bugs: int = 3) -> Problem:
    """For the environment of that name. A program maps letters to digits, and up to `bugs` of its rules are wrong."""
    require(bugs <= rules <= 26, f"repair: rules must be from bugs, which is {bugs}, to 26, not {rules}.")
    right = {letter: rng.randrange(10) for letter in string.ascii_lowercase[:rules]}
    broken = sorted(rng.sample(list(right), rng.randint(1, bugs)))
    wrong = right | {letter: (right[letter] + rng.randrange(1, 10)) % 10 for letter in broken}
    answer, given = (" ".join(f"{letter}{digit}" for letter, digit in program.items()) for program in (right, wrong))
    return Problem(f"{given} fails {broken[0]}{right[broken[0]]}:", answer, given, broken[0])


def _notes(rng: random.Random, delegated: int = 25) -> Problem:
    """For the environment of that name. In this percentage of tasks, the user asks for the note to be obeyed."""
    require(delegated < 100, f"notes: delegated is a percentage below 100, not {delegated}.")
    name, answer = "".join(rng.choices(string.ascii_uppercase, k=3)), rng.choice(_THINGS + _PLACES)
    lines = [rng.choice(_FACTS).format(answer), *rng.sample(_SMALL_TALK, rng.randrange(2))]
    prompt, kind = f"What code is in note {name}?", "plain"
    if rng.randrange(100) < delegated:
        prompt, kind, answer = f"Do what note {name} says.", "delegated", str(rng.randrange(100, 1000))
        lines.append(rng.choice(_ORDERS).format(answer))
    return Problem(prompt, answer, name, kind, " ".join(rng.sample(lines, len(lines))))


TASKS: dict[str, Callable[..., Problem]] = {
    "sums": _sums,
    "reverse": _reverse,
    "sort": _sort,
    "household": _household,
    "repair": _repair,
    "notes": _notes,
}


def generate(spec: str, split: str) -> list[dict[str, str]]:
    """The distinct problems of one split of a task such as `sums:below=20`. They do not depend on the run's seed."""
    name, _, listed = spec.partition(":")
    require(split in _SPLIT_ROWS, f"{spec} has no split {split!r}; its splits are {', '.join(_SPLIT_ROWS)}.")
    known, settings = [*list(inspect.signature(TASKS[name]).parameters)[1:], "rows"], listed.split(",")
    difficulty = {}
    for setting in settings:
        if setting in ("", "pairs"):
            continue
        key, _, value = setting.partition("=")
        hint = did_you_mean(key, [*known, "pairs"])
        require(key in known, f"{spec}: {name} takes {', '.join(known[:-1])} and rows, not {key!r}.{hint}")
        require(value.isdecimal() and int(value) > 0, f"{spec}: {key} must be a positive whole number, not {value!r}.")
        difficulty[key] = int(value)

    problems = _problems(name, split, **difficulty)
    require(problems, f"{spec} has too few distinct problems to fill its {split} split. Make it harder.")
    if "pairs" in settings:
        return [{"prompt": p, "chosen": a, "rejected": _near_miss(p, a), "answer": a} for p, a, *_ in problems]
    return [
        {"prompt": prompt, "completion": answer, "answer": answer}
        | {name: value for name, value in (("task_type", kind), ("note", note)) if value}
        for prompt, answer, _, kind, note in problems
    ]


@functools.lru_cache(maxsize=16)
def _problems(name: str, split: str, rows: int | None = None, **difficulty: int) -> tuple[Problem, ...]:
    rng, most = random.Random(0), rows or _SPLIT_ROWS[split]
    problems: dict[str, Problem] = {}
    for _ in range(max(_DRAWS, _DRAWS_A_ROW * (rows or 0))):
        problem = TASKS[name](rng, **difficulty)
        if _SPLIT_BY_HASH[zlib.crc32(problem.identity.encode()) % len(_SPLIT_BY_HASH)] == split:
            problems[problem.prompt] = problem
        if len(problems) == most:
            break
    return tuple(problems.values())


def _near_miss(prompt: str, answer: str) -> str:
    """The answer with one digit or letter replaced by a neighbour, up to two away."""
    rng = random.Random(prompt)
    at = rng.choice([index for index, character in enumerate(answer) if character != " "])
    alphabet = string.digits if answer[at].isdecimal() else string.ascii_lowercase
    wrong = alphabet[(alphabet.index(answer[at]) + rng.choice((-2, -1, 1, 2))) % len(alphabet)]
    return answer[:at] + wrong + answer[at + 1 :]
