"""Rows are left out by default only where nothing that a run reports or learns could change."""

import functools

import jax
import jax.numpy as jnp
import pytest

from jaxpo import Term, advantages, losses
from jaxpo.training import skipping
from tests import helpers

BATCH = helpers.random_batch()


def is_skipped(*terms):
    return skipping.needs_advantage(terms, BATCH, 4)


def soft_gate(logp, old_logp, advantage, *, tau=1.0):
    sharpness = jnp.where(advantage > 0, tau, 2 * tau)
    return -advantage * 4 / sharpness * jax.nn.sigmoid(sharpness * (jnp.exp(logp - old_logp) - 1))


def by_minimum(logp, old_logp, advantage):
    ratio = jnp.exp(logp - old_logp)
    return -jnp.minimum(ratio * advantage, jnp.clip(ratio, 0.8, 1.2) * advantage)


def by_sequence(logp, hidden, advantage):
    return -(advantage**3 * logp * hidden.mean(-1)).sum(axis=1)


@pytest.mark.parametrize(
    "loss",
    [losses.grpo, losses.gspo, losses.cispo, losses.reinforce, losses.dual_clip, soft_gate, by_minimum, by_sequence],
)
def test_a_loss_that_is_a_multiple_of_the_advantage_is_skipped(loss):
    assert is_skipped(Term("policy", loss))


def test_importance_weights_do_not_stop_it():
    assert is_skipped(Term("policy", losses.grpo, factor=advantages.truncated_importance))


def test_a_column_need_not_be_differentiable():
    def loss(logp, advantage, reward):
        return -advantage * logp * jax.pure_callback(abs, jax.ShapeDtypeStruct(reward.shape, reward.dtype), reward)

    assert is_skipped(Term("policy", loss))


def on_rare_tokens(logp, advantage):
    return -advantage * logp + jnp.where(logp < -30, logp, 0)


def with_a_late_penalty(logp, advantage, *, weight=0.0):
    return -advantage * logp + weight * logp


def with_a_metric(logp, advantage, entropy):
    return -advantage * logp, {"entropy": entropy}


def only_in_the_gradient(logp, advantage):
    return -advantage * logp + logp - jax.lax.stop_gradient(logp)


@jax.custom_jvp
def sloped(advantage, logp):
    return advantage * logp


sloped.defjvp(lambda given, tangents: (sloped(*given), tangents[1]))


@pytest.mark.parametrize(
    "loss",
    [
        on_rare_tokens,
        functools.partial(with_a_late_penalty, weight=lambda step: 0.1 * (step == 50)),
        with_a_metric,
        only_in_the_gradient,
        lambda logp, advantage, entropy: -advantage * logp * (entropy > jnp.quantile(entropy, 0.8)),
        lambda logp, advantage, mask: -advantage * logp / mask.sum(),
        lambda logp, advantage: sloped(advantage, logp),
        lambda logp, advantage: -jnp.exp(advantage) * logp,
        lambda logp, advantage: jnp.where(advantage >= 0, logp, 0),
        lambda logp, advantage: advantage**0 * logp,
    ],
)
def test_a_loss_that_may_act_without_an_advantage_is_not(loss):
    assert not is_skipped(Term("policy", loss))


def test_nor_is_an_objective_with_a_penalty():
    assert not is_skipped(Term("policy", losses.grpo), Term("kl", losses.kl_k3))
