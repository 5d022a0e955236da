"""Failure packets: a few tasks of one type, and what went wrong in them, compressed without a model."""

import collections
import dataclasses
import itertools
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from jaxpo import Context, Task, data
from jaxpo.metrics import SOLVED

from .language import GRAMMAR
from .reruns import Agent, Case, Trace

_COMMON_ERRORS, _LONGEST_LINE, _LOOKS_FOR_A_FAILURE = 3, 300, 4
_BUNDLES = weakref.WeakKeyDictionary[Sequence[Task], dict[int, dict[str, list[Task]]]]()
_INSTRUCTIONS = "An agent failed at these tasks. Patch its harness so that it solves more.\n\n{}\n\n{}\n\nRules only:"


class Packet(NamedTuple):
    task_type: str
    cases: list[Case]

    @property
    def failures(self) -> list[Case]:
        return [case for case in self.cases if has_failed(case.trace)]


def bundles(ctx: Context, size: int) -> dict[str, list[Task]]:
    """By each training task's place, the tasks of its packet. They stay together, and so do their cached baselines."""
    known = _BUNDLES.setdefault(ctx.data, {})
    if size not in known:
        by_type, known[size] = collections.defaultdict(list), {}
        for task in ctx.data:
            by_type[data.task_type(task)].append(task)
        for own in by_type.values():
            for start in range(0, len(own), size):
                whole = own[max(min(start, len(own) - size), 0) : start + size]  # the last reaches back to be full
                known[size].update({task.place: whole for task in own[start : start + size]})
    return known[size]


def one_of_each_type(chosen: Iterable[Sequence[Task]], agent: Agent) -> list[Packet]:
    """The first that has a failure, among the first few."""
    by_type = collections.defaultdict[str, dict[int, Sequence[Task]]](dict)
    for bundle in chosen:
        by_type[data.task_type(bundle[0])][bundle[0].id] = bundle
    found = dict[str, Packet]()
    for attempt in range(_LOOKS_FOR_A_FAILURE):
        wanting = (list(own.values()) for kind, own in by_type.items() if kind not in found or not found[kind].failures)
        found |= {p.task_type: p for p in gathered([own[attempt] for own in wanting if attempt < len(own)], agent)}
    return list(found.values())


def gathered(chosen: Sequence[Sequence[Task]], agent: Agent) -> list[Packet]:
    cases = iter(agent.cases([task for bundle in chosen for task in bundle]))
    return [Packet(data.task_type(bundle[0]), list(itertools.islice(cases, len(bundle)))) for bundle in chosen]


def has_failed(trace: Trace) -> bool:
    return trace.reward is not None and trace.reward < SOLVED


def lines(packet: Packet) -> Iterator[str]:
    """The most telling first: the count, the commonest invalid actions, then each failure without its repeats."""
    failed = packet.failures
    yield f"{packet.task_type}: {len(failed)} of {len(packet.cases)} failed"
    turns = [turn for case in failed for turn in zip(case.trace.actions, case.trace.feedback, strict=True)]
    errors = collections.Counter((action, feedback.text) for action, feedback in turns if not feedback.valid)
    for (action, answer), count in errors.most_common(_COMMON_ERRORS):
        yield f"{count}x {_short(action)} > {_short(answer)}"
    for task, trace in failed:
        yield _short(data.prompt_text(task.row))
        steps = (f"{_short(a)} > {_short(f.text)}" for a, f in zip(trace.actions, trace.feedback, strict=True))
        yield from (step for step, _ in itertools.groupby(steps))


def _short(text: str) -> str:
    line, half = " ".join(text.split()), _LONGEST_LINE // 2
    return line if len(line) <= _LONGEST_LINE else f"{line[:half]} ... {line[-half:]}"


def framed(text: str, like: Task, ctx: Context) -> Task:
    """The engineer's prompt. It is a chat, with the grammar, if the agent's is one."""
    is_chat = not isinstance(data.prompt_of(like.row), str)
    prompt = [{"role": "user", "content": _INSTRUCTIONS.format(GRAMMAR, text)}] if is_chat else f"{text}\nPatch:\n"
    return Task({"prompt": text}, like.place, prompt_ids=ctx.encoder.prompt({"prompt": prompt}))


def request(packet: Packet, number: int, most_tokens: int, ctx: Context) -> Task:
    """The whole lines that fit, as a task for the engineer."""
    kept, encoder = list[str](), ctx.encoder
    for line in map(encoder.without_special_tokens, lines(packet)):
        if len(encoder.tokenizer.encode("\n".join([*kept, line]), start=False)) > most_tokens:
            break
        kept.append(line)
    return dataclasses.replace(framed("\n".join(kept), packet.cases[0].task, ctx), id=number)
