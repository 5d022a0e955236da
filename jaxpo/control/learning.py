"""A step's updates through the shared train step: for any loss, and for cloning with the denoising loss."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxpo.context.nonfinite import require_finite
from jaxpo.control.context import ControlContext
from jaxpo.control.trajectories import Trajectories, joined
from jaxpo.devices import meter
from jaxpo.devices.mesh import batch_shards, put_on_mesh
from jaxpo.errors import InputError, did_you_mean, require
from jaxpo.models import diffusion
from jaxpo.models.diffusion import Observations, PolicyNetwork
from jaxpo.models.residual import Params
from jaxpo.models.vision import Cameras
from jaxpo.runs.procedure import Metrics
from jaxpo.training.step import Learner, LossFunction, train_step
from jaxpo.usercode import Function, describe_failure, inputs_of, name_of, split_hyperparameters, unwrap

if TYPE_CHECKING:
    from jaxtyping import Array, Float, Int, UInt8

LOSS_INPUTS = ("predicted_noise", "noise", "predicted_action", "action", "signal")
_AVERAGE_WARM_UP = 0.75  # Diffusion Policy's power


@meter.phase("update")
def update(
    learner: Learner,
    loss_function: LossFunction,
    examples: Mapping[str, np.ndarray | _Crops],
    ctx: ControlContext,
    hyperparameters: Any = None,
    lr: float | None = None,
    after_each: Callable[[Learner], None] = lambda learner: None,
) -> tuple[Learner, Metrics]:
    """An update on each batch of the examples, in order. The loss also gets a `weight` for each row."""
    training, mesh = ctx.setup.training, ctx.setup.mesh
    optimizer = training.optimizer if lr is None else dataclasses.replace(training.optimizer, lr=lr)
    settings = optimizer.hyperparameters(ctx.stage_step, ctx.stage.steps)
    size, shards = training.batch_size, batch_shards(mesh)
    rows = min(training.micro_batch_size or size, -(-size // shards)) * shards
    order = np.arange(-(-size // rows) * rows).reshape(-1, rows)
    weight, history = ((order < size) / size).astype(np.float32), []
    firsts, ready = list(range(0, size * training.updates_per_step, size)), []

    def read_next() -> None:
        if firsts:
            chosen = firsts.pop(0) + order % size
            batch = {name: values[chosen] for name, values in examples.items()} | {"weight": weight}
            ready.append(put_on_mesh(batch, mesh, None, "batch"))

    read_next()
    while ready:
        learner, metrics = train_step(
            learner, loss_function, ready.pop(), hyperparameters, optimizer.optimizer, settings, on_dispatch=read_next
        )
        require_finite(learner, ctx.step, ctx.step == ctx.setup.steps)
        after_each(learner)
        history.append(metrics)
    means = {name: float(np.mean([metrics[name] for metrics in history])) for name in history[0]}
    skipped = sum(int(metrics["nonfinite_updates"]) for metrics in history)
    return learner, means | {"lr": float(settings["lr"]), "nonfinite_updates": skipped}


def clone(
    learner: Learner,
    average: Params,
    sources: Sequence[tuple[Trajectories, float]],
    loss: Function,
    ctx: ControlContext,
    lr: float | None = None,
) -> tuple[Learner, Params, Metrics]:
    """Train on chunks from each source, which makes up its share of every batch. Returns the new average too."""
    training, interface, rng = ctx.setup.training, ctx.setup.interface, ctx.rng()
    shape, episodes = interface.shape, joined(*(own for own, _ in sources))
    states = _drawn_states(sources, training.updates_per_step, training.batch_size, rng)
    action = interface.actions.into(episodes.chunks(states, shape.chunk))
    examples: dict[str, np.ndarray | _Crops] = {
        "observations": interface.seen(episodes.histories(states, shape.history)),
        "action": action,
        "noise": rng.standard_normal(action.shape, np.float32),
        "level": rng.integers(diffusion.NOISE_LEVELS, size=len(action), dtype=np.int32),
    }
    if shape.cameras is not None:
        corners = rng.random((len(states), shape.history, shape.cameras.count, 2))
        examples["images"] = _Crops(episodes, states, corners, shape.cameras)

    def follow(learner: Learner) -> None:
        nonlocal average
        decay = min(training.ema, 1 - max(learner.updates, 1) ** -_AVERAGE_WARM_UP)
        average = _averaged(average, learner.params, np.float32(decay))

    cloning, floats = _prepared(loss, ctx)
    learner, metrics = update(learner, cloning, examples, ctx, floats, lr, follow)
    return learner, average, metrics


def _drawn_states(
    sources: Sequence[tuple[Trajectories, float]], batches: int, size: int, rng: np.random.Generator
) -> Int[np.ndarray, " N"]:
    """Batch after batch, numbered as in the sources end to end."""
    ends = np.round(np.cumsum([share for _, share in sources]) * size).astype(int)
    first, parts = 0, []
    for (episodes, _), count in zip(sources, np.diff(ends, prepend=0), strict=True):
        parts.append(first + rng.choice(np.flatnonzero(episodes.left), (batches, count)))
        first += len(episodes.actions)
    return np.concatenate(parts, axis=1).ravel()


@dataclasses.dataclass(frozen=True)
class _Crops:
    """The examples' images, read a batch at a time. A whole step's would take gigabytes."""

    episodes: Trajectories
    states: Int[np.ndarray, " N"]
    corners: Float[np.ndarray, "N W C 2"]
    cameras: Cameras

    def __getitem__(self, rows: Int[np.ndarray, "*B"]) -> UInt8[np.ndarray, "*B W C Y X 3"]:
        images = self.episodes.image_histories(self.states[rows.ravel()], self.corners.shape[1])
        return self.cameras.cropped(images.reshape(*rows.shape, *images.shape[1:]), self.corners[rows])


@jax.jit
def _averaged(average: Params, params: Params, decay: Array) -> Params:
    return jax.tree.map(lambda old, new: decay * old + (1 - decay) * new, average, params)


@dataclasses.dataclass(frozen=True)
class Cloning:
    """A user's loss as the train step takes it."""

    network: PolicyNetwork
    loss: Function
    constants: tuple[tuple[str, Any], ...]

    def __call__(self, params: Params, batch: dict[str, Array], settings: dict[str, Array]) -> tuple[Array, dict]:
        policy, signal = self.network.bind(params), jnp.asarray(diffusion.signals())[batch["level"], None, None]
        noisy = diffusion.noised(batch["action"], batch["noise"], signal)
        observations = Observations(batch["observations"], batch.get("images"))
        predicted = policy.predict_noise(policy.encode(observations), noisy, batch["level"])
        implied = diffusion.implied_action(noisy, predicted, signal)
        offered = batch | {"predicted_noise": predicted, "predicted_action": implied, "signal": signal}
        found = self.loss(*(offered[name] for name in inputs_of(self.loss)), **settings, **dict(self.constants))
        values, metrics = found if isinstance(found, tuple) else (found, {})

        def mean(values: Array) -> Array:
            about = f"The loss {name_of(self.loss)} must not reduce over chunks: it gave the shape {jnp.shape(values)}"
            require(jnp.shape(values)[:1] == noisy.shape[:1], f"{about} for {noisy.shape}.")
            return batch["weight"] @ values.reshape(len(noisy), -1).astype(jnp.float32).mean(axis=1)

        return mean(values), {name: mean(value) for name, value in metrics.items()}


