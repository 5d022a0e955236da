"""Refiners for the controls of the PATS study, which plays `locks.py`."""

import random

from locks import COMBINATIONS, DIALS, NUMBERS

from jaxpo.methods.papers.pats.bank import Edit
from jaxpo.methods.papers.pats.refiners import Request, advice, by_rules


def oracle(request: Request) -> list[Edit]:
    """Give away the first two keys while a lock is seldom opened, and then withdraw them."""
    lock = request.task_type
    if lock is None or request.mode != "expand":
        return [Edit("delete", hint.id) for hint in request.hints[:1]]
    held, cards = {hint.text for hint in request.hints}, [card.id for card in request.cards]
    texts = [advice(lock + DIALS[dial] + COMBINATIONS[lock][dial]) for dial in range(2)]
    return [Edit("add", None, "procedure", text, cards) for text in texts if text not in held]


def scrambled(request: Request) -> list[Edit]:
    """The rules' edits, but a hint about a dial names one of its keys at random."""
    rng, edits = random.Random(str(request)), []
    for edit in by_rules(request):
        if edit.text.endswith(tuple(NUMBERS)):
            edit = edit._replace(text=edit.text[:-1] + rng.choice(NUMBERS))
        edits.append(edit)
    return edits
