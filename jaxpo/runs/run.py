"""Start or resume a run of any method: check its folder, restore it, train, and write its report."""

import contextlib
import dataclasses
import functools
import json
import shutil
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax

from jaxpo import codec
from jaxpo.devices import hosts
from jaxpo.devices.signals import deferred_termination
from jaxpo.errors import full_disk_explained
from jaxpo.identity import files
from jaxpo.identity.parts import Identity
from jaxpo.runs import bucket, changes, checkpoint, folder, wandb
from jaxpo.runs.logs import Logs, NoLogs, read_lines
from jaxpo.runs.loop import Loop, is_last
from jaxpo.runs.procedure import Procedure
from jaxpo.runs.progress import Display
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

    def curve(self, name: str) -> dict[int, float]:
        """A metric's value at each step that logged it."""
        return {line["step"]: line[name] for line in self.metrics if name in line}


def run(
    method: Procedure, ctx: StepContext, path: Path, output: Output, arguments: Mapping[str, Any], identity: Identity
) -> Run:
    """Train into `path`, or carry on from its newest checkpoint. `arguments` and `identity` define the run."""
    ctx, setup = ctx.replace(quiet=output.quiet or not hosts.is_first()), ctx.setup
    check_output(output, setup)
    # A foreign folder or changed arguments are refused before any weights load; other models are known only after.
    if jax.process_count() > 1:
        folder.check_same_on_hosts(hosts.on_each(lambda: folder.new_record(arguments, setup.fingerprints())))
    if (earlier := hosts.on_first(lambda: folder.earlier_record(path))) is not None:
        record = _record(setup, arguments, identity)
        hosts.on_first(functools.partial(_check_resumable, path, earlier, record, identity))
    started = time.perf_counter()
    state = method.init(ctx.replace(resuming=bool(hosts.on_first(lambda: checkpoint.saved_steps(path)))))
    setup.check_options_used()
    if setup.set_up_metrics is not None:
        ctx.record_set_up(
            {"set_up_seconds": time.perf_counter() - started, "sampled_tokens": setup.usage.sampled_tokens}
        )
    codec.encode(state.slots)
    record = _record(setup, arguments, identity)
    folder.check_same_on_hosts(hosts.gather(record))

    with full_disk_explained(path), deferred_termination() as terminated, contextlib.ExitStack() as held:
        start = Progress(0, state, {}, setup.usage.sampled_tokens, is_evaluated=False)
        saved, (steps, earlier, changed_code) = None, hosts.on_first(lambda: _lock_folder(path, record, identity, held))
        if steps:
            saved, state, log_sizes = restore_newest(path, steps, state, setup.mesh)
            setup.usage.sampled_tokens = checkpoint.sampled_tokens(path, saved)
            start = Progress(saved, state, log_sizes, setup.usage.sampled_tokens, checkpoint.is_evaluated(path, saved))
        display = held.enter_context(contextlib.closing(Display(saved or 0, setup.steps, ctx.quiet, setup.headlines)))
        if is_last(saved, setup) and (start.is_evaluated or hosts.on_first(lambda: folder.is_finished(path))):
            display.say(f"{bucket.shown(path)} has already finished its {saved} steps. {setup.how_to_continue}")
        else:
            if saved is not None:
                record |= hosts.on_first(lambda: changes.carried_over(earlier, record, changed_code, start.step))
            _describe(path, record, setup, is_new=saved is None)
            hosts.on_first(lambda: checkpoint.make_room(path, (state.learner.params, state.learner.opt_state)))
            display.say(_summary(record, saved))
            with _logs(path, record, output, start.log_sizes) as logs:
                loop = Loop(method, ctx, path, output, logs, display, lambda: _note_files(path, record, identity))
                saved = loop.train(start, saved is None, terminated)
        hosts.on_first(lambda: _finish(path, is_last(saved, setup)))
        if not is_last(saved, setup):
            display.say(f"Stopped after saving step {saved}. Run the same command to resume.")
        display.say(f"Report: {bucket.shown(path.resolve() / folder.REPORT)}")
    return Run(path)