def _prepared(loss: Function, ctx: ControlContext) -> tuple[Cloning, dict[str, np.float32]]:
    floats, constants = split_hyperparameters(loss, max(ctx.step, 1))
    return Cloning(ctx.setup.network, unwrap(loss)[0], tuple(constants.items())), floats


def check_loss(loss: Function, ctx: ControlContext) -> None:
    for name in inputs_of(loss):
        known = f"Known names: {', '.join(LOSS_INPUTS)}.{did_you_mean(name, LOSS_INPUTS)}"
        require(name in LOSS_INPUTS, f"The loss {name_of(loss)} asks for {name!r}, which is not provided. {known}")
    shape, (cloning, floats) = ctx.setup.interface.shape, _prepared(loss, ctx)
    chunks = np.zeros((3, shape.chunk, shape.action_size), np.float32)
    batch: dict[str, Any] = {"observations": np.zeros((3, shape.history, shape.observation_size), np.float32)}
    batch |= {"action": chunks, "noise": chunks, "level": np.zeros(3, np.int32), "weight": np.ones(3, np.float32)}
    if shape.cameras is not None:
        batch["images"] = np.zeros((3, shape.history, shape.cameras.count, *shape.cameras.crop, 3), np.uint8)
    try:
        jax.eval_shape(cloning, ctx.setup.network.abstract_params(), batch, floats)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"The loss {name_of(loss)} fails: {describe_failure(error)}.") from error
