"""The one loop that trains, logs, evaluates, saves and resumes any method."""

import contextlib
import dataclasses
import json
import shutil
import threading
import time
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax

from jaxpo import codec, hosts
from jaxpo.errors import full_disk_explained, require
from jaxpo.rollout.episodes import Episode
from jaxpo.signals import deferred_termination
from jaxpo.training import bucket, checkpoint, dashboard, folder, speed
from jaxpo.training.logs import Logs, NoLogs, read_lines
from jaxpo.training.method import Procedure, State
from jaxpo.training.outputs import write_outputs
from jaxpo.training.progress import Display
from jaxpo.training.report import write_report
from jaxpo.training.resume import restore_newest
from jaxpo.training.settings import Output
from jaxpo.training.workload import StepContext, Workload

_LOGGED_EPISODES = 8  # of each training step
_LOGGED_HELD_OUT_EPISODES = 256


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
    method: Procedure,
    ctx: StepContext,
    path: Path,
    output: Output,
    arguments: Mapping[str, Any],
    code: Mapping[str, Any],
) -> Run:
    """Train into `path`, or carry on from its newest checkpoint. `arguments` and `code` identify the run."""
    ctx, resources = ctx.replace(quiet=output.quiet or not hosts.is_first()), ctx.resources
    check_output(output, resources)
    # A foreign folder or changed arguments are refused before any weights load; other models are known only after.
    if jax.process_count() > 1:
        folder.check_same_on_hosts(hosts.on_each(lambda: folder.new_record(arguments, resources.fingerprints())))
    if (earlier := hosts.on_first(lambda: folder.earlier_record(path))) is not None:
        folder.check_resumable(path, earlier, _record(resources, arguments, code))
    started = time.perf_counter()
    state = method.init(ctx.replace(resuming=bool(hosts.on_first(lambda: checkpoint.saved_steps(path)))))
    resources.check_options_used()
    if resources.set_up_metrics is not None:
        ctx.record_set_up({"set_up_seconds": time.perf_counter() - started, "sampled_tokens": resources.sampled_tokens})
    codec.encode(state.slots)
    record = _record(resources, arguments, code)
    folder.check_same_on_hosts(hosts.gather(record))

    with full_disk_explained(path), deferred_termination() as terminated, contextlib.ExitStack() as held:
        saved, log_sizes = None, dict[str, int]()
        if steps := hosts.on_first(lambda: _claim(path, record, held)):
            saved, state, log_sizes = restore_newest(path, steps, state, resources.mesh)
            resources.sampled_tokens = checkpoint.sampled_tokens(path, saved)
        display = held.enter_context(contextlib.closing(Display(saved or 0, resources.steps, ctx.quiet)))
        if _is_last(saved, resources):
            display.say(f"{bucket.shown(path)} has already finished its {saved} steps. {resources.how_to_continue}")
        else:
            _describe(path, record, resources, is_new=saved is None)
            hosts.on_first(lambda: checkpoint.make_room(path, (state.learner.params, state.learner.opt_state)))
            display.say(_summary(record, saved))
            with _logs(path, record, output, log_sizes) as logs:
                saved = _train(method, state, ctx, saved, path, output, logs, display, terminated)
        hosts.on_first(lambda: _finish(path, _is_last(saved, resources)))
        if not _is_last(saved, resources):
            display.say(f"Stopped after saving step {saved}. Run the same command to resume.")
        display.say(f"Report: {bucket.shown(path.resolve() / folder.REPORT)}")
    return Run(path)


def check_output(output: Output, resources: Workload) -> None:
    if output.eval_every is not None:
        resources.check_can_evaluate()
    if output.wandb is not None:
        dashboard.require_wandb()


def _is_last(step: int | None, resources: Workload) -> bool:
    return step == resources.steps or (bool(step) and resources.is_spent)


def _claim(path: Path, record: Mapping[str, Any], held: contextlib.ExitStack) -> list[int]:
    """Lock the folder, and return the steps that could be resumed from."""
    held.enter_context(folder.locked(path))
    if (earlier := folder.earlier_record(path)) is not None:
        folder.check_resumable(path, earlier, record)
        folder.warn_of_changes(earlier, record)
    return checkpoint.saved_steps(path)


@contextlib.contextmanager
def _logs(path: Path, record: Mapping[str, Any], output: Output, sizes: Mapping[str, int]) -> Iterator[Logs | NoLogs]:
    if not hosts.is_first():
        yield NoLogs()
        return
    with dashboard.connected(path, record, output) as mirror, contextlib.closing(Logs(path, sizes, mirror)) as logs:
        yield logs