def check_output(output: Output, setup: Workload) -> None:
    if output.eval_every is not None:
        setup.check_can_evaluate()
    if output.wandb is not None:
        wandb.require_wandb()


def _check_resumable(
    path: Path, earlier: Mapping[str, Any], record: Mapping[str, Any], identity: Identity
) -> list[str]:
    """Returns the parts of the code that have changed, where that is allowed."""
    folder.check_resumable(path, earlier, record)
    if not checkpoint.saved_steps(path):  # it starts again, so nothing of the old code remains
        return []
    changed, arguments = changes.of_code(earlier, identity), record["arguments"]
    is_finished = folder.is_finished(path) and arguments["steps"] == earlier["arguments"]["steps"]
    changes.check_code(path, changed, arguments["accept_changed_code"], is_finished)
    return changed


def _lock_folder(
    path: Path, record: Mapping[str, Any], identity: Identity, held: contextlib.ExitStack
) -> tuple[list[int], Any, list[str]]:
    """Lock the folder. Returns the steps that could be resumed from, its record, and the code that has changed."""
    held.enter_context(folder.locked(path))
    earlier = folder.earlier_record(path)
    changed = [] if earlier is None else _check_resumable(path, earlier, record, identity)
    return checkpoint.saved_steps(path), earlier, changed


def _note_files(path: Path, record: dict[str, Any], identity: Identity) -> None:
    """Before a checkpoint, add the files that the user's code has read since the last, and the caches that it keeps."""
    read = {name: digest for name, digest in (identity.files | record["files"]).items() if not files.is_written(name)}
    noted = {"files": read, "caches": sorted({*record["caches"], *identity.caches})}
    if any(record[name] != value for name, value in noted.items()):
        record |= noted
        folder.write_atomically(path / folder.CONFIG, json.dumps(record, indent=2))


@contextlib.contextmanager
def _logs(path: Path, record: Mapping[str, Any], output: Output, sizes: Mapping[str, int]) -> Iterator[Logs | NoLogs]:
    if not hosts.is_first():
        yield NoLogs()
        return
    with wandb.connected(path, record, output) as mirror, contextlib.closing(Logs(path, sizes, mirror)) as logs:
        yield logs


def _finish(path: Path, is_finished: bool) -> None:
    write_report(path)
    if is_finished:
        folder.mark_finished(path, folder.read_record(path)["arguments"]["steps"])
    folder.upload(path)


def _record(setup: Workload, arguments: Mapping[str, Any], identity: Identity) -> dict[str, Any]:
    mesh, facts = setup.mesh, setup.facts()
    devices = f"{mesh.size} of {jax.device_count()} devices ({mesh.devices.flat[0].device_kind})"
    if jax.process_count() > 1:
        devices += f" on {jax.process_count()} hosts"
    return folder.new_record(
        {**arguments, **setup.defaults()},
        setup.fingerprints(),
        dependencies=dict(setup.dependencies),
        identity=identity.parts,
        files={},
        caches=[],
        changes=[],
        measures=setup.measures,
        headlines=setup.headlines,
        defaulted=["dtype"] if arguments["dtype"] is None else [],
        devices=devices,
        **facts,
    )


def _describe(path: Path, record: Mapping[str, Any], setup: Workload, is_new: bool) -> None:
    write_model = setup.description() if is_new else None

    def write() -> None:
        folder.write_atomically(path / folder.CONFIG, json.dumps(record, indent=2))
        if write_model is not None:
            # From a start that failed, perhaps with another model.
            shutil.rmtree(path / folder.MODEL, ignore_errors=True)
            (path / folder.MODEL).mkdir()
            write_model(path / folder.MODEL)
        folder.upload(path)

    hosts.on_first(write)
    hosts.on_each(lambda: folder.require_shared(path))


def _summary(record: Mapping[str, Any], saved: int | None) -> str:
    arguments = record["arguments"]
    start = "Starting" if saved is None else f"Resuming after step {saved}"
    return (
        f"{start}: {arguments['method']} on {arguments['model']} "
        f"({record['parameters'] / 1e6:.1f}M parameters, {arguments['dtype']}), "
        f"{record['rows']['train']:,} {record.get('row_name', 'rows')}, {record['devices']}"
    )
