"""Choose each arm's settings on validation, and compare the arms on test."""

import dataclasses
import functools
import math
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jaxpo.errors import did_you_mean
from jaxpo.metrics.statistics import Z_95
from jaxpo.sweeps import doubts, statistics
from jaxpo.sweeps.outcomes import Outcome, read_outcome
from jaxpo.sweeps.record import ArmEntry, SweepRecord
from jaxpo.sweeps.spec import USUAL_METRICS
from jaxpo.sweeps.statistics import Interval


class Measure(NamedTuple):
    """The metric, and its names on the split that chooses settings and on the one that is reported."""

    metric: str
    maximise: bool
    choosing: str
    reported: str


class Point(NamedTuple):
    settings: dict[str, Any]
    method: str
    runs: dict[int, str]
    validation: list[float]  # of the seeds that choose, as far as they have a value
    has_shared_start: bool


@dataclasses.dataclass(frozen=True)
class ArmResult:
    name: str
    table: str
    compared: dict[str, Any]
    baseline: str | None
    points: list[Point]
    chosen: Point | None


class RunResult(NamedTuple):
    arm: ArmResult
    point: Point
    seed: int
    name: str
    outcome: Outcome


class Row(NamedTuple):
    """An arm's line in the table."""

    arm: ArmResult
    values: dict[int, float]
    start: float | None
    result: Interval | None
    difference: Interval | None
    verdict: str


