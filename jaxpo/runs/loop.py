"""The one loop that trains, logs, evaluates and saves any method."""

import contextlib
import dataclasses
import threading
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path

import jax

from jaxpo import codec
from jaxpo.devices import hosts
from jaxpo.devices.signals import SAVING
from jaxpo.errors import require
from jaxpo.rollout.episodes import Episode
from jaxpo.runs import checkpoint, folder, lease, speed
from jaxpo.runs.logs import Logs, NoLogs
from jaxpo.runs.outputs import write_outputs
from jaxpo.runs.procedure import Procedure, State
from jaxpo.runs.progress import Display
from jaxpo.runs.rescue import Progress, Rescue
from jaxpo.runs.settings import Output
from jaxpo.runs.workload import TRAINED, StepContext, Workload

_LOGGED_EPISODES = 8  # of each training step
_LOGGED_HELD_OUT_EPISODES = 256


def is_last(step: int | None, setup: Workload) -> bool:
    return step == setup.steps or (bool(step) and setup.is_spent)


@dataclasses.dataclass
class Loop:
    """`before_saving` is called on the first host."""

    method: Procedure
    ctx: StepContext
    path: Path
    output: Output
    logs: Logs | NoLogs
    display: Display
    before_saving: Callable[[], None]

    def train(self, start: Progress, is_new: bool, terminated: threading.Event) -> int:
        """Returns the last step that was saved."""
        setup, rescue, state = self.ctx.setup, Rescue(self._save), start.state
        with rescue.standing_by(self._before_exit):
            if is_new and setup.set_up_metrics is not None:
                self.logs.metrics(0, setup.set_up_metrics)
                rescue.reached(self._progress(0, state, is_evaluated=False))
            if not start.is_evaluated:
                self._evaluate(start.step, state)
                if is_new and (setup.steps == 0 or setup.set_up_metrics is not None):
                    rescue.save(self._progress(0, state))
                hosts.on_first(self.before_saving)
            if is_last(start.step, setup):
                return start.step
            self.display.doing("compiling")
            for step in range(start.step + 1, setup.steps + 1):
                is_traced = self.output.profile and hosts.is_first() and step == min(start.step + 2, setup.steps)
                state, episodes = self._step(step, state, is_traced, rescue)
                if step == start.step + 1:
                    codec.encode(state.slots)  # state that cannot be saved should fail now, not at the first checkpoint
                if self._roles_due(step):
                    self._evaluate(step, state)
                    with SAVING:
                        rescue.reached(self._progress(step, state))
                stops = _sync_hosts(step, episodes, terminated) or is_last(step, setup)
                if stops or step % self.output.save_every == 0:
                    rescue.save(self._progress(step, state))
                if stops:
                    return step
        return setup.steps

    def _step(self, step: int, state: State, is_traced: bool, rescue: Rescue) -> tuple[State, list[Episode]]:
        with speed.traced(self.path, step) if is_traced else contextlib.nullcontext():
            now, stopwatch = self.ctx.at(step), speed.Stopwatch(self.ctx.setup)
            state, episodes, metrics = self.method.step(state, now.tasks, now)
            jax.block_until_ready(state.learner)
            metrics = metrics | stopwatch.read(episodes)
        with SAVING:
            self.logs.metrics(step, metrics)
            self.logs.samples(step, "train", [episode for episode in episodes[:_LOGGED_EPISODES] if episode.scored])
            self.logs.events(step, now.events)
            rescue.reached(self._progress(step, state, is_evaluated=not self._roles_due(step)))
        self.display.stepped(step, metrics)
        return state, episodes

    def _roles_due(self, step: int) -> tuple[str, ...]:
        setup, every = self.ctx.setup, self.output.eval_every
        if step == 0 or is_last(step, setup):
            return "eval", "test"
        return ("eval",) if step in setup.milestones or (every and step % every == 0) else ()

    def _evaluate(self, step: int, state: State) -> None:
        """After the last step, also write what the method leaves."""
        data = self.ctx.setup.held_out()
        for role in (role for role in data if role.removeprefix(TRAINED) in self._roles_due(step)):
            self.display.doing(f"evaluating on {len(data[role])} tasks")
            now = self.ctx.at(step, evaluating=True)
            episodes, metrics = self.method.evaluate(state, data[role], now)
            metrics = {f"{role}/{name}": value for name, value in metrics.items()}
            with SAVING:
                self.logs.metrics(step, metrics)
                self.logs.samples(step, role, episodes[:_LOGGED_HELD_OUT_EPISODES])
                self.logs.events(step, ({"split": role, **event} for event in now.events))
            self.display.evaluated(step, metrics)
        if self.method.outputs is not None and is_last(step, self.ctx.setup):
            write_outputs(self.path, self.method.outputs(state, self.ctx.at(step, evaluating=True)))

    def _progress(self, step: int, state: State, is_evaluated: bool = True) -> Progress:
        return Progress(step, state, self.logs.sizes(), self.ctx.setup.usage.sampled_tokens, is_evaluated)

    def _save(self, progress: Progress) -> None:
        self.logs.sync()
        hosts.on_first(self.before_saving)
        hosts.on_first(lambda: folder.upload(self.path))
        step, state, sizes, keep = progress.step, progress.state, dict(progress.log_sizes), self.output.keep_checkpoints
        checkpoint.save(self.path, step, *state, sizes, keep, progress.sampled_tokens, progress.is_evaluated)
        hosts.on_first((self.path / folder.CHECKPOINTED).touch)

    def _before_exit(self) -> None:
        self.display.close()
        lease.release(self.path)


def _sync_hosts(step: int, episodes: Sequence[Episode], terminated: threading.Event) -> bool:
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
