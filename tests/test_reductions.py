import jax
import numpy as np
import pytest

from jaxpo import reductions

# Compiled, as the trainer calls them.
constant, group_mean, sequence_mean, sequence_sum, token_mean = (
    jax.jit(getattr(reductions, name))
    for name in ("constant", "group_mean", "sequence_mean", "sequence_sum", "token_mean")
)

VALUES = np.array([[1, 9, 9], [3, 3, 3], [5, 5, 9], [9, 9, 9]])
MASK = VALUES < 9


def test_token_sequence_and_group_means_are_three_different_things():
    assert (token_mean(MASK[:2]) * VALUES[:2]).sum() == pytest.approx(2.5)
    assert (group_mean(MASK[:2], np.array([0, 1])) * VALUES[:2]).sum() == pytest.approx(2)
    assert (token_mean(MASK) * VALUES).sum() == pytest.approx(20 / 6)
    assert (sequence_mean(MASK) * VALUES).sum() == pytest.approx(3)
    assert (group_mean(MASK, np.array([7, 7, 4, 5])) * VALUES).sum() == pytest.approx((2.5 + 5) / 2)


@pytest.mark.parametrize("reduction", [token_mean, sequence_mean, lambda mask: group_mean(mask, np.arange(4) // 2)])
def test_weights_sum_to_one_over_trained_tokens_or_to_zero(reduction):
    for seed in range(5):
        mask = np.random.default_rng(seed).random((4, 3)) < 0.5
        weights = np.asarray(reduction(mask))
        assert weights.sum() == pytest.approx(1) and not weights[~mask].any()
    assert not np.asarray(reduction(np.zeros((4, 3), bool))).any()


def test_sums_divide_by_the_trained_sequences_and_never_by_a_length():
    assert (sequence_sum(MASK) * VALUES).sum() == pytest.approx(20 / 3)
    assert (constant(MASK, 10) * VALUES).sum() == pytest.approx(20 / 30)
    assert not np.asarray(constant(np.zeros((4, 3), bool), 10)).any()


@pytest.mark.parametrize("reduction", [token_mean, sequence_mean, lambda mask: constant(mask, 2)])
def test_an_excluded_row_leaves_the_denominator_too(reduction):
    values = np.array([[2, 2], [9, 9]])
    assert (reduction(values < 9) * values).sum() == pytest.approx(2)
