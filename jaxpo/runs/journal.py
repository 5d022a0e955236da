"""What slots report while a method is called."""

import dataclasses
from collections.abc import Callable
from typing import Any

from jaxpo.rollout.generate import Recording
from jaxpo.training.batch import Batch

Event = dict[str, Any]  # a line of events.jsonl: a table's row, or a drawing


@dataclasses.dataclass
class Journal:
    """The loop gives a new one to `init`, to each step and to each evaluation, and reads it when the call returns.

    It carries nothing from one step to the next.

    Attributes:
        sampled_tokens: In the run so far, outside evaluation.
        dependencies: Digests of texts that a resume must find unchanged.
        measures: For a held-out metric, a digest of what computes it, so that a sweep compares only like with like.
        headlines: The method's own metrics that the progress line and the report lead with.
        row_rewards: Each held-out task's, from an evaluation that returns no episodes.
        set_up_metrics: Of long work in `init`.
        calls_rewards: Whether any slot has a use for `--reward-threads`.
        recording: Of the latest samples, until an update takes it.
        batch: What the step's credit slot made, for the log of samples.
        before_update: Waits for a checkpoint that is still reading the weights.
        failure: An error to raise once the step has been logged, so that its update is not lost.
    """

    sampled_tokens: int = 0
    events: list[Event] = dataclasses.field(default_factory=list)
    dependencies: dict[str, str] = dataclasses.field(default_factory=dict)
    measures: dict[str, str] = dataclasses.field(default_factory=dict)
    headlines: list[str] = dataclasses.field(default_factory=list)
    row_rewards: list[float] = dataclasses.field(default_factory=list)
    set_up_metrics: dict[str, float] | None = None
    calls_rewards: bool = False
    recording: Recording | None = None
    batch: Batch | None = None
    before_update: Callable[[], None] = lambda: None
    failure: Exception | None = None
