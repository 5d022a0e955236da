"""The card's own rates, and jaxpo's GRPO step beside them."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import jaxpo
from benchmarks.accelerator import workload
from benchmarks.accelerator.job import Job
from jaxpo.devices import meter, platform
from jaxpo.models import attention, cost
from jaxpo.models.architecture import Architecture
from jaxpo.planning.programs import Programs, Workload

UPDATE_TARGET, DECODING_TARGET = 0.45, 0.60
_MOST_SAMPLER_GAP = 0.05


def card(job: Job) -> None:
    device, side = jax.devices()[0], job.sizes.matrix_side
    job.record("device", f"{device.device_kind}, JAX {jax.__version__}")
    matrix = jax.random.normal(jax.random.key(0), (side, side), jnp.bfloat16)
    job.record("bfloat16 TFLOP/s", 2 * side**3 / _seconds_each(jax.jit(jnp.matmul), matrix, matrix) / 1e12)
    large = jax.random.normal(jax.random.key(1), (8 * side, side), jnp.float32)
    job.record("memory TB/s", 2 * large.nbytes / _seconds_each(jax.jit(jnp.negative), large) / 1e12)


def _seconds_each(function: Callable[..., jax.Array], *arrays: jax.Array) -> float:
    def timed(calls: int) -> float:
        started = time.perf_counter()
        for _ in range(calls):
            result = function(*arrays)
        result.block_until_ready()
        return (time.perf_counter() - started) / calls

    timed(2)
    return statistics.median(timed(10) for _ in range(5))


def step(job: Job, role: str = "main", has_targets: bool = False, **options: Any) -> None:
    """Whole steps on one device, with every completion at its full length."""
    sizes, name = job.sizes, getattr(job.sizes, role)
    sampling = jaxpo.Sampling(sizes.new_tokens, sizes.new_tokens)
    method = jaxpo.methods.grpo(reward=workload.odd_share, group_size=sizes.group_size, sampling=sampling)
    options |= {"batch_size": sizes.prompts, "lr": workload.LEARNING_RATE, "dtype": "bfloat16", "mesh": "data=1"}
    ctx = jaxpo.setup(method, model=str(job.scratch / name), data=job.rows_file(), **options)
    architecture, device = ctx.setup.architecture, jax.devices()[0]
    job.record("model", name + (" with LoRA" if architecture.lora else ""))
    if "attention" not in options:
        job.equals(
            "kernel", architecture.kernel, attention.kernel_for(device.platform, "bfloat16", architecture.config)
        )

    started = time.perf_counter()
    state = jax.block_until_ready(method.init(ctx))
    job.record("loading, s", time.perf_counter() - started)
    steps = []
    for number in range(1, sizes.timed_steps + 2):
        now, started = ctx.at(number), time.perf_counter()
        state, _, metrics = method.step(state, now.tasks, now)
        jax.block_until_ready(state.learner)
        steps.append(metrics | meter.take() | {"step_seconds": time.perf_counter() - started})
        if number == 1:
            job.record("first step, with compiling, s", steps[0]["step_seconds"])
    seconds = {
        part: statistics.median(one[f"{part}_seconds"] for one in steps[1:]) for part in ("step", "sample", "update")
    }
    for part, value in seconds.items():
        job.record(f"{part}, s", value)
    job.at_most("mean log-prob gap of sampler and trainer", max(one["sampler_gap"] for one in steps), _MOST_SAMPLER_GAP)
    job.at_most("skipped updates", sum(one["nonfinite_updates"] for one in steps), 0)
    _compare_memory(job, architecture)

    # The same program, stopped after one token: all that sampling does besides decoding.
    now, started = ctx.at(1).replace(learner=state.learner, sampling=sampling, is_online=True), time.perf_counter()
    now.sample(now.tasks, sizes.group_size, max_new_tokens=1, min_new_tokens=1)
    per_token = (seconds["sample"] - (time.perf_counter() - started)) / (sizes.new_tokens - 1)
    _compare_with_the_card(job, architecture, seconds["update"], per_token, has_targets)


def _compare_memory(job: Job, architecture: Architecture) -> None:
    sizes = job.sizes
    work = Workload(sizes.prompts, sizes.group_size, sizes.prompt_tokens, sizes.new_tokens, "adamw", False)
    planned = Programs(architecture, work).estimated_memory().peak
    job.record("peak by jaxpo plan, GiB", planned / 2**30)
    if peak := (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use"):
        job.at_most("peak, GiB", peak / 2**30, planned / 2**30)
        job.at_most("plan over peak", planned / peak, 1.15)


def _compare_with_the_card(
    job: Job, architecture: Architecture, update: float, token: float, has_targets: bool
) -> None:
    sizes, config = job.sizes, architecture.config
    groups = [(sizes.prompt_tokens - 1, [sizes.new_tokens] * sizes.group_size)] * sizes.prompts
    rate = (2 if architecture.lora else 3) * cost.forward_flops(config, groups) / update
    # A token must read every matrix, each prompt's keys and values, and on average half of each completion's.
    layers = sum(leaf.size for leaf in jax.tree.leaves(architecture.base.abstract_params()["layers"]))
    cached = sizes.prompts * (sizes.prompt_tokens + sizes.group_size * sizes.new_tokens // 2)
    read = 2 * (layers + config.vocab_size * config.hidden_size) + cost.decoding_bytes(architecture, cached, 0)
    job.record("update, TFLOP/s", rate / 1e12)
    job.record("update over the maker's peak", rate / platform.peak_flops("bfloat16"))
    job.record("decoding, ms a token", 1000 * token)
    shares = [
        ("update over the card's matmul rate", rate, job.earlier("card", "bfloat16 TFLOP/s"), UPDATE_TARGET),
        ("decoding over the card's memory rate", read / token, job.earlier("card", "memory TB/s"), DECODING_TARGET),
    ]
    for name, reached, trillions, target in shares:
        if trillions is not None and has_targets:
            job.target(name, reached / trillions / 1e12, target)
        elif trillions is not None:
            job.record(name, reached / trillions / 1e12)
    if not has_targets and not architecture.lora and (default := job.earlier("step", "step, s")):
        job.record("step over the default's", job.earlier(job.name, "step, s") / default)
