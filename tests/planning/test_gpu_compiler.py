"""XLA's real GPU compiler, which needs no GPU. `make test-gpu-compiler` installs it."""

import dataclasses
import functools
import importlib.metadata
import math
import re
import tempfile
from pathlib import Path
from typing import NamedTuple

import jax
import pytest
from jax.experimental import topologies

from benchmarks.accelerator.workload import MODELS
from jaxpo.devices import compiler
from jaxpo.devices.mesh import make_mesh
from jaxpo.models.families import read_config
from jaxpo.planning.plan import Question, programs_for
from jaxpo.planning.topology import Topology

HAS_COMPILER = any(importlib.metadata.distributions(name="jax-cuda13-pjrt"))
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not HAS_COMPILER, reason="JAX's CUDA plugin is not installed")]

# An H100 SXM with 80 GB, as the compiler takes it.
H100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 19 }
gpu_device_info {
  name: "NVIDIA H100 80GB HBM3"
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  driver_version: "13.0.0"  runtime_version: "13.0.0"  compile_time_toolkit_version: "13.0.0"  dnn_version: "9.19.0"
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  device_memory_size: 84942979072  memory_bandwidth: 3352320000000  l2_cache_size: 52428800
  shared_memory_per_core: 233472  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
  registers_per_core_limit: 65536  registers_per_block_limit: 65536
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  thread_dim_limit_x: 1024  thread_dim_limit_y: 1024  thread_dim_limit_z: 64
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
}
"""
GEMMA = {"model_type": "gemma2", "vocab_size": 256000, "hidden_size": 2304, "intermediate_size": 9216}
GEMMA |= {"num_hidden_layers": 26, "num_attention_heads": 8}
TARGET, LORA = {"batch_size": 16, "max_new_tokens": 512}, {"lora_rank": 16}
# A config, the question to `jaxpo plan`, and the devices along fsdp.
CASES = {
    "1.7B": (MODELS["Qwen3-1.7B"], TARGET, 1),
    "8B with LoRA": (MODELS["Qwen3-8B"], TARGET | LORA, 1),
    "8B with LoRA at 32k": (MODELS["Qwen3-8B"], LORA | {"batch_size": 2, "max_new_tokens": 32256}, 1),
    "8B on eight": (MODELS["Qwen3-8B"], {"batch_size": 32, "max_new_tokens": 1024}, 8),
    "Gemma 2, without cuDNN": (GEMMA, TARGET | LORA, 1),
}
QUANTIZED = {
    f"8B in {bits} bits": (
        MODELS["Qwen3-8B"],
        LORA | {"lora_base_bits": bits, "batch_size": 4, "max_new_tokens": 512},
        1,
    )
    for bits in (4, 8)
}


class Compiled(NamedTuple):
    peak: int
    hlo: str
    thunks: str  # what the runtime executes, with the bodies of loops indented


@pytest.fixture(autouse=True)
def no_cache():
    """Such programs cannot be loaded again."""
    jax.config.update("jax_enable_compilation_cache", False)
    yield
    jax.config.update("jax_enable_compilation_cache", True)


@functools.cache
def programs(case):
    settings, question, fsdp = (CASES | QUANTIZED)[case]
    sizes, config = {"data": 1, "fsdp": fsdp, "tensor": 1}, read_config(settings, case)
    found = programs_for(
        Question(model="", topology="", **question),
        Topology.parse(f"{'rtx4090' if case in QUANTIZED else 'h100'}:{fsdp}"),
        config,
        sizes,
    )
    devices = topologies.get_topology_desc(platform="cuda", target_config=H100, topology=f"1x1x{fsdp}").devices
    architecture = dataclasses.replace(found.architecture, mesh=make_mesh(sizes, devices))
    return dataclasses.replace(found, architecture=architecture)


@functools.cache
def compiled(case, program, **options):
    lowered = getattr(programs(case), f"lowered_{program}")("cuda")
    with tempfile.TemporaryDirectory() as dump:
        found = lowered.compile(compiler.GPU_OPTIONS | options | {"xla_dump_to": dump})
        (thunks,) = Path(dump).glob("*thunk_sequence_after_thunk_passes.txt")
        return Compiled(programs(case).peak_of(found), found.as_text(), thunks.read_text())


def token_thunks(sampler):
    """The kinds of those that run for one token. Its loop is the last one to start."""
    lines = sampler.thunks.splitlines()
    loop = max(number for number, line in enumerate(lines) if ": kWhile" in line)
    depth, kinds = len(lines[loop]) - len(lines[loop].lstrip()), []
    for line in lines[lines.index(" " * depth + "  body:", loop) + 1 :]:
        if len(line) - len(line.lstrip()) <= depth:
            break
        kinds.append((len(line) - len(line.lstrip()) - depth, re.search(r": (k\w+)", line)[1]))
    return kinds


def token_instructions(sampler):
    """Each kernel's name, and the elements of its largest result."""
    bodies = dict(re.findall(r"^%(\S+) \(.*?\{\n(.*?)^\}", sampler.hlo, re.MULTILINE | re.DOTALL))
    body = max((bodies[name] for name in re.findall(r"body=%([\w.-]+)", sampler.hlo)), key=len)
    for name, results in re.findall(r"%(\S+) = (.*?) (?:fusion|copy|custom-call|[\w-]+-start)\(", body):
        shapes = re.findall(r"(?:bf16|f32)\[([\d,]+)\]", results)
        yield name, max((math.prod(map(int, shape.split(","))) for shape in shapes), default=0)


