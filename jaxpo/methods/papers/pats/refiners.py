"""What proposes edits to the bank: rules, the user's function, a local model or an endpoint."""

import collections
import dataclasses
import inspect
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jaxpo import Context, Endpoint, InputError, Sampling, Task
from jaxpo.errors import require
from jaxpo.usercode import Function, describe_failure, load_function, name_of

from .bank import BUDGETS, LEAST_SUPPORT, SHOWN, SHRINKING, Edit, Hint, Mode
from .evidence import Card

_ANSWER_TOKENS, _ENDPOINT_TOKENS = 128, 1024
_INSTRUCTIONS = """You keep a short list of hints for an agent that is learning {tasks}.

Hints now:
{hints}

Evidence from groups of attempts:
{cards}

Make at most {add} additions, {update} updates and {delete} deletions. Write one edit on each line, in these forms:
ADD | principle, procedure or mistake | the hint | the numbers of two or more cards that support it
UPDATE | the hint's number | its new text
DELETE | the hint's number"""


# By the count on a card that calls for each.
PRINCIPLES = {"repeated": "Do not repeat an action.", "invalid": "Give only valid actions."}


class Request(NamedTuple):
    """The hints of one task type, or with None those for all, and the latest cards about them."""

    task_type: str | None
    mode: Mode
    hints: list[Hint]
    cards: list[Card]


def advice(action: str) -> str:
    return f"Try: {action}"


def warning(action: str) -> str:
    return f"Avoid: {action}"


def by_rules(request: Request) -> list[Edit]:
    """Add what most cards support, and drop what they refute. Shrinking drops the least supported.

    A hint that is obeyed leaves no trace on the cards, so a lack of support is no reason to drop it.
    """
    budget, held = BUDGETS[request.mode], {hint.text for hint in request.hints}
    new = [Edit("add", None, *hint, cards) for hint, cards in _supported(request).items() if hint[1] not in held]
    refuted = _refuted(request.cards)
    sound = [hint for hint in request.hints if hint.text not in refuted]
    new = sorted((edit for edit in new if _earns_a_place(edit, sound)), key=lambda edit: -len(edit.cards))
    unwanted = [hint for hint in reversed(request.hints) if hint.text in refuted]
    if request.mode in SHRINKING:
        unwanted += reversed(sound)
        return [Edit("delete", hint.id) for hint in unwanted[: budget["delete"]]]
    edits = [Edit("delete", hint.id) for hint in unwanted[: budget["delete"]]]
    # A false hint keeps success low, and so its type in the mode that deletes nothing. It can still be overwritten.
    for hint in unwanted[budget["delete"] :][: min(budget["update"], len(new))]:
        edits.append(new.pop(0)._replace(op="update", id=hint.id))
    return edits + new[: budget["add"]]


def _supported(request: Request) -> dict[tuple[str, str], list[int]]:
    """For the kind and text of each hint that the cards suggest, the ids of those cards."""
    found = collections.defaultdict(list)
    for card in request.cards:
        if request.task_type is None:
            seen = [("principle", text) for count, text in PRINCIPLES.items() if getattr(card, count)]
        else:
            seen = [("procedure", advice(action)) for action in card.helpful_actions]
            seen += [("mistake", warning(action)) for action in _mistakes(card, request.cards)]
        for hint in seen:
            found[hint].append(card.id)
    return found


def _earns_a_place(edit: Edit, hints: Sequence[Hint]) -> bool:
    """A hint that outranks none of those that are shown would only fill the bank."""
    ahead = sum(hint.kind == edit.kind and hint.support >= len(edit.cards) for hint in hints)
    return len(edit.cards) >= LEAST_SUPPORT and ahead < SHOWN[edit.kind]


def _refuted(cards: Sequence[Card]) -> set[str]:
    """Advice to make a mistake, and warnings against what succeeds, on as many cards as a new hint needs."""
    against = collections.Counter[str]()
    for card in cards:
        against.update(map(advice, _mistakes(card, cards)))
        against.update(map(warning, {*card.helpful_actions, *card.a_success}))
    return {text for text, count in against.items() if count >= LEAST_SUPPORT}


def _mistakes(card: Card, cards: Sequence[Card]) -> list[str]:
    blamed = dict.fromkeys((*card.invalid_actions, *card.dead_ends))
    return [action for action in blamed if not _has_helped(action, cards)]


def _has_helped(action: str, cards: Sequence[Card]) -> bool:
    """An action may be wrong at one moment and needed at another."""
    return any(action in (*card.helpful_actions, *card.a_success) for card in cards)


