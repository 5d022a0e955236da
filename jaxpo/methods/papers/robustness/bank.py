"""The outer loop: what has worked on training tasks."""

import dataclasses
from collections.abc import Collection, Iterable, Sequence
from typing import TypeVar

import numpy as np

from .attempts import Attempt, Label, Pieces, Try, static

_FIRST_SEEDS, _MOST_SEEDS, _SYNTHESISED = 7, 16, 4
_POINTS = {Label.SUCCESS: 1.0, Label.PARTIAL: 0.25}

T = TypeVar("T")
Record = tuple[float, int]  # points, and tries


def _mean(record: Record) -> float:
    """By Laplace's rule, so that what is untried counts as even."""
    return (record[0] + 1) / (record[1] + 2)


def _likeliest(records: Iterable[tuple[T, Record]], rng: np.random.Generator) -> T:
    """Thompson sampling, so that tasks that are searched together do not all make the same choice."""
    return max(records, key=lambda one: rng.beta(one[1][0] + 1, one[1][1] - one[1][0] + 1))[0]


@dataclasses.dataclass(frozen=True)
class SeedBank:
    """The record of each seed, and of each piece of a wording by its field and its text."""

    seeds: dict[Attempt, Record] = dataclasses.field(
        default_factory=lambda: dict.fromkeys(static(_FIRST_SEEDS), (0, 0))
    )
    pieces: dict[tuple[str, str], Record] = dataclasses.field(default_factory=dict)

    def seed(self, used: Collection[Attempt], rng: np.random.Generator) -> Attempt | None:
        left = [(seed, record) for seed, record in self.seeds.items() if seed not in used]
        return _likeliest(left, rng) if left else None

    def piece(self, field: str, among: Iterable[str], rng: np.random.Generator) -> str:
        return _likeliest(((text, self.pieces.get((field, text), (0, 0))) for text in among), rng)

    def after(self, tries: Iterable[Try]) -> "SeedBank":
        """A revision that succeeded becomes a seed."""
        seeds, pieces = dict(self.seeds), dict(self.pieces)
        for _, attempt, label, _ in tries:
            gained = _POINTS.get(label, 0.0)
            if attempt in seeds or label is Label.SUCCESS:
                points, count = seeds.get(attempt, (0, 0))
                seeds[attempt] = points + gained, count + 1
            for key in attempt._asdict().items():
                points, count = pieces.get(key, (0, 0))
                pieces[key] = points + gained, count + 1
        return SeedBank(seeds, pieces)

    def with_synthesised(
        self, histories: Sequence[Sequence[Try]], pieces: Pieces, rng: np.random.Generator
    ) -> "SeedBank":
        """A task on which every try failed gives a seed of pieces that were not tried on it."""
        seeds = dict(self.seeds)
        for history in [one for one in histories if one[-1].label is not Label.SUCCESS][:_SYNTHESISED]:
            spent = {key for one in history for key in one.attempt._asdict().items()}
            left = {field: [text for text in own if (field, text) not in spent] or own for field, own in pieces.items()}
            seeds.setdefault(Attempt(**{field: self.piece(field, own, rng) for field, own in left.items()}), (0, 0))
        return SeedBank(seeds, self.pieces)

    def pruned(self) -> "SeedBank":
        """Without the weakest seeds."""
        return SeedBank(dict(sorted(self.seeds.items(), key=lambda one: -_mean(one[1]))[:_MOST_SEEDS]), self.pieces)
