"""The built-in rewards. None of them evaluates text as code."""

import functools
import math
import re
from collections.abc import Callable
from fractions import Fraction
from typing import Any

from jaxpo.data import thoughts
from jaxpo.errors import InputError, require
from jaxpo.rewards import expressions, numbers
from jaxpo.rollout.episodes import Episode

_TAGGED = re.compile(r"<answer>(.*?)</answer>", re.DOTALL)
_TAG = re.compile(r"</?[A-Za-z_]+>")
_IN_A_REPEATED_GROUP = r"(?:[^()]|\([^()]*\))*+\)[*+{]"
_THOUGHTS_THEN_ANSWER = r"<think>.*?</think>\s*<answer>.*?</answer>"


def exact_match(completion: str, answer: Any, *, ignore_case: bool = False) -> float:
    """1 if the reply is the answer, apart from surrounding white space."""
    expected = _as_text(answer).strip()
    replies = {completion.strip(), thoughts.reply(completion).strip(), _result(completion).strip()}
    return float(expected.casefold() in map(str.casefold, replies) if ignore_case else expected in replies)


def final_number(completion: str, answer: Any) -> float:
    """1 if the reply's last number is the answer, which is one number or marks one, as in GSM8K's `#### 72`."""
    return float(_number_of(_as_text(answer)) == numbers.last_number(_result(completion)))


def math_verify(completion: str, answer: Any) -> float:
    """1 if the math-verify library finds the reply's result equal to the answer."""
    result = _result(completion)
    # Bare LaTeX between the tags is read only in a box.
    is_tagged, plain = result != thoughts.reply(completion), numbers.marked_result(result).removesuffix(".")
    if is_tagged and (value := numbers.only_number(plain)) is not None and "%" not in plain and "." not in plain:
        result = rf"\boxed{{{value}}}"
    elif is_tagged and not re.search(r"\$|\\boxed|\\[(\[]|[A-Za-z]{2} ", plain):
        result = rf"\boxed{{{plain.strip('*')}}}" if plain else ""
    return float(expressions.matches(result, _as_text(answer)))


def format(completion: str, *, pattern: str = _THOUGHTS_THEN_ANSWER) -> float:
    """1 if the whole completion, apart from surrounding white space, matches the regular expression.

    A wildcard does not stand for another of the pattern's own tags, unless that tag is in a repeated group.
    """
    try:
        matches = re.fullmatch(pattern, completion.strip(), re.DOTALL) is not None
    except re.error as error:
        raise InputError(f"--reward.pattern {pattern!r} is not a regular expression: {error}.") from error
    written = re.sub(r"\(\?<?[!=][^()]*\)", "", pattern.replace("\\/", "/"))  # without what it only looks ahead for
    tags = _TAG.findall(written)
    single = (tag for tag in tags if not re.search(tag + _IN_A_REPEATED_GROUP, written))
    return float(matches and all(completion.count(tag) <= tags.count(tag) for tag in single))


def brevity(completion_ids: list[int], *, tokens: int = 256) -> float:
    """Falls in a line from 1 for an empty completion to 0 for one of `tokens` tokens or more."""
    require(tokens > 0, f"--reward.tokens must be positive, not {tokens}.")
    return max(1 - len(completion_ids) / tokens, 0.0)


def env(episode: Episode) -> float | None:
    """The sum of the environment's rewards. An episode in which the environment failed has none."""
    total = math.fsum(feedback.reward for feedback in episode.feedback)
    return None if episode.ending in (None, "error") else round(total, 9)  # changes that add up to 0 or 1 must do so


def _result(completion: str) -> str:
    """The reply, or what its `<answer>` tags hold. Several different answers are none."""
    reply = thoughts.reply(completion)
    tagged = {text.strip() for text in _TAGGED.findall(reply)}
    return reply if not tagged else tagged.pop() if len(tagged) == 1 else ""


def _as_text(answer: Any) -> str:
    if type(answer) is str:
        return answer
    if isinstance(answer, list) and len(answer) == 1:
        return _as_text(answer[0])
    usable = isinstance(answer, str) or type(answer) is int or (isinstance(answer, float) and math.isfinite(answer))
    require(usable, f"column 'answer' must be text or a number, not {'null' if answer is None else answer!r:.40}.")
    return str(answer)


@functools.lru_cache(maxsize=4096)
def _number_of(answer: str) -> Fraction:
    if (value := numbers.only_number(result := numbers.marked_result(answer))) is None:
        raise InputError(
            f"column 'answer' is not one number, so final_number cannot judge it: {result[-40:]!r}. "
            "Use math_verify, or mark the number with ####."
        )
    return value


def _unless_plain(read: Callable[[str], object]) -> Callable[[Any], object]:
    """Most references are digits, which need no reading."""
    return lambda answer: (len(text := _as_text(answer)) < 99 and text.isascii() and text.isdigit()) or read(text)


# For each reward that judges an answer, what raises an error if it cannot judge this one.
REFERENCE_CHECKS: dict[Callable[..., float], Callable[[Any], object]] = {
    exact_match: _as_text,
    final_number: _unless_plain(_number_of),
    math_verify: _unless_plain(expressions.reference),
}


BUILT_IN: dict[str, Callable[..., Any]] = {
    function.__name__: function for function in (brevity, env, exact_match, final_number, format, math_verify)
}
