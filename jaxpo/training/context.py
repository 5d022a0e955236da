"""What a slot can reach during a step."""

from __future__ import annotations

import dataclasses
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxpo import meter
from jaxpo.data.order import tasks_for_step
from jaxpo.data.sources import Task
from jaxpo.data.tokenizers import Tokenizer
from jaxpo.errors import require
from jaxpo.models.decoder import Model
from jaxpo.rollout.actor import PolicyActor
from jaxpo.rollout.episodes import Episode
from jaxpo.rollout.generate import Sampling
from jaxpo.rollout.play import Position, branch_point, play
from jaxpo.training import language, memory
from jaxpo.training.batch import Batch
from jaxpo.training.origin import Head
from jaxpo.training.resources import Resources
from jaxpo.training.settings import require_few_enough
from jaxpo.training.step import Learner
from jaxpo.training.workload import EVALUATION, SAMPLING, StepContext

if TYPE_CHECKING:
    from jaxtyping import Float


def _no_score(episodes: Sequence[Episode]) -> list[Episode]:
    require(False, "ctx.score works only in the collect, credit and update slots of an online method.")
    return list(episodes)


@dataclasses.dataclass(frozen=True)
class Context(StepContext):
    """Handed to every slot. All of its randomness follows from the seed and the step.

    Attributes:
        learner: The current weights and optimizer state; None during `init`.
        sampling: The method's sampling settings.
        score: The method's score slot as a function of episodes. It scores an episode only once.
        columns: The columns that the method's slots say they add.
        scored: The episodes that have been scored so far in this step, with any that a filter has dropped since.
        is_online: Whether the method trains on its own samples.
        main_term_only: Asks an update to train on the first term of its objective alone.
        preface: Gives text to show before a task's prompt when it is sampled. Rewards never see it.
        may_fail: Whether the run goes on even if the environment fails in most of the next episodes.
        replays: Whether a wrapper trains on batches again in later steps.
        pads: Whether the number of tasks varies from call to call, so that batches should keep to a few shapes.
    """

    resources: Resources
    learner: Learner | None = None
    sampling: Sampling = dataclasses.field(default_factory=Sampling)
    score: Callable[[Sequence[Episode]], list[Episode]] = _no_score
    columns: tuple[str, ...] = ()
    scored: tuple[Episode, ...] = ()
    is_online: bool = False
    main_term_only: bool = False
    preface: Callable[[Task], str] = lambda task: ""
    may_fail: bool = False
    replays: bool = False
    pads: bool = False
    _episode_count: Iterator[int] = dataclasses.field(default_factory=itertools.count)

    def with_params(self, params: Any) -> Context:
        """The same step with these weights as the policy's, for a loop that updates them itself."""
        like = self.resources.architecture.abstract_params()
        placed = jax.tree.map(lambda array, leaf: jax.device_put(array, leaf.sharding), params, like)
        return self.replace(learner=Learner(placed, None))

    @property
    def data(self) -> Sequence[Task]:
        """Every training row."""
        return self.resources.data["train"]

    @property
    def tasks(self) -> list[Task]:
        """The batch of this step."""
        return self.more_tasks(0)

    def more_tasks(self, number: int) -> list[Task]:
        """Further batches for this step, numbered from 1. Each number goes through the data in its own order."""
        require(self.step >= 1, "Steps count from 1: use ctx.at(step).tasks.")
        size, seed = self.resources.training.batch_size, self.resources.inputs.seed
        return tasks_for_step(self.data, size, seed, self.step, number)

    @property
    def tokenizer(self) -> Tokenizer:
        return self.resources.origin.tokenizer

    @property
    def models(self) -> Mapping[str, Model]:
        """`policy`, the current weights, and `ref`, the starting ones, which load when first used."""
        return _Models(self)

    def frozen(self, model: str, head: Head | None = None) -> Context:
        """This step for another model, read-only and with its own tokenizer: a teacher, a judge or an encoder.

        Call it in `init` first. A wrong name then fails early, and a resume notices if the model has changed.
        """
        return self.replace(resources=self.resources.other(os.fspath(model), head), learner=None)

    def with_draws(self, draws: Iterable[int]) -> Context:
        """The next episodes take their randomness from these numbers, whatever the step, so that a rerun is paired."""
        return self.replace(step=0, _episode_count=iter(draws))

    def next_episode_id(self) -> tuple[int, int]:
        # Every evaluation uses the same ids, and so the same randomness.
        return (0 if self.evaluating else self.step, next(self._episode_count))

    def sample(self, tasks: Sequence[Task], n: int = 1, *, model: str = "policy", **changes: Any) -> list[Episode]:
        """`n` new episodes for each task, in order.

        `changes` replace fields of the method's `Sampling`. The temperature may be a list, with one for each task.
        """
        require_few_enough(len(tasks) * n, f"Sampling {n} for each of {len(tasks)} tasks")
        starts = [self.resources.opening(task, self.preface(task)) for task in tasks]
        return self._play(starts, n, model, changes)

    def branch(self, points: Sequence[tuple[Episode, int, int]], n: int = 1, **changes: Any) -> list[Episode]:
        """`n` new episodes for each `(episode, turn, token)`, which share all that came before that token."""
        starts = [branch_point(*point) for point in points]
        return self._play(starts, n, "policy", changes)

    @meter.phase("sample")
    @memory.explained("sample")
    def _play(self, starts: Sequence[Position], n: int, model: str, changes: dict[str, Any]) -> list[Episode]:
        resources, limit = self.resources, self.resources.max_length
        temperature = changes.pop("temperature", self.sampling.temperature)
        temperatures = list(temperature) if np.ndim(temperature) else [temperature] * len(starts)
        require(
            len(temperatures) == len(starts), f"There are {len(temperatures)} temperatures for {len(starts)} tasks."
        )
        sampling = dataclasses.replace(self.sampling, **changes)
        for episode, context, _, written in starts:
            length, place = len(context) + sampling.max_new_tokens - written, episode.task.place
            require(length <= limit, f"{place}: sampling could reach {length} tokens, above the limit of {limit}.")
        starts = [
            start._replace(episode=dataclasses.replace(start.episode, id=self.next_episode_id()))
            for start in starts
            for _ in range(n)
        ]
        actor = PolicyActor(
            self.models[model],
            self.tokenizer,
            [dataclasses.replace(sampling, temperature=float(own)) for own in temperatures for _ in range(n)],
            key=resources.key(EVALUATION if self.evaluating else SAMPLING),
            room=max(sampling.max_new_tokens, self.sampling.max_new_tokens),
            slots=resources.inputs.decode_slots,
            usual_prompt=resources.usual_prompt if self.is_online and not self.evaluating else 0,
            pads=self.pads,
        )
        continued = {bool(start.episode.task.prompt_ids) for start in starts}
        is_mixed = resources.environment and len(continued) > 1
        require(
            not is_mixed, "Tasks with prompt_ids are not played in the --env, so sample them in a call of their own."
        )
        environment = None if True in continued else resources.environment
        episodes = play(environment, starts, actor, resources.encoder, limit - sampling.max_new_tokens, self.may_fail)
        resources.sampled_tokens += 0 if self.evaluating else actor.tokens
        return episodes

    def inspect(self, batch: Batch, name: str = "logp", *, model: str = "policy") -> Float[np.ndarray, "N T ..."]:
        """A model's `logp`, `entropy`, `hidden` or `value` on a batch. After a row's last trained token it is 0."""
        return language.inspect_batch(self.models[model], batch, [name], self.resources.training.micro_batch_size)[name]


@dataclasses.dataclass(frozen=True)
class _Models(Mapping[str, Model]):
    ctx: Context
    _NAMES = ("policy", "ref")

    def __getitem__(self, name: str) -> Model:
        if name not in self._NAMES:
            raise KeyError(f"There is no model {name!r}; the models are {', '.join(self._NAMES)}.")
        if name == "ref" or self.ctx.learner is None:
            return self.ctx.resources.reference
        return self.ctx.resources.policy(self.ctx.learner)

    def __iter__(self) -> Iterator[str]:
        return iter(self._NAMES)

    def __len__(self) -> int:
        return len(self._NAMES)