def _finish(path: Path, is_finished: bool) -> None:
    write_report(path)
    if is_finished:
        folder.mark_finished(path, folder.read_record(path)["arguments"]["steps"])
    folder.upload(path)


def _train(
    method: Procedure,
    state: State,
    ctx: StepContext,
    saved: int | None,
    path: Path,
    output: Output,
    logs: Logs | NoLogs,
    display: Display,
    terminated: threading.Event,
) -> int:
    """Returns the last step that was saved."""
    steps, data = ctx.resources.steps, ctx.resources.held_out()

    def evaluate(step: int, *roles: str) -> None:
        for role in (role for role in roles if role in data):
            display.doing(f"evaluating on {len(data[role])} tasks")
            now = ctx.at(step, evaluating=True)
            episodes, metrics = method.evaluate(state, data[role], now)
            metrics = {f"{role}/{name}": value for name, value in metrics.items()}
            logs.metrics(step, metrics)
            logs.samples(step, role, episodes[:_LOGGED_HELD_OUT_EPISODES])
            logs.events(step, ({"split": role, **event} for event in now.events))
            display.evaluated(step, metrics)

    def save(step: int) -> None:
        if method.outputs is not None and _is_last(step, ctx.resources):
            write_outputs(path, method.outputs(state, ctx.at(step, evaluating=True)))
        log_sizes = logs.sync()
        hosts.on_first(lambda: folder.upload(path))
        checkpoint.save(path, step, *state, log_sizes, output.keep_checkpoints, ctx.resources.sampled_tokens)
        hosts.on_first((path / folder.CHECKPOINTED).touch)

    if saved is None:
        if (set_up := ctx.resources.set_up_metrics) is not None:
            logs.metrics(0, set_up)
        evaluate(0, "eval", "test")
        if steps == 0 or set_up is not None:
            save(0)
    display.doing("compiling")
    first = (saved or 0) + 1
    for step in range(first, steps + 1):
        is_traced = output.profile and hosts.is_first() and step == min(first + 1, steps)
        with speed.traced(path, step) if is_traced else contextlib.nullcontext():
            now, stopwatch = ctx.at(step), speed.Stopwatch(ctx.resources)
            state, episodes, metrics = method.step(state, now.tasks, now)
            jax.block_until_ready(state.learner)
            metrics = metrics | stopwatch.read(episodes)
        logs.metrics(step, metrics)
        logs.samples(step, "train", [episode for episode in episodes[:_LOGGED_EPISODES] if episode.scored])
        logs.events(step, now.events)
        display.stepped(step, metrics)
        if step == first:
            codec.encode(state.slots)  # state that cannot be saved should fail now, not at the first checkpoint

        # Evaluation comes first, so that a checkpoint implies that every line up to its step is in the logs.
        if is_last := _is_last(step, ctx.resources):
            evaluate(step, "eval", "test")
        elif step in ctx.resources.milestones or (output.eval_every and step % output.eval_every == 0):
            evaluate(step, "eval")
        stops = _agree(step, episodes, terminated) or is_last
        if stops or step % output.save_every == 0:
            save(step)
        if stops:
            return step
    return steps


def _agree(step: int, episodes: Sequence[Episode], terminated: threading.Event) -> bool:
    """Whether any host was asked to stop. Before anything is saved, check that all have trained on the same."""
    seen = repr([(e.id, e.group, e.length, e.reward, e.excluded) for e in episodes]) if jax.process_count() > 1 else ""
    asked, digests = zip(*hosts.gather((terminated.is_set(), zlib.crc32(seen.encode()))), strict=True)
    require(
        len(set(digests)) == 1,
        f"The hosts had different episodes or rewards at step {step}. Every host runs each slot, so a slot must take "
        "its randomness from ctx.key, and leave calls to outside services to a --reward.",
    )
    if any(asked):
        terminated.set()
    return any(asked)


def _record(resources: Workload, arguments: Mapping[str, Any], code: Mapping[str, Any]) -> dict[str, Any]:
    mesh, facts = resources.mesh, resources.facts()
    resolved = {"dtype": resources.dtype, "mesh": ",".join(f"{axis}={size}" for axis, size in mesh.shape.items())}
    return folder.new_record(
        {**arguments, **resolved},
        resources.fingerprints(),
        dependencies=dict(resources.dependencies),
        code={**code, **resources.code},
        devices=f"{mesh.size} of {jax.device_count()} devices ({mesh.devices.flat[0].device_kind})"
        + f" on {jax.process_count()} hosts" * (jax.process_count() > 1),
        **facts,
    )


def _describe(path: Path, record: Mapping[str, Any], resources: Workload, is_new: bool) -> None:
    write_model = resources.description() if is_new else None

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
