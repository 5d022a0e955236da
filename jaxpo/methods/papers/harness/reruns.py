"""Play tasks under patches, paired with their baselines under the default harness."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from jaxpo import Context, Episode, Feedback, Slot, Task, data

from . import hooks
from .language import Patch

_CACHED = 2048


class Trace(NamedTuple):
    """What an episode did under the default harness."""

    reward: float | None
    actions: tuple[str, ...]
    feedback: tuple[Feedback, ...]


class Case(NamedTuple):
    task: Task
    trace: Trace


def under(patches: Sequence[Patch], tasks: Sequence[Task], ctx: Context) -> tuple[list[Task], Context]:
    """Each task, renumbered, as it starts under its patch, and the context that shows their opening hints."""
    started, prefaces = list[Task](), []
    for task, patch in zip(tasks, patches, strict=True):
        held, preface = hooks.begin(patch, data.prompt_text(task.row), task.start)
        started.append(dataclasses.replace(task, id=len(started), start=held))
        length = len(ctx.prompt_ids(task, preface)) if preface else 0
        prefaces.append(preface if length + ctx.sampling.max_new_tokens <= ctx.max_length else "")
    return started, ctx.replace(preface=lambda task: prefaces[task.id])


def is_untouched(patch: Patch, case: Case) -> bool:
    """Whether the agent would read just what it read before. A replay of the trace tells, without a model."""
    held, preface = hooks.begin(patch, data.prompt_text(case.task.row), 0)
    for action, feedback in zip(case.trace.actions, case.trace.feedback, strict=True):
        held, answer = hooks.act(held, action, lambda turn, _: (turn + 1, case.trace.feedback[turn]))
        if answer != feedback or held.action != action:
            return False
    return not preface


@dataclasses.dataclass
class Agent:
    """A task's id must be its row's number, which sets its randomness. `baselines` holds traces by that id."""

    ctx: Context
    score: Slot
    baselines: dict[int, Trace] = dataclasses.field(default_factory=dict)

    def play(self, jobs: Sequence[tuple[Patch, Task]]) -> list[Episode]:
        """Scored episodes. An environment that fails under a patch must not stop the run."""
        episodes = list[Episode]()
        for part, ctx in self.ctx.in_parts(jobs):
            patches, tasks = zip(*part, strict=True)
            started, ctx = under(patches, tasks, ctx.with_episode_ids(task.id for task in tasks))
            played = zip(ctx.replace(may_fail=any(patches)).sample(started), tasks, strict=True)
            episodes += [dataclasses.replace(episode, task=task) for episode, task in played]
        scored = self.score.step(None, episodes, self.ctx)[1] if episodes else []
        return [dataclasses.replace(episode, scored=True) for episode in scored]

    def cases(self, tasks: Sequence[Task]) -> list[Case]:
        """The tasks with their baselines, of which only those that are not cached are played."""
        missing = {task.id: task for task in tasks if task.id not in self.baselines}
        traces = self.baselines | {e.group: trace_of(e) for e in self.play([((), task) for task in missing.values()])}
        self.baselines = dict(list(traces.items())[-_CACHED:])
        return [Case(task, traces[task.id]) for task in tasks]

    def rerun(self, trials: Sequence[tuple[Patch, Case]]) -> list[Episode | None]:
        """None where the patch changes nothing. Equal trials are played once."""
        distinct = {(patch, case.task.id): case for patch, case in trials}
        touched = {key: case for key, case in distinct.items() if not is_untouched(key[0], case)}
        played = dict(
            zip(touched, self.play([(patch, case.task) for (patch, _), case in touched.items()]), strict=True)
        )
        return [played.get((patch, case.task.id)) for patch, case in trials]

    def gains(self, trials: Sequence[tuple[Patch, Sequence[Case]]]) -> list[float]:
        """Each patch's change in the mean reward of its cases. All are rerun together."""
        episodes = iter(self.rerun([(patch, case) for patch, cases in trials for case in cases]))
        return [round(sum(gain(case, next(episodes), cases) for case in cases) / len(cases), 9) for _, cases in trials]


def trace_of(episode: Episode) -> Trace:
    return Trace(episode.reward, tuple(turn.text for turn in episode.turns if turn.feedback), tuple(episode.feedback))


def gain(case: Case, rerun: Episode | None, beside: Sequence[Case]) -> float:
    """A patch must not profit by breaking the environment, so a rerun without a reward counts as the worst, or 0."""
    if rerun is None or case.trace.reward is None:
        return 0.0
    if rerun.reward is None:
        return min(0.0, *(other.trace.reward or 0.0 for other in beside)) - case.trace.reward
    return rerun.reward - case.trace.reward
