"""The one loop that trains, logs, evaluates and saves any method."""

import contextlib
import dataclasses
import threading
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path

import jax

from jaxpo import codec, hosts
from jaxpo.errors import require
from jaxpo.rollout.episodes import Episode
from jaxpo.signals import SAVING
from jaxpo.training import checkpoint, folder, lease, speed
from jaxpo.training.logs import Logs, NoLogs
from jaxpo.training.method import Procedure, State
from jaxpo.training.outputs import write_outputs
from jaxpo.training.progress import Display
from jaxpo.training.rescue import Progress, Rescue
from jaxpo.training.settings import Output
from jaxpo.training.workload import TRAINED, StepContext, Workload

_LOGGED_EPISODES = 8  # of each training step
_LOGGED_HELD_OUT_EPISODES = 256


def is_last(step: int | None, resources: Workload) -> bool:
    return step == resources.steps or (bool(step) and resources.is_spent)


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
        resources, rescue, state = self.ctx.resources, Rescue(self._save), start.state
        with rescue.standing_by(self._before_exit):
            if is_new and resources.set_up_metrics is not None:
                self.logs.metrics(0, resources.set_up_metrics)
                rescue.reached(self._progress(0, state, is_evaluated=False))
            if not start.is_evaluated:
                self._evaluate(start.step, state)
                if is_new and (resources.steps == 0 or resources.set_up_metrics is not None):
                    rescue.save(self._progress(0, state))
                hosts.on_first(self.before_saving)
            if is_last(start.step, resources):
                return start.step
            self.display.doing("compiling")
            for step in range(start.step + 1, resources.steps + 1):
                is_traced = self.output.profile and hosts.is_first() and step == min(start.step + 2, resources.steps)
                state, episodes = self._step(step, state, is_traced, rescue)
                if step == start.step + 1:
                    codec.encode(state.slots)  # state that cannot be saved should fail now, not at the first checkpoint
                if self._roles_due(step):
                    self._evaluate(step, state)
                    with SAVING:
                        rescue.reached(self._progress(step, state))
                stops = _agree(step, episodes, terminated) or is_last(step, resources)
                if stops or step % self.output.save_every == 0:
                    rescue.save(self._progress(step, state))
                if stops:
                    return step
        return resources.steps

    def _step(self, step: int, state: State, is_traced: bool, rescue: Rescue) -> tuple[State, list[Episode]]:
        with speed.traced(self.path, step) if is_traced else contextlib.nullcontext():
            now, stopwatch = self.ctx.at(step), speed.Stopwatch(self.ctx.resources)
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
        resources, every = self.ctx.resources, self.output.eval_every
        if step == 0 or is_last(step, resources):
            return "eval", "test"
        return ("eval",) if step in resources.milestones or (every and step % every == 0) else ()

    def _evaluate(self, step: int, state: State) -> None:
        """After the last step, also write what the method leaves."""
        data = self.ctx.resources.held_out()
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
        if self.method.outputs is not None and is_last(step, self.ctx.resources):
            write_outputs(self.path, self.method.outputs(state, self.ctx.at(step, evaluating=True)))

    def _progress(self, step: int, state: State, is_evaluated: bool = True) -> Progress:
        return Progress(step, state, self.logs.sizes(), self.ctx.resources.sampled_tokens, is_evaluated)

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
