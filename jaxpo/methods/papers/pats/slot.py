"""PATS as a wrapper of the collect slot: show the bank while sampling, and edit it after the update."""

import dataclasses
import itertools
import statistics
from collections.abc import Sequence
from typing import Any, TypedDict

from jaxpo import Context, Episode, Method, Metrics, Slot, Task, by_group, data
from jaxpo.errors import require_at_least
from jaxpo.methods import as_slot, grpo, observe_inner, with_wrapped
from jaxpo.usercode import Function

from .bank import Bank, Edit, SuccessAverage, choose_mode, render, validate
from .evidence import Card, make_card
from .refiners import Request, load_refiner

_TYPE_COLUMN = "task_type"
_KEPT_CARDS = 8  # of each task type, unless one step has more


class PatsState(TypedDict):
    inner: Any  # the wrapped slot's state
    bank: Bank
    made: int  # cards so far
    cards: dict[str | None, list[Card]]  # the latest, by task type
    averages: dict[str | None, SuccessAverage]


def pats(
    base: Method | Slot | Function = grpo,
    *,
    refiner: str | Function = "rules",
    task_type: str | None = None,
    success_reward: float = 1.0,
    freeze_after: int | None = None,
    expand_only: bool = False,
) -> Any:
    """Train with hints drawn from the policy's own successes and failures, which are withdrawn as it learns.

    In Python it takes a method and gives a method, or takes a collect slot and gives a slot.

    Args:
        base: The method to wrap, whose flags all apply.
        refiner: What proposes edits to the bank: rules, a model, openai:MODEL or file.py:function.
        task_type: The column that sorts tasks into types; by default task_type, where rows have it.
        success_reward: An episode with this reward or more has succeeded.
        freeze_after: A control: leave the bank as it is after this step.
        expand_only: A control: always edit in the mode expand, so that no hint is withdrawn.
    """
    require_at_least(1, freeze_after=freeze_after)
    if isinstance(base, Method):
        settings: dict[str, Any] = {"refiner": refiner, "task_type": task_type, "success_reward": success_reward}
        settings |= {"freeze_after": freeze_after, "expand_only": expand_only}
        return with_wrapped(base, "collect", lambda slot: pats(slot, **settings), "PATS")
    inner, propose = as_slot(base), load_refiner(refiner)

    def type_of(task: Task) -> str:
        return data.task_type(task, task_type or _TYPE_COLUMN)

    def init(ctx: Context) -> PatsState:
        if task_type:
            for task in ctx.rows["train"]:
                with data.located(task):
                    data.column(task.row, task_type, "--task-type")
        propose.check(ctx)
        return {"inner": inner.init(ctx), "bank": Bank(), "made": 0, "cards": {}, "averages": {}}

    def step(state: PatsState, tasks: Sequence[Task], ctx: Context) -> tuple[PatsState, list[Episode], Metrics]:
        def preface(task: Task) -> str:
            return fitting([hint.text for hint in state["bank"].shown(type_of(task))], task, ctx)

        inner_state, episodes, metrics = inner.step(state["inner"], tasks, ctx.replace(preface=preface))
        shown = statistics.fmean(len(ctx.tokenizer.encode(e.preface, start=False)) for e in episodes)
        return state | {"inner": inner_state}, episodes, metrics | {"pats/shown_tokens": shown}

    def observe(state: PatsState, episodes: Sequence[Episode], ctx: Context) -> tuple[PatsState, Metrics]:
        state, metrics = observe_inner(inner)(state, episodes, ctx)
        # All that was scored: a filter that keeps only mixed groups would hide how well the policy does.
        groups = by_group(episode for episode in ctx.scored or episodes if episode.reward is not None).values()
        numbered = zip(itertools.count(state["made"] + 1), groups)
        cards = [make_card(number, type_of(group[0].task), group, success_reward) for number, group in numbered]
        state, types = _with_cards(state, cards)
        if types and (freeze_after is None or ctx.step <= freeze_after):
            state, refined = refine(state, types, ctx)
            metrics |= refined
        if types:
            metrics |= {"pats/success_average": state["averages"][None].value}
        return state, metrics | {"pats/hints": len(state["bank"].hints)}

    def refine(state: PatsState, types: Sequence[str | None], ctx: Context) -> tuple[PatsState, Metrics]:
        def count(text: str) -> int:
            return len(ctx.tokenizer.encode(text, start=False))

        bank, requests, refused = state["bank"], list[Request](), 0
        largest = max(types, key=lambda own: len(bank.of(own)))  # if every type pruned, a step would empty the bank
        for own in types:
            hints, tokens = (len(bank.hints), bank.tokens(count)) if own == largest else (0, 0)
            mode = choose_mode(hints, tokens, state["averages"][own].value)
            requests.append(Request(own, "expand" if expand_only else mode, bank.of(own), state["cards"][own]))
        for request, edits in zip(requests, propose(requests, ctx), strict=True):
            edits = [edit._replace(text=ctx.encoder.without_special_tokens(edit.text)) for edit in edits]
            cards = [card.id for card in request.cards]
            bank, verdicts = validate(bank, request.task_type, request.mode, edits, cards, count)
            for edit, refusal in verdicts:
                _log(request, edit, refusal, ctx)
                refused += refusal is not None
        modes = [request.mode for request in requests]
        metrics = {f"pats/{mode}": modes.count(mode) / len(modes) for mode in ("expand", "revise", "compress", "prune")}
        return state | {"bank": bank}, metrics | {"pats/refused_edits": refused}

    return dataclasses.replace(inner, init=init, step=step, observe=observe)


def fitting(texts: Sequence[str], task: Task, ctx: Context) -> str:
    """The first of these hints, as many as leave room for an answer."""
    room = ctx.max_length - ctx.sampling.max_new_tokens
    prefaces = (render(texts[:count]) for count in range(len(texts), 0, -1))
    return next((text for text in prefaces if len(ctx.prompt_ids(task, text)) <= room), "")


def _with_cards(state: PatsState, cards: Sequence[Card]) -> tuple[PatsState, list[str | None]]:
    """The state with a step's cards, and the task types that they are about. None stands for all types together."""
    types = [None, *sorted({card.task_type for card in cards})] if cards else []
    kept, averages = dict(state["cards"]), dict(state["averages"])
    for own in types:
        new = [card for card in cards if own in (None, card.task_type)]
        kept[own] = [*kept.get(own, ()), *new][-max(_KEPT_CARDS, len(new)) :]
        averages[own] = averages.get(own, SuccessAverage()).after(statistics.fmean(card.success for card in new))
    return state | {"made": state["made"] + len(cards), "cards": kept, "averages": averages}, types


def _log(request: Request, edit: Edit, refusal: str | None, ctx: Context) -> None:
    cells = {"type": request.task_type or "", "mode": request.mode, "edit": edit.op, "hint": edit.id or ""}
    if refusal is None:
        ctx.log("The bank's history", **cells, kind=edit.kind, text=edit.text)
    else:
        ctx.log("Refused edits", **cells, text=edit.text, why=refusal)
