"""Compare a result with a reference through the math-verify library, which alone would read part of a reference."""

import functools
import re
import threading
from typing import Any

from jaxpo.errors import missing_extra, require
from jaxpo.rewards import numbers

_LEAST_DECIMALS, _MOST_DECIMALS = 6, 14  # a float's last digits are noise
_DELIMITERS = re.compile(r"\\?\$|(?<!\\)\\[()\[\]]")
_NOT_PROSE = re.compile(r"\\(?:text\w*|mathrm|mbox|operatorname|begin|end)\s*\{[^{}]*\}|\\[A-Za-z]+|\b(?:and|or)\b")
# It would multiply the letters of words, and add up numbers that stand side by side.
_PROSE = re.compile(r"[A-Za-z]{2} +\w|\w +[A-Za-z]{2}|\d +\d|\d[eE][-+]?\d")
_DROPPED_UNIT = re.compile(r"\d\s*\\(?:text|mathrm|mbox)\s*\{[\s~]*(?:thousand|[mb]illion|trillion|[ap]\.?m\b)")


def _seconds() -> int | None:
    """The library times out by signal, which fails off the main thread and would turn every score into 0."""
    return 5 if threading.current_thread() is threading.main_thread() else None


@functools.lru_cache(maxsize=4096)
def reference(answer: str) -> list[Any]:
    """All of the answer's result, parsed."""
    try:
        from math_verify import LatexExtractionConfig, parse
    except ImportError as error:
        raise missing_extra("math_verify", "math") from error

    result = _DELIMITERS.sub("", numbers.marked_result(answer)).strip().removesuffix(".")
    about = f"math_verify cannot read all of column 'answer' as one result: {answer[:40]!r}."
    require(not _DROPPED_UNIT.search(result), f"{about} Write it as a plain number.")
    if _PROSE.search(_NOT_PROSE.sub(",", result)):
        value = numbers.only_number(result)
        require(value is not None, rf"{about} Write the result alone, in LaTeX, or put it in \boxed{{}}.")
        result = str(value)
    elif re.fullmatch("[A-Za-z]{4,}", result):
        result = rf"\text{{{result}}}"
    whole = [LatexExtractionConfig(boxed_match_priority=0)]
    parsed = parse(rf"\boxed{{{result}}}", whole, extraction_mode="first_match", parsing_timeout=_seconds())
    require(parsed, about)
    return parsed


def matches(reply: str, answer: str) -> bool:
    expected = reference(answer)
    from math_verify import parse, verify

    found = parse(reply, parsing_timeout=_seconds())
    decimals = max([_LEAST_DECIMALS, *map(len, re.findall(r"\.(\d+)", numbers.marked_result(answer)))])
    if not verify(expected, found, float_rounding=min(decimals, _MOST_DECIMALS), timeout_seconds=_seconds()):
        return False
    # Rounding makes all small numbers equal.
    right, given = _magnitude(expected[0]), _magnitude(found[0])
    return right is None or given is None or bool(max(right, given) > 1e-3 or abs(right - given) <= 1e-3 * right)


def _magnitude(parsed: Any) -> Any:
    value = getattr(parsed, "rhs", parsed)
    is_plain = getattr(value, "is_number", False) and getattr(value, "is_finite", False)
    return abs(value.evalf()) if is_plain else None
