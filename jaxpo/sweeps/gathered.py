"""Any runs, set out as a sweep, so that they get its comparison. Runs that differ only in their seed are one arm."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jaxpo.errors import require
from jaxpo.runs import folder
from jaxpo.runs.record import FINGERPRINTED, FREE, Record
from jaxpo.sweeps import record
from jaxpo.sweeps.arms import describe, for_the_record
from jaxpo.sweeps.record import ArmEntry, SweepRecord

_MOST_IN_A_NAME = 3  # settings; beyond that an arm goes by its folder


def gather(names: Sequence[str | os.PathLike[str]], out: Path, metric: str | None) -> None:
    """Write the record of the comparison. The first run's arm is the baseline."""
    record.check_folder(out)
    is_free = not record.is_sweep(out) or record.read_record(out).get("gathered")
    require(is_free, f"--out {out} holds a sweep. Give a new folder.")
    runs = list(dict.fromkeys(folder.locate(name).resolve() for name in names))
    records = {run: folder.read_record(run) for run in runs}
    for run in runs:
        require(folder.is_finished(run), f"The run {run} has not finished. `jaxpo report {run}` shows it so far.")
    by_arm: list[dict[int, Path]] = []
    for run in runs:
        seed = records[run]["arguments"]["seed"]
        alike = (own for own in by_arm if _without_seed(records[own[min(own)]]) == _without_seed(records[run]))
        if (arm := next((own for own in alike if seed not in own), None)) is None:
            by_arm.append(arm := {})
        arm[seed] = run
    firsts = [next(iter(own.values())) for own in by_arm]
    labels, arms = _labels(firsts, [records[run] for run in firsts]), list[ArmEntry]()
    for label, own, first in zip(labels, by_arm, firsts, strict=True):
        paths = {str(seed): os.path.relpath(run, out.resolve()) for seed, run in own.items()}
        point: Any = {
            "settings": {},
            "method": records[first]["arguments"]["method"],
            "warm_start": None,
            "runs": paths,
        }
        baseline = None if label == labels[0] else labels[0]
        arms.append({"name": label, "table": label, "compared": {}, "baseline": baseline, "points": [point]})
    seeds = sorted({seed for own in by_arm for seed in own})
    planned = SweepRecord(
        format_version=record.FORMAT_VERSION, seeds=seeds, tuning_seeds=[], metric=metric, goal=None, arms=arms
    )
    out.mkdir(parents=True, exist_ok=True)
    folder.write_atomically(out / record.RECORD, json.dumps(planned | {"gathered": True}, indent=1))


def _settings(run: Record) -> dict[str, Any]:
    return {
        name: value for name, value in run["arguments"].items() if name not in (*FREE, "seed") and value is not None
    }


def _without_seed(run: Record) -> list[Any]:
    settings = {name: value for name, value in _settings(run).items() if name not in FINGERPRINTED}
    return [settings, run["fingerprints"], run.get("identity", run.get("code"))]


def _labels(runs: Sequence[Path], records: Sequence[Record]) -> list[str]:
    """By the settings in which the arms differ, if those are few and tell them apart."""
    settings = [run["arguments"] for run in records]
    shared = [name for name in settings[0] if name not in (*FREE, "seed") and all(name in own for own in settings)]
    differing = [name for name in shared if any(own[name] != settings[0][name] for own in settings)]
    labels = [describe({name: for_the_record(own[name]) for name in differing}) for own in settings]
    if 0 < len(differing) <= _MOST_IN_A_NAME and len(set(labels)) == len(labels):
        return labels
    common = Path(os.path.commonpath([run.parent for run in runs]))
    return [str(run.relative_to(common)) for run in runs]
