"""Choose each arm's settings on validation, and compare the arms on test."""

import dataclasses
import functools
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxpo.errors import did_you_mean
from jaxpo.metrics.statistics import Z_95
from jaxpo.sweeps import doubts, statistics, summaries
from jaxpo.sweeps.outcomes import Outcome, read_outcomes
from jaxpo.sweeps.record import ArmEntry, SweepRecord
from jaxpo.sweeps.spec import USUAL_METRICS
from jaxpo.sweeps.statistics import Difference, Interval

Pairing = tuple[tuple[str, ...], ...]  # a run of each point of an arm, and of its baseline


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


class Comparison(NamedTuple):
    difference: Difference
    covers_rows: bool


class Analysis:
    """`settled` is for the runner: a failed tuning run holds up its arm's choice until it has been tried again."""

    def __init__(
        self,
        path: Path,
        record: SweepRecord,
        settled: Collection[str] | None = None,
        outcomes: dict[str, Outcome] | None = None,
    ) -> None:
        self.path, self.seeds, self.tuning_seeds = path, record["seeds"], record["tuning_seeds"]
        self.record, self.effect = record, record.get("effect")
        self.outcomes = read_outcomes(path, record) if outcomes is None else outcomes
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
        return len({self._pairing(arm) for arm in self.arms if arm.baseline})

    @functools.cached_property
    def rows(self) -> list[Row]:
        differences = {self._pairing(self.by_name[name]): own.difference for name, own in self.compared.items()}
        intervals = statistics.holm(differences, self.comparisons)
        return [self._row(arm, intervals) for arm in self.arms]

    @functools.cached_property
    def compared(self) -> dict[str, Comparison]:
        """For each arm that can be given a verdict."""
        return {arm.name: self._compare(arm) for arm in self.arms if arm.baseline and self._doubt(arm) is None}

    @functools.cached_property
    def also(self) -> dict[str, list[Interval | None]]:
        """Each further metric that the file names, for each arm."""
        names = {name: self._reported_name(name) for name in self._also}
        return {name: [self._result(arm, whole) for arm in self.arms] for name, whole in names.items()}

    def seeds_for(self, effect: float) -> dict[str, int | None]:
        """How many seeds each arm needs to detect a true difference of this size. None if it needs more rows."""
        differences = {name: own.difference for name, own in self.compared.items() if own.difference.seeds > 1}
        return {name: own.seeds_for(effect, self.comparisons) for name, own in differences.items()}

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

    def _reported_name(self, metric: str) -> str:
        """On test, or else on validation, or else in training."""
        names = [f"{split}/{metric}" for split in ("test", "eval", "train")]
        return next((name for name in names if any(name in one.final for one in self._finished)), names[0])

    def _pairing(self, arm: ArmResult) -> Pairing:
        both = (arm, self.by_name[arm.baseline or arm.name])
        return tuple(tuple(point.runs.get(self.seeds[0], one.name) for point in one.points) for one in both)

    def _outcomes(self, arm: ArmResult) -> list[Outcome]:
        return [self.outcomes[run] for run in self.reported_runs(arm).values()]

    def _doubt(self, arm: ArmResult) -> str | None:
        """What stands in place of a verdict, if anything does."""
        name, baseline = self.measure.reported, self.by_name[arm.baseline or arm.name]
        # Leaving out the seeds that failed would flatter an unstable arm, and stopping early invites a lucky look.
        is_short = any(len(self._values(one, name)) < len(self.seeds) for one in (arm, baseline))
        to_come = [run for run in self.runs if run.arm.name in (arm.name, baseline.name)]
        if is_short or not all(self._has_ended(run.name) for run in to_come):
            return "incomplete"
        return doubts.instead_of_verdict(self._outcomes(arm), self._outcomes(baseline), name)

    def _compare(self, arm: ArmResult) -> Comparison:
        name, baseline = self.measure.reported, self.by_name[arm.baseline or arm.name]
        ours, theirs = ([*self._values(one, name).values()] for one in (arm, baseline))
        by_row = _differences_by_row(self._outcomes(arm), self._outcomes(baseline), name)
        rows = self.rows_of(self.reported_runs(arm).values(), name)
        # A seed that was lucky on validation is lucky on test too, so each point tried on it is another chance.
        tried = 1 if self.tuning_seeds else max(len(arm.points), len(baseline.points))
        return Comparison(statistics.paired_difference(ours, theirs, rows, by_row)._replace(tried=tried), bool(by_row))

    def _row(self, arm: ArmResult, intervals: Mapping[Pairing, Interval]) -> Row:
        name = self.measure.reported
        starts = [outcome.start[name] for outcome in self._outcomes(arm) if name in outcome.start]
        start = sum(starts) / len(starts) if starts else None
        difference = None
        if arm.baseline is None:
            verdict = "baseline" if any(other.baseline == arm.name for other in self.arms) else ""
        elif (doubt := self._doubt(arm)) is not None:
            verdict, difference = doubt, Interval(0.0, math.nan) if doubt == "identical" else None
        else:
            difference = intervals[self._pairing(arm)]
            verdict = statistics.verdict(difference, self.measure.maximise)
        return Row(arm, self._values(arm, name), start, self._result(arm, name), difference, verdict)


def _differences_by_row(ours: Sequence[Outcome], theirs: Sequence[Outcome], name: str) -> list[np.ndarray]:
    """A table of seeds by rows for each held-out set, if the metric is the mean of the rows' rewards."""
    runs = [*ours, *theirs]
    sets = [list(one.row_rewards.get(name.partition("/")[0], {}).values()) for one in runs]
    sizes = {tuple(map(len, own)) for own in sets}
    if len(sizes) > 1 or not sets[0] or 0 in sizes.pop():
        return []
    means = [np.mean([np.mean(rewards) for rewards in own]) for own in sets]
    if not np.allclose(means, [one.final[name] for one in runs], rtol=1e-5, atol=1e-7):
        return []
    tables = [np.array(rewards) for rewards in zip(*sets, strict=True)]
    return [table[: len(ours)] - table[len(ours) :] for table in tables]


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
    summary = summaries.parse(name)
    is_cost = "loss" in name or (summary is not None and summary.threshold is not None)
    if summary is not None:
        choosing = reported = f"eval/{name}"
    return Measure(name, goal == "max" if goal else not is_cost, choosing, reported)
