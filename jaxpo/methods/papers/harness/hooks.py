"""The four hooks around any environment. A patch travels in an episode's state, so one batch holds many patches."""

import dataclasses
import functools
import operator
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from jaxpo import Environment, Feedback

from .language import ANY, Condition, Hole, Patch, Rule, Template

FREE_BLOCKS = 3  # later ones take a turn, so that a patch cannot stall an episode
_SEARCHED, _LONGEST_FILL, _LONGEST_SCRATCH = 10_000, 1000, 100  # characters
# Possessive and bounded, so that a search never backtracks.
WORD_OR_NUMBER = r"[^\W\d_]{1,40}+|\d{1,40}+"
_COMPARISONS = {"<": operator.lt, ">": operator.gt, "=": operator.eq}

Values = Mapping[str, str]


class Held(NamedTuple):
    """An environment's state, with all that a patch can see."""

    inner: Any
    patch: Patch
    prompt: str
    observation: str
    scratch: Values
    action: str = ""
    earlier: tuple[str, ...] = ()  # the actions that ran before this one
    turn: int = 1
    invalid: bool = False
    forced: str | None = None
    blocks: int = 0


def begin(patch: Patch, prompt: str, inner: Any) -> tuple[Held, str]:
    """The first state, and the hints to show before the prompt."""
    scratch = {rule.name: "" for rule in patch if rule.effect == "set"}
    held, hints = _fire("start", Held(inner, patch, prompt, prompt, scratch))
    return held, "".join(f"{hint}\n" for hint in hints + _fire("decide", held)[1])


def harnessed(environment: Environment) -> Environment:
    """It is the same as before from any state that `begin` did not make."""

    def step(state: Any, action: str) -> tuple[Any, Feedback]:
        return act(state, action, environment.step) if isinstance(state, Held) else environment.step(state, action)

    return dataclasses.replace(environment, step=step)


def act(held: Held, written: str, step: Callable[[Any, str], tuple[Any, Feedback]]) -> tuple[Held, Feedback]:
    held = held._replace(action=written if held.forced is None else held.forced)
    if held.forced is None:
        for rule in _rules("action", held):
            if (values := _holds(rule.condition, held, held.scratch)) is None:
                continue
            if rule.effect == "block":
                refusal = Feedback(_filled(rule.text, values), takes_turn=held.blocks >= FREE_BLOCKS)
                return held._replace(blocks=held.blocks + 1), refusal
            held = held._replace(action=_changed(rule, held.action, values))

    inner, feedback = step(held.inner, held.action)
    if held.action != written and feedback.instead is None:
        feedback = dataclasses.replace(feedback, instead=held.action)
    held = held._replace(inner=inner, observation=feedback.text, invalid=not feedback.valid, forced=None)
    if feedback.done:
        return held, feedback
    held, hints = _fire("feedback", held)
    held = held._replace(turn=held.turn + 1)
    hints += _fire("decide", held)[1]
    return held._replace(earlier=(*held.earlier, held.action)), _hinted(feedback, hints)


def _rules(hook: str, held: Held) -> Iterator[Rule]:
    return (rule for rule in held.patch if rule.hook == hook)


def _fire(hook: str, held: Held) -> tuple[Held, list[str]]:
    hints = []
    for rule in _rules(hook, held):
        if (values := _holds(rule.condition, held, held.scratch)) is None:
            continue
        text = _filled(rule.text, values)
        if rule.effect == "hint":
            hints.append(text)
        elif rule.effect == "set":
            held = held._replace(scratch={**held.scratch, rule.name: text[:_LONGEST_SCRATCH]})
        else:
            held = held._replace(forced=text)
    return held, hints


def _changed(rule: Rule, action: str, values: Values) -> str:
    if rule.effect == "force":
        return _filled(rule.text, values)
    found = _regex(rule.old, values).search(action, 0, _SEARCHED)
    if found is None:
        return action
    return action[: found.start()] + _filled(rule.text, {**values, **found.groupdict()}) + action[found.end() :]


def _hinted(feedback: Feedback, hints: list[str]) -> Feedback:
    """In messages, hints join the last, because some templates refuse two in a row from one role."""
    if not hints:
        return feedback
    seen, added = feedback.observation, "".join(f"\n{hint}" for hint in hints)
    if isinstance(seen, str):
        return dataclasses.replace(feedback, observation=seen + added)
    last = {**seen[-1], "content": (seen[-1].get("content") or "") + added}
    return dataclasses.replace(feedback, observation=[*seen[:-1], last])


def _holds(condition: Condition, held: Held, values: Values) -> Values | None:
    """The values with what the condition captured, or None if it is false."""
    match condition.operator:
        case "and":
            for part in condition.parts:
                if (more := _holds(part, held, values)) is None:
                    return None
                values = more
            return values
        case "or":
            return next((more for part in condition.parts if (more := _holds(part, held, values)) is not None), None)
        case "has" | "is":
            name, regex = condition.subject, _regex(condition.pattern, values)
            text = held.scratch[name] if name in held.scratch else getattr(held, name)
            found = regex.search(text, 0, _SEARCHED) if condition.operator == "has" else regex.fullmatch(text.strip())
            return found and {**values, **found.groupdict()}
        case "not":
            is_true = _holds(condition.parts[0], held, values) is None
        case "invalid":
            is_true = held.invalid
        case "repeated":
            is_true = held.action in held.earlier
        case comparison:
            is_true = _COMPARISONS[comparison](held.turn, condition.turn)
    return values if is_true else None


def _regex(pattern: Template, values: Values) -> re.Pattern[str]:
    return _compiled(tuple(values.get(part.name, part) if isinstance(part, Hole) else part for part in pattern))


@functools.lru_cache(maxsize=4096)
def _compiled(pattern: Template) -> re.Pattern[str]:
    def piece(at: int, part: str | Hole) -> str:
        if isinstance(part, str):
            return re.escape(part)
        if part.name == ANY:
            return f"(?:{WORD_OR_NUMBER})"
        return f"(?P={part.name})" if part in pattern[:at] else f"(?P<{part.name}>{WORD_OR_NUMBER})"

    return re.compile("".join(piece(at, part) for at, part in enumerate(pattern)))


def _filled(template: Template, values: Values) -> str:
    return "".join(values[part.name] if isinstance(part, Hole) else part for part in template)[:_LONGEST_FILL]
