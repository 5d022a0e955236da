"""What a run works with, each part loaded when first used.

A part is built only after the cheaper ones that could fail: rows, then the tokenizer, then lengths, then weights.
"""

import copy
import dataclasses
import functools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from jaxpo.context.pretrained import Head, Precedent, Pretrained, open_pretrained
from jaxpo.context.settings import Inputs, Training
from jaxpo.context.splits import Splits
from jaxpo.data import preferences, rows
from jaxpo.data.sources import Row, Task
from jaxpo.data.store import Store
from jaxpo.data.tokenize import Encoder, RowFormat
from jaxpo.devices import compiler, halves, hosts, platform
from jaxpo.devices.mesh import parse_mesh
from jaxpo.errors import require
from jaxpo.identity import files
from jaxpo.models import attention, hub
from jaxpo.models.architecture import Architecture, Model, Params, join_params, split_params
from jaxpo.models.attention import trial
from jaxpo.models.config import mesh_for
from jaxpo.models.weights import write_weights
from jaxpo.rollout.environment import Environment, build
from jaxpo.rollout.episodes import Episode
from jaxpo.rollout.play import Position
from jaxpo.runs.journal import Journal
from jaxpo.runs.progress import Item
from jaxpo.runs.record import LANGUAGE_MODEL, Agent, Facts
from jaxpo.runs.workload import WEIGHTS, Workload
from jaxpo.training import memory
from jaxpo.training.step import Learner, check_optimizer, init_learner
from jaxpo.usercode import Function, name_of

_MEASURED_ROWS = 512
_MOST_BYTES = 4  # of a character
# What an offline method trains on, by what it asks of its rows.
_RESPONSES: dict[Callable[[Row], None], str] = {
    rows.check_demonstration: "demonstrations",
    preferences.pair_rows().check: "pairs",
    preferences.labelled_rows().check: "labels",
}


