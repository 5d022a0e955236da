import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxpo.advantages import group_relative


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
