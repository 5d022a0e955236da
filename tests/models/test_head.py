import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxpo.models.head import Targets, token_statistics
from jaxpo.models.precision import einsum, linear
from tests import helpers

RNG = np.random.default_rng(0)
HIDDEN = RNG.normal(size=(4, 32, 32)).astype(np.float32)
TARGETS, BANNED = RNG.integers(3, 1000, size=(4, 32)), RNG.random((4, 32)) < 0.5
TEMPERATURE = RNG.uniform(0.5, 2, size=(4, 32)).astype(np.float32)
COUNT = np.array([32, 0, 17, 9])
REAL = np.arange(32) < COUNT[:, None]


@pytest.fixture(scope="module")
def model():
    return helpers.small_model(config=dataclasses.replace(helpers.SMALL, vocab_size=1000))


def chunked(model, chunk):
    def total(hidden, embedding):
        decoder = model.architecture.bind(model.params | {"embedding": embedding})
        targets = Targets(TARGETS, TEMPERATURE, BANNED, COUNT)
        found = token_statistics(decoder, hidden, targets, entropy=True, chunk=chunk)
        return (found["logp"] + 0.5 * found["entropy"]).sum(where=REAL)

    return total


def dense(hidden, embedding):
    allowed = ~(BANNED[..., None] & (np.arange(1000) == 2))
    logp = jnp.where(allowed, jax.nn.log_softmax(hidden @ embedding.T / TEMPERATURE[..., None], where=allowed), 0)
    chosen = jnp.take_along_axis(logp, TARGETS[..., None], -1)[..., 0]
    return (chosen - 0.5 * (jnp.exp(logp) * logp).sum(-1)).sum(where=REAL)


@pytest.mark.parametrize(
    ("mesh", "chunk", "memory"),
    [({}, 8, 2**32), ({}, 14, 1), ({}, 64, 1), (helpers.CUBE, 8, 1), (helpers.CUBE, 8, 2**32)],
)
def test_chunked_values_and_gradients_match_dense_ones(model, mesh, chunk, memory):
    model = helpers.small_model(mesh, config=model.architecture.config, memory=memory)
    found, expected = (
        jax.jit(jax.value_and_grad(function, (0, 1)))(HIDDEN, model.params["embedding"])
        for function in (chunked(model, chunk), dense)
    )
    helpers.assert_close(found, expected)


def test_no_full_logits_are_kept_for_the_backward_pass_where_they_would_be_large(model):
    model = model._replace(architecture=dataclasses.replace(model.architecture, memory=2**20))

    def largest_kept(function):
        backward = jax.eval_shape(lambda *x: jax.vjp(function, *x)[1], HIDDEN, model.params["embedding"])
        return max(leaf.size for leaf in jax.tree.leaves(backward))

    assert largest_kept(chunked(model, 8)) < 128 * 1000 <= largest_kept(dense)


def test_temperature_scales_the_logits():
    model = helpers.small_model(config=dataclasses.replace(helpers.SMALL, vocab_size=2), stop_ids=(1,))
    decoder = model.architecture.bind(model.params | {"embedding": jnp.zeros((2, 32)).at[0, 0].set(1)})
    one = jnp.ones((1, 1))
    found = token_statistics(
        decoder, jnp.ones((1, 1, 32)), Targets(jnp.zeros((1, 1), int), 0.5 * one, one < 0, jnp.ones(1, int))
    )
    assert found["logp"].item() == pytest.approx(-0.1269, abs=1e-4)


@pytest.mark.parametrize("rows", [3, 100])
def test_both_forms_of_the_linear_layer_match_numpy(rows):
    x, weight = (RNG.normal(size=shape).astype(np.float32) for shape in ((rows, 16), (24, 16)))
    value, (dx, dweight) = jax.value_and_grad(lambda *a: (linear(*a, "float32") ** 2).sum() / 2, (0, 1))(x, weight)
    y = x @ weight.T
    helpers.assert_close((value, dx, dweight), ((y**2).sum() / 2, y @ weight, y.T @ x), atol=1e-3)


def test_bfloat16_products_run_in_bfloat16_both_ways_and_return_float32():
    x = jnp.ones((4, 4))
    gradients = jax.jit(jax.value_and_grad(lambda a, b: einsum("ij,jk->ik", "bfloat16", a, b).sum(), (0, 1)))
    products = [line for line in gradients.lower(x, x).as_text().splitlines() if "dot_general" in line]
    assert len(products) == 3
    assert all(line.endswith("(tensor<4x4xbf16>, tensor<4x4xbf16>) -> tensor<4x4xf32>") for line in products)
    assert {leaf.dtype.name for leaf in jax.tree.leaves(gradients(x, x))} == {"float32"}