@dataclasses.dataclass(frozen=True)
class FunctionRefiner:
    function: Function

    def check(self, ctx: Context) -> None:
        try:
            inspect.signature(self.function).bind(None)
        except TypeError:
            raise InputError(f"The refiner {name_of(self.function)} must take one argument, the request.") from None

    def __call__(self, requests: Sequence[Request], ctx: Context) -> list[list[Edit]]:
        return ctx.share_out(lambda own: list(map(self._edits, own)), requests)

    def _edits(self, request: Request) -> list[Edit]:
        about = f"The refiner {name_of(self.function)}"
        try:
            result = self.function(request)
        except Exception as error:
            raise InputError(f"{about} failed: {describe_failure(error)}") from error
        try:
            return list(map(_as_edit, result))
        except (TypeError, ValueError):
            form = f"a list of dicts with the keys {', '.join(Edit._fields)}"
            raise InputError(f"{about} returned {result!r:.80}. It must return {form}.") from None


def _as_edit(given: Any) -> Edit:
    op, number, kind, text, cards = Edit(**given) if isinstance(given, Mapping) else given
    return Edit(str(op), None if number is None else int(number), str(kind), str(text), list(map(int, cards)))


@dataclasses.dataclass(frozen=True)
class ModelRefiner:
    model: str

    def check(self, ctx: Context) -> None:
        ctx.frozen(self.model)

    def __call__(self, requests: Sequence[Request], ctx: Context) -> list[list[Edit]]:
        """A request too long for the model loses its oldest cards. With none left, it gets no edits."""
        writer, tasks = ctx.frozen(self.model), []
        for number, request in enumerate(requests):
            for first in range(len(request.cards)):
                ids = writer.encoder.question(question(request._replace(cards=request.cards[first:])), "Edits:")
                if len(ids) + _ANSWER_TOKENS <= writer.max_length:
                    tasks.append(Task({}, "the refiner's request", number, ids))
                    break
        episodes = writer.replace(sampling=Sampling(_ANSWER_TOKENS, temperature=0.0)).sample(tasks)
        answers = {episode.group: episode.reply for episode in episodes}
        return [parse(answers.get(number, "")) for number in range(len(requests))]


@dataclasses.dataclass(frozen=True)
class EndpointRefiner:
    endpoint: Endpoint

    def check(self, ctx: Context) -> None:
        ctx.share_out(lambda own: [self.endpoint.check() for _ in own], [0])

    def __call__(self, requests: Sequence[Request], ctx: Context) -> list[list[Edit]]:
        def answers(questions: Sequence[str]) -> list[str]:
            return [reply.text for reply in self.endpoint.ask(questions, max_tokens=_ENDPOINT_TOKENS)]

        return list(map(parse, ctx.share_out(answers, list(map(question, requests)))))


def question(request: Request) -> str:
    def described(card: Card) -> str:
        lists = {name: "; ".join(items) for name, items in card._asdict().items() if isinstance(items, tuple) and items}
        counts = (
            f"{card.success:.0%} succeeded, {card.invalid} invalid and {card.repeated} repeated actions in failures"
        )
        return f"Card {card.id}: {counts}." + "".join(f"\n  {n.replace('_', ' ')}: {text}" for n, text in lists.items())

    return _INSTRUCTIONS.format(
        tasks="several kinds of task" if request.task_type is None else f"tasks of the type {request.task_type}",
        hints="\n".join(f"{hint.id}. ({hint.kind}) {hint.text}" for hint in request.hints) or "none",
        cards="\n".join(map(described, request.cards)),
        **BUDGETS[request.mode],
    )


def parse(answer: str) -> list[Edit]:
    """A line in none of the three forms becomes an edit that the validator refuses, so that it is on record."""
    edits = []
    for line in filter(str.strip, answer.splitlines()):
        op, *parts = (part.strip() for part in line.split("|"))
        numbers = [[int(number) for number in re.findall("[0-9]{1,9}", part)] for part in parts]
        match op.lower(), len(parts):
            case "add", 3 if parts[0].lower() in SHOWN:
                edits.append(Edit("add", None, parts[0].lower(), parts[1], numbers[2]))
            case "update", 2 if numbers[0]:
                edits.append(Edit("update", numbers[0][0], text=parts[1]))
            case "delete", 1 if numbers[0]:
                edits.append(Edit("delete", numbers[0][0]))
            case _:
                edits.append(Edit("unreadable", text=line))
    return edits


def load_refiner(refiner: str | Function) -> FunctionRefiner | ModelRefiner | EndpointRefiner:
    if (endpoint := Endpoint.named(refiner)) is not None:
        return EndpointRefiner(endpoint)
    if refiner == "rules":
        return FunctionRefiner(by_rules)
    if isinstance(refiner, str):
        is_function = re.search(r"\.py(:|$)", refiner)
        return FunctionRefiner(load_function(refiner, {}, "refiner")) if is_function else ModelRefiner(refiner)
    require(callable(refiner), f"--refiner must be rules, a model or a function, not {refiner!r}.")
    return FunctionRefiner(refiner)
