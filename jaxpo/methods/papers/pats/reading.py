"""The SFT that comes before PATS, in which the policy learns to read hints."""

import collections
import dataclasses
from collections.abc import Sequence

import numpy as np

from jaxpo import Context, Episode, Method, Metrics, State, Task, data
from jaxpo.errors import require
from jaxpo.methods import demonstrations, sft

from .bank import SHOWN, render
from .evidence import actions
from .refiners import PRINCIPLES, advice, warning


def pats_sft(*, hinted: float = 0.5) -> Method:
    """Imitate an environment's expert, often under hints in the form that PATS shows, which hold for that episode.

    Args:
        hinted: The share of episodes that are shown hints.
    """
    require(0 < hinted <= 1, f"--hinted must be above 0 and at most 1, not {hinted}.")
    method = sft()

    def init(ctx: Context) -> State:
        require(ctx.environment, "pats_sft writes hints from an expert's actions, so it needs an --env.")
        return method.init(ctx)

    def step(state: State, tasks: Sequence[Task], ctx: Context) -> tuple[State, list[Episode], Metrics]:
        rng, episodes = ctx.rng(), demonstrations(tasks, ctx)
        # A warning teaches nothing unless its action is a likely one, so it comes from tasks of the same type.
        taken, prefaces = collections.defaultdict[str, set[str]](set), {}
        for episode in episodes:
            taken[data.task_type(episode.task)].update(actions(episode))
        for episode in episodes:
            if rng.random() < hinted:
                preface = render(hindsight(actions(episode), sorted(taken[data.task_type(episode.task)]), rng))
                length = len(episode.turns[-1].context + episode.turns[-1].ids) - len(episode.turns[0].context)
                if length + len(ctx.prompt_ids(episode.task, preface)) <= ctx.max_length:
                    prefaces[episode.group] = preface
        return method.step(state, tasks, ctx.replace(preface=lambda task: prefaces.get(task.id, "")))

    return dataclasses.replace(method, init=init, step=step)


def hindsight(own: Sequence[str], others: Sequence[str], rng: np.random.Generator) -> list[str]:
    """Some principles, some of an episode's own actions to try, and some that it did not take to avoid."""
    offered = {
        "principle": list(PRINCIPLES.values()),
        "procedure": list(map(advice, dict.fromkeys(own))),
        "mistake": [warning(action) for action in others if action not in own],
    }
    return [
        texts[index]
        for kind, texts in offered.items()
        for index in rng.permutation(len(texts))[: rng.integers(SHOWN[kind] + 1)]
    ]
