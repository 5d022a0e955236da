import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxpo import InputError, Term, losses, reductions
from jaxpo.context.checks import check_shapes
from jaxpo.training.objective import evaluate_terms, reduction_weights, split_terms


def evaluate(terms, mask, parts=1, step=1, **inputs):
    """The loss and metrics, summed over micro-batches as the step sums them."""
    mask = np.array(mask, bool)
    weights, (formulas, numbers) = reduction_weights(terms, mask, np.arange(len(mask))), split_terms(terms, step)
    inputs = {name: jnp.asarray(values, float) for name, values in inputs.items()} | {"mask": jnp.asarray(mask)}
    shares = [
        evaluate_terms(formulas, numbers, *jax.tree.map(lambda a, rows=rows: a[rows], (inputs, weights)))
        for rows in np.array_split(np.arange(len(mask)), parts)
    ]
    return jax.tree.map(lambda *values: sum(values), *shares)


IDENTITY = [Term("main", lambda logp: logp)]
UNEVEN = [[1, 0, 0], [1, 1, 1]]


@pytest.mark.parametrize("parts", [1, 2])
def test_the_token_mean_is_not_a_mean_of_means(parts):
    assert evaluate(IDENTITY, UNEVEN, parts, logp=[[1, 9, 9], [3, 3, 3]])[0] == pytest.approx(2.5)


def test_an_excluded_row_is_in_neither_numerator_nor_denominator():
    assert evaluate(IDENTITY, [[1, 1], [0, 0]], logp=[[2, 2], [9, 9]])[0] == 2
    assert evaluate(IDENTITY, [[0, 0], [0, 0]], logp=[[2, 2], [9, 9]])[0] == 0


@pytest.mark.parametrize("loss", [lambda logp: logp, lambda logp: jnp.log(jnp.exp(logp)), lambda logp: logp**2 / logp])
def test_a_nan_at_a_masked_position_leaks_into_neither_value_nor_gradient(loss):
    value, gradient = jax.value_and_grad(lambda x: evaluate([Term("main", loss)], [[1, 0, 1]], logp=x)[0])(
        jnp.array([[1, np.nan, 3]])
    )
    assert value == pytest.approx(2)
    np.testing.assert_allclose(gradient, [[0.5, 0, 0.5]], atol=1e-6)


def test_a_value_per_sequence_is_averaged_over_the_trained_sequences():
    terms = [Term("main", lambda logp, mask: logp.sum(1) / mask.sum(1))]
    mask, logp = [*UNEVEN, [0, 0, 0]], jnp.array([[1.0, 9, 9], [3, 3, 3], [9, 9, 9]])
    value, gradient = jax.value_and_grad(lambda x: evaluate(terms, mask, logp=x)[0])(logp)
    assert value == pytest.approx(2) and np.isfinite(gradient).all()


def test_terms_have_their_own_weights_and_reductions():
    terms = [*IDENTITY, Term("other", lambda logp, weight: logp * weight, 0.5, reductions.sequence_mean)]
    loss, metrics = evaluate(terms, UNEVEN, logp=[[1, 9, 9], [3, 3, 3]], weight=[2, 4])
    assert (loss, metrics["loss/main"], metrics["loss/other"]) == pytest.approx((2.5 + 0.5 * 7, 2.5, 7))


@pytest.mark.parametrize("parts", [1, 2])
def test_metrics_are_over_all_the_trained_tokens(parts):
    inputs = {"logp": [[1, 9, 9], [0, 0, 0]], "old_logp": np.zeros((2, 3)), "advantage": [1, 1]}
    assert evaluate([Term("policy", losses.grpo)], UNEVEN, parts, **inputs)[1]["policy/clip_fraction"] == 0.25
    own = [Term("own", lambda logp: (logp, {"positive": logp > 0}))]
    assert evaluate(own, UNEVEN, parts, logp=inputs["logp"])[1]["own/positive"] == 0.25


def powered(logp, *, scale=1.0, power=1):
    return scale * logp**power


def test_floats_are_traced_and_may_follow_a_schedule_while_other_settings_are_compiled_in():
    def formula(**settings):
        return split_terms([Term("main", functools.partial(powered, **settings))], 1)[0]

    assert formula() == formula(scale=0.3) == formula(scale=2) != formula(power=2)
    scheduled = [Term("main", functools.partial(powered, scale=lambda step: step / 10, power=2))]
    assert evaluate(scheduled, [[1]], step=5, logp=[[4]])[0] == 8


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda logp: logp.mean(), "one number. Leave out the mean"),
        (lambda logp: logp.sum(0), r"shape \(5,\)"),
        (lambda logp: None, "NoneType"),
        (lambda logp: (logp, {"mean": logp.mean()}), "The metric mean"),
        (lambda logp, *, clip=0.2: logp if clip > 0 else -logp, "jnp.where"),
        (lambda logp, *, clip: logp, "no default for clip"),
        (lambda logp: jnp.expp(logp), "AttributeError.*test_objective.py, line"),
    ],
)
def test_a_mistake_in_a_loss_is_found_by_tracing_it(loss, message):
    with pytest.raises(InputError, match=message):
        check_shapes([Term("main", loss)], per_sequence=())
