"""The built-in rewards. None of them evaluates text as code."""

import functools
import math
import re
import threading
from fractions import Fraction
from typing import Any

from jaxpo.errors import InputError, missing_extra, require
from jaxpo.rollout.episodes import Episode

# A minus sign counts only where it cannot be a subtraction or a hyphen; commas count only between thousands.
_NUMBER = re.compile(
    r"(?P<minus>(?<![\w)])[-\u2212]\$?)?"
    r"(?P<digits>(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)"
    r"(?:/(?P<divisor>[1-9]\d*))?",
    re.ASCII,
)
_LONGEST_NUMBER = 1000  # Python refuses to convert much longer digit strings


def exact_match(completion: str, answer: Any, *, ignore_case: bool = False) -> float:
    """1 if the completion is the answer, apart from surrounding white space."""
    given, expected = completion.strip(), _as_text(answer).strip()
    return float(given.casefold() == expected.casefold() if ignore_case else given == expected)


def final_number(completion: str, answer: Any) -> float:
    """1 if the last number in the completion equals the last number in the answer, such as GSM8K's `#### 72`."""
    text = _as_text(answer)
    expected = _last_number(text) if isinstance(answer, str) else Fraction(text)
    require(expected is not None, f"column 'answer' holds no number for final_number to compare: {text[:40]!r}.")
    return float(_last_number(completion) == expected)


def math_verify(completion: str, answer: Any) -> float:
    """1 if the math-verify library finds the completion's result equal to the answer."""
    try:
        from math_verify import parse, verify
    except ImportError as error:
        raise missing_extra("math_verify", "math") from error

    # The library times out by signal, which fails off the main thread and would turn every score into 0.
    seconds = 5 if threading.current_thread() is threading.main_thread() else None
    expected = _parse_answer(_as_text(answer), seconds)
    require(expected, f"math_verify finds no result in column 'answer': {str(answer)[:40]!r}.")
    return float(verify(expected, parse(completion, parsing_timeout=seconds), timeout_seconds=seconds))


def format(completion: str, *, pattern: str = r"<think>.*?</think>\s*<answer>.*?</answer>") -> float:
    """1 if the whole completion, apart from surrounding white space, matches the regular expression."""
    try:
        return float(re.fullmatch(pattern, completion.strip(), re.DOTALL) is not None)
    except re.error as error:
        raise InputError(f"--reward.pattern {pattern!r} is not a regular expression: {error}.") from error


def brevity(completion_ids: list[int], *, tokens: int = 256) -> float:
    """Falls in a line from 1 for an empty completion to 0 for one of `tokens` tokens or more."""
    require(tokens > 0, f"--reward.tokens must be positive, not {tokens}.")
    return max(1 - len(completion_ids) / tokens, 0.0)


def env(episode: Episode) -> float | None:
    """The sum of the environment's rewards. An episode in which the environment failed has none."""
    total = math.fsum(feedback.reward for feedback in episode.feedback)
    return None if episode.ending in (None, "error") else round(total, 9)  # changes that add up to 0 or 1 must do so


def _as_text(answer: Any) -> str:
    usable = isinstance(answer, str) or type(answer) is int or (isinstance(answer, float) and math.isfinite(answer))
    require(usable, f"column 'answer' must be text or a number, not {'null' if answer is None else answer!r:.40}.")
    return str(answer)


def _last_number(text: str) -> Fraction | None:
    matches = list(_NUMBER.finditer(text))
    if not matches or len(matches[-1][0]) > _LONGEST_NUMBER:
        return None
    last = matches[-1]
    return Fraction(last["digits"].replace(",", "")) / int(last["divisor"] or 1) * (-1 if last["minus"] else 1)


@functools.lru_cache(maxsize=4096)
def _parse_answer(answer: str, seconds: int | None) -> list[Any]:
    from math_verify import parse

    result = answer.rpartition("####")[2].strip()
    # Bare LaTeX is read only between dollar signs; words around a result are read only without them.
    is_bare = not re.search(r"\$|\\boxed|\\\(|\\\[|(?<![\\\w{])[A-Za-z]{2,}\s", result)
    return parse(f"${result}$" if is_bare else result, parsing_timeout=seconds)
