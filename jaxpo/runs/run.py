"""Start or resume a run of any method: check its folder, restore it, train, and write its report."""

import contextlib
import dataclasses
import json
import os
import shutil
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

import jax

from jaxpo import codec, endpoints
from jaxpo.devices import hosts
from jaxpo.devices.signals import deferred_termination
from jaxpo.errors import full_disk_explained
from jaxpo.identity import files
from jaxpo.identity.parts import Identity
from jaxpo.runs import bucket, changes, checkpoint, folder, kept, wandb
from jaxpo.runs.agreement import require_same, shared_by_hosts
from jaxpo.runs.journal import Journal
from jaxpo.runs.logs import Logs, NoLogs, read_lines
from jaxpo.runs.loop import Loop
from jaxpo.runs.procedure import Procedure, State
from jaxpo.runs.progress import Display
from jaxpo.runs.record import FORMAT_VERSION, Arguments, Record, versions
from jaxpo.runs.report import write_report
from jaxpo.runs.rescue import Progress
from jaxpo.runs.resume import restore_newest
from jaxpo.runs.settings import Output
from jaxpo.runs.workload import StepContext, Workload


@dataclasses.dataclass(frozen=True)
class Run:
    """A run folder. Pass it as `model` to train further."""

    path: Path

    def __fspath__(self) -> str:
        return bucket.shown(Path(self.path))

    @property
    def report(self) -> Path:
        return Path(self.path) / folder.REPORT

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """The lines of `metrics.jsonl`."""
        return list(read_lines(Path(self.path) / folder.METRICS))

    @property
    def samples(self) -> list[dict[str, Any]]:
        """The lines of `samples.jsonl`."""
        return list(read_lines(Path(self.path) / folder.SAMPLES))

    @property
    def kept_steps(self) -> list[int]:
        """The steps that have a checkpoint."""
        return checkpoint.saved_steps(Path(self.path))

    def at(self, step: int | Literal["best"]) -> str:
        """The name of one of those, for `evaluate`, `export`, `sample` or a `model`."""
        return f"{os.fspath(self)}@{kept.locate(f'{os.fspath(self)}@{step}').step}"

    def curve(self, name: str) -> dict[int, float]:
        """A metric's value at each step that logged it."""
        return {line["step"]: line[name] for line in self.metrics if name in line}


def run(
    method: Procedure,
    ctx: StepContext,
    path: Path,
    output: Output,
    arguments: Arguments,
    identity: Identity,
    is_in_sweep: bool,
) -> Run:
    """Train into `path`, or carry on from its newest checkpoint. `arguments` and `identity` define the run."""
    setup = ctx.setup
    check_output(output, setup)
    _check_before_loading(setup, path, arguments, identity)
    state, journal = _init(method, ctx, path)
    record = _record(setup, journal, arguments, identity)
    shared = shared_by_hosts(record["arguments"], record["fingerprints"], identity.parts, record["dependencies"])
    require_same(hosts.gather(shared))

    with full_disk_explained(path), deferred_termination() as terminated, contextlib.ExitStack() as held:
        steps, earlier, changed_code = hosts.on_first(lambda: _lock_folder(path, record, identity, held))
        is_new = not steps
        held.enter_context(endpoints.kept_in(path / folder.REPLIES))
        if is_new:
            now = Progress(0, state, {}, journal.sampled_tokens, is_evaluated=False)
        else:
            now = restore_newest(path, steps, state, setup.mesh)
        del state  # whose slots may hold arrays as large as the weights
        display = held.enter_context(contextlib.closing(Display(now.step, setup.steps, ctx.quiet, journal.headlines)))
        has_ended = not is_new and setup.is_last(now.step, now.sampled_tokens)
        if has_ended and (now.is_evaluated or hosts.on_first(lambda: folder.is_finished(path))):
            advice = setup.how_to_continue(now.sampled_tokens)
            display.say(f"{bucket.shown(path)} has already finished its {now.step} steps. {advice}")
        else:
            if not is_new:
                record = hosts.on_first(lambda: changes.carried_over(earlier, record, changed_code, now.step))
            _describe(path, record, setup, is_new)
            hosts.on_first(lambda: checkpoint.make_room(path, (now.state.learner.params, now.state.learner.opt_state)))
            display.say(_summary(record, None if is_new else now.step))
            with _logs(path, record, output, now.log_sizes) as logs:
                loop = Loop(method, ctx, path, output, logs, display, lambda: _note_files(path, record, identity))
                now = loop.train(now, is_new, journal.set_up_metrics, terminated)
        is_finished = setup.is_last(now.step, now.sampled_tokens)
        hosts.on_first(lambda: _finish(path, method, is_finished, is_in_sweep))
        if not is_finished:
            display.say(f"Stopped after saving step {now.step}. Run the same command to resume.")
        display.say(f"Report: {bucket.shown(path.resolve() / folder.REPORT)}")
    return Run(path)


def _check_before_loading(setup: Workload, path: Path, arguments: Arguments, identity: Identity) -> None:
    """Refuse a foreign folder or changed arguments. The other models that a method uses are known only after `init`."""
    if jax.process_count() > 1:
        require_same(hosts.on_each(lambda: shared_by_hosts(arguments, setup.fingerprints(), {}, {})))
    if (earlier := hosts.on_first(lambda: folder.earlier_record(path))) is not None:
        record = _record(setup, Journal(), arguments, identity)
        hosts.on_first(lambda: _check_resumable(path, earlier, record, identity))


