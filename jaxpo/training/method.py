"""The shapes of a slot and of a method. The run loop knows nothing else about either."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jaxpo.data.encoding import RowFormat
from jaxpo.data.sources import Task
from jaxpo.rollout.episodes import Episode
from jaxpo.training.context import Context
from jaxpo.training.step import Learner

Metrics = dict[str, float]


@dataclasses.dataclass(frozen=True)
class Slot:
    """One stage of a method, with explicit state, which is checkpointed for it.

    Attributes:
        init: `init(ctx) -> state`.
        step: `step(state, x, ctx) -> (state, y, metrics)`.
        observe: `observe(state, episodes, ctx) -> (state, metrics)`, called after the update with the scored episodes.
        columns: The names of the columns that it adds, so that a loss's names can be checked before anything loads.
    """

    init: Callable[[Context], Any]
    step: Callable[[Any, Any, Context], tuple[Any, Any, Metrics]]
    observe: Callable[[Any, Sequence[Episode], Context], tuple[Any, Metrics]] | None = None
    columns: tuple[str, ...] = ()


class State(NamedTuple):
    """All that a method carries from one step to the next."""

    learner: Learner
    slots: dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Method:
    """A way of training.

    Attributes:
        init: `init(ctx) -> state`.
        step: `step(state, tasks, ctx) -> (state, episodes, metrics)`.
        evaluate: `evaluate(state, tasks, ctx) -> (episodes, metrics)`, on held-out tasks.
        rows: What it asks of every row of data.
    """

    init: Callable[[Context], State]
    step: Callable[[State, Sequence[Task], Context], tuple[State, list[Episode], Metrics]]
    evaluate: Callable[[State, Sequence[Task], Context], tuple[list[Episode], Metrics]]
    rows: RowFormat
