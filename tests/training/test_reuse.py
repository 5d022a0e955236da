"""The update takes its forward pass from the sampler, where that is worth it, and finds the same gradient."""

import dataclasses

import jax
import numpy as np
import pytest

import jaxpo
from jaxpo import Episode, Sampling, Task, Term, losses
from jaxpo.data.tokenizers import ByteTokenizer
from jaxpo.models import cost
from jaxpo.models.lora import Lora
from jaxpo.rollout.generate import generate
from jaxpo.training import forward, step
from jaxpo.training.packing import real_lengths
from tests import helpers

POLICY = Term("policy", losses.grpo)
OPENING = tuple(range(20, 38))
UNUSUAL = dataclasses.replace(
    helpers.SMALL, logit_cap=3.0, head_norms=True, result_norms=True, biased=("query",), window=5, sliding_layers=(1,)
)


@pytest.fixture(autouse=True)
def even_narrow_models_record(monkeypatch):
    monkeypatch.setattr(cost, "_LEAST_WIDTH", 0)


def sampled(model):
    """Three groups with a shared opening, and answers of uneven lengths."""
    groups, kept = [0, 0, 0, 1, 1, 2], []
    contexts = [(*OPENING, *range(50 + group, 52 + 2 * group)) for group in groups]
    samplings = [Sampling(8 - row, 2, 0.7) for row in range(6)]
    ids = [(1, row) for row in range(6)]
    turns = generate(model, ByteTokenizer(), contexts, groups, ids, samplings, jax.random.key(0), 8, keep=kept.append)
    episodes = [Episode(id, Task({}, "", g), (turn,)) for id, g, turn in zip(ids, groups, turns, strict=True)]
    return jaxpo.to_batch(episodes[::-1]).with_columns(advantage=[1, -2, 0.5, 0, 3, -1]), kept[0]


def prepared(model, batch, terms, recording, micro_batch_size=None):
    lengths = real_lengths(batch) * (batch.columns["advantage"] != 0)
    return forward.prepare_loss(model.architecture, batch, terms, 1, micro_batch_size, None, lengths, recording)


@pytest.mark.parametrize(
    ("fields", "terms", "micro_batch_size"),
    [({}, [POLICY], None), ({"config": UNUSUAL, "lora": Lora(2, 4)}, [POLICY, Term("bonus", losses.entropy_bonus)], 2)],
)
def test_the_loss_and_the_gradient_are_those_of_a_whole_pass(fields, terms, micro_batch_size):
    model = helpers.small_model(**fields)
    batch, recording = sampled(model)
    found = []
    for own in (recording, None):
        function, stack, given = prepared(model, batch, terms, own, micro_batch_size)
        assert (stack.micro_batches.recorded is None) == (own is None)
        (loss, metrics), gradients = helpers.accumulate(function, model.params, stack, given)
        assert metrics.pop("sampler_gap", 0) < 1e-5
        found.append((loss, metrics, gradients))
    helpers.assert_close(*found)


def test_in_bfloat16_the_gradient_is_as_near_to_float32s_as_that_of_a_whole_pass():
    model = helpers.small_model(dtype="bfloat16")
    batch, recording = sampled(model)

    def gradient(model, own):
        function, stack, given = prepared(model, batch, [POLICY], own)
        return helpers.accumulate(function, model.params, stack, given)[1]

    exact = gradient(helpers.small_model(), None)
    reused, whole = (helpers.distance(gradient(model, own), exact) for own in (recording, None))
    assert 0 < reused < 2 * whole


def test_no_product_of_the_forward_pass_is_computed():
    model = helpers.small_model()
    batch, recording = sampled(model)

    def products(own):
        function, stack, given = prepared(model, batch, [POLICY], own)
        program = jax.jit(step.accumulate_gradients, static_argnums=0).lower(function, model.params, stack, given)
        return program.compile().as_text().count(" dot(")

    assert products(recording) <= products(None) - 7


def test_a_batch_that_differs_from_what_was_sampled_gets_a_whole_pass():
    model = helpers.small_model()
    batch, recording = sampled(model)
    for change in (
        {"tokens": (batch.tokens + 1) % 100},
        {"temperature": 2 * batch.temperature},
        {"stop_banned": ~batch.stop_banned},
    ):
        assert (
            prepared(model, dataclasses.replace(batch, **change), [POLICY], recording)[1].micro_batches.recorded is None
        )
    assert recording.is_of(model) and not recording.is_of(helpers.small_model())


@pytest.mark.parametrize(
    ("method", "more"), [("grpo", {}), pytest.param("pipo", {"window": 2, "minibatches": 2}, marks=pytest.mark.slow)]
)
def test_a_run_that_reuses_is_the_run_that_does_not(tmp_path, rows_file, monkeypatch, method, more):
    options = helpers.GRPO | {"steps": 3, "optimizer": "sgd", "lr": 0.1} | more
    reusing = helpers.train(method, rows_file, tmp_path / "reusing", **options)
    monkeypatch.setattr(cost, "_LEAST_WIDTH", np.inf)
    whole = helpers.train(method, rows_file, tmp_path / "whole", **options)
    assert bool(reusing.curve("sampler_gap")) == bool(more) and reusing.samples == whole.samples
    helpers.assert_close(reusing.curve("grad_norm"), whole.curve("grad_norm"))
    helpers.assert_close(helpers.weights_of(reusing), helpers.weights_of(whole))
