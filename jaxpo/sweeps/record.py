"""The sweep folder: `sweep.json`, which lists the runs of each arm, and the errors of those that failed."""

import contextlib
import itertools
import json
import logging
from pathlib import Path
from typing import Any, Literal, NotRequired, TypedDict, cast

from jaxpo.errors import require
from jaxpo.models.hub import read_json
from jaxpo.runs import folder

FORMAT_VERSION = 1
RECORD, RUNS, WARM_STARTS, ERRORS, LOCKS = "sweep.json", "runs", "warm_starts", "errors", ".locks"
RESULTS, MARKDOWN, LATEX, PLOTS, EARLIER = "results.csv", "table.md", "table.tex", "plots", "earlier"
ARMS, PANELS, ARCHIVE = "arms", "pdf", "results.json.gz"

_ANY_EFFECT: Any = {"effect": None}  # it changes no result

logger = logging.getLogger("jaxpo")

Status = Literal["finished", "failed", "partial", "pending"]


class PointEntry(TypedDict):
    settings: dict[str, Any]  # those that its arm is tuned over
    method: str
    warm_start: str | None
    runs: dict[str, str]  # each seed's folder


class ArmEntry(TypedDict):
    name: str
    table: str
    compared: dict[str, Any]
    baseline: str | None
    points: list[PointEntry]


class SweepRecord(TypedDict):
    format_version: int
    seeds: list[int]
    tuning_seeds: list[int]
    metric: str | None
    goal: str | None
    also: NotRequired[list[str]]
    effect: NotRequired[float]  # the smallest difference that matters
    gathered: NotRequired[bool]  # from runs that no sweep made, so an arm may lack a seed
    arms: list[ArmEntry]


def is_sweep(path: Path) -> bool:
    return (path / RECORD).is_file()


def read_record(path: Path) -> SweepRecord:
    require(is_sweep(path), f"{path} is not a jaxpo sweep folder: it has no {RECORD}.")
    record = read_json(path / RECORD)
    require({"format_version", "arms"} <= record.keys(), f"{path / RECORD} was not written by jaxpo.")
    version = record["format_version"]
    require(version <= FORMAT_VERSION, f"The sweep {path} has format version {version}. Upgrade jaxpo to read it.")
    return cast(SweepRecord, record)


def write_record(path: Path, record: SweepRecord) -> None:
    if is_sweep(path) and read_record(path) | _ANY_EFFECT != record | _ANY_EFFECT:
        _set_aside(path)
    folder.write_atomically(path / RECORD, json.dumps(record, indent=1))


def _set_aside(path: Path) -> None:
    """Keep the record and the tables of the sweep that was here, as a sweep folder whose runs stay where they are."""
    earlier = next(one for number in itertools.count(1) if not (one := path / EARLIER / str(number)).exists())
    record = read_record(path)
    points = [point for arm in record["arms"] for point in arm["points"]]
    if not any((path / run).exists() for point in points for run in point["runs"].values()):
        for name in (folder.REPORT, RESULTS, ARCHIVE, MARKDOWN, LATEX):  # they hold no result
            (path / name).unlink(missing_ok=True)
        return
    for point in points:
        point["runs"] = {seed: f"../../{run}" for seed, run in point["runs"].items()}
    earlier.mkdir(parents=True)
    folder.write_atomically(earlier / RECORD, json.dumps(record, indent=1))
    for name in (folder.REPORT, RESULTS, ARCHIVE, MARKDOWN, LATEX, PLOTS):
        if (path / name).exists():
            (path / name).rename(earlier / name)
    if (page := earlier / folder.REPORT).exists():
        folder.write_atomically(page, page.read_text("utf-8").replace(f'href="{RUNS}/', f'href="../../{RUNS}/'))
    logger.warning("The sweep has changed. Its earlier tables and report are now in %s.", earlier)


def check_folder(path: Path) -> None:
    """Refuse a folder whose files a sweep would mix with or replace."""
    if is_sweep(path):
        read_record(path)
    elif path.exists():
        require(path.is_dir(), f"--out {path} is a file. Give a folder.")
        held = sorted(item.name for item in path.iterdir() if item.name not in (LOCKS, f"{RECORD}.partial"))
        require(
            not held, f"--out {path} holds files that are not a sweep's ({', '.join(held[:3])}). Give a new folder."
        )


def locked(path: Path) -> contextlib.AbstractContextManager[None]:
    return folder.locked(path, f"{LOCKS}/sweep", "running the sweep")


def error_file(sweep: Path, run: str) -> Path:
    """Its first line is the message. It lies outside the run's folder, which a run that never started does not have."""
    return sweep / ERRORS / f"{Path(run).name}.txt"


def write_error(sweep: Path, run: str, message: str, details: str = "") -> None:
    (sweep / ERRORS).mkdir(exist_ok=True)
    folder.write_atomically(error_file(sweep, run), f"{' '.join(message.splitlines())}\n\n{details}")


def status_of(sweep: Path, run: str) -> tuple[Status, str | None]:
    """With the error, if it failed."""
    if folder.is_finished(sweep / run):
        return "finished", None
    with contextlib.suppress(FileNotFoundError):
        return "failed", error_file(sweep, run).read_text(encoding="utf-8").partition("\n")[0]
    return "partial" if folder.is_run(sweep / run) else "pending", None
