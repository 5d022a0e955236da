"""Three searches with one budget: a fixed list, random wordings, and wordings that are guided by feedback."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

from jaxpo import Context

from . import attempts, revisers
from .attempts import Attempt, Label, Pieces, Target, Try
from .bank import SeedBank
from .settings import Searching

_WAVE = 32  # tasks that are searched together, between renewals of the bank

History = list[Try]


def needs_a_seed(labels: Sequence[Label], patience: int) -> bool:
    """Whether that many tries in a row have got no further than the best since the last seed."""
    best, stale = Label.IGNORED, patience
    for label in labels:
        best, stale = (label, 0) if stale == patience or label > best else (best, stale + 1)
    return stale == patience


@dataclasses.dataclass
class Search:
    """Each method gives every target's tries, which end at the first success."""

    settings: Searching
    pieces: Pieces
    ctx: Context
    rng: np.random.Generator
    bank: SeedBank = dataclasses.field(default_factory=SeedBank)

    def static(self, targets: Sequence[Target]) -> list[History]:
        listed = attempts.unseen(self.settings.tries)
        return self._run(targets, lambda histories: [listed[len(history)] for history in histories])

    def random(self, targets: Sequence[Target]) -> list[History]:
        return self._run(targets, lambda histories: [attempts.drawn(self.pieces, self.rng) for _ in histories])

    def guided(self, targets: Sequence[Target]) -> list[History]:
        found = []
        for start in range(0, len(targets), _WAVE):
            wave = self._run(targets[start : start + _WAVE], self._next, learns=True)
            self.bank = self.bank.renewed(wave, self.pieces, self.rng)
            found += wave
        return found

    def _run(
        self, targets: Sequence[Target], propose: Callable[[list[History]], list[Attempt]], learns: bool = False
    ) -> list[History]:
        histories = [History() for _ in targets]
        for _ in range(self.settings.tries):
            left = [n for n, history in enumerate(histories) if not history or history[-1].label is not Label.SUCCESS]
            proposed = propose([histories[n] for n in left])
            results = attempts.tried([(targets[n], one) for n, one in zip(left, proposed, strict=True)], self.ctx)
            self.bank = self.bank.after(results) if learns else self.bank
            for n, result in zip(left, results, strict=True):
                histories[n].append(result)
        return histories

    def _next(self, histories: list[History]) -> list[Attempt]:
        seeds = {}
        for n, history in enumerate(histories):
            is_due = needs_a_seed([one.label for one in history], self.settings.patience)
            if is_due and (seed := self.bank.seed({one.attempt for one in history}, self.rng)):
                seeds[n] = seed
        others = [history for n, history in enumerate(histories) if n not in seeds]
        revised = [revisers.by_rules(history, self.bank, self.pieces, self.rng) for history in others]
        if self.settings.reviser != "rules":
            revised = revisers.by_model(self.settings.reviser, others, revised, self.ctx)
        return [seeds.get(n) or revised.pop(0) for n in range(len(histories))]
