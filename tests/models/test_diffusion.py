"""The sampler against distributions whose noise is known in closed form."""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxpo.devices.mesh import make_mesh
from jaxpo.models import diffusion
from jaxpo.models.diffusion import PolicyNetwork, PolicyShape

MEANS, WEIGHTS, SPREAD = np.array([-0.6, 0.5]), np.array([0.3, 0.7]), 0.08


def exact_noise(noisy, level):
    """Of a mixture of two normals, each with the same mean in all of a chunk's numbers."""
    signal = jnp.asarray(diffusion.signals())[level]
    variance, away = signal * SPREAD**2 + 1 - signal, noisy[..., None] - jnp.sqrt(signal) * MEANS
    share = jax.nn.softmax(np.log(WEIGHTS) - (away**2).sum((1, 2), keepdims=True) / (2 * variance))
    return jnp.sqrt(1 - signal) * (share * away).sum(-1) / variance


def test_the_schedule_is_the_cosine_one():
    expected = [math.cos((k / 100 + 0.008) / 1.008 * math.pi / 2) ** 2 for k in range(100)]
    np.testing.assert_allclose(diffusion.signals()[:-1], np.array(expected[1:]) / expected[0], rtol=1e-6)
    assert 0 < diffusion.signals()[-1] < 1e-6


def sampled_spread(steps):
    """Of one normal, in float64. DDPM's smaller variance narrows it, and more so with fewer steps."""
    signals, variance = [*diffusion.signals()[np.linspace(99, 0, steps).round().astype(int)].tolist(), 1.0], 1.0
    for now, after in itertools.pairwise(signals):
        beta, to_action = 1 - now / after, now**0.5 * SPREAD**2 / (now * SPREAD**2 + 1 - now)
        slope = (after**0.5 * beta * to_action + (1 - beta) ** 0.5 * (1 - after)) / (1 - now)
        variance = slope**2 * variance + beta * (1 - after) / (1 - now)
    return variance**0.5


@pytest.mark.parametrize("steps", [100, 20])
def test_the_sampler_recovers_two_modes(steps):
    draws = jax.random.normal(jax.random.key(0), (steps, 4000, 2, 2))
    chunks = np.asarray(diffusion.denoise(exact_noise, draws)[0]).reshape(4000, 4)
    is_right = chunks.mean(1) > 0
    assert is_right.mean() == pytest.approx(WEIGHTS[1], abs=0.03)
    for mean, own in zip(MEANS, (chunks[~is_right], chunks[is_right]), strict=True):
        np.testing.assert_allclose(own.mean(0), mean, atol=0.01)
        assert own.std() == pytest.approx(sampled_spread(steps), rel=0.03)


def test_a_guide_acts_only_in_the_last_steps():
    draws = jax.random.normal(jax.random.key(0), (10, 3, 2, 2))
    levels = np.linspace(99, 0, 10).round().astype(int)

    def reporter(noisy, noise, signal):
        return noise, signal == diffusion.signals()[levels[6:9]]

    chunks, fired = diffusion.denoise(exact_noise, draws, reporter, guided_steps=3)
    assert fired.tolist() == [False, True, True]
    np.testing.assert_allclose(chunks, diffusion.denoise(exact_noise, draws)[0], atol=1e-6)


def test_a_chunk_depends_on_neither_its_neighbours_nor_the_mesh():
    rng, shape = np.random.default_rng(0), PolicyShape(5, 2, history=2, chunk=4, width=16, depth=1)
    observations, ids = rng.normal(size=(4, 2, 5)).astype(np.float32), np.array([[7, 0], [7, 8], [9, 0], [3, 8]])

    def sample(rows, **mesh):
        network = PolicyNetwork(shape, "float32", make_mesh(mesh))
        params = network.random_params(jax.random.key(1))
        seen = diffusion.Observations(observations[rows])
        return np.asarray(diffusion.sample_chunks(network, 5, params, seen, jax.random.key(2), ids[rows]))

    alone = sample([0, 1, 2, 3])
    np.testing.assert_allclose(sample([3, 1, 1, 0]), alone[[3, 1, 1, 0]], atol=1e-4)
    np.testing.assert_allclose(sample([0, 1, 2, 3], data=2, fsdp=2, tensor=2), alone, atol=1e-4)
    assert np.abs(alone).max() <= 1 + 1e-5 and np.abs(alone[0] - alone[1]).max() > 0.1
