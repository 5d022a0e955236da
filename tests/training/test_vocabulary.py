"""Losses on the whole vocabulary, against the same loss on every logit at once."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxpo
from jaxpo import Term, losses
from jaxpo.models.attention.masks import whole_rows
from jaxpo.testing import check_loss
from jaxpo.training import forward
from tests import helpers

WIDER = dataclasses.replace(helpers.SMALL, vocab_size=104, hidden_size=16, tie_word_embeddings=False)


def mixed(vocab_logp, teacher_vocab_logp, ref_logits, logp, token_ids, advantage, *, share=0.3):
    own = jnp.take_along_axis(vocab_logp, token_ids[..., None], -1)[..., 0]
    divergence = losses.forward_kl(vocab_logp, teacher_vocab_logp)
    values = divergence * advantage + share * (jax.nn.softmax(ref_logits) * vocab_logp).sum(-1)
    return values, {"gap": jaxpo.Max(jnp.abs(own - logp)), "divergence": divergence}


def all_logits(model, params, batch):
    """Each row alone, with no packing, no chunks and no shared prompt."""
    rows = []
    for prompt, tokens in zip(batch.prompts, batch.tokens, strict=True):
        ids = np.array([[*prompt, *tokens, *[0] * (9 - len(prompt))]])
        rows.append(_logits(model.architecture, params, ids)[len(prompt) - 1 :][: len(tokens), :100])
    return jnp.stack(rows) / batch.temperature[..., None]


@functools.partial(jax.jit, static_argnums=0)
def _logits(architecture, params, ids):
    decoder = architecture.bind(params)
    return decoder(ids, whole_rows(ids))[0] @ decoder.head.T


@pytest.mark.parametrize(("mesh", "size"), [(None, 2), pytest.param(helpers.CUBE, None, marks=pytest.mark.integration)])
def test_value_metrics_and_gradient_are_those_of_the_whole_logits(mesh, size, monkeypatch):
    monkeypatch.setattr(forward.cost, "head_chunk", lambda *_: 28)  # several chunks, and an uneven last one
    batch = helpers.random_batch()
    batch = dataclasses.replace(batch, temperature=np.full_like(batch.temperature, 0.7))
    settings = {"policy": {}, "ref": {"scale": 5.0}, "teacher": {"config": WIDER}}
    models = {name: helpers.small_model(mesh, **own) for name, own in settings.items()}
    policy = models.pop("policy")
    function, stack, given = forward.prepare_loss(
        policy.architecture, batch, [Term("t", mixed)], 1, size, others=models
    )
    (loss, metrics), gradients = helpers.accumulate(function, policy.params, stack, given)

    policy, ref, teacher = (helpers.small_model(**own) for own in settings.values())
    ref_logits, teacher_logits = (all_logits(model, model.params, batch) for model in (ref, teacher))

    def expected(params):
        logp = jax.nn.log_softmax(all_logits(policy, params, batch))
        advantage = batch.columns["advantage"][:, None]
        values, extras = mixed(logp, jax.nn.log_softmax(teacher_logits), ref_logits, 0, batch.tokens, advantage)
        return values[batch.mask].mean(), extras["divergence"][batch.mask].mean()

    (value, divergence), slopes = jax.jit(jax.value_and_grad(expected, has_aux=True))(policy.params)
    helpers.assert_close((loss, metrics["t/divergence"], gradients), (value, divergence, slopes))
    assert 0 <= metrics["t/gap"].values < 1e-5


def test_the_memory_is_that_of_a_chunk():
    config = dataclasses.replace(helpers.SMALL, vocab_size=50_000)
    model, batch = helpers.small_model(config=config), helpers.random_batch(sizes=(16,), longest=128)

    def temporary_bytes(loss, others):
        function, stack, given = forward.prepare_loss(
            model.architecture, batch, [Term("t", loss)], 1, 16, others=others
        )
        return (
            helpers.accumulate.lower(function, model.params, stack, given)
            .compile()
            .memory_analysis()
            .temp_size_in_bytes
        )

    assert temporary_bytes(losses.forward_kl, {"teacher": model}) < temporary_bytes(losses.sft, {})


def over_the_sequence(vocab_logp, mask):
    return vocab_logp[..., 0] / mask.sum(axis=1, keepdims=True)


def test_a_loss_that_spans_tokens_is_refused_by_both_checks(rows_file, tmp_path, no_loading):
    with pytest.raises(AssertionError, match="a few tokens at a time"):
        check_loss(over_the_sequence)
    with pytest.raises(jaxpo.InputError, match="a few tokens at a time"):
        helpers.train("sft", rows_file, tmp_path / "run", loss=over_the_sequence)
    with pytest.raises(jaxpo.InputError, match="Give a --teacher"):
        helpers.train("grpo", rows_file, tmp_path / "run", loss=losses.forward_kl)


def test_check_loss_knows_the_names_and_their_extremes():
    check_loss(mixed)
    with pytest.raises(AssertionError, match=r"no input teacher_logprobs. Did you mean"):
        check_loss(lambda logp, teacher_logprobs: logp - teacher_logprobs)
    with pytest.raises(AssertionError, match="every model sure"):
        check_loss(lambda logits: -jnp.log(jax.nn.softmax(logits)).mean(-1))


def not_finite(logits, weight):
    return jnp.sqrt(jnp.abs(logits[..., 0] * (weight - 0.5)))


@pytest.mark.integration
def test_a_gradient_that_is_not_finite_is_traced_to_its_row(rows_file, tmp_path):
    with pytest.raises(jaxpo.InputError, match=r"not_finite, fails on .*line 3"):
        helpers.train("sft", rows_file, tmp_path / "run", loss=not_finite, batch_size=5, steps=1)


@pytest.mark.integration
def test_forward_kl_brings_a_student_to_its_teacher(rows_file, tmp_path):
    teacher = helpers.train("sft", rows_file, tmp_path / "teacher", steps=20, lr=3e-3)
    options = {"teacher": teacher, "loss": "forward_kl", "max_new_tokens": 8, "steps": 20, "lr": 3e-3}
    curve = helpers.train("distill", rows_file, tmp_path / "student", **options).curve("loss")
    assert 0 < curve[20] < curve[1] / 3
