"""Steering a denoising step toward states that succeeded. Axes are those of `models.diffusion`, with M targets."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp

from jaxpo.models.diffusion import implied_action

if TYPE_CHECKING:
    from jaxtyping import Array, ArrayLike, Bool, Float

Distance = Callable[[jax.Array], jax.Array]  # from chunks [N H A] to [N]; each row depends on its own chunk alone


def soft_distance(
    latent: Float[Array, "*N Z"], targets: Float[Array, "*#N M Z"], softness: Array | float
) -> Float[Array, "*N"]:
    """A soft minimum of the squared distances to the targets: `-tau log sum_m exp(-|z - c_m|^2 / tau)`."""
    squared = ((latent[..., None, :] - targets) ** 2).sum(-1)
    return -softness * jax.nn.logsumexp(-squared / softness, axis=-1)


def phase_guidance(
    noisy: Float[Array, "N H A"],
    noise: Float[Array, "N H A"],
    signal: ArrayLike,
    distance: Distance,
    *,
    low: Array | float,
    high: Array | float,
    strength: ArrayLike,
) -> tuple[Float[Array, "N H A"], Bool[Array, " N"]]:
    """ReGuide's step (arXiv 2606.28939): the noise to use instead, and which rows were inside the band.

    Where `low < distance(A0) < high` for the implied action `A0`, that action becomes
    `A0 - strength sqrt(1 - signal) d distance / d A0`. Other rows get back their noise, bit for bit.
    """
    found, gradient = _with_gradient(distance, implied_action(noisy, noise, signal))
    inside = (low < found) & (found < high)
    # The noise that the moved action implies, without the cancellation of working it out from that action.
    return jnp.where(inside[:, None, None], noise + strength * jnp.sqrt(signal) * gradient, noise), inside


def barrier_guidance(
    noisy: Float[Array, "N H A"],
    noise: Float[Array, "N H A"],
    signal: ArrayLike,
    distance: Distance,
    *,
    low: Array | float,
    high: Array | float,
    strength: ArrayLike,
) -> tuple[Float[Array, "N H A"], Bool[Array, " N"]]:
    """LPB's step (arXiv 2508.05941): classifier guidance, with the distance and its gradient at the noisy chunk."""
    found, gradient = _with_gradient(distance, noisy)
    inside = (low < found) & (found < high)
    return jnp.where(inside[:, None, None], noise + strength * jnp.sqrt(1 - signal) * gradient, noise), inside


def _with_gradient(distance: Distance, chunks: Array) -> tuple[Array, Array]:
    found, pull_back = jax.vjp(distance, chunks)
    return found, pull_back(jnp.ones_like(found))[0]
