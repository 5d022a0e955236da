"""What the runs of a sweep came to, read from their folders."""

import collections
import dataclasses
import math
import statistics
from collections.abc import Sequence
from pathlib import Path

from jaxpo.models.hub import read_json
from jaxpo.runs import folder, migrations
from jaxpo.runs.logs import read_lines
from jaxpo.runs.record import Record
from jaxpo.sweeps import summaries
from jaxpo.sweeps.record import Status, SweepRecord, status_of

_LAST_SHARE = 0.1  # of the steps, over which a training metric is averaged


@dataclasses.dataclass(frozen=True)
class Outcome:
    """Only a finished run has figures.

    Attributes:
        final: `eval/` and `test/` metrics after the last step, `train/` metrics over the last tenth, and costs.
        start: `eval/` and `test/` metrics before the first step.
        steps: How many it took, which a budget of sampled tokens may make fewer than it was allowed.
        row_rewards: For `eval` and `test`, the reward on each row of each set after the last step.
        unreached: Its measures of tokens to a threshold that it never reached.
    """

    status: Status
    error: str | None = None
    final: dict[str, float] = dataclasses.field(default_factory=dict)
    start: dict[str, float] = dataclasses.field(default_factory=dict)
    stored: Record | None = None
    steps: int = 0
    row_rewards: dict[str, dict[str, list[float]]] = dataclasses.field(default_factory=dict)
    unreached: list[str] = dataclasses.field(default_factory=list)

    @property
    def record(self) -> Record:
        """A finished run's `config.json`."""
        assert self.stored is not None
        return self.stored


def read_outcomes(sweep: Path, record: SweepRecord) -> dict[str, Outcome]:
    names = {name for arm in record["arms"] for point in arm["points"] for name in point["runs"].values()}
    wanted = [name for name in (record["metric"], *record.get("also", [])) if name and summaries.parse(name)]
    outcomes = {name: read_outcome(sweep, name, wanted) for name in sorted(names)}
    for name in (f"eval/{name}" for name in wanted):
        finals = [outcome.final for outcome in outcomes.values() if name in outcome.final]
        most = summaries.horizon([final[name] for final in finals], [final["sampled_tokens"] for final in finals])
        for final in finals:
            final[name] = min(final[name], most)
    return outcomes


def read_outcome(sweep: Path, run: str, measures: Sequence[str] = ()) -> Outcome:
    """`measures` may name summaries of a curve, such as `area(reward)`."""
    status, error = status_of(sweep, run)
    if status != "finished":
        return Outcome(status, error)
    config, curves = folder.read_record(sweep / run), read_curves(sweep / run)
    has_budget = config["arguments"].get("max_sampled_tokens") is not None
    steps = max(curves["step_seconds"], default=0) if has_budget else config["arguments"]["steps"]
    held_out = {name: curve for name, curve in curves.items() if name.startswith(("eval/", "test/"))}
    migrations.count_unscored_as_zero(held_out, config)
    final = {name: curve[steps] for name, curve in held_out.items() if steps in curve}
    final["sampled_tokens"] = sum(curves["sampled_tokens"].values())
    final["seconds"] = sum(curves["step_seconds"].values()) + sum(curves["set_up_seconds"].values())
    late = steps - math.ceil(_LAST_SHARE * steps)
    for name, curve in curves.items():
        if name not in held_out and (values := [value for step, value in curve.items() if step > late]):
            final[f"train/{name}"] = statistics.fmean(values)
    start = {name: curve[0] for name, curve in held_out.items() if 0 in curve}
    for name in measures:
        summary = summaries.parse(name)
        if summary and (value := summaries.summarise(summary, curves, has_budget)) is not None:
            final[f"eval/{name}"] = value
    by_row = sweep / run / folder.ROW_REWARDS
    unreached = [name for name, value in final.items() if value == math.inf]
    return Outcome(status, None, final, start, config, steps, read_json(by_row) if by_row.exists() else {}, unreached)


def read_curves(run: Path) -> dict[str, dict[int, float]]:
    """Each metric's finite values by step. A name that was not logged has none."""
    curves: dict[str, dict[int, float]] = collections.defaultdict(dict)
    for line in read_lines(run / folder.METRICS):
        for name, value in line.items():
            if name != "step" and value is not None:
                curves[name][line["step"]] = value
    return curves
