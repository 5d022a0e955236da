"""The shapes of a slot, and of a method for a language model."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from jaxpo.context.context import Context
from jaxpo.context.pretrained import Head, Precedent
from jaxpo.context.rehearsal import Offline, Weightless, end_before_downloading
from jaxpo.context.settings import Inputs, Training
from jaxpo.context.setup import Setup
from jaxpo.context.splits import training_sources
from jaxpo.data.sources import Task
from jaxpo.data.tokenize import RowFormat
from jaxpo.errors import require
from jaxpo.rollout.episodes import Episode
from jaxpo.runs.procedure import Metrics, Procedure, State
from jaxpo.runs.record import LANGUAGE_MODEL

_KIND = "jaxpo_kind"


def mark_standard(step: Callable[..., Any], kind: Literal["online", "offline"]) -> None:
    """The mark is on the function, so that a method whose step has been replaced does not have it."""
    setattr(step, _KIND, kind)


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

    model_kind = LANGUAGE_MODEL
    inputs_type = Inputs
    training_type = Training

    init: Callable[[Context], State]
    step: Callable[[State, Sequence[Task], Context], tuple[State, list[Episode], Metrics]]
    evaluate: Callable[[State, Sequence[Task], Context], tuple[list[Episode], Metrics]]
    rows: RowFormat
    head: Head | None = None
    slots: Mapping[str, Slot] = dataclasses.field(default_factory=dict)
    with_slots: Callable[..., "Method"] | None = None

    @property
    def waits_before_update(self) -> bool:
        return hasattr(self.step, _KIND)

    def with_steps(self, inputs: Inputs, training: Training) -> Training:
        require(
            training.sampler_devices is None or getattr(self.step, _KIND, None) == "online",
            "--sampler-devices is for a method whose step is that of `online`, such as grpo. This one has its own.",
        )
        return training

    def context(self, inputs: Inputs, training: Training, precedent: Precedent, quiet: bool) -> Context:
        sources = training_sources(inputs, training)
        return Context(Setup(inputs, training, self.rows, sources, self.head, precedent, quiet), quiet=quiet)

    def rehearsal(self, inputs: Inputs, training: Training, precedent: Precedent, offline: bool) -> Context:
        sources = training_sources(inputs, training)
        if offline:
            end_before_downloading(source for source, _ in sources.values())
        setup_type = Offline if offline else Weightless
        return Context(setup_type(inputs, training, self.rows, sources, self.head, precedent), quiet=True)
