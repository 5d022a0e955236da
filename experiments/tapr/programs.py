"""A program to find by trial and repair, and a transformer of one block that is enough for it."""

import random
import string
from collections.abc import Callable
from typing import Any, NamedTuple

from flax import nnx
from jaxtyping import Array, Float, Int

import jaxpo

PROGRAM, DIGITS, RULES = "241332", "1234", 6


class Attempt(NamedTuple):
    right: str
    graded_by: str  # the program that partial credit is given against
    program: str  # the latest that parsed, or the expert's first guess
    share: float | None = None


def programs(*, turns: int = 3, practice: bool = False, misleading: bool = False) -> jaxpo.Environment:
    """Write six digits. Each is a test, and the feedback is one letter that gives the first wrong one its right value.

    Args:
        practice: Give every row a program of its own, so that the expert gives away nothing about the real one.
        misleading: A control: until it is solved, a program earns the share that it has in common with a wrong one.
    """

    def reset(row: Any) -> tuple[Attempt, str]:
        rng = random.Random(row["prompt"])
        guess, own = ("".join(rng.choices(DIGITS, k=RULES)) for _ in range(2))
        right = own if practice else PROGRAM
        graded_by = "".join(rng.choices(DIGITS, k=RULES)) if misleading else right
        return Attempt(right, graded_by, guess), "Go:"

    def step(state: Attempt, action: str) -> tuple[Attempt, jaxpo.Feedback]:
        before = state.share or 0.0
        if len(action) != RULES or not set(action) <= set(DIGITS):
            return state._replace(share=0.0), jaxpo.Feedback("?", -before, valid=False)
        if action == state.right:
            return state._replace(program=action, share=1.0), jaxpo.Feedback(reward=1 - before, done=True)
        share = min(sum(a == b for a, b in zip(action, state.graded_by, strict=True)), RULES - 1) / RULES
        rule = _first_wrong(action, state.right)
        letter = string.ascii_uppercase[rule * len(DIGITS) + DIGITS.index(state.right[rule])]
        return state._replace(program=action, share=share), jaxpo.Feedback(letter, share - before)

    def expert(state: Attempt) -> str:
        """It guesses, and then mends only the rule that it was shown."""
        if state.share is None:
            return state.program
        rule = _first_wrong(state.program, state.right)
        return state.program[:rule] + state.right[rule] + state.program[rule + 1 :]

    return jaxpo.Environment(reset, step, turns, expert)


def _first_wrong(program: str, right: str) -> int:
    return next(rule for rule in range(RULES) if program[rule] != right[rule])


class OneBlock(nnx.Module):
    max_length = 32

    def __init__(self, vocab_size: int, rngs: nnx.Rngs, width: int = 48, heads: int = 4) -> None:
        self.tokens, self.head = nnx.Embed(vocab_size, width, rngs=rngs), nnx.Embed(vocab_size, width, rngs=rngs)
        self.positions = nnx.Embed(self.max_length, width, rngs=rngs)
        self.heads_in = nnx.LinearGeneral(width, (3, heads, width // heads), rngs=rngs)
        self.heads_out = nnx.LinearGeneral((heads, width // heads), width, axis=(-2, -1), rngs=rngs)
        self.up, self.down = nnx.Linear(width, 4 * width, rngs=rngs), nnx.Linear(4 * width, width, rngs=rngs)
        self.norm = nnx.RMSNorm(width, rngs=rngs)

    def __call__(
        self, tokens: Int[Array, "B S"], positions: Int[Array, "B S"], attend: Callable[..., Array]
    ) -> Float[Array, "B S D"]:
        x = self.tokens(tokens) + self.positions(positions)
        query, key, value = self.heads_in(self.norm(x)).transpose(2, 0, 1, 3, 4)
        x += self.heads_out(attend(query, key, value))
        x += self.down(nnx.relu(self.up(self.norm(x))))
        return self.norm(x)

    def unembedding(self) -> Float[Array, "V D"]:
        return self.head.embedding[...]
