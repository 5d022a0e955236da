"""One run of a sweep, wherever it runs: a rehearsal that loads no weights, and then the run itself."""

import contextlib
import dataclasses
import functools
import gc
import importlib.util
import re
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn, Protocol

import filelock

from jaxpo.commands import train
from jaxpo.context.context import Context
from jaxpo.context.pretrained import Head, Origin, Precedent, commits_of
from jaxpo.context.setup import Setup
from jaxpo.context.splits import training_sources
from jaxpo.control.context import ControlMethod
from jaxpo.data.sources import library_of
from jaxpo.devices.mesh import parse_mesh
from jaxpo.devices.signals import TERMINATED
from jaxpo.errors import InputError, Unavailable, missing_extra, require
from jaxpo.identity import files
from jaxpo.identity.parts import Identity, identify
from jaxpo.runs import folder
from jaxpo.runs.run import check_output
from jaxpo.sweeps import record
from jaxpo.sweeps.contents import content_of
from jaxpo.sweeps.reuse import peers_of, stem_of
from jaxpo.usercode import describe_failure

_ALONE = {"hosts": 1}  # a sweep's runs are not coordinated between hosts
_OF_A_MODEL = ("model", "tokenizer", "history", "chunk")


@dataclasses.dataclass(frozen=True)
class Job:
    """The arguments of one `jaxpo.train`.

    Attributes:
        name: Its folder, within the sweep's.
        point: Its arm and settings, for messages.
        contents: The digests of its files and models that its folder was named by.
        identity: Those of its code.
        on_disk: Those of the part that a worker reads from the disk again.
        directory: What its paths are relative to.
        after: The warm start that must finish first.
    """

    name: str
    point: str
    method: Any
    options: dict[str, Any]
    contents: dict[str, str]
    identity: dict[str, str]
    on_disk: dict[str, str]
    directory: Path
    sweep: Path
    after: "Job | None" = None

    @property
    def label(self) -> str:
        return f"{self.point}, seed {self.options['seed']}" if "seed" in self.options else self.point

    @property
    def is_finished(self) -> bool:
        return folder.is_finished(self.sweep / self.name)


class Place(Protocol):
    """Where jobs run."""

    def check(self, jobs: Sequence[Job]) -> None:
        """Raise the first error that a rehearsal finds."""

    def run(self, jobs: Sequence[Job]) -> Iterator[Job]:
        """Each job once it has finished, or its failure is recorded."""

    def close(self) -> None:
        """End whatever is still running."""


class ThisProcess:
    def check(self, jobs: Sequence[Job]) -> None:
        for job in jobs:
            rehearse(job)

    def run(self, jobs: Sequence[Job]) -> Iterator[Job]:
        for job in jobs:
            execute(job)
            yield job

    def close(self) -> None:
        pass


def execute(job: Job) -> None:
    """Train or resume. An error is recorded, not raised."""
    # A job left by a sweep that was killed may still be at this run; then wait for it.
    with filelock.FileLock(job.sweep / record.LOCKS / Path(job.name).name), contextlib.chdir(job.directory):
        try:
            if not job.is_finished:
                options = {"quiet": True} | job.options | _ALONE | {"out": str(job.sweep / job.name)}
                peers = peers_of(job.sweep, job.name)
                _require_unchanged(job, options, {name for peer in peers for name in peer.get("caches", ())})
                train.train_among(job.method, options, peers, job.identity)
        except (Exception, SystemExit) as error:
            if isinstance(error, SystemExit) and error.code == TERMINATED:
                raise
            message = in_sweep_terms(str(error)) if isinstance(error, InputError) else describe_failure(error)
            record.write_error(job.sweep, job.name, message, traceback.format_exc())
    gc.collect()  # the next run needs the devices' memory


def parts_on_disk(identity: Identity) -> dict[str, str]:
    """The rest reaches a worker pickled: a script's or a notebook's functions, and those made inside others."""
    named = (one for one in identity.functions if one.__module__ != "__main__" and "<" not in one.__qualname__)
    return identify(*named).parts


