import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxpo.advantages import (
    batch_normalized,
    gae,
    group_relative,
    leave_one_out,
    overlong_penalty,
    pipo_attribution,
    pipo_signal,
    pipo_weight,
    truncated_importance,
    whiten,
)


@pytest.mark.parametrize("scale", [True, False])
@pytest.mark.parametrize("seed", range(10))
def test_uneven_shuffled_groups_match_float64(seed, scale):
    rng = np.random.default_rng(seed)
    group = rng.choice([-3, 7, 2**40, 2**40 + 2**32, 11], size=24)
    reward = np.where(rng.random(24) < 0.2, np.nan, rng.normal(size=24))
    expected = np.zeros(24)
    for members in ((group == name) & ~np.isnan(reward) for name in set(group)):
        if members.sum() > 1:
            values = reward[members]
            expected[members] = (values - values.mean()) / (values.std(ddof=1) + 1e-4 if scale else 1)
    np.testing.assert_allclose(group_relative(reward, group, scale=scale), expected, atol=2e-5)


@pytest.mark.parametrize("scale", [True, False])
@pytest.mark.parametrize("value", [0.9, 0.1, 1e6 / 3])
def test_a_tied_group_gets_exactly_zero(value, scale):
    assert group_relative(np.full(3, value, np.float32), [0, 0, 0], scale=scale).tolist() == [0, 0, 0]


def test_a_group_of_one_gets_zero():
    assert group_relative([1, 0, 5], ["a", "a", "b"], scale=False).tolist() == [0.5, -0.5, 0]


def test_an_unscored_episode_does_not_shift_its_siblings():
    assert group_relative([1, np.nan, 0], [0, 0, 0], scale=False).tolist() == [0.5, 0, -0.5]
    assert group_relative([1, np.nan, np.nan], [0, 0, 0]).tolist() == [0, 0, 0]


def test_traced_ids_work_under_jit():
    found = jax.jit(group_relative)(jnp.array([1.0, 3.0, 0.0, 3.0]), jnp.array([900, 4, 900, 4]))
    np.testing.assert_allclose(found, np.array([0.5, 0, -0.5, 0]) / (0.5**0.5 + 1e-4), rtol=1e-6)


@pytest.mark.parametrize("seed", range(5))
def test_leave_one_out_batch_normalized_and_attribution_match_float64(seed):
    rng = np.random.default_rng(seed)
    group = rng.choice(["a", "b", "c", "d", "e", "f", "g"], size=24)
    reward = np.where(rng.random(24) < 0.2, np.nan, rng.normal(size=24))
    against_others, share = np.zeros((2, 24))
    for i in np.flatnonzero(~np.isnan(reward)):
        others = reward[(group == group[i]) & ~np.isnan(reward) & (np.arange(24) != i)]
        if len(others):
            against_others[i] = reward[i] - others.mean()
            share[i] = reward[i] / np.abs([reward[i], *others]).mean()
    standard = np.nan_to_num((reward - np.nanmean(reward)) / (np.nanstd(reward, ddof=1) + 1e-4))
    np.testing.assert_allclose(leave_one_out(reward, group), against_others, atol=1e-5)
    np.testing.assert_allclose(batch_normalized(reward), standard, atol=1e-5)
    np.testing.assert_allclose(pipo_attribution(reward, group), share, atol=1e-5)


@pytest.mark.parametrize("estimate", [leave_one_out, pipo_attribution, lambda reward, group: batch_normalized(reward)])
@pytest.mark.parametrize("reward", [[0.9, 0.9, 0.9], [0, 0, 0], [5, np.nan, np.nan], [np.nan] * 3])
def test_ties_singletons_and_unscored_batches_get_exactly_zero_from_every_estimator(estimate, reward):
    assert estimate(reward, [0, 0, 0]).tolist() == [0, 0, 0]


def test_leave_one_out_skips_the_unscored_and_gives_a_group_of_one_zero():
    assert leave_one_out([1, np.nan, 0], [0, 0, 0]).tolist() == [1, 0, -1]
    assert leave_one_out([1, 0, 5], ["a", "a", "b"]).tolist() == [1, -1, 0]


