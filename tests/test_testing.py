import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxpo import losses
from jaxpo.errors import InputError
from jaxpo.testing import check_loss


def report(loss, **examples):
    with pytest.raises(AssertionError) as caught:
        check_loss(loss, **examples)
    return str(caught.value)


def failed(text):
    return set(re.findall(r"^- ([\w -]+):", text, re.MULTILINE))


def my_loss(logp, old_logp, advantage, *, clip=0.2):
    ratio = jnp.exp(logp - old_logp)
    return -jnp.minimum(ratio * advantage, jnp.clip(ratio, 1 - clip, 1 + clip) * advantage)


def plain_dpo(chosen_logp, rejected_logp, ref_chosen_logp, ref_rejected_logp, *, beta=0.1):
    margin = chosen_logp - rejected_logp - ref_chosen_logp + ref_rejected_logp
    return -jnp.log(jax.nn.sigmoid(beta * margin)), {"accuracy": margin > 0}


def nan_only_where_masked(logp, hidden, mask, weight):
    """0 / 0 in an empty row, and the norm of a zeroed vector: the trainer selects both away."""
    return -(logp * jnp.linalg.norm(hidden, axis=-1)).sum(1) / mask.sum(1) * jnp.log(weight[:, 0])


def on_a_pairs_tokens(chosen_token_logp, ref_rejected_token_logp, chosen_mask, chosen_length, margin):
    assert margin.ndim == chosen_length.ndim == 1 and chosen_mask.dtype == bool
    return jnp.where(chosen_mask, jnp.exp(chosen_token_logp), 0).sum(1) / chosen_length + margin * (
        ref_rejected_token_logp.sum(1)
    )


@pytest.mark.parametrize("loss", [my_loss, plain_dpo, nan_only_where_masked, on_a_pairs_tokens])
def test_a_sound_loss_passes_in_silence(loss, capsys):
    columns = {nan_only_where_masked: {"weight": [0.2, 0.9]}, on_a_pairs_tokens: {"margin": [0.2, 0.9]}}
    assert check_loss(loss, **columns.get(loss, {})) is None
    assert capsys.readouterr() == ("", "")


def test_hyperparameters_may_be_bound_scheduled_or_compiled_in():
    def loss(logp, *, scale=1.0, square):
        return scale * logp**2 if square else jnp.log(logp)

    check_loss(functools.partial(loss, scale=lambda step: 1 / step, square=True))
    assert "square has no value" in report(loss)


@pytest.mark.parametrize(
    ("loss", "words"),
    [
        (lambda logp: -logp.mean(), "is one number. Leave out the mean"),
        (lambda logp: -logp.sum(0), "has shape [7]"),
        (lambda logp, reward: -logp.sum(1) * reward, "has shape [6, 6]. Look for an [N] array"),
        (lambda logp: (-logp, {"mean": logp.mean()}), "the metric mean must be"),
        (lambda logp: None, "is a NoneType"),
        (lambda chosen_token_logp: -chosen_token_logp, "one per pair"),
        (lambda chosen_logp: -chosen_logp[:, None], "one per pair"),
    ],
)
def test_a_result_of_the_wrong_shape_is_named(loss, words):
    text = report(loss)
    assert failed(text) == {"shape"} and words in text


def test_a_mean_over_padded_tokens_is_caught():
    text = report(lambda logp: -logp.mean(axis=1))
    assert failed(text) == {"padding"} and "masked columns" in text and "not by T" in text
    assert failed(report(lambda chosen_token_logp: jnp.exp(chosen_token_logp).sum(1))) == {"padding"}


def test_a_batch_statistic_that_counts_empty_rows_is_caught():
    text = report(lambda logp, reward: -logp * (reward - reward.mean()))
    assert failed(text) == {"padding", "micro-batching"} and "empty rows" in text


def test_a_masked_batch_statistic_fails_only_under_micro_batching():
    text = report(lambda logp, mask: -logp / mask.sum())
    assert failed(text) == {"micro-batching"} and "pass it as a column" in text


