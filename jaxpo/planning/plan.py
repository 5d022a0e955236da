"""Choose a mesh and sizes by estimate, measure that choice as well as can be done here, and say what was found."""

import dataclasses
import math
import sys
from collections.abc import Iterator, Mapping
from typing import Literal, NamedTuple

import jax

from jaxpo.context.settings import Training
from jaxpo.data.tokenizers import ByteTokenizer
from jaxpo.devices.mesh import read_sizes
from jaxpo.errors import require, require_at_least
from jaxpo.models import attention, hub, peft
from jaxpo.models.architecture import Architecture
from jaxpo.models.config import DecoderConfig, meshes_for, require_divides, tiny_settings
from jaxpo.models.families import read_config, text_settings
from jaxpo.planning.programs import Memory, Programs, Workload
from jaxpo.planning.topology import Topology
from jaxpo.rollout.layout import padded_length
from jaxpo.runs import folder, kept

ESTIMATE_MARGIN = 0.9


@dataclasses.dataclass(frozen=True, kw_only=True)
class Question:
    """Say whether GRPO fits a machine, from a model's config alone, and suggest a mesh and a micro-batch size.

    Attributes:
        model: A hub name, a folder, a config.json, a run, or `tiny`. No weights are read.
        topology: The chip and how many, as in v5e:4x4, v5p:2x2x2 or h100:8.
        batch_size: Prompts in a step.
        group_size: Completions for each prompt.
        prompt_tokens: The length of the longest prompt.
        max_new_tokens: The most tokens in a completion.
        reference: Also hold the starting model, as a --kl above 0 does.
        lora_rank: Train an adapter of this rank instead of every weight.
        lora_base_bits: Hold the frozen matrices under it in this many bits.
        optimizer: AdamW, or plain SGD.
        dtype: The type of matrix products.
        mesh: Devices along each axis; by default the suggestion.
        micro_batch_size: As in `jaxpo train`; by default the suggestion.
        decode_slots: As in `jaxpo train`; by default the suggestion.
        estimate: Do not use the TPU compiler, which takes minutes, even if it is installed.
    """

    model: str
    topology: str
    batch_size: int = 8
    group_size: int = 8
    prompt_tokens: int = 512
    max_new_tokens: int = 256
    reference: bool = False
    lora_rank: int | None = None
    lora_base_bits: Literal[4, 8] | None = None
    optimizer: Literal["adamw", "sgd"] = "adamw"
    dtype: Literal["float32", "bfloat16"] = "bfloat16"
    mesh: str | None = None
    micro_batch_size: int | None = None
    decode_slots: int | None = None
    estimate: bool = False

    def __post_init__(self) -> None:
        require_at_least(1, **{name: value for name, value in vars(self).items() if type(value) is int})


class Answer(NamedTuple):
    text: str
    fits: bool


def answer(question: Question) -> Answer:
    topology, config = Topology.parse(question.topology), config_of(question.model)
    length, most = question.prompt_tokens + question.max_new_tokens, config.max_position_embeddings
    require(length <= most, f"--prompt-tokens and --max-new-tokens make {length}, above the model's limit of {most}.")
    if question.mesh is not None:
        sizes = read_sizes(question.mesh)
        require_divides(config, question.mesh, sizes, topology.size)
        taken = math.prod(sizes.values())
        require(
            taken == topology.size, f"--mesh {question.mesh} takes {taken} devices, and {topology} has {topology.size}."
        )

    chosen = _best(question, topology, config)
    compiles = topology.has_compiler and not question.estimate
    if compiles:
        print(f"Compiling for {topology}.", file=sys.stderr)
        mesh = topology.mesh(chosen.architecture.mesh.shape, to_compile=True)
        chosen = dataclasses.replace(chosen, architecture=dataclasses.replace(chosen.architecture, mesh=mesh))
    memory = chosen.compiled_memory() if compiles else chosen.estimated_memory()
    lines, fits = _describe(question, topology, chosen, memory, compiles), memory.peak <= topology.memory
    if fits:
        return Answer("\n".join([*lines, f"It fits. Train with: {flags_of(chosen)}"]), True)
    free = dataclasses.replace(question, mesh=None, micro_batch_size=None, decode_slots=None)
    others = (
        one for one in candidates(free, topology, config) if _has_margin(one) and flags_of(one) != flags_of(chosen)
    )
    smaller = (one for one in others if one.estimated_memory().peak < chosen.estimated_memory().peak)
    if (other := next(smaller, None)) is not None:
        advice = f"By the estimate, this would: {flags_of(other)}"
    else:
        advice = "Nor would another mesh. Use more devices, shorter sequences, --lora-rank or --lora-base-bits."
    return Answer("\n".join([*lines, f"It does not fit. {advice}"]), False)


