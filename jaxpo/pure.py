"""The trainer's optimizer step as a pure function, for a loop of your own under `jit`, `pmap` or `shard_map`."""

import dataclasses
import functools
import weakref
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxpo import extremes
from jaxpo.context.context import Context
from jaxpo.errors import require, require_at_least
from jaxpo.training import forward, vocabulary
from jaxpo.training.batch import Batch
from jaxpo.training.objective import Term
from jaxpo.training.pairs import inputs_needed
from jaxpo.training.step import LossFunction, PyTree, Stack, init_learner, optimizer_step
from jaxpo.usercode import Function

__all__ = ["batch_work", "custom_work", "init", "step"]

_old_logps: dict[int, np.ndarray] = {}  # by a batch's tokens, which its copies with other columns share


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Work:
    """Everything about one step but the state. Every array has a leading axis of shards."""

    loss_function: LossFunction = dataclasses.field(metadata={"static": True})
    optimizer: str | Function = dataclasses.field(metadata={"static": True})
    shards: int = dataclasses.field(metadata={"static": True})
    micro_batches: PyTree
    hyperparameters: PyTree
    optimizer_settings: PyTree
    has_signal: Any


def init(ctx: Context, params: PyTree = None) -> tuple[PyTree, PyTree]:
    """The state to step: weights in float32, by default those of the context's model, and the optimizer's state."""
    if params is None:
        return ctx.setup.new_learner()[:2]
    masters = jax.tree.map(lambda weight: jnp.asarray(weight, jnp.float32), params)
    return init_learner(masters, ctx.setup.training.optimizer)[:2]


def batch_work(ctx: Context, batch: Batch, *terms: Term, shards: int = 1) -> Work:
    """A step of the context's model on this objective, with the batch packed for `shards` devices."""
    setup = ctx.setup
    architecture, size = setup.architecture, setup.training.micro_batch_size
    require_at_least(1, shards=shards)
    require(terms, "batch_work needs at least one Term.")
    require(architecture.mesh.size == 1, "Each device runs the whole model here, so set it up with mesh='data=1'.")
    require(architecture.lora is None, "batch_work trains every weight, so leave out lora_rank.")
    # Without this, a second step on the batch would never be clipped.
    if "old_logp" in inputs_needed(terms) and "old_logp" not in batch.columns:
        batch = batch.with_columns(old_logp=_old_logp(ctx, batch))
    frozen = vocabulary.models_needed(inputs_needed(terms))
    require(
        not frozen,
        f"batch_work runs the policy alone, so a loss cannot ask for the {min(frozen, default='')} model's states.",
    )
    function, stack, settings = forward.pack_loss(architecture, batch, terms, ctx.step, size, shards)
    micro_batches = jax.tree.map(lambda array: np.moveaxis(array[:, :, None], 1, 0), stack.micro_batches)
    work = _work(
        ctx, function, micro_batches, forward.Given(settings), bool(batch.mask.any()), "value" in inputs_needed(terms)
    )
    return dataclasses.replace(work, micro_batches=Stack(micro_batches, np.full(shards, stack.used)))


def _old_logp(ctx: Context, batch: Batch) -> np.ndarray:
    """Under the context's weights when the batch was first seen, which are taken to have sampled it."""
    if id(batch.tokens) not in _old_logps:
        size = ctx.training.micro_batch_size
        _old_logps[id(batch.tokens)] = forward.inspect_batch(ctx.models["policy"], batch, ["logp"], size)["logp"]
        weakref.finalize(batch.tokens, _old_logps.pop, id(batch.tokens))
    return _old_logps[id(batch.tokens)]


def custom_work(ctx: Context, loss_function: LossFunction, micro_batches: PyTree, hyperparameters: PyTree = ()) -> Work:
    """A step of any model, with the context's optimizer and its learning rate at the context's step.

    Args:
        loss_function: From the weights, one micro-batch and the hyperparameters to that micro-batch's share of the
            loss, and a dict of its shares of any metrics. Shares are summed.
        micro_batches: Arrays whose two leading axes are the shards, and the micro-batches of each.
        hyperparameters: Numbers that may change without another compilation.
    """
    leading = {np.shape(array)[:2] for array in jax.tree.leaves(micro_batches)}
    is_stacked = len(leading) == 1 and len(min(leading)) == 2
    require(is_stacked, f"Every array must start with the same [shards, micro-batches], not {sorted(leading)}.")
    return _work(ctx, loss_function, micro_batches, hyperparameters, True, True)


def _work(
    ctx: Context, function: LossFunction, micro_batches: PyTree, given: PyTree, has_signal: bool, trains_head: bool
) -> Work:
    require(ctx.step >= 1, "Steps count from 1: use ctx.at(step).")
    training, shards = ctx.setup.training, len(jax.tree.leaves(micro_batches)[0])
    optimizer_settings = training.optimizer.hyperparameters(ctx.step, training.steps, trains_head)
    same = jax.tree.map(
        lambda value: np.broadcast_to(value, (shards, *np.shape(value))), (given, optimizer_settings, has_signal)
    )
    return Work(function, training.optimizer.optimizer, shards, micro_batches, *same)


def step(state: PyTree, work: Work, axis_name: str | None = None) -> tuple[PyTree, dict[str, jax.Array]]:
    """The new state and the metrics. Over several devices, `work` is split along `axis_name` and `state` is not."""
    devices = 1 if axis_name is None else jax.lax.axis_size(axis_name)
    require(work.shards == devices, f"This work has {work.shards} shards, but axis_name={axis_name!r} has {devices}.")
    if work.has_signal.ndim:  # `pmap` removes the leading axis, and `shard_map` and `jit` leave it at 1
        require(len(work.has_signal) == 1, f"Split the work along {axis_name!r}, a shard for each device.")
        is_checked = axis_name is not None and jax.lax.axis_index(axis_name).aval.manual_axis_type.varying
        require(not is_checked, "Give shard_map check_vma=False: the step sums the gradients itself.")
        work = jax.tree.map(lambda array: array[0], work)
    combine = functools.partial(extremes.over_devices, axis_name=axis_name) if axis_name else lambda found: found
    arrays = work.micro_batches, work.hyperparameters, work.optimizer_settings, work.has_signal
    state, metrics = optimizer_step(work.loss_function, work.optimizer, combine, state, *arrays)
    return state, {name: extremes.unwrapped(metric) for name, metric in metrics.items()}
