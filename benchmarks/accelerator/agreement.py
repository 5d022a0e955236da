"""jaxpo's kernels against plain XLA, and its log-probabilities and gradients against transformers'."""

import dataclasses

import jax
import numpy as np

import jaxpo
from benchmarks.accelerator import workload
from benchmarks.accelerator.job import Job
from jaxpo import Episode, Task, Term, Turn, losses
from jaxpo.devices.compiler import Program
from jaxpo.errors import first_line
from jaxpo.models import attention
from jaxpo.models.architecture import Model
from jaxpo.models.attention import trial
from jaxpo.models.config import meshes_for
from jaxpo.models.families import read_config
from jaxpo.models.weights import read_weights
from jaxpo.training import forward
from jaxpo.training.step import accumulate_gradients

_FLOAT32_LIMIT = 1e-3
_BFLOAT16_LEEWAY = 2  # times the error that transformers has in mixed precision


def kernels(job: Job) -> None:
    """With the heads of other families, too."""
    config = read_config(workload.MODELS[job.sizes.small], job.sizes.small)
    variants = {"a window": {"window": 100, "sliding_layers": (0,)}}
    if not job.is_toy:
        variants |= {f"heads of {width}": {"head_dim": width} for width in (64, 128, 256)}
        variants |= {"ungrouped heads": {"num_key_value_heads": 16}, "a cap": {"attention_cap": 50.0}}
    for name, changes in variants.items():
        variant = dataclasses.replace(config, **changes)
        kernel = attention.kernel_for(jax.default_backend(), "bfloat16", variant)
        try:
            job.at_most(f"{kernel} with {name}, error", trial.largest_gap(kernel, variant, "bfloat16"), trial.TOLERANCE)
        except Exception as error:  # the other variants may still work
            job.equals(f"{kernel} with {name}", first_line(error)[:200], "a result")


def gradients(job: Job) -> None:
    """On one device and, where there are several, split along `fsdp` and along `tensor`."""
    config, answers = read_config(workload.MODELS[job.sizes.small], job.sizes.small), workload.uneven_answers(job.sizes)
    episodes = [
        Episode((0, 0), Task({}, "", one.group), (Turn(tuple(one.prompt), tuple(one.completion)),)) for one in answers
    ]
    batch = jaxpo.to_batch(episodes).with_columns(advantage=[one.advantage for one in answers])
    cases = [("float32", "data=1"), ("bfloat16", "data=1")]
    if jax.device_count() > 1:
        meshes = meshes_for(config, jax.device_count())
        cases += [("bfloat16", ",".join(f"{axis}={size}" for axis, size in meshes[i].items())) for i in (0, -1)]
    for dtype, mesh in cases:
        logp_error, gradient_error = _errors(job, batch, dtype, mesh)
        for name, error in (("mean log-prob error", logp_error), ("worst gradient's error", gradient_error)):
            theirs = job.earlier("transformers", f"{name} in mixed precision")
            limit = _FLOAT32_LIMIT if dtype == "float32" else _BFLOAT16_LEEWAY * theirs
            job.at_most(f"{name}, {dtype}, {mesh}", error, limit)


def _errors(job: Job, batch: jaxpo.Batch, dtype: str, mesh: str) -> tuple[float, float]:
    method, folder = jaxpo.methods.grpo(reward=workload.odd_share), job.scratch / job.sizes.small
    setup = jaxpo.setup(method, model=str(folder), data=job.rows_file(), dtype=dtype, mesh=mesh).setup
    params, reference = setup.load_params(), job.scratch / "reference"
    logp = forward.inspect_batch(Model(setup.architecture, params), batch, ["logp"], None)
    logp_error = np.abs(logp["logp"][batch.mask] - np.load(reference / "logp.npy")).mean()

    function, micro_batches, given = forward.prepare_loss(
        setup.architecture, batch, [Term("policy", losses.grpo)], 1, None
    )
    _, found = Program(accumulate_gradients, static_argnums=0)(function, params, micro_batches, given)
    errors, stored = [], read_weights(reference, found, setup.architecture.config)
    for ours, theirs in zip(*map(jax.tree.leaves, (found, stored)), strict=True):
        expected = np.stack(list(theirs.stream)).reshape(ours.shape)
        errors.append(np.linalg.norm(np.asarray(ours) - expected) / np.linalg.norm(expected))
    return float(logp_error), float(np.max(errors))
