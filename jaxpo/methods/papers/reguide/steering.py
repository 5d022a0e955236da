"""The guided actor: the sampler with guidance in its last steps, and the phase that each episode has reached."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxpo import Metrics
from jaxpo.control.guidance import barrier_guidance, phase_guidance, soft_distance
from jaxpo.control.rollouts import Actor, Rollouts
from jaxpo.control.stored import Policy
from jaxpo.devices import hosts
from jaxpo.devices.mesh import put_on_mesh
from jaxpo.models.diffusion import Observations, PolicyNetwork, denoise, implied_action

from .dynamics import Dynamics, DynamicsNetwork
from .phases import Phases
from .settings import Guidance

if TYPE_CHECKING:
    from jaxtyping import Array, Bool, Float, Int

# The columns of an episode's notes. RECOVERED: the chunk before was guided, and has left the state near its phase.
PHASE, STREAK, GUIDED, RECOVERED = range(4)
_CHUNKS_TO_ADVANCE = 2


def guided(policy: Policy, dynamics: Dynamics, phases: Phases, settings: Guidance, key: jax.Array) -> Actor:
    rule = phase_guidance if settings.guidance == "phase" else barrier_guidance
    steps = policy.denoising_steps, settings.guided_steps or max(policy.denoising_steps // 5, 1)
    scalars = {name: np.array(getattr(settings, name), np.float32) for name in ("strength", "softness", "margin")}
    fixed = put_on_mesh((phases, scalars | {"centre": dynamics.centre, "unit": dynamics.unit}), policy.network.mesh)
    networks, weights = (policy.network, DynamicsNetwork.beside(policy)), (policy.params, dynamics.learner.params)

    def act(observations: Observations, ids: np.ndarray, notes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        chunks, notes = _sample(*networks, rule, *steps, weights, *fixed, key, *policy.placed(observations, ids, notes))
        return policy.executed(chunks), hosts.fetch(notes)

    return Actor(act, policy.history, notes=4)


def summarise(played: Rollouts, phases: Phases, execute: int) -> Metrics:
    """How often guidance acted, and how often the state was then near its phase in fact, not just in prediction."""
    episodes, metrics = played.trajectories, {"guided": float(played.notes[:, GUIDED].mean())}
    chunks = played.notes[(episodes.time % execute == 0) & (episodes.left > 0)]
    if phases.near is not None and chunks[:, GUIDED].any():
        metrics["recovered"] = float(chunks[:, RECOVERED].sum() / chunks[:, GUIDED].sum())
    return metrics


def advanced(
    phase: Int[Array, " N"], streak: Int[Array, " N"], is_nearer: Bool[Array, " N"]
) -> tuple[Int[Array, " N"], Int[Array, " N"]]:
    """The phase and the streak, after a chunk whose prediction `is_nearer` to the next phase, or is not."""
    streak = jnp.where(is_nearer, streak + 1, 0)
    moves = streak >= _CHUNKS_TO_ADVANCE
    return phase + moves, jnp.where(moves, 0, streak)


@functools.partial(jax.jit, static_argnums=range(5))
def _sample(
    network: PolicyNetwork,
    dynamics: DynamicsNetwork,
    rule: Callable[..., tuple[Array, Array]],
    steps: int,
    guided_steps: int,
    weights: tuple[Any, Any],
    phases: Phases,
    scalars: dict[str, Array],
    key: Array,
    observations: Observations,
    ids: Int[Array, "N 2"],
    notes: Int[Array, "N 4"],
) -> tuple[Float[Array, "N H A"], Int[Array, "N 4"]]:
    policy, phase = network.bind(weights[0]), notes[:, PHASE]
    latent = (policy.latent(observations) - scalars["centre"]) / scalars["unit"]
    # As in the authors' code, the last phase follows itself, so it is guided only beyond its own `near`.
    following = jnp.minimum(phase + 1, len(phases.targets) - 1)

    def distance(chunks: Array, phase: Array = phase) -> Array:
        return soft_distance(dynamics.predict(weights[1], latent, chunks), phases.targets[phase], scalars["softness"])

    def guide(noisy: Array, noise: Array, signal: Array) -> tuple[Array, Array]:
        band = {"low": phases.low[phase], "high": phases.high[phase]}
        steered, acts = rule(noisy, noise, signal, distance, strength=scalars["strength"], **band)
        if phases.near is not None:  # or it would pull an episode back to the phase that it is leaving
            acts &= distance(implied_action(noisy, noise, signal), following) > phases.near[following]
        return jnp.where(acts[:, None, None], steered, noise), acts

    predict_noise = functools.partial(policy.predict_noise, policy.encode(observations))
    chunks, fired = denoise(predict_noise, network.draws(key, ids, steps), guide, guided_steps)
    to_next = distance(chunks, following)
    is_nearer = (following > phase) & (to_next + scalars["margin"] < distance(chunks))
    is_back = jnp.zeros_like(fired)
    if phases.near is not None:
        is_nearer &= to_next < phases.near[following]
        is_back = soft_distance(latent, phases.targets[phase], scalars["softness"]) < phases.near[phase]
    recovered = is_back & (notes[:, GUIDED] > 0)
    return chunks, jnp.stack([*advanced(phase, notes[:, STREAK], is_nearer), fired, recovered], axis=1)
