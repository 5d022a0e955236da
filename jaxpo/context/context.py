"""What a slot can reach during a step."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import jax
import numpy as np

from jaxpo.context.exporting import exporting
from jaxpo.context.pretrained import Head
from jaxpo.context.settings import Training, require_few_enough
from jaxpo.context.setup import Setup
from jaxpo.data.order import tasks_for_step
from jaxpo.data.sources import Task
from jaxpo.data.tokenize import Encoder, RowFormat
from jaxpo.data.tokenizers import Ids, Tokenizer
from jaxpo.devices import hosts, meter
from jaxpo.devices.mesh import batch_shards, is_on_cpu
from jaxpo.errors import require
from jaxpo.models.architecture import Model
from jaxpo.rollout.actor import PolicyActor
from jaxpo.rollout.environment import Environment
from jaxpo.rollout.episodes import Episode
from jaxpo.rollout.generate import Sampling
from jaxpo.rollout.play import Position, branch_point, play
from jaxpo.runs.journal import Journal
from jaxpo.runs.record import Agent
from jaxpo.runs.workload import EVALUATION, SAMPLING, StepContext
from jaxpo.training import forward, memory, vocabulary
from jaxpo.training.batch import Batch
from jaxpo.training.objective import Term
from jaxpo.training.pairs import inputs_needed
from jaxpo.training.step import Learner, by_path, init_learner, unpacked

if TYPE_CHECKING:
    from jaxtyping import Float

# An accelerator decodes a few hundred sequences nearly as fast as one.
_SEQUENCES_PER_CPU, _SEQUENCES_PER_ACCELERATOR = 64, 512
_SEQUENCES_PER_PART = 64

Item = TypeVar("Item")
Result = TypeVar("Result")


def _no_score(episodes: Sequence[Episode]) -> list[Episode]:
    """The episodes with their rewards, from the method's score slot."""
    require(False, "ctx.score works only in the collect, credit and update slots of an online method.")
    return list(episodes)


