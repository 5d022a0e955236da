"""The run folder: its files, whether it holds a run, and who may write to it."""

import contextlib
import json
import os
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

import filelock

from jaxpo.errors import InputError, require
from jaxpo.models.hub import read_json
from jaxpo.runs import bucket, checkpoint, lease, migrations
from jaxpo.runs.record import FORMAT_VERSION, Record

CONFIG, METRICS, SAMPLES, REPORT, MODEL = "config.json", "metrics.jsonl", "samples.jsonl", "report.html", "model"
EVENTS, OUTPUTS, AGENT = "events.jsonl", "outputs", "agent"
ROW_REWARDS = "row_rewards.json"
CHECKPOINTED = ".checkpointed"  # tells a run whose checkpoints were deleted from one that never had any
_FINISHED = ".finished"  # holds the last step, and outlives the checkpoints
TENSORBOARD, WANDB, REPLIES = "tensorboard", "wandb", "replies"
_LOCK = ".lock"
# In the order of an upload, in which each marker follows what it vouches for.
_DOWNLOADED = (
    *(CONFIG, MODEL, f"{WANDB}/id", METRICS, SAMPLES, EVENTS, REPLIES),
    *(ROW_REWARDS, OUTPUTS, AGENT, REPORT, CHECKPOINTED, _FINISHED),
)

_SECONDS_TO_APPEAR = 60


def locate(name: str | os.PathLike[str]) -> Path:
    """The folder that a name stands for. For a run in a bucket, that is a fresh copy of all but its checkpoints."""
    if not bucket.is_address(address := os.fspath(name)):
        return Path(name).expanduser()
    run = bucket.copy_of(address)
    held = sorted(bucket.entries(run) - {lease.FILE})
    require(
        not held or {CONFIG, MODEL} <= set(held) or held == [CONFIG],
        f"{address} holds files that are not a jaxpo run ({', '.join(held[:3])}).",
    )
    run.mkdir(parents=True, exist_ok=True)
    # While this machine trains the run, its copy is newer than the bucket.
    with (
        filelock.FileLock(run.with_name(f".{run.name}.download")),
        contextlib.suppress(filelock.Timeout),
        filelock.FileLock(run / _LOCK, blocking=False),
    ):
        bucket.download(run, _DOWNLOADED)
        kept = {MODEL, OUTPUTS, AGENT, WANDB, REPLIES} if held else set()  # an offline W&B run is nowhere else
        for local in run.iterdir():
            if local.is_dir() and local.name not in kept:
                shutil.rmtree(local)
    return run


def upload(run: Path) -> None:
    lease.check(run)
    bucket.upload(run, (*_DOWNLOADED, TENSORBOARD))


def is_run(path: Path) -> bool:
    try:
        return {"format_version", "arguments"} <= read_json(path / CONFIG).keys()
    except InputError:
        return False


def read_record(run: Path) -> Record:
    require(is_run(run), f"{bucket.shown(run)} is not a jaxpo run folder.")
    record = read_json(run / CONFIG)
    version = record["format_version"]
    require(version <= FORMAT_VERSION, f"The run {run} has format version {version}. Upgrade jaxpo to read it.")
    return migrations.upgraded(record)


def write_record(run: Path, record: Record) -> None:
    write_atomically(run / CONFIG, json.dumps(record, indent=2))


def mark_finished(run: Path, steps: int) -> None:
    write_atomically(run / _FINISHED, str(steps))


def mark_unfinished(run: Path) -> None:
    (run / _FINISHED).unlink(missing_ok=True)


def is_finished(run: Path) -> bool:
    """Whether it has taken all the steps that it was last asked for, and written its report."""
    return (run / _FINISHED).exists() and (run / _FINISHED).read_text() == str(read_record(run)["arguments"]["steps"])


def earlier_record(run: Path) -> Record | None:
    """The record of the run to resume, or None if the folder holds nothing that starting would destroy."""
    if not run.exists():
        parent = next(parent for parent in run.absolute().parents if parent.exists())
        require(parent.is_dir() and os.access(parent, os.W_OK), f"--out {run} cannot be written inside {parent}.")
        return None
    require(run.is_dir(), f"--out {run} is a file. Give a folder.")
    if not is_run(run):
        held = sorted(path.name for path in run.iterdir() if path.name not in (_LOCK, f"{CONFIG}.partial"))
        require(
            not held, f"--out {run} holds files that are not a jaxpo run ({', '.join(held[:3])}). Give a new folder."
        )
        return None
    require(
        checkpoint.saved_steps(run) or not (run / CHECKPOINTED).exists(),
        f"The checkpoints of {bucket.shown(run)} are gone, and training again would overwrite its logs. "
        "Give a new --out.",
    )
    # A run that failed before its first step may start again with corrected arguments.
    trained = (run / METRICS).exists() and b'"step_seconds"' in (run / METRICS).read_bytes()
    return read_record(run) if trained or checkpoint.saved_steps(run) else None


def require_shared(run: Path) -> None:
    """Every host writes its part of a checkpoint. A network file system may take a moment to show a new file."""
    deadline = time.monotonic() + _SECONDS_TO_APPEAR
    while not (bucket.remote(run) or is_run(run)):
        require(
            time.monotonic() < deadline, f"--out {run} must be on a file system that every host shares, or a bucket."
        )
        time.sleep(0.5)


@contextlib.contextmanager
def locked(run: Path, lock_file: str = _LOCK, doing: str = "training") -> Iterator[None]:
    """Create the folder and be its only writer. The lock ends with the process, however that ends."""
    try:
        (run / lock_file).parent.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(run / lock_file).acquire(blocking=False)
    except filelock.Timeout:
        raise InputError(f"Another process is {doing} in {run}.") from None
    except OSError as error:
        raise InputError(f"--out {run} cannot be written: {error.strerror}.") from error
    with lock, lease.held(run):
        if bucket.remote(run):  # another machine may have written since this one looked
            bucket.download(run, _DOWNLOADED)
        yield


def write_atomically(path: Path, text: str) -> None:
    partial = path.with_name(f"{path.name}.partial")
    with partial.open("w", encoding="utf-8", errors="replace") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)
