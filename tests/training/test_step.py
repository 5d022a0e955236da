"""The train step on a model that is not a language model."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxpo import InputError
from jaxpo.training.optimizer import Optimizer
from jaxpo.training.step import init_learner, train_step
from tests import helpers


def linear(params, micro, scale):
    """Its gradient is the sum of the batch's `slope`."""
    return scale * (micro["slope"] * (params["weight"] + params["norm"])).sum(), {"rows": jnp.ones(())}


def start(optimizer):
    return init_learner({"weight": jnp.ones(2), "norm": jnp.ones(2)}, optimizer)


def step(learner, optimizer, slopes, **keywords):
    micro_batches = {"slope": np.array(slopes, np.float32)}
    return train_step(
        learner, linear, micro_batches, 1.0, optimizer.optimizer, optimizer.hyperparameters(1, 1), **keywords
    )


def test_gradients_are_summed_over_micro_batches_and_the_norm_is_logged_before_clipping():
    optimizer = Optimizer("sgd", lr=0.1, max_grad_norm=2**0.5)
    learner, metrics = step(start(optimizer), optimizer, [[1, 4], [2, 0]])
    helpers.assert_close(learner.params["weight"], np.array([1 - 0.06, 1 - 0.08]))
    assert (metrics["grad_norm"], metrics["loss"], metrics["rows"]) == pytest.approx((5 * 2**0.5, 14, 2))


def test_adamw_matches_float64_and_does_not_decay_norms():
    optimizer = Optimizer(lr=0.01, max_grad_norm=0, weight_decay=0.5, adam_b1=0.8, adam_b2=0.95, adam_eps=1e-3)
    learner, expected, mean, square = start(optimizer), {"weight": np.ones(2), "norm": np.ones(2)}, 0, 0
    for count, slope in enumerate(5 * np.random.default_rng(0).normal(size=(5, 2)), 1):
        learner, _ = step(learner, optimizer, [slope])
        mean, square = 0.8 * mean + 0.2 * slope, 0.95 * square + 0.05 * slope**2
        direction = mean / (1 - 0.8**count) / (np.sqrt(square / (1 - 0.95**count)) + 1e-3)
        expected["weight"] -= 0.01 * (direction + 0.5 * expected["weight"])
        expected["norm"] -= 0.01 * direction
    helpers.assert_close(learner.params, expected, atol=1e-6, rtol=0)


@pytest.mark.parametrize(("slope", "has_signal"), [(np.nan, True), (np.inf, True), (0.0, False)])
def test_a_bad_or_empty_gradient_touches_neither_weights_nor_optimizer(slope, has_signal):
    optimizer = Optimizer(lr=0.1, weight_decay=0.1)
    learner, _ = step(start(optimizer), optimizer, [[1, 2]])
    before = jax.tree.map(np.array, learner[:2])
    learner, metrics = step(learner, optimizer, [[slope, 0]], has_signal=has_signal)
    jax.tree.map(np.testing.assert_array_equal, learner[:2], before)
    assert learner.updates == 1 and metrics["nonfinite_updates"] == learner.nonfinite_streak == has_signal


def test_small_updates_accumulate_in_the_float32_masters():
    optimizer = Optimizer("sgd", lr=1e-5, max_grad_norm=0)
    learner = start(optimizer)
    for _ in range(1000):
        learner, _ = step(learner, optimizer, [[1, 1]])
    assert learner.params["weight"][0] == pytest.approx(0.99, abs=1e-4)


@pytest.mark.parametrize(
    ("settings", "rates"),
    [
        ({}, [1, 1, 1, 1, 1, 1]),
        ({"warmup_steps": 4}, [0.25, 0.5, 0.75, 1, 1, 1]),
        ({"warmup_steps": 2, "schedule": "linear"}, [0.5, 1, 1, 0.75, 0.5, 0.25]),
        ({"schedule": "cosine", "decay_steps": 3}, [1, 0.75, 0.25, 0, 0, 0]),
    ],
)
def test_schedules(settings, rates):
    assert [Optimizer(lr=1.0, **settings).learning_rate(n, 6) for n in range(1, 7)] == pytest.approx(rates, abs=1e-6)


@pytest.mark.parametrize(
    "settings", [{"decay_steps": 5}, {"optimizer": "sgd", "adam_b2": 0.9}, {"lr": -1}, {"adam_b2": 1}]
)
def test_a_setting_that_would_do_nothing_or_harm_is_refused(settings):
    with pytest.raises(InputError, match=list(settings)[-1].replace("_", "-")):
        Optimizer(**settings)
