"""The run folder and its `config.json`: who may write to it, and whether a command continues the run in it."""

import contextlib
import hashlib
import importlib.metadata
import json
import os
import platform
import shutil
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import filelock

import jaxpo
from jaxpo.errors import InputError, flag, require
from jaxpo.identity.parts import SOURCE
from jaxpo.models.hub import read_json
from jaxpo.runs import bucket, checkpoint, lease

FORMAT_VERSION = 1
CONFIG, METRICS, SAMPLES, REPORT, MODEL = "config.json", "metrics.jsonl", "samples.jsonl", "report.html", "model"
EVENTS, OUTPUTS, AGENT = "events.jsonl", "outputs", "agent"
POLICY = "policy.json"  # in the `model` of a diffusion policy's run
CHECKPOINTED = ".checkpointed"  # tells a run whose checkpoints were deleted from one that never had any
_FINISHED = ".finished"  # holds the last step, and outlives the checkpoints
TENSORBOARD, WANDB = "tensorboard", "wandb"
_LOCK = ".lock"
# In the order of an upload, in which each marker follows what it vouches for.
_DOWNLOADED = (CONFIG, MODEL, f"{WANDB}/id", METRICS, SAMPLES, EVENTS, OUTPUTS, AGENT, REPORT, CHECKPOINTED, _FINISHED)

# These never change the maths, so a resumed run may set them anew.
FREE = (
    *("out", "save_every", "keep_checkpoints", "quiet", "profile", "wandb", "wandb_group", "accept_changed_code"),
    *("mesh", "micro_batch_size", "reference_cache", "decode_slots", "attention", "reward_threads", "skip_no_signal"),
    *("parallel_envs", "deterministic", "hosts", "host_id", "coordinator"),
)
_PER_HOST = ("host_id", "coordinator", "quiet", "reward_threads", "reference_cache", "profile")
_SECONDS_TO_APPEAR = 60
# These are compared by content, so files may move.
_FINGERPRINTED = {"model": "model", "data": "train", "eval_data": "eval", "test_data": "test"}
_PACKAGES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "transformers", "numpy")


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
        kept = {MODEL, OUTPUTS, AGENT, WANDB} if held else set()  # an offline W&B run is nowhere else
        for local in (path for path in run.iterdir() if path.is_dir() and path.name not in kept):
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


def holds_policy(path: Path) -> bool:
    """Whether it is the run of a diffusion policy, not of a language model."""
    return is_run(path) and (path / MODEL / POLICY).exists()


def read_record(run: Path) -> dict[str, Any]:
    require(is_run(run), f"{bucket.shown(run)} is not a jaxpo run folder.")
    record = read_json(run / CONFIG)
    version = record["format_version"]
    require(version <= FORMAT_VERSION, f"The run {run} has format version {version}. Upgrade jaxpo to read it.")
    return record


def mark_finished(run: Path, steps: int) -> None:
    write_atomically(run / _FINISHED, str(steps))


def mark_unfinished(run: Path) -> None:
    (run / _FINISHED).unlink(missing_ok=True)


def is_finished(run: Path) -> bool:
    """Whether it has taken all the steps that it was last asked for, and written its report."""
    return (run / _FINISHED).exists() and (run / _FINISHED).read_text() == str(read_record(run)["arguments"]["steps"])


def new_record(arguments: Mapping[str, Any], fingerprints: Mapping[str, str], **facts: Any) -> dict[str, Any]:
    versions = {"jaxpo": jaxpo.__version__, "python": platform.python_version()}
    return {
        "format_version": FORMAT_VERSION,
        "arguments": json.loads(json.dumps(dict(arguments))),
        "directory": str(Path.cwd()),
        "fingerprints": dict(fingerprints),
        "versions": versions | {name: importlib.metadata.version(name) for name in _PACKAGES},
        **facts,
    }


def run_identity(record: Mapping[str, Any]) -> str:
    """A digest of what determines a run's weights at a given step."""
    arguments = {k: v for k, v in record["arguments"].items() if k not in (*FREE, *_FINGERPRINTED, "steps")}
    parts = [arguments, record["fingerprints"], record["dependencies"]]
    if record.get("identity") or record.get("changes"):
        parts += [record["identity"], record["files"], record["changes"]]
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


def earlier_record(run: Path) -> dict[str, Any] | None:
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


def check_resumable(run: Path, earlier: Mapping[str, Any], record: Mapping[str, Any]) -> None:
    before, now = earlier["arguments"], record["arguments"]
    changes = []
    for name in dict.fromkeys([*before, *now]):
        old, new = before.get(name), now.get(name)
        if name in _FINGERPRINTED:
            role = _FINGERPRINTED[name]
            changed = earlier["fingerprints"].get(role) != record["fingerprints"].get(role)
            if role != "model" and before.get("env") == "code" and "identity" not in earlier:
                # In release 0.1, its prompts showed every test, so the digests of the same rows differ.
                changed = earlier["rows"].get(role, 0) != record["rows"].get(role, 0) + record["trained_on"].get(
                    role, 0
                )
        else:
            changed = new < old if name == "steps" else old != new and name not in FREE
        if changed:
            label = "the method" if name == "method" else flag(name)
            changes.append(
                (
                    old != new,
                    f"{label} was {old} and is now {new}" if old != new else f"the content of {label} has changed",
                )
            )
    for label, digest in record["dependencies"].items():
        if earlier["dependencies"].get(label, digest) != digest:
            changes.append((False, f"the content of {label} has changed"))
    # Changed flags, such as --columns, also change the content; name the causes alone.
    causes = [text for named, text in changes if named] or [text for _, text in changes]
    require(
        not causes,
        f"{bucket.shown(run)} holds a run with different arguments: {'; '.join(causes)}. "
        "Repeat its arguments to resume it (more --steps is allowed), or give a new --out.",
    )


def check_same_on_hosts(records: Sequence[Mapping[str, Any]]) -> None:
    """A host that differs from the first would leave the others waiting, or train on something else."""

    def compared(record: Mapping[str, Any]) -> dict[str, Any]:
        contents = {name: record["fingerprints"].get(role) for name, role in _FINGERPRINTED.items()}
        own = {flag(name): value for name, value in (record["arguments"] | contents).items() if name not in _PER_HOST}
        own |= {name: digest for name, digest in record.get("identity", {}).items() if name.startswith(SOURCE)}
        own |= {f"the content of {label}": digest for label, digest in record.get("dependencies", {}).items()}
        return own | {f"the version of {name}": record["versions"][name] for name in ("jaxpo", "jax")}

    first = compared(records[0])
    for host, own in enumerate(map(compared, records)):
        differing = [name for name in first | own if first.get(name) != own.get(name)]
        require(not differing, f"Hosts 0 and {host} differ in {', '.join(differing)}. Give every host the same.")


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
