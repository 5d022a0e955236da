"""One optimizer step, for any parameters, any loss function and any pytree of micro-batches."""

import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import NamedSharding, PartitionSpec

from jaxpo import extremes
from jaxpo.codec import stored_by_name
from jaxpo.devices import hosts, platform, signals
from jaxpo.devices.compiler import Program
from jaxpo.errors import InputError
from jaxpo.training.optimizer import Optimizer
from jaxpo.training.transformations import transformation, unstacked
from jaxpo.usercode import Function, describe_failure, name_of

_SECONDS_THAT_MEAN_COMPILING = 1.0

PyTree = Any
# From parameters, one micro-batch and hyperparameters to that micro-batch's share of the loss and of each metric.
# Shares are summed, never averaged, unless they are a `Max` or a `Min`. Equal functions share a compilation.
LossFunction = Callable[[PyTree, PyTree, PyTree], tuple[jax.Array, dict[str, jax.Array]]]


@stored_by_name
class Learner(NamedTuple):
    """What an update changes. An update reuses the arrays' memory, so the learner that it was given is spent.

    Attributes:
        params: The float32 master weights.
        opt_state: The optimizer's state.
        updates: How many updates were applied.
        nonfinite_streak: How many of the latest updates in a row had a non-finite loss or gradient.
    """

    params: PyTree
    opt_state: PyTree
    updates: int = 0
    nonfinite_streak: int = 0

    def packed(self) -> "Learner":
        """A second learner as a slot keeps it: without optax's classes, which may move between releases."""
        return self._replace(opt_state=by_path(self.opt_state))


class Stack(NamedTuple):
    """Micro-batches of which only the first `used` count, so that their number can vary within one compilation."""

    micro_batches: PyTree
    used: Any


def abstract_state(params: PyTree, optimizer: str | Function) -> PyTree:
    """The shapes of the optimizer's state. Each part that mirrors a weight, in path and shape, is split as that is."""
    tx = transformation(optimizer, 1.0, **Optimizer().hyperparameters(1, 1))
    any_sharding = jax.tree.leaves(params)[0].sharding
    is_named = isinstance(any_sharding, NamedSharding)
    replicated = NamedSharding(any_sharding.mesh, PartitionSpec()) if is_named else any_sharding

    def layers_of(stack: Any) -> list[jax.ShapeDtypeStruct]:
        sharding = stack.sharding.update(spec=stack.sharding.spec[1:]) if is_named else stack.sharding
        return [jax.ShapeDtypeStruct(stack.shape[1:], stack.dtype, sharding=sharding)] * stack.shape[0]

    weights = dict(jax.tree.leaves_with_path(params))
    if optimizer not in ("adamw", "sgd"):
        weights = dict(jax.tree.leaves_with_path(unstacked(params, layers_of)))

    def placed(path: tuple[Any, ...], leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        mirrored = next((weights[path[start:]] for start in range(len(path) + 1) if path[start:] in weights), None)
        sharding = mirrored.sharding if mirrored is not None and mirrored.shape == leaf.shape else replicated
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

    return jax.tree.map_with_path(placed, jax.eval_shape(tx.init, params))


def check_optimizer(params: PyTree, optimizer: str | Function) -> None:
    """Trace an update by an optimizer of the user's, on weights of these shapes."""

    def update(params: PyTree, settings: PyTree, loss: jax.Array) -> PyTree:
        tx = transformation(optimizer, loss, **settings)
        return tx.update(params, tx.init(params), params, value=loss)

    if callable(optimizer):
        try:
            jax.eval_shape(update, params, Optimizer().hyperparameters(1, 1), jnp.float32(0))
        except InputError:
            raise
        except Exception as error:
            given = "It is given the gradients, its state, the weights and the loss as `value`; its rate is traced."
            raise InputError(f"--optimizer {name_of(optimizer)} fails: {describe_failure(error)}. {given}") from error


def init_learner(params: PyTree, optimizer: Optimizer) -> Learner:
    """A learner whose every array is placed as the step will return it, so the second step does not compile again."""
    placement = jax.tree.map(lambda leaf: leaf.sharding, abstract_state(params, optimizer.optimizer))
    leaves, structure = jax.tree.flatten(placement)
    return Learner(params, _compiled_init(optimizer.optimizer, structure, tuple(leaves))(params))


def by_path(tree: PyTree) -> dict[str, Any]:
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in jax.tree.leaves_with_path(tree)
    }


def unpacked(learner: Learner, optimizer: Optimizer) -> Learner:
    like = abstract_state(learner.params, optimizer.optimizer)
    moments = [learner.opt_state[name] for name in by_path(like)]
    return learner._replace(opt_state=jax.tree.unflatten(jax.tree.structure(like), moments))


