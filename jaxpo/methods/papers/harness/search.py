"""Cold start: propose rules from a packet's own episodes, with no model, and choose the patches to imitate."""

import collections
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from jaxpo import data

from .hooks import WORD_OR_NUMBER
from .language import ANY, MOST_HOLES, Hole, parsed, quoted
from .packets import Packet, has_failed
from .reruns import Agent, Case, is_untouched

MOST_RULES = 3
_DRAWS_PER_CANDIDATE, _SCREENED_ON, _FINALISTS = 8, 3, 3
_LONGEST_QUOTE = 40  # a longer observation is known by its start
_ADVICE = "Try another action."
_HOLES = tuple(map(Hole, "xyzuvwst"[:MOST_HOLES]))

T = TypeVar("T")
Rng = np.random.Generator


class Step(NamedTuple):
    """An action, with what the agent had read before it and what came of it."""

    prompt: str
    before: str | None  # None in the first turn
    action: str
    after: str
    valid: bool
    failed: bool


def steps_of(packet: Packet) -> Iterator[Step]:
    for task, trace in packet.cases:
        prompt, seen = data.prompt_text(task.row), (None, *(feedback.text for feedback in trace.feedback))
        for before, action, feedback in zip(seen, trace.actions, trace.feedback, strict=False):
            yield Step(prompt, before, action, feedback.text, feedback.valid, has_failed(trace))


def _pieces(text: str) -> list[str]:
    """Words and numbers at the odd places, and what is between them at the even."""
    return re.split(f"({WORD_OR_NUMBER})", text)


def _words(text: str) -> list[str]:
    return _pieces(text)[1::2]


def _one(items: Sequence[T], rng: Rng) -> T | None:
    return items[int(rng.integers(len(items)))] if items else None


def _follow(steps: Sequence[Step], rng: Rng) -> str | None:
    """After this observation, do as an episode did that went well. Words that it copied are captured."""
    good = [step for step in steps if step.before is not None and step.valid]
    if (step := _one([step for step in good if not step.failed] or good, rng)) is None:
        return None
    seen, prompt = _pieces(str(step.before).strip()[:_LONGEST_QUOTE]), _pieces(step.prompt)
    holes, tests = dict[str, Hole](), []
    for word, hole in zip(dict.fromkeys(_words(step.action)[1:]), _HOLES, strict=False):
        if word in prompt[3::2]:  # tested first, so that it pins what an observation such as "See {x}." may match
            holes[word], at = hole, prompt.index(word, 3)
            tests.append(f"prompt has {quoted([*prompt[at - 2 : at], hole])}")
        elif word in seen[3::2]:
            holes[word] = hole
    tests.append(f"observation has {quoted(holes.get(piece, piece) for piece in seen)}")
    return f"feedback if {' and '.join(tests)}: force {quoted(holes.get(p, p) for p in _pieces(step.action))}"


def _substitute(steps: Sequence[Step], rng: Rng) -> str | None:
    """Replace a word of an invalid action by one from the complaint, or from a valid action."""
    if (step := _one([step for step in steps if step.failed and not step.valid], rng)) is None:
        return None
    source = _one([other.action for other in steps if other.valid], rng) if rng.random() < 0.5 else None
    old, new = _one(_words(step.action), rng), _one(_words(source or step.after), rng)
    return f"action: rewrite {quoted(old)} to {quoted(new)}" if old and new and old != new else None


def _carry(steps: Sequence[Step], rng: Rng) -> str | None:
    """The observation gave a name a value, and the action names it too: give it that value."""
    if (step := _one([step for step in steps if step.failed], rng)) is None:
        return None
    seen, written, (name, value, *_) = _pieces(step.before or step.prompt), _pieces(step.action), _HOLES
    if (at := _one([at for at in range(3, len(seen) - 2, 2) if seen[at] in written[1:-2:2]], rng)) is None:
        return None
    gap, pattern = written[written.index(seen[at]) + 1], quoted([*seen[at - 2 : at], name, seen[at + 1], value])
    old, new = quoted([name, gap, Hole(ANY)]), quoted([name, gap, value])
    return f"action if observation has {pattern}: rewrite {old} to {new}"


def _block(steps: Sequence[Step], rng: Rng) -> str | None:
    """Refuse repeats, or an action that was invalid, in words that the agent knows."""
    step = _one([step for step in steps if step.failed and not step.valid], rng)
    when = f"action is {quoted(step.action.strip())}" if step and rng.random() < 0.5 else "repeated"
    return f"action if {when}: block {quoted(step.after[:_LONGEST_QUOTE] if step else _ADVICE)}"


