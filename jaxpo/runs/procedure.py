"""All that the run loop knows of a method, whatever kind of model it trains."""

import dataclasses
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from jaxpo.codec import stored_by_name
from jaxpo.rollout.episodes import Episode
from jaxpo.training.step import Learner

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


@dataclasses.dataclass(frozen=True)
class Procedure:
    """`Method` describes each part."""

    init: Callable[[Any], State]
    step: Callable[[State, Any, Any], tuple[State, list[Episode], Metrics]]
    evaluate: Callable[[State, Any, Any], tuple[list[Episode], Metrics]]
    outputs: Callable[[State, Any], Outputs] | None = dataclasses.field(default=None, kw_only=True)