@pytest.mark.parametrize("seed", range(5))
def test_gae_matches_float64_on_the_unmasked_positions_alone(seed):
    rng = np.random.default_rng(seed)
    mask = rng.random((6, 9)) < np.linspace(0, 1, 6)[:, None]
    reward, value = np.where(mask, rng.normal(size=(2, 6, 9)), np.nan)
    expected = np.zeros(mask.shape)
    for row, kept in enumerate(mask):
        delta = reward[row, kept] + 0.9 * np.append(value[row, kept], 0)[1:] - value[row, kept]
        expected[row, kept] = [delta[t:] @ (0.9 * 0.8) ** np.arange(len(delta) - t) for t in range(len(delta))]
    advantage, returns = gae(reward, value, mask, gamma=0.9, lam=0.8)
    np.testing.assert_allclose(advantage, expected, atol=1e-5)
    np.testing.assert_allclose(returns, expected + np.nan_to_num(value), atol=1e-5)


def test_tool_output_is_neither_a_time_step_nor_the_end_of_the_episode():
    _, returns = gae([[0, 0, 0, 2]], [[0.25, 7, 7, 0.5]], [[1, 0, 0, 1]], gamma=0.5, lam=1.0)
    assert returns.tolist() == [[1, 0, 0, 2]]


def test_gae_does_not_bootstrap_from_a_value_after_the_end():
    advantage, _ = gae([[0, 1, 0]], [[0.5, 0.5, 9]], [[1, 1, 0]], gamma=1.0, lam=0.5)
    assert advantage.tolist() == [[0.25, 0.5, 0]]


@pytest.mark.parametrize("padding", [9, np.nan])
def test_whitening_leaves_padding_out_of_its_statistics(padding):
    np.testing.assert_allclose(whiten([[1, 2, 3, padding, padding]], [[1, 1, 1, 0, 0]]), [[-1, 0, 1, 0, 0]], atol=1e-6)


@pytest.mark.parametrize("count", [0, 1, 3])
def test_whitening_equal_values_gives_exactly_zero(count):
    assert not np.any(whiten(np.full((1, 5), 0.9), np.arange(5)[None] < count))


def test_importance_weights_are_capped_only_above_and_carry_no_gradient():
    old, sampler = np.log([[0.1, 0.3, 0.9, 1]]), np.log([[0.4, 0.2, 0.3, 1e-50]])
    np.testing.assert_allclose(truncated_importance(old, sampler), [[0.25, 1.5, 2, 2]], rtol=1e-6)
    assert not np.any(jax.grad(lambda old: truncated_importance(old, sampler).sum())(old))


def test_the_overlong_penalty_falls_from_zero_to_minus_one_across_the_buffer():
    length = [1, 6, 7, 9, 10, 11]
    assert overlong_penalty(length, limit=10, buffer=4).tolist() == [0, 0, -0.25, -0.75, -1, -1]
    assert overlong_penalty(length, limit=10, buffer=0).tolist() == [0, 0, 0, 0, 0, -1]


@pytest.mark.parametrize("successes", range(1, 8))
def test_successes_and_failures_each_share_half_of_a_groups_attribution(successes):
    solved, group = np.arange(8) < successes, np.zeros(8, int)
    expected = np.where(solved, 8 / (2 * successes), -8 / (2 * (8 - successes)))
    np.testing.assert_allclose(pipo_attribution(group_relative(solved, group), group), expected, rtol=1e-5)


def test_the_improvement_signal_uses_the_sample_std_of_the_scored_batches():
    assert pipo_signal(5, [1, 2, 3]) == pytest.approx(3)
    assert pipo_signal(5, [1, np.nan, 2, 3]) == pytest.approx(3)
    assert pipo_signal(np.nan, [1, 2, 3]) == 0 and pipo_signal(5, [np.nan] * 3) == 0


def test_a_constant_window_gives_the_plain_difference_despite_rounding():
    assert pipo_signal(0.9, [0.9] * 3) == 0
    assert pipo_signal(1.0, [0.9] * 3) == pytest.approx(0.1)
    assert pipo_signal(0.5, [0, 1e-9, 0]) == pytest.approx(0.5)


def test_only_a_negative_signal_is_damped():
    assert pipo_weight([-2, 0, 3], damping=0.25).tolist() == [-0.5, 0, 3]


def test_on_pure_noise_the_replay_weight_averages_well_above_zero():
    noise = np.random.default_rng(0).normal(size=(100_000, 9))
    weight = pipo_weight(jax.vmap(pipo_signal)(noise[:, 0], noise[:, 1:]))
    assert np.mean(weight) == pytest.approx(0.43, abs=0.01)