def test_relying_on_a_neighbouring_row_is_caught():
    assert "row order" in failed(report(lambda chosen_logp: jnp.cumsum(chosen_logp)))


def test_a_fault_in_a_metric_or_in_the_gradient_alone_is_caught():
    text = report(lambda logp: (-logp, {"share": logp / (logp.sum() - 1)}))
    assert failed(text) == {"micro-batching"} and "the metric share goes from" in text
    text = report(lambda logp: (logp - jax.lax.stop_gradient(logp)) / logp.shape[1])
    assert failed(text) == {"padding"} and "the gradient for logp goes from" in text


def test_a_loss_that_breaks_on_a_single_row_is_caught():
    text = report(lambda logp: logp.squeeze().sum(axis=1))
    assert failed(text) == {"micro-batching"} and "it raises" in text


def naive_k3(logp, ref_logp):
    return jnp.exp(ref_logp - logp) - (ref_logp - logp) - 1


def over_length_less_one(logp, mask):
    return logp / (mask.sum(1, keepdims=True) - 1)


@pytest.mark.parametrize(
    ("loss", "words"),
    [
        (naive_k3, "the value is inf at row 0, token 0 (logp=-100, ref_logp=0)"),
        (lambda logp, ref_logp: jnp.minimum(naive_k3(logp, ref_logp), 10), "the gradient for logp is nan"),
        (lambda logp: -jnp.log1p(-jnp.exp(logp)), "every log-prob 0"),
        (lambda logp, old_logp: jnp.exp(logp - old_logp) ** 5, "a ratio of exp(20)"),
        (lambda logp, advantage: -logp * advantage / jnp.abs(advantage), "zero advantage"),
        (lambda chosen_logp, ref_chosen_logp: jnp.sqrt((chosen_logp - ref_chosen_logp) ** 2), "zero margin"),
        (functools.partial(plain_dpo, beta=1.0), "far on the wrong side"),
        (over_length_less_one, "on ordinary inputs"),
    ],
)
def test_a_value_or_gradient_that_is_not_finite_is_shown_with_its_input(loss, words):
    text = report(loss)
    assert failed(text) == {"finite"} and words in text


def test_every_failure_is_listed_at_once():
    text = report(lambda logp, ref_logp: jnp.cumsum(naive_k3(logp, ref_logp).mean(axis=1)))
    assert failed(text) == {"padding", "row order", "micro-batching", "finite"}


def test_a_branch_on_a_traced_float_is_explained_with_its_line():
    def loss(logp, *, scale=1.0):
        return logp if scale > 0 else -logp

    text = report(loss)
    assert failed(text) == {"call"} and "jnp.where" in text and "test_testing.py, line" in text


@pytest.mark.parametrize(
    ("loss", "words"),
    [(lambda logp, clip=0.2: logp, "after a *"), (lambda logp, chosen_logp: logp, "both"), (lambda: 0, "no array")],
)
def test_a_signature_that_no_method_can_serve_is_explained(loss, words):
    assert words in report(loss)


def test_examples_say_what_a_column_looks_like():
    def loss(logp, hidden, votes, token_weight):
        assert votes.shape == (len(logp), 1) and token_weight.shape == logp.shape
        return -logp * token_weight * jnp.log(votes - 1) + hidden @ jnp.ones(16)

    examples = {"token_weight": [[0, 1, 2]], "hidden": np.ones((2, 3, 16))}
    check_loss(loss, votes=[2, 5], **examples)
    assert "pass an example" in report(loss, **examples)


@pytest.mark.parametrize(
    ("examples", "words"),
    [
        ({"labl": [1]}, "Did you mean 'label'"),
        ({"beta": 0.1}, "functools.partial"),
        ({"label": ["yes"]}, "must hold numbers"),
        ({"label": []}, "must hold numbers"),
        ({"mask": [[True]]}, "its own mask"),
    ],
)
def test_an_example_that_cannot_be_used_is_refused(examples, words):
    with pytest.raises(InputError, match=words):
        check_loss(losses.kto, **examples)
