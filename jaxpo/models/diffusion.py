"""A diffusion policy over chunks of actions (arXiv 2303.04137), and DDPM's sampler.

Axes: N chunks of H actions of A numbers, from W observations of O numbers, through latents of Z; K denoising steps.
An observation may also have images from C cameras, of Y by X pixels.
`signal` is the share of a noisy chunk's variance that is the action's, which the papers write as alpha bar.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh

from jaxpo.models.residual import Network, Residual
from jaxpo.models.vision import KEYPOINT_FEATURES, CameraEncoder, Cameras

if TYPE_CHECKING:
    from jaxtyping import Array, ArrayLike, Bool, Float, Int, UInt8

NOISE_LEVELS = 100
LATENT_SIZE = 64
SIZES = {"tiny": (128, 1), "small": (256, 2), "large": (1024, 4)}  # width and depth
_FREQUENCIES = 16

# From a noisy chunk, its predicted noise and its signal to the noise to use instead, and where that differs.
Guide = Callable[[jax.Array, jax.Array, jax.Array], tuple[jax.Array, jax.Array]]


@functools.cache
def signals() -> Float[np.ndarray, " NOISE_LEVELS"]:
    """The cosine schedule of arXiv 2102.09672, from the least noise to the most."""
    kept = np.cos((np.linspace(0, 1, NOISE_LEVELS + 1) + 0.008) / 1.008 * np.pi / 2) ** 2
    return np.cumprod(np.maximum(kept[1:] / kept[:-1], 0.001)).astype(np.float32)


def noised(action: Float[Array, "N H A"], noise: Float[Array, "N H A"], signal: ArrayLike) -> Float[Array, "N H A"]:
    return jnp.sqrt(signal) * action + jnp.sqrt(1 - signal) * noise


def implied_action(
    noisy: Float[Array, "N H A"], noise: Float[Array, "N H A"], signal: ArrayLike
) -> Float[Array, "N H A"]:
    return (noisy - jnp.sqrt(1 - signal) * noise) / jnp.sqrt(signal)


def denoise(
    predict_noise: Callable[[jax.Array, jax.Array], jax.Array],
    draws: Float[Array, "K N H A"],
    guide: Guide | None = None,
    guided_steps: int = 0,
) -> tuple[Float[Array, "N H A"], Bool[Array, " N"]]:
    """Chunks within [-1, 1], from standard normal draws, and whether the guide acted on each in the last steps."""
    levels = np.linspace(NOISE_LEVELS - 1, 0, len(draws)).round().astype(np.int32)
    schedule = (levels, signals()[levels], np.append(signals()[levels[1:]], np.float32(1)), jnp.roll(draws, -1, 0))

    def step(guide: Guide | None, carry: tuple[Array, Array], at: tuple[Array, ...]) -> tuple[Any, None]:
        (noisy, fired), (level, signal, after, draw) = carry, at
        noise = predict_noise(noisy, level)
        if guide is not None:
            noise, acted = guide(noisy, noise, signal)
            fired |= acted
        action, kept = jnp.clip(implied_action(noisy, noise, signal), -1, 1), signal / after
        mean = (jnp.sqrt(after) * (1 - kept) * action + jnp.sqrt(kept) * (1 - after) * noisy) / (1 - signal)
        return (mean + jnp.sqrt((1 - after) * (1 - kept) / (1 - signal)) * draw, fired), None

    carry, split = (draws[0], jnp.zeros(draws.shape[1], bool)), len(draws) - guided_steps
    for own, part in ((None, slice(split)), (guide, slice(split, len(draws)))):
        if len(levels[part]):
            carry, _ = jax.lax.scan(functools.partial(step, own), carry, tuple(array[part] for array in schedule))
    return carry


class Observations(NamedTuple):
    """One or many. The numbers are all that is no image, end to end."""

    numbers: Float[Any, "*N O"]
    images: UInt8[Any, "*N C Y X 3"] | None = None


@dataclasses.dataclass(frozen=True)
class PolicyShape:
    observation_size: int
    action_size: int
    history: int
    chunk: int
    width: int
    depth: int
    cameras: Cameras | None = None

    @property
    def latent_size(self) -> int:
        if self.cameras is None:
            return LATENT_SIZE
        return self.cameras.count * self.cameras.features + self.observation_size


class DiffusionPolicy(nnx.Module):
    def __init__(self, shape: PolicyShape, dtype: str, rngs: nnx.Rngs) -> None:
        flat = shape.chunk * shape.action_size
        if shape.cameras is None:
            self.encoder = Residual(shape.history * shape.observation_size, LATENT_SIZE, shape.width, 1, dtype, rngs)
            encoded = LATENT_SIZE
        else:
            self.cameras = nnx.List([CameraEncoder(shape.cameras, dtype, rngs) for _ in range(shape.cameras.count)])
            encoded = shape.history * (shape.cameras.count * KEYPOINT_FEATURES + shape.observation_size)
        self.denoiser = Residual(flat + encoded + 2 * _FREQUENCIES, flat, shape.width, shape.depth, dtype, rngs)

    def encode(self, observations: Observations) -> Float[Array, "N E"]:
        """What the denoiser is told of the W observations."""
        numbers, images = observations
        parts = [numbers.reshape(len(numbers), -1)]
        if images is None:
            return self.encoder(parts[0])
        frames = images.reshape(-1, *images.shape[2:])
        parts += [camera(frames[:, number]).reshape(len(numbers), -1) for number, camera in enumerate(self.cameras)]
        return jnp.concatenate(parts, axis=1)

    def latent(self, observations: Observations) -> Float[Array, "N Z"]:
        """The state that guidance works on. With cameras, it is of the latest observation alone."""
        numbers, images = observations
        if images is None:
            return self.encode(observations)
        views = [camera.pooled(images[:, -1, number]) for number, camera in enumerate(self.cameras)]
        return jnp.concatenate([*views, numbers[:, -1]], axis=1)

    def predict_noise(
        self, encoding: Float[Array, "N E"], noisy: Float[Array, "N H A"], level: Int[Array, " #N"]
    ) -> Float[Array, "N H A"]:
        level = jnp.broadcast_to(level, len(noisy))
        angles = level[:, None] * np.geomspace(1, 1 / NOISE_LEVELS, _FREQUENCIES, dtype=np.float32)
        inputs = jnp.concatenate([noisy.reshape(len(noisy), -1), encoding, jnp.sin(angles), jnp.cos(angles)], axis=1)
        signal = jnp.asarray(signals())[level, None, None]
        # At high noise the answer is nearly the input. Adding that in spares the network from learning to copy it.
        return jnp.sqrt(1 - signal) * noisy + jnp.sqrt(signal) * self.denoiser(inputs).reshape(noisy.shape)


@dataclasses.dataclass(frozen=True)
class PolicyNetwork(Network):
    shape: PolicyShape
    dtype: str
    mesh: Mesh

    def build(self, rngs: nnx.Rngs) -> DiffusionPolicy:
        return DiffusionPolicy(self.shape, self.dtype, rngs)

    def draws(self, key: Array, ids: Int[Array, "N 2"], steps: int) -> Float[Array, "K N H A"]:
        """A chunk's noise follows from its episode and its time alone, not from its neighbours in the batch."""

        def of_one(own: Array) -> Array:
            shape = (steps, self.shape.chunk, self.shape.action_size)
            return jax.random.normal(jax.random.fold_in(jax.random.fold_in(key, own[0]), own[1]), shape)

        return jax.vmap(of_one, out_axes=1)(ids)


@functools.partial(jax.jit, static_argnums=(0, 1))
def sample_chunks(
    network: PolicyNetwork, steps: int, params: dict, observations: Observations, key: Array, ids: Array
) -> Float[Array, "N H A"]:
    policy = network.bind(params)
    return denoise(
        functools.partial(policy.predict_noise, policy.encode(observations)), network.draws(key, ids, steps)
    )[0]


@functools.partial(jax.jit, static_argnums=0)
def latents(network: PolicyNetwork, params: dict, observations: Observations) -> Float[Array, "N Z"]:
    return network.bind(params).latent(observations)
