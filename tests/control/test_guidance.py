import jax
import numpy as np
import pytest

from jaxpo.control import denoising_loss, phase_guidance, soft_distance
from jaxpo.control.guidance import barrier_guidance


def case(seed):
    """A linear dynamics model, whose distance and gradient are also given in float64."""
    rng = np.random.default_rng(seed)
    noisy, noise = rng.normal(size=(2, 16, 3, 2)).astype(np.float32)
    matrix, targets, signal = rng.normal(size=(6, 4)) / 3, rng.normal(size=(5, 4)), rng.uniform(0.8, 0.99)

    def exact(chunks):
        away = (chunks.reshape(-1, 6).astype(float) @ matrix)[:, None] - targets
        weights = np.exp(-(away**2).sum(-1) / 0.5)
        gradient = 2 * (weights[..., None] * away).sum(1) / weights.sum(1, keepdims=True) @ matrix.T
        return -0.5 * np.log(weights.sum(1)), gradient.reshape(chunks.shape)

    return noisy, noise, signal, lambda chunks: soft_distance(chunks.reshape(-1, 6) @ matrix, targets, 0.5), exact


@pytest.mark.parametrize("seed", range(5))
def test_guidance_is_the_papers_step_inside_the_band_and_nothing_outside(seed):
    noisy, noise, signal, distance, exact = case(seed)
    action = (noisy - np.sqrt(1 - signal) * noise) / np.sqrt(signal)
    before, gradient = exact(action)
    low, high = np.percentile(before, [25, 75])
    found, inside = jax.device_get(phase_guidance(noisy, noise, signal, distance, low=low, high=high, strength=0.3))
    assert inside.tolist() == ((low < before) & (before < high)).tolist() and inside.sum() == 8
    np.testing.assert_array_equal(found[~inside], noise[~inside])
    moved = action - 0.3 * np.sqrt(1 - signal) * gradient
    np.testing.assert_allclose(
        found[inside], ((noisy - np.sqrt(signal) * moved) / np.sqrt(1 - signal))[inside], atol=1e-4
    )
    after = exact((noisy - np.sqrt(1 - signal) * found) / np.sqrt(signal))[0]
    assert (after < before)[inside].all()


def test_lpb_guides_the_noisy_chunk_above_a_threshold():
    noisy, noise, signal, distance, exact = case(0)
    before, gradient = exact(noisy)
    found, inside = barrier_guidance(noisy, noise, signal, distance, low=np.median(before), high=np.inf, strength=2.0)
    is_far = before > np.median(before)
    assert inside.tolist() == is_far.tolist()
    np.testing.assert_allclose(found, noise + is_far[:, None, None] * 2 * np.sqrt(1 - signal) * gradient, atol=1e-4)


def test_a_distance_that_is_not_finite_leaves_the_noise_alone():
    noisy, noise, signal, distance, _ = case(0)
    found, inside = phase_guidance(noisy, noise, signal, lambda a: distance(a) * np.nan, low=0, high=9, strength=1.0)
    assert not inside.any() and (found == noise).all()


def test_the_soft_distance_tends_to_the_nearest_targets():
    targets = np.array([[0.0, 3.0], [4.0, 0.0], [1e4, 1e4]])
    assert soft_distance(np.zeros(2), targets, 1e-3) == pytest.approx(9)
    assert soft_distance(np.zeros(2), targets[[0, 0]], 2.0) == pytest.approx(9 - 2 * np.log(2))


def test_the_denoising_loss_is_unreduced():
    assert denoising_loss(np.array([[[1.0, 2.0]]]), np.array([[[0.0, 4.0]]])).tolist() == [[[1, 4]]]