def _require_unchanged(job: Job, options: dict[str, Any], caches: set[str]) -> None:
    """Its folder was named when the sweep began."""
    changed = [name for name, digest in job.contents.items() if content_of(name) != digest]
    now = parts_on_disk(train.request(job.method, options).identity)
    changed += [name for name, digest in job.on_disk.items() if now.get(name, digest) != digest and name not in caches]
    for run in (job.sweep / job.name).parent.glob(f"{stem_of(job.name)}-*"):
        changed += files.changed(folder.read_record(run).get("files", {})) if folder.is_run(run) else []
    require(not changed, f"{', '.join(dict.fromkeys(changed))} has changed since this sweep began. Run it again.")


def rehearse(job: Job, *, dry: bool = False, other_devices: bool = False) -> list[str]:
    """Go through a run's start, as far as loading weights. A dry one downloads nothing, and returns what is missing."""
    missing = []
    try:
        with contextlib.chdir(job.directory), contextlib.suppress(_Enough), contextlib.ExitStack() as stack:
            # Its warm start does not exist yet, but will have the shape and the tokenizer of what it starts from.
            options = {k: v for k, v in job.options.items() if not (job.after and k in _OF_A_MODEL)}
            options |= {k: v for k, v in job.after.options.items() if k in _OF_A_MODEL} if job.after else {}
            method, inputs, training, output, _, identity = train.request(job.method, options | _ALONE | {"out": ""})
            stack.enter_context(identity.running())
            try:
                if inputs.mesh is not None:
                    parse_mesh(inputs.mesh)
            except Unavailable as error:
                if not (dry or other_devices):
                    raise
                missing.append(in_sweep_terms(str(error)))
                inputs = dataclasses.replace(inputs, mesh=None)
            if isinstance(method, ControlMethod):  # whose weights are too small to be worth sparing
                check_output(output, (ctx := method.context(inputs, training)).setup)
                method.init(ctx)
                raise _Enough
            named = training_sources(inputs, training)
            if dry:
                for source, _ in named.values():
                    if (library := library_of(source)) is not None:
                        if importlib.util.find_spec(library.PACKAGE) is None:
                            raise missing_extra(source, library.EXTRA)
                        raise _Enough
            peers = peers_of(job.sweep, job.name)
            if inputs.chat is None and peers and "chat" in peers[0]["defaulted"]:
                inputs = dataclasses.replace(inputs, chat=peers[0]["arguments"]["chat"])
            precedent = Precedent(commits_of(peers))
            setup = (_Offline if dry else _Weightless)(inputs, training, method.rows, named, method.head, precedent)
            check_output(output, setup)
            method.init(Context(setup, quiet=True))
    except InputError as error:
        if not (dry and isinstance(error, Unavailable)):
            raise InputError(f"{job.point}: {in_sweep_terms(str(error))}") from None
        missing.append(in_sweep_terms(str(error)))
    return missing


def in_sweep_terms(message: str) -> str:
    """The message with each flag spelt as its key in a sweep file."""
    flags = r"(?<![\w-])'?--(?!help\b)([a-z][\w-]*(?:\.[a-z][\w-]*)*)'?"
    return re.sub(flags, lambda match: f"`{match[1].replace('-', '_')}`", message)


class _Enough(BaseException):
    """Ends a rehearsal. It is no `Exception`, which a user's code might catch."""


class _Weightless(Setup):
    def load_params(self, for_inference: bool = False) -> NoReturn:
        self.architecture, self.data  # noqa: B018
        raise _Enough

    def other(self, model: str, head: Head | None = None) -> NoReturn:
        super().other(model, head)
        raise _Enough


class _Offline(_Weightless):
    def _suits_chat(self, prompt: str) -> bool:
        """A hub model is taken to have a template, so that the rows are still checked."""
        return not all(map(_is_local, (self.inputs.model, self.inputs.tokenizer))) or super()._suits_chat(prompt)

    @functools.cached_property
    def origin(self) -> Origin:
        if not all(map(_is_local, (self.inputs.model, self.inputs.tokenizer))):
            raise _Enough
        return super().origin

    def other(self, model: str, head: Head | None = None) -> NoReturn:
        if not _is_local(model):
            raise _Enough
        super().other(model, head)


def _is_local(name: str | None) -> bool:
    return name is None or name in ("tiny", "byte") or Path(name).expanduser().exists()