def _hint(steps: Sequence[Step], rng: Rng) -> str | None:
    step = _one([step for step in steps if step.valid and not step.failed], rng)
    when = _one(("start", "decide if invalid", "decide if repeated"), rng)
    return f"{when}: hint {quoted(f'Try: {step.action}' if step else _ADVICE)}"


_PROPOSERS: tuple[Callable[[Sequence[Step], Rng], str | None], ...] = (_follow, _substitute, _carry, _block, _hint)


def candidates(
    packet: Packet, best: Mapping[str, str], count: int, rng: Rng, fits: Callable[[str], bool] = bool
) -> list[str]:
    """The type's best patch, then up to `count` that differ from it by a rule, where a failure would change."""
    steps, own = list(steps_of(packet)), best.get(packet.task_type, "")
    rules, found = own.split("\n") if own else [], {own: None}
    for _ in range(count * _DRAWS_PER_CANDIDATE):
        kept, move = list(rules), rng.integers(len(_PROPOSERS) + 2)
        if kept and (move == len(_PROPOSERS) or len(kept) == MOST_RULES):
            del kept[rng.integers(len(kept))]
        if move < len(_PROPOSERS):
            added = _PROPOSERS[move](steps, rng)
        else:
            added = _one("\n".join(best.values()).split("\n"), rng) if move > len(_PROPOSERS) else None
        new = parsed(added) if added and added not in kept else None
        if new and not all(is_untouched(new, case) for case in packet.failures):
            kept.append(str(added))
        # Sorted, so that one set of rules is always one text to learn.
        if len(found) <= count and parsed(text := "\n".join(sorted(kept))) and fits(text):
            found[text] = None
    return list(found)


def random_patches(packet: Packet, count: int, rng: Rng, fits: Callable[[str], bool] = bool) -> list[str]:
    """Up to `count` patches of one to three rules. No rerun has any say in them."""
    _, *rules = candidates(packet, {}, count, rng, fits)
    patches = []
    for rule in rules:
        others = [rules[at] for at in rng.integers(len(rules), size=rng.integers(MOST_RULES))]
        joined = "\n".join(sorted({rule, *others}))
        patches.append(joined if fits(joined) else rule)
    return list(dict.fromkeys(patches))


def harmless_patches(
    packets: Sequence[Packet], proposed: Sequence[Sequence[str]], agent: Agent
) -> list[list[tuple[str, float]]]:
    """For each packet, every candidate that does no harm, and its gain. With nothing to mend, the empty patch."""
    tried = _tried(proposed, [packet.cases for packet in packets], agent)
    return [
        [(text, gain) for text, gain in own if gain >= 0] if packet.failures else [("", 0.0)]
        for packet, own in zip(packets, tried, strict=True)
    ]


def best_patches(packets: Sequence[Packet], proposed: Sequence[Sequence[str]], agent: Agent) -> list[tuple[str, float]]:
    """For each packet, its best candidate and the gain. The empty patch is one, so none that does harm is chosen.

    Most mend nothing, so all are tried on a few failures, and only the first and the best of the rest on every task.
    """
    screened = _ranked(proposed, [packet.failures[:_SCREENED_ON] or packet.cases[:1] for packet in packets], agent)
    finalists = [
        ["", texts[0], *(text for text, gain in ranked[:_FINALISTS] if gain > 0)]
        for texts, ranked in zip(proposed, screened, strict=True)
    ]
    return [ranked[0] for ranked in _ranked(finalists, [packet.cases for packet in packets], agent)]


def _tried(
    texts: Sequence[Sequence[str]], cases: Sequence[Sequence[Case]], agent: Agent
) -> list[list[tuple[str, float]]]:
    trials = [(parsed(text) or (), own) for listed, own in zip(texts, cases, strict=True) for text in listed]
    gains = collections.deque(agent.gains(trials))
    return [[(text, gains.popleft()) for text in listed] for listed in texts]


def _ranked(
    texts: Sequence[Sequence[str]], cases: Sequence[Sequence[Case]], agent: Agent
) -> list[list[tuple[str, float]]]:
    """By gain, then by how few rules they have, then in the order given."""
    return [sorted(own, key=lambda one: (-one[1], len(parsed(one[0]) or ()))) for own in _tried(texts, cases, agent)]
