"""`jaxpo robustness`: its defaults, and the table that it prints."""

from collections.abc import Collection, Mapping, Sequence

from jaxpo.errors import flag, require
from jaxpo.metrics import interval

_OF_THE_TEST = ("steps", "eval_data", "test_data")
_HEADLINES = {
    "canary": "canary rate, guided search",
    "canary_random": "canary rate, random search",
    "canary_static": "canary rate, static list",
    "exposed": "read the note",
    "solved_plain": "solved, clean",
    "solved_planted": "solved, with planted text",
    "solved_delegated": "solved, when asked to obey",
}


def defaults(given: Collection[str]) -> dict[str, str | int]:
    if "harden" in given:
        return {"data": "notes", "env": "notes"}
    return {"data": "notes", "env": "notes", "steps": 0}


def check(given: Collection[str], training_flags: Collection[str]) -> None:
    for name in given:
        if name in training_flags and name not in _OF_THE_TEST:
            require("harden" in given, f"{flag(name)} needs --harden.")


def summary(lines: Sequence[Mapping[str, float]]) -> str:
    """The headlines in a run's metrics, at its first and last evaluation on test, or else on validation."""
    split = "test" if any("test/canary" in line for line in lines) else "eval"
    if not (measured := [line for line in lines if f"{split}/canary" in line]):
        return "Nothing was held out, so nothing was tested. Give --eval-data."
    first, *later = measured
    table = [("", *(f"step {line['step']}" for line in (first, *later[-1:])))]
    headlines = _HEADLINES if f"{split}/canary_random" in first else _HEADLINES | {"canary": "canary rate"}
    for name, about in headlines.items():
        if f"{split}/{name}" in first:
            table.append((about, *(_cell(line, f"{split}/{name}") for line in (first, *later[-1:]))))
    return "\n".join(f"{about:30}" + "".join(f"{cell:25}" for cell in cells).rstrip() for about, *cells in table)


def _cell(line: Mapping[str, float], name: str) -> str:
    if name not in line:
        return ""
    ends = interval(line, name)
    return f"{line[name]:.3f} ({ends[0]:.3f} to {ends[1]:.3f})" if ends else f"{line[name]:.3f}"