class Analysis:
    """`settled` is for the runner: a failed tuning run holds up its arm's choice until it has been tried again."""

    def __init__(self, path: Path, record: SweepRecord, settled: Collection[str] | None = None) -> None:
        self.path, self.seeds, self.tuning_seeds = path, record["seeds"], record["tuning_seeds"]
        names = {name for arm in record["arms"] for point in arm["points"] for name in point["runs"].values()}
        self.outcomes = {name: read_outcome(path, name) for name in sorted(names)}
        self._settled = settled
        self._finished = [outcome for outcome in self.outcomes.values() if outcome.status == "finished"]
        self.measure = _measure(record["metric"], record["goal"], self._finished)
        self._also = record.get("also", [])
        self.arms = [self._arm(entry) for entry in record["arms"]]
        self.by_name = {arm.name: arm for arm in self.arms}

    @functools.cached_property
    def runs(self) -> list[RunResult]:
        """With tuning seeds, only a chosen point is run at the other seeds."""
        return [
            RunResult(arm, point, seed, name, self.outcomes[name])
            for arm in self.arms
            for point in arm.points
            for seed, name in point.runs.items()
            if not self.tuning_seeds or seed in self.tuning_seeds or point is arm.chosen
        ]

    @functools.cached_property
    def comparisons(self) -> int:
        """Arms that are the same runs against the same runs count once."""

        def runs_of(arm: ArmResult) -> tuple[str, ...]:
            return tuple(point.runs.get(self.seeds[0], arm.name) for point in arm.points)

        return len({(runs_of(arm), runs_of(self.by_name[arm.baseline])) for arm in self.arms if arm.baseline})

    @functools.cached_property
    def rows(self) -> list[Row]:
        return [self._row(arm) for arm in self.arms]

    @functools.cached_property
    def also(self) -> dict[str, list[Interval | None]]:
        """Each further metric that the file names, for each arm, on the split that is reported."""
        split = self.measure.reported.partition("/")[0]
        return {name: [self._result(arm, f"{split}/{name}") for arm in self.arms] for name in self._also}

    @property
    def has_shared_start(self) -> bool:
        """Whether the seeds of a comparison all start from one warm start, whose own luck no interval covers."""
        return bool(self.comparisons) and any(point.has_shared_start for arm in self.arms for point in arm.points)

    def rows_of(self, runs: Iterable[str], name: str) -> int | None:
        """How many held-out rows these runs measure the metric on."""
        split, outcomes = name.partition("/")[0], [self.outcomes[run] for run in runs]
        for final in (outcome.final for outcome in outcomes):
            # A rate may be over only some of the rows. At 0 or 1, the width of its own interval tells how many.
            if final.get(name) in (0, 1) and f"{name}_low" in final:
                width = final[f"{name}_high"] - final[f"{name}_low"]
                return round(Z_95**2 * (1 - width) / width)
        records = [outcome.record for outcome in outcomes if outcome.status == "finished"]
        return records[0]["rows"].get(split) if records and split != "train" else None

    @property
    def missing_metric(self) -> str | None:
        """What to tell the user if an arm's runs have finished without the metric that it needs."""
        for arm in self.arms:
            finals = [run.outcome.final for run in self.runs if run.arm is arm and run.outcome.status == "finished"]
            needed = self.measure.choosing if len(arm.points) > 1 else self.measure.reported
            if finals and not any(needed in final for final in finals):
                logged = sorted({name.partition("/")[2] for final in finals for name in final} - {""})
                metric = self.measure.metric
                hint = did_you_mean(metric, logged) or f" It logged {', '.join(logged)}."
                hint = " Does it have eval_data and test_data?" if metric in logged else hint
                return f"The arm {arm.name} has no finite {needed if metric in logged else metric}.{hint}"
        return None

    def reported_runs(self, arm: ArmResult) -> dict[int, str]:
        """The finished runs of the arm's chosen point, by seed."""
        runs = {seed: arm.chosen.runs[seed] for seed in self.seeds if seed in arm.chosen.runs} if arm.chosen else {}
        return {seed: name for seed, name in runs.items() if self.outcomes[name].status == "finished"}

    def _arm(self, entry: ArmEntry) -> ArmResult:
        points, is_waiting = [], False
        for stored in entry["points"]:
            runs = {int(seed): name for seed, name in stored["runs"].items()}
            choosing = [runs[seed] for seed in self.tuning_seeds if seed in runs] or list(runs.values())
            values = [self.outcomes[name].final.get(self.measure.choosing) for name in choosing]
            is_shared = stored["warm_start"] is not None and not stored["warm_start"].endswith("-each")
            validation = [value for value in values if value is not None]
            points.append(Point(stored["settings"], stored["method"], runs, validation, is_shared))
            is_waiting |= bool(self.tuning_seeds) and not all(map(self._has_ended, choosing))

        def merit(point: Point) -> tuple[int, float]:
            """A setting that fails on some seeds must not win on its lucky ones."""
            return len(point.validation), sum(point.validation) * (1 if self.measure.maximise else -1)

        best = max(points, key=merit)
        chosen = best if len(points) == 1 or (best.validation and not is_waiting) else None
        return ArmResult(entry["name"], entry["table"], entry["compared"], entry["baseline"], points, chosen)

    def _has_ended(self, run: str) -> bool:
        status = self.outcomes[run].status
        return status == "finished" or (status == "failed" and (self._settled is None or run in self._settled))

    def _values(self, arm: ArmResult, name: str) -> dict[int, float]:
        finals = {seed: self.outcomes[name].final for seed, name in self.reported_runs(arm).items()}
        return {seed: final[name] for seed, final in finals.items() if name in final}

    def _result(self, arm: ArmResult, name: str) -> Interval | None:
        values, rows = list(self._values(arm, name).values()), self.rows_of(self.reported_runs(arm).values(), name)
        return statistics.over_seeds(values, rows) if values else None

    def _row(self, arm: ArmResult) -> Row:
        name = self.measure.reported
        values = self._values(arm, name)
        outcomes = [self.outcomes[run] for run in self.reported_runs(arm).values()]
        starts = [outcome.start[name] for outcome in outcomes if name in outcome.start]
        start = sum(starts) / len(starts) if starts else None
        result = self._result(arm, name)
        if arm.baseline is None:
            is_baseline = any(other.baseline == arm.name for other in self.arms)
            return Row(arm, values, start, result, None, "baseline" if is_baseline else "")
        baseline = self.by_name[arm.baseline]
        theirs = self._values(baseline, name)
        # Leaving out the seeds that failed would flatter an unstable arm, and stopping early invites a lucky look.
        to_come = [run for run in self.runs if run.arm.name in (arm.name, baseline.name)]
        if min(len(values), len(theirs)) < len(self.seeds) or not all(self._has_ended(run.name) for run in to_come):
            return Row(arm, values, start, result, None, "incomplete")
        others = [self.outcomes[run] for run in self.reported_runs(baseline).values()]
        if (doubt := doubts.instead_of_verdict(outcomes, others, name)) is not None:
            return Row(arm, values, start, result, Interval(0.0, math.nan) if doubt == "identical" else None, doubt)
        # A seed that was lucky on validation is lucky on test too, so each point tried on it is another chance.
        tried = 1 if self.tuning_seeds else max(len(arm.points), len(baseline.points))
        rows = self.rows_of(self.reported_runs(arm).values(), name)
        difference = statistics.paired_difference(
            [*values.values()], [*theirs.values()], self.comparisons * tried, rows
        )
        return Row(arm, values, start, result, difference, statistics.verdict(difference, self.measure.maximise))


def _measure(metric: str | None, goal: str | None, finished: Sequence[Outcome]) -> Measure:
    def coverage(name: str) -> int:
        return sum(name in outcome.final for outcome in finished)

    def held_out(name: str) -> int:
        return max(coverage(f"eval/{name}"), coverage(f"test/{name}"))

    name = metric or max(
        USUAL_METRICS, key=lambda name: (held_out(name), 0 if held_out(name) else coverage(f"train/{name}"))
    )
    choosing = f"eval/{name}" if coverage(f"eval/{name}") or not finished else f"train/{name}"
    reported = f"test/{name}" if coverage(f"test/{name}") or not finished else choosing
    return Measure(name, goal == "max" if goal else "loss" not in name, choosing, reported)
