"""The choice of tokens in Clip-Cov and KL-Cov, MaxRL, GDPO and DPO's rewards, against closed forms."""

import dataclasses
import itertools

import jax
import numpy as np
import pytest

import jaxpo
from jaxpo import advantages, losses, methods
from tests import helpers

RNG = np.random.default_rng(0)
OLD = np.log(RNG.uniform(0.01, 0.99, (20, 30))).astype(np.float32)
ADVANTAGE = RNG.normal(size=(20, 1)).astype(np.float32)


def slope(loss, logp, *rest):
    return jax.grad(lambda own: loss(own, *rest).sum())(logp)


def test_kl_cov_pushes_no_token_that_has_not_moved():
    found = slope(losses.kl_cov, OLD, OLD, ADVANTAGE, np.ones_like(OLD))
    helpers.assert_close(found, np.broadcast_to(-ADVANTAGE, OLD.shape))


def credited(method, episodes, rows_file):
    ctx = helpers.setup(method, rows_file).at(1)
    return method.slots["credit"].step(None, episodes, ctx)[1]


def test_tokens_are_selected_by_their_covariance_over_the_whole_batch(rows_file):
    episodes = []
    for row, logp in enumerate(5 * OLD[:, :8]):
        turn = jaxpo.Turn((0,), (1,) * 8, logp=tuple(logp))
        episodes.append(
            dataclasses.replace(helpers.episode(row // 4, [0], [0], scored=True, reward=row % 3), turns=(turn,))
        )
    highest = credited(methods.kl_cov(reward="brevity", token_share=0.05), episodes, rows_file).columns
    covariance = 5 * (OLD[:, :8] - OLD[:, :8].mean()) * (highest["advantage"] - highest["advantage"].mean())[:, None]
    np.testing.assert_array_equal(highest["selected"], covariance >= np.sort(covariance.ravel())[-8])
    in_band = covariance[
        credited(methods.clip_cov(reward="brevity", token_share=0.05), episodes, rows_file).columns["selected"] > 0
    ]
    assert len(in_band) == 8 and in_band.min() > 1 and in_band.max() < 5


@pytest.mark.parametrize("chance", [0.1, 0.6])
def test_maxrl_is_in_the_mean_the_gradient_of_the_log_likelihoods_series(chance):
    """For a policy that is right with this chance. Leaving out the groups that all fail costs the series one term."""
    outcomes = np.array(list(itertools.product((0, 1), repeat=4)), np.float32)
    found = np.asarray(advantages.maxrl(outcomes.ravel(), np.repeat(np.arange(16), 4))).reshape(16, 4)
    likelihood, score = (
        np.where(outcomes, chance, 1 - chance).prod(1),
        np.where(outcomes, 1 / chance, -1 / (1 - chance)),
    )
    assert (likelihood * (found * score).mean(1)).sum() == pytest.approx(
        sum((1 - chance) ** k for k in range(3)), rel=1e-5
    )
    with pytest.raises(jaxpo.InputError, match="below 0"):
        advantages.maxrl(np.array([-1.0, 1.0]), np.zeros(2))


def test_gdpo_normalizes_each_reward_alone_and_counts_what_a_slot_added(rows_file):
    parts, weights = RNG.normal(size=(3, 4, 3)) * [1, 100, 0.1], np.array([1, 0.5, 1])
    parts[2] = 1
    episodes = [
        helpers.episode(
            n // 4,
            [0],
            [0],
            scored=True,
            reward=own @ weights,
            rewards={"a": own[0], "b": own[1], "logged": n},
            weights={"a": 1, "b": 0.5},
        )
        for n, own in enumerate(parts.reshape(12, 3))
    ]
    summed = ((parts - parts.mean(1, keepdims=True)) / (parts.std(1, ddof=1, keepdims=True) + 1e-4) @ weights).ravel()
    found = credited(methods.grpo(reward="brevity", advantage=advantages.gdpo), episodes, rows_file).columns[
        "advantage"
    ]
    helpers.assert_close(found, (summed - summed.mean()) / (summed.std(ddof=1) + 1e-4))
    assert not found[8:].any()


@pytest.mark.integration
def test_dpo_logs_its_implicit_rewards(pairs_file, tmp_path):
    first, second = helpers.train("dpo", pairs_file, tmp_path / "run", steps=2, batch_size=1).metrics
    assert first["chosen_reward"] == first["reward_margin"] == 0
    assert second["reward_margin"] == pytest.approx(second["chosen_reward"] - second["rejected_reward"], abs=1e-6)
    assert second["loss"] == pytest.approx(np.logaddexp(0, -second["reward_margin"]), rel=1e-5)