class Setup(Workload):
    def __init__(
        self,
        inputs: Inputs,
        training: Training,
        row_format: RowFormat,
        named: Mapping[str, tuple[str, str]],
        head: Head | None = None,
        precedent: Precedent | None = None,
        quiet: bool = False,
    ) -> None:
        compiler.enable_cache()
        self._sampling_devices, self._training_devices = halves.divide(training.sampler_devices or 0)
        if inputs.mesh is not None:
            parse_mesh(inputs.mesh, len(self._sampling_devices))
        require(head or training.optimizer.head_lr is None, "--head-lr is for a method with a value or reward head.")
        self.inputs, self.training, self.head, self._row_format = inputs, training, head, row_format
        super().__init__(inputs.seed, training.steps, inputs.dtype or platform.fast_dtype())
        self._precedent = precedent or Precedent()
        self._others: dict[tuple[str, Head | None], Setup] = {}
        self._player: Setup | None = None
        self._agent: Agent | None = None
        self.environment = None if inputs.env is None else self._environment(inputs.env)
        self.splits = Splits(inputs, row_format, self.environment, named, self._suits_chat, quiet)
        self.rows = self.splits.rows
        self._reference: Model | None = None
        self._trainer: Setup | None = None

    def _environment(self, function: Function) -> Environment:
        require(self._row_format.player, "This method plays no episodes, so it takes no --env.")
        environment = build(function)
        can_play = self._row_format.player == "policy" or environment.expert is not None
        require(can_play, f"The environment {name_of(function)} has no expert to imitate.")
        return environment

    def _suits_chat(self, prompt: str) -> bool:
        """Text that holds special tokens has been through a template already."""
        return self.pretrained.chats and not self.encoder.has_marks(prompt)

    def counted(self, items: Iterable[Item], activity: str, total: int | None) -> Iterator[Item]:
        """With a progress bar, if they are many."""
        return self.splits.counted(items, activity, total)

    def sample_of(self, roles: Iterable[str] | None = None) -> list[Task]:
        """Rows that stand for all of these splits, or of every split, in a check of their columns."""
        return [task for role in (self.rows if roles is None else roles) for task in self.rows[role].sample]

    def held_out_sets(self) -> list[Store]:
        """Each set of validation or test rows, as read. A mix has one for each of its sources."""
        splits = [tasks for role, tasks in self.rows.items() if role != "train"]
        return [own for tasks in splits for own in (tasks.by_source() or {"": tasks}).values() if len(own)]

    @functools.cached_property
    def pretrained(self) -> Pretrained:
        inputs, precedent = self.inputs, self._precedent
        model, tokenizer = precedent.pinned(inputs.model), precedent.tokenizer or inputs.tokenizer
        pretrained = open_pretrained(model, tokenizer, inputs.stop_ids, inputs.seed)
        can_serve = pretrained.weights.head != "reward" or self.head == "reward"
        require(can_serve, f"{inputs.model} is a reward model, which cannot write text. Give it as --reward.")
        return pretrained

    @functools.cached_property
    def encoder(self) -> Encoder:
        pretrained = self.pretrained
        encoder = Encoder(
            pretrained.tokenizer,
            pretrained.stop_ids,
            whole_turns=self.head == "reward",
            system=self.inputs.system,
            is_played=self.environment is not None,
        )
        if self.inputs.thinking:
            return encoder
        direct, probe = dataclasses.replace(encoder, thinking=False), [{"role": "user", "content": "a"}]
        has_switch = direct.render(probe, {}) != encoder.render(probe, {})
        require(has_switch, f"--no-thinking changes nothing in the chat template of {self.inputs.model}.")
        return direct

    @functools.cached_property
    def architecture(self) -> Architecture:
        config, stop_ids = self.pretrained.config, self.pretrained.stop_ids
        mesh = mesh_for(config, self.inputs.mesh, self._training_devices)
        lora, bits = self.training.lora_for(config), self.training.lora_base_bits
        plain = Architecture(config, self.dtype, mesh, stop_ids, lora, self.head is not None, bits=bits)
        device = mesh.local_devices[0]
        kernel = fallback = attention.plain_kernel(device.platform)
        if self.inputs.attention == "auto":
            kernel = attention.kernel_for(device.platform, self.dtype, config)
        if not all(hosts.gather(kernel == fallback or trial.passes(kernel, config, self.dtype))):
            kernel = fallback
        return dataclasses.replace(plain, kernel=kernel, memory=min(hosts.gather(platform.device_memory(device))))

    @functools.cached_property
    def max_length(self) -> int:
        most = self.pretrained.config.max_position_embeddings
        limit = self.inputs.max_length or most
        require(limit <= most, f"--max-length {limit} is above the model's limit of {most}.")
        return limit

    @functools.cached_property
    def data(self) -> dict[str, Store]:
        """The rows that fit, less any held-out ones that are trained on."""
        limits = self.inputs, self._row_format, self.encoder, self.max_length
        fitting = {role: self.splits.fitting(role, *limits) for role in self.rows}
        return self.splits.held_out(fitting, self.pretrained.weights)

    @functools.cached_property
    def usual_prompt(self) -> int:
        """A length that the prompts of about nine batches in ten stay within."""
        tasks = self.data.get("train", ())
        lengths = sorted(len(self.encoder.prompt(task.row)) for task in tasks[:: len(tasks) // _MEASURED_ROWS + 1])
        return lengths[int(len(lengths) * (1 - 0.1 / self.training.batch_size))] if lengths else 0

    def opening(self, task: Task, preface: str = "") -> Position:
        """An episode of this task, before its first action and without its id."""
        if task.prompt_ids:
            return Position(Episode((0, 0), task, ()), tuple(task.prompt_ids), task.start)
        context = self.encoder.prompt(rows.prefaced(task.row, self.encoder.literal(preface)) if preface else task.row)
        return Position(Episode((0, 0), task, (), preface=preface), context, task.start)

    @property
    def mesh(self) -> Mesh:
        return self.architecture.mesh

    @property
    def device_count(self) -> int:
        return self.mesh.size + len(self._sampling_devices)

    @functools.cached_property
    def sampler(self) -> "Setup":
        """The same parts on the `--sampler-devices`, which hold their own copy of each frozen model that they use."""
        mesh = halves.sampling_mesh(self._sampling_devices, self.mesh)
        self.data  # noqa: B018  # or the copy would tokenize the rows again
        sampler = copy.copy(self)
        sampler.architecture = dataclasses.replace(self.architecture, mesh=mesh)
        sampler._reference, sampler._trainer = None, self
        return sampler

    @property
    def trains_on(self) -> str:
        """`samples`, `demonstrations`, `pairs` or `labels`."""
        return _RESPONSES.get(self._row_format.check, "samples")

    def is_last(self, step: int, sampled_tokens: int) -> bool:
        return step >= self.steps or (step > 0 and self.training.has_spent(sampled_tokens))

    def how_to_continue(self, sampled_tokens: int) -> str:
        if self.training.has_spent(sampled_tokens):
            return "It has reached --max-sampled-tokens."
        return super().how_to_continue(sampled_tokens)

    def held_out(self) -> dict[str, Store]:
        return {role: tasks for role, tasks in self.data.items() if role != "train"}

    def fingerprints(self) -> dict[str, str]:
        of_rows = {role: tasks.fingerprint for role, tasks in self.rows.items()}
        return of_rows | {"model": self.pretrained.weights.fingerprint}

    def facts(self) -> Facts:
        facts: Facts = {
            "model_kind": LANGUAGE_MODEL,
            "parameters": sum(leaf.size for leaf in jax.tree.leaves(self.architecture.base.abstract_params())),
            "rows": {role: len(tasks) for role, tasks in self.data.items()},
            "dropped_rows": self.splits.too_long,
            "trained_on": self.splits.trained_on,
            "measured": self.splits.digests_of_held_out(self.data),
            "dependencies": self._dependencies(),
            "head": self.head,
            "trains_on": self.trains_on,
            "agent": self._agent,
            "adapter": None,
        }
        if (lora := self.architecture.lora) is not None:
            base = self.pretrained.weights.address
            facts["adapter"] = {"rank": lora.rank, "alpha": lora.alpha, "targets": list(lora.targets), "base": base}
        return facts

    def _dependencies(self) -> dict[str, str]:
        """Digests of the environment, and of each model that has been opened."""
        others = {os.path.normpath(name): other.pretrained.weights for (name, _), other in self._others.items()}
        found = {f"the model {name}": weights.fingerprint for name, weights in others.items()}
        if self.environment is not None and self.environment.version:
            found["the environment"] = self.environment.version
        if self._player is not None:
            found["the agent"] = self._player.pretrained.weights.fingerprint
        for name, weights in ({"--model": self.pretrained.weights} | others).items():
            if weights.folder is not None:  # its fingerprint only samples the files
                found[f"the weights of {name}"] = "".join(map(files.digest, hub.weight_files(weights.folder)))
        return found

    def defaults(self) -> dict[str, Any]:
        return super().defaults() | {"chat": bool(self.splits.chat)}

    def description(self) -> Callable[[Path], None]:
        """The model's config and tokenizer, so that the run can be exported and loaded without its source."""
        # An adapter is useless without its base, and an earlier run may replace its checkpoints.
        keeps_base = self.architecture.lora and self.pretrained.weights.address is None
        base = hosts.fetch(self.read_params()) if keeps_base else None

        def write(target: Path) -> None:
            self.pretrained.describe(target)
            self.splits.training_digests.joined(self.pretrained.weights.trained()).save(target)
            if base is not None:
                write_weights(target, base, self.pretrained.config, "float32")

        return write

    def throughput(self, episodes: Sequence[Episode], seconds: float, flops: float) -> dict[str, float]:
        tokens = sum(episode.length - episode.inherited for episode in episodes)
        peak = platform.peak_flops(self.dtype) * self.device_count
        return {"tokens": tokens, "tokens_per_second": tokens / seconds, "mfu": flops / seconds / peak}

    def token_texts(self, ids: Sequence[int]) -> list[str]:
        """A character that spans several tokens goes to the last of them."""
        tokenizer, texts, start = self.pretrained.tokenizer, [], 0
        before = tokenizer.encode("a", start=False)  # or a token's first space might be dropped
        for end in range(1, len(ids) + 1):
            text = tokenizer.spell((*before, *ids[start:end]))[len(tokenizer.spell(before)) :]
            is_whole = not text.endswith("\ufffd") or end - start == _MOST_BYTES or end == len(ids)
            texts.append(text if is_whole else "")
            start = end if is_whole else start
        return texts

    def check_can_evaluate(self) -> None:
        require("eval" in self.rows, "--eval-every needs --eval-data, and so does --best-by.")

    def check_options_used(self, journal: Journal) -> None:
        is_used = journal.calls_rewards or self.inputs.reward_threads == 1
        require(is_used, "--reward-threads needs a --reward that is a function of your own.")

    def encode_ahead(self, tasks: Iterable[Task]) -> None:
        """A tokenizer that is slow remembers its latest results, so this spares the step that takes these rows."""
        for task in tasks:
            with rows.located(task):
                self._row_format.length(task.row, self.encoder)

    @memory.explained("load")
    def load_params(self, for_inference: bool = False) -> Params:
        """A new copy of the starting weights, in float32 unless it is for inference."""
        architecture, _ = self._as_loaded, self.data
        return self.pretrained.weights.load(architecture, for_inference)

    def read_params(self) -> Params:
        """The starting weights as they are stored, to be written elsewhere."""
        return self.pretrained.weights.read(self._as_loaded)

    @property
    def _as_loaded(self) -> Architecture:
        """A head carries over only to a method that gives it the same meaning."""
        has_head = self.head is not None and self.head == self.pretrained.weights.head
        return dataclasses.replace(self.architecture.base, scalar_head=has_head)

    def load_reference(self) -> Model:
        """The starting model, frozen, which loads once. After a resume it is still the one that the run began with."""
        if self._reference is None:
            self._reference = Model(self._as_loaded, self.load_params(for_inference=True))
        return self._reference

    def load_frozen_params(self) -> Params:
        """The policy's weights that do not train. They are the reference's own arrays."""
        return split_params(self.load_reference().params)[1] if self.architecture.lora else {}

    @memory.explained("load")
    def new_learner(self) -> Learner:
        is_full, shapes = self.architecture.lora is None, self.architecture.abstract_params()
        check_optimizer(shapes if is_full else split_params(shapes)[0], self.training.optimizer.optimizer)
        # A copy of the head, because an update reuses the memory of what it trains.
        start = self.load_params() if is_full else jax.tree.map(jnp.copy, split_params(self.load_reference().params)[0])
        additions = self.architecture.new_additions(self.key(WEIGHTS))
        return init_learner(join_params(additions, start), self.training.optimizer)

    def policy(self, learner: Learner) -> Model:
        return Model(self.architecture, join_params(self.load_frozen_params(), learner.params))

    def with_lr(self, lr: float | None) -> "Setup":
        """The same loaded parts, for an update at another peak rate."""
        return self if lr is None else self.with_optimizer(lr=lr)

    def with_optimizer(self, **settings: Any) -> "Setup":
        changed, optimizer = copy.copy(self), dataclasses.replace(self.training.optimizer, **settings)
        changed.training = dataclasses.replace(self.training, optimizer=optimizer)
        return changed

    def with_environment(self, environment: Environment) -> "Setup":
        changed = copy.copy(self)
        changed.environment = environment
        return changed

    def player(
        self, agent: Agent, lr: float | None, row_format: RowFormat, wrap: Callable[[Environment], Environment]
    ) -> "Setup":
        """The model that plays the rows in place of this one, by default a second copy. Its limits decide which fit."""
        if self._player is None:
            assert self.environment is not None
            inputs = dataclasses.replace(self.inputs, env=None)
            if agent["model"] is not None:
                inputs = dataclasses.replace(inputs, model=agent["model"], tokenizer=None, stop_ids=())
            player = type(self)(
                inputs, self.with_lr(lr).training, row_format, {}, None, Precedent(self._precedent.commits)
            )
            player.environment, player.rows, player.splits = wrap(self.environment), self.rows, self.splits
            player._others = self._others
            self._player, self._agent, self.data = player, agent, player.data
        return self._player

    def other(self, model: str, head: Head | None = None) -> "Setup":
        """Another model on the same devices, with its own tokenizer and no rows."""
        if self._trainer is not None:
            return self._trainer.other(model, head).sampler
        if (model, head) not in self._others:
            shared = {
                name: getattr(self.inputs, name) for name in ("seed", "dtype", "mesh", "decode_slots", "attention")
            }
            inputs = Inputs(model=self._precedent.pinned(model), data="", **shared)
            training = Training(
                micro_batch_size=self.training.micro_batch_size, sampler_devices=self.training.sampler_devices
            )
            other = Setup(inputs, training, self._row_format, {}, head)
            other.pretrained  # noqa: B018  # a wrong name fails now
            self._others[model, head] = other
        return self._others[model, head]
