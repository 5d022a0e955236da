"""Two worlds that `tiny` can learn. Each plays the rows of the built-in task of its name, and has a scripted expert."""

import re
from typing import NamedTuple

from jaxpo.codec import stored_by_name
from jaxpo.data.sources import Row
from jaxpo.errors import InputError
from jaxpo.rollout.environment import Environment, Feedback

_CARRIED = "hand"


@stored_by_name
class House(NamedTuple):
    thing: str
    goal: str
    places: tuple[str, ...]
    lies: str
    visited: tuple[str, ...] = ()  # the last is where the agent stands


def household(*, turns: int = 6) -> Environment:
    """Find a thing and carry it to a place, with `go PLACE`, `take THING` and `put THING`. Success earns 1."""

    def reset(row: Row) -> tuple[House, str]:
        match = re.fullmatch(r"Put (\w+) in (\w+)\. Places: ([\w ]+)\.", str(row.get("prompt")))
        if match is None or row.get("answer") not in match[3].split():
            raise InputError("--env household plays the rows of --data household.")
        return House(match[1], match[2], tuple(match[3].split()), row["answer"]), row["prompt"]

    def step(house: House, action: str) -> tuple[House, Feedback]:
        here = house.visited[-1] if house.visited else None
        match action.split():
            case ["go", place] if place in house.places:
                seen = house.thing if house.lies == place else "none"
                return house._replace(visited=(*house.visited, place)), Feedback(f"See {seen}.")
            case ["take", house.thing] if house.lies == here:
                return house._replace(lies=_CARRIED), Feedback("Got.")
            case ["put", house.thing] if house.lies == _CARRIED and here:
                return house._replace(lies=here), Feedback("Ok.", float(here == house.goal), here == house.goal)
        return house, Feedback("No.", valid=False)

    def expert(house: House) -> str:
        """It knows only what it has seen."""
        if house.lies == _CARRIED:
            return f"put {house.thing}" if house.visited[-1] == house.goal else f"go {house.goal}"
        if house.lies in house.visited:
            return f"take {house.thing}" if house.visited[-1] == house.lies else f"go {house.lies}"
        return f"go {next(place for place in house.places if place not in (*house.visited, house.goal))}"

    return Environment(reset, step, turns, expert)


@stored_by_name
class Bench(NamedTuple):
    right: tuple[str, ...]
    program: tuple[str, ...]  # the latest that parsed
    passed: float = 0.0


def repair(*, turns: int = 3) -> Environment:
    """Rewrite a program of rules such as `a3 b5`, shown one failing test at a time. Rewards are as in `code`."""

    def reset(row: Row) -> tuple[Bench, str]:
        program, found, _ = str(row.get("prompt")).partition(" fails ")
        right = tuple(str(row.get("answer")).split())
        if not found or not _parses(program.split(), right):
            raise InputError("--env repair plays the rows of --data repair.")
        return Bench(right, tuple(program.split())), row["prompt"]

    def step(bench: Bench, action: str) -> tuple[Bench, Feedback]:
        if not _parses(action.split(), bench.right):
            return bench._replace(passed=0.0), Feedback(" error:", -bench.passed, valid=False)
        failing = [rule for rule in bench.right if rule not in action.split()]
        passed = 1 - len(failing) / len(bench.right)
        feedback = Feedback(f" fails {failing[0]}:" if failing else " passes", passed - bench.passed, not failing)
        return Bench(bench.right, tuple(action.split()), passed), feedback

    def expert(bench: Bench) -> str:
        """It mends only the rule that it was shown."""
        shown = next(rule for rule in bench.right if rule not in bench.program)
        return " ".join(shown if rule[0] == shown[0] else rule for rule in bench.program)

    return Environment(reset, step, turns, expert)


def _parses(program: list[str], right: tuple[str, ...]) -> bool:
    return [rule[0] for rule in program] == [rule[0] for rule in right] and all(len(rule) == 2 for rule in program)