def _init(method: Procedure, ctx: StepContext, path: Path) -> tuple[State, Journal]:
    started, journal = time.perf_counter(), Journal()
    resuming = bool(hosts.on_first(lambda: checkpoint.saved_steps(path)))
    state = method.init(ctx.replace(resuming=resuming, journal=journal))
    ctx.setup.check_options_used(journal)
    if journal.set_up_metrics is not None:
        journal.set_up_metrics["set_up_seconds"] = time.perf_counter() - started
        journal.set_up_metrics["sampled_tokens"] = journal.sampled_tokens
    codec.encode(state.slots)  # state that cannot be saved should fail now
    return state, journal


def check_output(output: Output, setup: Workload) -> None:
    if output.eval_every is not None:
        setup.check_can_evaluate()
    if output.wandb is not None:
        wandb.require_wandb()


def _check_resumable(path: Path, earlier: Record, record: Record, identity: Identity) -> list[str]:
    """Returns the parts of the code that have changed, where that is allowed."""
    changes.check_resumable(path, earlier, record)
    if not checkpoint.saved_steps(path):  # it starts again, so nothing of the old code remains
        return []
    changed, arguments = changes.of_code(earlier, identity), record["arguments"]
    is_finished = folder.is_finished(path) and arguments["steps"] == earlier["arguments"]["steps"]
    changes.check_code(path, changed, arguments["accept_changed_code"], is_finished)
    return changed


def _lock_folder(
    path: Path, record: Record, identity: Identity, held: contextlib.ExitStack
) -> tuple[list[int], Any, list[str]]:
    """Lock the folder. Returns the steps that could be resumed from, its record, and the code that has changed."""
    held.enter_context(folder.locked(path))
    earlier = folder.earlier_record(path)
    changed = [] if earlier is None else _check_resumable(path, earlier, record, identity)
    return checkpoint.saved_steps(path), earlier, changed


def _note_files(path: Path, record: Record, identity: Identity) -> None:
    """Before a checkpoint, add the files that the user's code has read since the last, and the caches that it keeps."""
    read = {name: digest for name, digest in (identity.files | record["files"]).items() if not files.is_written(name)}
    caches = sorted({*record["caches"], *identity.caches})
    if (record["files"], record["caches"]) != (read, caches):
        record["files"], record["caches"] = read, caches
        folder.write_record(path, record)


@contextlib.contextmanager
def _logs(path: Path, record: Record, output: Output, sizes: Mapping[str, int]) -> Iterator[Logs | NoLogs]:
    if not hosts.is_first():
        yield NoLogs()
        return
    with wandb.connected(path, record, output) as mirror, contextlib.closing(Logs(path, sizes, mirror)) as logs:
        yield logs


def _finish(path: Path, method: Procedure, is_finished: bool, is_in_sweep: bool) -> None:
    write_report(path, method.reader, is_brief=is_in_sweep)
    if is_finished:
        folder.mark_finished(path, folder.read_record(path)["arguments"]["steps"])
    folder.upload(path)


def _record(setup: Workload, journal: Journal, arguments: Arguments, identity: Identity) -> Record:
    mesh, facts = setup.mesh, setup.facts()
    devices = f"{setup.device_count} of {jax.device_count()} devices ({mesh.devices.flat[0].device_kind})"
    if jax.process_count() > 1:
        devices += f" on {jax.process_count()} hosts"
    return {
        "format_version": FORMAT_VERSION,
        "arguments": json.loads(json.dumps(arguments | setup.defaults())),
        "directory": str(Path.cwd()),
        "fingerprints": setup.fingerprints(),
        "versions": versions(),
        "devices": devices,
        **facts,
        "dependencies": facts["dependencies"] | journal.dependencies,
        "defaulted": ["dtype"] if arguments["dtype"] is None else [],
        "headlines": journal.headlines,
        "measures": journal.measures,
        "identity": identity.parts,
        "files": {},
        "caches": [],
        "changes": [],
    }


def _describe(path: Path, record: Record, setup: Workload, is_new: bool) -> None:
    write_model = setup.description() if is_new else None

    def write() -> None:
        folder.write_record(path, record)
        if write_model is not None:
            # From a start that failed, perhaps with another model.
            shutil.rmtree(path / folder.MODEL, ignore_errors=True)
            (path / folder.MODEL).mkdir()
            write_model(path / folder.MODEL)
        folder.upload(path)

    hosts.on_first(write)
    hosts.on_each(lambda: folder.require_shared(path))


def _summary(record: Record, saved: int | None) -> str:
    arguments = record["arguments"]
    start = "Starting" if saved is None else f"Resuming after step {saved}"
    return (
        f"{start}: {arguments['method']} on {arguments['model']} "
        f"({record['parameters'] / 1e6:.1f}M parameters, {arguments['dtype']}), "
        f"{record['rows']['train']:,} {record.get('row_name', 'rows')}, {record['devices']}"
    )
