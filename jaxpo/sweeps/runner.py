"""`jaxpo sweep`: check everything, run what has not finished, and write the report."""

import contextlib
import logging
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxpo.commands import train
from jaxpo.errors import Unavailable, full_disk_explained, require, require_at_least
from jaxpo.runs import bucket
from jaxpo.sweeps import record
from jaxpo.sweeps.analysis import Analysis
from jaxpo.sweeps.jobs import Executor, Job, ThisProcess, rehearse
from jaxpo.sweeps.links import add_links, write_links
from jaxpo.sweeps.local import Workers
from jaxpo.sweeps.notes import counted
from jaxpo.sweeps.outcomes import read_outcome
from jaxpo.sweeps.plan import Plan, make_plan
from jaxpo.sweeps.report import report
from jaxpo.sweeps.results import Results
from jaxpo.sweeps.reuse import write_adopted
from jaxpo.sweeps.slurm import Slurm, require_slurm
from jaxpo.sweeps.smoke import shrunk
from jaxpo.sweeps.spec import USUAL_METRICS, Spec, read_spec
from jaxpo.sweeps.summaries import logged_name

logger = logging.getLogger("jaxpo")


def sweep(
    spec: str | os.PathLike[str] | Mapping[str, Any],
    /,
    *,
    out: str | os.PathLike[str] | None = None,
    workers: int | None = None,
    slurm: bool = False,
    dry_run: bool = False,
    smoke: bool = False,
    quiet: bool = False,
) -> Results:
    """Train every arm, setting and seed of a sweep, and compare the arms. The same again does only what is left.

    Args:
        spec: A TOML file, or the same as a dict, whose values may then be functions.
        out: The sweep's folder.
        workers: Run in this many processes, each with its own devices; with --slurm, in this many jobs.
        slurm: Submit the runs with the settings in [slurm], by default a job each, and wait for them.
        dry_run: Check every run and list them. Nothing is trained, written or downloaded.
        smoke: Try every arm with `tiny`, for two steps on one seed, in the folder OUT-smoke.
        quiet: Print no progress.
    """
    require(out is not None or dry_run, "sweep needs --out.")
    require(not bucket.is_address(str(out)), f"A sweep needs a folder, and --out {out} is an address. Mount it as one.")
    require_at_least(1, workers=workers)
    checked, path = read_spec(spec), Path("sweep" if out is None else out).expanduser().absolute()
    if smoke:
        checked, path = shrunk(checked), path.with_name(f"{path.name}-smoke")
    if out is not None:
        record.check_folder(path)
    plan = make_plan(checked, path, may_coincide=smoke)
    if dry_run:
        return _dry_run(plan, checked, path, slurm, quiet)
    for job in plan.jobs.values():  # runs share their processes, and it must be set before the first one starts
        train.connect(job.options | {"hosts": 1})

    def say(text: str) -> None:
        if not quiet:
            print(text, file=sys.stderr, flush=True)

    executor: Executor = ThisProcess(quiet)
    if slurm:
        executor = Slurm(plan.jobs, path, checked.slurm, workers)
    elif workers is not None and workers > 1:
        executor = Workers(plan.jobs, workers, quiet=quiet)
    with contextlib.closing(executor):
        executor.check(_one_of_each_kind(job for job in _expected(plan, path) if not job.is_finished))
        with full_disk_explained(path), record.locked(path):
            record.write_record(path, plan.record)
            write_adopted(path, plan.adopted)
            _run(plan, path, executor, say)
            results = report(path)
    if results.failed:
        logger.warning("%s failed. See %s.", counted(len(results.failed), "run"), path / record.ERRORS)
    say(f"Report: {results.report}")
    return results


