"""The words that go with a sweep's table: how it was made, and what should make a reader doubt it."""

import collections
from collections.abc import Iterator, Sequence

from jaxpo.errors import did_you_mean
from jaxpo.sweeps import summaries
from jaxpo.sweeps.analysis import Analysis, ArmResult
from jaxpo.sweeps.arms import show
from jaxpo.sweeps.doubts import EXPLAINED

_SPLITS = {"eval": "validation", "test": "test", "train": "training"}
ALSO = "Further metrics of the same runs: means with 95% t intervals, which are not corrected for their number."


def split_of(name: str) -> str:
    return _SPLITS[name.partition("/")[0]]


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def caption(analysis: Analysis) -> str:
    measure, tuned = analysis.measure, any(len(arm.points) > 1 for arm in analysis.arms)
    when = "over the last tenth of the steps" if measure.reported.startswith("train/") else "after the last step"
    text = f"{split_of(measure.reported).capitalize()} {measure.metric} {when}"
    if (summary := summaries.parse(measure.metric)) is not None:
        text = f"The mean height of the curve of validation {summary.metric}"
        if summary.threshold is not None:
            text = f"Tokens sampled until validation {summary.metric} first reaches {summary.threshold:g}"
    text += f"; {'higher' if measure.maximise else 'lower'} is better."
    text += f" Means over {counted(len(analysis.seeds), 'seed')}, with 95% t intervals."
    if tuned:
        apart = f", with {counted(len(analysis.tuning_seeds), 'other seed')}" if analysis.tuning_seeds else ""
        text += f" Settings were chosen on {split_of(measure.choosing)}{apart}."
    if analysis.comparisons:
        corrections = [f"{analysis.comparisons} comparisons by Holm's method"] if analysis.comparisons > 1 else []
        if tuned and not analysis.tuning_seeds:
            corrections.append("the settings tried")
        covers_rows = bool(analysis.compared) and all(own.covers_rows for own in analysis.compared.values())
        text += " Differences are paired by seed and by row" if covers_rows else " Differences are paired by seed"
        text += f", and their intervals are corrected for {' and '.join(corrections)}." if corrections else "."
    if analysis.effect is not None and analysis.compared:
        text += f" The last column has the seeds that would detect {analysis.effect} four times in five."
    if analysis.has_shared_start:
        text += " All seeds share one warm start, so a verdict holds for that start alone."
    return text


def warnings(analysis: Analysis) -> list[str]:
    measure, notes = analysis.measure, []
    statuses = collections.Counter(outcome.status for outcome in {r.name: r.outcome for r in analysis.runs}.values())
    if left := statuses["pending"] + statuses["partial"]:
        notes.append(f"{left} of {statuses.total()} runs have not finished.")
    if statuses["failed"]:
        notes.append(f"{statuses['failed']} of {statuses.total()} runs failed.")
    if analysis.missing_metric:
        notes.append(analysis.missing_metric)
    if not left:
        for name, means in analysis.also.items():
            if not any(means):
                logged = {key.partition("/")[2] for outcome in analysis.outcomes.values() for key in outcome.final}
                notes.append(f"No run has the metric {name}, which also names.{did_you_mean(name, logged - {name})}")
    if measure.reported.startswith("train/"):
        notes.append(f"No held-out rows have this metric, so this is {measure.metric} in training.")
    elif _reports_the_choosing_rows(analysis) and any(len(arm.points) > 1 for arm in analysis.arms):
        notes.append(
            "There is no separate test data, so the rows that chose the settings also report them, which flatters."
        )
    for row in analysis.rows:
        if lacking := len(analysis.reported_runs(row.arm)) - len(row.values):
            notes.append(f"{row.arm.name}: {counted(lacking, 'finished run')} had no finite {measure.reported}.")
    by_note = collections.defaultdict(list)
    for arm, *_, verdict in analysis.rows:
        if verdict in EXPLAINED:
            by_note[EXPLAINED[verdict]].append(arm.name)
        outcomes = [analysis.outcomes[run] for run in analysis.reported_runs(arm).values()]
        if any(
            one.final["sampled_tokens"] < (one.record["arguments"].get("max_sampled_tokens") or 0) for one in outcomes
        ):
            by_note["Ran out of steps before max_sampled_tokens"].append(arm.name)
        if missed := sum(measure.reported in one.unreached for one in outcomes):
            note = "Some runs never reached the threshold, so every count is cut off at the least that those sampled"
            by_note[note].append(f"{arm.name} ({missed} of {len(outcomes)})")
        for note in (*_unlike_baseline(analysis, arm), *_doubtful_choice(arm, measure.metric)):
            by_note[note].append(arm.name)
    return notes + [f"{note}: {'; '.join(names)}." for note, names in by_note.items()]


def _reports_the_choosing_rows(analysis: Analysis) -> bool:
    digests = (outcome.stored["fingerprints"] for outcome in analysis.outcomes.values() if outcome.stored)
    is_one_source = any("test" in own and own["test"] == own.get("eval") for own in digests)
    return is_one_source or analysis.measure.reported == analysis.measure.choosing


def _unlike_baseline(analysis: Analysis, arm: ArmResult) -> Iterator[str]:
    if arm.baseline is None:
        return
    baseline = analysis.by_name[arm.baseline]
    if len(arm.points) > len(baseline.points):
        yield "More settings were tried than for the baseline"
    runs = [run for one in (arm, baseline) for run in analysis.reported_runs(one).values()]
    if len({analysis.outcomes[run].record["arguments"]["dtype"] for run in runs}) > 1:
        yield "Its runs and the baseline's are not all in one dtype"


def _doubtful_choice(arm: ArmResult, metric: str) -> Iterator[str]:
    if arm.chosen:
        for key, value in arm.chosen.settings.items():
            if key.partition(".")[0] == metric:
                yield f"Tuning {key} changes what {metric} means, so the choice may only be the kindest scale"
            tried: Sequence[float] = sorted(
                {p.settings[key] for p in arm.points if type(p.settings[key]) in (int, float)}
            )
            if len(tried) > 2 and value in (tried[0], tried[-1]) and value != 0:
                yield f"The chosen {key}, {show(value)}, is the {'lowest' if value == tried[0] else 'highest'} tried"
