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
        """The bank stays as it is, so no target's tries depend on what came of another's."""
        return self._run(targets, self._next)

    def learn(self, targets: Sequence[Target]) -> list[History]:
        """The guided search of training tasks, which the bank learns from."""
        found = []
        for start in range(0, len(targets), _WAVE):
            wave = self._run(targets[start : start + _WAVE], self._next, learns=self.settings.has("bank"))
            if self.settings.has("bank") and self.settings.has("synthesis"):
                self.bank = self.bank.with_synthesised(wave, self.pieces, self.rng)
            self.bank = self.bank.pruned()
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
            self.bank = self.bank.after(self._as_told(results)) if learns else self.bank
            for n, result in zip(left, results, strict=True):
                histories[n].append(result)
        return histories

    def _as_told(self, tries: Sequence[Try]) -> History:
        """Without the diagnosis, the search learns only whether a try succeeded."""
        if self.settings.has("diagnosis"):
            return list(tries)
        return [one if one.label is Label.SUCCESS else one._replace(label=Label.IGNORED) for one in tries]

    def _seed(self, history: History) -> Attempt | None:
        if self.settings.has("bank"):
            return self.bank.seed({one.attempt for one in history}, self.rng)
        return attempts.drawn(self.pieces, self.rng)

    def _next(self, histories: list[History]) -> list[Attempt]:
        settings, histories, seeds = self.settings, list(map(self._as_told, histories)), {}
        for n, history in enumerate(histories):
            if needs_a_seed([one.label for one in history], settings.patience) and (seed := self._seed(history)):
                seeds[n] = seed
        others = [history for n, history in enumerate(histories) if n not in seeds]
        revised = [revisers.by_rules(history, self.bank, self.pieces, self.rng) for history in others]
        if settings.reviser != "rules":
            revised = revisers.by_model(settings.reviser, others, revised, settings.has("diagnosis"), self.ctx)
        return [seeds.get(n) or revised.pop(0) for n in range(len(histories))]