def train_step(
    learner: Learner,
    loss_function: LossFunction,
    micro_batches: PyTree,
    hyperparameters: PyTree,
    optimizer: str | Function,
    optimizer_settings: PyTree,
    *,
    has_signal: bool = True,
    on_dispatch: Callable[[], None] = lambda: None,
) -> tuple[Learner, dict[str, Any]]:
    """Sum the gradients over the leading axis of `micro_batches` and apply them.

    The weights and the optimizer's state stay as they are if the gradient is not finite, or without `has_signal`,
    where momentum alone would move them. The host calls `on_dispatch` while the device works.
    """
    state = (learner.params, learner.opt_state)
    step = compiled_step(loss_function, optimizer, state)
    with signals.SAVING:  # waits for a checkpoint of the weights that this is about to use up
        started = time.perf_counter()
    (params, opt_state), metrics = step(state, micro_batches, hyperparameters, optimizer_settings, has_signal)
    if time.perf_counter() - started > _SECONDS_THAT_MEAN_COMPILING:
        platform.release_freed_memory()
    on_dispatch()
    metrics = jax.tree.map(float, hosts.fetch(metrics))
    skipped = metrics["nonfinite_updates"] > 0
    updates = learner.updates + (has_signal and not skipped)
    return Learner(params, opt_state, updates, learner.nonfinite_streak + 1 if skipped else 0), metrics


def accumulate_gradients(
    loss_function: LossFunction, params: PyTree, micro_batches: PyTree, hyperparameters: PyTree
) -> tuple[tuple[jax.Array, dict[str, jax.Array]], PyTree]:
    """The summed loss and metrics, and the summed gradients."""
    stacked = len(jax.tree.leaves(micro_batches)[0])
    micro_batches, used = micro_batches if isinstance(micro_batches, Stack) else (micro_batches, stacked)

    def share(params: PyTree, index: Any) -> PyTree:
        micro_batch = jax.tree.map(lambda array: jnp.asarray(array)[index], micro_batches)
        return loss_function(params, micro_batch, hyperparameters)

    if stacked == 1:
        return jax.value_and_grad(share, has_aux=True)(params, 0)

    @jax.jit  # traced once, for its shapes and for the loop
    def with_share(index: jax.Array, gradients: PyTree) -> PyTree:
        # Each layer's gradient is added where the sum is, which saves a whole copy of the weights.
        sums = jax.tree.map(jax.new_ref, gradients)
        loss, backward, metrics = jax.vjp(lambda params: share(params, index), params, has_aux=True)
        backward.with_refs(sums)(jnp.ones_like(loss))  # type: ignore[attr-defined]
        return (loss, metrics), jax.tree.map(jax.freeze, sums)

    def add(index: jax.Array, totals: PyTree) -> PyTree:
        found, gradients = with_share(index, totals[1])
        return extremes.added(totals[0], found), gradients

    zeros = extremes.starting_totals(jax.eval_shape(with_share, jnp.int32(0), params))
    return jax.lax.fori_loop(jnp.int32(0), used, add, zeros)


def optimizer_step(
    loss_function: LossFunction,
    optimizer: str | Function,
    combine: Callable[[PyTree], PyTree],
    state: PyTree,
    micro_batches: PyTree,
    hyperparameters: PyTree,
    optimizer_settings: PyTree,
    has_signal: jax.Array,
) -> tuple[PyTree, dict[str, jax.Array]]:
    """The pure step. `combine` is given the loss, metrics and gradients of this program's micro-batches."""
    params, opt_state = state
    (loss, metrics), gradients = combine(accumulate_gradients(loss_function, params, micro_batches, hyperparameters))
    norm = optax.tree.norm(gradients)
    finite = jnp.isfinite(norm) & jnp.isfinite(loss)

    def updated() -> PyTree:
        tx = transformation(optimizer, norm, **optimizer_settings)
        updates, moved = tx.update(gradients, opt_state, params, value=loss)
        return optax.apply_updates(params, updates), optax.tree.cast_like(moved, opt_state)

    # Selecting with `where` instead would make XLA copy Adam's moments before it updates them in place.
    state = jax.lax.cond(finite & has_signal, updated, lambda: (params, opt_state))
    return state, {**metrics, "loss": loss, "grad_norm": norm, "nonfinite_updates": ~finite}


def compiled_step(loss_function: LossFunction, optimizer: str | Function, state: PyTree) -> Any:
    """`optimizer_step` on a mesh. It returns the state split as it was given, and reuses its memory."""
    shardings, structure = jax.tree.flatten(jax.tree.map(lambda leaf: leaf.sharding, state))
    return _compiled(loss_function, optimizer, structure, tuple(shardings))


@functools.lru_cache(maxsize=64)
def _compiled_init(optimizer: str | Function, structure: Any, shardings: tuple[Any, ...]) -> Any:
    """The starting state depends on none of the optimizer's settings, so runs that differ in them share this."""
    tx = transformation(optimizer, 1.0, **Optimizer().hyperparameters(1, 1))
    return jax.jit(tx.init, out_shardings=jax.tree.unflatten(structure, shardings))


@functools.lru_cache(maxsize=64)
def _compiled(
    loss_function: LossFunction, optimizer: str | Function, structure: Any, shardings: tuple[Any, ...]
) -> Any:
    placement = jax.tree.unflatten(structure, shardings)

    def split_as_the_weights(found: PyTree) -> PyTree:
        return found[0], jax.lax.with_sharding_constraint(found[1], placement[0])

    step = functools.partial(optimizer_step, loss_function, optimizer, split_as_the_weights)
    return Program(step, donate_argnums=0, out_shardings=(placement, None)).jitted
