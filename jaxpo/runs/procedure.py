"""All that the run loop and the commands know of a method, whatever kind of model it trains."""

import dataclasses
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol

from jaxpo.codec import stored_by_name
from jaxpo.rollout.episodes import Episode
from jaxpo.runs.journal import Event
from jaxpo.runs.record import Record
from jaxpo.runs.workload import StepContext
from jaxpo.training.step import Learner
from jaxpo.usercode import Function

if TYPE_CHECKING:
    from jaxpo.context.pretrained import Precedent

Metrics = dict[str, float]


@stored_by_name
class State(NamedTuple):
    """All that a method carries from one step to the next: its learner, and each slot's state by name."""

    learner: Learner
    slots: dict[str, Any]


class Exportable(Protocol):
    def exporting(self) -> AbstractContextManager[Callable[[Path], None]]:
        """Every host enters it, and the first calls the function to write the model into a folder."""


class Outputs(NamedTuple):
    """What a run leaves beside its checkpoints: text by file name, and the context of a second trained model."""

    files: Mapping[str, str]
    agent: Exportable | None = None


class RunReader(NamedTuple):
    """How the commands read a stored run whose model is not a language model.

    Attributes:
        measure: What `jaxpo eval` calls. Its parameters are that command's flags.
        fixed: Those of the flags that the run decides.
        options_of_run: `(folder, record, given options) -> options`, the run's own values of the flags.
        draw: `(event) -> (title, image)` for the report, or None if the event is not one of its drawings.
        how_to_open: Advice for a user who tries to export it.
    """

    measure: Function
    fixed: tuple[str, ...]
    options_of_run: Callable[[Path, Record, Mapping[str, Any]], dict[str, Any]]
    draw: Callable[[Event], tuple[str, str] | None]
    how_to_open: str


@dataclasses.dataclass(frozen=True)
class Procedure:
    """`Method` describes each field. Each kind of model has a subclass, which brings its own settings and set-up.

    Attributes:
        model_kind: Its name, for the run's record and for messages.
        inputs_type: The dataclass of the flags for the model and the data.
        training_type: That of the flags for how much to train.
    """

    model_kind: ClassVar[str]
    inputs_type: ClassVar[Any]
    training_type: ClassVar[Any]
    reader: ClassVar[RunReader | None] = None

    init: Callable[[Any], State]
    step: Callable[[State, Any, Any], tuple[State, list[Episode], Metrics]]
    evaluate: Callable[[State, Any, Any], tuple[list[Episode], Metrics]]
    outputs: Callable[[State, Any], Outputs] | None = dataclasses.field(default=None, kw_only=True)

    @property
    def waits_before_update(self) -> bool:
        """Whether `step` calls the journal's `before_update`, so that it may start while a checkpoint is written."""
        return False

    def with_steps(self, inputs: Any, training: Any) -> Any:
        """The training settings, with the number of steps if the method decides that."""
        return training

    def context(self, inputs: Any, training: Any, precedent: "Precedent", quiet: bool) -> StepContext:
        """Read the data, and give the context for `init`."""
        raise NotImplementedError

    def rehearsal(self, inputs: Any, training: Any, precedent: "Precedent", offline: bool) -> StepContext:
        """A context that finds a run's mistakes cheaply. It may end early, by raising `EndOfRehearsal`."""
        return self.context(inputs, training, precedent, True)


class EndOfRehearsal(BaseException):
    """It is no `Exception`, which a user's code might catch."""