def programs_for(question: Question, topology: Topology, config: DecoderConfig, sizes: Mapping[str, int]) -> Programs:
    architecture = Architecture(
        config,
        question.dtype,
        topology.mesh(sizes, to_compile=False),
        stop_ids=(0,),
        lora=Training(lora_rank=question.lora_rank, lora_base_bits=question.lora_base_bits).lora_for(config),
        bits=question.lora_base_bits,
        kernel=attention.kernel_for(topology.platform, question.dtype, config),
        memory=topology.memory,
    )
    lengths = question.prompt_tokens, question.max_new_tokens
    workload = Workload(question.batch_size, question.group_size, *lengths, question.optimizer, question.reference)
    return Programs(architecture, workload, question.micro_batch_size, question.decode_slots)


def candidates(question: Question, topology: Topology, config: DecoderConfig, taken: int = 0) -> Iterator[Programs]:
    """In order of preference: `tensor` costs traffic in every layer, and small batches leave a device idle.

    `taken` is the bytes of other models on each device.
    """
    meshes = [read_sizes(question.mesh)] if question.mesh else meshes_for(config, topology.size)
    sequences = question.batch_size * question.group_size
    for sizes in sorted(meshes, key=lambda sizes: max(sizes["data"] * sizes["fsdp"], sequences)):
        programs = programs_for(question, topology, config, sizes)
        yield programs
        while True:
            memory, changes = programs.estimated_memory(), {}
            limit, size = ESTIMATE_MARGIN * topology.memory - taken, _sequences_at_once(programs)
            if memory.update > limit and question.micro_batch_size is None and size > 1:
                changes["micro_batch_size"] = min(size, programs.micro_batch_size or size) // 2
            if memory.sampling > limit and question.decode_slots is None and programs.slots > 1:
                changes["decode_slots"] = programs.slots // 2
            if not changes or 0 in changes.values():
                break
            yield (programs := dataclasses.replace(programs, **changes))  # type: ignore[arg-type]


def _best(question: Question, topology: Topology, config: DecoderConfig) -> Programs:
    tried = []
    for programs in candidates(question, topology, config):
        if _has_margin(programs):
            return programs
        tried.append(programs)
    return min(tried, key=lambda programs: programs.estimated_memory().peak)


def _has_margin(programs: Programs) -> bool:
    return programs.estimated_memory().peak <= ESTIMATE_MARGIN * programs.architecture.memory


def _sequences_at_once(programs: Programs) -> int:
    """The largest --micro-batch-size whose packs are no longer than these."""
    (_, tokens), (_, group, prompt, length, *_) = programs.micro_batches, programs.workload
    prompt = padded_length(prompt - 1)  # as the flag is read
    groups, rest = divmod(tokens, prompt + group * length)
    return max(groups * group + max(rest - prompt, 0) // length, 1)


def flags_of(programs: Programs) -> str:
    mesh = ",".join(f"{axis}={size}" for axis, size in programs.architecture.mesh.shape.items())
    size = programs.micro_batch_size or _sequences_at_once(programs)
    return f"--mesh {mesh} --micro-batch-size {size} --decode-slots {programs.slots}"


def _describe(question: Question, topology: Topology, programs: Programs, memory: Memory, compiled: bool) -> list[str]:
    parameters = sum(leaf.size for leaf in jax.tree.leaves(programs.architecture.base.abstract_params()))
    count, tokens = programs.micro_batches
    hint = ""
    if topology.platform == "tpu" and not topology.has_compiler:
        hint = " Install 'jax[tpu]' for the TPU compiler's."
    rows = {
        "Weights and optimizer": memory.held,
        f"Peak in sampling, {programs.slots} sequences at a time": memory.sampling,
        f"Peak in the update, {count} x {tokens:,} tokens": memory.update,
        "Available": topology.memory,
    }
    width = max(map(len, rows))
    return [
        f"{question.model} ({parameters / 1e6:,.0f}M parameters, {question.dtype}) on {topology}",
        f"{question.batch_size} x {question.group_size} sequences of {question.prompt_tokens:,} + "
        f"{question.max_new_tokens:,} tokens, with {flags_of(programs)}",
        "",
        "GiB on each device, from the TPU compiler:" if compiled else f"GiB on each device. This is an estimate.{hint}",
        *(f"  {label:{width}}  {size / 2**30:7.2f}" for label, size in rows.items()),
        "",
    ]


def config_of(model: str) -> DecoderConfig:
    if model == "tiny":
        return read_config(tiny_settings(ByteTokenizer.vocab_size), model)
    require(".py:" not in model, "plan knows the memory of jaxpo's decoder alone, not that of a model of your own.")
    path = kept.locate(model).path
    if peft.is_adapter(path):
        return config_of(str(hub.read_json(path / peft.CONFIG_FILE).get("base_model_name_or_path")))
    if not path.is_file():
        files = path / folder.MODEL if folder.is_run(path) else path
        path = (files if files.exists() else hub.open_snapshot(model).folder) / "config.json"
    return read_config(text_settings(hub.read_json(path)), model)
