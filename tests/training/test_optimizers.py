"""Any optax transformation as the optimizer, and settings that are functions of the step."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxpo
from jaxpo import Term, cli, losses
from jaxpo.training import forward, step
from jaxpo.training.objective import split_terms
from jaxpo.training.optimizer import Optimizer
from jaxpo.training.transformations import Ready
from tests import helpers


def linear_loss(params, micro, _):
    """Its gradient is the micro-batch."""
    return sum(jax.tree.leaves(jax.tree.map(jnp.vdot, params, micro))), {}


def stepped(optimizer, params, gradients, steps=2):
    learner = step.init_learner(jax.tree.map(jnp.copy, params), optimizer)
    for number in range(1, steps + 1):
        settings, stacked = optimizer.hyperparameters(number, steps), jax.tree.map(lambda own: own[None], gradients)
        learner, _ = step.train_step(learner, linear_loss, stacked, (), optimizer.optimizer, settings)
    return learner


def small_weights(seed):
    rng = np.random.default_rng(seed)
    shapes = {"embedding": (10, 4), "layers": {"up": (2, 6, 4), "mlp_norm": (2, 4)}}
    return jax.tree.map(
        lambda s: jnp.asarray(rng.normal(size=s), jnp.float32), shapes, is_leaf=lambda s: type(s) is tuple
    )


@pytest.mark.parametrize("given", [optax.lamb, Ready(optax.lamb(0.1))])
def test_it_acts_as_on_a_model_whose_layers_are_apart(given):
    params, gradients = small_weights(0), small_weights(1)
    optimizer = Optimizer(given, max_grad_norm=0, **({"lr": 0.1} if given is optax.lamb else {}))
    found = stepped(optimizer, params, gradients).params

    def alone(weight, gradient):
        state = optax.lamb(0.1).init(weight)
        for _ in range(2):
            update, state = optax.lamb(0.1).update(gradient, state, weight)
            weight += update
        return weight

    helpers.assert_close(found["embedding"], alone(params["embedding"], gradients["embedding"]))
    for name, stack in params["layers"].items():
        helpers.assert_close(found["layers"][name], jax.vmap(alone)(stack, gradients["layers"][name]))


def test_muon_orthogonalizes_each_matrix_and_gives_adam_the_rest():
    params, gradients = small_weights(0), small_weights(1)
    found = stepped(Optimizer("muon", lr=0.1, max_grad_norm=0, weight_decay=0.5), params, gradients, steps=1).params
    moves = jax.tree.map(lambda before, after: np.asarray(before - after) / 0.1, params, found)
    for gradient, move, weight in zip(*(own["layers"]["up"] for own in (gradients, moves, params)), strict=True):
        left, _, right = np.linalg.svd(gradient, full_matrices=False)
        scales = left.T @ (move - 0.5 * weight) @ right.T / (0.2 * 6**0.5)
        np.testing.assert_allclose(scales, np.eye(4), atol=0.35)  # five Newton-Schulz steps come this near
    np.testing.assert_array_equal(np.sign(moves["layers"]["mlp_norm"]), np.sign(gradients["layers"]["mlp_norm"]))
    assert np.ptp(np.abs(moves["layers"]["mlp_norm"])) < 1e-3
    assert np.ptp(np.abs(moves["embedding"] - 0.5 * params["embedding"])) < 1e-3


@pytest.mark.parametrize("given", ["muon", optax.adafactor, optax.lion])
def test_its_state_is_split_as_the_weights_are(given):
    shapes = helpers.small_model(helpers.CUBE).architecture.abstract_params()
    state = jax.tree.leaves(step.abstract_state(shapes, given))
    matrices = [leaf for leaf in state if leaf.ndim == 2]
    assert matrices and all(np.prod(leaf.sharding.shard_shape(leaf.shape)) * 4 == leaf.size for leaf in matrices)


@pytest.mark.integration
def test_a_transformation_from_a_file_resumes_exactly_and_an_edit_is_refused(rows_file, tmp_path, capsys):
    file = tmp_path / "my.py"
    source = (
        "import optax\ntx = optax.chain(optax.add_noise(1e-4, 0.5, key=0), optax.lion(optax.linear_schedule({}, 0, 9)))"
    )
    file.write_text(source.format(1e-3))
    options = {"model": "tiny", "data": rows_file, "optimizer": f"{file}:tx", "mesh": "fsdp=2", "batch_size": 2}

    def train(out, steps):
        return cli.main(["train", "sft", *helpers.flags(options | {"out": tmp_path / out, "steps": steps})])

    assert train("whole", 3) == train("parts", 1) == train("parts", 3) == 0
    helpers.assert_same_run(jaxpo.Run(tmp_path / "whole"), jaxpo.Run(tmp_path / "parts"))
    assert not jaxpo.Run(tmp_path / "whole").curve("lr")
    file.write_text(source.format(2e-3))
    assert train("parts", 4) == 2
    assert "other code" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optimizer": optax.adam(1e-3)}, "--lr does not reach"),
        ({"optimizer": optax.lion, "weight_decay": 0.1}, "--weight-decay does not reach"),
        ({"optimizer": optax.lbfgs}, "--optimizer lbfgs fails"),
        ({"optimizer": lambda learning_rate: 3}, "must return an optax transformation"),
        ({"optimizer": "lion"}, "adamw or sgd or muon or file.py:function"),
        ({"lr": lambda step: 1e-3, "warmup_steps": 2}, "--warmup-steps does not apply"),
        ({"lr": lambda step: 1 / (step - 1)}, "fails at step 1"),
        ({"lr": lambda step: -1}, "at least 0"),
        ({"kl": lambda step: float("nan")}, "gives nan at step 1"),
    ],
)
def test_mistakes_are_refused_before_the_weights_load(rows_file, tmp_path, no_loading, options, message):
    with pytest.raises(jaxpo.InputError, match=message):
        helpers.train("grpo", rows_file, tmp_path / "run", **options)


def test_two_schedules_from_optax_are_different_runs(rows_file):
    from jaxpo.commands.train import request

    def parts(rate):
        options = {"model": "tiny", "data": rows_file, "out": "", "lr": optax.linear_schedule(rate, 0, 10)}
        return request("sft", options).identity.parts

    assert parts(1e-3) == parts(1e-3) != parts(2e-3)


def first_tokens(logp, *, count=1, scale=1.0):
    return -scale * logp * (jnp.arange(logp.shape[1]) < count)


def test_weights_floats_and_whole_numbers_follow_the_step_in_one_program():
    loss = functools.partial(first_tokens, count=lambda step: step, scale=lambda step: 1 / step)
    terms, model, batch = (
        [Term("t", loss, weight=lambda step: 3.0 * step)],
        helpers.small_model(),
        helpers.random_batch(),
    )
    assert split_terms(terms, 1)[0] == split_terms(terms, 2)[0]
    logp = np.where(batch.mask, helpers.logp(model, batch), 0)
    for number in (1, 2):
        expected = -3 * logp[:, :number].sum() / batch.mask.sum()
        assert forward.evaluate_loss(model, batch, terms, number, None) == pytest.approx(expected, rel=1e-5)


@pytest.mark.integration
def test_the_rate_and_the_kl_weight_are_read_at_each_step(rows_file, tmp_path):
    (tmp_path / "my.py").write_text("def rate(step): return 1e-2 / step\ndef weight(step): return 10.0 * step")
    options = {
        "lr": f"{tmp_path}/my.py:rate",
        "kl": f"{tmp_path}/my.py:weight",
        "loss.clip_low": f"{tmp_path}/my.py:rate",
    }
    last = helpers.train("grpo", rows_file, tmp_path / "run", steps=3, **options).metrics[-1]
    assert last["lr"] == pytest.approx(1e-2 / 3)
    assert last["loss"] == pytest.approx(last["loss/policy"] + 30 * last["loss/kl"], rel=1e-4) and last["loss/kl"] > 0


def with_extremes(logp, mask):
    return losses.sft(logp), {"top": jaxpo.Max(logp), "shortest": jaxpo.Min(mask.sum(axis=1))}


def test_a_maximum_and_a_minimum_span_the_micro_batches():
    model, batch = helpers.small_model(), helpers.random_batch()
    metrics, _ = helpers.loss_and_gradient(model, batch, [Term("t", with_extremes)], micro_batch_size=2)
    assert metrics["t/top"].values == pytest.approx(helpers.logp(model, batch)[batch.mask].max(), abs=1e-5)
    assert metrics["t/shortest"].values == batch.mask.sum(axis=1).min()
