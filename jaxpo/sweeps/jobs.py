"""One run of a sweep, wherever it runs: a rehearsal that loads no weights, and then the run itself."""

import contextlib
import dataclasses
import gc
import logging
import re
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import filelock
import jax

from jaxpo.commands import train
from jaxpo.context.pretrained import Precedent, commits_of
from jaxpo.devices.mesh import parse_mesh
from jaxpo.devices.signals import TERMINATED
from jaxpo.errors import InputError, Unavailable, require
from jaxpo.identity import files
from jaxpo.identity.parts import Identity, identify
from jaxpo.methods.recipes import method_type
from jaxpo.runs import folder
from jaxpo.runs.procedure import EndOfRehearsal
from jaxpo.runs.run import check_output
from jaxpo.sweeps import record
from jaxpo.sweeps.contents import content_of
from jaxpo.sweeps.reuse import peers_of, stem_of
from jaxpo.usercode import describe_failure

_BYTES_WORTH_COLLECTING = 2**26
_ALONE = {"hosts": 1}  # a sweep's runs are not coordinated between hosts
_warned: set[tuple[Path, str]] = set()


class Digests(NamedTuple):
    """What a run's folder was named by, when the sweep began."""

    contents: dict[str, str]  # of its files and models
    code: dict[str, str]
    code_on_disk: dict[str, str]  # the part that a worker reads from the disk again


@dataclasses.dataclass(frozen=True)
class Job:
    """The arguments of one `jaxpo.train`.

    Attributes:
        name: Its folder, within the sweep's.
        point: Its arm and settings, for messages.
        directory: What its paths are relative to.
        after: The warm start that must finish first.
    """

    name: str
    point: str
    method: Any
    options: dict[str, Any]
    digests: Digests
    directory: Path
    sweep: Path
    after: "Job | None" = None

    @property
    def label(self) -> str:
        return f"{self.point}, seed {self.options['seed']}" if "seed" in self.options else self.point

    @property
    def is_finished(self) -> bool:
        return folder.is_finished(self.sweep / self.name)


class Executor(Protocol):
    """Where jobs run."""

    def check(self, jobs: Sequence[Job]) -> None:
        """Raise the first error that a rehearsal finds."""

    def run(self, jobs: Sequence[Job]) -> Iterator[Job]:
        """Each job once it has finished, or its failure is recorded."""

    def close(self) -> None:
        """End whatever is still running."""


@dataclasses.dataclass(frozen=True)
class ThisProcess:
    quiet: bool = True

    def check(self, jobs: Sequence[Job]) -> None:
        for job in jobs:
            rehearse(job)

    def run(self, jobs: Sequence[Job]) -> Iterator[Job]:
        for job in jobs:
            execute(job, self.quiet)
            yield job

    def close(self) -> None:
        pass


def execute(job: Job, quiet: bool = True) -> None:
    """Train or resume. An error is recorded, not raised. Only a warm start, which all wait for, may show progress."""
    quiet = quiet or not job.name.startswith(record.WARM_STARTS)
    # A job left by a sweep that was killed may still be at this run; then wait for it.
    with filelock.FileLock(job.sweep / record.LOCKS / Path(job.name).name), contextlib.chdir(job.directory):
        try:
            if not job.is_finished:
                options = {"quiet": quiet} | job.options | _ALONE | {"out": str(job.sweep / job.name)}
                peers = peers_of(job.sweep, job.name)
                _require_unchanged(job, options, {name for peer in peers for name in peer["caches"]})
                with _each_warning_once(job.sweep):
                    train.train_among(job.method, options, peers, job.digests.code)
        except (Exception, SystemExit) as error:
            if isinstance(error, SystemExit) and error.code == TERMINATED:
                raise
            message = in_sweep_terms(str(error)) if isinstance(error, InputError) else describe_failure(error)
            record.write_error(job.sweep, job.name, message, traceback.format_exc())
    # The next run needs the devices' memory, but a collection takes a good part of a tiny run's time.
    if sum(array.nbytes for array in jax.live_arrays()) > _BYTES_WORTH_COLLECTING:
        gc.collect()


@contextlib.contextmanager
def _each_warning_once(sweep: Path) -> Iterator[None]:
    """A sweep's runs share their data and most settings, and so would all give the same warnings."""

    def is_new(entry: logging.LogRecord) -> bool:
        if entry.levelno != logging.WARNING:
            return True
        is_known = (key := (sweep, entry.getMessage())) in _warned
        _warned.add(key)
        return not is_known

    logger = logging.getLogger("jaxpo")
    logger.addFilter(is_new)
    try:
        yield
    finally:
        logger.removeFilter(is_new)


def parts_on_disk(identity: Identity) -> dict[str, str]:
    """The rest reaches a worker pickled: a script's or a notebook's functions, and those made inside others."""
    named = (one for one in identity.functions if one.__module__ != "__main__" and "<" not in one.__qualname__)
    return identify(*named).parts


def _require_unchanged(job: Job, options: dict[str, Any], caches: set[str]) -> None:
    """Its folder was named when the sweep began."""
    changed = [name for name, digest in job.digests.contents.items() if content_of(name) != digest]
    now = parts_on_disk(train.request(job.method, options).identity)
    for name, digest in job.digests.code_on_disk.items():
        if now.get(name, digest) != digest and name not in caches:
            changed.append(name)
    for run in (job.sweep / job.name).parent.glob(f"{stem_of(job.name)}-*"):
        if folder.is_run(run):
            changed += files.changed(folder.read_record(run)["files"])
    require(not changed, f"{', '.join(dict.fromkeys(changed))} has changed since this sweep began. Run it again.")


def rehearse(job: Job, *, dry: bool = False, other_devices: bool = False) -> list[str]:
    """Go through a run's start, as far as loading weights. A dry one downloads nothing, and returns what is missing."""
    missing = []
    try:
        with contextlib.chdir(job.directory), contextlib.suppress(EndOfRehearsal), contextlib.ExitStack() as stack:
            options = _as_rehearsed(job) | _ALONE | {"out": ""}
            method, inputs, training, output, _, identity = train.request(job.method, options)
            stack.enter_context(identity.running())
            try:
                if inputs.mesh is not None:
                    parse_mesh(inputs.mesh)
            except Unavailable as error:
                if not (dry or other_devices):
                    raise
                missing.append(in_sweep_terms(str(error)))
                inputs = dataclasses.replace(inputs, mesh=None)
            peers = peers_of(job.sweep, job.name)
            inputs = train.with_defaults(inputs, None, peers)
            ctx = method.rehearsal(inputs, training, Precedent(commits_of(peers)), offline=dry)
            check_output(output, ctx.setup)
            method.init(ctx)
    except InputError as error:
        if not (dry and isinstance(error, Unavailable)):
            raise InputError(f"{job.point}: {in_sweep_terms(str(error))}") from None
        missing.append(in_sweep_terms(str(error)))
    return missing


def _as_rehearsed(job: Job) -> dict[str, Any]:
    """Its warm start does not exist yet, but will have the shape and the tokenizer of what that starts from."""
    if job.after is None:
        return job.options
    shaping = method_type(train.as_recipe(job.method)).inputs_type.shaping
    own = {name: value for name, value in job.options.items() if name not in shaping}
    return own | {name: value for name, value in job.after.options.items() if name in shaping}


def in_sweep_terms(message: str) -> str:
    """The message with each flag spelt as its key in a sweep file."""
    flags = r"(?<![\w-])'?--(?!help\b)([a-z][\w-]*(?:\.[a-z][\w-]*)*)'?"
    return re.sub(flags, lambda match: f"`{match[1].replace('-', '_')}`", message)
