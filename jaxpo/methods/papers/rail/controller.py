"""A small network that predicts what an intervention gains, and its training on recent traces. All of it is pure."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

if TYPE_CHECKING:
    from jaxtyping import Array, ArrayLike, Float, Int

TRACES = 2048
_WIDTHS = (32, 32)
_HUBER, _DECAY = 0.1, 0.95
_UPDATES = 32  # for each training step
_OPTIMIZER = optax.adamw(1e-3, weight_decay=1.0)


class Traces(NamedTuple):
    """The latest interventions, oldest first. A `step` of 0 is an empty place."""

    features: Float[np.ndarray, "K F"]
    gain: Float[np.ndarray, " K"]
    predicted: Float[np.ndarray, " K"]  # before the gain was known
    step: Int[np.ndarray, " K"]


class Controller(NamedTuple):
    layers: list[tuple[Float[Array, "I O"], Float[Array, " O"]]]
    moments: list[Array]  # the optimizer's, as leaves, so that a checkpoint names none of its classes


def no_traces(features: int) -> Traces:
    zeros = np.zeros(TRACES, np.float32)
    return Traces(np.zeros((TRACES, features), np.float32), zeros, zeros, np.zeros(TRACES, np.int32))


def appended(traces: Traces, new: Traces) -> Traces:
    return Traces._make(np.concatenate([a, b], dtype=a.dtype)[-TRACES:] for a, b in zip(traces, new, strict=True))


def new_controller(key: Array, features: int) -> Controller:
    """It starts by predicting 0 everywhere."""
    shapes = list(itertools.pairwise((features, *_WIDTHS)))
    weights = map(jax.nn.initializers.lecun_normal(), jax.random.split(key, len(shapes)), shapes)
    layers = [(weight, jnp.zeros(weight.shape[1])) for weight in (*weights, jnp.zeros((_WIDTHS[-1], 1)))]
    return Controller(layers, jax.tree.leaves(_OPTIMIZER.init(layers)))


@jax.jit
def predict(controller: Controller, features: Float[ArrayLike, "... F"]) -> Float[Array, "..."]:
    hidden = jnp.asarray(features)
    for weight, bias in controller.layers[:-1]:
        hidden = jnp.tanh(hidden @ weight + bias)
    weight, bias = controller.layers[-1]
    return (hidden @ weight + bias)[..., 0]


def loss(controller: Controller, traces: Traces, step: int) -> Float[Array, ""]:
    """The Huber loss of each trace, weighted by `0.95 ** age` in steps."""
    weight = jnp.where(traces.step > 0, _DECAY ** (step - traces.step), 0)
    errors = optax.huber_loss(predict(controller, traces.features), traces.gain, delta=_HUBER)
    return (weight * errors).sum() / jnp.maximum(weight.sum(), jnp.finfo(jnp.float32).tiny)


@jax.jit
def fit(controller: Controller, traces: Traces, step: int) -> tuple[Controller, Float[Array, ""]]:
    """A few updates on all the traces, and the loss before the last."""
    structure = jax.tree.structure(_OPTIMIZER.init(controller.layers))

    def update(now: Controller, _: None) -> tuple[Controller, Array]:
        value, gradient = jax.value_and_grad(lambda layers: loss(Controller(layers, []), traces, step))(now.layers)
        changes, moments = _OPTIMIZER.update(gradient, jax.tree.unflatten(structure, now.moments), now.layers)
        return Controller(optax.apply_updates(now.layers, changes), jax.tree.leaves(moments)), value

    controller, losses = jax.lax.scan(update, controller, length=_UPDATES)
    return controller, losses[-1]
