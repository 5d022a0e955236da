"""The bank of hints: what is shown from it, the mode in which it is edited, and the validator. All of it is pure."""

import collections
from collections.abc import Callable, Collection, Sequence
from typing import Literal, NamedTuple

Mode = Literal["prune", "compress", "revise", "expand"]

SHOWN = {"principle": 3, "procedure": 4, "mistake": 3}
MOST_HINTS, MOST_TOKENS, MOST_CHARACTERS = 30, 2000, 200
LEAST_SUPPORT = 2
BUDGETS: dict[Mode, dict[str, int]] = {
    "expand": {"add": 2, "update": 1, "delete": 0},
    "revise": {"add": 1, "update": 2, "delete": 1},
    "compress": {"add": 0, "update": 1, "delete": 2},
    "prune": {"add": 0, "update": 1, "delete": 3},
}
SHRINKING = ("compress", "prune")
_COMPRESS_FROM, _REVISE_FROM = 0.85, 0.30
_ALPHA = 0.1


class Hint(NamedTuple):
    """One with no `task_type` is shown for every task. `support` counts the cards that it was added on."""

    id: int
    task_type: str | None
    kind: str
    text: str
    support: int = 0


class Edit(NamedTuple):
    """`add` needs a kind, a text and cards; `update` an id, a text and perhaps a new kind; `delete` an id."""

    op: str
    id: int | None = None
    kind: str = ""
    text: str = ""
    cards: Sequence[int] = ()


class Bank(NamedTuple):
    hints: tuple[Hint, ...] = ()
    added: int = 0  # ever, so that no id is used twice

    def of(self, task_type: str | None) -> list[Hint]:
        """Its own hints, the best supported first, and of those the newest."""
        return sorted((h for h in self.hints if h.task_type == task_type), key=lambda h: (-h.support, -h.id))

    def shown(self, task_type: str) -> list[Hint]:
        hints = self.of(task_type) + self.of(None)
        return [hint for kind, most in SHOWN.items() for hint in [h for h in hints if h.kind == kind][:most]]

    def tokens(self, count: Callable[[str], int]) -> int:
        return sum(count(hint.text) for hint in self.hints)


class SuccessAverage(NamedTuple):
    """An exponential average, divided by its weight so that it does not start from 0."""

    total: float = 0.0
    weight: float = 0.0

    def after(self, success: float) -> "SuccessAverage":
        return SuccessAverage((1 - _ALPHA) * self.total + _ALPHA * success, (1 - _ALPHA) * self.weight + _ALPHA)

    @property
    def value(self) -> float:
        return self.total / self.weight


def render(texts: Sequence[str]) -> str:
    return "Hints:\n" + "".join(f"- {text}\n" for text in texts) + "\n" if texts else ""


def choose_mode(hints: int, tokens: int, success: float) -> Mode:
    if hints >= MOST_HINTS or tokens >= MOST_TOKENS:
        return "prune"
    return "compress" if success >= _COMPRESS_FROM else "revise" if success >= _REVISE_FROM else "expand"


def validate(
    bank: Bank,
    task_type: str | None,
    mode: Mode,
    edits: Sequence[Edit],
    cards: Collection[int],
    count: Callable[[str], int],
) -> tuple[Bank, list[tuple[Edit, str | None]]]:
    """The bank after the edits that pass, and each edit in full, with why it was refused if it was.

    If a mode that must shrink the bank has no edit that passes, the least supported hint goes.
    """
    spent, verdicts = collections.Counter[str](), list[tuple[Edit, str | None]]()
    for edit in edits:
        old = next((hint for hint in bank.of(task_type) if hint.id == edit.id), None)
        edit = edit._replace(text=" ".join(edit.text.split()), cards=sorted(set(edit.cards) & set(cards)))
        if old is not None and edit.op == "delete":
            edit = edit._replace(kind=old.kind, text=old.text)
        elif old is not None and edit.op != "add":
            edit = edit._replace(kind=edit.kind or old.kind)
        refusal = _out_of_turn(edit, old, mode, spent) or _unfit(edit, old, bank, task_type, mode, count)
        if refusal is None:
            edit = edit._replace(id=bank.added + 1) if edit.op == "add" else edit
            bank, spent[edit.op] = _applied(bank, task_type, edit), spent[edit.op] + 1
        verdicts.append((edit, refusal))
    if mode in SHRINKING and not spent.total() and (own := bank.of(task_type)):
        verdicts.append((Edit("delete", own[-1].id, own[-1].kind, own[-1].text), None))
        bank = _applied(bank, task_type, verdicts[-1][0])
    return bank, verdicts


def _out_of_turn(edit: Edit, old: Hint | None, mode: Mode, spent: collections.Counter[str]) -> str | None:
    if edit.op not in BUDGETS[mode]:
        return "not add, update or delete"
    if spent[edit.op] >= BUDGETS[mode][edit.op]:
        return "over the mode's budget"
    return "no such hint" if edit.op != "add" and old is None else None


def _unfit(
    edit: Edit, old: Hint | None, bank: Bank, task_type: str | None, mode: Mode, count: Callable[[str], int]
) -> str | None:
    if edit.op == "delete":
        return None
    # Hints that could be shown together.
    beside = [h for h in bank.hints if None in (task_type, h.task_type) or h.task_type == task_type]
    is_new = edit.op == "add"
    faults = {
        "no such kind": edit.kind not in SHOWN,
        "empty or too long": not 0 < len(edit.text) <= MOST_CHARACTERS,
        "not plain text": not edit.text.isprintable(),
        "a duplicate": _words(edit.text) in (_words(hint.text) for hint in beside),
        "too few supporting cards": is_new and len(edit.cards) < LEAST_SUPPORT,
        "the bank is full": is_new and (len(bank.hints) >= MOST_HINTS or bank.tokens(count) >= MOST_TOKENS),
        "not shorter": mode in SHRINKING and old is not None and count(edit.text) >= count(old.text),
    }
    return next((fault for fault, holds in faults.items() if holds), None)


def _words(text: str) -> list[str]:
    return "".join(c if c.isalnum() else " " for c in text.casefold()).split()


def _applied(bank: Bank, task_type: str | None, edit: Edit) -> Bank:
    if edit.op == "add":
        return Bank(
            (*bank.hints, Hint(bank.added + 1, task_type, edit.kind, edit.text, len(edit.cards))), bank.added + 1
        )
    kept = [hint for hint in bank.hints if hint.id != edit.id or edit.op == "update"]
    updated = (hint._replace(kind=edit.kind, text=edit.text) if hint.id == edit.id else hint for hint in kept)
    return bank._replace(hints=tuple(updated))
