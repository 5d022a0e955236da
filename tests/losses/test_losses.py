import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxpo import losses
from jaxpo.testing import check_loss
from jaxpo.usercode import inputs_of


@pytest.mark.parametrize("name", losses.__all__)
def test_a_built_in_loss_passes_check_loss(name):
    check_loss(getattr(losses, name))


def test_on_policy_grpo_has_the_reinforce_gradient_even_with_no_clip_range():
    logp, advantage = jnp.array([[-1.0, -2.0]]), jnp.array([[3.0, -0.5]])
    gradient = jax.grad(lambda x: losses.grpo(x, logp, advantage, clip_low=0.0, clip_high=0.0).sum())(logp)
    np.testing.assert_array_equal(gradient, -advantage)


@pytest.mark.parametrize("name", ["grpo", "gspo", "kto"])
def test_a_loss_works_under_vmap_over_rows(name):
    logp, old, advantage = np.random.default_rng(0).normal(size=(3, 4, 5))
    rest = {"grpo": [advantage], "gspo": [advantage, logp < 1], "kto": [logp < 1, np.arange(4) % 2, np.ones(4)]}[name]
    loss = getattr(losses, name)
    np.testing.assert_allclose(jax.jit(jax.vmap(loss))(logp, old, *rest), jax.jit(loss)(logp, old, *rest), rtol=1e-5)


@pytest.mark.parametrize("name", ["reinforce", "grpo", "dual_clip", "gspo", "cispo", "pipo_replay"])
def test_a_bare_advantage_per_sequence_is_not_broadcast_along_the_tokens(name):
    loss = getattr(losses, name)
    with pytest.raises(AssertionError):
        loss(*(np.ones(3) if key == "advantage" else np.ones((3, 3)) for key in inputs_of(loss)))


@pytest.mark.parametrize("name", [name for name in losses.__all__ if "old_logp" in inputs_of(getattr(losses, name))])
def test_any_log_ratio_up_to_100_leaves_loss_and_gradient_norm_finite(name):
    loss, levels = getattr(losses, name), [0.0, -50.0, -100.0]
    logp, old, ref, advantage = np.reshape(np.meshgrid(levels, levels, levels, [-1.0, 0.0, 1.0]), (4, -1, 1))
    given = {"old_logp": old, "ref_logp": ref, "teacher_logp": ref, "advantage": advantage}
    rest = [given.get(key, np.ones_like(logp)) for key in inputs_of(loss)[1:]]
    value, gradient = jax.jit(jax.value_and_grad(lambda x: loss(x, *rest).sum()))(logp)
    assert np.isfinite(value) and np.isfinite(np.square(gradient).sum())


@pytest.mark.parametrize("estimate", [losses.kl_k3, lambda x, ref: losses.kl_unbiased(x, jnp.full(1, -100.0), ref)])
def test_k3_does_not_overflow_and_still_pulls_towards_the_reference(estimate):
    value, gradient = jax.jit(jax.value_and_grad(lambda x: estimate(x, jnp.zeros(1)).sum()))(np.array([-100.0]))
    assert np.isfinite(value) and np.isfinite(gradient**2) and gradient < 0


def expectation(estimate, sampler):
    """The mean and mean gradient on the first logit, for a policy of (0.5, 0.5) and a reference of (0.9, 0.1)."""

    def mean(logits):
        given = {"logp": jax.nn.log_softmax(logits), "old_logp": np.log(sampler)}
        return (
            np.array(sampler) * estimate(*(given.get(key, np.log([0.9, 0.1])) for key in inputs_of(estimate)))
        ).sum()

    value, gradient = jax.jit(jax.value_and_grad(mean))(np.zeros(2))
    return float(value), float(gradient[0])


@pytest.mark.parametrize(
    ("name", "value", "gradient"),
    [
        ("kl_k1", 0.5108, 0),
        ("kl_k2", 0.7339, -0.5493),
        ("kl_k3", 0.5108, -0.4),
        ("kl_unbiased", 0.5108, -0.5493),
        ("distill", 0.5108, -0.5493),
    ],
)
def test_each_kl_estimator_has_its_documented_mean_and_mean_gradient(name, value, gradient):
    assert expectation(getattr(losses, name), [0.5, 0.5]) == pytest.approx((value, gradient), abs=1e-4)


@pytest.mark.parametrize("estimate", [losses.kl_unbiased, losses.distill])
def test_the_ratio_keeps_the_true_kl_and_its_gradient_on_another_policys_samples(estimate):
    assert expectation(estimate, [0.2, 0.8]) == pytest.approx((0.5108, -0.5493), abs=1e-4)


def test_a_negative_replay_weight_is_clipped_on_the_other_side():
    logp, old, ones = np.log([[0.25, 0.75]]), np.log([[0.5, 0.5]]), np.ones((1, 1))
    slope = jax.jit(jax.grad(lambda x, weight: losses.pipo_replay(x, old, ones, weight * ones).sum()))
    np.testing.assert_allclose(slope(logp, 1.0), [[-0.5, 0]], rtol=1e-6)
    np.testing.assert_allclose(slope(logp, -1.0), [[0, 1.5]], rtol=1e-6)


def test_dpo_starts_at_ln_2_and_does_not_overflow():
    a, b, c, d = -20 * np.random.default_rng(0).random((4, 9))
    np.testing.assert_allclose(losses.dpo(a, b, a, b), np.log(2), rtol=1e-6)
    np.testing.assert_allclose(jax.grad(lambda x: losses.dpo(x, b, c, d).sum())(a - 1e4), -0.1, rtol=1e-6)


def test_ipo_on_sums_and_on_means_are_two_losses():
    logps = np.array([[-1.0], [-1.0], [-2.0], [-1.0]])
    assert losses.ipo(*logps, beta=0.5) == 0
    assert losses.ipo_normalized(*logps, np.array([2]), np.array([1]), beta=0.5) == 0.25


def test_ktos_columns_may_be_flat_and_its_baseline_gets_no_gradient():
    logp, ref = -np.random.default_rng(0).random((2, 3, 3))
    label, baseline = np.array([1.0, 0.0, 1.0]), np.full(3, 0.3)
    loss = jax.jit(lambda label, baseline: losses.kto(logp, ref, np.ones((3, 3), bool), label, baseline))
    np.testing.assert_array_equal(loss(label, baseline), loss(label[:, None], baseline[:, None]))
    assert not jax.grad(lambda baseline: loss(label, baseline).sum())(baseline).any()


def test_importing_the_maths_brings_in_no_framework():
    heavy = "{'flax', 'optax', 'orbax', 'transformers', 'rich', 'matplotlib', 'jaxtyping', 'jaxpo.training'}"
    code = f"import sys, jaxpo.losses, jaxpo.advantages, jaxpo.reductions; print({heavy} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout.strip() == "set()"
