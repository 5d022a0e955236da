import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxpo import losses


def surrogate64(logp, old_logp, advantage, low, high):
    ratio = np.exp(logp - old_logp)
    return -np.minimum(ratio * advantage, np.clip(ratio, 1 - low, 1 + high) * advantage)


@pytest.mark.parametrize("seed", range(4))
def test_grpo_matches_float64_in_value_and_finite_difference_gradient(seed):
    rng = np.random.default_rng(seed)
    old = -rng.exponential(size=(5, 7))
    logp, advantage = old + 0.4 * rng.normal(size=old.shape), rng.normal(size=(5, 1))
    clips = {"clip_low": 0.1, "clip_high": 0.3}
    expected = surrogate64(logp, old, advantage, 0.1, 0.3)
    np.testing.assert_allclose(losses.grpo(logp, old, advantage, **clips), expected, atol=1e-5)
    slope = (surrogate64(logp + 1e-7, old, advantage, 0.1, 0.3) - expected) / 1e-7
    np.testing.assert_allclose(
        jax.grad(lambda x: losses.grpo(x, old, advantage, **clips).sum())(logp), slope, atol=1e-4
    )
    assert (slope == 0).any() and (slope != 0).any()


def test_on_policy_grpo_has_the_reinforce_gradient_even_with_no_clip_range():
    logp, advantage = jnp.array([[-1.0, -2.0]]), jnp.array([[3.0, -0.5]])
    gradient = jax.grad(lambda x: losses.grpo(x, logp, advantage, clip_low=0.0, clip_high=0.0).sum())(logp)
    np.testing.assert_array_equal(gradient, -advantage)


def test_grpo_works_under_jit_and_vmap():
    logp, old, advantage = np.random.default_rng(0).normal(size=(3, 4, 2, 5))
    mapped = jax.jit(jax.vmap(losses.grpo))(logp, old, advantage)
    np.testing.assert_allclose(mapped, surrogate64(logp, old, advantage, 0.2, 0.2), rtol=1e-5)


def test_a_bare_advantage_per_sequence_is_not_broadcast_along_the_tokens():
    with pytest.raises(AssertionError):
        losses.grpo(jnp.zeros((3, 3)), jnp.zeros((3, 3)), jnp.ones(3))


@pytest.mark.parametrize("advantage", [-1.0, 0.0, 1.0])
def test_a_huge_ratio_leaves_loss_and_gradient_finite(advantage):
    loss = jax.value_and_grad(lambda x: losses.grpo(x, jnp.full((1, 1), -100.0), jnp.full((1, 1), advantage)).sum())
    assert all(np.isfinite(part).all() for part in loss(jnp.zeros((1, 1))))


def test_k3_does_not_overflow_and_still_pulls_towards_the_reference():
    value, gradient = jax.value_and_grad(lambda x: losses.kl_k3(x, jnp.zeros(1)).sum())(jnp.array([-100.0]))
    assert np.isfinite(value) and np.isfinite(gradient**2) and gradient < 0


def test_k3_has_the_value_of_the_kl_and_the_gradient_of_its_reverse():
    def expectation(logits):
        logp = jax.nn.log_softmax(logits)
        return (jax.lax.stop_gradient(jnp.exp(logp)) * losses.kl_k3(logp, jnp.log(jnp.array([0.9, 0.1])))).sum()

    value, gradient = jax.value_and_grad(expectation)(jnp.zeros(2))
    assert value == pytest.approx(0.5108, abs=1e-4)
    assert gradient[0] == pytest.approx(-0.4, abs=1e-6)


def test_dpo_matches_float64_starts_at_ln_2_and_does_not_overflow():
    a, b, c, d = -20 * np.random.default_rng(0).random((4, 9))
    np.testing.assert_allclose(losses.dpo(a, b, c, d, beta=0.3), np.log1p(np.exp(-0.3 * (a - c - b + d))), rtol=1e-4)
    np.testing.assert_allclose(losses.dpo(a, b, a, b), np.log(2), rtol=1e-6)
    np.testing.assert_allclose(jax.grad(lambda x: losses.dpo(x, b, c, d).sum())(a - 1e4), -0.1, rtol=1e-6)


def test_importing_the_maths_brings_in_no_framework():
    heavy = "{'flax', 'optax', 'orbax', 'transformers', 'rich', 'matplotlib', 'jaxtyping', 'jaxpo.training'}"
    code = f"import sys, jaxpo.losses, jaxpo.advantages, jaxpo.reductions; print({heavy} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout.strip() == "set()"
