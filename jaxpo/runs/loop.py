"""The one loop that trains, logs, evaluates and saves any method."""

import contextlib
import dataclasses
import json
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxpo import codec
from jaxpo.data.store import Store
from jaxpo.devices import hosts
from jaxpo.devices.signals import SAVING
from jaxpo.errors import InputError
from jaxpo.metrics.episodes import rewards_by_group
from jaxpo.metrics.sets import over_sets
from jaxpo.rollout.episodes import Episode
from jaxpo.runs import checkpoint, folder, kept, lease, samples, speed
from jaxpo.runs.agreement import sync_hosts
from jaxpo.runs.journal import Journal
from jaxpo.runs.logs import Logs, NoLogs
from jaxpo.runs.outputs import write_outputs
from jaxpo.runs.procedure import Metrics, Procedure
from jaxpo.runs.progress import Display
from jaxpo.runs.rescue import Progress, Rescue
from jaxpo.runs.settings import Output
from jaxpo.runs.workload import TRAINED, StepContext
from jaxpo.usercode import describe_failure, name_of

_LOGGED_HELD_OUT_EPISODES = 256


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
    _merits: dict[int, float] = dataclasses.field(default_factory=dict)  # by --best-by, of the steps that were kept
    _latest: Metrics = dataclasses.field(default_factory=dict)  # of the present step, and of its evaluation

    def train(
        self, start: Progress, is_new: bool, set_up_metrics: Mapping[str, float] | None, terminated: threading.Event
    ) -> Progress:
        """Returns where it stopped, which has been saved."""
        setup, rescue, now = self.ctx.setup, Rescue(self._save), start
        if (goal := self.output.best_by) is not None:
            self._merits = dict(hosts.on_first(lambda: kept.merits_of_saved(self.path, goal)))
        with rescue.standing_by(self._before_exit):
            if is_new and set_up_metrics is not None:
                self.logs.metrics(0, set_up_metrics)
                rescue.reached(self._logged(now, is_evaluated=False))
            if not now.is_evaluated:
                now = self._evaluate(now)
                if is_new and (setup.steps == 0 or set_up_metrics is not None or self._best == 0):
                    rescue.save(now)
                hosts.on_first(self.before_saving)
            self.display.doing("compiling")
            while not self._is_last(now):
                is_traced = self.output.profile and now.step + 1 == min(start.step + 2, setup.steps)
                now, episodes = self._step(now, is_traced and hosts.is_first(), rescue)
                if now.step == start.step + 1:
                    codec.encode(now.state.slots)  # state that cannot be saved should fail before the first checkpoint
                if not now.is_evaluated:
                    now = self._evaluate(now)
                    with SAVING:
                        rescue.reached(now)
                is_stopped = sync_hosts(now.step, episodes, terminated) | self._is_stopped_by_callback(now.step)
                is_due = self._is_last(now) or now.step % self.output.save_every == 0 or now.step == self._best
                if is_stopped or is_due:
                    rescue.save(now)
                if is_stopped:
                    break
        return now

    def _step(self, before: Progress, is_traced: bool, rescue: Rescue) -> tuple[Progress, list[Episode]]:
        step, journal = before.step + 1, Journal(before.sampled_tokens, before_update=rescue.wait)
        if not self.method.waits_before_update:
            rescue.wait()
        ctx = self.ctx.at(step).replace(journal=journal)
        with speed.traced(self.path, step) if is_traced else contextlib.nullcontext():
            stopwatch = speed.Stopwatch(ctx.setup)
            state, episodes, metrics = self.method.step(before.state, ctx.tasks, ctx)
            jax.block_until_ready(state.learner)
            metrics = metrics | stopwatch.read(episodes)
        if journal.sampled_tokens > before.sampled_tokens:
            metrics["sampled_tokens"] = journal.sampled_tokens - before.sampled_tokens
        now = dataclasses.replace(before, step=step, state=state, sampled_tokens=journal.sampled_tokens)
        with SAVING:
            self.logs.metrics(step, metrics)
            self.logs.samples(
                step, "train", samples.training_lines(step, episodes, journal.batch, ctx.setup.token_texts)
            )
            self.logs.events(step, journal.events)
            now = self._logged(now, is_evaluated=not self._roles_due(now))
            rescue.reached(now)
        self._latest = dict(metrics)
        self.display.stepped(step, metrics)
        if journal.failure is not None:
            raise journal.failure
        return now, episodes

    @property
    def _best(self) -> int | None:
        return max(self._merits, key=self._merits.__getitem__, default=None)

    def _is_stopped_by_callback(self, step: int) -> bool:
        """It is called on the first host alone."""
        if (callback := self.output.callback) is None:
            return False

        def call() -> bool:
            try:
                result = callback(step, {name: float(value) for name, value in self._latest.items()})
            except Exception as error:
                raise InputError(f"The callback {name_of(callback)} failed: {describe_failure(error)}") from error
            return getattr(result, "dtype", type(result)) == np.dtype(bool) and bool(result)

        return hosts.on_first(call)

    def _is_last(self, now: Progress) -> bool:
        return self.ctx.setup.is_last(now.step, now.sampled_tokens)

    def _roles_due(self, now: Progress) -> tuple[str, ...]:
        every = self.output.eval_every
        if now.step == 0 or self._is_last(now):
            return "eval", "test"
        if now.step in self.ctx.setup.milestones or (every and now.step % every == 0):
            return ("eval",)
        return ()

    def _evaluate(self, now: Progress) -> Progress:
        """After the last step, also write what the method leaves."""
        row_rewards: dict[str, dict[str, list[float]]] = {}
        for role, tasks in self.ctx.setup.held_out().items():
            if role.removeprefix(TRAINED) not in self._roles_due(now):
                continue
            self.display.doing(f"evaluating on {len(tasks)} tasks")
            by_name, lines, events = {}, list[dict[str, Any]](), []
            sets = tasks.by_source() if isinstance(tasks, Store) and tasks.sources else {"": tasks}
            for name, own in sets.items():
                ctx = self._evaluating(now)
                episodes, by_name[name] = self.method.evaluate(now.state, own, ctx)
                lines += map(samples.sample_line, episodes[: _LOGGED_HELD_OUT_EPISODES // len(sets)])
                events += ctx.journal.events
                of_episodes = [sum(own) / len(own) for own in rewards_by_group(episodes)]
                row_rewards.setdefault(role, {})[name] = of_episodes or ctx.journal.row_rewards
            found = by_name[""] if "" in by_name else over_sets(by_name)
            metrics = {f"{role}/{name}": value for name, value in found.items()}
            with SAVING:
                self.logs.metrics(now.step, metrics)
                self.logs.samples(now.step, role, lines)
                self.logs.events(now.step, ({"split": role, **event} for event in events))
            self.display.evaluated(now.step, metrics)
            self._latest |= metrics
            if role.removeprefix(TRAINED) == "eval":
                self._note_merit(now.step, metrics)
        if self._is_last(now) and any(own for sets in row_rewards.values() for own in sets.values()):
            hosts.on_first(lambda: folder.write_atomically(self.path / folder.ROW_REWARDS, json.dumps(row_rewards)))
        if self.method.outputs is not None and self._is_last(now):
            write_outputs(self.path, self.method.outputs(now.state, self._evaluating(now)))
        return self._logged(now, is_evaluated=True)

    def _note_merit(self, step: int, metrics: Metrics) -> None:
        if (goal := self.output.best_by) is not None:
            if step == 0:
                kept.require_logged(goal, metrics)
            if (merit := hosts.on_first(lambda: kept.merit(goal, metrics))) is not None:
                self._merits[step] = merit

    def _evaluating(self, now: Progress) -> StepContext:
        return self.ctx.at(now.step, evaluating=True).replace(journal=Journal(now.sampled_tokens))

    def _logged(self, now: Progress, is_evaluated: bool) -> Progress:
        return dataclasses.replace(now, log_sizes=self.logs.sizes(), is_evaluated=is_evaluated)

    def _save(self, progress: Progress) -> Callable[[], None]:
        self.logs.sync()
        hosts.on_first(self.before_saving)
        hosts.on_first(lambda: folder.upload(self.path))
        return checkpoint.save(
            self.path,
            progress.step,
            *progress.state,
            log_sizes=dict(progress.log_sizes),
            keep=self.output.keep_checkpoints,
            sampled=progress.sampled_tokens,
            is_evaluated=progress.is_evaluated,
            afterwards=(self.path / folder.CHECKPOINTED).touch,
            best=self._best,
        )

    def _before_exit(self) -> None:
        self.display.close()
        lease.release(self.path)
