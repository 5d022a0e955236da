"""The projection head: the alignment score, the set-contrastive loss, and fitting.

An anchor's `side` is 1 if it is positive, -1 if it is negative, and 0 if it is padding.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxpo.errors import require, require_at_least

if TYPE_CHECKING:
    from jaxtyping import Array, ArrayLike, Bool, Float, Int

    AnchorSets = tuple[Float[np.ndarray, "B A D"], Int[np.ndarray, "B A"]]

_PATIENCE = 50  # steps without a lower held-out loss
_OF_CHANCE = 0.98  # the lowest of many held-out losses is a little lucky


@dataclasses.dataclass(frozen=True)
class Projection:
    """The metric in which completions are compared with anchors.

    Attributes:
        encoder: The frozen model that embeds completions, named as for --model; by default the starting policy.
        tau: The temperature of the distances. The lower it is, the more the nearest anchor alone counts.
        projection_size: The width of the head's output.
        projection_prompts: Training prompts to fit the head on. A quarter of them are held out, to stop the fit.
        projection_steps: The most AdamW steps of the fit.
        projection_lr: Their learning rate.
    """

    encoder: str | None = None
    tau: float = 0.3
    projection_size: int = 64
    projection_prompts: int = 256
    projection_steps: int = 1000
    projection_lr: float = 1e-3

    def __post_init__(self) -> None:
        require(self.tau > 0 and self.projection_lr > 0, "--tau and --projection-lr must be positive.")
        require_at_least(2, projection_size=self.projection_size, projection_prompts=self.projection_prompts)
        require_at_least(1, projection_steps=self.projection_steps)


@jax.jit
def project(head: Float[Array, "D K"], hidden: Float[Array, "*B D"]) -> Float[Array, "*B K"]:
    """`W h` at unit length. Zero stays zero, with a finite gradient."""
    z = jnp.matmul(hidden, head, precision="highest")
    return z * jax.lax.rsqrt((z**2).sum(-1, keepdims=True) + 1e-12)


@jax.jit
def alignment(
    z: Float[Array, "*B K"], anchors: Float[Array, "*B A K"], side: Int[Array, "*B A"], *, tau: float = 0.3
) -> Float[Array, "*B"]:
    """`s = m(z, P) - m(z, N)`, where `m(z, S) = log mean_{u in S} exp(-|z - u| / tau)`; NaN if either set is empty.

    By the triangle inequality it peaks at the positive anchors. With `z.u` in place of the distance it would peak in
    the direction of their difference from the negative ones, where no good answer lies.
    """
    chex.assert_shape(side, anchors.shape[:-1])
    distance = _distance(z[..., None, :], jnp.where(side[..., None] != 0, anchors, 0))
    score, defined = _contrast(-distance / tau, side)
    return jnp.where(defined, score, jnp.nan)


def set_contrastive(
    anchors: Float[Array, "*B A K"], side: Int[Array, "*B A"], *, tau: float = 0.3
) -> Float[Array, "*B"]:
    """`mean_P softplus(-s) / 2 + mean_N softplus(s) / 2` for each prompt, each anchor scored against the others.

    An anchor adds nothing if leaving it out leaves a set empty.
    """
    chex.assert_shape(side, anchors.shape[:-1])
    anchors = jnp.where(side[..., None] != 0, anchors, 0)
    distance = _distance(anchors[..., :, None, :], anchors[..., None, :, :])
    others = jnp.where(jnp.eye(side.shape[-1], dtype=bool), 0, side[..., None, :])
    score, defined = _contrast(-distance / tau, others)
    loss = jnp.where(defined & (side != 0), jax.nn.softplus(-side * score), 0)
    set_size = (side[..., :, None] == side[..., None, :]).sum(-1)
    return (loss / set_size).sum(-1) / 2


def _distance(z: Float[Array, "*B K"], u: Float[Array, "*B K"]) -> Float[Array, "*B"]:
    return jnp.sqrt(((z - u) ** 2).sum(-1) + 1e-8)  # anchors may be equal, and the gradient must stay finite


def _contrast(logits: Float[Array, "*B A"], side: Int[Array, "*B A"]) -> tuple[Float[Array, "*B"], Bool[Array, "*B"]]:
    def log_mean_exp(member: Bool[Array, "*B A"]) -> Float[Array, "*B"]:
        member |= ~member.any(-1, keepdims=True)  # a stand-in for an empty set keeps the gradient finite
        return jax.nn.logsumexp(jnp.where(member, logits, -jnp.inf), -1) - jnp.log(member.sum(-1))

    return log_mean_exp(side > 0) - log_mean_exp(side < 0), (side > 0).any(-1) & (side < 0).any(-1)


def fit(
    head: Float[ArrayLike, "D K"], hidden: Float[np.ndarray, "B A D"], side: Int[np.ndarray, "B A"], how: Projection
) -> tuple[Float[np.ndarray, "D K"], dict[str, float]]:
    """The head at the step of lowest loss on the last quarter of the prompts, which are not trained on."""
    split = len(side) - max(len(side) // 4, 1)
    train, held_out = jax.device_put(((hidden[:split], side[:split]), (hidden[split:], side[split:])))
    state, history = optax.adamw(how.projection_lr).init(head), []
    best, best_step = head, 0
    for step in range(how.projection_steps + 1):
        moved, state, losses = _fit_step(head, state, train, held_out, how.tau, how.projection_lr)
        history.append([float(loss) for loss in losses])
        if history[step][1] < history[best_step][1]:
            best, best_step = head, step
        if step - best_step >= _PATIENCE:
            break
        head = moved
    names = ("steps", "loss", "held_out_loss", "untrained_held_out_loss")
    metrics = dict(zip(names, (best_step, *history[best_step], history[0][1]), strict=True))
    chance = float(set_contrastive(jnp.zeros((*side[split:].shape, 1)), held_out[1]).mean())  # ln 2, with full sets
    return np.asarray(best), metrics | {"chance_loss": chance}


def require_better_than_chance(metrics: Mapping[str, float]) -> None:
    """A policy that is trained on a score that is noise drifts to whatever the noise likes."""
    loss, chance = metrics["held_out_loss"], metrics["chance_loss"]
    require(
        loss < _OF_CHANCE * chance,
        f"RRPO's head cannot tell good anchors from bad ones on held-out prompts: its loss there is {loss:.2f}, and "
        f"chance is {chance:.2f}. Raise --projection-prompts or --quota, try other --strata or --wrong-reference, or "
        "give a stronger --encoder or --model.",
    )


@jax.jit
def _fit_step(
    head: Float[Array, "D K"], state: Any, train: AnchorSets, held_out: AnchorSets, tau: float, lr: float
) -> tuple[Any, Any, tuple[Array, Array]]:
    def loss(head: Float[Array, "D K"], sets: AnchorSets) -> Float[Array, ""]:
        return set_contrastive(project(head, sets[0]), jnp.asarray(sets[1]), tau=tau).mean()

    value, gradient = jax.value_and_grad(loss)(head, train)
    updates, state = optax.adamw(lr).update(gradient, state, head)
    return optax.apply_updates(head, updates), state, (value, loss(head, held_out))
