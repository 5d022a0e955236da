"""What one run of a sweep came to, read from its folder."""

import collections
import dataclasses
import math
import statistics
from pathlib import Path

from jaxpo.runs import folder, migrations
from jaxpo.runs.logs import read_lines
from jaxpo.runs.record import Record
from jaxpo.sweeps.record import Status, status_of

_LAST_SHARE = 0.1  # of the steps, over which a training metric is averaged


@dataclasses.dataclass(frozen=True)
class Outcome:
    """Only a finished run has figures.

    Attributes:
        final: `eval/` and `test/` metrics after the last step, `train/` metrics over the last tenth, and costs.
        start: `eval/` and `test/` metrics before the first step.
        steps: How many it took, which a budget of sampled tokens may make fewer than it was allowed.
    """

    status: Status
    error: str | None = None
    final: dict[str, float] = dataclasses.field(default_factory=dict)
    start: dict[str, float] = dataclasses.field(default_factory=dict)
    stored: Record | None = None
    steps: int = 0

    @property
    def record(self) -> Record:
        """A finished run's `config.json`."""
        assert self.stored is not None
        return self.stored


def read_outcome(sweep: Path, run: str) -> Outcome:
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
    return Outcome(status, None, final, start, config, steps)


def read_curves(run: Path) -> dict[str, dict[int, float]]:
    """Each metric's finite values by step. A name that was not logged has none."""
    curves: dict[str, dict[int, float]] = collections.defaultdict(dict)
    for line in read_lines(run / folder.METRICS):
        for name, value in line.items():
            if name != "step" and value is not None:
                curves[name][line["step"]] = value
    return curves