@pytest.mark.parametrize("case", CASES)
def test_a_token_is_one_command_buffer_with_no_loop_in_it(case):
    sampler, plan = compiled(case, "sampler"), programs(case)
    thunks, refills = token_thunks(sampler), plan.layout.at_once < plan.layout.rows.shape[1]
    # Over the prompts' layers, over the tokens, and over the refills if there are any.
    assert sampler.thunks.count(": kWhile") == 2 + refills
    assert [kind for depth, kind in thunks if depth == thunks[0][0]] == ["kCommandBuffer"]
    kinds, layers = [kind for _, kind in thunks], plan.architecture.config.num_hidden_layers
    assert not {"kWhile", "kConditional"} & set(kinds) and len(kinds) > 10 * layers
    assert kinds.count("kCuDnn") == (2 * layers if plan.architecture.kernel == "cudnn" else 0)


@pytest.mark.parametrize("case", CASES)
def test_a_token_copies_neither_the_cache_nor_a_weight(case):
    plan, config = programs(case), programs(case).architecture.config
    keys = config.num_key_value_heads * config.head_dim
    cache, smallest_matrix = plan.slots * plan.workload.max_new_tokens * keys, keys * config.hidden_size
    instructions = list(token_instructions(compiled(case, "sampler")))
    # A scatter writes in place.
    assert [name.partition("_fusion")[0] for name, size in instructions if size >= cache] == [
        "input_scatter"
    ] * 2 * config.num_hidden_layers
    results = plan.slots * config.vocab_size, plan.slots * 2 * config.intermediate_size
    assert [
        (name, size) for name, size in instructions if smallest_matrix <= size < cache and size not in results
    ] == []


@pytest.mark.parametrize("case", CASES)
def test_the_plan_is_within_15_percent_of_the_compilers_peak_and_never_under_it(case):
    estimate, gib = programs(case).estimated_memory(), 2**30
    for program, planned in (("sampler", estimate.sampling), ("step", estimate.update)):
        peak = compiled(case, program).peak
        print(f"{case}, {program}: {peak / gib:.1f} GiB by the compiler, {planned / gib:.1f} by the plan")
        assert peak <= planned <= 1.15 * peak
    assert estimate.peak < Topology.parse("h100:1").memory


@pytest.mark.parametrize("case", QUANTIZED)
def test_a_quantized_base_stays_quantized_and_in_4_bits_fits_24_gb(case):
    estimate, gib = programs(case).estimated_memory(), 2**30
    for program, planned in (("sampler", estimate.sampling), ("step", estimate.update)):
        peak = compiled(case, program).peak
        print(f"{case}, {program}: {peak / gib:.1f} GiB by the compiler, {planned / gib:.1f} by the plan")
        assert peak <= planned
        assert planned < Topology.parse("rtx4090:1").memory or "8 bits" in case


def test_the_update_computes_each_product_once_and_attends_with_cudnn():
    calls = re.findall(r'custom_call_target="([^"]+)"', compiled("1.7B", "step").hlo)
    # A layer has seven, each with two in the backward pass. The head's is computed again there.
    assert sum("cublas" in call for call in calls) == 7 * 3 + 4
    assert sorted(call for call in calls if "cudnn" in call) == [
        *["__cudnn$fmhaScaleBiasSoftmax"] * 2,
        "__cudnn$fmhaScaleBiasSoftmaxBackward",
    ]


def test_the_deterministic_update_adds_no_serial_loop_and_little_memory():
    usual, deterministic = compiled("1.7B", "step"), compiled("1.7B", "step", xla_gpu_deterministic_ops=True)
    assert deterministic.thunks.count(": kWhile") == usual.thunks.count(": kWhile")
    assert deterministic.peak < 1.02 * usual.peak
