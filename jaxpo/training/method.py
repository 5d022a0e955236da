"""The shapes of a slot and of a method. The run loop knows nothing else about either."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from jaxpo.data.encoding import RowFormat
from jaxpo.data.sources import Task
from jaxpo.rollout.episodes import Episode
from jaxpo.training.context import Context
from jaxpo.training.origin import Head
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
        main_inputs: What an update's main loss asks for, if that is known, so that a wrapper can check it.
        group_size: How many episodes a collect slot gives for each task, if that is known, for the same reason.
    """

    init: Callable[[Context], Any]
    step: Callable[[Any, Any, Context], tuple[Any, Any, Metrics]]
    observe: Callable[[Any, Sequence[Episode], Context], tuple[Any, Metrics]] | None = None
    columns: tuple[str, ...] = ()
    main_inputs: tuple[str, ...] | None = None
    group_size: int | None = None


class State(NamedTuple):
    """All that a method carries from one step to the next."""

    learner: Learner
    slots: dict[str, Any]


class Outputs(NamedTuple):
    """What a run leaves beside its checkpoints: text by file name, and the context of a second trained model."""

    files: Mapping[str, str]
    agent: Context | None = None


@dataclasses.dataclass(frozen=True)
class Procedure:
    """All that the run loop knows of a method, for any kind of model. `Method` describes each part."""

    init: Callable[[Any], State]
    step: Callable[[State, Any, Any], tuple[State, list[Episode], Metrics]]
    evaluate: Callable[[State, Any, Any], tuple[list[Episode], Metrics]]
    outputs: Callable[[State, Any], Outputs] | None = dataclasses.field(default=None, kw_only=True)


@dataclasses.dataclass(frozen=True)
class Method(Procedure):
    """A way of training a language model.

    Attributes:
        init: `init(ctx) -> state`.
        step: `step(state, tasks, ctx) -> (state, episodes, metrics)`.
        evaluate: `evaluate(state, tasks, ctx) -> (episodes, metrics)`, on held-out tasks.
        rows: What it asks of every row of data.
        head: What the model's scalar head predicts, if it has one.
        slots: An online method's slots, by name.
        with_slots: `with_slots(update=...) -> Method`, an online method with some of its slots replaced.
        outputs: `outputs(state, ctx) -> Outputs`, called after the last step.
    """

    init: Callable[[Context], State]
    step: Callable[[State, Sequence[Task], Context], tuple[State, list[Episode], Metrics]]
    evaluate: Callable[[State, Sequence[Task], Context], tuple[list[Episode], Metrics]]
    rows: RowFormat
    head: Head | None = None
    slots: Mapping[str, Slot] = dataclasses.field(default_factory=dict)
    with_slots: Callable[..., "Method"] | None = None