@dataclasses.dataclass(frozen=True)
class Context(StepContext):
    """Handed to every slot. All of its randomness follows from the seed and the step.

    Attributes:
        setup: The run's loaded parts. It is not public: a method uses the attributes of the context.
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
        reference: Weights that stand in for the starting ones as the reference model.
    """

    setup: Setup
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
    reference: Any = None
    _episode_count: Iterator[int] = dataclasses.field(default_factory=itertools.count)

    def with_params(self, params: Any) -> Context:
        """The same step with these weights as the policy's, for a loop that updates them itself."""
        like = self.setup.architecture.abstract_params()
        placed = jax.tree.map(lambda array, leaf: jax.device_put(array, leaf.sharding), params, like)
        return self.replace(learner=Learner(placed, None))

    def with_reference(self, params: Any) -> Context:
        """The same step with these weights, which are shaped like `learner.params`, as the reference model's."""
        is_alike = self.learner is None or by_path(params).keys() == by_path(self.learner.params).keys()
        require(is_alike, "with_reference takes weights that are shaped like ctx.learner.params.")
        trained = set(map(id, jax.tree.leaves(self.learner.params))) if self.learner else set()
        require(
            trained.isdisjoint(map(id, jax.tree.leaves(params))),
            "with_reference was given the learner's own arrays, which an update uses up. Give it a copy.",
        )
        return self.replace(reference=params)

    def with_lr(self, lr: float | None) -> Context:
        """The same step, for an update at another peak learning rate. None keeps the run's."""
        return self.replace(setup=self.setup.with_lr(lr))

    def with_loss_weight(self, weight: float) -> Context:
        """The same step, for an update whose loss has been multiplied by this. The gradient's clip grows with it.

        A fixed clip would scale a long gradient to the same length whatever its weight.
        """
        require(weight != 0, "with_loss_weight takes a weight other than 0. Skip an update that has none.")
        clip = abs(weight) * self.training.optimizer.max_grad_norm
        return self.replace(setup=self.setup.with_optimizer(max_grad_norm=clip))

    def with_environment(self, environment: Environment) -> Context:
        """The same step, with its episodes played in another environment."""
        return self.replace(setup=self.setup.with_environment(environment))

    @property
    def training(self) -> Training:
        """The run's `steps`, `batch_size`, `max_sampled_tokens` and `lora_rank`."""
        return self.setup.training

    @property
    def seed(self) -> int:
        return self.setup.seed

    @property
    def max_length(self) -> int:
        """The most tokens in a prompt and its completion."""
        return self.setup.max_length

    @property
    def hidden_size(self) -> int:
        return self.setup.pretrained.config.hidden_size

    @property
    def encoder(self) -> Encoder:
        return self.setup.encoder

    @property
    def environment(self) -> Environment | None:
        return self.setup.environment

    @property
    def rows(self) -> Mapping[str, Sequence[Task]]:
        """Every row that was read, by split. They need no tokenizer, so `init` can check them even in a dry run."""
        return self.setup.rows

    @property
    def splits(self) -> Mapping[str, Sequence[Task]]:
        """The rows that the run uses: those of `train`, and any that are held out."""
        return self.setup.data

    @property
    def data(self) -> Sequence[Task]:
        """Every training row."""
        return self.setup.data["train"]

    @property
    def tasks(self) -> list[Task]:
        """The batch of this step."""
        return self.more_tasks(0)

    def more_tasks(self, number: int) -> list[Task]:
        """Further batches for this step, numbered from 1. Each number goes through the data in its own order."""
        require(self.step >= 1, "Steps count from 1: use ctx.at(step).tasks.")
        return tasks_for_step(self.data, self.training.batch_size, self.seed, self.step, number)

    @property
    def tokenizer(self) -> Tokenizer:
        return self.setup.pretrained.tokenizer

    @property
    def models(self) -> Mapping[str, Model]:
        """`policy`, the current weights, and `ref`, the starting ones, which load when first used."""
        return _Models(self)

    def frozen(self, model: str, head: Head | None = None) -> Context:
        """This step for another model, read-only and with its own tokenizer: a teacher, a judge or an encoder.

        Call it in `init` first. A wrong name then fails early, and a resume notices if the model has changed.
        """
        # What it samples is not the run's to train on, so it is counted apart.
        journal = Journal(events=self.journal.events)
        return self.replace(
            setup=self.setup.other(os.fspath(model), head), learner=None, reference=None, journal=journal
        )

    def player(
        self,
        model: str | None,
        rows: RowFormat,
        sampling: Sampling,
        wrap: Callable[[Environment], Environment],
        lr: float | None = None,
    ) -> Context:
        """This step for a second model, which plays the rows in the wrapped environment, and may be trained.

        By default it is another copy of the starting model. Call it first in `init`, before the rows are used:
        its limits decide which of them fit. `jaxpo eval` then measures this model.
        """
        agent = Agent(model=model, max_new_tokens=sampling.max_new_tokens)
        return self.replace(
            setup=self.setup.player(agent, lr, rows, wrap), learner=None, reference=None, sampling=sampling
        )

    def new_learner(self, params: Any = None) -> Learner:
        """A learner with a fresh optimizer, on these weights or on a new copy of the starting ones."""
        if params is None:
            return self.setup.new_learner()
        return init_learner(params, self.training.optimizer)

    def unpacked(self, learner: Learner) -> Learner:
        """The inverse of `Learner.packed`."""
        return unpacked(learner, self.training.optimizer)

    def exporting(self) -> AbstractContextManager[Callable[[Path], None]]:
        return exporting(self.models["policy"], self.setup)

    def share_out(self, work: Callable[[list[Item]], Sequence[Result]], items: Sequence[Item]) -> list[Result]:
        """A result for each item. With several hosts, each does a share of the work and all get every result."""
        return hosts.shared_out(work, items, range(len(items)))

    def prompt_ids(self, task: Task, preface: str = "") -> Ids:
        """The context from which `sample` would start this task, under this preface."""
        return self.setup.opening(task, preface).context

    def with_episode_ids(self, draws: Iterable[int]) -> Context:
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
        starts = [self.setup.opening(task, self.preface(task)) for task in tasks]
        return self._play(starts, n, model, changes)

    def sample_held_out(
        self, tasks: Sequence[Task], n: int = 1, temperature: float = 0.0, at_once: int | None = None
    ) -> list[Episode]:
        """`sample` for any number of tasks, in parts of nearly equal size, which is at most two shapes to compile."""
        if at_once is None:
            mesh = self.setup.mesh
            per_shard = _SEQUENCES_PER_CPU if is_on_cpu(mesh) else _SEQUENCES_PER_ACCELERATOR
            at_once = max(per_shard * batch_shards(mesh) // n, 1)
        size = math.ceil(len(tasks) / math.ceil(len(tasks) / at_once))
        episodes = []
        for start in range(0, len(tasks), size):
            episodes += self.sample(tasks[start : start + size], n, temperature=temperature)
        return episodes

    def in_parts(self, items: Sequence[Item]) -> Iterator[tuple[Sequence[Item], Context]]:
        """As many items as are sampled at once, and a context in which a part of any size compiles little."""
        size = _SEQUENCES_PER_PART * batch_shards(self.setup.mesh)
        for start in range(0, len(items), size):
            yield items[start : start + size], self.replace(pads=True)

    def branch(self, points: Sequence[tuple[Episode, int, int]], n: int = 1, **changes: Any) -> list[Episode]:
        """`n` new episodes for each `(episode, turn, token)`, which share all that came before that token."""
        starts = [branch_point(*point) for point in points]
        return self._play(starts, n, "policy", changes)

    @meter.phase("sample")
    @memory.explained("sample")
    def _play(self, starts: Sequence[Position], n: int, model: str, changes: dict[str, Any]) -> list[Episode]:
        setup, limit = self.setup, self.setup.max_length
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
        samplings = {own: dataclasses.replace(sampling, temperature=own) for own in set(map(float, temperatures))}
        self.journal.recording = None  # its memory is needed again
        actor = PolicyActor(
            self.models[model],
            self.tokenizer,
            [samplings[float(own)] for own in temperatures for _ in range(n)],
            key=setup.key(EVALUATION if self.evaluating else SAMPLING),
            cache_length=max(sampling.max_new_tokens, self.sampling.max_new_tokens),
            slots=setup.inputs.decode_slots,
            usual_prompt=setup.usual_prompt if self.is_online and not self.evaluating else 0,
            pads=self.pads,
            keep=functools.partial(setattr, self.journal, "recording") if self._may_reuse(model) else None,
        )
        continued = {bool(start.episode.task.prompt_ids) for start in starts}
        is_mixed = setup.environment and len(continued) > 1
        require(
            not is_mixed, "Tasks with prompt_ids are not played in the --env, so sample them in a call of their own."
        )
        environment = None if True in continued else setup.environment
        episodes = play(environment, starts, actor, setup.encoder, limit - sampling.max_new_tokens, self.may_fail)
        if not self.evaluating:
            self.journal.sampled_tokens += actor.tokens
        return episodes

    def _may_reuse(self, model: str) -> bool:
        """Whether an update may follow that would repeat this model's pass over its samples, all at once."""
        is_training = self.is_online and self.learner is not None and model == "policy" and not self.evaluating
        is_split = self.training.sampler_devices or self.training.micro_batch_size
        return is_training and not is_split and self.environment is None

    def inspect(self, batch: Batch, name: str = "logp", *, model: str = "policy") -> Float[np.ndarray, "N T ..."]:
        """A model's `logp`, `entropy`, `hidden` or `value` on a batch. After a row's last trained token it is 0."""
        return self.inspect_many(batch, [name], model=model)[name]

    def inspect_many(
        self, batch: Batch, names: Collection[str], *, model: str = "policy"
    ) -> dict[str, Float[np.ndarray, "N T ..."]]:
        """Several of those from one pass."""
        if model == "ref" or self.learner is None:  # top-k and the like are part of the policy alone
            batch = dataclasses.replace(batch, support=None)
        return forward.inspect_batch(self.models[model], batch, names, self.training.micro_batch_size)

    def loss(self, batch: Batch, terms: Sequence[Term]) -> float:
        """The policy's value of this objective on a batch, without gradients."""
        size, others = self.training.micro_batch_size, self.other_models(terms)
        return forward.evaluate_loss(self.models["policy"], batch, terms, self.step, size, others)

    def other_models(self, terms: Sequence[Term], teacher: str | None = None) -> dict[str, Model]:
        """The `ref` and the `teacher`, as far as a term asks for their logits or states."""
        needed, found = vocabulary.models_needed(inputs_needed(terms)), {}
        if "ref" in needed:
            found["ref"] = self.models["ref"]
        if "teacher" in needed and teacher is not None:
            found["teacher"] = self.frozen(teacher).models["policy"]
        return found


@dataclasses.dataclass(frozen=True)
class _Models(Mapping[str, Model]):
    ctx: Context
    _NAMES = ("policy", "ref")

    def __getitem__(self, name: str) -> Model:
        if name not in self._NAMES:
            raise KeyError(f"There is no model {name!r}; the models are {', '.join(self._NAMES)}.")
        if name == "ref" and self.ctx.reference is not None:
            return self.ctx.setup.policy(Learner(self.ctx.reference, None))
        if name == "ref" or self.ctx.learner is None:
            return self.ctx.setup.load_reference()
        return self.ctx.setup.policy(self.ctx.learner)

    def __iter__(self) -> Iterator[str]:
        return iter(self._NAMES)

    def __len__(self) -> int:
        return len(self._NAMES)
