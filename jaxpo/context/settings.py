"""The options that every method shares. Each attribute is a flag, and its description is that flag's help."""

import dataclasses
from typing import ClassVar, Literal

from jaxpo.errors import did_you_mean, require, require_at_least
from jaxpo.models.config import DecoderConfig
from jaxpo.models.lora import TARGETS, Lora
from jaxpo.training.optimizer import Optimizer
from jaxpo.usercode import Function

# Those of `Inputs` that say how a row is read, and so go with the data to any other command.
ROW_OPTIONS = ("columns", "chat", "system", "thinking", "max_length")
MOST_SEQUENCES = 2**18  # in a step. The host holds each one's tokens, and papers use a few thousand


def require_few_enough(sequences: int, cause: str) -> None:
    limit = f"and the limit is {MOST_SEQUENCES:,}"
    require(sequences <= MOST_SEQUENCES, f"{cause} makes {sequences:,} sequences in a step, {limit}.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Inputs:
    """A model and data, and where they are computed.

    Attributes:
        model: A hub NAME[@REVISION], a Hugging Face or PEFT folder, an earlier run as RUN[@STEP], file.py:name for a
            Flax model of your own, or `tiny` (random weights, bytes).
        data: A JSONL, JSON, CSV, TSV or Parquet file, hf:NAME[:CONFIG][@SPLIT], tfds:NAME[@SPLIT],
            benchmark:NAME[:KEY=VALUE,...][@SPLIT], a folder of ALFWorld games, or a built-in task: sums, reverse, sort,
            household, repair or notes. Mix several by name and weight, as in '3*math=a.jsonl + code=b.jsonl'.
        env: An environment, in which each row starts an episode of several turns.
        columns: Where to find columns under other names, as in prompt=question,answer=solution.
        chat: Send text prompts through the chat template, as a user's message. By default, if the model has one.
        system: A system message to put before every conversation.
        thinking: Let a chat template that has the switch, as Qwen3's does, leave room to think before the answer.
        tokenizer: A hub name, a folder or a SentencePiece file, instead of the model's own tokenizer.
        stop_ids: Token ids that end a completion besides the model's own, as in 10,106.
        max_length: The most tokens in a prompt and its completion; by default the model's limit.
        overlong: What to do about a longer row.
        eval_size: Evaluate on only this many rows, from the start of each held-out set.
        seed: Sets the data order, the sampling, and the weights of `tiny`.
        dtype: The type of matrix products. By default bfloat16, or float32 on a CPU that would have to emulate it.
        mesh: Devices along each axis, as in data=2,fsdp=2,tensor=2. By default all of them, along fsdp.
        decode_slots: The most sequences that a device samples at once; by default all that fit a quarter of its memory.
        attention: For long sequences: the accelerator's kernel where there is one that suits, or plain XLA.
        reward_threads: Call your reward functions from this many threads. Async ones are concurrent anyway.
    """

    # What a sweep's warm start takes from its arm, and the part of that which gives the model its shape.
    shaping: ClassVar = ("model", "tokenizer")
    inherited: ClassVar = (*shaping, "stop_ids", "dtype", "mesh", "data", *ROW_OPTIONS, "overlong")

    model: str
    data: str
    env: Function | None = None
    columns: str | None = None
    chat: bool | None = None
    system: str | None = None
    thinking: bool = True
    tokenizer: str | None = None
    stop_ids: tuple[int, ...] = ()
    max_length: int | None = None
    overlong: Literal["error", "drop"] = "error"
    eval_size: int | None = None
    seed: int = 0
    dtype: Literal["float32", "bfloat16"] | None = None
    mesh: str | None = None
    decode_slots: int | None = None
    attention: Literal["auto", "xla"] = "auto"
    reward_threads: int = 1

    def __post_init__(self) -> None:
        require_at_least(1, decode_slots=self.decode_slots, reward_threads=self.reward_threads)
        require_at_least(1, max_length=self.max_length, eval_size=self.eval_size)
        require(0 <= self.seed < 2**32, f"--seed must be between 0 and {2**32 - 1}, not {self.seed}.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Training:
    """How much to train.

    Attributes:
        steps: How many steps to train for. Raise it to continue a finished run; 0 only evaluates and saves.
        max_sampled_tokens: End sooner, after the step at which the run has sampled this many tokens to train on.
        batch_size: Prompts, examples or pairs in a step, over all devices.
        micro_batch_size: A device trains on this many full-length sequences' or pairs' worth of tokens at once.
        sampler_devices: This many devices sample the next step's batch while the others, which --mesh then describes,
            train on this step's. Each batch is one step out of date, so it needs an --importance-cap.
        eval_data: Held-out data, or several named sets, as in 'gsm=a.jsonl + aime=b.jsonl'. A built-in task or a
            benchmark brings its own.
        test_data: A second held-out set, evaluated only before the first step and after the last.
        lora_rank: Train a low-rank adapter of this rank instead of every weight.
        lora_alpha: The adapter is scaled by this over its rank; by default twice the rank.
        lora_targets: The matrices to adapt, of query,key,value,output,gate,up,down; by default all that there are.
        lora_base_bits: Hold the frozen matrices under the adapter in this many bits.
    """

    steps: int = 100
    max_sampled_tokens: int | None = None
    batch_size: int = 8
    micro_batch_size: int | None = None
    sampler_devices: int | None = None
    eval_data: str | None = None
    test_data: str | None = None
    lora_rank: int | None = None
    lora_alpha: float | None = None
    lora_targets: tuple[str, ...] = ()
    lora_base_bits: Literal[4, 8] | None = None
    optimizer: Optimizer = dataclasses.field(default_factory=Optimizer)

    def __post_init__(self) -> None:
        require_at_least(0, steps=self.steps)
        require_at_least(1, max_sampled_tokens=self.max_sampled_tokens, sampler_devices=self.sampler_devices)
        require_at_least(
            1, batch_size=self.batch_size, micro_batch_size=self.micro_batch_size, lora_rank=self.lora_rank
        )
        require_few_enough(self.batch_size, f"--batch-size {self.batch_size}")
        has_settings = self.lora_alpha is not None or self.lora_targets or self.lora_base_bits
        require(
            self.lora_rank or not has_settings, "--lora-alpha, --lora-base-bits and --lora-targets need a --lora-rank."
        )
        require(
            self.lora_alpha is None or self.lora_alpha > 0, f"--lora-alpha must be positive, not {self.lora_alpha}."
        )
        for target in self.lora_targets:
            known = f"They are {', '.join(TARGETS)}.{did_you_mean(target, TARGETS)}"
            require(target in TARGETS, f"--lora-targets: there is no matrix {target!r}. {known}")

    def has_spent(self, sampled_tokens: int) -> bool:
        return self.max_sampled_tokens is not None and sampled_tokens >= self.max_sampled_tokens

    def lora_for(self, config: DecoderConfig) -> Lora | None:
        if self.lora_rank is None:
            return None
        require(config.own is None, "--lora-rank is for jaxpo's decoder. A model of your own trains all its weights.")
        possible = [target for target in TARGETS if target in config.matrices]
        for target in self.lora_targets:
            require(target in possible, f"--lora-targets: this model can adapt {','.join(possible)}, but not {target}.")
        targets = tuple(target for target in possible if target in (self.lora_targets or possible))
        return Lora(self.lora_rank, self.lora_alpha or 2.0 * self.lora_rank, targets, self.lora_base_bits)