def _run(plan: Plan, path: Path, executor: Executor, say: Callable[[str], None]) -> None:
    """Warm starts, then the runs that choose settings, then those that needed the choice."""
    tried: set[str] = set()
    write_links(path, plan.record)
    while left := [job for job in _expected(plan, path, tried) if not job.is_finished and job.name not in tried]:
        starts = [job for job in left if job.name.startswith(record.WARM_STARTS)]
        stage = starts or left
        tried |= {job.name for job in stage}
        for job in stage:
            record.error_file(path, job.name).unlink(missing_ok=True)
            if job.after is not None and not job.after.is_finished:
                record.write_error(
                    path, job.name, f"Its warm start failed: {record.status_of(path, job.after.name)[1]}"
                )
        ready = [job for job in stage if job.after is None or job.after.is_finished]
        say(f"{counted(len(ready), 'warm start' if starts else 'run')} to go.")
        for number, job in enumerate(executor.run(ready), 1):
            add_links(path, plan.record, job.name)
            say(f"[{number}/{len(ready)}] {job.label}: {_how_it_went(job, plan.record['metric'])}")
    if not tried:
        say("Every run has already finished.")


def _how_it_went(job: Job, metric: str | None) -> str:
    """A validation figure, so that a broken arm or a wrong metric shows after one run. Test results wait."""
    outcome = read_outcome(job.sweep, job.name)
    if outcome.status != "finished":
        return f"{outcome.status}. {outcome.error}"
    wanted = [logged_name(metric)] if metric and job.name.startswith(record.RUNS) else USUAL_METRICS
    for name in (f"{split}/{name}" for split in ("eval", "train") for name in wanted):
        if name in outcome.final:
            return f"{name} {outcome.final[name]:.3f}"
    is_measured = job.name.startswith(record.WARM_STARTS) or any(f"test/{name}" in outcome.final for name in wanted)
    return "finished" if is_measured else f"finished, but with no {' or '.join(wanted)} in training or validation"


def _expected(plan: Plan, path: Path, tried: Iterable[str] = ()) -> list[Job]:
    """The jobs that are known to be needed, a seed at a time so that a sweep cut short still has every arm."""
    runs = Analysis(path, plan.record, settled=set(tried)).runs
    order = [*plan.record["tuning_seeds"], *plan.record["seeds"]]
    jobs = [plan.jobs[run.name] for run in sorted(runs, key=lambda run: order.index(run.seed))]
    starts = [job.after for job in jobs if job.after is not None and not job.is_finished]
    return list({job.name: job for job in (*starts, *jobs)}.values())


def _one_of_each_kind(jobs: Iterable[Job]) -> list[Job]:
    """Seeds and floats have been checked with the flags, and change nothing else that a rehearsal looks at."""

    def kind(job: Job) -> str:
        return repr([job.method, {k: v for k, v in job.options.items() if k != "seed" and not isinstance(v, float)}])

    kinds: dict[str, Job] = {}
    for job in jobs:
        kinds.setdefault(kind(job), job)
    return list(kinds.values())


def _dry_run(plan: Plan, spec: Spec, path: Path, slurm: bool, quiet: bool) -> Results:
    missing = [text for job in _one_of_each_kind(plan.jobs.values()) for text in rehearse(job, dry=True)]
    try:
        if slurm:
            require_slurm(spec.slurm)
    except Unavailable as error:
        missing.append(str(error))
    for text in dict.fromkeys(missing):
        logger.warning("%s", text)
    results = Results(path, plan.record)
    if not quiet:
        print(*_listing(_expected(plan, path), Analysis(path, plan.record)), sep="\n")
    return results


def _listing(jobs: Sequence[Job], analysis: Analysis) -> list[str]:
    planned = {job.name: job for job in jobs}
    width = max(map(len, planned))
    lines = [f"{record.status_of(job.sweep, name)[0]:9} {name:{width}}  {job.label}" for name, job in planned.items()]
    runs = [job for job in jobs if job.name.startswith(record.RUNS)]
    to_do = sum(not job.is_finished for job in runs)
    total = f"{counted(len(runs), 'run')} of {counted(len(analysis.arms), 'arm')}, {to_do} still to do."
    if later := sum(arm.chosen is None for arm in analysis.arms if analysis.tuning_seeds) * len(analysis.seeds):
        total += f" {later} more follow once settings are chosen."
    return [*lines, total]
